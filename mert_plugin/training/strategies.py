"""How the ranks share a model: `ddp`, `zero` or `fsdp`. State is saved and loaded unsharded, by parameter name."""

import functools
import warnings
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from mert_plugin.config.run import RunConfig
from mert_plugin.encoders.checkpoints.format import CRITERION_PREFIX
from mert_plugin.training.distributed import World
from mert_plugin.training.optimizers import gradient_norm
from mert_plugin.training.trainer import Step

State = dict[str, dict[str, Any]]


def stored_name(name: str) -> str:
    """Convert the name of a tensor in `Step` to its name in a checkpoint."""
    return name if name.startswith(CRITERION_PREFIX) else name.removeprefix("model.")


def _each_tensor(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _each_tensor(function, item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_each_tensor(function, item) for item in value)
    return function(value) if isinstance(value, Tensor) else value


def on_host(value: Any) -> Any:
    """Copy every tensor in `value` to the CPU, so that training can continue while the copy is saved."""
    return _each_tensor(lambda tensor: tensor.detach().to("cpu", copy=True), value)


class Replicated:
    """DDP: every rank holds everything. Gradients are all-reduced once per update, in its last backward pass."""

    every_pass_communicates = False  # whether every pass needs the other ranks

    def __init__(self, step: Step, world: World, run: RunConfig) -> None:
        self.step, self.world = step, world
        self.wrapped: Any = self._wrap(run) if dist.is_initialized() else step
        self.parameters = [parameter for parameter in step.parameters() if parameter.requires_grad]

    def _wrap(self, run: RunConfig) -> nn.Module:
        from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import bf16_compress_hook

        warnings.filterwarnings("ignore", "`broadcast_buffers` is deprecated")  # its successor needs a newer torch
        warnings.filterwarnings("ignore", ".*find_unused_parameters=True was specified")
        wrapped = nn.parallel.DistributedDataParallel(
            self.step,
            broadcast_buffers=False,
            bucket_cap_mb=run.distributed.bucket_cap_mb,
            # A subclass may have unused parameters. This also keeps DDP from rebuilding its buckets after the first
            # step, which would reorder the sums among three or more ranks, so that a resume would not be bit-exact.
            find_unused_parameters=True,
            gradient_as_bucket_view=True,
        )
        if run.task.gradient_exchange == "bf16":
            # The lambda hides the hook's name: torch allows it only with NCCL, though it works with gloo too.
            wrapped.register_comm_hook(None, lambda group, bucket: bf16_compress_hook(group, bucket))
        return wrapped

    @property
    def is_ddp(self) -> bool:
        return self.wrapped is not self.step

    def exchanging(self, now: bool) -> AbstractContextManager[Any]:
        return self.wrapped.no_sync() if self.is_ddp and not now else nullcontext()

    def share(self, optimizer: Any) -> torch.optim.Optimizer:
        """Adapt a fairseq optimiser to the strategy. Return the torch optimiser that holds this rank's state."""
        return optimizer.optimizer

    def squared_norm(self, parameters: Iterable[Tensor] | None = None) -> Tensor:
        """Of the gradient of all parameters, or of some."""
        own = [each for each in (self.parameters if parameters is None else parameters) if each.grad is not None]
        return gradient_norm(own).double().square() if own else torch.zeros((), device=self.world.device).double()

    def weights(self) -> dict[str, Tensor]:
        """Return CPU copies of the parameters and buffers on rank 0. All ranks must call this together."""
        state = on_host(dict(self.step.state_dict())) if self.world.rank == 0 else {}
        return {stored_name(name): tensor for name, tensor in state.items()}

    def _own_state(self, optimizer: torch.optim.Optimizer) -> State:
        named = self.step.named_parameters()
        return {stored_name(name): on_host(state) for name, p in named if (state := optimizer.state.get(p))}

    def optimizer_state(self, optimizer: torch.optim.Optimizer) -> State:
        """Return a CPU copy of the optimiser state on rank 0. All ranks must call this together."""
        return self._own_state(optimizer) if self.world.rank == 0 else {}

    def load_optimizer_state(self, optimizer: torch.optim.Optimizer, stored: State) -> None:
        own = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
        for name, parameter in self.step.named_parameters():
            if stored_name(name) in stored and id(parameter) in own:
                place = functools.partial(self.place_like, parameter)
                optimizer.state[parameter] = _each_tensor(place, stored[stored_name(name)])

    def place_like(self, parameter: Tensor, value: Tensor) -> Tensor:
        device = parameter.device if value.ndim or not parameter.ndim else "cpu"  # torch counts steps on the host
        dtype = torch.float32 if value.dtype == torch.float16 else value.dtype
        return value.to(device, dtype, copy=True, memory_format=torch.contiguous_format)


class ShardedOptimizer(Replicated):
    """ZeRO: each parameter's optimiser state lives on one rank."""

    def share(self, optimizer: Any) -> torch.optim.Optimizer:
        from torch.distributed.optim import ZeroRedundancyOptimizer

        kind, groups = type(optimizer.optimizer), optimizer.optimizer.param_groups
        optimizer.optimizer = ZeroRedundancyOptimizer(groups, kind, **optimizer.optimizer_config)
        return optimizer.optimizer.optim

    def optimizer_state(self, optimizer: torch.optim.Optimizer) -> State:
        shares: list[Any] = [{}] * self.world.size
        dist.gather_object(self._own_state(optimizer), None if self.world.rank else shares, 0, self.world.hosts)
        return {name: state for share in shares for name, state in share.items()}


class FullySharded(Replicated):
    """FSDP: weights, gradients and optimiser state are sharded. A layer's weights are gathered only while it runs."""

    every_pass_communicates = True

    def _wrap(self, run: RunConfig) -> nn.Module:
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

        mesh = dist.device_mesh.init_device_mesh(self.world.device.type, (self.world.size,))
        policy = MixedPrecisionPolicy(reduce_dtype=torch.bfloat16 if run.task.gradient_exchange == "bf16" else None)
        for module in (*self.step.model.encoder.layers, self.step):
            fully_shard(module, mesh=mesh, reshard_after_forward=True, mp_policy=policy)
        return self.step

    def squared_norm(self, parameters: Iterable[Tensor] | None = None) -> Tensor:
        return self.world.sum(super().squared_norm(parameters))

    def weights(self) -> dict[str, Tensor]:
        from torch.distributed.checkpoint.state_dict import get_model_state_dict

        state = get_model_state_dict(self.step, options=self._whole())
        return {stored_name(name): on_host(tensor) for name, tensor in state.items()}

    def optimizer_state(self, optimizer: torch.optim.Optimizer) -> State:
        from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

        state: Any = get_optimizer_state_dict(self.step, optimizer, options=self._whole()) if optimizer.state else {}
        return {stored_name(name): on_host(entry) for name, entry in state.get("state", {}).items()}

    @staticmethod
    def _whole() -> Any:
        from torch.distributed.checkpoint.state_dict import StateDictOptions

        return StateDictOptions(full_state_dict=True, cpu_offload=True)

    def place_like(self, parameter: Any, value: Any) -> Any:
        from torch.distributed.tensor import distribute_tensor

        value = super().place_like(parameter, value)
        if value.shape != parameter.shape:
            return value
        return distribute_tensor(value, parameter.device_mesh, parameter.placements, src_data_rank=None)


STRATEGY_CLASSES = {"ddp": Replicated, "zero": ShardedOptimizer, "fsdp": FullySharded}


class Buffers:
    """Keeps buffers, such as a subclass's batch statistics, equal on all ranks and unaffected by skipped updates."""

    def __init__(self, step: Step, world: World) -> None:
        self._step, self._world, saved = step, world, step.state_dict().keys()
        names = [name for name, _ in step.named_buffers() if name in saved and ".teachers." not in name]
        self._good = {name: step.get_buffer(name).clone() for name in names}

    @torch.no_grad()
    def mark(self) -> None:
        """Remember the buffers' current values, for `restore`."""
        for name, good in self._good.items():
            good.copy_(self._step.get_buffer(name))

    @torch.no_grad()
    def keep(self, halted: Tensor) -> None:
        for name, good in self._good.items():
            good.copy_(torch.where(halted > 0, good, self._step.get_buffer(name)))
            if self._world.size > 1:
                dist.broadcast(good, 0)
        self.restore()

    @torch.no_grad()
    def restore(self) -> None:
        for name, good in self._good.items():
            self._step.get_buffer(name).copy_(good)
