"""Feature extraction: each file is decoded once, and each source runs over it in padded batches."""

import hashlib
import inspect
import logging
import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
import soxr
import torch
from torch import Tensor, nn
from tqdm import tqdm

from mert_plugin.config.model import WINDOW_SECONDS
from mert_plugin.config.task import SAMPLE_RATE_HZ
from mert_plugin.core.errors import UserError
from mert_plugin.core.files import digest, file_digest, partial_name
from mert_plugin.core.parallel import in_threads
from mert_plugin.data import caches
from mert_plugin.dsp.decoding import windows
from mert_plugin.dsp.degradations import CHANGES, transposed
from mert_plugin.dsp.fingerprints import fingerprint_of
from mert_plugin.dsp.framing import Framing
from mert_plugin.dsp.spectra import MEL_BINS, OCTAVES, ConstantQ, LogMel, plain_linear
from mert_plugin.encoders.audio_encoder import AudioEncoder, Extractor
from mert_plugin.encoders.external import ExternalEncoder
from mert_plugin.encoders.family import States
from mert_plugin.encoders.loading import placed
from mert_plugin.evaluation.clips import WHOLE, DecodedAudio, Span
from mert_plugin.evaluation.sheets import Cell, Faults
from mert_plugin.evaluation.store import FeatureCache, Sound

logger = logging.getLogger(__name__)


# What gives features: a model, or a hand-made baseline. All are then pooled and probed alike.

T = TypeVar("T")

BASELINE_HOP_SAMPLES = 320
VECTOR_RATE_HZ = 2  # a model's one vector for a clip is repeated at this frame rate, to be pooled like any frames
_LIBRARIES = ("torch", "transformers", "mert_plugin")  # other code is the user's, and so may change between runs


class FeatureSource:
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


class ModelSource(FeatureSource):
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


class _Baseline(FeatureSource):
    def __init__(self, name: str, spectrum: _Spectrum) -> None:
        self.name = self.key = name
        self.framing, self.extractor = spectrum.framing, Extractor(spectrum)


def hand_made(device: torch.device) -> list[FeatureSource]:
    rates, bins = (SAMPLE_RATE_HZ, BASELINE_HOP_SAMPLES), 12 * OCTAVES
    return [
        _Baseline("logmel", _Spectrum(LogMel(*rates), MEL_BINS, None).to(device)),
        _Baseline("cqt", _Spectrum(ConstantQ(bins, *rates), bins, 1e-3).to(device)),
    ]


MARGIN_SECONDS = 1  # neighbouring windows overlap by two margins, and each keeps the frames of one
WAITING_SECONDS = {"cpu": 320, "cuda": 2560}  # of windows that are sorted by length, so that there is little padding


def clip_key(file: str, span: Span, change: str | int = "") -> str:
    """Name the features of an excerpt under one of the `CHANGES` or a transposition, given the digest of its file."""
    key = file if span == WHOLE else file + caches.digest(*span)
    return key + caches.digest(change) if change else key


@dataclass
class Job:
    """A clip to extract features from: a file or an excerpt of it, clean or changed."""

    cell: Cell
    path: Path
    digest: str
    rates: set[int] = field(default_factory=set)  # the frame rates that tasks need; 0 is one vector a clip
    span: Span = WHOLE
    change: str | int = ""  # a key of `CHANGES`, a transposition in semitones, or empty for the clean audio
    identical: list[tuple[Cell, Path]] = field(default_factory=list)  # other files with the same bytes

    @property
    def key(self) -> str:
        return clip_key(self.digest, self.span, self.change)


class ClipWindow(NamedTuple):
    job: Job
    audio: np.ndarray
    is_first: bool
    is_last: bool


class _PooledWriter:
    """Writes the mean and the standard deviation of a clip's frames."""

    def __init__(self, path: Path) -> None:
        self._path, self._sums = path, np.zeros(())

    def add(self, sums: np.ndarray) -> None:
        self._sums = self._sums + sums

    def close(self) -> None:
        count, total, squares = self._sums
        deviation = np.sqrt((squares / count - (total / count) ** 2).clip(0))
        (frames := _FrameWriter(self._path)).add(np.concatenate([total / count, deviation], axis=1)[None])
        frames.close()


