"""The options of the model. Names, meanings and defaults are the original MERT's."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from mert_plugin.config.fields import Options, Steps, checked, option, parse_list, parse_numbers
from mert_plugin.core.errors import UserError

CONFORMER_HOP_SAMPLES = 960


@dataclass
class ModelOptions(Options):
    SECTION = "model"
    label_rate: float = option(-1.0, "another name for `task.label_rate`; give either one")
    audio_extract_type: str = option(
        "w2v_conv",
        "the encoder family: `w2v_conv` (convolutions over the waveform, then a Transformer), `melspec` (log-mel "
        "frames, then a Transformer), `conformer` (log-mel frames, then a Conformer), `mel_cnn` (the same with 2-D "
        "convolutions before it), `muq` (that of MuQ and MusicFM), or one that you registered",
    )
    extractor_mode: str = option(
        "default",
        "the normalisation in the convolutional front end: `default` is one group norm in the first block, and "
        "`layer_norm` is a layer norm in every block",
        choices=("default", "layer_norm"),
    )
    conv_feature_layers: Any = option(
        "[(512,10,5)] + [(512,3,2)] * 4 + [(512,2,2)] * 2",
        "the channels, kernel size and stride of each convolution in the front end",
    )
    conv_bias: bool = option(False, "give the front end's convolutions a bias")
    mel_bins: int = option(256, "the number of mel bins in the Conformer's input", least=8, most=320)
    mel_floor: float = option(
        0.01,
        "the magnitude that is added to the Conformer's mel spectrum before its logarithm is taken",
        least=1e-6,
        in_repr=False,  # as for `heads`
    )
    subsampler_channels: int = option(
        512, "the channels of the last 2-D convolution of `mel_cnn`, and of each of `muq`", least=1, in_repr=False
    )
    depthwise_conv_kernel_size: int = option(
        31, "the kernel size of the convolution in each Conformer layer; it must be odd", least=1
    )
    feature_extractor_cqt: bool = option(
        False, "concatenate CQT magnitudes to the front end's features, before they are projected"
    )
    feature_extractor_cqt_bins: int = option(
        84, "the number of bins in that input CQT, which spans seven octaves", least=7, most=1344
    )
    feature_grad_mult: float = option(
        1.0, "multiply the front end's gradient by this factor; 0 freezes the front end", least=0
    )
    frozen_projection: bool = option(
        False,
        "freeze the projection from the front end's features to the encoder's width at its initial weights",
    )
    encoder_layers: int = option(12, "the number of encoder layers", least=1, most=1000)
    encoder_embed_dim: int = option(768, "the width of the encoder", least=1)
    encoder_ffn_embed_dim: int = option(3072, "the hidden width of each feed-forward block", least=1)
    encoder_attention_heads: int = option(12, "the number of attention heads", least=1)
    layer_norm_first: bool = option(False, "normalise before each block (pre-norm) instead of after it (post-norm)")
    deepnorm: bool = option(False, "use DeepNorm's residual scaling and initialisation; this needs post-norm")
    conv_pos: int = option(128, "the kernel size of the positional convolution", least=1)
    conv_pos_groups: int = option(16, "the number of groups in the positional convolution", least=1)
    dropout: float = option(0.1, "the dropout probability on the residual branches", least=0, most=0.99)
    attention_dropout: float = option(0.1, "the dropout probability on the attention weights", least=0, most=0.99)
    activation_dropout: float = option(
        0.0, "the dropout probability inside the feed-forward blocks", least=0, most=0.99
    )
    dropout_input: float = option(0.0, "the dropout probability on the input of the first layer", least=0, most=0.99)
    encoder_layerdrop: float = option(
        0.0, "the probability that a layer is skipped for a micro-batch (LayerDrop)", least=0, most=1
    )
    mask_prob: float = option(
        0.65,
        "how much to mask: a clip gets `mask_prob` × frames ÷ `mask_length` spans. Spans may overlap, so the masked "
        "fraction is smaller than this",
        least=0.001,
        most=1,
    )
    mask_length: int = option(10, "the number of frames in one masked span", least=1)
    mask_blocks: bool = option(
        False,
        "mask as MuQ does: divide a clip into blocks of `mask_length` frames, and mask each with the probability "
        "`mask_prob`",
        in_repr=False,
    )
    mask_dynamic_prob: Any = option("[]", "a schedule for `model.mask_prob`: a list of N + 1 values")
    mask_dynamic_prob_step: Any = option(
        "[]", "the N update counts at which `model.mask_dynamic_prob` moves to its next value"
    )
    mask_dynamic_len: Any = option("[]", "a schedule for `model.mask_length`: a list of N + 1 values")
    mask_dynamic_len_step: Any = option(
        "[]", "the N update counts at which `model.mask_dynamic_len` moves to its next value"
    )
    valid_mask_prob: float | None = option(
        None,
        "the `mask_prob` of validation; by default `model.mask_prob`, whatever its schedule says",
        least=0.001,
        most=1,
    )
    valid_mask_length: int | None = option(
        None, "the `mask_length` of validation; by default `model.mask_length`, whatever its schedule says", least=1
    )
    skip_masked: bool = option(False, "do not predict labels at masked frames")
    skip_nomask: bool = option(False, "do not predict labels at unmasked frames")
    linear_head: bool = option(
        False,
        "predict labels as MuQ does: with a linear layer in place of cosine similarities, and with the mean of the "
        "label sets' losses in place of their sum",
        in_repr=False,
    )
    final_dim: int = option(0, "the size of the label embeddings; 0 uses the encoder's width", least=0)
    untie_final_proj: bool = option(
        False, "give each label set its own output projection, instead of one that all share"
    )
    logit_temp: float = option(
        0.1, "the temperature that divides the cosine similarity between a frame and a label embedding", least=1e-6
    )
    random_codebook: int = option(
        -1, "predict only this many label sets in each update, drawn at random; -1 predicts all"
    )
    rq_codebook_size: int = option(
        8192,
        "the number of codes in each `rq_K` label set, and in each `muq_K` or `melrvq_K` that is computed during "
        "training",
        least=2,
    )
    melrvq_bands: int = option(
        120,
        "the number of mel bands that the `melrvq` teacher quantises when it runs during training",
        least=4,
        most=160,
    )
    tokenizer_updates: int = option(
        4000, "how many updates train the `muq` teacher, before the run's first update", least=0, in_repr=False
    )
    audio_cqt_loss_m: bool = option(
        False, "add the CQT head, which predicts the constant-Q transform of the clean audio at masked frames"
    )
    audio_cqt_bins: int = option(
        84, "the number of CQT bins, over seven octaves, for the CQT, chroma and register heads", least=7, most=1344
    )
    audio_cqt_log: bool = option(False, "make the CQT head predict log(1 + 10 × magnitude) instead of the magnitude")
    audio_cqt_loss_u: bool = option(False, "train the CQT, chroma and register heads at unmasked frames too")
    audio_cqt_layer: int = option(
        -1,
        "the layer that the CQT and chroma heads read: 0 is the first layer's input, and -1 the encoder's output",
        least=-1,
    )
    audio_chroma_loss: bool = option(
        False, "add the chroma head, which predicts each pitch class's share of the CQT's energy"
    )
    audio_register_loss: bool = option(
        False, "add the register head, which predicts the CQT bin of the lowest strong partial"
    )
    audio_register_layer: int = option(
        -1, "the layer that the register head reads, counted like `model.audio_cqt_layer`", least=-1
    )
    audio_mel_loss_m: bool = option(
        False,
        "add the mel head, which predicts the log-mel spectrum at masked frames. Its target is standardised over one "
        "forward pass, so `optimization.merge_batches` changes it slightly",
    )
    audio_mel_bins: int = option(84, "the number of mel bins that the mel head predicts", least=1, most=512)
    heads: Any = option(
        None,
        "further heads by name, each with its own options, as in `model.heads.NAME.weight=2`; "
        "`model.heads.NAME=null` removes one",
        in_repr=False,  # stored fine-tunings identify their source model by a digest of these options' repr
    )
    mixture_prob: float = option(
        -1.0,
        "the probability that excerpts of other clips in the batch are mixed into a clip (mixup); 0 or less turns it "
        "off",
        most=1,
    )
    inbatch_noise_augment_len_range: Any = option(
        "[8000, 24000]", "the shortest and the longest excerpt that mixup adds, in samples"
    )
    inbatch_noise_augment_number_range: Any = option(
        "[1, 3]", "the fewest and the most excerpts that mixup adds to a clip"
    )
    inbatch_noise_augment_volume: float = option(1.0, "the gain of the excerpts that mixup adds")
    trained_layers: int = option(
        -1, "train only the heads and this many of the top layers; -1 trains the whole model", least=-1
    )
    favoured_layer: int = option(
        -1,
        "in fine-tuning, the layer that starts with nine tenths of the head's mix of layers; -1 starts all alike. For "
        "a `mel_cnn` model, `mert finetune` gives the layer that the frozen probe chose",
        least=-1,
        in_repr=False,
    )
    lora_rank: int = option(
        0,
        "in fine-tuning, train only a change of this rank to each linear layer of the trained layers (LoRA); 0 trains "
        "the weights themselves",
        least=0,
        most=1024,
        in_repr=False,
    )
    checkpoint_activations: bool = option(
        False, "save memory by recomputing each layer's activations in the backward pass"
    )
    compile: bool = option(False, "another name for `task.capture`; give either one")

    @property
    def conv_layers(self) -> list[tuple[int, int, int]]:
        layers = parse_list("model.conv_feature_layers", self.conv_feature_layers)
        for layer in layers or [None]:
            if not (isinstance(layer, list) and len(layer) == 3 and all(type(n) is int and n > 0 for n in layer)):
                raise UserError("model.conv_feature_layers must list (channels, kernel, stride), such as [(512,10,5)].")
        return [tuple(layer) for layer in layers]

    @property
    def named_heads(self) -> dict[str, dict[str, Any]]:
        """The options that `model.heads` gives each head. `NAME: null` leaves a head out."""
        heads = {} if self.heads is None else self.heads
        if not isinstance(heads, Mapping) or not all(own is None or isinstance(own, Mapping) for own in heads.values()):
            raise UserError(f"model.heads={heads} must give options to each head, as in model.heads.NAME.weight=1.")
        return {str(name): dict(heads[name]) for name in sorted(heads) if heads[name] is not None}

    def mixup_range(self, name: str) -> tuple[int, int]:
        low, high = parse_numbers(f"model.{name}", getattr(self, name), count=2)
        if not 0 <= low <= high:
            raise UserError(f"model.{name}={getattr(self, name)} must be [low, high] with 0 <= low <= high.")
        return int(low), int(high)

    def _mask_schedule(self, name: str, fixed: float, **limits: Any) -> Steps:
        key = f"model.{name}"
        values = [checked(key, each, type(fixed), **limits) for each in parse_numbers(key, getattr(self, name))]
        updates = parse_numbers(f"{key}_step", getattr(self, f"{name}_step"))
        if len(updates) != max(0, len(values) - 1):
            raise UserError(f"{key} needs one value more than {key}_step, which has {len(updates)}.")
        return Steps.of(f"{key}_step", values or [fixed], updates)

    @property
    def mask_probs(self) -> Steps:
        """By the number of updates behind the run."""
        return self._mask_schedule("mask_dynamic_prob", float(self.mask_prob), least=0.001, most=1)

    @property
    def mask_lengths(self) -> Steps:
        return self._mask_schedule("mask_dynamic_len", self.mask_length, least=1)

    def check(self) -> None:
        assert self.conv_layers and self.mask_probs and self.mask_lengths
        self.mixup_range("inbatch_noise_augment_len_range")
        self.mixup_range("inbatch_noise_augment_number_range")
        assert self.named_heads is not None
        if self.audio_chroma_loss and self.audio_cqt_bins % 7:
            raise UserError(f"model.audio_cqt_bins={self.audio_cqt_bins} must be a multiple of its 7 octaves.")
        for name in ("audio_cqt_layer", "audio_register_layer", "favoured_layer"):
            if getattr(self, name) > self.encoder_layers:
                raise UserError(f"model.{name} must be at most model.encoder_layers={self.encoder_layers}.")


# How the options of a stored model differ from those of a run.


def differences(then: ModelOptions, now: ModelOptions, names: Iterable[str]) -> list[str]:
    """One phrase for each of `names` that differs."""
    return [f"{key} was {old}, now {new}" for key, old, new in differing(then, now, names)]


def overrides_back(then: ModelOptions, now: ModelOptions, names: Iterable[str]) -> list[str]:
    """The overrides that give `names` their earlier values."""
    values = ((key, str(old).replace(" ", "")) for key, old, _ in differing(then, now, names))
    return [f'{key}="{value}"' if "," in value else f"{key}={value}" for key, value in values]


def differing(then: ModelOptions, now: ModelOptions, names: Iterable[str]) -> list[tuple[str, Any, Any]]:
    """The dotted key and both values of each of `names` that differs."""

    def value(options: ModelOptions, name: str) -> Any:
        return options.conv_layers if name == "conv_feature_layers" else getattr(options, name)

    values = ((f"model.{name}", value(then, name), value(now, name)) for name in names)
    return [(key, old, new) for key, old, new in values if old != new]


# The windows in which long audio is encoded.

WINDOW_SECONDS = 10
OVERLAP_SECONDS = 2.0
LONGEST_WINDOW_SECONDS = 120
