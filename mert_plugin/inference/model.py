"""What `mert_plugin.load` returns: an encoder that also takes files, and audio of any sample rate and length."""

import dataclasses
import functools
import io
import numbers
import operator
import os
import shutil
import tempfile
import warnings
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, NamedTuple, TypeVar, cast, overload

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from mert_plugin.config.model import OVERLAP_SECONDS, WINDOW_SECONDS
from mert_plugin.config.paths import absolute
from mert_plugin.core.errors import UserError
from mert_plugin.dsp.decoding import Damage, DecodeError, blocks_of, from_samples
from mert_plugin.encoders.audio_encoder import Audio, AudioEncoder
from mert_plugin.encoders.checkpoints.format import TARGET, Checkpoint
from mert_plugin.encoders.family import States
from mert_plugin.encoders.loading import open_model, placed, trained_encoder
from mert_plugin.encoders.onnx_file import HIGHEST_RATE_HZ
from mert_plugin.inference.embed import Embedder, every_frame, summed
from mert_plugin.inference.predict import Prediction, Predictor
from mert_plugin.inference.tracks import Blocks

T = TypeVar("T")
AudioPath = str | os.PathLike[str]
AudioInput = AudioPath | np.ndarray | Tensor | bytes | IO[bytes] | Mapping[str, Any]

_LOWEST_RATE_HZ = 1000
_MOST_CHANNELS = 8
_WITH_RATE = (str, os.PathLike, bytes, io.IOBase, Mapping)


class AudioError(UserError, ValueError):
    """The audio cannot be used as it was given. The message names the fix."""


class _GivenAudio(NamedTuple):
    name: str  # for messages
    read: Callable[[], Blocks]
    damage: Damage


