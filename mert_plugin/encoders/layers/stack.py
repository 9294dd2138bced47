"""Shared by the Transformer and the Conformer: linear layers, and a stack with layerdrop and checkpointing."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from mert_plugin.data.batches import Dropped


def normal_linear(inputs: int, outputs: int, deviation: float, bias: bool) -> nn.Linear:
    """Build a linear layer with normal weights and a zero bias, skipping torch's default initialisation."""
    layer = nn.Linear(inputs, outputs, bias, device="meta").to_empty(device=torch.get_default_device())
    nn.init.normal_(layer.weight, std=deviation)
    if bias:
        nn.init.zeros_(layer.bias)
    return layer


class Stack(nn.Module):
    layers: nn.ModuleList
    recompute: bool

    def through_layers(
        self, x: Tensor, dropped: Dropped, states: list[Tensor] | None, present: Tensor | None, *context: object
    ) -> Tensor:
        """Run the layers, appending the first layer's input and each layer's output to `states`."""
        for index, layer in enumerate(self.layers):
            if states is not None:
                states.append(x)
            if isinstance(dropped, Tensor):
                x = torch.where(dropped[index], x, self._run(layer, x, present, *context))
            elif index not in dropped:
                x = self._run(layer, x, present, *context)
            elif isinstance(dropped, Mapping):
                clips = dropped[index]
                own = None if present is None else present.index_select(0, clips)
                x = x.index_copy(0, clips, self._run(layer, x.index_select(0, clips), own, *context))
        if states is not None:
            states.append(x)
        return x

    def _run(self, layer: nn.Module, *inputs: object) -> Tensor:
        if self.recompute and self.training:
            return checkpoint(layer, *inputs, use_reentrant=False)
        return layer(*inputs)
