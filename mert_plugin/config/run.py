"""The config of a run as typed options, which both entry points work from."""

import copy
import dataclasses
import math
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from mert_plugin.config import sections
from mert_plugin.config.fields import checked
from mert_plugin.config.model import ModelOptions
from mert_plugin.config.paths import Folders, absolute, decode_path
from mert_plugin.config.presets import Config, merged, yield_to_user
from mert_plugin.config.sections import CriterionOptions, DatasetOptions, DistributedOptions, OptimizationOptions
from mert_plugin.config.support import HEADS_PREFIX, own_user_dir, refuse_unsupported
from mert_plugin.config.task import FINETUNING_TASK, TaskOptions
from mert_plugin.core.errors import UserError
from mert_plugin.core.processes import cpu_has_bf16

# Options that depend on each other across sections.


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


ADAPTED_RATE_SHARE = 0.1  # of the preset's learning rate, for a run that starts from a trained model
_LOCAL_OPTIONS = (
    *("task.data", "task.label_dir", "task.run_dir", "common.tensorboard_logdir", "common.user_dir", "common.log_file"),
    *("checkpoint.save_dir", "checkpoint.finetune_from_model", "checkpoint.continue_once", "checkpoint.restore_file"),
    *("distributed_training.distributed_rank", "distributed_training.distributed_init_method"),
    *("distributed_training.distributed_num_procs", "distributed_training.nprocs_per_node"),
    *("dataset.num_workers", "dataset.data_buffer_size", "task.evaluate", "task.more_data"),
    *("task.cache_dir", "task.cache_gb"),
)


def shard_names(split: str, shards: int) -> list[str]:
    return [f"{split}_{index}_{shards}" for index in range(shards)] if shards > 0 else [split]


