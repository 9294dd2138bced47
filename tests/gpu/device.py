"""The emulated device: tensors that report `cuda:0` and compute on the CPU, or on `meta` not at all.

It refuses what CUDA refuses, and counts memory, kernels and the waits of the host.
"""

import ctypes
import functools
import hashlib
import os
import subprocess
import sys
import tempfile
import weakref
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist
from filelock import FileLock
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.flop_counter import flop_registry

CUDA = torch.device("cuda", 0)
_READS = {"_local_scalar_dense", "nonzero", "masked_select", "equal", "bincount", "_unique2", "unique_dim"}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
_REFUSE_HOST_SCALARS = {"cat", "stack", "_fused_adamw_"}
_NO_KERNEL = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "_unsafe_view", "lift_fresh"}


@functools.cache
def library():
    """Built once for each torch."""
    source, home = Path(__file__).with_name("relabel.cpp"), Path(torch.__file__).parent
    key = hashlib.sha256(source.read_bytes() + f"{home} {torch.__version__}".encode()).hexdigest()[:12]
    built = Path(tempfile.gettempdir(), f"mert-emulator-{os.getuid()}-{key}.so")
    with FileLock(f"{built}.lock"):
        if not built.exists():
            command = [os.environ.get("CXX", "c++"), "-std=c++20", "-shared", "-fPIC", f"-I{home}/include", source]
            command += [f"-L{home}/lib", "-lc10", "-ltorch_cpu", f"-Wl,-rpath,{home}/lib", "-o", f"{built}.new"]
            subprocess.run(command, check=True)
            os.replace(f"{built}.new", built)
    loaded = ctypes.CDLL(str(built))
    loaded.relabel.argtypes = [ctypes.c_void_p, ctypes.c_char_p]
    return loaded


def _relabelled(tensor, device):
    library().relabel(tensor._cdata, str(device).encode())
    return tensor


def _tensors(*values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]


def caller():
    """The line of the package that is running."""
    frame = sys._getframe()
    while frame and "/mert_plugin/" not in frame.f_code.co_filename:
        frame = frame.f_back
    if frame is None:
        return "autograd"
    return f"{frame.f_code.co_filename.rpartition('/mert_plugin/')[2]}:{frame.f_lineno} in {frame.f_code.co_name}"


class Kernel(NamedTuple):
    name: str
    caller: str
    bytes: int  # read and written
    flops: int  # of matrix products
    dtype: torch.dtype | None


class Gpu:
    """What all threads of a process share."""

    def __init__(self, backing, capacity_bytes):
        self.backing, self.capacity_bytes, self.pid = backing, capacity_bytes, os.getpid()
        self.allocated = self.peak = self.reserved = self.launches = 0
        self.waits = Counter()  # by operator and caller
        self.kernels = None  # a list, to have them recorded
        self.host_groups = []  # all other process groups stand for NCCL
        self.pinned = {}  # the size of each range of page-locked host memory, by its address
        self._sizes = {}

    def pin(self, tensor):
        storage = tensor.untyped_storage()
        self.pinned[storage.data_ptr()] = storage.nbytes()
        weakref.finalize(storage, self.pinned.pop, storage.data_ptr(), None)
        return tensor

    def is_pinned(self, tensor):
        first, ranges = tensor.data_ptr(), list(self.pinned.items())
        return any(start <= first and first + tensor.nbytes <= start + size for start, size in ranges)

    def adopt(self, tensor):
        storage = tensor.untyped_storage()
        key, size = storage._cdata, -(-storage.nbytes() // 512) * 512
        if key not in self._sizes:
            weakref.finalize(storage, self._free, key)
        self.allocated += size - self._sizes.get(key, 0)
        self._sizes[key] = size
        if self.allocated > self.capacity_bytes:
            raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size} bytes.")
        self.peak, self.reserved = max(self.peak, self.allocated), max(self.reserved, self.allocated)
        return _relabelled(tensor, CUDA)

    def _free(self, key):
        self.allocated -= self._sizes.pop(key)


