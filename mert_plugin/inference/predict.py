"""A fine-tuned model's predictions for tracks of any length."""

import functools
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor

from mert_plugin.core.errors import UserError
from mert_plugin.dsp.chords import NO_CHORD
from mert_plugin.dsp.decoding import DecodeError, blocks_of
from mert_plugin.dsp.music import METERS, Segment, as_segments, find_downbeats, smoothed, tempo_bpm, track_beats
from mert_plugin.encoders.audio_encoder import AudioEncoder
from mert_plugin.encoders.checkpoints.format import Checkpoint
from mert_plugin.encoders.loading import encoder_of, placed
from mert_plugin.inference.embed import Embedder, every_frame
from mert_plugin.inference.tracks import Blocks, Mean, ResultBuilder, WindowOutput
from mert_plugin.models.heads.tasks import TaskHead, TimedHead, head_of

_STEPS_PER_SECOND = 50
_REACH_STEPS = 3  # a sound counts for so many steps on each side
_SILENT_SHARE = 1e-3  # of the track's highest peak, which is 60 dB below it
_DITHER_PEAK = 1e-4  # three steps of 16-bit audio


class PeakMeter:
    """Finds where a track is silent."""

    def __init__(self, rate_hz: int) -> None:
        self._rate_hz, self._step_samples = rate_hz, rate_hz // _STEPS_PER_SECOND
        self._peaks: list[np.ndarray] = []
        self._rest = np.zeros(0, np.float32)
        self._samples = 0

    def through(self, blocks: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
        """Yield a track's blocks unchanged, and measure them."""
        for block in blocks:
            levels = np.concatenate([self._rest, np.abs(block)])
            whole, self._rest = np.split(levels, [len(levels) - len(levels) % self._step_samples])
            self._peaks.append(whole.reshape(-1, self._step_samples).max(axis=1))
            self._samples += len(block)
            yield block

    @property
    def seconds(self) -> float:
        return self._samples / self._rate_hz

    @property
    def is_all_silent(self) -> bool:
        return all(levels.max(initial=0) < _DITHER_PEAK for levels in (*self._peaks, self._rest))

    def is_silent(self, times: np.ndarray) -> np.ndarray:
        """Tell for each time, in seconds, whether the measured track is silent around it."""
        peaks = np.concatenate([*self._peaks, [self._rest.max(initial=0)]])
        threshold = max(_SILENT_SHARE * peaks.max(), _DITHER_PEAK)
        is_quiet = ndimage.maximum_filter1d(peaks, 2 * _REACH_STEPS + 1) < threshold
        return is_quiet[(times * self._rate_hz // self._step_samples).astype(int).clip(0, len(peaks) - 1)]


@dataclass(frozen=True)
class ClipPrediction:
    """The answer for a class, a key, tags or numbers."""

    labels: list[str]  # the class, the key, or the tags that are more likely than not. Silence has no key.
    scores: dict[str, float]  # the probability of each class, key or tag, or each number in its own unit

    @property
    def label(self) -> str:
        """The class or the key, or the tags joined by `;`."""
        return ";".join(self.labels)


@dataclass(frozen=True)
class BeatPrediction:
    beats: np.ndarray  # in seconds
    downbeats: np.ndarray | None  # the beats that begin a bar; None if the model has not learnt them
    tempo: float | None  # in beats per minute; None if there are fewer than two beats


@dataclass(frozen=True)
class SegmentPrediction:
    segments: list[Segment]  # they cover the track


Prediction = ClipPrediction | BeatPrediction | SegmentPrediction


def _moments(states: Tensor) -> Tensor:
    exact = states.double() if states.is_cpu or states.is_cuda else states
    return torch.stack([exact.sum(dim=1), exact.square().sum(dim=1)])


class ClipBuilder(ResultBuilder[Prediction]):
    """A head reads only the mean and the deviation over time. Two frames that have both stand in for the track."""

    def __init__(self, head: TaskHead, rate_hz: int) -> None:
        self._head, self._meter, self._moments = head, PeakMeter(rate_hz), Mean("float64")

    def listen(self, blocks: Blocks) -> Blocks:
        return self._meter.through(blocks)

    def add(self, piece: WindowOutput) -> None:
        self._moments.add(piece)

    @torch.no_grad()
    def finish(self) -> ClipPrediction:
        kind, outputs = self._head.target.kind, self._head.target.outputs
        if kind == "key" and self._meter.is_all_silent:
            return ClipPrediction([], dict.fromkeys(outputs, 1 / len(outputs)))
        means, squares = torch.from_numpy(self._moments.finish())
        deviations = (squares - means.square()).clamp(min=0).sqrt()
        frames = torch.stack([means - deviations, means + deviations], dim=1).float()
        scores = dict(zip(outputs, self._head.answers(frames[:, None].unbind())[0].tolist()))
        if kind == "tags":
            return ClipPrediction([name for name, score in scores.items() if score > 0.5], scores)
        return ClipPrediction([] if kind == "regression" else [max(scores, key=scores.__getitem__)], scores)


class TimedBuilder(ResultBuilder[Prediction]):
    """Beats or segments. Of each window it keeps only the head's mix of the layers."""

    def __init__(self, head: TimedHead, rate_hz: int) -> None:
        self._head, self._meter = head, PeakMeter(rate_hz)
        self._mixed: list[Tensor] = []

    def listen(self, blocks: Blocks) -> Blocks:
        return self._meter.through(blocks)

    @torch.no_grad()
    def add(self, piece: WindowOutput) -> None:
        self._mixed.append(self._head.mixed(torch.from_numpy(piece.values)[:, None].unbind()))

    @torch.no_grad()
    def finish(self) -> BeatPrediction | SegmentPrediction:
        head, target, meter = self._head, self._head.target, self._meter
        probabilities = head.probabilities(head.logits(torch.cat(self._mixed, dim=1)))[0].numpy()
        times = head.grid.seconds(np.arange(len(probabilities)))
        is_silent = meter.is_silent(times)  # few training songs have silence, so the head's answers there are arbitrary
        if target.kind == "beats":
            return _beats(probabilities * ~is_silent[:, None], head, meter.seconds)
        if NO_CHORD in target.outputs and target.semitone_up is not None:
            probabilities[is_silent] = [name == NO_CHORD for name in target.outputs]
        path = smoothed(probabilities, target.segment_seconds * head.rate_hz)
        return SegmentPrediction(as_segments(path, target.outputs, times, meter.seconds))


def _beats(probabilities: np.ndarray, head: TimedHead, seconds: float) -> BeatPrediction:
    places = track_beats(probabilities[:, 0], head.rate_hz)
    beats, downbeats = head.grid.seconds(places).clip(0, seconds), None
    if probabilities.shape[1] > 1:
        nearby = ndimage.maximum_filter1d(probabilities[:, 1], 5)
        downbeats = beats[find_downbeats(nearby[np.rint(places).astype(int)], head.target.meters or METERS)]
    return BeatPrediction(beats, downbeats, tempo_bpm(beats))


class Predictor:
    """The `Computation` of predictions."""

    def __init__(
        self, checkpoint: Checkpoint, encoder: AudioEncoder | None = None, precision: str | None = None
    ) -> None:
        """`encoder` is the checkpoint's own, if it has been built already. It then keeps its device and precision."""
        if (head := head_of(checkpoint)) is None:
            raise UserError(
                f"{checkpoint.source} is not fine-tuned. Give the --out folder of `mert finetune` or `mert probe`."
            )
        self._head, self.target = head, head.target
        encoder = placed(encoder_of(checkpoint), precision) if encoder is None else encoder
        reduce = every_frame if isinstance(head, TimedHead) else _moments
        self.embedder = Embedder(encoder, range(head.depth + 1), reduce=reduce)
        self.windowing, self.precision = self.embedder.windowing, encoder.precision
        self._rate_hz = checkpoint.task.sample_rate

    def new_result(self) -> ResultBuilder[Prediction]:
        if isinstance(self._head, TimedHead):
            return TimedBuilder(self._head, self._rate_hz)
        return ClipBuilder(self._head, self._rate_hz)

    def each(self, tracks: Sequence[Callable[[], Blocks]]) -> Generator[Prediction | DecodeError, None, None]:
        """Yield each track's prediction, or its error, in order."""
        return self.embedder.each(tracks, self.new_result)

    def for_files(self, files: Sequence[Path]) -> Generator[Prediction | DecodeError, None, None]:
        return self.each([functools.partial(blocks_of, file, self._rate_hz) for file in files])
