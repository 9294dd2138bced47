"""Pretrain MERT with fairseq and Hydra, and use the result. Importing this package imports neither them nor torch."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING

import mert_plugin_hook  # noqa: F401  # Python skips its .pth file in a folder that only PYTHONPATH names

if TYPE_CHECKING:
    import os

    import torch

    from mert_plugin.core.errors import UserError
    from mert_plugin.dsp.music import Segment
    from mert_plugin.encoders.family import States
    from mert_plugin.inference.model import AudioError, AudioInput, Model
    from mert_plugin.inference.predict import BeatPrediction, ClipPrediction, Prediction, SegmentPrediction

__version__ = "0.1.0"
__all__ = [
    "AudioError",
    "AudioInput",
    "BeatPrediction",
    "ClipPrediction",
    "Model",
    "Prediction",
    "Segment",
    "SegmentPrediction",
    "States",
    "UserError",
    "load",
]

_TYPES = {  # each is imported when it is first used
    "AudioError": "mert_plugin.inference.model",
    "AudioInput": "mert_plugin.inference.model",
    "BeatPrediction": "mert_plugin.inference.predict",
    "ClipPrediction": "mert_plugin.inference.predict",
    "Model": "mert_plugin.inference.model",
    "Prediction": "mert_plugin.inference.predict",
    "Segment": "mert_plugin.dsp.music",
    "SegmentPrediction": "mert_plugin.inference.predict",
    "States": "mert_plugin.encoders.family",
    "UserError": "mert_plugin.core.errors",
}


def load(path: str | os.PathLike[str], device: torch.device | str = "cpu", precision: str | None = None) -> Model:
    """Load a model in eval mode: a checkpoint, run folder, Hugging Face folder, hub name or .onnx file.

    `precision` is that of its matrix products: fp32, bf16, fp16 or int8. By default it is fp32 on a CPU, and half
    precision on a GPU.
    """
    from mert_plugin.inference.model import load_model

    return load_model(path, device, precision)


if not TYPE_CHECKING:  # or a type checker would accept any misspelt name

    def __getattr__(name: str) -> object:
        if name not in _TYPES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(_TYPES[name]), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
