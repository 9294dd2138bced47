"""What gives features: a model, or a hand-made baseline. All are then pooled and probed alike."""

import hashlib
import inspect
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from mert_plugin.config.options.task import SAMPLE_RATE_HZ
from mert_plugin.dsp.cqt import OCTAVES, ConstantQ
from mert_plugin.dsp.framing import Framing
from mert_plugin.dsp.mel import MEL_BINS, LogMel
from mert_plugin.encoders.audio_encoder import AudioEncoder
from mert_plugin.encoders.backbone import States
from mert_plugin.encoders.external import ExternalEncoder
from mert_plugin.encoders.extractor import Extractor
from mert_plugin.encoders.loading import placed
from mert_plugin.storage.digests import digest, file_digest

T = TypeVar("T")

BASELINE_HOP_SAMPLES = 320
VECTOR_RATE_HZ = 2  # a model's one vector for a clip is repeated at this frame rate, to be pooled like any frames
_LIBRARIES = ("torch", "transformers", "mert_plugin")  # other code is the user's, and so may change between runs


class Source:
    name: str
    key: str  # changes whenever its features would
    framing: Framing
    extractor: Extractor

    def encode(self, clips: Sequence[np.ndarray], reduce: Callable[[int, Tensor], T]) -> list[T]:
        """Return `reduce` of each clip's index and its features [layers, frames, width]."""
        if self.extractor.model.gives_frames:
            return self.extractor.encode(clips, reduce)
        counts = [self.framing.frames(len(clip)) for clip in clips]
        return self.extractor.encode(clips, lambda index, vector: reduce(index, vector.expand(-1, counts[index], -1)))


def _features_key(model: AudioEncoder) -> str:
    """Return a digest of the weights, the options and the user's own code that the model's features depend on."""
    family: Any = None if isinstance(model, ExternalEncoder) else model.family
    classes = {type(part) for part in (family, *model.modules()) if part is not None}
    files = {inspect.getfile(c) for c in classes if c.__module__.split(".")[0] not in _LIBRARIES}
    own_code = sorted(file_digest(Path(file)) for file in files)
    if family is None:
        return digest(model.identity, model.framing, own_code)
    weights = hashlib.sha256()
    for tensor in model.state_dict().values():
        weights.update(np.ascontiguousarray(tensor.cpu().numpy()).data)
    return digest(weights.hexdigest(), family.options, model.framing, model.normalize, own_code)


class ModelSource(Source):
    def __init__(self, name: str, model: AudioEncoder, device: torch.device, precision: str | None = None) -> None:
        self.name, self.identity = name, _features_key(model)
        self.extractor = Extractor(placed(model, precision, device))
        self.key = self.identity + f"-{model.precision}" * (model.precision != "fp32")
        repeated = Framing(model.sample_rate, model.sample_rate // VECTOR_RATE_HZ, 1, 1)
        self.framing = model.framing if model.gives_frames else repeated


class _Spectrum(AudioEncoder):
    """A spectrum as a model with one layer."""

    framing, depth = Framing(SAMPLE_RATE_HZ, BASELINE_HOP_SAMPLES, 0), 0  # centred frames

    def __init__(self, transform: nn.Module, width: int, floor: float | None) -> None:
        super().__init__()
        self.transform, self.width, self._floor = transform, width, floor

    def states(self, waveform: Tensor, lengths: Tensor | None = None) -> States:
        values = self.transform(waveform)
        logs = values if self._floor is None else torch.log(values + self._floor)
        counts = torch.full((len(waveform),), waveform.shape[1]) if lengths is None else lengths
        return States((logs,), logs, self.framing.frames(counts))


class _Baseline(Source):
    def __init__(self, name: str, spectrum: _Spectrum) -> None:
        self.name = self.key = name
        self.framing, self.extractor = spectrum.framing, Extractor(spectrum)


def hand_made(device: torch.device) -> list[Source]:
    rates, bins = (SAMPLE_RATE_HZ, BASELINE_HOP_SAMPLES), 12 * OCTAVES
    return [
        _Baseline("logmel", _Spectrum(LogMel(*rates), MEL_BINS, None).to(device)),
        _Baseline("cqt", _Spectrum(ConstantQ(bins, *rates), bins, 1e-3).to(device)),
    ]