@dataclass(frozen=True)
class RunConfig:
    config: Config  # resolved, for fairseq's builders and for the record
    overridden: Collection[str]  # the keys that the user gave on the command line
    file_keys: Collection[str]  # those in the user's own YAML files
    common: sections.CommonOptions
    distributed: sections.DistributedOptions
    dataset: sections.DatasetOptions
    optimization: sections.OptimizationOptions
    checkpoint: sections.CheckpointOptions
    ema: sections.EmaOptions
    task: TaskOptions
    model: ModelOptions
    criterion: CriterionOptions

    @classmethod
    def of(cls, config: Config, overridden: Collection[str] = (), file_keys: Collection[str] = ()) -> "RunConfig":
        """Check `config`, and reconcile in place the options that have two spellings."""
        refuse_unsupported(config)
        settle_synonyms(config, overridden)
        yield_to_user(config, overridden)
        run = cls(
            config,
            overridden,
            file_keys,
            sections.CommonOptions.of(config.get("common") or {}),
            sections.DistributedOptions.of(config.get("distributed_training") or {}),
            sections.DatasetOptions.of(config.get("dataset") or {}),
            sections.OptimizationOptions.of(config.get("optimization") or {}),
            sections.CheckpointOptions.of(config.get("checkpoint") or {}),
            sections.EmaOptions.of(config.get("ema") or {}),
            TaskOptions.of(config["task"]),
            ModelOptions.of(config["model"]),
            CriterionOptions.of(config["criterion"]),
        )
        check_sections(run.task, run.model, run.criterion, run.dataset, run.optimization, run.is_pretraining)
        if (share := run.task.max_warmup_share) and run.warmup_updates and run.optimization.max_update:
            most = max(1, round(share * run.optimization.max_update))
            config["lr_scheduler"]["warmup_updates"] = min(run.warmup_updates, most)
        return run

    def with_config(self, config: Config) -> "RunConfig":
        """Return the run that `config` describes. It keeps `common`, since the config that fairseq gets hides the
        precision.
        """
        return replace(RunConfig.of(config, self.overridden, self.file_keys), common=self.common)

    def adapted(self, values: Mapping[str, Any]) -> tuple["RunConfig", list[str]]:
        """Return the run with the options that it takes from the model that it starts from, and notes on them."""
        config, changed = copy.deepcopy(self.config), {}
        for key, value in values.items():
            section, name = key.split(".")
            if config[section].get(name) != value:
                config[section][name] = changed[key] = value
        run, notes = self.with_config(config) if changed else self, []
        changed.pop("checkpoint.finetune_from_model", None)
        if rate := changed.pop("optimization.lr", None):
            notes.append(
                f"The run starts from a trained model, so its learning rate is {rate[0]:g}, not the preset's "
                f"{self.config['optimization']['lr'][0]:g}. For another, give 'optimization.lr=[RATE]'."
            )
        if changed:
            notes.append(f"From that model it takes {', '.join(f'{key}={value}' for key, value in changed.items())}.")
        return run, notes

    @property
    def is_pretraining(self) -> bool:
        return bool(self.config["task"].get("_name") != FINETUNING_TASK)

    @property
    def users_keys(self) -> set[str]:
        """The dotted keys whose values come from the user, and not from a preset."""
        return {*self.overridden, *self.file_keys}

    @property
    def warmup_updates(self) -> int:
        """The number of warm-up updates, or 0 for a schedule that has no such option."""
        return int(checked("lr_scheduler.warmup_updates", self.config["lr_scheduler"].get("warmup_updates") or 0, int))

    @property
    def user_dir(self) -> Path | None:
        """The folder of the user's own code, if any."""
        folder = own_user_dir(self.config)
        return absolute(decode_path(folder)) if folder else None

    @property
    def suite(self) -> Path | None:
        return absolute(decode_path(self.task.evaluate)) if self.task.evaluate else None

    @property
    def init_from(self) -> str | None:
        value = self.checkpoint.finetune_from_model
        return str(decode_path(value)) if value else None

    @property
    def resume_from(self) -> Path | None:
        value = self.checkpoint.continue_once or self.checkpoint.restore_file
        return None if value == sections.LAST_CHECKPOINT else absolute(decode_path(value))

    @property
    def splits(self) -> list[str]:
        """The training and validation splits that the run reads from its first corpus."""
        return [*shard_names(self.dataset.train_subset, self.task.sharding_data), *self.dataset.valid_splits]

    @property
    def valid_splits(self) -> list[str]:
        """The validation splits of all corpora."""
        own = self.dataset.valid_splits
        return [*own, *(self.task.other_splits("valid") if own else ())]

    @property
    def all_splits(self) -> list[str]:
        return list(dict.fromkeys([*self.splits, *self.task.other_splits("train"), *self.valid_splits]))

    def shared_options(self) -> dict[str, Any]:
        """Return the options that all nodes must agree on, by dotted key."""
        sections = {name: values for name, values in self.config.items() if isinstance(values, dict)}
        options = {f"{section}.{name}": value for section, values in sections.items() for name, value in values.items()}
        return {key: value for key, value in options.items() if key not in _LOCAL_OPTIONS}

    def folders(self) -> Folders:
        return Folders.of(self.task.run_dir, self.checkpoint.save_dir, self.common.tensorboard_logdir, self.overridden)

    def precision_on(self, cuda_capability: int | None) -> str:
        """Return the matmul precision for a GPU of this major compute capability, or for a CPU if that is None."""
        common = self.common
        if self.task.precision not in ("auto", "fastest"):
            return self.task.precision
        if common.bf16 or common.memory_efficient_bf16:
            return "bf16"
        if cuda_capability is None:
            return "bf16" if self.task.precision == "fastest" and cpu_has_bf16() else "fp32"
        return "fp16" if common.fp16 or common.memory_efficient_fp16 or common.amp or cuda_capability < 8 else "bf16"


# Keep the batch size of an update the same on any number of processes, and across restarts.

Changes = dict[str, dict[str, Any]]  # new values, by section and name

_HOURS, _UPDATE_FREQ, _MAX_TOKENS = "task.batch_hours", "optimization.update_freq", "dataset.max_tokens"
_CLOSE_ENOUGH = 0.05  # a preset keeps its micro-batch where whole ones come this close to its batch


