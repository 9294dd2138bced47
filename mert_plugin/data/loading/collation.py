"""From the requests of a batch to its crops, labels and draws. The audio is only read: the trainer renders it."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

from mert_plugin.config.options.task import TaskOptions
from mert_plugin.data.batches import Batch, Clips, Mask
from mert_plugin.data.corpus.mixture import AnySplit, Mixture
from mert_plugin.data.loading.crops import Crops, read_crops, start_reading
from mert_plugin.data.loading.schedule import DRAW_STREAM, PAIR_STREAM, PLAYBACK_STREAM, BatchOrder, CropRequest
from mert_plugin.data.raw_audio import Allocate, RawAudio
from mert_plugin.dsp.corruption import Corruption
from mert_plugin.dsp.playback import draw_coding, draw_filters
from mert_plugin.dsp.transposition import BLOCK


def load_batches(
    split: AnySplit, requests: Sequence[CropRequest], corruption: Corruption | None, allocate: Allocate = np.empty
) -> list[Batch]:
    """One for each use of the crops, all with the same buffer. As in HuBERT, the crops are cut to the shortest, unless
    `task.pad_audio` pads them to the longest.
    """
    pairs = corruption is not None and corruption.pairs
    requests = _crops_to_read(split, requests, corruption)
    crops = read_crops(split, requests, allocate)
    batches = [_batch(crops, requests, use, split.options, corruption) for use in range(len(crops.each[0].steps))]
    if pairs:
        tracks = torch.tensor([split.track_rows(crop.row).start for crop in crops.each])
        batches = [batch.replace(clips=batch.clips._replace(tracks=tracks)) for batch in batches]
    return batches


def announcer(mixture: Mixture, corruption: Corruption | None) -> Callable[[BatchOrder], None] | None:
    """What a `Loader` calls to start fetching the crops of a later batch. None if all corpora are local."""

    def announce(order: BatchOrder) -> None:
        split = mixture.split(order.split)
        start_reading(split, _crops_to_read(split, order.crops, corruption))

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
    crops: Crops, requests: Sequence[CropRequest], use: int, options: TaskOptions, corruption: Corruption | None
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
