"""fairseq's Adam, computed by torch's fused AdamW kernel."""

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor


def local(tensor: Tensor) -> Tensor:
    """This rank's part of a sharded tensor; any other tensor as it is."""
    return getattr(tensor, "_local_tensor", tensor)


def gradient_norm(parameters: Iterable[Tensor]) -> Tensor:
    """The norm of the gradients that this rank holds."""
    grads = [local(parameter.grad) for parameter in parameters if parameter.grad is not None]
    if grads[0].is_cpu:  # a dot product is several times as fast as a norm there
        return torch.stack([torch.dot(grad.flatten(), grad.flatten()) for grad in grads]).sum().sqrt()
    return torch.linalg.vector_norm(torch.stack(torch._foreach_norm(grads)))


class FusedAdam(torch.optim.Optimizer):
    """fairseq adds epsilon before the bias correction of the second moment, and torch after it. Dividing epsilon by
    that correction at each step makes the two rules the same. The state has the form of fairseq's.
    """

    def __init__(self, params: Any, lr: float, betas: tuple[float, float], eps: float, weight_decay: float) -> None:
        super().__init__(params, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure: None = None, grad_divisor: float = 1.0) -> None:  # type: ignore[override]
        """Update with the gradients divided by `grad_divisor`: scaling and clipping need no pass of their own."""
        for group in self.param_groups:
            by_step = defaultdict(list)  # a layer that was dropped has taken fewer steps
            for parameter in group["params"]:
                if parameter.grad is None:
                    continue
                state = self.state[parameter]
                if not state:
                    state.update(step=0, exp_avg=torch.zeros_like(parameter), exp_avg_sq=torch.zeros_like(parameter))
                state["step"] += 1
                tensors = [local(t) for t in (parameter, parameter.grad, state["exp_avg"], state["exp_avg_sq"])]
                if tensors[0].numel():
                    by_step[state["step"]].append(tensors)
            beta1, beta2 = group["betas"]
            for step, rows in by_step.items():
                parameters, grads, first_moments, second_moments = map(list, zip(*rows))
                like = parameters[0]
                torch._fused_adamw_(
                    parameters,
                    [grad.contiguous() for grad in grads],
                    first_moments,
                    second_moments,
                    [],
                    [like.new_full((), step)] * len(rows),
                    lr=group["lr"],
                    beta1=beta1,
                    beta2=beta2,
                    weight_decay=group["weight_decay"],
                    eps=group["eps"] / math.sqrt(1 - beta2**step),
                    amsgrad=False,
                    maximize=False,
                    grad_scale=like.new_full((), grad_divisor),
                )
