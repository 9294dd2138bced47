"""Runs side by side: the options that differ, and the last scores, with mean and spread over seeds."""

import statistics
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import yaml
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from mert_plugin.config.paths import decode_path
from mert_plugin.errors import UserError
from mert_plugin.files import open_text

_SEED = "common.seed"
_UNTOLD = (
    *("task.run_dir", "checkpoint.save_dir", "common.tensorboard_logdir", "checkpoint.continue_once", _SEED),
    *("optimizer.lr", "lr_scheduler.lr", "lr_scheduler.total_num_update", "model.label_rate"),  # copies of others
)


@dataclass(frozen=True)
class Run:
    folder: Path
    options: dict[str, Any]
    updates: int  # at its last validation
    scores: dict[str, float]

    @property
    def validation(self) -> tuple[Any, ...]:
        """What must be the same for losses and accuracies to compare."""
        get = self.options.get
        masks = (get(f"model.valid_{name}") or get(f"model.{name}") for name in ("mask_prob", "mask_length"))
        crop = get("task.valid_sample_size") or get("task.max_sample_size")
        targets = ("task.labels", "task.data", "model.rq_codebook_size", "model.melrvq_bands", "criterion.loss_weights")
        return (*masks, crop, *(str(get(key)) for key in targets))


def run_folders(path: Path) -> list[Path]:
    """Itself, or the jobs of a sweep below it."""
    found = [file.parent for file in (path / "config.yaml", *sorted(path.glob("*/config.yaml"))) if file.is_file()]
    if not found:
        raise UserError(f"{path} has no config.yaml. Give run folders, or the folder of a sweep.")
    return found


def _last_scalars(folder: Path) -> tuple[int, dict[str, float]]:
    events = EventAccumulator(str(folder), {"scalars": 1, "images": 1}, purge_orphaned_data=False).Reload()
    last = {tag: events.Scalars(tag)[-1] for tag in events.Tags()["scalars"]}
    return max((each.step for each in last.values()), default=0), {tag: each.value for tag, each in last.items()}


def read_run(folder: Path) -> Run:
    """The scores are those in its TensorBoard files."""
    try:
        with open_text(folder / "config.yaml") as file:
            sections = {name: values for name, values in yaml.safe_load(file).items() if isinstance(values, dict)}
        logs = decode_path(sections["common"]["tensorboard_logdir"] or "")
    except (yaml.YAMLError, AttributeError, KeyError):
        raise UserError(f"{folder / 'config.yaml'} is not the one that a run wrote. Restore it.") from None
    options = {f"{section}.{name}": value for section, values in sections.items() for name, value in values.items()}
    logs = folder / "tensorboard" if (folder / "tensorboard").is_dir() or not logs.name else logs  # it may have moved
    updates = 0
    scores: dict[str, float] = {}
    for split in sorted(
        (path for path in logs.glob("*") if path.is_dir() and path.name != "train"), key=lambda p: (p.name == "eval", p)
    ):
        step, scalars = _last_scalars(split)
        updates = max(updates, step)
        if accuracies := [value for tag, value in scalars.items() if tag.startswith("accuracy/")]:
            scalars["accuracy"] = statistics.fmean(accuracies)
        scores |= {f"{split.name}/{tag}": scalars[tag] for tag in ("loss", "accuracy") if tag in scalars}
        scores |= {tag: value for tag, value in scalars.items() if tag.startswith("eval/")}
    return Run(folder, options, updates, scores)


def compare(runs: list[Run]) -> list[dict[str, Any]]:
    """One entry for the runs that differ only in their seed, and are equally far."""
    keys = sorted({key for run in runs for key in run.options} - set(_UNTOLD))
    differing = [key for key in keys if len({str(run.options.get(key)) for run in runs}) > 1]
    groups = defaultdict(list)
    for run in runs:
        progress = bool(run.scores) if run.options.get("task.train_hours") else run.updates
        groups[progress, tuple(str(run.options.get(key)) for key in differing)].append(run)
    return [
        {
            "options": {key: group[0].options.get(key) for key in differing},
            "runs": [str(run.folder) for run in group],
            "seeds": [run.options.get(_SEED) for run in group],
            "updates": round(statistics.fmean(run.updates for run in group)),
            "scores": {name: _spread([r.scores[name] for r in group if name in r.scores]) for name in group[0].scores},
        }
        for group in groups.values()
    ]


def _spread(values: list[float]) -> dict[str, Any]:
    deviation = float(np.std(values, ddof=1)) if len(values) > 1 else None
    return {"mean": statistics.fmean(values), "deviation": deviation, "values": values}
