"""Makes torch, on a machine without a GPU, behave as if it had one, for the rest of the process.

The package's GPU branches and CUDA's autocast rules then run. It cannot show the speed of kernels, races between
streams, NCCL, generated code or CUDA graphs.
"""

import contextlib
import threading
from types import SimpleNamespace

import torch
import torch._dynamo
import torch.distributed as dist
import torch.nn.functional as F

from tests.gpu.device import Dispatcher, Gpu, caller, library

IS_POSSIBLE = torch.version.cuda is None and torch.version.hip is None
NAME, CAPACITY_BYTES = "emulated H100", 80 * 10**9

gpu = None  # of this process, once it is installed


def _nothing(*arguments, **keywords):
    pass


class _Event:
    """The device reaches it only once it has been given further work, so a host that waits at once is counted."""

    def __init__(self, *arguments, **keywords):
        self._launches = -1

    def record(self, stream=None):
        self._launches = gpu.launches
        return self

    def query(self):
        return gpu.launches > self._launches

    def synchronize(self):
        if not self.query():
            gpu.waits["event", caller()] += 1

    wait = _nothing


class _Stream(contextlib.nullcontext):
    def __init__(self, *arguments, **keywords):
        super().__init__(self)

    def record_event(self, event=None):
        return (event or _Event()).record()

    def synchronize(self):
        gpu.waits["synchronize", caller()] += 1

    wait_stream = wait_event = _nothing


def _register(address, size, flags):
    if any(start < address + size and address < start + length for start, length in list(gpu.pinned.items())):
        raise RuntimeError("cudaErrorHostMemoryAlreadyRegistered")
    gpu.pinned[address] = size
    return 0


def _unregister(address):
    del gpu.pinned[address]
    return 0


def _patch_cuda():
    vars(torch.cuda).update(
        dict.fromkeys(("_lazy_init", "set_device", "manual_seed", "manual_seed_all"), _nothing),
        is_available=lambda: True,
        is_initialized=lambda: True,
        is_bf16_supported=lambda *_, **__: True,
        is_current_stream_capturing=lambda: False,
        device_count=lambda: 8,
        current_device=lambda: 0,
        get_device_capability=lambda *_: (9, 0),
        get_device_name=lambda *_: NAME,
        get_rng_state=lambda *_: torch.get_rng_state(),
        set_rng_state=lambda state, *_: torch.set_rng_state(state),
        Event=_Event,
        Stream=_Stream,
        current_stream=_Stream,
        stream=_Stream,
        device=_Stream,
        synchronize=lambda *_: _Stream().synchronize(),
        cudart=lambda: SimpleNamespace(cudaHostRegister=_register, cudaHostUnregister=_unregister),
        empty_cache=lambda: setattr(gpu, "reserved", gpu.allocated),
        reset_peak_memory_stats=lambda *_: setattr(gpu, "peak", gpu.allocated),
        max_memory_allocated=lambda *_: gpu.peak,
        memory_allocated=lambda *_: gpu.allocated,
        memory_reserved=lambda *_: gpu.reserved,
        mem_get_info=lambda *_: (gpu.capacity_bytes - gpu.reserved, gpu.capacity_bytes),
    )


def _patch_tensors():
    empty, attention = torch.empty, F.scaled_dot_product_attention

    def maybe_pinned(*arguments, pin_memory=False, **keywords):
        return gpu.pin(empty(*arguments, **keywords)) if pin_memory else empty(*arguments, **keywords)

    def fused_attention(q, k, v, attn_mask=None, dropout_p=0.0, *others, **keywords):
        if q.is_cuda and torch.is_autocast_enabled("cuda"):
            q, k, v = (part.to(torch.get_autocast_dtype("cuda")) for part in (q, k, v))
        if q.is_cuda and gpu.backing == "meta":  # which stands for any of the fused kernels
            return torch.ops.aten._scaled_dot_product_flash_attention(q, k, v, dropout_p)[0]
        if q.is_cuda and torch.version.cuda:  # such a build would ask the driver which kernel to use
            if attn_mask is not None and attn_mask.dtype == torch.bool:
                attn_mask = torch.zeros_like(attn_mask, dtype=q.dtype).masked_fill(~attn_mask, -torch.inf)
            with torch.autocast("cuda", enabled=False):
                return torch._scaled_dot_product_attention_math(q, k, v, attn_mask, dropout_p, *others, **keywords)[0]
        return attention(q, k, v, attn_mask, dropout_p, *others, **keywords)

    torch.empty, F.scaled_dot_product_attention = maybe_pinned, fused_attention
    torch.Tensor.pin_memory = lambda tensor: gpu.pin(tensor.clone())
    torch.Tensor.is_pinned = lambda tensor: gpu.is_pinned(tensor)
    torch.Tensor.record_stream = _nothing
    torch.compile = lambda function, **options: function  # capture's shapes and optimiser run, but no generated code
    if torch.version.cuda is None:
        gpu.kept = torch.library.Library("aten", "IMPL")
        gpu.kept.impl("silu_backward", _nothing, "CUDA")  # without a CUDA kernel, torch would split it into five


def _patch_distributed():
    init_process_group, new_group = dist.init_process_group, dist.new_group

    def new_host_group(*arguments, **keywords):
        gpu.host_groups.append(new_group(*arguments, **keywords))
        return gpu.host_groups[-1]

    dist.init_process_group = lambda backend, device_id=None, **keywords: init_process_group("gloo", **keywords)
    dist.new_group, dist.Logger.set_runtime_stats_and_log = new_host_group, _nothing


def _enter_thread():
    torch.autograd.set_multithreading_enabled(False)  # its own threads would have no dispatcher
    torch._C._set_only_lift_cpu_tensors(True)
    Dispatcher(gpu).__enter__()


def install(backing="cpu", capacity_bytes=CAPACITY_BYTES):
    """Returns the `Gpu`, which has the counts. With `backing="meta"` nothing is computed."""
    global gpu
    gpu = Gpu(backing, capacity_bytes)
    library().pretend_cuda()
    _patch_cuda()
    _patch_tensors()
    _patch_distributed()
    run = threading.Thread.run
    threading.Thread.run = lambda thread: (_enter_thread(), run(thread))
    _enter_thread()
    return gpu
