"""The interface that every encoder family implements, and the registry of families."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from typing import ClassVar

from torch import Tensor, nn

from mert_plugin.config.options.changes import differing
from mert_plugin.config.options.model import ModelOptions
from mert_plugin.dsp.framing import Framing, silenced
from mert_plugin.encoders.layers.transformer import Transformer
from mert_plugin.errors import UserError, listed

FAMILIES: dict[str, type["Family"]] = {}

# The options of `model` that give an encoder's weights their shape or their meaning.
COMMON_OPTIONS = (
    *("audio_extract_type", "encoder_layers", "encoder_embed_dim", "encoder_ffn_embed_dim", "encoder_attention_heads"),
    *("feature_extractor_cqt", "feature_extractor_cqt_bins"),
)
TRANSFORMER_OPTIONS = ("layer_norm_first", "deepnorm", "conv_pos", "conv_pos_groups")
CONVOLUTION_OPTIONS = ("extractor_mode", "conv_feature_layers", "conv_bias")
CONFORMER_OPTIONS = ("mel_bins", "mel_floor", "depthwise_conv_kernel_size")
MUQ_OPTIONS = ("mel_bins", "subsampler_channels", "depthwise_conv_kernel_size")
FAMILY_OPTIONS = (*TRANSFORMER_OPTIONS, *CONVOLUTION_OPTIONS, *CONFORMER_OPTIONS, "subsampler_channels")


class Family(ABC):
    """Builds the parts of one kind of encoder and reports their sizes. `Backbone` joins the parts."""

    own_options: ClassVar[tuple[str, ...]] = FAMILY_OPTIONS  # the options that it reads, besides COMMON_OPTIONS
    has_feature_penalty: ClassVar[bool] = True  # whether the front end has weights for the feature penalty to act on
    masks_audio: ClassVar[bool] = False  # whether masking also zeroes the audio, because frame windows overlap
    has_mask_embedding: ClassVar[bool] = True  # whether a learnt vector replaces the masked frames
    has_batch_norm: ClassVar[bool] = False  # if so, micro-batches are neither merged nor padded with other clips

    def __init__(self, options: ModelOptions, sample_rate_hz: int) -> None:
        self.options, self.sample_rate_hz = options, sample_rate_hz

    @property
    def weight_options(self) -> tuple[str, ...]:
        """The options that cannot be changed once the weights exist."""
        return (*COMMON_OPTIONS, *self.own_options)

    @property
    def unused_options(self) -> list[str]:
        """The options of other families that are not at their defaults."""
        others = [name for name in FAMILY_OPTIONS if name not in self.own_options]
        return [key.removeprefix("model.") for key, _, _ in differing(ModelOptions(), self.options, others)]

    def check(self, users_keys: Collection[str] = ()) -> None:
        """Reject invalid options, and any option in `users_keys` that this family would ignore."""
        options = self.options
        if ignored := [f"model.{name}" for name in self.unused_options if f"model.{name}" in users_keys]:
            raise UserError(
                f"The {options.audio_extract_type} encoder does not use {listed(ignored)}. Remove that, or choose "
                f"another model.audio_extract_type. Its own options are {', '.join(self.own_options)}."
            )
        for name in ("encoder_attention_heads", *{"conv_pos_groups"}.intersection(self.own_options)):
            if self.width % getattr(options, name):
                raise UserError(
                    f"model.{name}={getattr(options, name)} must divide model.encoder_embed_dim={self.width}."
                )
        if "deepnorm" in self.own_options and options.deepnorm and options.layer_norm_first:
            raise UserError("model.deepnorm needs post-norm. Set model.layer_norm_first=false.")

    @property
    @abstractmethod
    def framing(self) -> Framing:
        """The hop and window of the front end."""

    @property
    @abstractmethod
    def channels(self) -> int:
        """The number of channels in the front end's output."""

    @property
    def width(self) -> int:
        return self.options.encoder_embed_dim

    @property
    def layers(self) -> int:
        return self.options.encoder_layers

    @abstractmethod
    def front_end(self) -> nn.Module:
        """Build a module from audio [batch, samples] and `lengths` ([batch] or None) to [batch, frames, channels].

        The audio is zero beyond each length. Output frames beyond it may hold any finite values.
        """

    def masked_audio(self, waveform: Tensor, is_masked: Tensor, training: bool) -> Tensor:
        """Return the front end's input, given the masked frames [batch, frames]."""
        return silenced(waveform, is_masked, self.framing) if self.masks_audio else waveform

    def entrance(self, extra_channels: int, always_project: bool) -> tuple[nn.Module, nn.Module]:
        """Build the norm for the front end's features and their projection to the encoder's width."""
        inputs = self.channels + extra_channels
        projects = inputs != self.width or always_project
        return nn.LayerNorm(self.channels), nn.Linear(inputs, self.width) if projects else nn.Identity()

    def body(self) -> nn.Module:
        """Build the layer stack: a module with a `layers` attribute and the same `forward` as `Transformer`."""
        return Transformer(self.options)

    def front_end_products(self, samples: int) -> int:
        """Count the front end's multiply-adds for one clip."""
        return 0

    def products(self, samples: int, frames: int, layers: int) -> int:
        """Count the whole encoder's multiply-adds for one clip, when `layers` layers run."""
        options, width = self.options, self.width
        layer = width * (4 * width + 2 * options.encoder_ffn_embed_dim + 2 * frames)
        positions = width * width // options.conv_pos_groups * options.conv_pos
        return self.front_end_products(samples) + frames * (self.channels * width + positions + layers * layer)

    def front_end_bytes(self, samples: int, value_bytes: int) -> int:
        """Estimate the activation bytes that the front end saves for the backward pass, for one clip."""
        return 0

    def layer_bytes(self, frames: int, value_bytes: int) -> int:
        """Estimate the activation bytes that one layer saves for one clip. The constants are fitted to CPU runs."""
        options, width = self.options, self.width
        scores = options.encoder_attention_heads * frames * 5 * bool(options.attention_dropout)
        return frames * (4 * 3 * width + value_bytes * (7 * width + options.encoder_ffn_embed_dim) + scores)

    def activation_bytes(self, samples: int, value_bytes: int) -> int:
        """Estimate the encoder's activation bytes for one clip, with `value_bytes` for each matmul output value."""
        frames = self.framing.frames(samples)
        layer = self.layer_bytes(frames, value_bytes)
        kept = 4 * frames * self.width if self.options.checkpoint_activations else layer
        front_end, trained = self.front_end_bytes(samples, value_bytes), self.options.trained_layers
        if trained < 0 and not self.options.lora_rank:
            return front_end + self.layers * kept + layer
        trained = self.layers if trained < 0 else min(trained, self.layers)  # of the others, only the output is kept
        return max(front_end, trained * kept + layer + (self.layers - trained) * 4 * frames * self.width)

    @property
    def is_hubert(self) -> bool:
        """Whether transformers' `HubertModel` computes the same."""
        return False


def register_encoder(name: str) -> Callable[[type[Family]], type[Family]]:
    """Register an encoder family, to be selected with `model.audio_extract_type=name`."""

    def register(family: type[Family]) -> type[Family]:
        if FAMILIES.setdefault(name, family) is not family:
            raise UserError(f"An encoder named {name} is already registered. Give {family.__name__} another name.")
        return family

    return register


def family_of(options: ModelOptions, sample_rate_hz: int) -> Family:
    if (name := options.audio_extract_type) not in FAMILIES:
        raise UserError(
            f"model.audio_extract_type={name} is not one of {', '.join(FAMILIES)}. For an encoder of your own, name "
            "its folder in common.user_dir or --user-dir; in Python, import it first."
        )
    return FAMILIES[name](options, sample_rate_hz)
