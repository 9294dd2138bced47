"""How the ranks share a model: `ddp`, `zero` or `fsdp`. State goes in and out whole, by parameter name."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from mert_plugin.models.pretrainer import Pretrainer
from mert_plugin.optim.fused_adam import gradient_norm
from mert_plugin.training.world import World

State = dict[str, dict[str, Any]]
_MOMENTS = ("exp_avg", "exp_avg_sq")


class Replicated:
    """Every rank holds everything. Gradients are exchanged during the backward pass."""

    shards_optimizer = False

    def __init__(self, model: Pretrainer, world: World, bucket_mb: int) -> None:
        self.model, self.world = model, world
        self.wrapped: Any = self._wrap(bucket_mb) if dist.is_initialized() else model

    def _wrap(self, bucket_mb: int) -> nn.Module:
        options = self.model.options
        # On a CPU this also keeps DDP from regrouping its buckets after the first step. That would change the order
        # of the sums among three or more ranks, and a resumed run would differ in the last bit.
        unused = options.encoder_layerdrop > 0 or options.random_codebook > 0 or self.world.device.type == "cpu"
        warnings.filterwarnings("ignore", "`broadcast_buffers` is deprecated")  # its successor needs a newer torch
        return nn.parallel.DistributedDataParallel(
            self.model,
            broadcast_buffers=False,
            bucket_cap_mb=bucket_mb,
            find_unused_parameters=unused,
            gradient_as_bucket_view=True,
        )

    @contextmanager
    def micro_batch(self, is_last: bool) -> Iterator[None]:
        with nullcontext() if is_last or self.wrapped is self.model else self.wrapped.no_sync():
            yield

    def squared_norm_share(self) -> Tensor:
        """This rank's share of the squared gradient norm: the sum over the ranks is the whole."""
        return gradient_norm(self.model.parameters()).double().square() / self.world.size

    def _whole(self, tensor: Tensor) -> Tensor:
        """On the host of rank 0. All ranks must ask together."""
        return tensor.detach().cpu() if self.world.rank == 0 else tensor

    def _like(self, whole: Tensor, parameter: Tensor) -> Tensor:
        return whole.to(parameter.device, torch.float32, copy=True, memory_format=torch.contiguous_format)

    def weights(self) -> dict[str, Tensor]:
        return {name: self._whole(parameter) for name, parameter in self.model.named_parameters()}

    def optimizer_state(self, optimizer: torch.optim.Optimizer) -> State:
        return {
            name: {"step": state["step"], **{key: self._whole(state[key]) for key in _MOMENTS}}
            for name, parameter in self.model.named_parameters()
            if (state := optimizer.state.get(parameter))
        }

    def load_optimizer_state(self, optimizer: torch.optim.Optimizer, stored: State) -> None:
        own = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
        for name, parameter in self.model.named_parameters():
            if name in stored and id(parameter) in own:
                moments = {key: self._like(stored[name][key], parameter) for key in _MOMENTS}
                optimizer.state[parameter] = {"step": stored[name]["step"], **moments}


class ShardedOptimizer(Replicated):
    """Each parameter's Adam state lives on one rank."""

    shards_optimizer = True

    def optimizer_state(self, optimizer: torch.optim.Optimizer) -> State:
        parameters = dict(self.model.named_parameters())
        steps = {name: optimizer.state[p]["step"] for name, p in parameters.items() if optimizer.state.get(p)}
        state: State = {}
        for owner, owned in enumerate(self.world.gather(steps)):
            for name, step in owned.items():
                state[name] = {"step": step}
                for key in _MOMENTS:
                    mine = owner == self.world.rank
                    moment = optimizer.state[parameters[name]][key] if mine else torch.empty_like(parameters[name])
                    dist.broadcast(moment, owner)
                    if self.world.rank == 0:
                        state[name][key] = moment.cpu()
        return state


class FullySharded(Replicated):
    """Weights, gradients and Adam's state are all split. A layer's weights are gathered only while it runs."""

    def _wrap(self, bucket_mb: int) -> nn.Module:
        from torch.distributed.fsdp import fully_shard

        mesh = dist.device_mesh.init_device_mesh(self.world.device.type, (self.world.size,))
        for module in (*self.model.encoder.layers, self.model):
            fully_shard(module, mesh=mesh, reshard_after_forward=True)
        return self.model

    def squared_norm_share(self) -> Tensor:
        return gradient_norm(self.model.parameters()).double().square()

    def _whole(self, tensor: Any) -> Tensor:
        whole = tensor.detach().full_tensor()
        return whole.cpu() if self.world.rank == 0 else tensor

    def _like(self, whole: Tensor, parameter: Any) -> Tensor:
        from torch.distributed.tensor import distribute_tensor

        whole = super()._like(whole, parameter)
        return distribute_tensor(whole, parameter.device_mesh, parameter.placements, src_data_rank=None)


STRATEGY_CLASSES = {"ddp": Replicated, "zero": ShardedOptimizer, "fsdp": FullySharded}
