"""The optimisers `mert_adam` and `muon`, gradient clipping, and the schedule `hold_decay`."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from fairseq.dataclass import FairseqDataclass
from fairseq.optim import FairseqOptimizer, register_optimizer
from fairseq.optim.adam import FairseqAdamConfig
from fairseq.optim.lr_scheduler import FairseqLRScheduler, register_lr_scheduler
from omegaconf import II
from torch import Tensor, nn
from torch.optim.adam import adam
from torch.overrides import TorchFunctionMode

from mert_plugin.config.fields import checked, parse_numbers
from mert_plugin.core.errors import UserError
from mert_plugin.core.processes import cpu_has_bf16

# fairseq's Adam, computed by torch's fused AdamW kernel.


def local(tensor: Tensor) -> Tensor:
    """Return this rank's shard of a sharded tensor, or any other tensor unchanged."""
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


@torch.no_grad()
def gradient_norm(parameters: Iterable[Tensor]) -> Tensor:
    """The norm of the gradients that this rank holds."""
    grads = [local(parameter.grad) for parameter in parameters if parameter.grad is not None]
    if grads[0].is_cpu:  # a dot product is several times as fast as a norm there
        return torch.stack([torch.dot(grad.flatten(), grad.flatten()) for grad in grads]).sum().sqrt()
    return torch.nn.utils.get_total_norm(grads)


class SkippableOptimizer(torch.optim.Optimizer):
    """An optimiser that reads its gradient scale and skip flag from device tensors, so the CPU need not wait."""

    divisor: Tensor | None = None  # of the gradients, in the next step
    halted: Tensor | None = None  # 1 leaves the weights and the state as they are

    def _counting_states(self) -> list[dict[str, Any]]:
        return [state for state in self.state.values() if "step" in state]

    def step_counts(self) -> list[int]:
        return [state["step"] for state in self._counting_states()]

    def set_step_counts(self, counts: list[int]) -> None:
        """Reset the step counts. The CPU also counts skipped steps, and undoes that once it learns of them."""
        for state, count in zip(self._counting_states(), counts, strict=True):
            state["step"] = count


class FusedAdam(SkippableOptimizer):
    """fairseq's Adam update and state, computed by torch's fused kernel.

    fairseq adds epsilon before the second moment's bias correction, and torch after it. Dividing epsilon by that
    correction at each step makes the two rules the same.
    """

    def __init__(self, params: Any, lr: float, betas: tuple[float, float], eps: float, weight_decay: float) -> None:
        super().__init__(params, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay})
        for group in self.param_groups:
            for parameter in group["params"]:
                if not parameter.is_contiguous():  # the kernel walks all four tensors in the order of memory
                    raise UserError(
                        f"mert_adam needs contiguous parameters, and one of the shape {list(parameter.shape)} is not. "
                        "Change its memory format in `forward` instead."
                    )
                moments = {key: torch.zeros_like(parameter) for key in ("exp_avg", "exp_avg_sq")}
                self.state[parameter] = {"step": 0, **moments}

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            by_step = defaultdict(list)  # a layer that was dropped has taken fewer steps
            for parameter in group["params"]:
                if parameter.grad is None:
                    continue
                state = self.state[parameter]
                state["step"] += 1
                tensors = [local(t) for t in (parameter, parameter.grad, state["exp_avg"], state["exp_avg_sq"])]
                if tensors[0].numel():
                    by_step[state["step"]].append(tensors)
            beta1, beta2 = group["betas"]
            for step, rows in by_step.items():
                parameters, grads, first_moments, second_moments = map(list, zip(*rows))
                adam(
                    parameters,
                    [grad.contiguous() for grad in grads],
                    first_moments,
                    second_moments,
                    [],
                    list(parameters[0].new_full((len(rows),), step - 1).unbind()),
                    fused=True,
                    grad_scale=self.divisor,
                    found_inf=self.halted,
                    decoupled_weight_decay=True,
                    amsgrad=False,
                    beta1=beta1,
                    beta2=beta2,
                    lr=group["lr"],
                    weight_decay=group["weight_decay"],
                    eps=group["eps"] / math.sqrt(1 - beta2**step),
                    maximize=False,
                )


# Compute the divisor that averages and clips an update's gradients, without synchronising with the device.


class GradientCheck(NamedTuple):
    norm: Tensor  # of the mean gradient, before clipping
    divisor: Tensor  # turns the gradients into that mean, clipped
    halted: Tensor  # 1 if this update, or an earlier one that the CPU has not yet read, was not finite


def clip_and_check(
    squared_norm: Tensor, loss: Tensor, scale: Tensor, halted: Tensor, clip_norm: float
) -> GradientCheck:
    """Compute the norm, the divisor and the halt flag for gradients that are `scale` times their mean."""
    norm = squared_norm.sqrt() / scale
    clipping = ((norm + 1e-6) / clip_norm).clamp(min=1) if clip_norm > 0 else 1.0
    return GradientCheck(norm, (scale * clipping).float(), torch.where((loss + norm).isfinite(), halted, 1.0))