class _FrameWriter:
    def __init__(self, path: Path) -> None:
        self._path, self._partial = path, partial_name(path)
        path.parent.mkdir(parents=True, exist_ok=True)

    def add(self, values: np.ndarray) -> None:
        with open(self._partial, "ab") as file:
            file.write(b"" if file.tell() else np.array(values.shape[1:], np.int32).tobytes())
            file.write(values.astype(np.float32).tobytes())

    def close(self) -> None:
        os.replace(self._partial, self._path)


def _reduced(frames: Tensor, source: FeatureSource, window: ClipWindow, rate_hz: int, decoded_hz: int) -> np.ndarray:
    """Drop the margins of `frames` [layers, frames, width]. Return sums if `rate_hz` is 0, else means at that rate."""
    framing, seconds = source.framing, len(window.audio) / decoded_hz
    times = (np.arange(frames.shape[1]) * framing.hop_samples + framing.first_middle) / framing.sample_rate_hz
    start, end = 0 if window.is_first else MARGIN_SECONDS, np.inf if window.is_last else seconds - MARGIN_SECONDS
    if not rate_hz:
        own = frames[:, slice(*np.searchsorted(times, [start, end]))]
        centre = frames[:, frames.shape[1] // 2]  # about which float32 sums are exact enough
        near = own - centre[:, None]
        centre, total, squares = (
            torch.stack([centre, near.sum(dim=1), near.square_().sum(dim=1)]).cpu().double().numpy()
        )
        count = np.full_like(total, own.shape[1])
        return np.stack([count, total + count * centre, squares + centre * (2 * total + count * centre)])
    steps = np.arange(start * rate_hz, np.ceil(min(end, seconds) * rate_hz - 1e-9))
    weights = np.floor(times * rate_hz) == steps[:, None]
    weights[np.arange(len(steps)), np.abs(times * rate_hz - steps[:, None] - 0.5).argmin(axis=1)] = True
    shares = torch.from_numpy(weights / weights.sum(axis=1, keepdims=True)).to(frames)
    return plain_linear(frames.mT, shares).permute(2, 0, 1).cpu().numpy()


class Extraction:
    def __init__(
        self,
        sources: Sequence[FeatureSource],
        store: FeatureCache,
        device: torch.device,
        tick: Callable[[], None],
        with_sounds: bool = True,
    ) -> None:
        """With `with_sounds`, each file's digest and fingerprint are stored too."""
        self._with_sounds = with_sounds
        self._sources, self._store, self._tick = {source.key: source for source in sources}.values(), store, tick
        self._rate_hz = self._store.decoded_hz
        self._waiting_samples = WAITING_SECONDS[device.type] * self._rate_hz
        self._open: dict[tuple[FeatureSource, int, str], _PooledWriter | _FrameWriter] = {}

    def _missing_rates(self, source: FeatureSource, job: Job) -> list[int]:
        return [r for r in job.rates if not self._store.features(source.key, r, job.key).is_file()]

    def _needs_sound(self, job: Job) -> bool:
        return self._with_sounds and not self._store.sound_file(job.digest).is_file()

    def run(self, jobs: Sequence[Job], threads: int) -> None:
        def is_done(job: Job) -> bool:
            return not self._needs_sound(job) and not any(self._missing_rates(s, job) for s in self._sources)

        by_file = defaultdict(list)
        for job in (job for job in jobs if not is_done(job)):
            by_file[job.digest].append(job)
        waiting: list[ClipWindow] = []
        samples, decoded = 0, in_threads(self._decoded, (own[0] for own in by_file.values()), threads, ahead=4)
        files = tqdm(
            zip(by_file.values(), decoded), "Extracting features", len(by_file), unit="file", delay=2, disable=None
        )
        with Faults() as faults:
            for own, recording in files:
                for window in self._windows(own, recording, faults):
                    waiting.append(window)
                    if (samples := samples + len(window.audio)) >= self._waiting_samples:
                        self._extract(waiting)
                        waiting, samples = [], 0
            self._extract(waiting)

    def _decoded(self, job: Job) -> DecodedAudio | UserError:
        try:
            recording = DecodedAudio(job.cell, job.path, self._rate_hz)
        except UserError as error:
            return error
        if str(recording.damage):
            logger.warning("%s is %s. What can be read is used.", job.path, recording.damage)
        if self._needs_sound(job):
            fingerprint = fingerprint_of(recording.blocks(job.cell, WHOLE), self._rate_hz)
            self._store.write_sound(job.digest, Sound(recording.digest, fingerprint))
        return recording

    def _windows(
        self, jobs: Sequence[Job], recording: DecodedAudio | UserError, faults: Faults
    ) -> Iterator[ClipWindow]:
        """Yield the windows of one file. After an error there are none, and files are decoded only to check them."""
        self._tick()
        size, step = WINDOW_SECONDS * self._rate_hz, (WINDOW_SECONDS - 2 * MARGIN_SECONDS) * self._rate_hz
        if isinstance(recording, UserError):
            faults.add(recording)
            for cell, path in (copy for job in jobs for copy in [(job.cell, job.path), *job.identical]):
                if path != jobs[0].path:
                    faults.add(cell.error(f"{path} has the same bytes as {jobs[0].path}. Fix it, or remove its row."))
            return
        with closing(recording):
            for job in jobs:
                with faults.caught():
                    blocks = recording.blocks(job.cell, job.span)
                    if isinstance(job.change, int):
                        blocks = transposed(blocks, self._rate_hz, job.change)
                    change = CHANGES.get(str(job.change), lambda audio, rate_hz: audio.copy())
                    for index, (audio, is_last) in enumerate(windows(() if faults else blocks, size, step)):
                        yield ClipWindow(job, change(audio, self._rate_hz), index == 0, is_last)

    def _model_input(self, source: FeatureSource, window: ClipWindow) -> np.ndarray:
        framing, audio = source.framing, window.audio
        if framing.sample_rate_hz != self._rate_hz:
            audio = soxr.resample(audio, self._rate_hz, framing.sample_rate_hz)
        return np.pad(audio, (0, lack)) if (lack := framing.window_samples - len(audio)) > 0 else audio

    def _features(
        self, source: FeatureSource, waiting: list[ClipWindow]
    ) -> Iterator[tuple[ClipWindow, dict[int, np.ndarray]]]:
        """Yield each window that the store lacks, with its features at each rate that is missing."""
        missing = [(window, rates) for window in waiting if (rates := self._missing_rates(source, window.job))]

        def reduce(index: int, frames: Tensor) -> dict[int, np.ndarray]:
            self._tick()
            window, rates = missing[index]
            return {rate_hz: _reduced(frames, source, window, rate_hz, self._rate_hz) for rate_hz in rates}

        windows = [window for window, _ in missing]
        return zip(windows, source.encode([self._model_input(source, window) for window in windows], reduce))

    def _extract(self, waiting: list[ClipWindow]) -> None:
        for source in self._sources:
            for window, results in self._features(source, waiting):
                for rate_hz, values in results.items():
                    if not np.isfinite(values).all():
                        raise UserError(
                            f"{source.name} gives NaN or infinite states for {window.job.path}. "
                            "Try an earlier checkpoint."
                        )
                    key = source, rate_hz, window.job.key
                    if window.is_first:
                        self._open[key] = (_FrameWriter if rate_hz else _PooledWriter)(
                            self._store.features(source.key, *key[1:])
                        )
                    if key in self._open:  # else another process had these features, and they have been deleted since
                        self._open[key].add(values)
                        if window.is_last:
                            self._open.pop(key).close()
