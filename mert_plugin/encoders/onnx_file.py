"""Runs an .onnx file that turns a waveform into frame features, or into one vector for a clip."""

import bisect
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mert_plugin.core.errors import UserError
from mert_plugin.core.files import digest, file_digest
from mert_plugin.dsp.framing import Framing
from mert_plugin.encoders.external import ExternalEncoder, clip_framing

PROBE_SECONDS = (1, 4, 10)  # the model's frames are measured at the first of these lengths that it accepts
HIGHEST_RATE_HZ = 768_000
_SHAPES = "one float32 input [batch, samples], and a first output [batch, frames, width] or [batch, width]"


class _Failure(UserError):
    """onnxruntime could not run the model on some audio, which may have been too short for it."""


def _import_onnxruntime() -> Any:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # or onnxruntime reports its use to Microsoft
    import onnxruntime

    return onnxruntime


def open_session(path: Path, device: torch.device) -> Any:
    """Load a file in onnxruntime, with as many threads as torch has."""
    onnxruntime = _import_onnxruntime()
    options, providers = onnxruntime.SessionOptions(), list[Any](["CPUExecutionProvider"])
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 4
    if device.type == "cuda" and "CUDAExecutionProvider" in onnxruntime.get_available_providers():
        providers.insert(0, ("CUDAExecutionProvider", {"device_id": device.index or 0}))
    try:
        return onnxruntime.InferenceSession(str(path), options, providers)
    except Exception as error:  # onnxruntime's errors share no other base class
        raise UserError(f"onnxruntime cannot load {path} ({_brief(error)}). Export it again.") from None


