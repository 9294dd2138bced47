"""Front ends: a waveform [batch, samples] to features [batch, frames, channels]."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mert_plugin.config.options import MEL_BINS, ModelOptions
from mert_plugin.dsp.mel import LogMel
from mert_plugin.models.precision import autocast_dtype, full_precision
from mert_plugin.models.recompute import without_saving
from mert_plugin.models.strided_conv import strided_conv

_CPU_ACTIVATIONS = 2**21


class ConvBlock(nn.Module):
    """Convolution, optional norm, GELU, on [batch, time, channels]. Children are numbered as in fairseq."""

    def __init__(self, inputs: int, channels: int, kernel: int, stride: int, bias: bool, norm: str | None) -> None:
        super().__init__()
        self.kernel, self.stride, self.norm = kernel, stride, norm
        conv = nn.Conv1d(inputs, channels, kernel, stride, bias=bias)
        nn.init.kaiming_normal_(conv.weight)
        self.add_module("0", conv)
        if norm == "group":
            self.add_module("2", nn.GroupNorm(channels, channels))
        elif norm == "layer":
            self.add_module("2", nn.Sequential(nn.Identity(), nn.LayerNorm(channels)))

    def forward(self, x: Tensor) -> Tensor:
        conv = getattr(self, "0")
        x = strided_conv(x, conv.weight, conv.bias, self.stride)
        return F.gelu(getattr(self, "2")(x) if self.norm else x)


class WaveformBlock(ConvBlock):
    """The first block, which reads the waveform in fp32."""

    def forward(self, x: Tensor) -> Tensor:
        conv, norm, dtype = getattr(self, "0"), getattr(self, "2"), autocast_dtype(x)
        with full_precision(x):
            patches = x.unfold(1, self.kernel, self.stride)
            if self.norm == "layer":
                return F.gelu(norm(F.linear(patches, conv.weight[:, 0], conv.bias)).to(dtype))
            # The group norm standardises each channel over time. A channel is linear in the patches, so its mean and
            # variance follow from theirs, and the norm folds into the weights: no pass over the largest activation
            # of the network. (A bias cancels.) The quadratic form is in fp64 since high-pass filters cancel in it.
            centred = patches - patches.mean(dim=1, keepdim=True)
            exact, weight = centred.double(), conv.weight[:, 0].T
            covariance = exact.mT @ exact / patches.shape[1]
            variance = ((covariance @ weight.double()) * weight).sum(dim=1, keepdim=True).to(weight.dtype)
            scaled = weight * norm.weight * torch.rsqrt(variance + norm.eps)
            bias = norm.bias if conv.bias is None else norm.bias + 0 * conv.bias
            folded = torch.cat([scaled, bias.expand(len(x), 1, -1)], dim=1)
            with_ones = F.pad(centred, (0, 1), value=1.0)
            return without_saving(lambda weights, rows: F.gelu(torch.bmm(rows, weights).to(dtype)), folded, with_ones)


class ConvFrontEnd(nn.Module):
    def __init__(self, options: ModelOptions) -> None:
        super().__init__()
        self.conv_layers = nn.ModuleList()
        self.channels = 1
        for index, (channels, kernel, stride) in enumerate(options.conv_layers):
            norm = "layer" if options.extractor_mode == "layer_norm" else None if index else "group"
            block = ConvBlock if index else WaveformBlock
            self.conv_layers.append(block(self.channels, channels, kernel, stride, options.conv_bias, norm))
            self.channels = channels
        first_channels, _, first_stride = options.conv_layers[0]
        self._activations_per_sample = first_channels / first_stride

    def forward(self, waveform: Tensor) -> Tensor:
        if not waveform.is_cpu or torch.compiler.is_compiling():
            return self._blocks(waveform)
        # A few clips at a time: activations the size of the batch fit no cache, and leave holes in the heap.
        clips = max(1, int(_CPU_ACTIVATIONS / (waveform.shape[1] * self._activations_per_sample)))
        return torch.cat([self._blocks(part) for part in waveform.split(clips)])

    def _blocks(self, x: Tensor) -> Tensor:
        for block in self.conv_layers:
            x = block(x)
        return x


class MelFrontEnd(nn.Module):
    channels = MEL_BINS

    def __init__(self, rate_hz: int) -> None:
        super().__init__()
        self.log_mel = LogMel(rate_hz)

    def forward(self, waveform: Tensor) -> Tensor:
        with full_precision(waveform):
            return self.log_mel(waveform)[:, :-1]


def build_front_end(options: ModelOptions, rate_hz: int) -> ConvFrontEnd | MelFrontEnd:
    return MelFrontEnd(rate_hz) if options.audio_extract_type == "melspec" else ConvFrontEnd(options)
