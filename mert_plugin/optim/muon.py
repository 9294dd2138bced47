"""The fairseq optimiser `muon`: torch's Muon for the encoder's weight matrices, and Adam for everything else."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from fairseq.optim import FairseqOptimizer, register_optimizer
from fairseq.optim.adam import FairseqAdamConfig
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from mert_plugin.config.options.fields import checked
from mert_plugin.optim.fused_adam import FusedAdam, GatedOptimizer, local
from mert_plugin.optim.mert_adam import adam_options
from mert_plugin.runtime.processes import cpu_has_bf16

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


class MuonWithAdam(GatedOptimizer):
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
            with self._gated(), _WithoutBf16() if self._in_fp32 else nullcontext():
                self._muon.step()

    @contextmanager
    def _gated(self) -> Iterator[None]:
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
