"""From the order for a batch to its tensors."""

from typing import Any

import numpy as np
import torch

from mert_plugin.data.audio import ClipError, read_crop
from mert_plugin.data.corpus import Corpus, Split
from mert_plugin.data.schedule import CROP_STREAM, DRAW_STREAM, BatchOrder, generator
from mert_plugin.dsp.draws import Drawer
from mert_plugin.errors import UserError

Batch = dict[str, Any]

MOST_ATTEMPTS = 20


def normalised(waveform: torch.Tensor) -> torch.Tensor:
    """Each clip of [batch, samples] with zero mean and unit variance."""
    return torch.nn.functional.layer_norm(waveform, waveform.shape[-1:])


class BatchMaker(torch.utils.data.Dataset[Batch]):
    """A batch depends on its order alone, so it is the same in any worker."""

    def __init__(self, corpus: Corpus, drawer: Drawer) -> None:
        self.corpus, self.drawer = corpus, drawer

    def __getitem__(self, order: BatchOrder) -> Batch:
        try:
            return self._make(order)
        except UserError as error:  # raised in a worker, it would arrive wrapped in a traceback
            return {"error": str(error)}

    def _make(self, order: BatchOrder) -> Batch:
        split = self.corpus.split(order.split)
        clips, count = len(order.rows), split.label_count(order.samples)
        source = np.empty((clips, order.samples), np.float32)
        labels = np.empty((len(split.labels), clips, count), np.int32)
        names: list[str] = []
        failures: list[str] = []
        for index, wanted in enumerate(order.rows):
            row, first_label, source[index] = self._crop(split, order, wanted, failures)
            names.append(split.manifest.name(row))
            for label_set, out in zip(split.labels, labels):
                out[index] = label_set.read(row, first_label, count)
        rng = generator(order.seed, DRAW_STREAM, order.epoch, order.rows[0])
        waveform = torch.from_numpy(source)
        return {
            "source": normalised(waveform) if split.options.normalize else waveform,
            "labels": torch.from_numpy(labels) if split.labels else None,
            "draws": self.drawer.draw(rng, clips, order.samples, count if split.labels else None),
            "names": names,
            "failures": failures,
            "filler": order.filler,
        }

    def _crop(self, split: Split, order: BatchOrder, row: int, failures: list[str]) -> tuple[int, int, np.ndarray]:
        """The row that was read, its first label and its audio. A clip that fails gives way to one drawn for it."""
        rng = generator(order.seed, CROP_STREAM, order.epoch, row)
        # Crops start where a label starts: every 320 samples for 75 Hz labels at 24 kHz.
        grid, labels_per_step = split.samples_per_label.as_integer_ratio()
        for _ in range(MOST_ATTEMPTS):
            spare = int(split.usable_samples(slice(row, row + 1))[0]) - order.samples
            steps = int(rng.integers(spare // grid + 1)) if split.options.random_crop else 0
            path = split.manifest.audio(row)
            try:
                return (
                    row,
                    steps * labels_per_step,
                    read_crop(path, steps * grid, order.samples, split.options.sample_rate),
                )
            except ClipError as error:
                failures.append(f"{path} ({split.manifest.where(row)}): {error}")
            others = rng.choice(split.rows, 256)
            others = others[(split.usable_samples(others) >= order.samples) & (others != row)]
            if not len(others):
                break
            row = others[0]
        raise UserError(f"No clip could stand in for one that failed. The last: {failures[-1]}. Run `mert check DATA`.")