def hours_per_update(config: Config) -> float | None:
    """The audio in one update of full-length crops. None if the config sets no crop length."""
    task, dataset = TaskOptions.of(config["task"]), DatasetOptions.of(config.get("dataset") or {})
    if not (crop := task.max_sample_size):
        return None
    micro_batches = OptimizationOptions.of(config.get("optimization") or {}).update_freq[-1]
    world_size = DistributedOptions.of(config.get("distributed_training") or {}).distributed_world_size
    return float(dataset.limits.clips(crop) * micro_batches * world_size * crop / task.sample_rate / 3600)


def with_batch_for(run: RunConfig, world_size: int, stored: Config | None = None) -> tuple[RunConfig, list[str]]:
    """Return `run` as `world_size` processes train it, and notes on its batch.

    `stored` is the config of the checkpoint that the run resumes, if there is one.
    """
    notes, hours = [], run.task.batch_hours
    if stored is not None and (kept := _begun_hours(run, stored)) and kept != hours:
        hours = kept
        notes.append(
            f"The run keeps the batch with which it began, {hours:.3g} hours an update. --batch-hours "
            "(task.batch_hours) changes it."
        )
    changes = _batch_of_hours(run, hours, world_size) if hours else _presets_batch(run, world_size)
    task = {"batch_hours": hours, "batch_world_size": world_size if run.task.batch_world_size else 0}
    recorded = {"task": task, "distributed_training": {"distributed_world_size": world_size}}
    fitted = run.with_config(merged(merged(run.config, changes), recorded))
    count, crop = fitted.optimization.update_freq[-1], run.task.max_sample_size
    if count != run.optimization.update_freq[-1] or "dataset" in changes:
        clips = f" and a micro-batch has {fitted.dataset.limits.clips(crop)} clips" if "dataset" in changes else ""
        goal = f"{hours:.3g} hours of audio per update" if hours else "the preset's batch"
        notes.append(
            f"The world size is {world_size}, so update_freq is {count}{clips}, the nearest to {goal}. For another "
            "batch, give --batch-hours (task.batch_hours) or 'optimization.update_freq=[N]'."
        )
    return fitted, notes


def _begun_hours(run: RunConfig, stored: Config) -> float | None:
    """The batch of the run so far, if it or the preset counts in hours, and the user gives no other."""
    if not run.users_keys & {_HOURS, _UPDATE_FREQ, "task.batch_world_size"} and run.task.max_sample_size:
        with suppress(UserError):  # the restore reports a config that does not fit
            return stored["task"].get("batch_hours") or (hours_per_update(stored) if run.task.batch_hours else None)
    return None


def _batch_of_hours(run: RunConfig, hours: float, world_size: int) -> Changes:
    if not (crop := run.task.max_sample_size) and _HOURS not in run.users_keys:
        return {}
    if not crop or _UPDATE_FREQ in run.overridden:
        raise UserError(
            "--batch-hours (task.batch_hours) computes optimization.update_freq from task.max_sample_size. Set "
            "task.max_sample_size, and do not set optimization.update_freq."
        )
    clips = hours * 3600 * run.task.sample_rate / crop / world_size
    if _HOURS not in run.users_keys:
        exact = clips / run.dataset.limits.clips(crop)
        whole = max(1, int(exact + 0.5))
        if abs(whole / exact - 1) <= _CLOSE_ENOUGH or _MAX_TOKENS in run.overridden or run.dataset.batch_size:
            return {"optimization": {"update_freq": [whole]}}
    elif clips < 0.5:
        raise UserError(f"--batch-hours {hours:g} is less than one crop for each process, {hours / clips:.2g} hours.")
    return _micro_batches_for(run, crop, clips)


