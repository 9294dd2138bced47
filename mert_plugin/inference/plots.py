"""A track's prediction, drawn over its spectrogram."""

import io
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure

from mert_plugin.dsp.decoding import decode, windows
from mert_plugin.dsp.spectra import FFT_SAMPLES, LogMel, mel_filters
from mert_plugin.inference.predict import BeatPrediction, ClipPrediction, Prediction, SegmentPrediction

_RATE_HZ, _HOP_SAMPLES, _BINS, _WINDOW_FRAMES = 16_000, 320, 96, 3000
_STRIP_SECONDS, _MOST_STRIPS = 30, 16  # a longer track gets longer strips
_MOST_COLUMNS, _RANGE_NATS = 3000, 14
_TICKS_HZ = (250, 1000, 4000)


def _spectrogram(blocks: Iterator[np.ndarray]) -> np.ndarray:
    """Return log-mel power, [frames, bins]."""
    transform, size = LogMel(_RATE_HZ, _HOP_SAMPLES, _BINS), _WINDOW_FRAMES * _HOP_SAMPLES
    pieces = (transform(torch.from_numpy(audio)[None])[0, :_WINDOW_FRAMES] for audio, _ in windows(blocks, size, size))
    return np.concatenate([piece.half().numpy() for piece in pieces])


def _caption(prediction: Prediction) -> str:
    if isinstance(prediction, ClipPrediction):
        return prediction.label or ", ".join(f"{name} {value:.3g}" for name, value in prediction.scores.items())
    if isinstance(prediction, BeatPrediction):
        return f"{prediction.tempo:.1f} BPM" if prediction.tempo else "no beats"
    return f"{len(prediction.segments)} segments"


def _draw(axes: Any, prediction: Prediction, start: float, end: float) -> None:
    if isinstance(prediction, BeatPrediction):
        for times, colour, width in ((prediction.beats, "white", 0.7), (prediction.downbeats, "cyan", 1.8)):
            if times is not None:
                axes.vlines(times[(times >= start) & (times <= end)], 0, _BINS, colors=colour, linewidths=width)
    elif isinstance(prediction, SegmentPrediction):
        for segment in (each for each in prediction.segments if each.end > start and each.start < end):
            axes.axvline(segment.start, color="white", linewidth=0.9)
            style = {"color": "white", "fontsize": 8, "rotation": 90, "va": "top", "clip_on": True}
            axes.text(
                max(segment.start, start) + (end - start) / 300, _BINS - 2, segment.label, parse_math=False, **style
            )


def plot(audio: Path, prediction: Prediction) -> bytes:
    """Return a PNG image, in which time runs through strips like lines of text."""
    frames, rate_hz = decode(audio, _RATE_HZ, _spectrogram), _RATE_HZ / _HOP_SAMPLES
    count = min(_MOST_STRIPS, max(1, round(len(frames) / rate_hz / _STRIP_SECONDS)))
    size, top = math.ceil(len(frames) / count), float(frames.max())
    ticks = mel_filters(_RATE_HZ, _BINS)[[hz * FFT_SAMPLES // _RATE_HZ for hz in _TICKS_HZ]].argmax(axis=1)
    figure = Figure(figsize=(16, 0.8 + 1.9 * count), layout="constrained")
    for strip, axes in enumerate(figure.subplots(count, squeeze=False)[:, 0]):
        own, start = frames[strip * size : (strip + 1) * size], strip * size / rate_hz
        image, extent = own[:: math.ceil(size / _MOST_COLUMNS)].T, (start, start + len(own) / rate_hz, 0, _BINS)
        axes.imshow(
            image.astype(np.float32),
            "magma",
            vmin=top - _RANGE_NATS,
            vmax=top,
            aspect="auto",
            origin="lower",
            extent=extent,
        )
        _draw(axes, prediction, start, start + size / rate_hz)
        axes.set(xlim=(start, start + size / rate_hz), ylim=(0, _BINS), ylabel="Hz")
        axes.set_yticks(ticks, map(str, _TICKS_HZ))
    axes.set_xlabel("seconds")
    name = audio.name.encode(errors="replace").decode()
    figure.suptitle(f"{name}: {_caption(prediction)}"[:200], parse_math=False)
    figure.savefig(file := io.BytesIO(), format="png", dpi=100)
    return file.getvalue()
