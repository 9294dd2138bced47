"""The family `mel_cnn`: 2-D convolutions over a log-mel spectrum, a separate path for pitch, and a Conformer.

Layer 0 is the convolutions' result alone. They learn to ignore pitch, which joins them at the first layer's input.
"""

import itertools
from collections.abc import Collection

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mert_plugin.config.model import ModelOptions
from mert_plugin.core.errors import UserError
from mert_plugin.data.batches import Dropped
from mert_plugin.dsp.framing import Framing, within
from mert_plugin.encoders.conformer import Conformer, ConformerFamily, StandardMel, linear
from mert_plugin.encoders.family import CONFORMER_OPTIONS, register_encoder
from mert_plugin.encoders.layers import BatchNorm, of_weights

_TWELFTHS = (3, 6, 8, 12)  # each convolution's share of `subsampler_channels`
_ENVELOPE_BINS = 17


def _channel_counts(options: ModelOptions) -> list[int]:
    """Each is rounded up to a multiple of 8, which the fast kernels need."""
    return [8 * -(-options.subsampler_channels * share // (12 * 8)) for share in _TWELFTHS]


class Patches(nn.Module):
    """A convolution, batch norm and ReLU. It halves the bins of [batch, channels, bins, frames].

    The first is 5 × 5 and halves the frames too. The others are 3 × 3.
    """

    def __init__(self, inputs: int, outputs: int, is_first: bool) -> None:
        super().__init__()
        self._size, self._stride = (5, (2, 2)) if is_first else (3, (2, 1))
        self.has_matrix = not is_first  # for Muon, which is why a row of the weight holds a whole kernel
        self.weight = nn.Parameter(torch.empty(outputs, self._size**2 * inputs))
        nn.init.kaiming_uniform_(self.weight, a=5**0.5)  # as for torch's convolutions
        self.norm = BatchNorm(outputs)

    def _kernels(self, weight: Tensor) -> Tensor:
        return weight.unflatten(1, (self._size, self._size, -1)).permute(0, 3, 1, 2)

    def forward(self, image: Tensor, present: Tensor | None) -> Tensor:
        """`present` marks the frames of the result. The others are zero, as they would be after a clip on its own."""
        image = F.conv2d(image, of_weights(self._kernels, self.weight), None, self._stride, self._size // 2)
        image = F.relu(self.norm(image, present), inplace=True)
        return image if present is None else image * present[:, None, None]


class MelConvolutions(nn.Module):
    """Each frame has the convolutions' features, and then the spectrum less its envelope, which leaves the partials."""

    partials: Tensor

    def __init__(self, options: ModelOptions, framing: Framing) -> None:
        super().__init__()
        self._spectra = Framing(framing.sample_rate_hz, framing.hop_samples // 2, framing.window_samples)
        self.mel = StandardMel(self._spectra, options.mel_bins, options.mel_floor)
        sizes = enumerate(itertools.pairwise([1, *_channel_counts(options)]))
        self.blocks = nn.ModuleList(Patches(inputs, outputs, not place) for place, (inputs, outputs) in sizes)
        places = torch.arange(options.mel_bins)
        is_near = (places - places[:, None]).abs() <= _ENVELOPE_BINS // 2
        self.register_buffer("partials", torch.eye(len(places)) - is_near / is_near.sum(dim=0), persistent=False)

    def forward(self, waveform: Tensor, lengths: Tensor | None = None) -> Tensor:
        mel, present = self.mel(waveform), None
        if lengths is not None:
            is_own = within(self._spectra.frames(lengths), mel.shape[1])
            mel, present = mel * is_own[..., None], is_own[:, ::2]
        coarse = ((mel[..., :-1:2] + mel[..., 1::2]) / 2).to(next(self.blocks.parameters()).dtype)
        image = coarse.mT.contiguous()[..., None].permute(0, 3, 1, 2)  # with the channels last, which is faster
        for block in self.blocks:
            image = block(image, present)
        return torch.cat([image.permute(0, 3, 2, 1).flatten(2), (mel[:, ::2] @ self.partials).to(image.dtype)], dim=2)


class TimbreProjection(nn.Module):
    """Projects the convolutions' features to the encoder's width, and passes on the partials after them."""

    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        self._inputs, self.linear = inputs, nn.Linear(inputs, width)

    def forward(self, features: Tensor) -> Tensor:
        return torch.cat([self.linear(features[..., : self._inputs]), features[..., self._inputs :]], dim=2)


class PitchConformer(Conformer):
    def __init__(self, options: ModelOptions) -> None:
        super().__init__(options)
        self._width, self.pitch = options.encoder_embed_dim, linear(options.mel_bins, options.encoder_embed_dim)

    def forward(
        self, x: Tensor, present: Tensor | None = None, dropped: Dropped = (), states: list[Tensor] | None = None
    ) -> Tensor:
        """`x` is the result of `TimbreProjection`."""
        timbre = x[..., : self._width]
        output = super().forward(timbre + self.pitch(x[..., self._width :]), present, dropped, states)
        if states is not None:
            states[-1 - len(self.layers)] = timbre
        return output


@register_encoder("mel_cnn")
class MelCnnFamily(ConformerFamily):
    own_options = (*CONFORMER_OPTIONS, "subsampler_channels")
    has_mask_embedding = False
    has_batch_norm = True

    def check(self, users_keys: Collection[str] = ()) -> None:
        super().check(users_keys)
        if self.options.feature_extractor_cqt:
            raise UserError("The mel_cnn encoder has its own path for pitch. Remove model.feature_extractor_cqt.")

    @property
    def channels(self) -> int:
        return self._frame_values()[-1] + self.options.mel_bins

    def front_end(self) -> nn.Module:
        return MelConvolutions(self.options, self.framing)

    def entrance(self, extra_channels: int, always_project: bool) -> tuple[nn.Module, nn.Module]:
        return nn.Identity(), TimbreProjection(self.channels - self.options.mel_bins, self.width)

    def body(self) -> nn.Module:
        return PitchConformer(self.options)

    def _frame_values(self) -> list[int]:
        """How many values each convolution gives for one frame. The first gets the mel bins averaged in pairs."""
        bins, counts = self.options.mel_bins // 2, _channel_counts(self.options)
        return [count * -(-bins // 2**halvings) for halvings, count in enumerate(counts, start=1)]

    def front_end_products(self, samples: int) -> int:
        kernels = [25, *(9 * inputs for inputs in _channel_counts(self.options))]
        return self.framing.frames(samples) * sum(size * n for size, n in zip(kernels, self._frame_values()))

    def front_end_bytes(self, samples: int, value_bytes: int) -> int:
        """Each block keeps two images."""
        return 4 * 12 * samples + self.framing.frames(samples) * 2 * sum(self._frame_values()) * value_bytes