class CapturedAdam(nn.Module):
    """Gradient clipping and `FusedAdam` as one `torch.compile` graph, whichever parameters an update skips.

    Steps `optimizer`'s state in place. It is held as parameters and buffers, so CUDA graphs do not copy it.
    """

    def __init__(self, optimizer: FusedAdam, clip_norm: float) -> None:
        super().__init__()
        (self._group,), self._clip_norm = optimizer.param_groups, clip_norm
        self._states = [optimizer.state[parameter] for parameter in self._group["params"]]
        self._betas, self._eps = tuple(self._group["betas"]), self._group["eps"]
        self.weights = nn.ParameterList(self._group["params"])
        for index, state in enumerate(self._states):
            self.register_buffer(f"first_{index}", state["exp_avg"])
            self.register_buffer(f"second_{index}", state["exp_avg_sq"])

    def inputs(self, idle: Collection[int]) -> tuple[list[Tensor], Tensor]:
        """Count a step, and return the gradients with a table of (is used, step size, weight decay) for each.

        `idle` has the `id` of each parameter that this update skips.
        """
        (beta1, beta2), lr, rows = self._betas, self._group["lr"], []
        for weight, state in zip(self.weights, self._states):
            state["step"] += (used := weight.grad is not None and id(weight) not in idle)
            step = max(1, state["step"])
            size = lr * math.sqrt(1 - beta2**step) / (1 - beta1**step)
            rows.append((used, size, lr * self._group["weight_decay"]))
        grads = [torch.zeros_like(weight) if weight.grad is None else weight.grad for weight in self.weights]
        return grads, torch.tensor(rows, dtype=torch.float32)

    def forward(self, grads: list[Tensor], table: Tensor, loss: Tensor, scale: Tensor, halted: Tensor) -> GradientCheck:
        squared_norm = torch.stack([grad.square().sum() for grad in grads]).double().sum()
        check, (beta1, beta2) = clip_and_check(squared_norm, loss, scale, halted, self._clip_norm), self._betas
        moves = (table[:, 0] > 0) & (check.halted == 0)
        for index, (weight, grad) in enumerate(zip(self.weights, grads)):
            first, second, grad = (
                getattr(self, f"first_{index}"),
                getattr(self, f"second_{index}"),
                grad / check.divisor,
            )
            first.copy_(torch.where(moves[index], beta1 * first + (1 - beta1) * grad, first))
            second.copy_(torch.where(moves[index], beta2 * second + (1 - beta2) * grad * grad, second))
            change = table[index, 2] * weight + table[index, 1] * first / (second.sqrt() + self._eps)
            weight.copy_(torch.where(moves[index], weight - change, weight))
        return check


# The fairseq optimiser `mert_adam`, which MERT runs use for `adam`.


def adam_options(cfg: Any) -> dict[str, Any]:
    return {
        "lr": cfg.lr[0],
        "betas": tuple(parse_numbers("optimizer.adam_betas", cfg.adam_betas, count=2)),
        "eps": cfg.adam_eps,
        "weight_decay": cfg.weight_decay,
    }


@register_optimizer("mert_adam", dataclass=FairseqAdamConfig)
class MertAdam(FairseqOptimizer):
    def __init__(self, cfg: Any, params: Any) -> None:
        super().__init__(cfg)
        self._optimizer = FusedAdam(params, **self.optimizer_config)

    @property
    def optimizer_config(self) -> dict[str, Any]:
        return adam_options(self.cfg)


# The fairseq optimiser `muon`: torch's Muon for the encoder's weight matrices, and Adam for everything else.

MATRICES = "matrices"


def mark_matrices(model: Any) -> None:
    """Tag Muon's matrices with `param_group`, as fairseq's `composite` does, since optimisers get no names."""
    above = (*model.post_extract_proj.modules(), *model.encoder.modules())
    convolutions = [each for each in model.feature_extractor.modules() if getattr(each, "has_matrix", False)]
    for module in (*convolutions, *(each for each in above if isinstance(each, nn.Linear))):
        if not hasattr(module.weight, "param_group"):
            module.weight.param_group = MATRICES  # type: ignore[union-attr]


