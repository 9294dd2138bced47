"""Runs side by side: the options that differ, and the last scores, with mean and spread over seeds."""

import dataclasses
import logging
import os
import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import yaml
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from mert_plugin.config.paths import BASELINE_FOLDERS, UNTRAINED_FOLDER, absolute, decode_path
from mert_plugin.config.support import OPTION_CLASSES
from mert_plugin.config.task import TaskOptions
from mert_plugin.core.errors import UserError, listed
from mert_plugin.core.files import open_text

logger = logging.getLogger(__name__)


# What must be the same in two runs for their validation accuracies, and their losses, to measure the same thing.

Config = Mapping[str, Any]  # by dotted name

_DEFAULTS = {f"{cls.SECTION}.{each.name}": each.default for cls in OPTION_CLASSES for each in dataclasses.fields(cls)}
_CLIPS_AND_LABELS = (
    *("task._name", "task.labels", "task.online_teachers", "task.label_rate", "task.sample_rate", "task.normalize"),
    *("task.min_sample_size", "task.max_keep_size", "dataset.max_valid_steps", "dataset.fixed_validation_seed"),
    *("model.audio_extract_type", "model.rq_codebook_size", "model.melrvq_bands", "task.crop_level_db"),
)
_VALIDATION_OR_TRAINING = {
    "model.valid_mask_prob": "model.mask_prob",
    "model.valid_mask_length": "model.mask_length",
    "task.valid_sample_size": "task.max_sample_size",
}
# These are prefixes, so that new weights and heads are covered.
_LOSS_PREFIXES = ("criterion.", "model.audio_", "model.skip_", "model.heads")


def _label_differences(configs: Sequence[Config]) -> list[str]:
    """List the options that make the runs validate on different clips, masks or labels."""
    names = [name for name in _CLIPS_AND_LABELS if _differ([_value(config, name) for config in configs])]
    for own, fallback in _VALIDATION_OR_TRAINING.items():
        if _differ([_value(config, own) or _value(config, fallback) for config in configs]):
            names.append(own if any(config.get(own) for config in configs) else fallback)
    data = {str(config.get("task.data")) for config in configs}
    labels = {str(config.get("task.label_dir") or config.get("task.data")) for config in configs}
    if len(data) > 1 and _differ(list(map(_contents, data))):
        names.append("task.data")
    elif len(labels) > 1 and _differ(list(map(_contents, labels))):
        names.append("task.label_dir")
    return names


def _loss_differences(configs: Sequence[Config]) -> list[str]:
    """List the options that give the runs' losses different terms or weights. A head's layer does not count."""
    names = {name for config in configs for name in config if name.startswith(_LOSS_PREFIXES)} - {*_CLIPS_AND_LABELS}
    names = {name for name in names if not (name.startswith("model.") and name.endswith("_layer"))}
    return [name for name in sorted(names) if _differ([_value(config, name) for config in configs])]


def _differ(values: list[Any]) -> bool:
    return any(value != values[0] for value in values)


def _value(config: Config, name: str) -> Any:
    """Read an option. An earlier release's config lacks the newer ones, and a list may be given as text."""
    value = config.get(name, _DEFAULTS.get(name))
    with suppress(yaml.YAMLError):
        return yaml.safe_load(value) if isinstance(value, str) else value
    return value


def _contents(path: str) -> object:
    """Identify a corpus by its files, so that a copy of it compares equal. A missing one is known by its path."""
    from mert_plugin.data.corpus import open_corpus  # runs on one corpus are compared without an audio library

    folder = Path(decode_path(path))
    with suppress(OSError, UserError):
        return open_corpus(TaskOptions(data=path)).identity() or folder
    return folder


# Reading runs and sweeps, and grouping them.

_SEED = "common.seed"
_NO_SPLITS = ("train", *BASELINE_FOLDERS)  # among the folders of TensorBoard
_HOURS_LEFT = "speed/hours_left"
_CLOCK_SLACK = 0.005  # of the hours: the rank that logs them need not be the one whose clock ends the run
_NOT_SHOWN = (
    *("task.run_dir", "checkpoint.save_dir", "common.tensorboard_logdir", "checkpoint.continue_once", _SEED),
    *("optimizer.lr", "lr_scheduler.lr", "lr_scheduler.total_num_update", "model.label_rate"),  # copies of others
)


@dataclass(frozen=True)
class Run:
    folder: Path
    options: dict[str, Any]
    updates: int  # at its last validation
    scores: dict[str, float]
    finished: bool | None  # whether it had used its `task.train_hours` at that validation; None without them


def run_folders(path: Path) -> list[Path]:
    """Return the run at `path`, or the runs of the sweep there."""
    found = [file.parent for file in (path / "config.yaml", *sorted(path.glob("*/config.yaml"))) if file.is_file()]
    if not found:
        raise UserError(f"{path} has no config.yaml. Give run folders, or the folder of a sweep.")
    return found


def _last_scalars(folder: Path) -> tuple[int, dict[str, float]]:
    events = EventAccumulator(str(folder), {"scalars": 1, "images": 1}, purge_orphaned_data=False).Reload()
    last = {tag: events.Scalars(tag)[-1] for tag in events.Tags()["scalars"]}
    return max((each.step for each in last.values()), default=0), {tag: each.value for tag, each in last.items()}


