"""From the requests of a batch to its crops, labels and draws.

Each crop follows from its request alone, in any worker. The audio is only read: the trainer renders it.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

from mert_plugin.config.task import TaskOptions
from mert_plugin.core.errors import UserError
from mert_plugin.data.batches import Allocate, Batch, Clips, Mask, RawAudio
from mert_plugin.data.corpus import Split
from mert_plugin.data.mixture import AnySplit, Mixture
from mert_plugin.data.schedule import CROP_STREAM, DRAW_STREAM, PAIR_STREAM, PLAYBACK_STREAM, BatchOrder, CropRequest
from mert_plugin.dsp.augmentation import BLOCK, MARGIN, Corruption, draw_coding, draw_filters, step_for
from mert_plugin.dsp.clips import ClipError, NeedsFloats

_MOST_ATTEMPTS = 20


class _Crop(NamedTuple):
    row: int  # of the clip that was read, which may replace the one requested
    start: int  # in samples
    samples: int  # that were read: enough for its fastest use, if the clip has so many
    steps: list[int]  # its speed in each use, in 1 / BLOCK
    labels: np.ndarray | None  # [sets from files, labels]
    name: str
    failures: tuple[str, ...]


class _Crops(NamedTuple):
    each: list[_Crop]
    audio: np.ndarray  # [clips, samples], zero after each crop; or flat, with margins of zeros, to be transposed
    starts: list[int] | None  # of each crop in a flat `audio`


class _Draw(NamedTuple):
    """One attempt's random choices, and what they need from the clip."""

    steps: list[int]
    start: int
    samples: int
    first_label: int
    labels: int


def load_batches(
    split: AnySplit, requests: Sequence[CropRequest], corruption: Corruption | None, allocate: Allocate = np.empty
) -> list[Batch]:
    """One for each use of the crops, all with the same buffer. As in HuBERT, the crops are cut to the shortest, unless
    `task.pad_audio` pads them to the longest.
    """
    pairs = corruption is not None and corruption.pairs
    requests = _crops_to_read(split, requests, corruption)
    crops = _read_crops(split, requests, allocate)
    batches = [_batch(crops, requests, use, split.options, corruption) for use in range(len(crops.each[0].steps))]
    if pairs:
        tracks = torch.tensor([split.track_rows(crop.row).start for crop in crops.each])
        batches = [batch.replace(clips=batch.clips._replace(tracks=tracks)) for batch in batches]
    return batches


def announcer(mixture: Mixture, corruption: Corruption | None) -> Callable[[BatchOrder], None] | None:
    """What a `Loader` calls to start fetching the crops of a later batch. None if all corpora are local."""

    def announce(order: BatchOrder) -> None:
        split = mixture.split(order.split)
        _start_reading(split, _crops_to_read(split, order.crops, corruption))

    return announce if mixture.is_remote else None


def _crops_to_read(
    split: AnySplit, requests: Sequence[CropRequest], corruption: Corruption | None
) -> Sequence[CropRequest]:
    if corruption is not None and corruption.pairs:
        requests = [_partner(split, requests[n - 1]) if n % 2 else request for n, request in enumerate(requests)]
    if not split.options.pad_audio:
        shortest = min(request.samples for request in requests)
        requests = [request._replace(samples=shortest) for request in requests]
    return requests


def _partner(split: AnySplit, request: CropRequest) -> CropRequest:
    """A second crop of the same length, from anywhere in the same track."""
    rng, rows = request.generator(PAIR_STREAM), np.array(split.track_rows(request.row))
    long_enough = rows[split.usable_samples(rows) >= request.samples]
    return request._replace(row=int(rng.choice(long_enough)), seed=int(rng.integers(2**62)))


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


def _start_reading(among: AnySplit, requests: Sequence[CropRequest]) -> None:
    """Begin to fetch the crops that lie at a URL, all at once. `_read_crops` then finds them, or waits for them."""
    for request in requests if among.is_remote else ():
        split, row = among.locate(request.row)
        split.start_reading(
            row, *_draw(split, row, request, _semitones(among, request), request.generator(CROP_STREAM))[1:]
        )


def _read(among: AnySplit, request: CropRequest, semitones: float, out: np.ndarray) -> _Crop:
    """Read a crop into the start of `out`. A bad clip is replaced by one that is drawn for it.

    A fault of the storage is no `ClipError`, so it stops the run instead of changing its batches.
    """
    (split, row), rng, samples = among.locate(request.row), request.generator(CROP_STREAM), request.samples
    first_row = among.first_row(split)
    failures: list[str] = []
    for _ in range(_MOST_ATTEMPTS):
        draw = _draw(split, row, request, semitones, rng)
        try:
            split.read_into(out[: draw.samples], row, draw.start)
        except ClipError as error:
            failures.append(f"{split.manifest.audio(row)} ({split.manifest.where(row)}): {error}")
        else:
            labels, name = split.read_labels(row, draw.first_label, draw.labels), split.manifest.name(row)
            return _Crop(first_row + row, draw.start, draw.samples, draw.steps, labels, name, tuple(failures))
        others = rng.choice(split.rows, 256)
        others = others[(split.usable_samples(others) >= samples) & (others != row)]
        if not len(others):
            break
        row = int(others[0])
    raise UserError(f"No clip could stand in for one that failed. The last: {failures[-1]}. Run `mert check DATA`.")


