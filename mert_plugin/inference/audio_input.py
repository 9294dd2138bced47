"""Audio that is given in Python, as a path or as an array, read in the same way as the commands read a file."""

import numbers
import os
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from mert_plugin.audio.decode import Damage, DecodeError, decode, from_samples
from mert_plugin.config.paths import absolute
from mert_plugin.encoders.external.onnx_file import HIGHEST_RATE_HZ
from mert_plugin.errors import UserError

T = TypeVar("T")
AudioPath = str | os.PathLike[str]
AudioInput = AudioPath | np.ndarray | Tensor

LOWEST_RATE_HZ = 1000
MOST_CHANNELS = 8


class AudioError(UserError, ValueError):
    """The audio cannot be used as it was given. The message names the fix."""


def read_audio(
    audio: AudioInput, sample_rate: float | None, model_hz: int, consume: Callable[[Iterator[np.ndarray]], T]
) -> T:
    """Call `consume` on the audio's mono blocks at `model_hz`, and return its result."""
    if isinstance(audio, str | os.PathLike):
        if sample_rate is not None:
            raise AudioError(f"{os.fspath(audio)} is a file, which has its own sample rate. Leave out sample_rate.")
        return _read_file(absolute(os.fspath(audio)), model_hz, consume)
    samples = _time_first(_as_array(audio))
    try:
        return consume(from_samples(samples, _rate(sample_rate, model_hz), model_hz))
    except DecodeError as error:
        raise AudioError(f"The array is {error}.") from None


def _read_file(path: Path, model_hz: int, consume: Callable[[Iterator[np.ndarray]], T]) -> T:
    if not os.path.isfile(path):
        problem = "is a folder. Give its files one at a time" if os.path.isdir(path) else "is missing. Check the path"
        raise AudioError(f"{path} {problem}.")
    try:
        result = decode(path, model_hz, consume, damage := Damage())
    except DecodeError as error:
        raise AudioError(f"{path} is {error}.") from None
    if str(damage):
        warnings.warn(f"{path} is {damage}.", stacklevel=4)
    return result


def _rate(sample_rate: object, model_hz: int) -> int:
    if sample_rate is None:
        raise AudioError(
            "An array does not say what its sample rate is. Give that too, such as sample_rate=44100, or "
            f"sample_rate={model_hz} if the audio is already at the model's rate."
        )
    if isinstance(sample_rate, np.ndarray | Tensor) and sample_rate.ndim == 0:
        sample_rate = sample_rate.item()
    rate_hz = float(sample_rate) if isinstance(sample_rate, numbers.Real) else 0.0
    if not (LOWEST_RATE_HZ <= rate_hz <= HIGHEST_RATE_HZ and rate_hz.is_integer()):
        raise AudioError(
            f"sample_rate={sample_rate!r} must be a whole number of Hz from {LOWEST_RATE_HZ} to {HIGHEST_RATE_HZ}."
        )
    return int(rate_hz)


def _as_array(audio: object) -> np.ndarray:
    """Return floats or PCM. Integers whose full scale cannot be told from their type are refused."""
    if isinstance(audio, Tensor):
        audio = (audio.to(torch.float32) if audio.is_floating_point() else audio).numpy(force=True)
    if not isinstance(audio, np.ndarray):
        raise AudioError(
            f"The audio is a {type(audio).__name__}. Give one track at a time: its path, or its samples as a NumPy "
            "array or a tensor, with sample_rate."
        )
    kind, size = audio.dtype.kind, audio.itemsize
    if kind != "f" and (kind, size) not in (("u", 1), ("i", 1), ("i", 2), ("i", 4)):
        raise AudioError(
            f"Samples of type {audio.dtype} have no usual full scale. Give floats with full scale at 1, or PCM in the "
            "type that it was stored in, such as int16."
        )
    if (kind, size) == ("i", 4) and 0 < max(int(audio.max(initial=0)), -int(audio.min(initial=0))) <= 2**23:
        raise AudioError(
            "These int32 samples fit in 24 bits, so they may be 16-bit, 24-bit or very quiet 32-bit audio. Divide "
            "them by their full scale: 2**15, 2**23 or 2**31."
        )
    return np.asarray(audio)


def _time_first(audio: np.ndarray) -> np.ndarray:
    """Return [samples, channels]. More than two rows of samples could be a batch as well as channels."""
    if audio.ndim == 1:
        return audio[:, None]
    if audio.ndim == 2 and 1 <= audio.shape[1] <= MOST_CHANNELS < audio.shape[0]:
        return audio
    if audio.ndim == 2 and 1 <= audio.shape[0] <= 2 and audio.shape[1] > MOST_CHANNELS:
        return audio.T
    raise AudioError(
        f"An array of shape {list(audio.shape)} is not clearly one track. Give [samples], [2, samples], or "
        f"[samples, channels] with up to {MOST_CHANNELS} channels. Give the clips of a batch one at a time."
    )