class Dispatcher(TorchDispatchMode):
    """Runs one thread's operators."""

    def __init__(self, gpu):
        super().__init__()
        self.gpu = gpu

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        keywords, name, gpu = dict(keywords or {}), operator.overloadpacket.__name__, self.gpu
        if torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE):  # DTensor is inferring a shape
            return operator(*arguments, **keywords)
        if not set(types) <= {Tensor, torch.nn.Parameter}:
            return NotImplemented
        if name == "is_pinned":
            return gpu.is_pinned(arguments[0])
        if keywords.pop("pin_memory", None):
            return gpu.pin(operator(*arguments, **keywords))
        tensors, target = _tensors(arguments, keywords), keywords.get("device")
        if operator.namespace == "c10d":
            self._check_collective(name, arguments, tensors)
        is_involved = any(tensor.is_cuda for tensor in tensors)
        makes_cuda = is_involved if target is None else target.type == "cuda"
        if not is_involved and not makes_cuda:
            return operator(*arguments, **keywords)
        if os.getpid() != gpu.pid:
            raise RuntimeError("Cannot re-initialize CUDA in forked subprocess")
        if self._waits(name, arguments, keywords, makes_cuda):
            gpu.waits[name, caller()] += 1
        self._check_devices(name, arguments, tensors)
        if makes_cuda and target is not None:
            keywords["device"] = torch.device(gpu.backing)
        return self._run(operator, arguments, keywords, makes_cuda)

    def _check_collective(self, name, arguments, tensors):
        group = next(dist.ProcessGroup.unbox(each) for each in arguments if isinstance(each, torch.ScriptObject))
        if group not in self.gpu.host_groups and name != "barrier" and not all(each.is_cuda for each in tensors):
            raise RuntimeError(f"No backend type associated with device type cpu: {name} at {caller()}")

    def _waits(self, name, arguments, keywords, makes_cuda):
        if name in ("_to_copy", "copy_"):
            source, to_gpu = (arguments[1], arguments[0].is_cuda) if name == "copy_" else (arguments[0], makes_cuda)
            may_overlap = keywords.get("non_blocking") or arguments[2:] == (True,)
            return source.is_cuda != to_gpu and not (may_overlap and to_gpu and self.gpu.is_pinned(source))
        if name in _INDEXING:
            return any(not index.is_cuda or index.dtype == torch.bool for index in _tensors(arguments[1]))
        return name in _READS

    @staticmethod
    def _check_devices(name, arguments, tensors):
        if name in ("_to_copy", "copy_", "_has_compatible_shallow_copy_type"):
            return
        if name in _INDEXING and arguments[0].is_cuda:  # the indices may be on the host
            tensors = _tensors(arguments[0], arguments[2:])
        strays = [each for each in tensors if not each.is_cuda and (each.ndim or name in _REFUSE_HOST_SCALARS)]
        if strays and len(strays) < len(tensors):
            raise RuntimeError(f"Expected all tensors to be on the same device: {name} at {caller()}")

    def _run(self, operator, arguments, keywords, makes_cuda):
        gpu, originals, name = self.gpu, {}, operator.overloadpacket.__name__

        def backing_of(tensor):
            if not tensor.is_cuda:
                return tensor
            with torch._C._AutoDispatchBelowADInplaceOrView():
                alias = torch.ops.aten.alias(_relabelled(tensor, gpu.backing))
            _relabelled(tensor, CUDA)
            torch._C._set_conj(alias, tensor.is_conj())
            originals[id(alias)] = alias, tensor
            return alias

        def result_of(tensor):
            if id(tensor) not in originals:
                return gpu.adopt(tensor) if makes_cuda and name != "copy_" else tensor
            alias, original = originals[id(tensor)]
            if (alias.shape, alias.stride()) != (original.shape, original.stride()):  # it was resized in place
                layout = alias.untyped_storage(), alias.storage_offset(), alias.shape, alias.stride()
                torch.ops.aten.set_(_relabelled(original, gpu.backing), *layout)
                _relabelled(original, CUDA)
            return original

        arguments, keywords = tree_map_only(Tensor, backing_of, (arguments, keywords))
        result = operator(*arguments, **keywords)
        if not operator.is_view and name not in _NO_KERNEL:
            gpu.launches += 1
            if gpu.kernels is not None:
                gpu.kernels.append(_kernel(operator, arguments, keywords, result))
        return tree_map_only(Tensor, result_of, result)


def _kernel(operator, arguments, keywords, result):
    packet, tensors = operator.overloadpacket, _tensors(arguments, keywords, result)
    flops = flop_registry[packet](*arguments, **keywords, out_val=result) if packet in flop_registry else 0
    if packet is torch.ops.aten.convolution_backward:  # torch's formula overlooks the groups in the weight's gradient
        flops = 2 * arguments[0].numel() * arguments[2][0].numel() * sum(arguments[-1][:2])
    moved = sum(min(tensor.nbytes, tensor.untyped_storage().nbytes()) for tensor in tensors)
    return Kernel(packet.__name__, caller(), moved, flops, tensors[0].dtype if tensors else None)