def _read_rows(split: AnySplit, requests: Sequence[CropRequest], allocate: Allocate, dtype: type) -> _Crops:
    audio = allocate((len(requests), max(request.samples for request in requests)), dtype)
    crops = [_read(split, request, 0, row) for request, row in zip(requests, audio)]
    for crop, row in zip(crops, audio):
        row[crop.samples :] = 0
    return _Crops(crops, audio, None)


def _read_flat(split: AnySplit, requests: Sequence[CropRequest], allocate: Allocate, dtype: type) -> _Crops:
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
    return _Crops(crops, audio[: end + tail], starts)


def _read_crops(split: AnySplit, requests: Sequence[CropRequest], allocate: Allocate) -> _Crops:
    """Read the crops into one buffer: as 16-bit samples, or as floats if some clip has more bits."""
    _start_reading(split, requests)
    read = _read_flat if _semitones(split, requests[0]) else _read_rows
    with suppress(NeedsFloats):
        return read(split, requests, allocate, np.int16)
    return read(split, requests, allocate, np.float32)


def _with_playback(raw: RawAudio, rng: np.random.Generator, clips: int, options: TaskOptions) -> RawAudio:
    """`raw` with the draws that make each clip sound like another copy of itself."""
    low_db, high_db = (0, 0) if options.normalize else options.gain_range_db  # a normalised input has no level
    gains = 10 ** (rng.uniform(low_db, high_db, (clips, 1)).astype(np.float32) / 20)
    if options.random_eq_db or options.low_pass_prob or options.lossy_coding_prob:
        gains = gains * draw_filters(rng, clips, options.sample_rate, options.random_eq_db, options.low_pass_prob)
    elif not (low_db or high_db):
        return raw
    steps = torch.from_numpy(draw_coding(rng, clips, options.lossy_coding_prob)) if options.lossy_coding_prob else None
    return raw._replace(gains=torch.from_numpy(gains), coding_steps=steps)


def _batch(
    crops: _Crops, requests: Sequence[CropRequest], use: int, options: TaskOptions, corruption: Corruption | None
) -> Batch:
    first, steps = requests[0], [crop.steps[use] for crop in crops.each]
    lengths = np.array([request.samples for request in requests])
    # A clip with no audio to spare ends early when it is played faster.
    played = np.minimum(lengths, np.array([crop.samples for crop in crops.each]) * BLOCK // steps)
    if options.pad_audio:
        lengths = np.clip(corruption.shortest_samples if corruption else 0, played, lengths)
    samples = int(lengths.max())
    raw = RawAudio(
        torch.from_numpy(crops.audio),
        None if crops.starts is None else torch.tensor([crops.starts, steps]),
        max(steps),
        torch.from_numpy(played) if played.min() < samples else None,
        options.normalize,
        level_db=options.crop_level_db,
    )
    if first.training:
        raw = _with_playback(raw, first.generator(PLAYBACK_STREAM, use), len(lengths), options)
    rows = [torch.from_numpy(crop.labels.T) for crop in crops.each if crop.labels is not None]
    counts: list[int | None] = [len(row) for row in rows] or [None] * len(lengths)
    mask = None
    if corruption is not None:
        rng, updates = first.generator(DRAW_STREAM, use), first.updates + use if first.training else None
        frames = [corruption.frames(length, count) for length, count in zip(lengths.tolist(), counts)]
        if corruption.masks and (options.pad_audio or corruption.blocks):
            mask = Mask.of_each(corruption.padded_mask(rng, frames, max(frames), updates), frames)
        elif corruption.masks:
            mask = Mask.of(corruption.mask(rng, len(frames), min(frames), updates))
        if first.training and len(excerpts := corruption.excerpts(rng, len(frames), samples)):
            raw = raw._replace(excerpts=torch.from_numpy(excerpts), excerpt_volume=corruption.excerpt_volume)
    clips = Clips.of([crop.row for crop in crops.each], [crop.start for crop in crops.each])
    shape = torch.empty(len(lengths), samples, device="meta")
    return Batch(
        source=shape,
        heard=shape,
        clips=clips._replace(semitones=12 * torch.log2(torch.tensor(steps) / BLOCK)),
        labels=pad_sequence(rows, batch_first=True).permute(2, 0, 1).contiguous() if rows else None,
        mask=mask,
        lengths=torch.from_numpy(lengths) if lengths.min() < samples else None,
        raw=raw,
        names=tuple(crop.name for crop in crops.each),
        epoch=first.epoch,
        failures=tuple(failure for crop in crops.each for failure in crop.failures),
    )
