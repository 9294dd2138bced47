"""The front ends of the original MERT: `w2v_conv` and `melspec`."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mert_plugin.config.model import ModelOptions
from mert_plugin.dsp.framing import Framing, within
from mert_plugin.dsp.spectra import MEL_BINS, LogMel
from mert_plugin.encoders.family import CONVOLUTION_OPTIONS, TRANSFORMER_OPTIONS, Family, register_encoder
from mert_plugin.encoders.layers import at_least_single, autocast_dtype, full_precision, recomputed


def strided_conv(x: Tensor, weight: Tensor, bias: Tensor | None, stride: int) -> Tensor:
    """Convolve `x` [batch, time, inputs] with a `Conv1d` weight [outputs, inputs, kernel]."""
    if torch.compiler.is_exporting():
        return F.conv1d(x.mT, weight, bias, stride).mT.contiguous()
    # The matmuls gain only in the backward pass. They run clip by clip, which is slow for many narrow clips.
    if x.is_cpu and torch.is_grad_enabled() and weight.requires_grad and (len(x) <= 8 or x.shape[2] > 32):
        dtype = autocast_dtype(x)
        y = _Products.apply(x.to(dtype), weight.to(dtype).permute(2, 1, 0).contiguous(), stride)
        return y if bias is None else y + bias.to(dtype)
    # As a channels-last image, which is the layout that cuDNN computes in.
    weight = weight[:, :, None].contiguous(memory_format=torch.channels_last)
    return F.conv2d(x[:, None].permute(0, 3, 1, 2), weight, bias, (1, stride)).permute(0, 2, 3, 1).squeeze(1)


def _seen_by_taps(x: Tensor, kernel: int, stride: int) -> list[Tensor]:
    """Return, for each kernel tap, a view of the frames that it multiplies."""
    reach = (x.shape[1] - kernel) // stride * stride + 1
    return [x[:, tap : tap + reach : stride] for tap in range(kernel)]


class _Products(torch.autograd.Function):
    """A convolution as one matrix product for each tap. oneDNN's backward pass is five times slower."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, taps: Tensor, stride: int) -> Tensor:
        ctx.save_for_backward(x, taps)
        ctx.stride = stride
        views = _seen_by_taps(x, len(taps), stride)
        y = torch.bmm(views[0], taps[0].expand(x.shape[0], -1, -1))
        for view, tap in zip(views[1:], taps[1:]):
            y.baddbmm_(view, tap.expand(x.shape[0], -1, -1))
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        x, taps = ctx.saved_tensors
        grad, grad_x = grad.contiguous(), torch.zeros_like(x)
        for view, tap in zip(_seen_by_taps(grad_x, len(taps), ctx.stride), taps):
            view.baddbmm_(grad, tap.T.expand(x.shape[0], -1, -1))
        grad_taps = [torch.bmm(view.mT, grad).sum(dim=0) for view in _seen_by_taps(x, len(taps), ctx.stride)]
        return grad_x, torch.stack(grad_taps), None


# The family `w2v_conv`: HuBERT's convolutions over the waveform.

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
    """The first convolution block, which processes the waveform in at least fp32."""

    def forward(self, x: Tensor, lengths: Tensor | None = None) -> Tensor:
        conv, norm = getattr(self, "0"), getattr(self, "2")
        dtype = autocast_dtype(conv.weight)
        with full_precision(x):
            weight = at_least_single(conv.weight[:, 0])
            patches = x.to(weight.dtype).unfold(1, self.kernel, self.stride)
            if self.norm == "layer":
                convolved = F.linear(patches, weight, None if conv.bias is None else conv.bias.to(weight.dtype))
                return F.gelu(norm(convolved.to(conv.weight.dtype)).to(dtype))
            # The group norm standardises each channel over time. A channel is linear in the patches, so its mean and
            # variance follow from theirs, and the norm folds into the weights: no pass over the largest activation
            # of the network. (A bias cancels.) The quadratic form is in fp64 since high-pass filters cancel in it.
            centred, count = self._centred(patches, lengths)
            exact, weight = centred.double(), weight.T
            covariance = exact.mT @ exact / count
            variance = ((covariance @ weight.double()) * weight).sum(dim=1, keepdim=True).to(weight.dtype)
            scaled = weight * norm.weight * torch.rsqrt(variance + norm.eps)
            bias = norm.bias if conv.bias is None else norm.bias + 0 * conv.bias
            folded = torch.cat([scaled, bias.to(scaled.dtype).expand(x.shape[0], 1, -1)], dim=1)
            with_ones = F.pad(centred, (0, 1), value=1.0)
            return recomputed(lambda weights, rows: F.gelu(torch.bmm(rows, weights).to(dtype)), folded, with_ones)

    def _centred(self, patches: Tensor, lengths: Tensor | None) -> tuple[Tensor, Tensor | int]:
        """Subtract each clip's mean from its patches and zero the padding. Also return each clip's patch count."""
        if lengths is None and torch.compiler.is_exporting():  # onnxruntime's float32 sums drift over a long clip
            return patches - patches.double().mean(dim=1, keepdim=True).to(patches.dtype), patches.shape[1]
        if lengths is None:
            return patches - patches.mean(dim=1, keepdim=True), patches.shape[1]
        counts = (lengths - self.kernel) // self.stride + 1
        own, counts = within(counts, patches.shape[1])[..., None], counts[:, None, None]
        return (patches - (patches * own).sum(dim=1, keepdim=True) / counts) * own, counts


