"""Features of a table's audio: their sources, their cache, and their extraction.

A source is a model or a hand-made baseline, and all are pooled and probed alike. Each file is decoded once, and each
source runs over it in padded batches.
"""

import hashlib
import inspect
import logging
import os
import tempfile
from collections import defaultdict
from collections.abc import Callable, Generator, Iterator, Sequence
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
from mert_plugin.dsp import fingerprints
from mert_plugin.dsp.decoding import windows
from mert_plugin.dsp.degradations import CHANGES, transposed
from mert_plugin.dsp.fingerprints import FingerprintCache, Sound
from mert_plugin.dsp.framing import Framing
from mert_plugin.dsp.spectra import MEL_BINS, OCTAVES, ConstantQ, LogMel, plain_linear
from mert_plugin.encoders.audio_encoder import AudioEncoder, Extractor
from mert_plugin.encoders.external import ExternalEncoder
from mert_plugin.encoders.family import States
from mert_plugin.encoders.loading import placed
from mert_plugin.evaluation.clips import DecodedAudio
from mert_plugin.evaluation.columns import WHOLE, Span
from mert_plugin.evaluation.sheets import Cell, Faults

logger = logging.getLogger(__name__)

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


class ModelIdentity(NamedTuple):
    features: str  # a digest of the weights, the options and the user's own code that its features depend on
    network: str  # of what it computes; options of training, such as its masks, do not count

    @classmethod
    def of(cls, model: AudioEncoder) -> "ModelIdentity":
        """This reads all the weights, once."""
        family: Any = None if isinstance(model, ExternalEncoder) else model.family
        classes = {type(part) for part in (family, *model.modules()) if part is not None}
        files = {inspect.getfile(c) for c in classes if c.__module__.split(".")[0] not in _LIBRARIES}
        own_code = sorted(file_digest(Path(file)) for file in files)
        if family is None:
            return cls(
                digest(identity := model.identity, model.framing, own_code), digest(identity, type(model).__name__)
            )
        weights = hashlib.sha256()
        for tensor in model.state_dict().values():
            weights.update(np.ascontiguousarray(tensor.cpu().numpy()).data)
        shape = [getattr(family.options, name) for name in family.weight_options]
        return cls(
            digest(weights.hexdigest(), family.options, model.framing, model.normalize, own_code),
            digest(weights.hexdigest(), shape, model.sample_rate, model.normalize, type(model).__name__),
        )


class ModelSource(FeatureSource):
    def __init__(
        self,
        name: str,
        model: AudioEncoder,
        device: torch.device,
        precision: str | None = None,
        identity: ModelIdentity | None = None,
    ) -> None:
        self.name, self.identity = name, (identity or ModelIdentity.of(model)).features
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


# The cache. Its files are named by the content of the audio and of the source, and may be deleted at any time.

_VERSION = 2  # raise it when features are made differently
_HEADER_BYTES = 8  # the number of layers and the width; float32 [samples, layers, width] follows


def clip_key(file: str, span: Span, change: str | int = "") -> str:
    """Name the features of an excerpt under one of the `CHANGES` or a transposition, given the digest of its file."""
    key = file if span == WHOLE else file + digest(*span)
    return key + digest(change) if change else key


class FeatureCache:
    """A clip's features have `rate_hz` samples a second, or one sample in all if `rate_hz` is 0."""

    def __init__(self, decoded_hz: int, root: Path | None = None) -> None:
        self.decoded_hz, self.sounds = decoded_hz, FingerprintCache(decoded_hz, root)
        self.folder = self.sounds.root / f"{_VERSION}-{decoded_hz}"

    def features(self, source: str, rate_hz: int, clip: str) -> Path:
        return self.folder / source / clip[:2] / f"{clip}.{rate_hz}"

    def links_file(self, clips: Sequence[str]) -> Path:
        """Return where the matches among these clips are cached."""
        return self.folder / f"links-{fingerprints.VERSION}" / f"{digest(clips)}.json"

    def _read(self, path: Path) -> np.ndarray:
        try:
            layers, width = np.fromfile(path, np.int32, 2)
            return np.memmap(path, np.float32, "r", _HEADER_BYTES).reshape(-1, layers, width)
        except (OSError, ValueError):
            path.unlink(missing_ok=True)
            raise UserError(f"{path} was damaged, and has been removed. Run the same command again.") from None

    def counts(self, source: str, rate_hz: int, clips: Sequence[str]) -> list[int]:
        """Return how many samples each clip has."""
        return [len(self._read(self.features(source, rate_hz, clip))) if rate_hz else 1 for clip in clips]

    def layers(
        self, source: str, rate_hz: int, clips: Sequence[str], counts: Sequence[int]
    ) -> Generator[np.ndarray, None, None]:
        """Yield each layer as [samples of all clips, width], through a file, since all may not fit in memory."""
        _, layers, width = self._read(self.features(source, rate_hz, clips[0])).shape
        with tempfile.TemporaryFile(dir=self.folder) as spool:
            start, total = 0, sum(counts)
            for clip, count in zip(clips, counts):
                values = self._read(self.features(source, rate_hz, clip))
                for layer in range(layers):
                    spool.seek(4 * width * (layer * total + start))
                    spool.write(values[:, layer].tobytes())
                start += count
            spool.flush()
            for layer in range(layers):
                yield np.asarray(np.memmap(spool, np.float32, "r", 4 * width * layer * total, (total, width)))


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


