"""The fairseq optimiser `muon`: torch's Muon for the encoder's matrices, and Adam for all else."""

from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from fairseq.optim import FairseqOptimizer, register_optimizer
from fairseq.optim.adam import FairseqAdamConfig
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from mert_plugin.config.fields import checked
from mert_plugin.optim.fused_adam import FusedAdam
from mert_plugin.optim.mert_adam import adam_options
from mert_plugin.processes import cpu_has_bf16

MATRICES = "matrices"


def mark_matrices(model: Any) -> None:
    """By `param_group`, as for fairseq's `composite`: an optimiser gets parameters without their names."""
    for module in (*model.post_extract_proj.modules(), *model.encoder.modules()):
        if isinstance(module, nn.Linear) and not hasattr(module.weight, "param_group"):
            module.weight.param_group = MATRICES  # type: ignore[attr-defined]


class _WithoutBf16(TorchFunctionMode):
    """torch's Muon always casts to bf16, whose products a CPU without it emulates twenty times slower."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return args[0].to(torch.float32, copy=True) if func is Tensor.bfloat16 else func(*args, **(kwargs or {}))


class MuonWithAdam(torch.optim.Optimizer):
    """Muon's steps are scaled to the size of Adam's, so that one rate and one weight decay serve both."""

    def __init__(self, params: Any, momentum: float, ns_steps: int, **adam: Any) -> None:
        super().__init__(params, {"momentum": momentum, "ns_steps": ns_steps, **adam})
        every = [parameter for group in self.param_groups for parameter in group["params"]]
        matrices, others = (
            [p for p in every if (getattr(p, "param_group", "") == MATRICES) is is_] for is_ in (True, False)
        )
        self._parts: list[torch.optim.Optimizer] = [FusedAdam(others, **adam)] if others else []
        if matrices:
            rates = adam["lr"], adam["weight_decay"], momentum
            self._parts.append(torch.optim.Muon(matrices, *rates, ns_steps=ns_steps, adjust_lr_fn="match_rms_adamw"))
        self._in_fp32 = bool(matrices) and matrices[0].is_cpu and not cpu_has_bf16()
        for part in self._parts:
            self.state.update(part.state)

    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for part in self._parts:
            part.state, part.param_groups[0]["lr"] = self.state, self.param_groups[0]["lr"]
            with _WithoutBf16() if self._in_fp32 and isinstance(part, torch.optim.Muon) else nullcontext():
                part.step()


@dataclass
class MuonConfig(FairseqAdamConfig):
    muon_momentum: float = field(default=0.95, metadata={"help": "momentum of the matrices"})
    muon_steps: int = field(default=5, metadata={"help": "Newton-Schulz steps, which make an update orthogonal"})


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
