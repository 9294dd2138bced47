"""Paths inside a config.

OmegaConf 2.0 reads `${...}` in any string as a reference and has no escape for it, and Hydra's versions disagree on
backslashes. A path with such characters therefore travels as a percent-encoded `file://` address.
"""

import os
import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote_to_bytes

from mert_plugin.core.errors import UserError
from mert_plugin.core.urls import Location, is_url, location

_SCHEME = "file://"


def encode_path(path: str | Location) -> str:
    text = str(path)
    if re.search(r"\$\{|[\\']", text) or not text.isprintable():
        return _SCHEME + quote(os.fsencode(text))
    return text


def _decoded(value: Any) -> str:
    text = str(value)
    return os.fsdecode(unquote_to_bytes(text.removeprefix(_SCHEME))) if text.startswith(_SCHEME) else text


def _local(path: str | Path) -> str:
    """Refuses a URL, which would otherwise become a folder such as `./s3:/bucket`."""
    if is_url(path):
        raise UserError(f"{location(path)} is a URL, but this must be a local path. Mount the bucket, or copy it.")
    return os.path.expanduser(path)


def decode_path(value: Any) -> Path:
    return Path(_local(_decoded(value)))


def decode_location(value: Any) -> Location:
    """For an option that may be a URL. A path is made absolute."""
    return location(_decoded(value))


def absolute(path: str | Path) -> Path:
    """Make a path absolute without resolving symbolic links, which may be all that two nodes have in common."""
    return Path(os.path.abspath(_local(path)))


def path_override(key: str, path: str | Location) -> str:
    """A Hydra override that delivers `path` unchanged."""
    return f"{key}={path_value(path)}"


def path_value(path: str | Location) -> str:
    text = encode_path(path)
    return text if re.fullmatch(r"/[A-Za-z0-9_/.\-]*", text) else f"'{text}'"


FOLDER_OPTIONS = ("task.run_dir", "checkpoint.save_dir", "common.tensorboard_logdir")
UNTRAINED_FOLDER = "untrained"
BASELINE_FOLDERS = (UNTRAINED_FOLDER, "logmel")  # in TensorBoard's folder, named after the baselines of the probes


@dataclass(frozen=True)
class Folders:
    """Where a run writes."""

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
