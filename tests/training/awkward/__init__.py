"""A user_dir that does what makes exact resuming hard."""

import numpy as np
import torch
from fairseq.optim import FairseqOptimizer, register_optimizer
from fairseq.optim.adam import FairseqAdamConfig
from fairseq.tasks import register_task

from mert_plugin.tasks.pretraining import MertPretrainingTask, MertTaskConfig


@register_task("counting", dataclass=MertTaskConfig)
class CountingTask(MertPretrainingTask):
    steps = np.float64(0)

    def augment(self, batch, rng):
        clean = batch.source.clone()
        batch.heard.mul_(1 / batch.epoch)
        assert torch.equal(batch.source, clean)
        return batch

    def optimizer_step(self, optimizer, model, update_num):
        self.steps += 1
        optimizer.multiply_grads(1 / float(self.steps))
        optimizer.step()

    def state_dict(self):
        return {**super().state_dict(), "steps": self.steps}

    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.steps = np.float64(state.get("steps", 0))


class Growing(torch.optim.Optimizer):
    """It keeps a running value in its groups, and a list of tensors for each parameter."""

    def __init__(self, params, lr, gain=1.0):
        super().__init__(params, {"lr": lr, "gain": gain})

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            group["gain"] *= 1.1
            for parameter in (each for each in group["params"] if each.grad is not None):
                (momentum,) = self.state[parameter].setdefault("momenta", [torch.zeros_like(parameter)])
                parameter -= group["lr"] * group["gain"] * momentum.lerp_(parameter.grad, 0.5)


@register_optimizer("growing", dataclass=FairseqAdamConfig)
class GrowingOptimizer(FairseqOptimizer):
    def __init__(self, cfg, params):
        super().__init__(cfg)
        matrices, others = [p for p in params if p.ndim > 1], [p for p in params if p.ndim < 2]
        self._optimizer = Growing([{"params": matrices}, {"params": others, "gain": 3.0}], **self.optimizer_config)

    @property
    def optimizer_config(self):
        return {"lr": self.cfg.lr[0]}
