"""What both entry points work out from a composed config: checked options, folders and the size of an update."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mert_plugin.config.literals import parse_numbers
from mert_plugin.config.options import CriterionOptions, ModelOptions, TaskOptions, checked
from mert_plugin.config.paths import absolute, decode_path
from mert_plugin.config.presets import Config
from mert_plugin.config.support import refuse_unsupported
from mert_plugin.errors import UserError

LAST_CHECKPOINT = "checkpoint_last.pt"

# fairseq's defaults for the options that are read before fairseq is imported.
_DEFAULTS = {
    "common.seed": 1,
    "checkpoint.save_dir": "checkpoints",
    "checkpoint.restore_file": LAST_CHECKPOINT,
    "dataset.train_subset": "train",
    "dataset.valid_subset": "valid",
    "dataset.required_batch_size_multiple": 8,
    "distributed_training.distributed_world_size": 1,
    "distributed_training.ddp_backend": "pytorch_ddp",
    "optimization.update_freq": [1],
}
_DDP_BACKENDS = ("pytorch_ddp", "c10d", "legacy_ddp", "no_c10d", "fully_sharded")


def lookup(config: Config, key: str) -> Any:
    section, name = key.split(".")
    value = (config.get(section) or {}).get(name)
    return _DEFAULTS.get(key) if value is None else value


@dataclass(frozen=True)
class Folders:
    run: Path
    checkpoints: Path
    tensorboard: Path | None


@dataclass(frozen=True)
class RunConfig:
    """A resolved config, with the keys that the user gave on the command line."""

    config: Config
    overridden: Collection[str]
    task: TaskOptions
    model: ModelOptions

    def __getitem__(self, key: str) -> Any:
        return lookup(self.config, key)

    @classmethod
    def of(cls, config: Config, overridden: Collection[str] = ()) -> "RunConfig":
        """Check `config`, and settle in it the options that have two spellings."""
        refuse_unsupported(config)
        _settle_label_rate(config, overridden)
        _settle_strategy(config)
        run = cls(config, overridden, TaskOptions.of(config["task"]), ModelOptions.of(config["model"]))
        run._check(CriterionOptions.of(config["criterion"]))
        return run

    def _check(self, criterion: CriterionOptions) -> None:
        for weight, skip in (("pred_masked_weight", "skip_masked"), ("pred_nomask_weight", "skip_nomask")):
            if getattr(criterion, weight) and getattr(self.model, skip):
                raise UserError(f"criterion.{weight} has no frames to weigh. Set model.{skip}=false.")
        if (user_dir := self["common.user_dir"]) and Path(user_dir).name != "mert_plugin":
            raise UserError(f"common.user_dir={user_dir} is another plugin. Set it to mert_plugin, or remove it.")
        if self.model.random_codebook > len(self.task.label_names):
            raise UserError(f"model.random_codebook must be at most the {len(self.task.label_names)} label sets.")
        if self["dataset.max_tokens"] is None and self["dataset.batch_size"] is None:
            raise UserError("Set dataset.max_tokens, the audio samples for each process and step.")
        for key in (
            *("dataset.max_tokens", "dataset.max_tokens_valid", "dataset.batch_size", "dataset.batch_size_valid"),
            *("dataset.required_batch_size_multiple", "common.log_interval"),
            *("distributed_training.distributed_world_size", "distributed_training.nprocs_per_node"),
        ):
            if self[key] is not None:
                checked(key, self[key], int, least=1)
        for key in ("common.seed", "dataset.num_workers", "optimization.max_update"):
            checked(key, self[key] or 0, int, least=0)
        for count in self.update_freq or [0]:
            checked("optimization.update_freq", count, int, least=1)
        if self["optimization.lr"] is not None:
            parse_numbers("optimization.lr", self["optimization.lr"])
        crop = self.task.max_sample_size
        if crop is not None and crop < self.shortest_crop:
            raise UserError(f"task.max_sample_size={crop} is too short to mask. Use {self.shortest_crop} or more.")
        for key in ("dataset.max_tokens", "dataset.max_tokens_valid"):
            if crop and (self[key] or crop) < crop:
                raise UserError(
                    f"{key}={self[key]} is less than one crop of {crop} samples. "
                    "Raise it, or lower task.max_sample_size."
                )

    @property
    def shortest_crop(self) -> int:
        """The fewest samples that leave room for two mask spans."""
        return self.model.window_samples + (self.model.mask_length + 2) * self.model.hop_samples

    @property
    def update_freq(self) -> list[int]:
        return parse_numbers("optimization.update_freq", self["optimization.update_freq"])

    @property
    def valid_splits(self) -> list[str]:
        return [] if self["dataset.disable_validation"] else str(self["dataset.valid_subset"]).split(",")

    @property
    def init_from(self) -> str | None:
        value = self["checkpoint.finetune_from_model"]
        return str(decode_path(value)) if value else None

    @property
    def resume_from(self) -> Path | None:
        value = self["checkpoint.continue_once"] or self["checkpoint.restore_file"]
        return None if value == LAST_CHECKPOINT else absolute(decode_path(value))

    def folders(self) -> Folders:
        """Relative paths from a YAML file lie in the run folder; those on the command line, where it was typed."""
        run = absolute(decode_path(self.task.run_dir))
        if "checkpoint.save_dir" in self.overridden and "task.run_dir" not in self.overridden:
            save_dir = absolute(decode_path(self["checkpoint.save_dir"]))
            run = save_dir.parent if save_dir.name == "checkpoints" else save_dir

        def place(key: str) -> Path:
            return absolute((Path() if key in self.overridden else run) / decode_path(self[key]))

        tensorboard = place("common.tensorboard_logdir") if self["common.tensorboard_logdir"] else None
        return Folders(run, place("checkpoint.save_dir"), tensorboard)

    def update_freq_for(self, world_size: int, preset_world_size: int) -> tuple[list[int], str | None]:
        """The `update_freq` that keeps the preset's batch on `world_size` processes, and a note if it is another."""
        if "optimization.update_freq" in self.overridden:
            return self.update_freq, None
        counts = [max(1, int(count * preset_world_size / world_size + 0.5)) for count in self.update_freq]
        if world_size == preset_world_size:
            return counts, None
        return counts, (
            f"The world size is {world_size}, not the preset's {preset_world_size}: update_freq is {counts[-1]} "
            f"(preset: {self.update_freq[-1]}), the nearest to the preset's batch. "
            "'optimization.update_freq=[N]' overrides that."
        )


