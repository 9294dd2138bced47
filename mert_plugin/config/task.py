"""The options of the task. Names, meanings and defaults are the original MERT's."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from mert_plugin.config.fields import Options, Steps, checked, option, parse_list, parse_numbers
from mert_plugin.config.paths import decode_location
from mert_plugin.core.errors import UserError
from mert_plugin.core.urls import Location

# Label sets: the discrete targets that a model is trained to predict.

SPECIAL_SYMBOLS = ("<s>", "<pad>", "</s>", "<unk>")  # fairseq gives them the first rows of every label set
SPECIAL_ROWS = len(SPECIAL_SYMBOLS)
FITTED_BY_RUN = "fitted by the run"  # the identity of a teacher whose tensors are stored with the heads


def teacher_name(label: str) -> str:
    """Return the teacher of a label set, whose name has the form TEACHER_PART."""
    return label.partition("_")[0]


def code_symbols(codes: int) -> tuple[str, ...]:
    """The vocabulary of a teacher's codes, in numeric order."""
    return (*SPECIAL_SYMBOLS, *map(str, range(codes)))


@dataclass(frozen=True)
class LabelSet:
    name: str
    rate_hz: float
    symbols: tuple[str, ...]  # one for each embedding row
    online_teacher: str | None = None  # the teacher that computes it during training; None: read from files
    identity: str | None = None  # of its teacher; None: unknown
    examples: Mapping[str, str] = field(default_factory=dict)  # the first labels of a few clips, by their audio

    @property
    def rows(self) -> int:
        return len(self.symbols)

    def has_teacher_of(self, other: "LabelSet") -> bool | None:
        """Tell whether both label sets come from the same teacher, or return None if that is unknown."""
        if self.identity and other.identity:
            return self.identity == other.identity
        pairs = [
            pair
            for clip in self.examples.keys() & other.examples.keys()
            for pair in zip(self.examples[clip].split(), other.examples[clip].split())
        ]
        return 2 * sum(ours == theirs for ours, theirs in pairs) > len(pairs) if pairs else None


TASK_NAME = "mert_pretraining"
FINETUNING_TASK, CLASSIFIER, SUPERVISED = "mert_finetuning", "mert_classifier", "mert_supervised"
SAMPLE_RATE_HZ = 24_000
PRECISIONS = ("auto", "fastest", "bf16", "fp16", "fp32")
STRATEGIES = ("ddp", "zero", "fsdp")