class ConvFrontEnd(nn.Module):
    def __init__(self, options: ModelOptions) -> None:
        super().__init__()
        self.conv_layers = nn.ModuleList()
        inputs = 1
        for index, (channels, kernel, stride) in enumerate(options.conv_layers):
            norm = "layer" if options.extractor_mode == "layer_norm" else None if index else "group"
            block = ConvBlock if index else WaveformBlock
            self.conv_layers.append(block(inputs, channels, kernel, stride, options.conv_bias, norm))
            inputs = channels
        first_channels, _, first_stride = options.conv_layers[0]
        self._activations_per_sample = first_channels / first_stride

    def forward(self, waveform: Tensor, lengths: Tensor | None = None) -> Tensor:
        if not waveform.is_cpu or torch.compiler.is_compiling():
            return self._blocks(waveform, lengths)
        # Process a few clips at a time: a whole batch's activations overflow the cache and fragment the heap.
        clips = max(1, int(_CPU_ACTIVATIONS / (waveform.shape[1] * self._activations_per_sample)))
        parts = (slice(first, first + clips) for first in range(0, len(waveform), clips))
        return torch.cat([self._blocks(waveform[part], None if lengths is None else lengths[part]) for part in parts])

    def _blocks(self, x: Tensor, lengths: Tensor | None) -> Tensor:
        for index, block in enumerate(self.conv_layers):
            x = block(x) if index else block(x, lengths)
        return x


@register_encoder("w2v_conv")
class ConvolutionalFamily(Family):
    own_options = (*CONVOLUTION_OPTIONS, *TRANSFORMER_OPTIONS)

    def __init__(self, options: ModelOptions, sample_rate_hz: int) -> None:
        super().__init__(options, sample_rate_hz)
        self._convolutions = options.conv_layers

    @property
    def framing(self) -> Framing:
        hop = window = 1
        for _, kernel, stride in self._convolutions:
            window, hop = window + (kernel - 1) * hop, hop * stride
        return Framing(self.sample_rate_hz, hop, window)

    @property
    def channels(self) -> int:
        return self._convolutions[-1][0]

    def front_end(self) -> nn.Module:
        return ConvFrontEnd(self.options)

    def front_end_products(self, samples: int) -> int:
        products, inputs = 0, 1
        for channels, kernel, stride in self._convolutions:
            samples = (samples - kernel) // stride + 1
            products, inputs = products + samples * kernel * inputs * channels, channels
        return products

    def front_end_bytes(self, samples: int, value_bytes: int) -> int:
        values = 0
        for index, (channels, kernel, stride) in enumerate(self._convolutions):
            samples = (samples - kernel) // stride + 1
            values += samples * channels * (2 if index else 1)
        return value_bytes * values

    @property
    def is_hubert(self) -> bool:
        return type(self) is ConvolutionalFamily and not (self.options.feature_extractor_cqt or self.options.deepnorm)


# The family `melspec`: log-mel frames in place of the convolutions.

HOP_SAMPLES = 320


class MelFrontEnd(nn.Module):
    def __init__(self, rate_hz: int) -> None:
        super().__init__()
        self.log_mel = LogMel(rate_hz, HOP_SAMPLES)

    def forward(self, waveform: Tensor, lengths: Tensor | None = None) -> Tensor:
        with full_precision(waveform):
            return self.log_mel(waveform)[:, :-1]


@register_encoder("melspec")
class LogMelFamily(Family):
    own_options = TRANSFORMER_OPTIONS
    has_feature_penalty = False
    channels = MEL_BINS

    @property
    def framing(self) -> Framing:
        return Framing(self.sample_rate_hz, HOP_SAMPLES, HOP_SAMPLES)

    def front_end(self) -> nn.Module:
        return MelFrontEnd(self.sample_rate_hz)
