"""The options of the task, the model and the criterion. Names, meanings and defaults are the original MERT's."""

import re
from dataclasses import dataclass
from typing import Any

from mert_plugin.config.fields import Options, checked, option
from mert_plugin.config.label_sets import teacher_name
from mert_plugin.config.literals import parse_list, parse_numbers
from mert_plugin.errors import UserError

TASK_NAME = "mert_pretraining"
SAMPLE_RATE_HZ = 24_000
STRATEGIES = ("ddp", "zero", "fsdp")
ENCODER_FAMILIES = ("w2v_conv", "melspec")  # a user_dir may register more


@dataclass
class TaskOptions(Options):
    SECTION = "task"
    data: str = option("data/corpus", "folder of the manifests")
    label_dir: Any = option(None, "folder of the label files and dictionaries; by default `task.data`")
    labels: Any = option("['ltr']", "names of the label sets; `rq_K` is computed during training")
    online_teachers: Any = option("[]", "teachers of your own whose label sets are computed during training")
    label_rate: float = option(-1.0, "labels per second in the label files")
    sample_rate: int = option(16_000, "sample rate of the audio, in Hz", least=1)
    normalize: bool = option(False, "give each crop zero mean and unit variance")
    max_sample_size: Any = option(None, "length of a crop, in samples")
    min_sample_size: Any = option(None, "leave out clips shorter than this many samples")
    max_keep_size: Any = option(None, "leave out clips longer than this many samples")
    random_crop: bool = option(True, "crop at a random place rather than at the start")
    sharding_data: int = option(-1, "number of training shards; each epoch reads one")
    load_random_data_shard: bool = option(False, "shuffle the order of the shards in each round")
    numpy_memmap_label: bool = option(False, "read `SPLIT.LABEL.npy` instead of text labels")
    max_failed_share: float = option(0.02, "stop when more than this share of the clips fail to load", least=0, most=1)
    run_dir: Any = option(None, "the run folder; by default `runs/PRESET`")
    precision: str = option("auto", "`auto`, `bf16`, `fp16` or `fp32`", choices=("auto", "bf16", "fp16", "fp32"))
    strategy: str = option("ddp", "`ddp`, `zero` or `fsdp`", choices=STRATEGIES)
    gradient_exchange: str = option("fp32", "the type in which ranks exchange gradients", choices=("fp32", "bf16"))
    capture: bool = option(False, "compile the whole step, and on a GPU replay it as CUDA graphs")
    evaluate: Any = option(None, "a suite file, whose tasks are scored at each validation")
    save_interval_minutes: float = option(30.0, "save by the clock this often; 0 turns it off", least=0)
    keep_recent_checkpoints: int = option(2, "how many earlier copies of `checkpoint_last.pt` to keep", least=0)
    max_skipped_updates: int = option(10, "stop after this many non-finite updates in a row", least=1)
    paper_batch_hours: float = option(0.0, "hours of audio in the paper's update, for the launcher's plan", least=0)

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

    def check(self) -> None:
        names = self.label_names
        if not names or len(set(names)) < len(names):
            raise UserError(f"task.labels={names} must name at least one label set, and each only once.")
        if self.file_labels and self.label_rate <= 0:
            raise UserError("task.label_rate is not set. Give the labels per second of the label files, such as 75.")
        for name in ("max_sample_size", "min_sample_size", "max_keep_size"):
            if getattr(self, name) is not None:
                setattr(self, name, checked(f"task.{name}", getattr(self, name), int, least=0))


