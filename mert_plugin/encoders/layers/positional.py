"""HuBERT's positional embedding: a long grouped convolution over time."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mert_plugin.encoders.layers.precision import at_least_single, full_precision
from mert_plugin.encoders.layers.weights import of_weights


def grouped_correlation(x: Tensor, weight: Tensor) -> Tensor:
    """Compute `conv1d` of x [batch, frames, width], padded by half the kernel, by blockwise FFT.

    Neither cuDNN nor oneDNN has a good kernel for 128 taps in groups of 48: theirs took over a third of an update.
    """
    (batch, frames, width), (_, inputs, kernel) = x.shape, weight.shape
    size, groups = 2 * kernel, width // inputs
    if torch.compiler.is_exporting():  # other runtimes have no complex matrix product
        padded = F.pad(x, (0, 0, kernel // 2, (kernel - 1) // 2))
        return F.conv1d(padded.mT, weight, groups=groups).mT.contiguous()
    hop = size - kernel + 1  # the outputs of a block that do not wrap round
    count = -(-frames // hop)
    padded = F.pad(x.mT, (kernel // 2, count * hop + kernel - 1 - frames - kernel // 2))
    blocks = torch.fft.rfft(padded.unfold(2, size, hop))  # [batch, width, blocks, frequencies]
    blocks = blocks.permute(3, 0, 2, 1).reshape(-1, batch * count, groups, inputs).transpose(1, 2)
    filters = of_weights(lambda own: torch.fft.rfft(own, size).permute(2, 0, 1).contiguous(), weight)
    mixed = (
        blocks.contiguous() @ filters.view(-1, groups, inputs, inputs).mH
    )  # [frequencies, groups, batch × blocks, outputs]
    outputs = torch.fft.irfft(mixed.permute(2, 1, 3, 0), size)[..., :hop]
    return outputs.reshape(batch, count, width, hop).mT.reshape(batch, -1, width)[:, :frames]


def _normed(length: Tensor, direction: Tensor) -> Tensor:
    direction = at_least_single(direction)
    return direction * (length * direction.square().sum(dim=(0, 1), keepdim=True).rsqrt())


class PositionalConv(nn.Module):
    """The positional convolution, with weight normalisation at each kernel position."""

    def __init__(self, width: int, kernel: int, groups: int) -> None:
        super().__init__()
        direction = torch.randn(width, width // groups, kernel) * math.sqrt(4 / (kernel * width))
        self.bias = nn.Parameter(torch.zeros(width))
        self.weight_g = nn.Parameter(direction.square().sum(dim=(0, 1), keepdim=True).sqrt())
        self.weight_v = nn.Parameter(direction)

    def forward(self, x: Tensor) -> Tensor:
        with full_precision(x):
            weight = of_weights(_normed, self.weight_g, self.weight_v)
            return F.gelu(grouped_correlation(at_least_single(x), weight) + self.bias).to(x.dtype)
