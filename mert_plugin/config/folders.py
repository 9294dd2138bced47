"""Where a run writes."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from mert_plugin.config.paths import absolute, decode_path

UNTRAINED_FOLDER = "untrained"
BASELINE_FOLDERS = (UNTRAINED_FOLDER, "logmel")  # in TensorBoard's folder, named after the baselines of the probes


@dataclass(frozen=True)
class Folders:
    run: Path
    checkpoints: Path
    tensorboard: Path | None

    @classmethod
    def of(cls, run_dir: str, save_dir: str, logs: str | None, overridden: Collection[str]) -> "Folders":
        """Resolve relative paths against the run folder, or against the working directory if given as overrides."""
        run = absolute(decode_path(run_dir))
        if "checkpoint.save_dir" in overridden and "task.run_dir" not in overridden:
            saves = absolute(decode_path(save_dir))
            run = saves.parent if saves.name == "checkpoints" else saves

        def place(key: str, value: str) -> Path:
            return absolute((Path() if key in overridden else run) / decode_path(value))

        return cls(
            run, place("checkpoint.save_dir", save_dir), place("common.tensorboard_logdir", logs) if logs else None
        )
