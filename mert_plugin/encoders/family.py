"""The interface of the encoder families, their registry, and the encoder that is built from one."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from typing import Any, ClassVar, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils import _pytree
from torch.utils.checkpoint import checkpoint

from mert_plugin.config.model import ModelOptions, differing
from mert_plugin.core.errors import UserError, listed
from mert_plugin.data.batches import normalised
from mert_plugin.dsp.framing import Framing, first_frames, silenced, within
from mert_plugin.dsp.spectra import ConstantQ
from mert_plugin.encoders.checkpoints.format import LOW_RANK_GAIN, low_rank_scale
from mert_plugin.encoders.layers import Dropout, full_precision
from mert_plugin.encoders.transformer import Transformer

# The interface that every encoder family implements, and the registry of families.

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


# The encoder that is kept after pretraining: front end, projection and layer stack.


class States(NamedTuple):
    hidden_states: tuple[Tensor, ...]  # the first layer's input, then each layer's output: [batch, frames, width]
    last_hidden_state: Tensor  # the last of those, after the final norm of a pre-norm model
    frames: Tensor  # each clip's frame count, [batch]; later frames are zero

    @property
    def layers(self) -> tuple[Tensor, ...]:
        """`hidden_states`, with the last one replaced by the model's output."""
        return (*self.hidden_states[:-1], self.last_hidden_state)


# torch.export.save needs a name for the type of a program's result, and has no public way to give a named tuple one.
_pytree._register_namedtuple(States, serialized_type_name="mert_plugin.States")


def normalised_clips(waveform: Tensor, lengths: Tensor | None) -> Tensor:
    if lengths is None and torch.compiler.is_exporting():  # onnxruntime's float32 sums drift over a long clip
        centred = waveform.double() - waveform.double().mean(dim=1, keepdim=True)
        return (centred / (centred.square().mean(dim=1, keepdim=True) + 1e-5).sqrt()).to(waveform.dtype)
    if lengths is None:
        return normalised(waveform)
    is_present = within(lengths.to(waveform.device), waveform.shape[1])
    return normalised(torch.where(is_present, waveform, 0), is_present)


