"""Running a trained model, ours or other people's: its interface, its precision and the feature extractor."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from torch.overrides import TorchFunctionMode

from mert_plugin.core.files import digest
from mert_plugin.core.processes import cpu_has_bf16
from mert_plugin.dsp.framing import Framing
from mert_plugin.dsp.spectra import plain_linear
from mert_plugin.encoders.checkpoints.format import weights_identity
from mert_plugin.encoders.family import States
from mert_plugin.encoders.layers import autocast_dtype, of_weights

# The precision in which a trained model multiplies. Its weights, its spectrum and its states stay in float32.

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


Audio = Tensor | np.ndarray


class AudioEncoder(nn.Module):
    """The interface through which any trained model is run: ours or other people's.

    Turns audio into the hidden states of each layer.
    """

    framing: Framing
    width: int
    depth: int  # the number of layers; the states also include the first layer's input
    normalize = False  # whether the encoder scales each clip to zero mean and unit variance
    gives_frames = True  # if false, the states of a clip are one vector, shaped as a single frame
    precision = "fp32"  # of its matrix products

    def states(self, waveform: Tensor, lengths: Tensor | None = None) -> States:
        """Encode [batch, samples] at `sample_rate`, on `device`. Samples past `lengths` [batch] have no effect."""
        raise NotImplementedError

    def lower_states(self, waveform: Tensor, lengths: Tensor | None, depth: int) -> States:
        """Like `states`, but only the layers up to `depth` need be right. An encoder may skip the later ones."""
        return self.states(waveform, lengths)

    @property
    def sample_rate(self) -> int:
        return self.framing.sample_rate_hz

    @property
    def device(self) -> torch.device:
        return self._first_tensor().device

    @property
    def identity(self) -> str:
        """A digest that changes with the weights. It does not depend on the model's name, path or device."""
        return digest(weights_identity(self.state_dict()), self.sample_rate, self.normalize)

    def _first_tensor(self) -> Tensor:
        return next(itertools.chain(self.parameters(), self.buffers()))

    def forward(self, waveform: Audio | Sequence[Audio], lengths: Tensor | Sequence[int] | None = None) -> States:
        """Encode mono audio at `sample_rate`: [samples], [batch, samples] with optional `lengths`, or a list of clips.

        Each clip gets the same states in a batch as it gets alone.
        """
        if torch.compiler.is_exporting() and isinstance(waveform, Tensor):  # a list of clips would fix the batch size
            counts = None if lengths is None else torch.as_tensor(lengths)
            return self.states(torch.atleast_2d(waveform).to(self._audio_dtype), counts)
        batch = self.batch_of(waveform, lengths)
        if self.precision == "fp32":
            return self.states(*batch)
        with Products(self, self.device, self.precision).running():
            states = self.states(*batch)
        return States(tuple(each.float() for each in states.hidden_states), states[1].float(), states.frames)

    @property
    def _audio_dtype(self) -> torch.dtype:
        return torch.promote_types(self._first_tensor().dtype, torch.float32)  # half precision is too coarse for audio

    def batch_of(
        self, waveform: Audio | Sequence[Audio], lengths: Tensor | Sequence[int] | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """Check the arguments of `forward`, and turn them into those of `states`."""
        given = [waveform] if isinstance(waveform, Audio) and waveform.ndim == 1 else list(waveform)
        clips = [clip if isinstance(clip, Tensor) else torch.from_numpy(np.array(clip)) for clip in given]
        if lengths is not None:
            clips = [clip[: int(length)] for clip, length in zip(clips, lengths, strict=True)]
        shortest = self.framing.window_samples
        if not clips or any(clip.ndim != 1 or len(clip) < shortest for clip in clips):
            raise ValueError(f"Each clip must be mono, [samples], with at least {shortest} samples.")
        if not all(clip.is_floating_point() for clip in clips):
            raise ValueError("Give floating-point samples, with full scale at 1.")
        place = self.device, self._audio_dtype
        batch = pad_sequence([clip.to(*place) for clip in clips], batch_first=True)
        counts = torch.tensor([len(clip) for clip in clips])
        return batch, None if (counts == batch.shape[1]).all() else counts


T = TypeVar("T")

# A batch holds at most this many values in each layer, and at most this much audio. A CPU is fastest while the
# activations fit its caches; a GPU needs enough work to hide the cost of starting each kernel.
_BATCH_VALUES = {"cpu": 1 << 19, "cuda": 1 << 24}
_BATCH_SECONDS = {"cpu": 80, "cuda": 640}
_LEAST_FILLED = {"cpu": 0.9, "cuda": 0.5}  # the shortest clip of a batch, as a share of the longest


class Extractor:
    """The one way in which commands run a trained model: in batches, without gradients, and only as deep as needed.

    Make a new one if the model's weights, device or precision change.
    """

    def __init__(self, model: AudioEncoder, layers: Sequence[int] | None = None) -> None:
        """Layer 0 is the first layer's input, and negative layers count from the model's output."""
        self.model, every = model, range(model.depth + 1)
        self.layers = list(every) if layers is None else [every[layer] for layer in layers]
        self._products = Products(model, model.device, model.precision)
        kind = "cuda" if model.device.type == "cuda" else "cpu"
        most = _BATCH_VALUES[kind] // model.width * model.framing.hop_samples
        self.batch_samples = min(most, _BATCH_SECONDS[kind] * model.sample_rate)
        self._least_filled = _LEAST_FILLED[kind]

    def encode(self, clips: Sequence[np.ndarray | Tensor], reduce: Callable[[int, Tensor], T]) -> list[T]:
        """Return `reduce` of each clip's index and its states, which are float32 [layers, frames, width].

        Clips of similar length share a batch. A batch that does not fit the device is halved.
        """
        waiting = sorted(range(len(clips)), key=lambda index: -len(clips[index]))
        results: dict[int, T] = {}
        while waiting:
            longest = len(clips[waiting[0]])
            fitting = waiting[: max(1, self.batch_samples // longest)]
            batch = [index for index in fitting if len(clips[index]) >= self._least_filled * longest]
            try:
                with torch.no_grad():
                    results.update(zip(batch, map(reduce, batch, self._states([clips[index] for index in batch]))))
            except torch.OutOfMemoryError:
                if len(batch) == 1:
                    raise
                self.batch_samples = len(batch) // 2 * longest
            else:
                del waiting[: len(batch)]
        return [results[index] for index in range(len(clips))]

    def _states(self, clips: Sequence[np.ndarray | Tensor]) -> list[Tensor]:
        batch, lengths = self.model.batch_of(clips)
        with self._products.running():
            states = self.model.lower_states(batch, lengths, max(self.layers))
        values = torch.stack([states.layers[layer] for layer in self.layers], dim=1).float()
        return [row[:, :frames] for row, frames in zip(values, states.frames.tolist())]
