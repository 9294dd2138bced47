"""Matrix products in float32 that need no gradient."""

import torch
import torch.nn.functional as F
from torch import Tensor


def plain_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Compute `F.linear`. On a CPU it uses oneDNN where it can, which on AMD's is twice as fast as torch's MKL."""
    is_learnt = torch.is_grad_enabled() and any(each is not None and each.requires_grad for each in (x, weight, bias))
    is_plain = x.is_cpu and x.dtype == weight.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    if is_learnt or not is_plain or torch.compiler.is_compiling() or not torch.backends.mkldnn.is_available():
        return F.linear(x, weight, bias)
    return torch.ops.mkldnn._linear_pointwise(x, weight, None if bias is None else bias.contiguous(), "none", [], "")
