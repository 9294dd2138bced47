"""What pretraining and fine-tuning share: crops of a corpus, in batches, and the steps on them."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from fairseq.data import FairseqDataset
from fairseq.data.iterators import EpochBatchIterator
from fairseq.dataclass import FairseqDataclass
from fairseq.logging import metrics
from fairseq.tasks import FairseqTask

from mert_plugin.config.sections import BatchLimits
from mert_plugin.config.support import schema
from mert_plugin.config.task import TaskOptions
from mert_plugin.core.errors import UserError
from mert_plugin.data.batches import Allocate, Batch
from mert_plugin.data.corpus import open_corpus
from mert_plugin.data.crops import load_batches
from mert_plugin.data.mixture import AnySplit, Mixture
from mert_plugin.data.schedule import AUGMENT_STREAM, BatchOrder, CropRequest, Epoch, Position, seed_globals
from mert_plugin.dsp.augmentation import Corruption


class MertDataset(FairseqDataset):
    """A split as a fairseq dataset.

    An index is the number of a clip that is long enough, or a `CropRequest` from the task's batch iterator. An item is
    such a request: the audio is read by the collater, straight into the batch.
    """

    def __init__(self, task: Any, name: str) -> None:
        self.task, self.name, self.epoch = task, name, 1
        self.training = name.startswith("train")

    @property
    def split(self) -> AnySplit:
        """The split is looked up each time, since the corpus keeps only a few of its shards open."""
        return self.task.mixture.split(self.name)

    @functools.cached_property
    def sizes(self) -> np.ndarray:
        samples = self.split.usable_samples(self.split.rows).astype(np.int64)
        return np.minimum(samples, self.task.options.max_sample_size or 2**62)

    def __len__(self) -> int:
        return len(self.split.rows)

    def __getitem__(self, index: int | CropRequest) -> CropRequest:
        if isinstance(index, CropRequest):
            return index
        return CropRequest(int(self.split.rows[index]), self.size(index), 0, self.epoch, self.training)

    def collater(self, samples: Sequence[CropRequest]) -> Batch | None:
        if not samples:  # fairseq pads a shard with empty batches
            return None
        return self.load(samples)[samples[0].use].rendered()

    def load(self, requests: Sequence[CropRequest], allocate: Allocate = np.empty) -> list[Batch]:
        """One batch for each use of the crops, with its audio still raw, in memory from `allocate`."""
        first = requests[0]
        if not first.training or not self.task.augments:
            return load_batches(self.split, requests, self.task.corruption, allocate)
        batches = load_batches(self.split, requests, self.task.corruption)
        return [self._augmented(batch.rendered(), first, use).as_raw(allocate) for use, batch in enumerate(batches)]

    def _augmented(self, batch: Batch, first: CropRequest, use: int) -> Batch:
        if batch.heard is batch.source:  # so that a change in place spares the targets
            batch = batch.replace(heard=batch.source.clone())
        lengths = batch.lengths
        batch = self.task.augment(batch, first.generator(AUGMENT_STREAM, use))
        if batch.lengths is not lengths or batch.heard.shape != batch.source.shape:
            raise UserError("`augment` must keep the length of the clips, and leave `lengths` to the trainer.")
        return batch

    def size(self, index: int) -> int:
        return int(self.sizes[index])

    def num_tokens(self, index: int) -> int:
        return self.size(index)

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    @property
    def can_reuse_epoch_itr_across_epochs(self) -> bool:
        return False


MertTaskConfig: Any = schema(TaskOptions, FairseqDataclass)


class MertTask(FairseqTask):
    """It opens no file until a label set or a split is asked for, so a checkpoint loads without its corpus."""

    def __init__(self, cfg: Any) -> None:
        super().__init__(cfg)
        self.options = TaskOptions.of(cfg)
        self.corpus = open_corpus(self.options)
        self.mixture = Mixture(self.corpus, self.options)
        self.corruption: Corruption | None = None  # the model's, once it is built

    @property
    def source_dictionary(self) -> None:
        return None

    @property
    def target_dictionary(self) -> None:
        return None

    def build_model(self, cfg: Any, from_checkpoint: bool = False) -> Any:
        model = super().build_model(cfg, from_checkpoint)
        if not isinstance(getattr(model, "corruption", None), Corruption):
            raise UserError(f"model._name={cfg._name} is no MERT model. Derive it from mert_plugin's MertModel.")
        self.corruption = model.corruption
        return model

    def load_dataset(self, split: str, combine: bool = False, task_cfg: Any = None, **unused: Any) -> None:
        corpus, name = self.mixture.owner(split)
        corpus.require(name, -1, [], self.options.file_labels)
        corpus.split(name)  # which checks it
        self.datasets[split] = MertDataset(self, split)

    @property
    def augments(self) -> bool:
        return getattr(self.augment, "__func__", None) is not MertTask.augment

    def augment(self, batch: Batch, rng: np.random.Generator) -> Batch:
        """For a subclass: change a training batch, in a loader worker. `rng` follows from the batch's place."""
        return batch

    def make_batches(self, order: BatchOrder, allocate: Allocate = np.empty) -> list[Batch]:
        """What the trainer's loader calls. It gives one batch for each use of the crops."""
        if order.split not in self.datasets:
            self.load_dataset(order.split)
        seed_globals(abs(hash(order.crops[0][:5])))  # of numbers only, so the same in every process
        if type(dataset := self.dataset(order.split)) is MertDataset:
            batches = dataset.load(order.crops, allocate)
        else:  # a subclass has a dataset of its own
            uses = range(self.options.reuse_crops if order.crops[0].training else 1)
            batches = [dataset.collater([dataset[crop._replace(use=use)] for crop in order.crops]) for use in uses]
        return [batch.replace(filler=order.filler) for batch in batches]

    def get_batch_iterator(
        self,
        dataset: Any,
        max_tokens: int | None = None,
        max_sentences: int | None = None,
        max_positions: Any = None,
        ignore_invalid_inputs: bool = False,
        required_batch_size_multiple: int = 1,
        seed: int = 1,
        num_shards: int = 1,
        shard_id: int = 0,
        num_workers: int = 0,
        epoch: int = 1,
        data_buffer_size: int = 0,
        **unused: Any,
    ) -> EpochBatchIterator:
        """The batches that the trainer makes from the same seed and limits."""
        own = dataset
        while not isinstance(own, MertDataset):
            own = own.dataset
        sentences = max_sentences or (None if max_tokens else len(own))
        limits = BatchLimits(max_tokens, sentences, required_batch_size_multiple)

        def batches(_: Any, epoch: int) -> list[list[CropRequest]]:
            plan = Epoch(own.name, own.split, seed, Position(epoch).under(limits), own.training)
            return [plan.order(step, 0, 1).crops for step in range(len(plan))]

        shares = (seed, num_shards, shard_id, num_workers, epoch, data_buffer_size)
        return EpochBatchIterator(dataset, dataset.collater, batches, *shares)

    def train_step(
        self, sample: Batch, model: Any, criterion: Any, optimizer: Any, update_num: int, ignore_grad: bool = False
    ) -> tuple[torch.Tensor, Any, dict[str, Any]]:
        """Forward and backward. The trainer has put the model in training mode, and has told it the update."""
        loss, sample_size, log = criterion(model, sample)
        optimizer.backward(loss * 0 if ignore_grad else loss)
        return loss, sample_size, log

    def valid_step(self, sample: Batch | None, model: Any, criterion: Any) -> tuple[Any, Any, dict[str, Any]]:
        if sample is None:
            return 0.0, 0, {}
        loss, sample_size, log = super().valid_step(sample.to(model.mask_emb.device), model, criterion)
        return loss, sample_size, {key: float(value) for key, value in log.items()}

    def reduce_metrics(self, logging_outputs: Sequence[Mapping[str, Any]], criterion: Any) -> None:
        metrics.log_scalar("bsz", sum(float(log.get("nsentences", 0)) for log in logging_outputs))
        type(criterion).reduce_metrics(logging_outputs)
