"""HuBERT's Transformer, batch first, with fairseq's parameter names and initial weights."""

from collections.abc import Collection

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from mert_plugin.config.options import ModelOptions
from mert_plugin.models.dropout import Dropout, attention
from mert_plugin.models.positional import PositionalConv
from mert_plugin.models.recompute import without_saving


def _linear(inputs: int, outputs: int, scale: float = 1.0) -> nn.Linear:
    linear = nn.Linear(inputs, outputs, device="meta").to_empty(device=torch.get_default_device())
    nn.init.normal_(linear.weight, std=0.02 * scale)
    nn.init.zeros_(linear.bias)
    return linear


class SelfAttention(nn.Module):
    def __init__(self, options: ModelOptions, init_scale: float) -> None:
        super().__init__()
        width = options.encoder_embed_dim
        self.heads, self.dropout = options.encoder_attention_heads, options.attention_dropout
        self.k_proj = _linear(width, width)
        self.v_proj = _linear(width, width, init_scale)
        self.q_proj = _linear(width, width)
        self.out_proj = _linear(width, width, init_scale)

    def forward(self, x: Tensor) -> Tensor:
        parts = (self.q_proj, self.k_proj, self.v_proj)
        qkv = F.linear(x, torch.cat([part.weight for part in parts]), torch.cat([part.bias for part in parts]))
        q, k, v = (part.transpose(1, 2) for part in qkv.unflatten(-1, (3, self.heads, -1)).unbind(2))
        attended = attention(q, k, v, self.dropout if self.training else 0.0)
        return self.out_proj(attended.transpose(1, 2).flatten(2))


class Layer(nn.Module):
    def __init__(self, options: ModelOptions) -> None:
        super().__init__()
        width, depth = options.encoder_embed_dim, options.encoder_layers
        init_scale = (8 * depth) ** -0.25 if options.deepnorm else 1.0
        self.residual_scale = (2 * depth) ** 0.25 if options.deepnorm else 1.0
        self.norm_first = options.layer_norm_first
        self.dropout, self.activation_dropout = Dropout(options.dropout), Dropout(options.activation_dropout)
        self.self_attn = SelfAttention(options, init_scale)
        self.self_attn_layer_norm = nn.LayerNorm(width)
        self.fc1 = _linear(width, options.encoder_ffn_embed_dim, init_scale)
        self.fc2 = _linear(options.encoder_ffn_embed_dim, width, init_scale)
        self.final_layer_norm = nn.LayerNorm(width)

    def _feed_forward(self, x: Tensor) -> Tensor:
        if self.activation_dropout.p:
            return self.fc2(self.activation_dropout(F.gelu(self.fc1(x))))
        return without_saving(lambda hidden: self.fc2(F.gelu(hidden)), self.fc1(x))

    def forward(self, x: Tensor) -> Tensor:
        if self.norm_first:
            x = x + self.dropout(self.self_attn(self.self_attn_layer_norm(x)))
            return x + self.dropout(self._feed_forward(self.final_layer_norm(x)))
        x = self.self_attn_layer_norm(torch.add(self.dropout(self.self_attn(x)), x, alpha=self.residual_scale))
        return self.final_layer_norm(torch.add(self.dropout(self._feed_forward(x)), x, alpha=self.residual_scale))


class Transformer(nn.Module):
    def __init__(self, options: ModelOptions) -> None:
        super().__init__()
        width = options.encoder_embed_dim
        self.norm_first, self.recompute = options.layer_norm_first, options.checkpoint_activations
        self.dropout = Dropout(options.dropout)
        self.pos_conv = nn.Sequential(PositionalConv(width, options.conv_pos, options.conv_pos_groups))
        self.layer_norm = nn.LayerNorm(width)
        self.layers = nn.ModuleList(Layer(options) for _ in range(options.encoder_layers))

    def forward(self, x: Tensor, dropped_layers: Collection[int] = (), states: list[Tensor] | None = None) -> Tensor:
        """[batch, frames, width]. The first layer's input and each layer's output are appended to `states`."""
        x = x + self.pos_conv(x)
        x = self.dropout(x if self.norm_first else self.layer_norm(x))
        for index, layer in enumerate(self.layers):
            if states is not None:
                states.append(x)
            if index not in dropped_layers:
                x = checkpoint(layer, x, use_reentrant=False) if self.recompute and self.training else layer(x)
        if states is not None:
            states.append(x)
        return self.layer_norm(x) if self.norm_first else x
