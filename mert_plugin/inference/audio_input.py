"""Audio that is given in Python, as a path, an array or bytes, and is read as the commands read a file."""

import functools
import io
import numbers
import os
import shutil
import tempfile
import warnings
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import IO, Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from mert_plugin.audio.decode import Damage, DecodeError, blocks_of, from_samples
from mert_plugin.config.paths import absolute
from mert_plugin.encoders.external.onnx_file import HIGHEST_RATE_HZ
from mert_plugin.errors import UserError

T = TypeVar("T")
AudioPath = str | os.PathLike[str]
AudioInput = AudioPath | np.ndarray | Tensor | bytes | IO[bytes] | Mapping[str, Any]

LOWEST_RATE_HZ = 1000
MOST_CHANNELS = 8
_WITH_RATE = (str, os.PathLike, bytes, io.IOBase, Mapping)


class AudioError(UserError, ValueError):
    """The audio cannot be used as it was given. The message names the fix."""


class _Track(NamedTuple):
    name: str  # for messages
    read: Callable[[], Iterator[np.ndarray]]
    damage: Damage


def read_audio(
    given: Sequence[AudioInput],
    sample_rate: float | None,
    model_hz: int,
    consume: Callable[[list[Callable[[], Iterator[np.ndarray]]]], Generator[T | DecodeError, None, None]],
) -> list[T]:
    """Call `consume` on a function for each track, which yields its mono blocks at `model_hz`. Return the results."""
    if sample_rate is not None and given and all(isinstance(each, _WITH_RATE) for each in given):
        raise AudioError("A file or a dict has its own sample rate. Leave out sample_rate.")
    places = [f" at index {index}" if len(given) > 1 else "" for index in range(len(given))]
    tracks, results = [_track(each, sample_rate, model_hz, place) for each, place in zip(given, places)], []
    with closing(consume([track.read for track in tracks])) as outcomes:
        for track, outcome in zip(tracks, outcomes):
            if isinstance(outcome, DecodeError):
                raise AudioError(f"{track.name} is {outcome}.")
            if str(track.damage):
                warnings.warn(f"{track.name} is {track.damage}.", stacklevel=3)
            results.append(outcome)
    return results


def _track(audio: Any, sample_rate: object, model_hz: int, place: str) -> _Track:
    damage = Damage()
    if isinstance(audio, Mapping):  # as in a data set of Hugging Face, decoded or not
        if (key := next((key for key in ("array", "bytes", "path") if audio.get(key) is not None), None)) is None:
            raise AudioError(f"The dict{place} needs `array` and `sampling_rate`, or `bytes`, or `path`.")
        return _track(audio[key], audio.get("sampling_rate"), model_hz, place)
    if isinstance(audio, str | os.PathLike):
        if not os.path.isfile(path := absolute(os.fspath(audio))):
            problem = "is a folder. Give a list of its files" if os.path.isdir(path) else "is missing. Check the path"
            raise AudioError(f"{path} {problem}.")
        return _Track(str(path), functools.partial(blocks_of, path, model_hz, damage), damage)
    if isinstance(audio, io.TextIOBase):
        raise AudioError(f'The file{place} was opened as text. Open it with the mode "rb".')
    if isinstance(audio, bytes | bytearray | memoryview) or hasattr(audio, "read"):
        return _Track(f"The audio{place}", functools.partial(_decoded_bytes, audio, model_hz, damage), damage)
    samples, rate_hz = _time_first(_as_array(audio)), _rate(sample_rate, model_hz)
    return _Track(f"The array{place}", functools.partial(from_samples, samples, rate_hz, model_hz), damage)


def _decoded_bytes(audio: Any, model_hz: int, damage: Damage) -> Iterator[np.ndarray]:
    """The decoder needs a file in which it can seek."""
    with tempfile.NamedTemporaryFile() as file:
        shutil.copyfileobj(audio if hasattr(audio, "read") else io.BytesIO(audio), file)
        file.flush()
        yield from blocks_of(Path(file.name), model_hz, damage)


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
            f"The audio is a {type(audio).__name__}. Give a track's path or bytes, or its samples as a NumPy "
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
        f"[samples, channels] with up to {MOST_CHANNELS} channels. Give the clips of a batch as a list."
    )