@dataclass
class ModelOptions(Options):
    SECTION = "model"
    label_rate: float = option(-1.0, "the same as `task.label_rate`; either may be given")
    audio_extract_type: str = option("w2v_conv", "encoder family: `w2v_conv`, `melspec` or your own")
    extractor_mode: str = option(
        "default", "`default` (one group norm) or `layer_norm` (in every block)", choices=("default", "layer_norm")
    )
    conv_feature_layers: Any = option(
        "[(512,10,5)] + [(512,3,2)] * 4 + [(512,2,2)] * 2", "channels, kernel and stride of each convolution"
    )
    conv_bias: bool = option(False, "give the convolutions a bias")
    feature_grad_mult: float = option(1.0, "scales the front end's gradient; 0 freezes it", least=0)
    encoder_layers: int = option(12, "Transformer layers", least=1, most=1000)
    encoder_embed_dim: int = option(768, "width", least=1)
    encoder_ffn_embed_dim: int = option(3072, "width of the feed-forward blocks", least=1)
    encoder_attention_heads: int = option(12, "attention heads", least=1)
    layer_norm_first: bool = option(False, "pre-norm rather than post-norm")
    deepnorm: bool = option(False, "DeepNorm's residual scale and initial weights; post-norm only")
    conv_pos: int = option(128, "kernel of the positional convolution", least=1)
    conv_pos_groups: int = option(16, "groups of the positional convolution", least=1)
    dropout: float = option(0.1, "dropout on the residual branches", least=0, most=0.99)
    attention_dropout: float = option(0.1, "dropout on attention weights", least=0, most=0.99)
    activation_dropout: float = option(0.0, "dropout inside the feed-forward blocks", least=0, most=0.99)
    dropout_input: float = option(0.0, "dropout on the Transformer's input", least=0, most=0.99)
    encoder_layerdrop: float = option(0.0, "chance that a layer sits out an update", least=0, most=1)
    mask_prob: float = option(0.65, "mask spans per frame, times `mask_length`; spans overlap", least=0.001, most=1)
    mask_length: int = option(10, "frames in a mask span", least=1)
    skip_masked: bool = option(False, "do not score masked frames")
    skip_nomask: bool = option(False, "do not score unmasked frames")
    final_dim: int = option(0, "size of the label embeddings; 0 means the width", least=0)
    untie_final_proj: bool = option(False, "one projection for each label set")
    logit_temp: float = option(0.1, "temperature of the cosine logits", least=1e-6)
    random_codebook: int = option(-1, "score only this many label sets in each update, drawn at random")
    rq_codebook_size: int = option(8192, "codes in each `rq_K` label set", least=2)
    audio_cqt_loss_m: bool = option(False, "predict the CQT at masked frames")
    audio_cqt_bins: int = option(84, "CQT bins over seven octaves", least=7, most=1344)
    audio_cqt_log: bool = option(False, "predict log(1 + 10 × magnitude) instead of the magnitude")
    mixture_prob: float = option(-1.0, "chance that a clip gets excerpts of other clips added", most=1)
    inbatch_noise_augment_len_range: Any = option("[8000, 24000]", "shortest and longest excerpt, in samples")
    inbatch_noise_augment_number_range: Any = option("[1, 3]", "fewest and most excerpts")
    inbatch_noise_augment_volume: float = option(1.0, "gain of the excerpts")
    checkpoint_activations: bool = option(False, "recompute activations in the backward pass, to save memory")
    compile: bool = option(False, "compile the network with `torch.compile`, layer by layer")

    @property
    def conv_layers(self) -> list[tuple[int, int, int]]:
        layers = parse_list("model.conv_feature_layers", self.conv_feature_layers)
        for layer in layers or [None]:
            if not (isinstance(layer, list) and len(layer) == 3 and all(type(n) is int and n > 0 for n in layer)):
                raise UserError("model.conv_feature_layers must list (channels, kernel, stride), such as [(512,10,5)].")
        return [tuple(layer) for layer in layers]

    def mixup_range(self, name: str) -> tuple[int, int]:
        low, high = parse_numbers(f"model.{name}", getattr(self, name), count=2)
        if not 0 <= low <= high:
            raise UserError(f"model.{name}={getattr(self, name)} must be [low, high] with 0 <= low <= high.")
        return int(low), int(high)

    def check(self) -> None:
        assert self.conv_layers
        self.mixup_range("inbatch_noise_augment_len_range")
        self.mixup_range("inbatch_noise_augment_number_range")
        for name in ("encoder_attention_heads", "conv_pos_groups"):
            if self.encoder_embed_dim % getattr(self, name):
                raise UserError(
                    f"model.{name}={getattr(self, name)} must divide model.encoder_embed_dim={self.encoder_embed_dim}."
                )
        if self.deepnorm and self.layer_norm_first:
            raise UserError("model.deepnorm needs post-norm. Set model.layer_norm_first=false.")


@dataclass
class CriterionOptions(Options):
    SECTION = "criterion"
    pred_masked_weight: float = option(1.0, "weight of the label loss on masked frames", least=0)
    pred_nomask_weight: float = option(0.0, "weight of the label loss on unmasked frames", least=0)
    loss_weights: Any = option(None, "weights of the feature penalty and the CQT error; one number weighs both")

    @property
    def extra_weights(self) -> tuple[float, float]:
        weights = parse_numbers("criterion.loss_weights", [0] if self.loss_weights is None else self.loss_weights)
        if len(weights) not in (1, 2):
            raise UserError(f"criterion.loss_weights={weights} must be [feature penalty, CQT error].")
        return float(weights[0]), float(weights[-1])

    def check(self) -> None:
        assert self.extra_weights
        if not self.pred_masked_weight and not self.pred_nomask_weight:
            raise UserError("criterion.pred_masked_weight and criterion.pred_nomask_weight are both 0. Raise one.")


OPTION_CLASSES: tuple[type[Options], ...] = (TaskOptions, ModelOptions, CriterionOptions)

# Options that give the weights their shape or their meaning. A run cannot go on when one of them has changed.
ENCODER_OPTIONS = (
    "audio_extract_type",
    "extractor_mode",
    "conv_layers",
    "conv_bias",
    "encoder_layers",
    "encoder_embed_dim",
    "encoder_ffn_embed_dim",
    "encoder_attention_heads",
    "layer_norm_first",
    "deepnorm",
    "conv_pos",
    "conv_pos_groups",
)
HEAD_OPTIONS = (
    "final_dim",
    "untie_final_proj",
    "rq_codebook_size",
    "audio_cqt_loss_m",
    "audio_cqt_bins",
    "audio_cqt_log",
)


def differences(then: ModelOptions, now: ModelOptions, names: tuple[str, ...]) -> list[str]:
    """One phrase for each of `names` that differs."""
    return [f"{key} was {old}, now {new}" for key, old, new in _differing(then, now, names)]


def overrides_back(then: ModelOptions, now: ModelOptions, names: tuple[str, ...]) -> list[str]:
    """The overrides that give `names` their earlier values."""
    values = ((key, str(old).replace(" ", "")) for key, old, _ in _differing(then, now, names))
    return [f'{key}="{value}"' if "," in value else f"{key}={value}" for key, value in values]


def _differing(then: ModelOptions, now: ModelOptions, names: tuple[str, ...]) -> list[tuple[str, Any, Any]]:
    keys = {name: f"model.{name}" for name in names} | {"conv_layers": "model.conv_feature_layers"}
    values = ((keys[name], getattr(then, name), getattr(now, name)) for name in names)
    return [(key, old, new) for key, old, new in values if old != new]
