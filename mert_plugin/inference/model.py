"""What `mert_plugin.load` returns: an encoder that also takes files, and audio of any sample rate and length."""

import dataclasses
import functools
import operator
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, cast, overload

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from mert_plugin.checkpoints.format import TARGET, Checkpoint
from mert_plugin.config.windows import OVERLAP_SECONDS, WINDOW_SECONDS
from mert_plugin.encoders.audio_encoder import Audio, AudioEncoder
from mert_plugin.encoders.backbone import States
from mert_plugin.encoders.loading import open_model, placed, trained_encoder
from mert_plugin.errors import UserError
from mert_plugin.inference.audio_input import AudioError, AudioInput, AudioPath, read_audio
from mert_plugin.inference.embed import Embedder, every_frame, summed
from mert_plugin.inference.predict import Prediction, Predictor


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
            arrays = read_audio(tracks, sample_rate, self.sample_rate, embedder.arrays)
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
            return read_audio([audio], sample_rate, self.sample_rate, Predictor(self._fine_tuning, self).each)[0]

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
            tracks = list(
                map(torch.from_numpy, read_audio(paths, None, self.sample_rate, Embedder(_EveryState(self)).arrays))
            )
        batch = pad_sequence([track.transpose(0, 1) for track in tracks], batch_first=True).to(self._first_tensor())
        *hidden_states, output = (layer.contiguous() for layer in batch.unbind(2))
        return States(tuple(hidden_states), output, torch.tensor([track.shape[1] for track in tracks]))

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
