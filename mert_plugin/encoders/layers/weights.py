"""What a layer derives from its weights alone."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import handle_torch_function, has_torch_function


def of_weights(function: Callable[..., Tensor], *weights: Tensor) -> Tensor:
    """Call `function` on `weights`. While a trained model runs over many batches, it is called only once."""
    if not torch.is_grad_enabled() and not torch.compiler.is_compiling() and has_torch_function(weights):
        return handle_torch_function(of_weights, weights, function, *weights)
    return function(*weights)


def joined_linear(x: Tensor, layers: Sequence[nn.Linear]) -> Tensor:
    """Apply several linear layers to `x`, and concatenate their outputs. Plain ones share one product."""
    if any(type(layer) is not nn.Linear for layer in layers):
        return torch.cat([layer(x) for layer in layers], dim=-1)
    weight = of_weights(lambda *parts: torch.cat(parts), *(layer.weight for layer in layers))
    return F.linear(x, weight, None if layers[0].bias is None else torch.cat([layer.bias for layer in layers]))