def _config(folder: Path) -> tuple[dict[str, Any], Path]:
    """Return a run's options by their dotted names, and the folder that it logged to."""
    try:
        with open_text(folder / "config.yaml") as file:
            sections = {name: values for name, values in yaml.safe_load(file).items() if isinstance(values, dict)}
        logs = decode_path(sections["common"]["tensorboard_logdir"] or "")
    except (yaml.YAMLError, AttributeError, KeyError):
        raise UserError(f"{folder / 'config.yaml'} is not the one that a run wrote. Restore it.") from None
    return {f"{section}.{name}": value for section, own in sections.items() for name, value in own.items()}, logs


def _differing(configs: Sequence[dict[str, Any]]) -> list[str]:
    keys = sorted({key for config in configs for key in config} - set(_NOT_SHOWN))
    return [key for key in keys if len({str(config.get(key)) for config in configs}) > 1]


def model_columns(models: Sequence[str]) -> dict[str, list[str]]:
    """Name the columns of a report, each with its models. A sweep gives a column for each setting, with its seeds."""
    columns: dict[str, list[str]] = {}
    for model in dict.fromkeys(models):
        is_model = any((absolute(model) / name).exists() for name in ("config.yaml", "config.json", "checkpoints"))
        if is_model or not (files := sorted(absolute(model).glob("*/config.yaml"))):
            columns[model] = [model]
            continue
        differing = _differing(configs := [_config(file.parent)[0] for file in files])
        for file, config in zip(files, configs):
            setting = ", ".join(f"{key}={config.get(key)}" for key in differing)
            name = f"{model}: {setting}" if setting and len(models) > 1 else setting or model
            columns.setdefault(name, []).append(os.path.join(model, file.parent.name))
    return columns


def read_run(folder: Path) -> Run:
    """Read a run's config, and its last scores from its TensorBoard files."""
    options, logs = _config(folder)
    logs = folder / "tensorboard" if (folder / "tensorboard").is_dir() or not logs.name else logs  # it may have moved
    steps = []
    scores: dict[str, float] = {}
    for split in sorted(
        (path for path in logs.glob("*") if path.is_dir() and path.name not in _NO_SPLITS),
        key=lambda p: (p.name == "eval", p),
    ):
        step, scalars = _last_scalars(split)
        steps.append(step)
        if accuracies := [value for tag, value in scalars.items() if tag.startswith("accuracy/")]:
            scalars["accuracy"] = statistics.fmean(accuracies)
        scores |= {f"{split.name}/{tag}": scalars[tag] for tag in ("loss", "accuracy", "retrieval") if tag in scalars}
        scores |= {tag: value for tag, value in scalars.items() if tag.startswith("eval/")}
    baseline = logs / UNTRAINED_FOLDER
    if "eval/mean" in scores and baseline.is_dir() and (untrained := _last_scalars(baseline)[1]):
        scores["eval/mean over untrained"] = scores["eval/mean"] - untrained["eval/mean"]
    hours = options.get("task.train_hours")
    finished = _had_used_hours(logs / "train", hours, min(steps, default=0)) if hours else None
    return Run(folder, options, max(steps, default=0), scores, finished)


def _had_used_hours(train_logs: Path, hours: float, update: int) -> bool:
    """Tell whether the run had used its hours by the validation at `update`, which follows that update's log."""
    logged, scalars = _last_scalars(train_logs) if train_logs.is_dir() else (0, {})
    return logged <= update and scalars.get(_HOURS_LEFT, hours) <= _CLOCK_SLACK * hours


def _comparable_scores(runs: list[Run]) -> list[str]:
    """List the scores that mean the same in all runs. Log which are left out, and why."""
    names = list(dict.fromkeys(name for run in runs for name in run.scores))
    configs = [run.options for run in runs if run.scores]
    if differences := _label_differences(configs):
        kept = [name for name in names if name.startswith("eval/")]
        reason = "validate on different data, masks or targets"
    else:
        differences = _loss_differences(configs)
        kept = [name for name in names if name.startswith("eval/") or not (differences and name.endswith("/loss"))]
        reason = "have different terms or weights in their loss"
    if left_out := [name for name in names if name not in kept]:
        logger.warning(
            "These runs %s (%s), so the comparison leaves out %s. Compare only runs that agree in that, "
            "or use the `eval/` scores of task.evaluate.",
            reason,
            listed(differences),
            listed(left_out),
        )
    return kept


def compare(runs: list[Run]) -> list[dict[str, Any]]:
    """Group the runs that differ only in their seed and have trained equally long, in updates or in hours.

    Each group has only the scores that are comparable across all `runs`.
    """
    differing = _differing([run.options for run in runs])
    names, groups = _comparable_scores(runs), defaultdict(list)
    for run in runs:
        progress = "finished" if run.finished else (run.updates, tuple(run.scores))
        groups[progress, tuple(str(run.options.get(key)) for key in differing)].append(run)
    return [
        {
            "options": {key: group[0].options.get(key) for key in differing},
            "runs": [str(run.folder) for run in group],
            "seeds": [run.options.get(_SEED) for run in group],
            "updates": round(statistics.fmean(run.updates for run in group)),
            "finished": group[0].finished,
            "scores": {
                name: _spread(values)
                for name in names
                if (values := [run.scores[name] for run in group if name in run.scores])
            },
        }
        for group in groups.values()
    ]


def _spread(values: list[float]) -> dict[str, Any]:
    deviation = float(np.std(values, ddof=1)) if len(values) > 1 else None
    return {"mean": statistics.fmean(values), "deviation": deviation, "values": values}