def _read_audio(
    given: Sequence[AudioInput],
    sample_rate: float | None,
    model_hz: int,
    consume: Callable[[list[Callable[[], Blocks]]], Generator[T | DecodeError, None, None]],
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


def _track(audio: Any, sample_rate: object, model_hz: int, place: str) -> _GivenAudio:
    damage = Damage()
    if isinstance(audio, Mapping):  # as in a data set of Hugging Face, decoded or not
        if (key := next((key for key in ("array", "bytes", "path") if audio.get(key) is not None), None)) is None:
            raise AudioError(f"The dict{place} needs `array` and `sampling_rate`, or `bytes`, or `path`.")
        return _track(audio[key], audio.get("sampling_rate"), model_hz, place)
    if isinstance(audio, str | os.PathLike):
        if not os.path.isfile(path := absolute(os.fspath(audio))):
            problem = "is a folder. Give a list of its files" if os.path.isdir(path) else "is missing. Check the path"
            raise AudioError(f"{path} {problem}.")
        return _GivenAudio(str(path), functools.partial(blocks_of, path, model_hz, damage), damage)
    if isinstance(audio, io.TextIOBase):
        raise AudioError(f'The file{place} was opened as text. Open it with the mode "rb".')
    if isinstance(audio, bytes | bytearray | memoryview) or hasattr(audio, "read"):
        return _GivenAudio(f"The audio{place}", functools.partial(_decoded_bytes, audio, model_hz, damage), damage)
    samples, rate_hz = _time_first(_as_array(audio)), _rate(sample_rate, model_hz)
    return _GivenAudio(f"The array{place}", functools.partial(from_samples, samples, rate_hz, model_hz), damage)


def _decoded_bytes(audio: Any, model_hz: int, damage: Damage) -> Blocks:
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
    if not (_LOWEST_RATE_HZ <= rate_hz <= HIGHEST_RATE_HZ and rate_hz.is_integer()):
        raise AudioError(
            f"sample_rate={sample_rate!r} must be a whole number of Hz from {_LOWEST_RATE_HZ} to {HIGHEST_RATE_HZ}."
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
    if audio.ndim == 2 and 1 <= audio.shape[1] <= _MOST_CHANNELS < audio.shape[0]:
        return audio
    if audio.ndim == 2 and 1 <= audio.shape[0] <= 2 and audio.shape[1] > _MOST_CHANNELS:
        return audio.T
    raise AudioError(
        f"An array of shape {list(audio.shape)} is not clearly one track. Give [samples], [2, samples], or "
        f"[samples, channels] with up to {_MOST_CHANNELS} channels. Give the clips of a batch as a list."
    )


class Model(AudioEncoder):
    """A trained model. It is still an instance of its encoder's class, with the same attributes and state dict."""

    _fine_tuning: Checkpoint | None = None  # a fine-tuned model's checkpoint, with only the weights of its head

    @overload
    def embed(
        self, audio: list[Any] | tuple[Any, ...], sample_rate: int | None = None, **options: Any
    ) -> list[np.ndarray]: ...

    @overload
    def embed(self, audio: AudioInput, sample_rate: int | None = None, **options: Any) -> np.ndarray: ...

    def embed(  # type: ignore[misc]
        self,
        audio: AudioInput | list[Any] | tuple[Any, ...],
        sample_rate: int | None = None,
        *,
        layers: int | Sequence[int] | None = None,
        pool: bool = False,
        pool_seconds: float | None = None,
        window: float = WINDOW_SECONDS,
        overlap: float = OVERLAP_SECONDS,
    ) -> np.ndarray | list[np.ndarray]:
        """Return what `mert embed` writes for a track: float32 [layers, frames, width]. A list of tracks gives a list.

        Args:
            audio: A path, a file's bytes, an open file, a Hugging Face audio dict, or samples: [samples],
                [2, samples] or [samples, channels], as floats or integer PCM. The tracks of a list share batches.
            sample_rate: The rate of the samples in Hz. A file and a dict have their own.
            layers: The layers to return, by default all. 0 is the first layer's input, and -1 the model's output.
            pool: Whether to take the mean over time, which gives [layers, width].
            pool_seconds: Take the mean of each stretch of this length, which gives [layers, stretches, width].
            window: The length, in seconds, of the windows in which long audio is encoded.
            overlap: The overlap between windows, in seconds.
        """
        chosen = None if layers is None else list(map(operator.index, np.atleast_1d(layers)))
        if chosen == []:
            raise UserError("layers is empty. Name at least one layer, or leave it out to get all of them.")
        try:
            embedder = Embedder(self, chosen, window, overlap, summed if pool else every_frame, pool_seconds)
        except UserError as error:  # it names the command's flags
            raise UserError(str(error).replace("pool-", "pool_").replace("--", "")) from None
        tracks = audio if isinstance(audio, list | tuple) else [audio]
        with _in_eval_mode(self):
            arrays = _read_audio(tracks, sample_rate, self.sample_rate, embedder.arrays)
        return arrays if tracks is audio else arrays[0]

    def predict(self, audio: AudioInput, sample_rate: int | None = None) -> Prediction:
        """Return what `mert predict` writes for one track, which is given as to `embed`.

        The result is a `BeatPrediction` for beats, a `SegmentPrediction` for segments, and a `ClipPrediction` for a
        class, a key, tags or numbers.
        """
        if self._fine_tuning is None:
            raise UserError(
                "This model has no fine-tuned head. Load the --out folder of `mert finetune` or `mert probe`, or the "
                "folder of its export and not the model.onnx in it. For a model's features, call `embed`."
            )
        with _in_eval_mode(self):
            return _read_audio([audio], sample_rate, self.sample_rate, Predictor(self._fine_tuning, self).each)[0]

    def forward(
        self,
        waveform: Audio | AudioPath | Sequence[Audio] | Sequence[AudioPath],
        lengths: Tensor | Sequence[int] | None = None,
    ) -> States:
        """Encode mono audio at `sample_rate`: [samples], [batch, samples] with optional `lengths`, or a list of clips.

        A path, or a list of paths, is read and encoded as in `embed`: in windows, and without gradients.
        """
        given = waveform if isinstance(waveform, list | tuple) else [waveform]
        paths = [each for each in given if isinstance(each, str | os.PathLike)]
        if not paths:
            return super().forward(cast(Audio, waveform), lengths)
        if len(paths) < len(given) or lengths is not None:
            raise AudioError("Files cannot be combined with arrays or with `lengths`. Give only paths, or only arrays.")
        with _in_eval_mode(self):
            arrays = _read_audio(paths, None, self.sample_rate, Embedder(_EveryState(self)).arrays)
        tracks = [torch.from_numpy(array).transpose(0, 1) for array in arrays]
        batch = pad_sequence(tracks, batch_first=True).to(self._first_tensor())
        *hidden_states, output = (layer.contiguous() for layer in batch.unbind(2))
        return States(tuple(hidden_states), output, torch.tensor([len(track) for track in tracks]))

    if TYPE_CHECKING:
        __call__ = forward

    def __reduce__(self) -> tuple[Callable[..., Any], tuple[type], dict[str, Any]]:
        """Pickle finds a class by its name, which leads only to the encoder's class."""
        return _unpickled, (type(self).__bases__[1],), self.__getstate__()


class _EveryState(AudioEncoder):
    """Presents a model's output as one more layer, because `Embedder` returns only `States.layers`."""

    def __init__(self, model: AudioEncoder) -> None:
        super().__init__()
        self.model, self.framing, self.gives_frames = model, model.framing, model.gives_frames
        self.width, self.depth, self.precision = model.width, model.depth + 1, model.precision

    def states(self, waveform: Tensor, lengths: Tensor | None = None) -> States:
        states = self.model.states(waveform, lengths)
        return states._replace(hidden_states=(*states.hidden_states, states.last_hidden_state))


@contextmanager
def _in_eval_mode(model: AudioEncoder) -> Iterator[None]:
    in_training = [module for module in model.modules() if module.training]
    for module in in_training:
        module.training = False
    try:
        yield
    finally:
        for module in in_training:
            module.training = True


@functools.cache
def _model_class(encoder_class: type) -> type[Model]:
    """Add `Model`'s methods to an encoder's class. The encoders cannot have them, since they lie below `inference`."""
    return type(encoder_class.__name__, (Model, encoder_class), {"__doc__": Model.__doc__})


def _unpickled(encoder_class: type) -> Model:
    return object.__new__(_model_class(encoder_class))


def load_model(source: str | os.PathLike[str], device: torch.device | str, precision: str | None) -> Model:
    opened = open_model(os.fspath(source))
    encoder = trained_encoder(opened)
    if not isinstance(encoder, Model):  # a user's loader may return the same object twice
        if taken := [name for name in ("embed", "predict") if hasattr(encoder, name)]:
            raise UserError(f"{type(encoder).__name__}.{taken[0]} has the name of a method of every model. Rename it.")
        encoder.__class__ = _model_class(cast(type, type(encoder)))
    model = cast(Model, encoder)
    if isinstance(opened, Checkpoint) and TARGET in opened.task_state:
        in_encoder = model.state_dict().keys()
        head = {name: tensor.clone() for name, tensor in opened.weights.items() if name not in in_encoder}
        model._fine_tuning = dataclasses.replace(opened, weights=head, criterion={}, run_state={}, attachments={})
    return placed(model, precision, device)