# Extraction.

MARGIN_SECONDS = 1  # neighbouring windows overlap by two margins, and each keeps the frames of one
WAITING_SECONDS = {"cpu": 320, "cuda": 2560}  # of windows that are sorted by length, so that there is little padding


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


class _Window(NamedTuple):
    job: Job
    audio: np.ndarray
    is_first: bool
    is_last: bool


def _reduced(frames: Tensor, source: FeatureSource, window: _Window, rate_hz: int, decoded_hz: int) -> np.ndarray:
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
        cache: FeatureCache,
        sounds: dict[str, Sound],
        device: torch.device,
        tick: Callable[[], None],
    ) -> None:
        """`sounds` has the files' sounds that are known, by their digests. `run` adds the others."""
        self._sources = {source.key: source for source in sources}.values()
        self._cache, self._sounds, self._tick, self._rate_hz = cache, sounds, tick, cache.decoded_hz
        self._waiting_samples = WAITING_SECONDS[device.type] * self._rate_hz
        self._open: dict[tuple[FeatureSource, int, str], _PooledWriter | _FrameWriter] = {}

    def _missing_rates(self, source: FeatureSource, job: Job) -> list[int]:
        return [r for r in job.rates if not self._cache.features(source.key, r, job.key).is_file()]

    def run(self, jobs: Sequence[Job], threads: int) -> None:
        for file in {job.digest for job in jobs} - self._sounds.keys():
            if sound := self._cache.sounds.get(file):
                self._sounds[file] = sound
        by_file = defaultdict(list)
        for job in jobs:
            if job.digest not in self._sounds or any(self._missing_rates(source, job) for source in self._sources):
                by_file[job.digest].append(job)
        waiting: list[_Window] = []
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
        if job.digest not in self._sounds:
            self._sounds[job.digest] = self._cache.sounds.add(job.digest, recording.blocks(job.cell, WHOLE))
        return recording

    def _windows(self, jobs: Sequence[Job], recording: DecodedAudio | UserError, faults: Faults) -> Iterator[_Window]:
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
                        yield _Window(job, change(audio, self._rate_hz), index == 0, is_last)

    def _model_input(self, source: FeatureSource, window: _Window) -> np.ndarray:
        framing, audio = source.framing, window.audio
        if framing.sample_rate_hz != self._rate_hz:
            audio = soxr.resample(audio, self._rate_hz, framing.sample_rate_hz)
        return np.pad(audio, (0, lack)) if (lack := framing.window_samples - len(audio)) > 0 else audio

    def _features(
        self, source: FeatureSource, waiting: list[_Window]
    ) -> Iterator[tuple[_Window, dict[int, np.ndarray]]]:
        """Yield each window that the cache lacks, with its features at each rate that is missing."""
        missing = [(window, rates) for window in waiting if (rates := self._missing_rates(source, window.job))]

        def reduce(index: int, frames: Tensor) -> dict[int, np.ndarray]:
            self._tick()
            window, rates = missing[index]
            return {rate_hz: _reduced(frames, source, window, rate_hz, self._rate_hz) for rate_hz in rates}

        windows = [window for window, _ in missing]
        return zip(windows, source.encode([self._model_input(source, window) for window in windows], reduce))

    def _extract(self, waiting: list[_Window]) -> None:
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
                        path = self._cache.features(source.key, rate_hz, window.job.key)
                        self._open[key] = _FrameWriter(path) if rate_hz else _PooledWriter(path)
                    if key in self._open:  # else another process had these features, and they have been deleted since
                        self._open[key].add(values)
                        if window.is_last:
                            self._open.pop(key).close()
