"""File names in a run's checkpoint folder, and the run's lock. It imports no torch, so the launcher can use it."""

import os
import pickle
import re
import socket
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from mert_plugin.config.paths import Folders
from mert_plugin.config.run import RunConfig
from mert_plugin.config.sections import LAST_CHECKPOINT
from mert_plugin.core.errors import UserError
from mert_plugin.core.files import locked, read_json, write_text

BEST_CHECKPOINT = "checkpoint_best.pt"
ROLLBACKS = "rollbacks.json"
MODEL_PREFIX = r"[a-z][a-z0-9_]+"  # of a model that a registered loader reads, as in mine:NAME
DAMAGED_SUFFIX = ".damaged"
MILESTONE = r"checkpoint_\d+_(\d+)\.pt"  # epoch and updates, as fairseq names them
RECENT = r"checkpoint_recent_(\d+)\.pt"
EPOCH = r"checkpoint(\d+)\.pt"
AMONG_BEST = r"checkpoint\.best_.*_(\d+)\.pt"  # the metric, its value and the updates


def among_best(metric: str, score: float, updates: int) -> str:
    return f"checkpoint.best_{metric.replace('/', '_')}_{score:.6f}_{updates}.pt"


def best_files(folder: Path, metric: str) -> dict[Path, float]:
    """Return the files kept by `keep_best_checkpoints`, each with its score."""
    pattern = rf"checkpoint\.best_{re.escape(metric.replace('/', '_'))}_(-?[0-9.]+)_\d+\.pt"
    matches = {file: re.fullmatch(pattern, file.name) for file in folder.glob("checkpoint.best_*")}
    return {file: float(match[1]) for file, match in matches.items() if match}


def numbered(folder: Path, *patterns: str) -> list[tuple[int, Path]]:
    """Return the files that match a pattern, each with the number in its name, highest first."""
    files = list(folder.iterdir()) if folder.is_dir() else []
    matches = [(re.fullmatch(pattern, file.name), file) for file in files for pattern in patterns]
    return sorted(((int(match[1]), file) for match, file in matches if match), reverse=True)


def candidates(folder: Path) -> list[Path]:
    """List the checkpoints that a run can resume from, in the order in which to try them."""
    others = [file for _, file in numbered(folder, MILESTONE, RECENT) + numbered(folder, EPOCH)]
    return [file for file in (folder / LAST_CHECKPOINT, *others, folder / BEST_CHECKPOINT) if file.is_file()]


def checkpoint_file(path: Path) -> Path:
    """Return `path` if it is a file, or else the newest checkpoint in that run folder or checkpoint folder."""
    if path.is_file():
        return path
    found = candidates(path / "checkpoints") or candidates(path) or list(filter(None, [musicfm_file(path)]))
    if not found:
        example = next((f" such as {file}" for file in sorted(path.glob("*.pt"))), "")
        raise UserError(
            f"There is no checkpoint at {path}. Give a run folder that has saved one, or a .pt file{example}."
        )
    return found[0]


def rollbacks(folder: Path) -> list[str]:
    """List the `--resume-from` checkpoints that this run has already rolled back to."""
    return list(read_json(folder / ROLLBACKS)) if (folder / ROLLBACKS).is_file() else []


def resume_sources(run: RunConfig) -> list[Path]:
    """List what `run` would resume from, in the order in which to try them. It is empty for a new run."""
    folder = run.folders().checkpoints
    return (
        [run.resume_from] if run.resume_from and str(run.resume_from) not in rollbacks(folder) else candidates(folder)
    )


class _Skipped(dict[Any, Any]):
    """Stands in for every class and function that a checkpoint names, so that none of them runs."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__()


class _PlainValues(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type:
        return _Skipped

    def persistent_load(self, identity: Any) -> None:
        return None


def resumed_config(run: RunConfig) -> dict[str, Any] | None:
    """Read the config of the checkpoint that `run` would resume from, without its tensors."""
    for path in resume_sources(run):
        with suppress(Exception), zipfile.ZipFile(checkpoint_file(path)) as archive:  # the workers report any damage
            with archive.open(next(name for name in archive.namelist() if name.endswith("/data.pkl"))) as file:
                config = _PlainValues(file).load()["cfg"]
            return dict(config) if config["task"] else None
    return None


def make_folders(folders: Folders) -> None:
    for folder in (folders.run, folders.checkpoints):
        try:
            folder.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryFile(dir=folder):
                pass
        except OSError as error:
            raise UserError(f"Cannot write to {folder}: {error.strerror}. Choose another with task.run_dir.") from None


@contextmanager
def hold_run(folders: Folders) -> Iterator[None]:
    """Keep other runs out of the checkpoint folder for as long as this process lives."""
    make_folders(folders)
    holder = folders.checkpoints / ".holder"
    with ExitStack() as stack:
        try:
            stack.enter_context(locked(folders.checkpoints / ".lock", wait=False))
        except BlockingIOError:
            who = holder.read_text() if holder.is_file() else "another process"
            raise UserError(
                f"Another process is training in {folders.run} ({who}). Stop it first, or choose another folder with "
                "task.run_dir."
            ) from None
        write_text(holder, f"process {os.getpid()} on {socket.gethostname()}")
        yield


def model_prefix(source: str) -> str | None:
    """Return the prefix of `PREFIX:NAME`, unless that is a path here or a URL."""
    match = re.match(rf"({MODEL_PREFIX}):(?!//)", source)
    return match[1] if match and not os.path.exists(source.partition("/")[0]) else None


def without_own_prefix(source: str) -> str:
    """`muq:NAME` is another way to write the NAME of a MuQ model."""
    return source.removeprefix("muq:") if model_prefix(source) == "muq" else source


def musicfm_file(folder: Path) -> Path | None:
    """Return the weights in a copy of MusicFM's repository. Of its two, those of the Million Song Dataset count."""
    return next(filter(Path.is_file, (folder / f"pretrained_{corpus}.pt" for corpus in ("msd", "fma"))), None)


def is_model_name(source: str) -> bool:
    """Tell whether `source` names a model on the hub or for a loader, and so is no path."""
    return is_hub_name(source) or model_prefix(source) is not None


def is_hub_name(source: str) -> bool:
    """Tell whether `source` is a hub name, `owner/model`. If the folder `owner` exists, it is a local path instead."""
    owner = source.partition("/")[0]
    shaped = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", source, re.ASCII) and not source.endswith(".pt")
    return bool(shaped) and owner != "runs" and not os.path.exists(owner)
