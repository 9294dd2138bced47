"""Options that depend on each other across sections."""

from collections.abc import Collection

from mert_plugin.config.options.criterion import CriterionOptions
from mert_plugin.config.options.model import ModelOptions
from mert_plugin.config.options.sections import DatasetOptions, DistributedOptions, OptimizationOptions
from mert_plugin.config.options.task import TaskOptions
from mert_plugin.config.presets import Config
from mert_plugin.errors import UserError


def settle_synonyms(config: Config, overridden: Collection[str]) -> None:
    """Where an option has two spellings, give its value to the one that the package reads."""
    _settle_label_rate(config, overridden)
    if config["model"].get("compile") is True:
        config["task"]["capture"] = True
    distributed = DistributedOptions.of(config.get("distributed_training") or {})
    if distributed.ddp_backend == "fully_sharded":
        config["task"]["strategy"] = "fsdp"
    elif distributed.zero_sharding == "os":
        config["task"]["strategy"] = "zero"


def _settle_label_rate(config: Config, overridden: Collection[str]) -> None:
    rates = {section: config[section].get("label_rate", -1) for section in ("task", "model")}
    given = [section for section in rates if f"{section}.label_rate" in overridden]
    values = {rates[section] for section in given or rates if rates[section] != -1}
    if len(values) > 1:
        raise UserError(f"task.label_rate={rates['task']} and model.label_rate={rates['model']} differ. Give only one.")
    config["task"]["label_rate"] = config["model"]["label_rate"] = values.pop() if values else -1.0


def check_sections(
    task: TaskOptions,
    model: ModelOptions,
    criterion: CriterionOptions,
    dataset: DatasetOptions,
    optimization: OptimizationOptions,
    is_pretraining: bool,
) -> None:
    if not task.label_names and is_pretraining:
        raise UserError("task.labels=[] must name at least one label set.")
    for weight, skip in (("pred_masked_weight", "skip_masked"), ("pred_nomask_weight", "skip_nomask")):
        if getattr(criterion, weight) and getattr(model, skip):
            raise UserError(f"criterion.{weight} weights a loss that is not computed. Set model.{skip}=false.")
    if model.linear_head and task.numpy_memmap_label:
        raise UserError(
            "model.linear_head has no rows for fairseq's special symbols, which .npy labels may use. Use text."
        )
    if model.random_codebook > len(task.label_names):
        raise UserError(f"model.random_codebook must be at most the number of label sets, {len(task.label_names)}.")
    if len(task.corpora) > 1 and not dataset.train_subset.startswith("train"):
        raise UserError("To be mixed with other corpora, dataset.train_subset must begin with `train`. Rename it.")
    if task.train_hours and not optimization.max_update:
        raise UserError("task.train_hours stretches a schedule of optimization.max_update updates. Set that too.")
    for name, tokens, crop in (
        ("max_tokens", dataset.max_tokens, task.max_sample_size),
        (
            "max_tokens_valid",
            dataset.max_tokens_valid,
            task.valid_sample_size or task.max_sample_size,
        ),
    ):
        if crop and tokens and tokens < crop:
            raise UserError(
                f"dataset.{name}={tokens} is less than one crop of {crop} samples. "
                "Raise it, or lower task.max_sample_size."
            )
