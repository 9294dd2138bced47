"""The precision in which a trained model multiplies. Its weights, its spectrum and its states stay in float32."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from mert_plugin.dsp.products import plain_linear
from mert_plugin.encoders.layers.precision import autocast_dtype
from mert_plugin.encoders.layers.weights import of_weights
from mert_plugin.runtime.processes import cpu_has_bf16

_LEAST_QUANTISED = 64  # inputs of a layer; with fewer, int8 saves nothing


def default_precision(device: torch.device) -> str:
    if device.type != "cuda":
        return "fp32"
    return "bf16" if torch.cuda.get_device_capability(device)[0] >= 8 else "fp16"


def _quantised(rows: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Return int8 values, and a scale in `dtype` for each row. So no frame's rounding depends on another frame."""
    scales = (rows.abs().amax(dim=-1, keepdim=True).clamp(min=1e-12) / 126).to(dtype)  # 127 could round up in bf16
    return (rows / scales).round_().to(torch.int8), scales


def _int8_linear(x: Tensor, weight: Tensor, weight_scales: Tensor, bias: Tensor | None) -> Tensor:
    values, scales = _quantised(x.reshape(-1, x.shape[-1]).contiguous(), x.dtype)
    y = torch._int_mm(values, weight.T).to(x.dtype).mul_(weight_scales.T)
    y = y.mul_(scales) if bias is None else torch.addcmul(bias.to(x.dtype), y, scales, out=y)
    return y.view(*x.shape[:-1], -1)


class Products(TorchFunctionMode):
    """Runs a model in one precision. The weights must not change while this object is in use.

    On a CPU and without gradients, each weight is cast or quantised only once, and the fastest kernel multiplies it.
    """

    def __init__(self, model: nn.Module, device: torch.device, precision: str) -> None:
        super().__init__()
        self._kind, self._is_int8 = device.type, precision == "int8"
        is_bf16 = precision == "bf16" or (self._is_int8 and cpu_has_bf16())
        self._half = torch.bfloat16 if is_bf16 else torch.float16 if precision == "fp16" else None
        self._constants = {id(parameter) for parameter in model.parameters()}
        self._derived: dict[tuple[Any, ...], Any] = {}

    @contextmanager
    def running(self) -> Iterator[None]:
        with ExitStack() as stack:
            if self._half is not None:
                stack.enter_context(torch.autocast(self._kind, self._half))
            if self._kind == "cpu" and not torch.is_grad_enabled() and not torch.compiler.is_compiling():
                stack.enter_context(self)
            yield

    def _once(self, key: Any, function: Callable[..., Any], *weights: Tensor) -> Any:
        if (key := (key, *map(id, weights))) not in self._derived:
            self._derived[key] = function(*weights)
            self._constants.add(id(self._derived[key]))
        return self._derived[key]

    def _linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        dtype = autocast_dtype(weight)
        if self._is_int8 and weight.shape[1] >= _LEAST_QUANTISED:
            values, scales = self._once(("int8", dtype), lambda exact: _quantised(exact, dtype), weight)
            return _int8_linear(x.to(dtype), values, scales, bias)
        return plain_linear(x, self._once(dtype, lambda exact: exact.detach().to(dtype), weight), bias)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.linear and not kwargs and id(args[1]) in self._constants:
            return self._linear(*args)
        if func is of_weights and self._constants.issuperset(map(id, args[1:])):
            return self._once(args[0].__code__, *args)
        return func(*args, **(kwargs or {}))
