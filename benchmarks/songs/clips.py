"""Reading excerpts, and writing the suite's clips and tables."""

import csv
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import soundfile
import soxr

from mert_plugin.config.task import SAMPLE_RATE_HZ

Row = Mapping[str, str]

CLIP_SECONDS = 10


def generator(seed: int, name: str) -> np.random.Generator:
    """Return random numbers for one piece, which do not depend on the other pieces."""
    return np.random.default_rng([seed, zlib.crc32(name.encode())])


def spread_starts(first: float, last: float, count: int, rng: np.random.Generator) -> list[float]:
    """Draw the start of one clip in each of `count` equal parts of a span of seconds, so that none overlap."""
    part = (last - first) / count
    return [round(first + n * part + rng.uniform(0, part - CLIP_SECONDS), 3) for n in range(count)]


def read_mono(path: Path, start: float = 0, seconds: float | None = None) -> tuple[np.ndarray, int]:
    with soundfile.SoundFile(path) as sound:
        rate_hz = sound.samplerate
        sound.seek(round(start * rate_hz))
        samples = sound.read(round(seconds * rate_hz) if seconds else -1, "float32", always_2d=True)
    return samples.mean(axis=1), rate_hz


def write_clip(suite: Path, name: str, audio: np.ndarray, rate_hz: int) -> str:
    """Store a clip as FLAC at the models' sample rate, and return its path relative to the suite."""
    (path := suite / f"{name}.flac").parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, soxr.resample(audio, rate_hz, SAMPLE_RATE_HZ).clip(-1, 1), SAMPLE_RATE_HZ)
    return f"{name}.flac"


def beats_cell(beats: np.ndarray, start: float) -> str:
    """List the beats that lie in the clip at `start`, in seconds from that start."""
    return " ".join(f"{time:.3f}" for time in beats - start if 0 <= time < CLIP_SECONDS - 0.001)


def write_table(path: Path, rows: Sequence[Row]) -> None:
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
