"""Write a model as one ONNX graph, from the waveform to its features and answers, and check it in onnxruntime."""

import importlib.util
import json
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from mert_plugin import __version__
from mert_plugin.core.errors import UserError, listed
from mert_plugin.dsp.synthesis import synthesise
from mert_plugin.encoders.audio_encoder import AudioEncoder
from mert_plugin.encoders.onnx_file import open_session
from mert_plugin.models.heads.tasks import TaskHead, TimedHead

ONNX_FILE = "model.onnx"
_OPSET = 18
_INPUT = "waveform"


class _Graph(nn.Module):
    def __init__(self, encoder: AudioEncoder, head: TaskHead | None) -> None:
        super().__init__()
        self.encoder, self.head = encoder, head

    @property
    def output_shapes(self) -> dict[str, list[str | int]]:
        width = self.encoder.width
        shapes: dict[str, list[str | int]] = {
            "last_hidden_state": ["batch", "frames", width],
            "layers": ["batch", self.encoder.depth + 1, "frames", width],
        }
        if self.head is not None:
            steps = ["steps"] if isinstance(self.head, TimedHead) else []
            shapes["answers"] = ["batch", *steps, len(self.head.target.outputs)]
        return shapes

    @property
    def metadata(self) -> dict[str, object]:
        """What a program needs to know in order to feed the graph and to read its outputs."""
        framing, head = self.encoder.framing, self.head
        facts: dict[str, object] = {
            "sample_rate": framing.sample_rate_hz,
            "hop_samples": framing.hop_samples,
            "window_samples": framing.window_samples,
            "first_frame_sample": round(framing.first_middle),
            "layers_output": "layers",
        }
        if head is not None:
            facts |= {"target": head.target.name, "kind": head.target.kind, "outputs": json.dumps(head.target.outputs)}
        if isinstance(head, TimedHead):
            facts |= {"steps_per_second": head.rate_hz, "first_step_seconds": head.first_seconds}
        return facts

    def forward(self, waveform: Tensor) -> tuple[Tensor, ...]:
        layers = self.encoder(waveform).layers
        features = layers[-1], torch.stack(layers, dim=1)
        return features if self.head is None else (*features, self.head.answers(layers))


def require_onnx() -> None:
    if missing := [name for name in ("onnx", "onnxruntime", "onnxscript") if not importlib.util.find_spec(name)]:
        raise UserError(f'--onnx needs {listed(missing)}. Install the extra with `pip install ".[onnx]"`.')


def write_onnx(encoder: AudioEncoder, head: TaskHead | None, file: Path) -> list[tuple[Tensor, Tensor]]:
    """Write the graph and run it. Return each output of onnxruntime beside the same output of torch."""
    graph = _Graph(encoder, head).eval()
    _write(graph, file)
    session, pairs = open_session(file, torch.device("cpu")), list[tuple[Tensor, Tensor]]()
    for audio in _trial_batches(encoder):
        try:
            outputs = session.run(None, {_INPUT: audio})
        except Exception as error:  # onnxruntime's errors share no other base class
            raise _not_exportable(f"onnxruntime fails on audio of shape {list(audio.shape)}", error) from None
        with torch.no_grad():
            pairs += zip(map(torch.from_numpy, outputs), graph(torch.from_numpy(audio)), strict=True)
    return pairs


def _write(graph: _Graph, file: Path) -> None:
    import onnx_ir
    from onnx_ir.passes.common import ClearMetadataAndDocStringPass

    framing, shapes = graph.encoder.framing, graph.output_shapes
    example = torch.zeros(2, framing.window_samples + 24 * framing.hop_samples + 1)
    try:
        with _quiet_exporter():
            program = torch.onnx.export(
                graph,
                (example,),
                input_names=[_INPUT],
                output_names=list(shapes),
                dynamic_shapes=({0: "batch", 1: "samples"},),
                opset_version=_OPSET,
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        raise _not_exportable(f"torch {torch.__version__} cannot convert it", error.__cause__ or error) from None
    assert program is not None
    model = program.model
    ClearMetadataAndDocStringPass()(model)  # the exporter's stack traces have this machine's paths
    for output, shape in zip(model.graph.outputs, shapes.values(), strict=True):
        output.shape = onnx_ir.Shape(shape)
    model.producer_name, model.producer_version = "mert_plugin", __version__
    model.metadata_props.update({key: str(value) for key, value in graph.metadata.items()})
    program.save(file)


def _trial_batches(encoder: AudioEncoder) -> list[np.ndarray]:
    """Return audio in shapes that the exporter has not seen: the shortest clip, a long one, and several levels.

    It has a noise floor, because near silence the `melspec` family magnifies float32 rounding, in torch as well.
    """
    music = synthesise(rng := np.random.default_rng(0), 10)
    music += 0.01 * rng.standard_normal(len(music), np.float32)
    levels = np.array([[1], [0.1], [0.01]], np.float32)
    return [music[None, -encoder.framing.window_samples :], music[None], levels * music[: 3 * 30_011].reshape(3, -1)]


def _not_exportable(problem: str, error: BaseException) -> UserError:
    reason = " ".join(str(error).split())[:300]
    return UserError(
        f"This model has no working ONNX graph, so nothing was written: {problem} ({reason}). Leave out --onnx. If the "
        "encoder is your own, check that `torch.export.export` can trace it with a dynamic batch size and length."
    )


@contextmanager
def _quiet_exporter() -> Iterator[None]:
    """The exporter logs each of its passes, and warns about its own internals and about libraries that we lack."""
    disabled = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(disabled)