class _Session:
    """A session that takes [batch, samples] and gives [batch, layers, frames, width], whatever the file's shapes."""

    def __init__(self, path: Path, device: torch.device, layers_output: str | None) -> None:
        """`layers_output` names an output that has all layers. Without it, the first output is the only layer."""
        self._session, self.layers_output = open_session(path, device), layers_output
        self.path, self.device, inputs = path, device, self._session.get_inputs()
        shape = inputs[0].shape if len(inputs) == 1 and inputs[0].type == "tensor(float)" else []
        if not 1 <= len(shape) <= 3 or (len(shape) == 3 and shape[1] != 1):
            found = ", ".join(f"{each.name}: {each.type} {each.shape}" for each in inputs)
            raise UserError(f"{path} does not take a waveform alone (it takes {found}). Export it with {_SHAPES}.")
        outputs = {each.name: len(each.shape) for each in self._session.get_outputs()}
        if layers_output and (outputs.get(layers_output) != 4 or len(shape) == 1):
            raise UserError(
                f"The metadata of {path} has layers_output={layers_output!r}, but there is no such output of the shape "
                "[batch, layers, frames, width]. Name that output, or remove the entry."
            )
        self._input, self._output, self._rank = inputs[0].name, layers_output or next(iter(outputs)), len(shape)
        self._batch_clips = 1 if len(shape) == 1 else _fixed(shape[0])
        self.fixed_samples = _fixed(shape[-1])

    def __call__(self, audio: np.ndarray) -> np.ndarray:
        size = self._batch_clips or len(audio)
        filled = np.pad(audio, ((0, -len(audio) % size), (0, 0)), mode="edge")
        return np.concatenate([self._run(batch) for batch in np.split(filled, len(filled) // size)])[: len(audio)]

    def _run(self, audio: np.ndarray) -> np.ndarray:
        given = {1: audio[0], 2: audio, 3: audio[:, None]}[self._rank]
        try:
            output = np.asarray(self._session.run([self._output], {self._input: given})[0])
        except Exception as error:
            raise _Failure(
                f"{self.path} fails on audio of shape {list(given.shape)} ({_brief(error)}). "
                "Export it with a dynamic batch size and length."
            ) from None
        batched = output[None] if self._rank == 1 else output
        ranks = (4,) if self.layers_output else (2, 3)
        if batched.ndim not in ranks or len(batched) != len(audio) or batched.dtype.kind != "f":
            raise UserError(
                f"For audio of shape {list(given.shape)}, {self.path} gives {output.dtype} {list(output.shape)}. "
                f"Export it with {_SHAPES}."
            )
        if not batched.size or not np.isfinite(batched).all():
            raise _Failure(f"{self.path} gives no finite features for audio of shape {list(given.shape)}. Check it.")
        return np.expand_dims(batched, tuple(range(1, 5 - batched.ndim))).astype(np.float32, copy=False)

    def shape_for(self, samples: int) -> tuple[int, ...]:
        """Measure the numbers of layers and of frames, and the width, that so many samples of noise give."""
        return self(np.random.default_rng(0).uniform(-0.1, 0.1, (1, samples)).astype(np.float32)).shape[1:]

    def refuses(self, samples: int) -> bool:
        try:
            self.shape_for(samples)
        except _Failure:
            return True
        return False


class OnnxEncoder(ExternalEncoder):
    """The file's metadata gives the sample rate. Unless it gives the hop and window too, they are measured."""

    def __init__(self, path: Path) -> None:
        metadata, self._files_digest = _described(path)
        rate_hz = _whole_number(path, metadata, "sample_rate", 1, HIGHEST_RATE_HZ, "16000")
        graph = _Session(path, torch.device("cpu"), metadata.get("layers_output"))
        samples = graph.fixed_samples or _accepted_length(graph, rate_hz)
        layers, frames, width = graph.shape_for(samples)
        longer = samples + PROBE_SECONDS[-1] * rate_hz
        if (longest := graph.fixed_samples or _length_limit(graph, samples, longer)) == samples:
            graph.fixed_samples = samples
        if not graph.fixed_samples and {"hop_samples", "window_samples"} <= metadata.keys():
            framing = _stated_framing(path, metadata, rate_hz, samples, frames)
        elif not graph.fixed_samples:
            framing = _measured_framing(graph, rate_hz, samples, longest or longer)
        elif frames == 1:
            framing = clip_framing(rate_hz)
        else:  # a fixed length cannot be varied to measure the hop
            hop = _whole_number(path, metadata, "hop_samples", 1, samples // (frames - 1), str(samples // frames))
            framing = Framing(rate_hz, hop, samples - (frames - 1) * hop)
        if "first_frame_sample" in metadata and framing != clip_framing(rate_hz):
            middle = _whole_number(path, metadata, "first_frame_sample", 0, samples, "0")
            framing = Framing(rate_hz, framing.hop_samples, framing.window_samples, framing.window_samples - 2 * middle)
        super().__init__(framing, width, layers - 1, longest)
        self._graph, self.padded_samples = graph, samples

    @property
    def identity(self) -> str:
        return self._files_digest

    def encode(self, waveform: Tensor) -> Sequence[Tensor]:
        """A clip that is too short for the model is padded with silence until the model accepts it."""
        if self._graph.device != self.device:
            self._graph = _Session(self._graph.path, self.device, self._graph.layers_output)
        audio = waveform.detach().float().cpu().numpy()
        samples = self._graph.fixed_samples or audio.shape[1]
        while True:
            try:
                features = self._graph(np.pad(audio, ((0, 0), (0, samples - audio.shape[1]))))
                return torch.from_numpy(features).to(waveform.device).unbind(1)
            except _Failure:
                if samples >= self.padded_samples:
                    raise
                samples = min(2 * samples, self.padded_samples)


def _fixed(dimension: object) -> int | None:
    return dimension if isinstance(dimension, int) and dimension > 0 else None


def _brief(error: Exception) -> str:
    return " ".join(str(error).split())[:300]


def _described(path: Path) -> tuple[dict[str, str], str]:
    """Return the file's metadata, and a digest of the file and of any files beside it that hold its weights."""
    if not path.is_file():
        raise UserError(f"There is no file {path}. Check the path.")
    try:
        import onnx

        _import_onnxruntime()
    except ImportError:
        raise UserError(f'{path} needs onnx and onnxruntime. Install them with `pip install ".[onnx]"`.') from None
    try:
        model = onnx.load(path, format="protobuf", load_external_data=False)
    except Exception as error:  # protobuf's own errors, or the system's
        raise UserError(f"{path} is damaged, or is not an ONNX file ({_brief(error)}). Export it again.") from None
    if not model.graph.node:
        raise UserError(f"{path} is damaged, or is not an ONNX file (it has no graph). Export it again.")
    tensors = [*model.graph.initializer, *(each.t for node in model.graph.node for each in node.attribute)]
    names = sorted({entry.value for tensor in tensors for entry in tensor.external_data if entry.key == "location"})
    for name in names:
        if Path(name).is_absolute() or ".." in Path(name).parts or not (path.parent / name).is_file():
            raise UserError(f"{path} keeps its weights in {name}, which is not in its folder. Put that file beside it.")
    files = [path, *(path.parent / name for name in names)]
    return {entry.key: entry.value for entry in model.metadata_props}, digest(*map(file_digest, files))


def _whole_number(path: Path, metadata: dict[str, str], key: str, least: int, most: int, example: str) -> int:
    text = metadata.get(key, "")
    if text.isdecimal() and len(text) < 12 and least <= int(text) <= most:
        return int(text)
    found = f"has {key}={text!r}, which is not a whole number from {least} to {most}" if text else f"has no {key}"
    raise UserError(
        f"The metadata of {path} {found}. Add your model's value in Python: "
        f"m = onnx.load(FILE, load_external_data=False); m.metadata_props.add(key={key!r}, value={example!r}); "
        "onnx.save(m, FILE)"
    )


def _accepted_length(graph: _Session, rate_hz: int) -> int:
    return rate_hz * next((s for s in PROBE_SECONDS[:-1] if not graph.refuses(s * rate_hz)), PROBE_SECONDS[-1])


def _length_limit(graph: _Session, accepted: int, longer: int) -> int | None:
    """The most samples that the model takes, as with a table of positions. None if it takes `longer`."""
    if not graph.refuses(longer):
        return None
    return accepted + bisect.bisect_left(range(accepted + 1, longer), True, key=graph.refuses)


def _stated_framing(path: Path, metadata: dict[str, str], rate_hz: int, samples: int, frames: int) -> Framing:
    hop, window = (_whole_number(path, metadata, key, 1, samples, "320") for key in ("hop_samples", "window_samples"))
    if (framing := Framing(rate_hz, hop, window)).frames(samples) != frames:
        raise UserError(
            f"{path} gives {frames} frames for {samples} samples, but the hop_samples and window_samples in its "
            f"metadata would give {framing.frames(samples)}. Correct them, or remove them to have them measured."
        )
    return framing


def _measured_framing(graph: _Session, rate_hz: int, samples: int, longer: int) -> Framing:
    """Find two successive lengths at which a frame is added. The hop is their difference, and the window follows."""
    (_, frames, width), (_, more_frames, other_width) = graph.shape_for(samples), graph.shape_for(longer)
    if width != other_width or 1 < frames >= more_frames:
        raise UserError(
            f"{graph.path} gives [{frames}, {width}] for {samples} samples and [{more_frames}, {other_width}] for "
            f"{longer}, so its output is not [frames, width]. Export it with {_SHAPES}."
        )
    if more_frames == 1:
        return clip_framing(rate_hz)
    reach = 4 * (longer - samples) // (more_frames - frames) + 1  # over two hops, however the frames were rounded
    first, second = (
        samples
        + bisect.bisect_left(range(samples, min(longer, samples + reach)), count, key=lambda n: graph.shape_for(n)[1])
        for count in (frames + 1, frames + 2)
    )
    framing = Framing(rate_hz, second - first, first - frames * (second - first))
    if first == second or framing.frames(longer) != more_frames:
        raise UserError(
            f"The frames of {graph.path} are not evenly spaced, so their times are unknown. Export it with a constant "
            "hop of a whole number of samples, or with one vector for a clip."
        )
    return framing