@dataclass
class TaskOptions(Options):
    SECTION = "task"
    data: str = option("data/corpus", "the corpus to train on: its folder, or the URL of a packed corpus")
    more_data: Any = option(
        "[]", "further corpora to mix with `task.data`; each must have its label files in its own folder"
    )
    data_weights: Any = option(
        "[]",
        "the share of training clips to draw from each corpus, `task.data` first; by default each corpus counts by "
        "its size",
    )
    label_dir: Any = option(None, "the folder of the label files and dictionaries; by default `task.data`")
    cache_dir: Any = option(
        None,
        "a folder on the node's own disk that keeps what was read from a corpus at a URL; by default there is none",
    )
    cache_gb: float = option(50.0, "the most that `task.cache_dir` may hold, in gigabytes", least=0.001, most=15_000)
    labels: Any = option(
        "['ltr']",
        "the names of the label sets to predict; a set named `rq_K` is computed during training and needs no file",
    )
    online_teachers: Any = option(
        "[]", "the teachers, such as `melrvq`, whose label sets are computed during training instead of read from files"
    )
    label_rate: float = option(-1.0, "the number of labels per second in the label files")
    sample_rate: int = option(16_000, "the sample rate of the corpus, in Hz", least=1)
    normalize: bool = option(False, "normalise each crop to zero mean and unit variance")
    max_sample_size: Any = option(None, "the length of a training crop, in samples")
    min_sample_size: Any = option(None, "skip clips that are shorter than this many samples")
    max_keep_size: Any = option(None, "skip clips that are longer than this many samples")
    random_crop: bool = option(True, "take each crop from a random position in its clip, instead of from the start")
    pad_audio: bool = option(
        False, "pad the clips of a batch to the longest one, instead of cutting them to the shortest"
    )
    transpose_semitones: float = option(
        0.0,
        "transpose each training crop up or down by at most this many semitones, which also changes its speed. A "
        "clip that becomes too short is padded, or filled with silence without `task.pad_audio`. Transposition is "
        "off when label files are used, because their labels would no longer fit",
        least=0,
        most=12,
    )
    whole_semitones: bool = option(False, "transpose only by whole semitones, as the labels of keys and chords need")
    crop_level_db: float | None = option(
        None,
        "scale each crop to this RMS level, in dB below full scale, so "
        "that the targets do not depend on how loud a track is",
        least=-60,
        most=0,
    )
    random_gain_db: Any = option(
        "[0, 0]",
        "the lowest and the highest random gain of the encoder's input in training, in dB; the targets "
        "stay as they are",
    )
    random_eq_db: float = option(
        0.0, "equalise the encoder's input in training with a random curve of up to this many dB", least=0, most=24
    )
    low_pass_prob: float = option(
        0.0, "the fraction of training clips whose input is low-passed, at 4 kHz or above", least=0, most=1
    )
    lossy_coding_prob: float = option(
        0.0, "the fraction of training clips whose input gets the quantisation noise of a lossy codec", least=0, most=1
    )
    reuse_crops: int = option(
        1,
        "train on each loaded crop in this many consecutive updates, each time with new masks and a new "
        "transposition, so that less audio has to be read",
        least=1,
        most=16,
    )
    dynamic_crops: Any = option(
        "[]", "a schedule of training crop lengths, in seconds. With `task.capture`, only the longest is captured"
    )
    dynamic_crops_epoches: Any = option(
        "[]", "the epoch at which each length in `task.dynamic_crops` starts; the first must be 1"
    )
    valid_sample_size: Any = option(
        None, "the length of a validation crop, in samples; by default `task.max_sample_size`"
    )
    sharding_data: int = option(
        -1,
        "the number of shards of the training split; each epoch reads the next one, and -1 reads the unsharded split",
    )
    load_random_data_shard: bool = option(False, "shuffle the order of the shards each time that all have been read")
    numpy_memmap_label: bool = option(False, "read the labels from `SPLIT.LABEL.npy` instead of from text files")
    max_failed_share: float = option(
        0.02, "stop the run when more than this fraction of the clips have failed to load", least=0, most=1
    )
    run_dir: Any = option(None, "the run folder, which gets the checkpoints and the logs; by default `runs/PRESET`")
    precision: str = option(
        "auto",
        "the precision of matrix products. `auto` uses bf16 on Ampere and later GPUs, fp16 with loss scaling on "
        "older ones, and fp32 on a CPU; `fastest` also uses bf16 on a CPU that supports it in hardware",
        choices=PRECISIONS,
    )
    strategy: str = option(
        "ddp",
        "how the processes share the model: `ddp` replicates everything, `zero` shards the optimiser's state, and "
        "`fsdp` also shards the weights and gradients",
        choices=STRATEGIES,
    )
    gradient_exchange: str = option(
        "fp32",
        "the data type in which processes exchange gradients; `bf16` halves the traffic",
        choices=("fp32", "bf16"),
    )
    capture: bool = option(
        False, "compile the whole training step with `torch.compile`, and on a GPU replay it as CUDA graphs"
    )
    evaluate: Any = option(None, "a suite file, whose tasks are scored at each validation and logged as `eval/TASK`")
    save_interval_minutes: float = option(
        30.0, "save a checkpoint after this many minutes of training; 0 turns timed saves off", least=0
    )
    keep_recent_checkpoints: int = option(2, "how many earlier versions of `checkpoint_last.pt` to keep", least=0)
    max_skipped_updates: int = option(
        10, "stop the run after this many consecutive updates with a non-finite loss or gradient", least=1
    )
    train_hours: float = option(
        0.0,
        "stretch or shrink the whole schedule to this many hours of training, as `--hours` does; with 0 the run "
        "lasts `optimization.max_update` updates",
        least=0,
    )
    stretch_milestones: bool = option(
        False,
        "with `task.train_hours`, space the milestone checkpoints evenly in time instead of by updates. The presets "
        "turn this on, unless you give `checkpoint.save_interval_updates`",
    )
    max_warmup_share: float = option(
        0.0,
        "shorten the warm-up to at most this fraction of `optimization.max_update`; 0 never shortens it. The presets "
        "set it, unless you give `lr_scheduler.warmup_updates`",
        least=0,
        most=1,
    )
    batch_hours: float = option(
        0.0,
        "the hours of audio in each update on any number of processes, as `--batch-hours` gives. It sets "
        "`optimization.update_freq`, and lowers `dataset.max_tokens` if it has to; 0 turns it off. The large MERT "
        "presets set it to the paper's batch, unless you give `optimization.update_freq`",
        least=0,
    )
    batch_world_size: int = option(
        0,
        "the number of processes that the batch is defined for. On any other number the launcher keeps that total "
        "batch, and lowers `dataset.max_tokens` if it has to; with 0 the batch can grow on more processes",
        least=0,
    )
    layerdrop_per_update: bool = option(
        False,
        "draw LayerDrop once for a whole update, instead of for each micro-batch. A run that began that way keeps it",
    )
    head_warmup_updates: int = option(
        -1,
        "after a warm start, train only the heads for this many updates. -1 does so only if the label heads are new, "
        "for a twentieth of the run and at most 500 updates",
        least=-1,
    )
    recipe_version: int = option(
        1,
        "the version of the preset's recipe. A run that began under another one keeps all of its own options, unless "
        "you give others",
        least=1,
    )
    paper_batch_hours: float = option(
        0.0, "the hours of audio in one update in the paper; the launcher's plan compares your batch with it", least=0
    )

    @property
    def label_names(self) -> list[str]:
        return [str(name) for name in parse_list("task.labels", self.labels)]

    def online_teacher(self, label: str) -> str | None:
        """The teacher that computes a label set during training; None for one that comes from files."""
        own = teacher_name(label) in parse_list("task.online_teachers", self.online_teachers)
        return teacher_name(label) if own or re.fullmatch(r"rq_\d+", label) else None

    @property
    def online_labels(self) -> dict[str, tuple[str, ...]]:
        """The label sets that are computed during training, by teacher."""
        teachers = {label: self.online_teacher(label) for label in self.label_names}
        return {name: tuple(k for k in teachers if teachers[k] == name) for name in teachers.values() if name}

    @property
    def file_labels(self) -> list[str]:
        return [name for name in self.label_names if self.online_teacher(name) is None]

    @property
    def corpora(self) -> list[Location]:
        return [decode_location(path) for path in (self.data, *parse_list("task.more_data", self.more_data))]

    @property
    def corpus_weights(self) -> list[float]:
        """Empty where none are given."""
        weights = parse_numbers("task.data_weights", self.data_weights)
        if weights and (len(weights) != len(self.corpora) or not all(0 < weight < math.inf for weight in weights)):
            raise UserError(
                f"task.data_weights={weights} needs a number above 0 for each of {len(self.corpora)} corpora."
            )
        return [weight / sum(weights) for weight in weights]

    def other_splits(self, split: str) -> list[str]:
        """The name that `split` of each further corpus has in a run: SPLIT_FOLDER."""
        names = [re.sub(r"\W+", "_", path.name) for path in self.corpora[1:]]
        return [
            f"{split}_{name}" if names.count(name) == 1 else f"{split}_{name}_{n}" for n, name in enumerate(names, 2)
        ]

    @property
    def gain_range_db(self) -> tuple[float, float]:
        low, high = parse_numbers("task.random_gain_db", self.random_gain_db, count=2)
        if not -60 <= low <= high <= 60:
            raise UserError(f"task.random_gain_db={self.random_gain_db} must be [low, high], between -60 and 60 dB.")
        return low, high

    @property
    def crop_schedule(self) -> Steps:
        """Samples, by epoch. Without values, `max_sample_size` holds."""
        seconds = parse_numbers("task.dynamic_crops", self.dynamic_crops)
        epochs = parse_numbers("task.dynamic_crops_epoches", self.dynamic_crops_epoches)
        if len(seconds) != len(epochs) or epochs[:1] not in ([], [1]):
            raise UserError("task.dynamic_crops_epoches must give the first epoch of each task.dynamic_crops, from 1.")
        samples = [checked("task.dynamic_crops", each, float, 0.01, 3600) * self.sample_rate for each in seconds]
        return Steps.of("task.dynamic_crops_epoches", list(map(round, samples)), epochs[1:])

    def check(self) -> None:
        names = self.label_names
        if len(set(names)) < len(names):
            raise UserError(f"task.labels={names} must name each label set only once.")
        if self.file_labels and self.label_rate <= 0:
            raise UserError("task.label_rate is not set. Give the labels per second of the label files, such as 75.")
        _ = self.gain_range_db, self.crop_schedule, self.corpus_weights  # reading them checks them
        if len({path.resolve() for path in self.corpora}) < len(self.corpora):
            raise UserError("A corpus is named twice. Give it once, with the sum of its weights.")
        for name in ("max_sample_size", "min_sample_size", "max_keep_size", "valid_sample_size"):
            if getattr(self, name) is not None:
                setattr(self, name, checked(f"task.{name}", getattr(self, name), int, least=0))
