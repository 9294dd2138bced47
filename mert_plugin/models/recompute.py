"""Trading a cheap pass over a tensor for the memory that its result would take."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint


def without_saving(function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    """For an elementwise step followed by a matrix product: on a CPU, the backward pass repeats that step.

    It does not repeat the product, since recomputation ends once the product's inputs are there. A GPU waits for
    kernel launches as it is, so there nothing changes.
    """
    if inputs[0].is_cpu and inputs[0].requires_grad and not torch.compiler.is_compiling():
        return checkpoint(function, *inputs, use_reentrant=False, preserve_rng_state=False)
    return function(*inputs)
