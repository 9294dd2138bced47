"""One crop of a clip with its labels, and a batch of them. Both follow from the request alone, in any worker."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import soxr
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from mert_plugin.data.audio import ClipError, read_crop
from mert_plugin.data.batches import Batch, Mask, normalised
from mert_plugin.data.mixture import AnySplit
from mert_plugin.data.schedule import CROP_STREAM, DRAW_STREAM, CropRequest, generator
from mert_plugin.dsp.corruption import Corruption
from mert_plugin.dsp.framing import within
from mert_plugin.errors import UserError

MOST_ATTEMPTS = 20


class Crop(NamedTuple):
    source: Tensor  # [samples]
    labels: Tensor | None  # [sets from files, labels]
    name: str
    failures: tuple[str, ...]
    request: CropRequest


def _stretched(audio: np.ndarray, samples: int) -> np.ndarray:
    """As a tape at another speed: pitch and tempo change together."""
    if len(audio) == samples:
        return audio
    resampled = soxr.resample(audio, len(audio), samples, "MQ")[:samples]
    return np.pad(resampled, (0, samples - len(resampled)))


def read(among: AnySplit, request: CropRequest) -> Crop:
    """A clip that fails gives way to one that is drawn for it."""
    (split, row), samples = among.locate(request.row), request.samples
    rng = generator(request.seed, CROP_STREAM, request.epoch, request.row)
    # Crops start where a label starts: every 320 samples for 75 Hz labels at 24 kHz.
    grid, labels_per_step = split.samples_per_label.as_integer_ratio()
    failures: list[str] = []
    for _ in range(MOST_ATTEMPTS):
        spare = int(split.usable_samples(slice(row, row + 1))[0]) - samples
        read_samples = samples
        if request.training and not split.labels and (reach := split.options.transpose_semitones):
            read_samples = min(samples + spare, round(samples * 2 ** (rng.uniform(-reach, reach) / 12)))
            spare += samples - read_samples
        steps = int(rng.integers(spare // grid + 1)) if split.options.random_crop else 0
        path = split.manifest.audio(row)
        try:
            audio = _stretched(read_crop(path, steps * grid, read_samples, split.options.sample_rate), samples)
        except ClipError as error:
            failures.append(f"{path} ({split.manifest.where(row)}): {error}")
        else:
            count = split.label_count(samples)
            rows = [labels.read(row, steps * labels_per_step, count) for labels in split.labels]
            labels = torch.from_numpy(np.array(rows, np.int32)) if rows else None
            return Crop(torch.from_numpy(audio), labels, split.manifest.name(row), tuple(failures), request)
        others = rng.choice(split.rows, 256)
        others = others[(split.usable_samples(others) >= samples) & (others != row)]
        if not len(others):
            break
        row = others[0]
    raise UserError(f"No clip could stand in for one that failed. The last: {failures[-1]}. Run `mert check DATA`.")


def collate(crops: Sequence[Crop], normalize: bool, corruption: Corruption | None) -> Batch:
    """As in HuBERT, all are cut to the shortest."""
    samples, first = min(len(crop.source) for crop in crops), crops[0].request
    heard = source = torch.stack([crop.source[:samples] for crop in crops])
    if normalize:
        heard = source = normalised(source)
    labels = count = mask = None
    if rows := [crop.labels for crop in crops if crop.labels is not None]:
        count = min(row.shape[1] for row in rows)
        labels = torch.stack([row[:, :count] for row in rows], dim=1)
    if corruption is not None:
        rng = generator(first.seed, DRAW_STREAM, first.epoch, first.row)
        mask = Mask.of(corruption.mask(rng, len(crops), corruption.frames(samples, count), _updates(first)))
        heard = _mixed(corruption, rng, source, first)
    return _named(Batch(source, heard, labels, mask), crops)


def collate_padded(crops: Sequence[Crop], normalize: bool, corruption: Corruption | None) -> Batch:
    """All are padded to the longest."""
    first, lengths = crops[0].request, torch.tensor([len(crop.source) for crop in crops])
    heard = source = pad_sequence([normalised(c.source) if normalize else c.source for c in crops], batch_first=True)
    rows, is_padded = [crop.labels.T for crop in crops if crop.labels is not None], lengths.min() < lengths.max()
    labels, mask = pad_sequence(rows, batch_first=True).permute(2, 0, 1).contiguous() if rows else None, None
    if corruption is not None:
        rng = generator(first.seed, DRAW_STREAM, first.epoch, first.row)
        frames = [corruption.frames(len(c.source), None if c.labels is None else c.labels.shape[1]) for c in crops]
        mask = Mask.of_each(corruption.padded_mask(rng, frames, max(frames), _updates(first)), frames)
        if (heard := _mixed(corruption, rng, source, first)) is not source:
            heard *= within(lengths, source.shape[1])
    return _named(Batch(source, heard, labels, mask, lengths if is_padded else None), crops)


def _updates(request: CropRequest) -> int | None:
    return request.updates if request.training else None


def _mixed(corruption: Corruption, rng: np.random.Generator, source: Tensor, request: CropRequest) -> Tensor:
    clean = source.numpy()
    mixed = corruption.mix(rng, clean) if request.training else clean
    return source if mixed is clean else torch.from_numpy(mixed)


def _named(batch: Batch, crops: Sequence[Crop]) -> Batch:
    failures = tuple(failure for crop in crops for failure in crop.failures)
    return batch.replace(names=tuple(crop.name for crop in crops), epoch=crops[0].request.epoch, failures=failures)
