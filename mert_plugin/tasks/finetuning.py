"""The fairseq task `mert_finetuning`. Its corpus is the one that `mert finetune` writes."""

import dataclasses
import functools
import itertools
from pathlib import Path
from typing import Any

import numpy as np
import torch
from fairseq.tasks import register_task

from mert_plugin.config.paths import absolute, decode_path
from mert_plugin.config.task import FINETUNING_TASK
from mert_plugin.core.errors import UserError
from mert_plugin.core.files import read_json
from mert_plugin.data.batches import Allocate, Batch
from mert_plugin.data.schedule import BatchOrder
from mert_plugin.data.targets import (
    TARGET_FILE,
    TIMED_KINDS,
    UNLABELLED,
    Grid,
    Target,
    TimedLabels,
    beat_labels,
    segment_labels,
    timed_labels_file,
    values_file,
)
from mert_plugin.encoders.checkpoints.format import LABEL_KEYS, TARGET
from mert_plugin.tasks.base import MertTask, MertTaskConfig


@register_task(FINETUNING_TASK, dataclass=MertTaskConfig)
class MertFinetuningTask(MertTask):
    def __init__(self, cfg: Any) -> None:
        super().__init__(cfg)
        self._timed_labels: dict[str, list[TimedLabels]] = {}  # by split

    @property
    def _folder(self) -> Path:
        return absolute(decode_path(self.options.data))

    @functools.cached_property
    def target(self) -> Target:
        return Target(**read_json(self._folder / TARGET_FILE))

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), TARGET: dataclasses.asdict(self.target)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict({key: value for key, value in state_dict.items() if key not in (TARGET, *LABEL_KEYS)})
        self.target = Target(**state_dict[TARGET])

    @functools.cached_property
    def _transposed_outputs(self) -> np.ndarray:
        """[12, outputs]: the output that each becomes so many semitones higher, or -1 where that is not known."""
        same = np.arange(len(self.target.outputs))
        higher = np.array([*(self.target.semitone_up or same), -1])
        return np.stack(list(itertools.accumulate(range(11), lambda outputs, _: higher[outputs], initial=same)))

    def make_batches(self, order: BatchOrder, allocate: Allocate = np.empty) -> list[Batch]:
        if self.target.semitone_up and self.options.transpose_semitones and not self.options.whole_semitones:
            raise UserError("Keys and chords can only be transposed by whole semitones. Set task.whole_semitones=true.")
        labels = self._labels_in_time if self.target.kind in TIMED_KINDS else self._clip_labels
        return [
            batch.replace(extras={**batch.extras, TARGET: torch.from_numpy(labels(batch, order.split))})
            for batch in super().make_batches(order, allocate)
        ]

    def _moved(self, batch: Batch) -> np.ndarray:
        """[clips, outputs]: the output that each becomes under each crop's transposition."""
        return self._transposed_outputs[batch.clips.semitones.round().long().numpy() % 12]

    def _clip_labels(self, batch: Batch, split: str) -> np.ndarray:
        stored = np.load(values_file(self._folder, split), mmap_mode="r")[batch.clips.rows.numpy()]
        np.put_along_axis(values := np.zeros_like(stored), self._moved(batch), stored, axis=1)
        return values

    def _labels_in_time(self, batch: Batch, split: str) -> np.ndarray:
        """Label each step of each crop. A transposed crop is also played faster or slower, and its labels follow."""
        assert self.corruption is not None
        if split not in self._timed_labels:
            self._timed_labels[split] = read_json(timed_labels_file(self._folder, split))
        grid, clips, labels = Grid.of(self.corruption.framing, self.target.kind), batch.clips, []
        times, speeds = grid.times(batch.source.shape[1]), 2 ** (clips.semitones.double().numpy() / 12)
        for clip, (samples, speed, moved) in enumerate(zip(batch.clip_samples.tolist(), speeds, self._moved(batch))):
            row = self._timed_labels[split][clips.rows[clip]]
            in_clip = int(clips.starts[clip]) / self.options.sample_rate + speed * times
            if self.target.kind == "beats":
                labels.append(beat_labels(row, len(self.target.outputs), in_clip, speed / grid.rate_hz))
            else:
                labels.append(segment_labels(row, in_clip, moved))
            labels[-1][..., len(grid.times(samples)) :] = UNLABELLED
        return np.stack(labels)
