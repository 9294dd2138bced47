"""The options that we honour in fairseq's own sections. Their defaults are fairseq's, which a test compares."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from mert_plugin.config.fields import Options, Self, checked, option, parse_numbers
from mert_plugin.core.errors import UserError

LAST_CHECKPOINT = "checkpoint_last.pt"
MOST_WORKERS = 32  # for each process, unless the user gives more
TIMEOUT_SECONDS = 600  # for which a rank waits for the others


class BatchLimits(NamedTuple):
    max_tokens: int | None
    batch_size: int | None
    multiple: int

    def clips(self, clip_samples: int) -> int:
        """How many fit. As in fairseq, a batch of at least `multiple` clips is rounded down to a multiple of it."""
        count = min(n for n in (self.max_tokens and max(1, self.max_tokens // clip_samples), self.batch_size) if n)
        return count - count % self.multiple if count >= self.multiple else count


@dataclass
class FairseqOptions(Options):
    @classmethod
    def of(cls: type[Self], section: Mapping[str, Any], prefix: str | None = None) -> Self:
        """Here `null` stands for the default."""
        return super().of({name: value for name, value in section.items() if value is not None}, prefix)


@dataclass
class CommonOptions(FairseqOptions):
    SECTION = "common"
    seed: int = option(
        1, "the seed of the initial weights, the data order, the crops, the masks and the dropout", least=0
    )
    cpu: bool = option(False, "train on the CPU even if there is a GPU")
    log_interval: int = option(100, "log the training metrics every this many updates", least=1)
    log_format: str | None = option(
        None,
        "`json` logs the metrics as JSON lines, `none` does not print them, and any other format prints plain lines",
    )
    log_file: str | None = option(None, "a file that gets a copy of the log, besides `train.log` in the run folder")
    tensorboard_logdir: str | None = option(
        None, "the folder for TensorBoard's files; the presets use `tensorboard` in the run folder"
    )
    wandb_project: str | None = option(
        None, "also log to this Weights & Biases project, as one run across restarts that is named after the run folder"
    )
    user_dir: str | None = option(
        None, "a folder of your own code, which registers heads, encoders, teachers or fairseq classes"
    )
    fp16: bool = option(
        False,
        "compute matrix products in fp16 with loss scaling on a GPU, unless `task.precision` names a type; a CPU "
        "ignores this",
    )
    bf16: bool = option(False, "compute matrix products in bf16, also on a CPU, unless `task.precision` names a type")
    amp: bool = option(False, "the same as `common.fp16`")
    memory_efficient_fp16: bool = option(False, "the same as `common.fp16`")
    memory_efficient_bf16: bool = option(False, "the same as `common.bf16`")
    fp16_init_scale: int = option(128, "the initial loss scale in fp16")
    fp16_scale_window: int | None = option(
        None,
        "double the loss scale after this many updates without an overflow; by default 16,384 divided by the "
        "micro-batches in an update",
    )
    fp16_scale_tolerance: float = option(
        0.0, "the fraction of updates that may overflow before the loss scale is lowered"
    )
    min_loss_scale: float = option(1e-4, "stop the run when the loss scale falls to this value")
    threshold_loss_scale: float | None = option(None, "never lower the loss scale below this value")
    empty_cache_freq: int = option(0, "release PyTorch's cached GPU memory every this many updates; 0 never does")


@dataclass
class DistributedOptions(FairseqOptions):
    SECTION = "distributed_training"
    distributed_world_size: int = option(1, "the number of processes on all nodes together, one for each GPU", least=1)
    nprocs_per_node: int | None = option(None, "the number of processes on each node", least=1)
    distributed_backend: str = option("nccl", "the backend of `torch.distributed` on GPUs; a run on CPUs uses gloo")
    ddp_backend: str = option(
        "pytorch_ddp",
        "`fully_sharded` means `task.strategy=fsdp`; every other value leaves the strategy as it is",
        choices=("pytorch_ddp", "c10d", "legacy_ddp", "no_c10d", "fully_sharded"),
    )
    zero_sharding: str = option("none", "`os` means `task.strategy=zero`")
    bucket_cap_mb: int = option(25, "the size of DDP's gradient buckets, in MB")
    distributed_init_method: str | None = option(
        None, "the address of node 0, as `tcp://HOST:PORT`, when `fairseq-hydra-train` runs on several nodes"
    )
    distributed_rank: int = option(
        0, "the first rank of this node, when `fairseq-hydra-train` runs on several nodes", least=0
    )
    heartbeat_timeout: int = option(
        -1,
        f"end the run when a process has waited this many seconds for another; -1 means {TIMEOUT_SECONDS}. Indexing a "
        "corpus, fitting a teacher and writing a checkpoint may take up to two hours",
        least=-1,
    )

    @property
    def timeout_seconds(self) -> int:
        return self.heartbeat_timeout if self.heartbeat_timeout > 0 else TIMEOUT_SECONDS


@dataclass
class DatasetOptions(FairseqOptions):
    SECTION = "dataset"
    num_workers: int = option(
        1,
        "the number of loader workers for each process. -1, which the GPU presets use, starts one for each spare "
        "core and at most 32; on a CPU it starts one",
        least=-1,
    )
    max_tokens: int | None = option(
        None, "the size of one micro-batch, as the number of audio samples in all of its clips", least=1
    )
    batch_size: int | None = option(None, "the largest number of clips in one micro-batch", least=1)
    required_batch_size_multiple: int = option(
        8, "round the number of clips in a micro-batch down to a multiple of this; the presets use 1", least=1
    )
    train_subset: str = option("train", "the name of the training split")
    valid_subset: str = option("valid", "the names of the validation splits, separated by commas")
    validate_interval: int = option(
        1, "validate every this many epochs; 0, which the presets use, never validates by epoch"
    )
    validate_interval_updates: int = option(
        0,
        "validate every this many updates; 0 turns that off. A run also validates at each milestone checkpoint and "
        "at its end",
    )
    validate_after_updates: int = option(0, "do not validate before this update")
    fixed_validation_seed: int | None = option(
        None, "the seed of the validation crops and masks, which are the same at every validation; by default 0"
    )
    disable_validation: bool = option(False, "do not read or score the validation splits")
    max_tokens_valid: int | None = option(
        None, "the `max_tokens` of validation; by default `dataset.max_tokens`", least=1
    )
    batch_size_valid: int | None = option(
        None, "the `batch_size` of validation; by default `dataset.batch_size`", least=1
    )
    max_valid_steps: int | None = option(
        None, "score at most this many batches on each process in a validation; by default all"
    )
    data_buffer_size: int = option(10, "the least number of micro-batches that the loader workers prepare in advance")

    def workers(self, cores: int, on_gpu: bool) -> int:
        """For a process that has so many cores. On a CPU, training needs them itself."""
        if self.num_workers >= 0:
            return self.num_workers
        return max(1, min(MOST_WORKERS, cores - 1)) if on_gpu else 1

    @property
    def limits(self) -> BatchLimits:
        return BatchLimits(self.max_tokens, self.batch_size, self.required_batch_size_multiple)

    @property
    def valid_limits(self) -> BatchLimits:
        sizes = self.max_tokens_valid or self.max_tokens, self.batch_size_valid or self.batch_size
        return BatchLimits(*sizes, self.required_batch_size_multiple)

    @property
    def valid_seed(self) -> int:
        return self.fixed_validation_seed or 0

    @property
    def valid_splits(self) -> list[str]:
        return [] if self.disable_validation else self.valid_subset.split(",")

    def check(self) -> None:
        if self.max_tokens is None and self.batch_size is None:
            raise UserError("Set dataset.max_tokens, the audio samples for each process and step.")


@dataclass
class OptimizationOptions(FairseqOptions):
    SECTION = "optimization"
    max_epoch: int = option(0, "finish after this many epochs; 0 sets no limit")
    max_update: int = option(
        0,
        "finish after this many updates, which is also the length of the learning-rate schedule; 0 sets no limit",
        least=0,
    )
    stop_time_hours: float = option(
        0.0,
        "finish after this many hours of training; 0 sets no limit. Unlike `task.train_hours`, it does not change "
        "the schedule",
    )
    clip_norm: float = option(0.0, "clip the gradient to this norm; 0 turns clipping off")
    update_freq: Any = option(
        (1,),
        "the number of micro-batches that each process accumulates in one update, as a list with one value for each "
        "epoch; the last value holds for all later epochs",
    )
    lr: Any = option((0.25,), "the peak learning rate, as a list such as `[5e-4]`")
    stop_min_lr: float = option(-1.0, "finish at the end of an epoch if the learning rate is this low or lower")
    merge_batches: Any = option(
        "auto",
        "how many micro-batches of an update run together in one forward pass; `auto` finds how many fit, and 1 "
        "turns merging off. fairseq has no such option",
    )

    def micro_batches(self, epoch: int) -> int:
        """In each update of `epoch`, on each rank."""
        return int(self.update_freq[min(epoch, len(self.update_freq)) - 1])

    def check(self) -> None:
        self.lr = parse_numbers("optimization.lr", self.lr)
        if not self.lr:
            raise UserError("optimization.lr=[] has no rate. Give one, such as 'optimization.lr=[5e-4]'.")
        counts = parse_numbers("optimization.update_freq", self.update_freq)
        self.update_freq = [checked("optimization.update_freq", count, int, least=1) for count in counts or [0]]
        if self.merge_batches != "auto" and (type(self.merge_batches) is not int or self.merge_batches < 1):
            raise UserError(f"optimization.merge_batches={self.merge_batches} must be auto, or a whole number from 1.")


@dataclass
class CheckpointOptions(FairseqOptions):
    SECTION = "checkpoint"
    save_dir: str = option(
        "checkpoints", "the folder for checkpoints; a relative path in a YAML file lies in the run folder"
    )
    restore_file: str = option(
        LAST_CHECKPOINT,
        "a checkpoint to resume from once; any value but the default means the same as `checkpoint.continue_once`",
    )
    continue_once: str | None = option(
        None,
        "resume from this checkpoint or run folder once, as `--resume-from` does; later restarts use the run's own "
        "newest checkpoint",
    )
    finetune_from_model: str | None = option(
        None, "start a new run from the weights of this model, as `--init-from` does"
    )
    save_interval: int = option(
        1, "save a checkpoint every this many epochs; 0, which the presets use, never saves by epoch"
    )
    save_interval_updates: int = option(0, "save a milestone checkpoint every this many updates; 0 turns that off")
    keep_interval_updates: int = option(-1, "keep only this many of the newest milestone checkpoints; -1 keeps all")
    no_save: bool = option(False, "do not save any checkpoint")
    no_epoch_checkpoints: bool = option(
        False, "when saving by epoch, do not keep a `checkpointEPOCH.pt` for each epoch"
    )
    no_save_optimizer_state: bool = option(
        False, "leave the optimiser's state out of checkpoints, so a resumed run starts that state afresh"
    )
    best_checkpoint_metric: str = option(
        "loss",
        "the validation metric that chooses `checkpoint_best.pt`: any name that validation logs, such as `loss`, "
        "`loss/cqt` or `eval/mean`",
    )
    maximize_best_checkpoint_metric: bool = option(
        False, "treat a higher value of that metric as better; this is automatic for `eval/` scores"
    )
    keep_best_checkpoints: int = option(
        -1,
        "also keep this many of the best checkpoints, each with its score in its name; -1 keeps only "
        "`checkpoint_best.pt`",
    )
    patience: int = option(
        -1, "finish after this many consecutive validations without a better score; -1 never stops early"
    )


@dataclass
class EmaOptions(FairseqOptions):
    SECTION = "ema"
    store_ema: bool = option(
        False, "keep an exponential moving average of the weights in each checkpoint, for `mert export --ema`"
    )
    ema_decay: float = option(0.9999, "the decay of the moving average", least=0, most=1)
    ema_start_update: int = option(
        0, "the update at which averaging starts; until then the average is a copy of the weights", least=0
    )
    ema_update_freq: int = option(1, "update the average every this many updates", least=1)


FAIRSEQ_SECTIONS = (
    CommonOptions,
    DistributedOptions,
    DatasetOptions,
    OptimizationOptions,
    CheckpointOptions,
    EmaOptions,
)


@dataclass
class CriterionOptions(Options):
    """The options of the criterion."""

    SECTION = "criterion"
    pred_masked_weight: float = option(1.0, "the weight of the label loss at masked frames", least=0)
    pred_nomask_weight: float = option(0.0, "the weight of the label loss at unmasked frames", least=0)
    loss_weights: Any = option(
        None,
        "a list of up to three weights: the feature penalty takes the first, the CQT loss the second, and the mel "
        "loss the last. A single number applies to all three, and `null` sets all to 0",
    )
    chroma_weight: float = option(1.0, "the weight of the chroma loss", least=0)
    register_weight: float = option(1.0, "the weight of the register loss", least=0)

    @property
    def penalty_weight(self) -> float:
        return self._weights[0]

    @property
    def cqt_weight(self) -> float:
        return self._weights[min(1, len(self._weights) - 1)]

    @property
    def mel_weight(self) -> float:
        """The last: as in the original, it comes second where there is no CQT error."""
        return self._weights[-1]

    @property
    def _weights(self) -> list[float]:
        return self.loss_weights or [0.0]

    def check(self) -> None:
        """The weights are parsed once, here, since a compiled step cannot run the parser."""
        weights = parse_numbers("criterion.loss_weights", [0] if self.loss_weights is None else self.loss_weights)
        if len(weights) not in (1, 2, 3):
            raise UserError(f"criterion.loss_weights={weights} must be [feature penalty, CQT error, mel error].")
        self.loss_weights = list(map(float, weights))
        if not self.pred_masked_weight and not self.pred_nomask_weight:
            raise UserError("criterion.pred_masked_weight and criterion.pred_nomask_weight are both 0. Raise one.")
