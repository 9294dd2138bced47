"""Load an encoder for inference. This needs no corpus, and needs fairseq only for a user's own model class."""

import gc
import logging
from pathlib import Path
from typing import TypeVar

import torch
from torch import Tensor, nn

from mert_plugin.config.checkpoint_folder import model_prefix, without_own_prefix
from mert_plugin.config.paths import absolute
from mert_plugin.config.task import CLASSIFIER
from mert_plugin.core.devices import PRECISIONS
from mert_plugin.core.errors import UserError, listed
from mert_plugin.core.processes import cpu_has
from mert_plugin.dsp.spectra import fitted_tensors, set_exact_fft
from mert_plugin.encoders.audio_encoder import AudioEncoder, default_precision
from mert_plugin.encoders.checkpoints.format import Checkpoint, label_state, merged_low_rank
from mert_plugin.encoders.checkpoints.huggingface import foreign_trait
from mert_plugin.encoders.checkpoints.sources import ModelFolder, is_onnx, read_file
from mert_plugin.encoders.external import ExternalEncoder, load_registered
from mert_plugin.encoders.family import Backbone, States, normalised_clips
from mert_plugin.encoders.onnx_file import OnnxEncoder
from mert_plugin.encoders.pretrained import load_pretrained

logger = logging.getLogger(__name__)

_CPU_FLAGS = {"bf16": "bf16", "fp16": "_fp16", "int8": "avx512_vnni"}  # that torch's fast kernels need

Encoder = TypeVar("Encoder", bound=AudioEncoder)
OpenModel = Checkpoint | ExternalEncoder  # ours, from which an encoder can be built, or another's, ready to run


class MusicEncoder(Backbone, AudioEncoder):
    def __init__(self, checkpoint: Checkpoint, trained: bool = True) -> None:
        """If `trained` is false, keep the random initial weights and load only the corpus statistics."""
        projects = "post_extract_proj.weight" in checkpoint.weights
        super().__init__(checkpoint.model, checkpoint.task.sample_rate, always_project=projects)
        self.normalize, self.width, self.depth = checkpoint.task.normalize, self.family.width, self.family.layers
        _load(self, checkpoint, trained)
        self.eval()

    def states(self, waveform: Tensor, lengths: Tensor | None = None) -> States:
        return self.lower_states(waveform, lengths, self.depth)

    def lower_states(self, waveform: Tensor, lengths: Tensor | None, depth: int) -> States:
        audio = normalised_clips(waveform, lengths) if self.normalize else waveform
        return self.encode(*self._first_input(audio, lengths), tuple(range(depth, self.depth)))


class WholeModel(AudioEncoder):
    """Wraps a user's subclass of the pretraining model, which may compute its states differently."""

    def __init__(self, model: Backbone, normalize: bool) -> None:
        super().__init__()
        self.model, self.normalize = model, normalize
        self.family, self.framing = model.family, model.framing
        self.width, self.depth = model.family.width, model.family.layers

    def states(self, waveform: Tensor, lengths: Tensor | None = None) -> States:
        return self.model.states(normalised_clips(waveform, lengths) if self.normalize else waveform, lengths)


def _load(model: nn.Module, checkpoint: Checkpoint, trained: bool) -> None:
    own = model.state_dict()
    wanted = own if trained else [name for names in fitted_tensors(model).values() for name in names]
    stored = {"mask_emb": own["mask_emb"], **merged_low_rank(checkpoint.weights)}  # some exports leave it out
    if wrong := [name for name in wanted if name not in stored or stored[name].shape != own[name].shape]:
        raise UserError(f"The weights in {checkpoint.source} do not match its config: {listed(wrong)}.")
    model.load_state_dict(own | {name: stored[name] for name in wanted})


def subclass_name(checkpoint: Checkpoint) -> str | None:
    name = (checkpoint.config.get("model") or {}).get("_name")
    return None if name in (None, "mert", CLASSIFIER) else str(name)


def _subclass(checkpoint: Checkpoint, trained: bool) -> WholeModel:
    from fairseq import models, tasks
    from omegaconf import OmegaConf

    cfg = OmegaConf.create({section: checkpoint.config[section] for section in ("task", "model")})
    if cfg.model._name not in models.MODEL_REGISTRY or cfg.task._name not in tasks.TASK_REGISTRY:
        raise UserError(
            f"{checkpoint.source} holds a model of your own, {cfg.model._name}. Name the folder that registers it in "
            "--user-dir; in Python, import it first."
        )
    task = tasks.setup_task(cfg.task)
    task.load_state_dict({**checkpoint.task_state, **label_state(checkpoint.label_sets.values())})
    model = task.build_model(cfg.model, from_checkpoint=True)
    _load(model, checkpoint, trained)
    return WholeModel(model, checkpoint.task.normalize).eval()


def encoder_of(checkpoint: Checkpoint, trained: bool = True) -> AudioEncoder:
    """Build a checkpoint's encoder. The caller's random state is unchanged, and untrained weights are repeatable."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        encoder = (_subclass if subclass_name(checkpoint) else MusicEncoder)(checkpoint, trained)
    set_exact_fft(encoder, True)
    return encoder


def open_model(source: str | Path) -> OpenModel:
    """Read any MODEL: a checkpoint, a run folder, a Hugging Face folder or hub name, an .onnx file or `PREFIX:NAME`."""
    name = without_own_prefix(str(source))
    with torch.random.fork_rng(devices=[]):
        if model_prefix(name):
            encoder = load_registered(name)
        elif is_onnx(name):
            encoder = OnnxEncoder(path := absolute(name))
            name = str(path)
        elif not (folder := ModelFolder.find(name)):
            return read_file(name)
        elif not foreign_trait(folder.config):
            return folder.checkpoint()
        else:
            encoder, name = load_pretrained(folder), folder.source
    encoder.source = name
    return encoder.eval()


def trained_encoder(model: OpenModel) -> AudioEncoder:
    return encoder_of(model) if isinstance(model, Checkpoint) else model


def untrained_encoder(model: OpenModel) -> AudioEncoder | None:
    """Return the same network with random weights. An ONNX file has none."""
    return encoder_of(model, trained=False) if isinstance(model, Checkpoint) else model.untrained()


def load_encoder(source: str | Path) -> AudioEncoder:
    """Load anything that `open_model` reads, in eval mode on the CPU."""
    return trained_encoder(open_model(source))


def best_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def device_for(precision: str | None) -> torch.device:
    return torch.device("cpu") if precision == "int8" else best_device()


def placed(model: Encoder, precision: str | None = None, device: torch.device | str | None = None) -> Encoder:
    """Move a model to `device`, by default the fastest that has `precision`, and set that or the device's default."""
    if precision not in (None, *PRECISIONS):
        raise UserError(f"The precision {precision} is not one of {', '.join(PRECISIONS)}.")
    device = torch.device(device or device_for(precision))
    if precision == "int8" and device.type != "cpu":
        raise UserError("int8 runs only on a CPU. On a GPU, use bf16 or fp16.")
    if device.type == "cpu" and precision in _CPU_FLAGS and not cpu_has(_CPU_FLAGS[precision]):
        logger.warning("This CPU has no instructions for %s, so fp32 would be much faster.", precision)
    model.precision = precision or default_precision(device)
    return model.to(device)


def release_gpu_memory() -> None:
    """Return torch's cached GPU memory to the driver, so that other processes can use it."""
    if torch.cuda.is_initialized():
        gc.collect()
        torch.cuda.empty_cache()
