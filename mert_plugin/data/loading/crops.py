"""Reading the crops of a batch into one buffer. Each follows from its request alone, in any worker."""

import math
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from mert_plugin.audio.segments import ClipError, NeedsFloats
from mert_plugin.data.corpus.mixture import AnySplit
from mert_plugin.data.corpus.splits import Split
from mert_plugin.data.loading.schedule import CROP_STREAM, CropRequest
from mert_plugin.data.raw_audio import Allocate
from mert_plugin.dsp.transposition import BLOCK, MARGIN, step_for
from mert_plugin.errors import UserError

MOST_ATTEMPTS = 20


class Crop(NamedTuple):
    row: int  # of the clip that was read, which may replace the one requested
    start: int  # in samples
    samples: int  # that were read: enough for its fastest use, if the clip has so many
    steps: list[int]  # its speed in each use, in 1 / BLOCK
    labels: np.ndarray | None  # [sets from files, labels]
    name: str
    failures: tuple[str, ...]


class Crops(NamedTuple):
    each: list[Crop]
    audio: np.ndarray  # [clips, samples], zero after each crop; or flat, with margins of zeros, to be transposed
    starts: list[int] | None  # of each crop in a flat `audio`


class _Draw(NamedTuple):
    """One attempt's random choices, and what they need from the clip."""

    steps: list[int]
    start: int
    samples: int
    first_label: int
    labels: int


def _step(semitones: float, is_whole: bool, rng: np.random.Generator) -> int:
    if not semitones:
        return BLOCK
    return step_for(
        int(rng.integers(-int(semitones), int(semitones) + 1)) if is_whole else rng.uniform(-semitones, semitones)
    )


def _draw(split: Split, row: int, request: CropRequest, semitones: float, rng: np.random.Generator) -> _Draw:
    uses = split.options.reuse_crops if request.training else 1
    # Crops start where a label starts: every 320 samples for 75 Hz labels at 24 kHz.
    grid, labels_per_grid = split.samples_per_label.as_integer_ratio()
    steps = [_step(semitones, split.options.whole_semitones, rng) for _ in range(uses)]
    usable = int(split.usable_samples(slice(row, row + 1))[0])
    wanted = min(usable, math.ceil(request.samples * max(steps) / BLOCK))
    place = int(rng.integers((usable - wanted) // grid + 1)) if split.options.random_crop else 0
    return _Draw(steps, place * grid, wanted, place * labels_per_grid, split.label_count(request.samples))


def _semitones(split: AnySplit, request: CropRequest) -> float:
    """How far crops are transposed. Label files would no longer fit a transposed crop."""
    return split.options.transpose_semitones if request.training and not split.options.file_labels else 0


def start_reading(among: AnySplit, requests: Sequence[CropRequest]) -> None:
    """Begin to fetch the crops that lie at a URL, all at once. `read_crops` then finds them, or waits for them."""
    for request in requests if among.is_remote else ():
        split, row = among.locate(request.row)
        split.start_reading(
            row, *_draw(split, row, request, _semitones(among, request), request.generator(CROP_STREAM))[1:]
        )


def _read(among: AnySplit, request: CropRequest, semitones: float, out: np.ndarray) -> Crop:
    """Read a crop into the start of `out`. A bad clip is replaced by one that is drawn for it.

    A fault of the storage is no `ClipError`, so it stops the run instead of changing its batches.
    """
    (split, row), rng, samples = among.locate(request.row), request.generator(CROP_STREAM), request.samples
    first_row = among.first_row(split)
    failures: list[str] = []
    for _ in range(MOST_ATTEMPTS):
        draw = _draw(split, row, request, semitones, rng)
        try:
            split.read_into(out[: draw.samples], row, draw.start)
        except ClipError as error:
            failures.append(f"{split.manifest.audio(row)} ({split.manifest.where(row)}): {error}")
        else:
            labels, name = split.read_labels(row, draw.first_label, draw.labels), split.manifest.name(row)
            return Crop(first_row + row, draw.start, draw.samples, draw.steps, labels, name, tuple(failures))
        others = rng.choice(split.rows, 256)
        others = others[(split.usable_samples(others) >= samples) & (others != row)]
        if not len(others):
            break
        row = int(others[0])
    raise UserError(f"No clip could stand in for one that failed. The last: {failures[-1]}. Run `mert check DATA`.")


def _read_rows(split: AnySplit, requests: Sequence[CropRequest], allocate: Allocate, dtype: type) -> Crops:
    audio = allocate((len(requests), max(request.samples for request in requests)), dtype)
    crops = [_read(split, request, 0, row) for request, row in zip(requests, audio)]
    for crop, row in zip(crops, audio):
        row[crop.samples :] = 0
    return Crops(crops, audio, None)


def _read_flat(split: AnySplit, requests: Sequence[CropRequest], allocate: Allocate, dtype: type) -> Crops:
    semitones = split.options.transpose_semitones
    tail = step_for(semitones) + 2 * MARGIN
    room = sum(math.ceil(request.samples * step_for(semitones) / BLOCK) + MARGIN for request in requests)
    audio, crops, starts, end = allocate((room + tail,), dtype), [], [], 0
    for request in requests:
        audio[end : end + MARGIN] = 0
        starts.append(end + MARGIN)
        crops.append(_read(split, request, semitones, audio[starts[-1] :]))
        end = starts[-1] + crops[-1].samples
    audio[end : end + tail] = 0
    return Crops(crops, audio[: end + tail], starts)


def read_crops(split: AnySplit, requests: Sequence[CropRequest], allocate: Allocate) -> Crops:
    """Read the crops as 16-bit samples, or as floats if some clip has more bits."""
    start_reading(split, requests)
    read = _read_flat if _semitones(split, requests[0]) else _read_rows
    with suppress(NeedsFloats):
        return read(split, requests, allocate, np.int16)
    return read(split, requests, allocate, np.float32)