class Backbone(nn.Module):
    """The encoder without heads.

    Submodules are registered in the order in which they run. DDP fills and sends its buckets in the reverse order, so
    an early module registered late would delay the gradient all-reduce until the backward pass ends.
    """

    def __init__(self, options: ModelOptions, rate_hz: int, always_project: bool = False) -> None:
        super().__init__()
        self.options, self.family = options, family_of(options, rate_hz)
        self.family.check()
        self.framing = self.family.framing
        self.mask_emb = nn.Parameter(torch.rand(self.family.width), self.family.has_mask_embedding)
        self.feature_extractor = self.family.front_end()
        bins = options.feature_extractor_cqt_bins if options.feature_extractor_cqt else 0
        self.feature_extractor_cqt = ConstantQ(bins, rate_hz, self.framing.hop_samples) if bins else None
        self.layer_norm, self.post_extract_proj = self.family.entrance(bins, always_project)
        self.dropout_input = Dropout(options.dropout_input)
        self.encoder: Any = self.family.body()
        self._own_parts = ("mask_emb", *(f"{name}." for name, _ in self.named_children()))

    def encoder_parameters(self) -> list[nn.Parameter]:
        """Return the encoder's parameters, without those of any heads that a subclass adds."""
        return [parameter for name, parameter in self.named_parameters() if name.startswith(self._own_parts)]

    def layer_parameters(self) -> list[list[nn.Parameter]]:
        """Return the parameters that make each layer's states. Those of layer 0 are the front end's."""
        below = nn.ModuleList([self.feature_extractor, self.layer_norm, self.post_extract_proj])
        return [list(module.parameters()) for module in (below, *self.encoder.layers)]

    def freeze_lower_layers(self) -> None:
        """Freeze all of the encoder except its top `trained_layers` layers."""
        if (count := self.options.trained_layers) >= 0:
            top = {
                id(p) for layer in self.encoder.layers[max(0, self.family.layers - count) :] for p in layer.parameters()
            }
            for parameter in self.encoder_parameters():
                parameter.requires_grad_(id(parameter) in top)

    def front_end(self, waveform: Tensor, lengths: Tensor | None = None) -> Tensor:
        """Map audio [batch, samples] to features [batch, frames, channels], in the dtype of the weights."""
        if lengths is not None:
            waveform = torch.where(within(lengths, waveform.shape[1]), waveform, 0)
        if self.options.checkpoint_activations and self.training:
            features = checkpoint(self.feature_extractor, waveform, lengths, use_reentrant=False)
        else:
            features = self.feature_extractor(waveform, lengths)
        if self.feature_extractor_cqt is not None:
            with full_precision(waveform):
                cqt = self.feature_extractor_cqt(waveform)
            features = torch.cat([features.to(cqt.dtype), first_frames(cqt, features.shape[1])], dim=-1)
        return features.to(self.mask_emb.dtype)

    def project(self, features: Tensor) -> Tensor:
        """Project features to the encoder's width. The residual stream keeps the weights' dtype under autocast."""
        if self.feature_extractor_cqt is None:
            normed = self.layer_norm(features)
        else:
            channels = self.family.channels
            normed = torch.cat([self.layer_norm(features[..., :channels]), features[..., channels:]], dim=-1)
        return self.dropout_input(self.post_extract_proj(normed)).to(self.mask_emb.dtype)

    def encode(self, x: Tensor, frames: Tensor | None = None, skipped: tuple[int, ...] = ()) -> States:
        """Run the layers on `x` [batch, frames, width]. `frames` [batch] has each clip's unpadded length."""
        states: list[Tensor] = []
        if frames is None:
            output = self.encoder(x, None, skipped, states=states)
            return States(tuple(states), output, torch.full((x.shape[0],), x.shape[1]))
        present = within(frames.to(x.device), x.shape[1])
        states.append(self.encoder(x, present, skipped, states=states))
        *states, output = (torch.where(present[..., None], state, 0) for state in states)
        return States(tuple(states), output, frames)

    def _first_input(self, waveform: Tensor, lengths: Tensor | None) -> tuple[Tensor, Tensor | None]:
        x = self.project(self.front_end(waveform, None if lengths is None else lengths.to(waveform.device)))
        return x, None if lengths is None else self.framing.frames(lengths)

    def states(self, waveform: Tensor, lengths: Tensor | None = None) -> States:
        """Encode audio without masking. Given `lengths` [batch], padding does not affect any clip's states."""
        return self.encode(*self._first_input(waveform, lengths))


# LoRA: training a low-rank change to each frozen linear layer.


class LowRankLinear(nn.Linear):
    """Its change starts at zero. `checkpoints.weights.merged_low_rank` adds it to the weight."""

    def __init__(self, frozen: nn.Linear, rank: int) -> None:
        super().__init__(frozen.in_features, frozen.out_features, device="meta")
        self.weight, self.bias = frozen.weight, frozen.bias
        self.lora_down = nn.Parameter(
            (2 * torch.rand(rank, self.in_features) - 1) / self.in_features**0.5 / LOW_RANK_GAIN
        )
        self.lora_up = nn.Parameter(torch.zeros(self.out_features, rank))

    def forward(self, x: Tensor) -> Tensor:
        narrow = F.linear(x, self.lora_down) * low_rank_scale(len(self.lora_down))
        return super().forward(x) + F.linear(narrow, self.lora_up)


def train_low_rank(model: Backbone) -> None:
    """If `model.lora_rank` asks for it, freeze the encoder, and give a change to each linear layer that was trained."""
    if not model.options.lora_rank:
        return
    trained = [
        (owner, name, child)
        for owner in model.encoder.layers.modules()
        for name, child in owner.named_children()
        if type(child) is nn.Linear and child.weight.requires_grad
    ]
    for parameter in model.encoder_parameters():
        parameter.requires_grad_(False)
    for owner, name, child in trained:
        setattr(owner, name, LowRankLinear(child, model.options.lora_rank))
