"""The encoder that is kept after pretraining: front end, projection and layer stack."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils import _pytree
from torch.utils.checkpoint import checkpoint

from mert_plugin.config.options.model import ModelOptions
from mert_plugin.data.raw_audio import normalised
from mert_plugin.dsp.cqt import ConstantQ
from mert_plugin.dsp.framing import first_frames, within
from mert_plugin.encoders.family import family_of
from mert_plugin.encoders.layers.dropout import Dropout
from mert_plugin.encoders.layers.precision import full_precision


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
