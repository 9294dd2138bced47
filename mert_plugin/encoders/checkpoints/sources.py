"""Find the model that the user names: a checkpoint, a run folder, a Hugging Face folder or a hub name."""

import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml

from mert_plugin.config.checkpoint_folder import checkpoint_file, is_hub_name, model_prefix, without_own_prefix
from mert_plugin.config.paths import absolute
from mert_plugin.config.task import TaskOptions
from mert_plugin.core.errors import UserError
from mert_plugin.core.files import read_json
from mert_plugin.encoders.checkpoints.format import (
    LINEAGE,
    Checkpoint,
    DamagedCheckpoint,
    merged_low_rank,
    read_checkpoint,
    safe_load,
)
from mert_plugin.encoders.checkpoints.huggingface import HEADS, audio_options, foreign_trait, model_options, read_folder
from mert_plugin.encoders.checkpoints.muq import from_musicfm

CONFIG = "config.json"
MUSICFM = "minzwon/musicfm"  # on the hub, where it has no config


class _Offline(UserError):
    """The hub cannot be reached, and the cache does not have the file."""


def _downloaded(source: str, name: str) -> Path | None:
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

    try:
        return Path(hf_hub_download(source, name))
    except LocalEntryNotFoundError:
        raise _Offline(str(_not_given(source, "it did not answer, or refused"))) from None
    except EntryNotFoundError:
        return None
    except Exception as error:  # the hub's client passes on the errors of whichever HTTP library it uses
        raise _not_given(source, type(error).__name__) from None


class ModelFolder:
    """A Hugging Face folder, here or on the hub. A file of the hub is downloaded only when it is asked for."""

    def __init__(self, source: str | Path) -> None:
        self._is_on_hub, self.is_offline = is_hub_name(str(source)), False
        self.source = str(source if self._is_on_hub else absolute(source))
        if not (file := self.file(CONFIG)):
            raise _not_given(self.source, "it did not answer, or refused" if self.is_offline else f"it has no {CONFIG}")
        self.path = file.parent
        self.config: dict[str, Any] = read_json(file)
        if not isinstance(self.config, dict):
            raise UserError(f"{file} does not describe a model. Download or export it again.")

    @classmethod
    def find(cls, source: str | Path) -> "ModelFolder | None":
        is_on_hub = is_hub_name(str(source)) and str(source).lower() != MUSICFM
        return cls(source) if is_on_hub or (absolute(source) / CONFIG).is_file() else None

    def file(self, name: str) -> Path | None:
        """Return the local path of one of the model's files, or None if it has no such file."""
        if not self._is_on_hub:
            return path if (path := Path(self.source, name)).is_file() else None
        try:
            return _downloaded(self.source, name)
        except _Offline:
            self.is_offline = True
            return None

    def outline(self) -> Checkpoint:
        """Read the options of a model of ours, without its weights. Any other model is refused."""
        if trait := foreign_trait(self.config):
            raise _not_ours(self.source, f"has {trait}")
        extractor = read_json(file) if (file := self.file("preprocessor_config.json")) else {"do_normalize": False}
        task = TaskOptions(**audio_options(self.config, extractor))
        return Checkpoint(self.source, model_options(self.config), task, {})

    def checkpoint(self) -> Checkpoint:
        self.outline()  # before any weights are downloaded
        self.file(HEADS)
        if not self.file("model.safetensors"):
            self.file("pytorch_model.bin")
        checkpoint = read_folder(self.path)
        checkpoint.attachments[LINEAGE] = _lineage(self.file("README.md"), self.source if self._is_on_hub else None)
        return checkpoint


def _lineage(card: Path | None, hub_name: str | None) -> dict[str, list[str]]:
    """Read a model's parents and licences from the top of its card. A model on the hub is itself the parent."""
    stated: Any = None
    if card and (top := re.match(r"\s*---\n(.*?)\n---", card.read_text("utf-8-sig", "replace"), re.DOTALL)):
        with suppress(yaml.YAMLError):
            stated = yaml.safe_load(top[1])
    stated = (stated if isinstance(stated, dict) else {}) | ({"base_model": hub_name} if hub_name else {})
    values = {key: stated.get(key) for key in ("base_model", "license")}
    lists = {key: value if isinstance(value, list) else [value] for key, value in values.items()}
    return {key: [name for name in names if isinstance(name, str)] for key, names in lists.items()}


def is_onnx(source: str | Path) -> bool:
    return str(source).lower().endswith(".onnx") and not absolute(source).is_dir()


def read_source(source: str | Path) -> Checkpoint:
    """Read a model that this package can train and export. `encoders.loading.open_model` also reads other people's."""
    if model_prefix(source := without_own_prefix(str(source))):
        raise _not_ours(source, "is not a local path, and so names a model for a registered loader")
    if is_onnx(source):
        raise _not_ours(source, "is an ONNX file. If it is part of an export, give its folder")
    folder = ModelFolder.find(source)
    return folder.checkpoint() if folder else read_file(source)


def read_outline(source: str) -> Checkpoint:
    """Like `read_source`, but a model on the hub is judged by its config, and has no weights."""
    source = without_own_prefix(source)
    folder = ModelFolder.find(source) if is_hub_name(source) else None
    return folder.outline() if folder else read_source(source)


def read_file(source: str) -> Checkpoint:
    """Read a checkpoint of ours or of MusicFM, given its file, its folder or MusicFM's name on the hub."""
    files = (
        [_downloaded(source, name) for name in ("msd_stats.json", "pretrained_msd.pt")]
        if is_hub_name(source)
        else [None]
    )
    file = files[-1] or checkpoint_file(absolute(source))
    try:
        return _without_low_rank(read_checkpoint(file))
    except DamagedCheckpoint:
        raise
    except UserError:
        if not isinstance(state := safe_load(file, str(file)), dict) or not isinstance(state.get("state_dict"), dict):
            raise
    lineage = _lineage(None, source if is_hub_name(source) else None)
    return replace(from_musicfm(file, state["state_dict"]), attachments={LINEAGE: lineage})


def _without_low_rank(checkpoint: Checkpoint) -> Checkpoint:
    """Only a run that resumes needs the changes of LoRA apart from the weights."""
    if not checkpoint.model.lora_rank:
        return checkpoint
    if average := checkpoint.run_state.get("average"):
        checkpoint.run_state["average"] = merged_low_rank(checkpoint.weights | average)
    checkpoint.model.lora_rank = checkpoint.config["model"]["lora_rank"] = 0
    return replace(checkpoint, weights=merged_low_rank(checkpoint.weights))


def _not_ours(source: str | Path, reason: str) -> UserError:
    return UserError(
        f"{source} {reason}. Only MERT, MuQ, MusicFM and plain HuBERT models can be trained or exported. "
        "Other audio models can be run: by `mert embed`, `evaluate` and `probe`, and as teachers."
    )


def _not_given(name: str, reason: str) -> UserError:
    return UserError(
        f"{name} is not a local path, and could not be downloaded from the Hugging Face hub ({reason}). "
        "Check the name, or give a downloaded folder."
    )
