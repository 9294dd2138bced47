"""A corpus of synthetic music with random labels."""

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import soundfile

from mert_plugin.audio.synthesis import synthesise
from mert_plugin.config.options.task import SAMPLE_RATE_HZ
from mert_plugin.data.corpus.dictionary import write_dictionary
from mert_plugin.data.corpus.manifest import write_manifest
from mert_plugin.data.record.header import Cutting

FILES, SHORT_FILES, CODES = 8, 128, 1024
_TRACK_SECONDS, _TRACK_SPREAD = 210, 0.5  # the median length of a track, and the deviation of its logarithm


def _segment_seconds(rng: np.random.Generator, rows: int) -> np.ndarray:
    """The lengths of so many segments, as `mert prepare` cuts them from usual tracks."""
    whole, rest = np.divmod(rng.lognormal(np.log(_TRACK_SECONDS), _TRACK_SPREAD, rows), Cutting.segment_seconds)
    seconds = np.full(rows, Cutting.segment_seconds)
    lasts = np.cumsum(whole.astype(int) + 1) - 1
    is_kept = (lasts < rows) & (rest >= Cutting.min_seconds)
    seconds[lasts[is_kept]] = rest[is_kept]
    return seconds


def write_corpus(
    folder: Path,
    rows: int,
    seconds: int,
    labels: Sequence[str],
    label_rate_hz: float = 75,
    sample_rate_hz: int = SAMPLE_RATE_HZ,
    has_track_ends: bool = False,
) -> None:
    """Write a corpus of `rows` clips that all link to a few FLAC files, so that they stay in the page cache.

    With `has_track_ends`, as many clips are shorter than `seconds` as in real music, so batches come in many shapes.
    """
    rng, samples = np.random.default_rng(0), seconds * sample_rate_hz
    music = [np.resize(synthesise(rng, seconds), samples) for _ in range(FILES)]
    files, lengths = np.arange(rows) % FILES, [samples] * FILES
    if has_track_ends:
        real = _segment_seconds(rng, rows)
        short = np.flatnonzero(real < min(seconds, Cutting.segment_seconds))
        files[short] = FILES + np.arange(len(short)) % SHORT_FILES
        lengths += [int(each * sample_rate_hz) for each in real[short[:SHORT_FILES]]]
    for number, length in enumerate(lengths):
        soundfile.write(folder / f"{number}.flac", music[number % FILES][:length], sample_rate_hz)
    for number in range(1000):
        os.symlink(".", folder / f"album_{number:04d}")
    names = (f"album_{row % 1000:04d}/album_{row // 1000 % 1000:04d}/{file}.flac" for row, file in enumerate(files))
    write_manifest(folder / "train.tsv", str(folder), zip(names, (lengths[file] for file in files)))
    for label in labels:
        counts = (int(label_rate_hz * length / sample_rate_hz) for length in lengths)
        lines = [" ".join(map(str, rng.integers(CODES, size=count))) + "\n" for count in counts]
        write_dictionary(folder / f"dict.{label}.txt", [1] * CODES)
        with open(folder / f"train.{label}", "w") as file:
            file.writelines(lines[number] for number in files)
