"""The key of a clip: learnt templates, turned to each tonic, on pitch-class profiles that the head reads off."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mert_plugin.data.batches import UpdateChoices
from mert_plugin.dsp.cqt import OCTAVES, ConstantQ
from mert_plugin.models.heads.base import HeadSetup
from mert_plugin.models.heads.encoded import Encoded
from mert_plugin.models.heads.registry import register_head
from mert_plugin.models.heads.tasks.base import GAIN
from mert_plugin.models.heads.tasks.classifier import ClassifierHead, ClassifierOutput

_BASS_OCTAVES, _REGISTERS, _MODES = 3, 2, 2
_ENERGY_FLOOR = 1e-2  # as a share of the clip's mean energy; it gives silence an even profile
_PROFILE_SCALE = 5.0  # which gives the profiles a deviation near 1
_PROFILE_GAIN, _PROFILE_WEIGHT = 5.0, 5.0


@register_head("key_classifier")
class KeyClassifierHead(ClassifierHead):
    """A few songs are enough for it, because all twelve tonics share its templates, and because a second loss ties
    its profiles of the bass and the treble to the CQT at every frame. It is still linear in the layers' means.
    """

    kinds = ("key",)
    degrees: Tensor

    def _build(self, setup: HeadSetup) -> None:
        framing = setup.family.framing
        self.transform = ConstantQ(24 * OCTAVES, framing.sample_rate_hz, framing.hop_samples)
        self.weight = nn.Parameter(torch.zeros(_REGISTERS * 12, setup.family.width))
        self.bias = nn.Parameter(torch.zeros(_REGISTERS * 12))
        self.templates = nn.Parameter(torch.zeros(_MODES, _REGISTERS, 12))
        self.mode_bias = nn.Parameter(torch.zeros(_MODES))
        self.register_buffer("degrees", (torch.arange(12) - torch.arange(12)[:, None]) % 12, persistent=False)

    def _affine(self) -> tuple[Tensor, Tensor]:
        turned = GAIN * self.templates[:, :, self.degrees].transpose(1, 2).reshape(_MODES * 12, _REGISTERS * 12)
        bias = _PROFILE_GAIN * turned @ self.bias + GAIN * self.mode_bias.repeat_interleave(12)
        return _PROFILE_GAIN * turned @ self.weight, bias

    def profiles(self, waveform: Tensor, encoded: Encoded) -> Tensor:
        """Return the target [clips, frames, registers × 12]: the root of each pitch class's share, centred."""
        energy = self.transform(waveform.float())[:, : encoded.layers[0].shape[1], ::2].square()
        energy = energy / (encoded.pooled(energy).mean(dim=1)[:, None, None] + 1e-12)
        octaves = energy.unflatten(2, (OCTAVES, 12)).split([_BASS_OCTAVES, OCTAVES - _BASS_OCTAVES], dim=2)
        roots = F.normalize(torch.stack([own.sum(dim=2) for own in octaves], dim=2) + _ENERGY_FLOOR, p=1, dim=3).sqrt()
        return _PROFILE_SCALE * (roots - roots.mean(dim=3, keepdim=True)).flatten(2)

    def forward(self, encoded: Encoded) -> ClassifierOutput:
        shares = (GAIN * self.layer_weights).softmax(dim=0).unbind()
        mixed = sum((share * layer.float() for share, layer in zip(shares, encoded.layers)), shares[0].new_zeros(()))
        errors = _PROFILE_GAIN * F.linear(mixed, self.weight, self.bias) - self.profiles(encoded.batch.source, encoded)
        output = super().forward(encoded)
        return output._replace(loss=output.loss + _PROFILE_WEIGHT * encoded.mean(errors.square().mean(dim=2)))

    def products(self, frames: int, masked_frames: int, choices: UpdateChoices) -> int:
        return frames * self.weight.numel()
