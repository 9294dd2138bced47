"""The config of a run as typed options, which both entry points work from."""

import copy
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from mert_plugin.config.consistency import check_sections, settle_synonyms
from mert_plugin.config.folders import Folders
from mert_plugin.config.options import sections
from mert_plugin.config.options.criterion import CriterionOptions
from mert_plugin.config.options.fields import checked
from mert_plugin.config.options.model import ModelOptions
from mert_plugin.config.options.support import own_user_dir, refuse_unsupported
from mert_plugin.config.options.task import FINETUNING_TASK, TaskOptions
from mert_plugin.config.paths import absolute, decode_path
from mert_plugin.config.presets import Config, yield_to_user
from mert_plugin.runtime.processes import cpu_has_bf16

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
