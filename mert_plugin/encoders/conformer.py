"""A Conformer with rotary positions. Its layers have the names and the arithmetic of transformers' `LasrEncoder`."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mert_plugin.config.options import ModelOptions
from mert_plugin.encoders.dropout import Dropout, attention
from mert_plugin.encoders.precision import full_precision
from mert_plugin.encoders.stack import Dropped, Stack, normal_linear

ROTARY_BASE = 10_000.0


def linear(inputs: int, outputs: int, scale: float = 1.0, bias: bool = False) -> nn.Linear:
    """Its outputs begin with `scale` times the deviation of its inputs."""
    return normal_linear(inputs, outputs, scale / inputs**0.5, bias)


class FeedForward(nn.Module):
    def __init__(self, options: ModelOptions) -> None:
        super().__init__()
        self.linear1 = linear(options.encoder_embed_dim, options.encoder_ffn_embed_dim)
        self.dropout = Dropout(options.activation_dropout)
        self.linear2 = linear(options.encoder_ffn_embed_dim, options.encoder_embed_dim, 0.5)

    def forward(self, x: Tensor) -> Tensor:
        return self.linear2(self.dropout(F.silu(self.linear1(x))))


class RotaryAttention(nn.Module):
    def __init__(self, options: ModelOptions) -> None:
        super().__init__()
        width, self.heads = options.encoder_embed_dim, options.encoder_attention_heads
        self.dropout = options.attention_dropout
        self.q_proj, self.k_proj, self.v_proj = (linear(width, width) for _ in range(3))
        self.o_proj = linear(width, width, 0.25)

    def forward(self, x: Tensor, present: Tensor | None, cos: Tensor, sin: Tensor) -> Tensor:
        qkv = F.linear(x, torch.cat([part.weight for part in (self.q_proj, self.k_proj, self.v_proj)]))
        q, k, v = qkv.unflatten(-1, (3, self.heads, -1)).unbind(2)
        dtype = cos.dtype if x.is_cpu else qkv.dtype  # a CPU's attention is slower in bf16
        q, k = (torch.addcmul(part * cos, part.roll(part.shape[-1] // 2, -1), sin) for part in (q, k))
        q, k, v = (part.to(dtype).transpose(1, 2) for part in (q, k, v))
        with full_precision(x):
            attended = attention(q, k, v, self.dropout if self.training else 0.0, present)
        return self.o_proj(attended.transpose(1, 2).flatten(2))


class Convolution(nn.Module):
    """Without the usual batch norm, so that no clip depends on the others in its pass."""

    def __init__(self, options: ModelOptions) -> None:
        super().__init__()
        width, kernel = options.encoder_embed_dim, options.depthwise_conv_kernel_size
        self.pointwise_conv1 = linear(width, 2 * width)
        self.depthwise_conv = nn.Conv1d(width, width, kernel, groups=width, bias=False)
        nn.init.normal_(self.depthwise_conv.weight, std=kernel**-0.5)
        self.pointwise_conv2 = linear(width, width, 0.5)

    def forward(self, x: Tensor, present: Tensor | None) -> Tensor:
        gated, weight = F.glu(self.pointwise_conv1(x)), self.depthwise_conv.weight
        if present is not None:
            gated = torch.where(present[..., None], gated, 0)
        dtype = x.dtype if x.is_cpu else gated.dtype
        with full_precision(x):  # as a channels-last image, which needs no transpose
            image, padding = gated.to(dtype)[:, None].permute(0, 3, 1, 2), (0, weight.shape[2] // 2)
            mixed = F.conv2d(image, weight[:, :, None].to(dtype), padding=padding, groups=len(weight))
        return self.pointwise_conv2(F.silu(mixed.permute(0, 2, 3, 1).squeeze(1)))


class Layer(nn.Module):
    def __init__(self, options: ModelOptions) -> None:
        super().__init__()
        width, self.dropout = options.encoder_embed_dim, Dropout(options.dropout)
        self.norm_feed_forward1, self.feed_forward1 = nn.LayerNorm(width, bias=False), FeedForward(options)
        self.norm_self_att, self.self_attn = nn.LayerNorm(width, bias=False), RotaryAttention(options)
        self.norm_conv, self.conv = nn.LayerNorm(width, bias=False), Convolution(options)
        self.norm_feed_forward2, self.feed_forward2 = nn.LayerNorm(width, bias=False), FeedForward(options)
        self.norm_out = nn.LayerNorm(width, bias=False)

    def forward(self, x: Tensor, present: Tensor | None, cos: Tensor, sin: Tensor) -> Tensor:
        x = torch.add(x, self.dropout(self.feed_forward1(self.norm_feed_forward1(x))), alpha=0.5)
        x = x + self.dropout(self.self_attn(self.norm_self_att(x), present, cos, sin))
        x = x + self.dropout(self.conv(self.norm_conv(x), present))
        return self.norm_out(torch.add(x, self.dropout(self.feed_forward2(self.norm_feed_forward2(x))), alpha=0.5))


class Conformer(Stack):
    def __init__(self, options: ModelOptions) -> None:
        super().__init__()
        self.recompute = options.checkpoint_activations
        self._pairs = options.encoder_embed_dim // options.encoder_attention_heads // 2
        self.layers = nn.ModuleList(Layer(options) for _ in range(options.encoder_layers))
        self.out_norm = nn.LayerNorm(options.encoder_embed_dim, bias=False)

    def forward(
        self, x: Tensor, present: Tensor | None = None, dropped: Dropped = (), states: list[Tensor] | None = None
    ) -> Tensor:
        """As `Transformer`. Value i of a head turns together with the value half a head further on."""
        speeds = ROTARY_BASE ** (-torch.arange(self._pairs, device=x.device) / self._pairs)
        angles = torch.arange(x.shape[1], device=x.device)[:, None, None] * speeds
        cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
        turns = torch.cat([cos, cos], dim=-1), torch.cat([-sin, sin], dim=-1)
        return self.out_norm(self.through_layers(x, dropped, states, present, *turns))
