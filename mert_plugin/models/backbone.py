"""The part of MERT that outlives pretraining: front end, projection and Transformer."""

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from mert_plugin.config.options import ModelOptions
from mert_plugin.models.dropout import Dropout
from mert_plugin.models.front_end import build_front_end
from mert_plugin.models.transformer import Transformer


class Backbone(nn.Module):
    """Children are registered in the order of their use. DDP fills its buckets in the reverse of that order and sends
    them in turn, so one early module registered late would hold back the whole exchange until the backward pass ends.
    """

    def __init__(self, options: ModelOptions, rate_hz: int, always_project: bool = False) -> None:
        super().__init__()
        self.options, self.rate_hz = options, rate_hz
        width = options.encoder_embed_dim
        self.mask_emb = nn.Parameter(torch.rand(width))
        self.feature_extractor = build_front_end(options, rate_hz)
        channels = self.feature_extractor.channels
        self.layer_norm = nn.LayerNorm(channels)
        self.post_extract_proj = nn.Linear(channels, width) if channels != width or always_project else nn.Identity()
        self.dropout_input = Dropout(options.dropout_input)
        self.encoder = Transformer(options)

    def front_end(self, waveform: Tensor) -> Tensor:
        """[batch, samples] to fp32 features [batch, frames, channels]."""
        if self.options.checkpoint_activations and self.training:
            return checkpoint(self.feature_extractor, waveform, use_reentrant=False).float()
        return self.feature_extractor(waveform).float()

    def project(self, features: Tensor) -> Tensor:
        """Features to the Transformer's input. The residual stream stays in fp32."""
        return self.dropout_input(self.post_extract_proj(self.layer_norm(features))).float()

    def states(self, waveform: Tensor) -> tuple[list[Tensor], Tensor]:
        """Without masks: the first layer's input and each layer's output, and the encoder's output."""
        states: list[Tensor] = []
        return states, self.encoder(self.project(self.front_end(waveform)), states=states)

    def compile_layers(self, backend: str = "inductor") -> None:
        """All Transformer layers share one graph, and layerdrop stays outside it."""
        blocks = [self.feature_extractor] if self.options.audio_extract_type == "w2v_conv" else []
        for module in (*blocks, *self.encoder.layers):
            # Not the module as a whole: FSDP's hooks must stay outside the graph.
            module.forward = torch.compile(module.forward, backend=backend, fullgraph=True)  # type: ignore[method-assign]
