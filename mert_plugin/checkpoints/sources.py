"""Find the model that the user names: a checkpoint, a run folder, a Hugging Face folder or a hub name."""

from pathlib import Path
from typing import Any

from mert_plugin.checkpoints.folder import checkpoint_file, is_hub_name, model_prefix
from mert_plugin.checkpoints.format import Checkpoint, read_checkpoint
from mert_plugin.checkpoints.huggingface import HEADS, foreign_trait, model_options, read_folder
from mert_plugin.config.options.task import SAMPLE_RATE_HZ, TaskOptions
from mert_plugin.config.paths import absolute
from mert_plugin.errors import UserError
from mert_plugin.storage.text import read_json

CONFIG = "config.json"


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
        return cls(source) if is_hub_name(str(source)) or (absolute(source) / CONFIG).is_file() else None

    def file(self, name: str) -> Path | None:
        """Return the local path of one of the model's files, or None if it has no such file."""
        if not self._is_on_hub:
            return path if (path := Path(self.source, name)).is_file() else None
        from huggingface_hub import hf_hub_download
        from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

        try:
            return Path(hf_hub_download(self.source, name))
        except LocalEntryNotFoundError:  # the hub cannot be reached, and the cache does not have the file
            self.is_offline = True
            return None
        except EntryNotFoundError:
            return None
        except Exception as error:  # the hub's client passes on the errors of whichever HTTP library it uses
            raise _not_given(self.source, type(error).__name__) from None

    def outline(self) -> Checkpoint:
        """Read the options of a MERT or HuBERT model, without its weights. Any other model is refused."""
        if trait := foreign_trait(self.config):
            raise _not_ours(self.source, f"has {trait}")
        return Checkpoint(self.source, model_options(self.config), TaskOptions(sample_rate=SAMPLE_RATE_HZ), {})

    def checkpoint(self) -> Checkpoint:
        self.outline()  # before any weights are downloaded
        for name in ("preprocessor_config.json", HEADS):
            self.file(name)
        if not self.file("model.safetensors"):
            self.file("pytorch_model.bin")
        return read_folder(self.path)


def is_onnx(source: str | Path) -> bool:
    return str(source).lower().endswith(".onnx") and not absolute(source).is_dir()


def read_source(source: str | Path) -> Checkpoint:
    """Read a model that this package can train and export. `encoders.loading.open_model` also reads other people's."""
    if model_prefix(str(source)):
        raise _not_ours(source, "is not a local path, and so names a model for a registered loader")
    if is_onnx(source):
        raise _not_ours(source, "is an ONNX file. If it is part of an export, give its folder")
    folder = ModelFolder.find(source)
    return folder.checkpoint() if folder else read_checkpoint(checkpoint_file(absolute(source)))


def _not_ours(source: str | Path, reason: str) -> UserError:
    return UserError(
        f"{source} {reason}. Only MERT and plain HuBERT models can be trained or exported, so give one of those. "
        "Other audio models can be run: by `mert embed`, `evaluate` and `probe`, and as teachers."
    )


def _not_given(name: str, reason: str) -> UserError:
    return UserError(
        f"{name} is not a local path, and could not be downloaded from the Hugging Face hub ({reason}). "
        "Check the name, or give a downloaded folder."
    )
