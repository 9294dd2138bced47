"""What must be the same in two runs for their validation accuracies, and their losses, to measure the same thing."""

import dataclasses
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from mert_plugin.config.options.support import OPTION_CLASSES
from mert_plugin.config.paths import decode_path
from mert_plugin.data.packs.generation import read_generation
from mert_plugin.errors import UserError
from mert_plugin.storage.digests import file_digest
from mert_plugin.storage.stores import store_at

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
_MOST_READ_BYTES = 16 << 20


def label_differences(configs: Sequence[Config]) -> list[str]:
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


def loss_differences(configs: Sequence[Config]) -> list[str]:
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
    folder = Path(decode_path(path))
    with suppress(OSError, UserError):
        if generation := read_generation(store_at(folder)):  # an index is named after its content
            labels = {name: teacher.identity for name, teacher in generation.teachers.items()}
            return {name: split.index for name, split in generation.splits.items()}, labels
        sizes = {file: file.stat().st_size for file in folder.glob("[!.]*") if file.is_file()}
        if sizes:
            return {file.name: file_digest(file) if size <= _MOST_READ_BYTES else size for file, size in sizes.items()}
    return folder