class _WithoutBf16(TorchFunctionMode):
    """Keeps Muon in fp32. torch casts to bf16, which a CPU without bf16 support emulates twenty times slower."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return args[0].to(torch.float32, copy=True) if func is Tensor.bfloat16 else func(*args, **(kwargs or {}))


class MuonWithAdam(SkippableOptimizer):
    """Muon and Adam together. Muon's steps are scaled to Adam's size, so they share a learning rate and decay."""

    def __init__(self, params: Any, momentum: float, ns_steps: int, **adam: Any) -> None:
        super().__init__(params, {"momentum": momentum, "ns_steps": ns_steps, **adam})
        every = [parameter for group in self.param_groups for parameter in group["params"]]
        matrices, others = (
            [p for p in every if (getattr(p, "param_group", "") == MATRICES) is is_] for is_ in (True, False)
        )
        self._matrices, self._adam, self._muon = matrices, FusedAdam(others, **adam) if others else None, None
        if self._adam is not None:
            self.state.update(self._adam.state)
        if matrices:
            rates = adam["lr"], adam["weight_decay"], momentum
            self._muon = torch.optim.Muon(matrices, *rates, ns_steps=ns_steps, adjust_lr_fn="match_rms_adamw")
            self.state.update({matrix: {"momentum_buffer": torch.zeros_like(matrix)} for matrix in matrices})
        self._in_fp32 = bool(matrices) and matrices[0].is_cpu and not cpu_has_bf16()

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for part in filter(None, (self._adam, self._muon)):
            part.state, part.param_groups[0]["lr"] = self.state, self.param_groups[0]["lr"]
        if self._adam is not None:
            self._adam.divisor, self._adam.halted = self.divisor, self.halted
            self._adam.step()
        if self._muon is not None:
            with self._undone_if_halted(), _WithoutBf16() if self._in_fp32 else nullcontext():
                self._muon.step()

    @contextmanager
    def _undone_if_halted(self) -> Iterator[None]:
        """Make Muon's step a no-op when halted, since torch's Muon cannot skip one.

        It then gets the momentum as its gradient, which leaves the momentum unchanged, and the weights are restored
        afterwards.
        """
        if self.divisor is None or self.halted is None:
            yield
            return
        if self.halted.is_cpu and not self.halted:  # a CPU can look without waiting
            torch._foreach_div_([local(each.grad) for each in self._matrices if each.grad is not None], self.divisor)
            yield
            return
        is_halted, before = self.halted > 0, []
        for matrix in self._matrices:
            if matrix.grad is not None:
                grad, momentum = local(matrix.grad), local(self.state[matrix]["momentum_buffer"])
                torch.where(is_halted, momentum, grad.div_(self.divisor), out=grad)
                before.append((local(matrix), local(matrix).clone()))
        yield
        for weight, earlier in before:
            torch.where(is_halted, earlier, weight, out=weight)


@dataclass
class MuonConfig(FairseqAdamConfig):
    muon_momentum: float = field(default=0.95, metadata={"help": "the momentum of the matrices that Muon updates"})
    muon_steps: int = field(default=5, metadata={"help": "the Newton-Schulz steps that orthogonalise an update"})


@register_optimizer("muon", dataclass=MuonConfig)
class MertMuon(FairseqOptimizer):
    def __init__(self, cfg: Any, params: Any) -> None:
        super().__init__(cfg)
        self._optimizer = MuonWithAdam(params, **self.optimizer_config)

    @property
    def optimizer_config(self) -> dict[str, Any]:
        return {
            "momentum": checked("optimizer.muon_momentum", self.cfg.muon_momentum, float, 0, 0.9999),
            "ns_steps": checked("optimizer.muon_steps", self.cfg.muon_steps, int, 1, 20),
            **adam_options(self.cfg),
        }


# The `hold_decay` schedule. Until the decay begins, the learning rate does not depend on the run's length.


@dataclass
class HoldDecayConfig(FairseqDataclass):
    warmup_updates: int = field(default=0, metadata={"help": "the number of updates in the linear warm-up"})
    decay_share: float = field(default=0.2, metadata={"help": "the fraction of the run, at its end, for the decay"})
    end_learning_rate: float = field(default=0.0, metadata={"help": "the learning rate at the end of the decay"})
    total_num_update: float = II("optimization.max_update")
    lr: Any = II("optimization.lr")


@register_lr_scheduler("hold_decay", dataclass=HoldDecayConfig)
class HoldDecay(FairseqLRScheduler):
    def __init__(self, cfg: Any, optimizer: Any) -> None:
        super().__init__(cfg, optimizer)
        self._peak, self._end_lr, self._warmup = cfg.lr[0], cfg.end_learning_rate, cfg.warmup_updates
        self._end = checked("optimization.max_update", cfg.total_num_update, int, least=1)
        self.decay_start = self._end - round(
            checked("lr_scheduler.decay_share", cfg.decay_share, float, 0, 1) * self._end
        )
        self.step_update(0)

    def step_update(self, num_updates: float) -> float:
        lr = self._peak * min(1.0, (num_updates + 1) / max(1, self._warmup))
        if num_updates > self.decay_start:
            left = max(0.0, self._end - num_updates) / max(1, self._end - self.decay_start)
            lr = self._end_lr + (lr - self._end_lr) * left
        self.optimizer.set_lr(lr)
        return float(lr)