def clips_per_batch(clip_samples: int, max_tokens: int | None, batch_size: int | None, multiple: int) -> int:
    """As in fairseq, a batch of at least `multiple` clips is rounded down to a multiple of it."""
    count = min(limit for limit in (max_tokens and max(1, max_tokens // clip_samples), batch_size) if limit)
    return count - count % multiple if count >= multiple else count


def _settle_label_rate(config: Config, overridden: Collection[str]) -> None:
    rates = {section: config[section]["label_rate"] for section in ("task", "model")}
    given = [section for section in rates if f"{section}.label_rate" in overridden]
    values = {rates[section] for section in given or rates if rates[section] != -1}
    if len(values) > 1:
        raise UserError(f"task.label_rate={rates['task']} and model.label_rate={rates['model']} differ. Give only one.")
    config["task"]["label_rate"] = config["model"]["label_rate"] = values.pop() if values else -1.0


def _settle_strategy(config: Config) -> None:
    backend = lookup(config, "distributed_training.ddp_backend")
    checked("distributed_training.ddp_backend", backend, str, choices=_DDP_BACKENDS)
    if backend == "fully_sharded":
        config["task"]["strategy"] = "fsdp"
    elif lookup(config, "distributed_training.zero_sharding") == "os":
        config["task"]["strategy"] = "zero"


def automatic_precision(cuda_capability: int | None) -> str:
    """By the major compute capability of the GPU; None for a CPU."""
    return "fp32" if cuda_capability is None else "bf16" if cuda_capability >= 8 else "fp16"
