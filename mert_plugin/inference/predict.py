"""A fine-tuned model's predictions for tracks of any length."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from scipy import ndimage

from mert_plugin.audio.decode import Damage, decode
from mert_plugin.checkpoints.format import Checkpoint
from mert_plugin.encoders.audio_encoder import AudioEncoder
from mert_plugin.encoders.loading import best_device, encoder_of
from mert_plugin.errors import UserError
from mert_plugin.inference.embed import Embedder
from mert_plugin.inference.silence import PeakMeter
from mert_plugin.models.heads.tasks import BeatHead, TimedHead, head_of
from mert_plugin.music.beats import METERS, find_downbeats, tempo_bpm, track_beats
from mert_plugin.music.chords import NO_CHORD
from mert_plugin.music.segments import Segment, as_segments, smoothed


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


class Predictor:
    def __init__(self, checkpoint: Checkpoint, encoder: AudioEncoder | None = None) -> None:
        """`encoder` is the checkpoint's own, if it has been built already."""
        if (head := head_of(checkpoint)) is None:
            raise UserError(f"{checkpoint.source} is not fine-tuned. Give the --out folder of `mert finetune`.")
        self._head, self.target = head, head.target
        self._embedder = Embedder(encoder_of(checkpoint).to(best_device()) if encoder is None else encoder)
        self.sample_rate = checkpoint.task.sample_rate

    def __call__(self, audio: Path, damage: Damage | None = None) -> Prediction:
        return decode(audio, self.sample_rate, self.predict, damage)

    @torch.no_grad()
    def predict(self, blocks: Iterator[np.ndarray]) -> Prediction:
        """Predict for a track, given as mono float32 blocks at the model's sample rate."""
        if not isinstance(head := self._head, TimedHead):
            return self._for_clip(blocks)
        meter = PeakMeter(self.sample_rate)
        pieces = (torch.from_numpy(piece)[:, None].unbind() for piece in self._embedder.states(meter.through(blocks)))
        mixed = torch.cat([head.mixed(layers) for layers in pieces], dim=1)
        probabilities, seconds = head.probabilities(head.logits(mixed))[0].numpy(), meter.samples / self.sample_rate
        times = head.grid.seconds(np.arange(len(probabilities)))
        is_silent = meter.is_silent(times)  # few training songs have silence, so the head's answers there are arbitrary
        if isinstance(head, BeatHead):
            return _beats(probabilities * ~is_silent[:, None], head, seconds)
        if NO_CHORD in self.target.outputs and self.target.semitone_up is not None:
            probabilities[is_silent] = [name == NO_CHORD for name in self.target.outputs]
        path = smoothed(probabilities, self.target.segment_seconds * head.rate_hz)
        return SegmentPrediction(as_segments(path, self.target.outputs, times, seconds))

    def _for_clip(self, blocks: Iterator[np.ndarray]) -> ClipPrediction:
        """Predict from the hidden states averaged over the whole track, which is exact because the head is linear."""
        meter, outputs = PeakMeter(self.sample_rate), self.target.outputs
        means = torch.from_numpy(self._embedder.mean(meter.through(blocks)))
        if self.target.kind == "key" and meter.is_all_silent:
            return ClipPrediction([], dict.fromkeys(outputs, 1 / len(outputs)))
        scores = dict(zip(outputs, self._head.answers(means[:, None, None].unbind())[0].tolist()))
        if self.target.kind == "tags":
            return ClipPrediction([name for name, score in scores.items() if score > 0.5], scores)
        return ClipPrediction([] if self.target.kind == "regression" else [max(scores, key=scores.__getitem__)], scores)


def _beats(probabilities: np.ndarray, head: BeatHead, seconds: float) -> BeatPrediction:
    places = track_beats(probabilities[:, 0], head.rate_hz)
    beats, downbeats = head.grid.seconds(places).clip(0, seconds), None
    if probabilities.shape[1] > 1:
        nearby = ndimage.maximum_filter1d(probabilities[:, 1], 5)
        downbeats = beats[find_downbeats(nearby[np.rint(places).astype(int)], head.target.meters or METERS)]
    return BeatPrediction(beats, downbeats, tempo_bpm(beats))