def _presets_batch(run: RunConfig, world_size: int) -> Changes:
    """Without `task.batch_world_size` only `update_freq` changes, so on very many processes the batch grows."""
    given, crop = run.optimization.update_freq, run.task.max_sample_size
    preset_size = run.task.batch_world_size or run.distributed.distributed_world_size
    if _UPDATE_FREQ in run.overridden or world_size == preset_size:
        return {}
    is_users = _MAX_TOKENS in run.overridden or run.dataset.batch_size or len(given) > 1
    if run.task.batch_world_size and crop and not is_users:
        return _micro_batches_for(run, crop, run.dataset.limits.clips(crop) * given[0] * preset_size / world_size)
    return {"optimization": {"update_freq": [max(1, int(count * preset_size / world_size + 0.5)) for count in given]}}


def _micro_batches_for(run: RunConfig, crop: int, clips: float) -> Changes:
    """Return the options that fit `clips` clips per process into the fewest micro-batches that the config allows."""
    steps = math.ceil(max(1, round(clips)) / (most := run.dataset.limits.clips(crop)))
    changes: Changes = {"optimization": {"update_freq": [steps]}}
    if (each := max(1, round(clips / steps))) != most:
        changes["dataset"] = {"max_tokens": each * crop}
        if valid := run.dataset.valid_limits.max_tokens:  # or validation would draw other masks
            changes["dataset"]["max_tokens_valid"] = valid
    return changes


# A run that began under an earlier version of its preset's recipe continues with its own options.

PLAYBACK_OPTIONS = ("crop_level_db", "random_gain_db", "random_eq_db", "low_pass_prob", "lossy_coding_prob")
_OF_THE_TASK = (
    *("recipe_version", "labels", "online_teachers", "normalize", "max_sample_size", "min_sample_size"),
    *("transpose_semitones", "whole_semitones", *PLAYBACK_OPTIONS, "batch_world_size", "max_warmup_share"),
)
_OF_FAIRSEQ = {
    "dataset": ("max_tokens", "max_tokens_valid"),
    "distributed_training": ("distributed_world_size",),  # for which that batch is defined
    "optimization": ("max_update", "update_freq", "lr", "clip_norm"),
    "lr_scheduler": ("warmup_updates", "decay_share"),
}


def with_begun_recipe(run: RunConfig, stored: Config | None) -> tuple[RunConfig, list[str]]:
    """Return `run` with the recipe of `stored`, the config of the checkpoint that it resumes, and notes on that."""
    if stored is None or (version := stored["task"].get("recipe_version", 1)) == run.task.recipe_version:
        return run, []
    begun: Config = {"task": {name: stored["task"].get(name, getattr(TaskOptions, name)) for name in _OF_THE_TASK}}
    for options in (ModelOptions, CriterionOptions):
        own = stored.get(options.SECTION) or {}
        begun[options.SECTION] = {each.name: own.get(each.name, each.default) for each in dataclasses.fields(options)}
    del begun["model"]["compile"], begun["model"]["checkpoint_activations"]  # they change only the speed
    for section, names in _OF_FAIRSEQ.items():
        own = stored.get(section) or {}
        begun[section] = {name: own[name] for name in names if name in own}
    config, heads = copy.deepcopy(run.config), begun["model"].pop("heads") or {}
    for section, values in begun.items():
        config[section] |= {name: value for name, value in values.items() if f"{section}.{name}" not in run.users_keys}
    for key in (key for key in run.overridden if key.startswith(HEADS_PREFIX)):
        head, _, name = key.removeprefix(HEADS_PREFIX).partition(".")
        given = config["model"]["heads"].get(head)
        heads = merged(heads, {head: {name: given[name]} if name and given else given})
    config["model"]["heads"] = heads
    for section in ("optimizer", "lr_scheduler"):  # their copies of these options were made when the config was read
        copies = {"lr": config["optimization"]["lr"], "total_num_update": config["optimization"]["max_update"]}
        follows = (name for name in copies if name in config[section] and f"{section}.{name}" not in run.users_keys)
        config[section] |= {name: copies[name] for name in follows}
    return run.with_config(config), [
        f"The run began with version {version} of its preset's recipe, and keeps the options with which it began. "
        "For today's recipe, start a run in another folder."
    ]
