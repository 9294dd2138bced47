"""A probe of a model, beside its three baselines."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure
from tqdm import tqdm

from mert_plugin.checkpoints.format import Checkpoint
from mert_plugin.config.options import SAMPLE_RATE_HZ
from mert_plugin.downstream.embed import Embedder
from mert_plugin.downstream.label_table import Example
from mert_plugin.downstream.linear_probe import Protocol
from mert_plugin.downstream.model import best_device, encoder_of
from mert_plugin.dsp.mel import LogMel
from mert_plugin.errors import UserError
from mert_plugin.prepare.decode import DecodeError, decode, windows

_MEL_WINDOW_SAMPLES = 60 * SAMPLE_RATE_HZ


def features(checkpoint: Checkpoint, files: Sequence[Path]) -> list[np.ndarray]:
    """Means over time, each [files, layers, width]: of the model, of the untrained model, and of log-mel frames."""
    embedders = [Embedder(encoder_of(checkpoint, trained).to(best_device())) for trained in (True, False)]
    log_mel = LogMel(SAMPLE_RATE_HZ, 320)

    def mean_log_mel(blocks: Iterator[np.ndarray]) -> np.ndarray:
        parts = (
            log_mel(torch.from_numpy(w)[None]) for w, _ in windows(blocks, _MEL_WINDOW_SAMPLES, _MEL_WINDOW_SAMPLES)
        )
        sums = [(part.sum(dim=1).numpy(), part.shape[1]) for part in parts]
        return np.sum([total for total, _ in sums], axis=0) / sum(frames for _, frames in sums)

    rows = []
    for file in tqdm(files, "Embedding", unit="file", mininterval=1, disable=None):
        try:
            rows.append(
                [*(embedder.pooled(file) for embedder in embedders), decode(file, SAMPLE_RATE_HZ, mean_log_mel)]
            )
        except DecodeError as error:
            raise UserError(f"{file} is {error}. Mend the file, or remove its row.") from None
        if not np.isfinite(rows[-1][0]).all():
            raise UserError(f"{checkpoint.source} gives NaN or infinite states for {file}. Try an earlier checkpoint.")
    return [np.stack(kind) for kind in zip(*rows)]


def probe(checkpoint: Checkpoint, examples: Sequence[Example]) -> dict[str, Any]:
    """All accuracies are fractions."""
    protocol = Protocol(examples)
    trained, untrained, log_mel = map(protocol.score, features(checkpoint, [example.audio for example in examples]))
    return {
        "accuracy": trained.accuracy,
        "majority": protocol.majority(),
        "untrained": untrained.accuracy,
        "logmel": log_mel.accuracy,
        "best_layer": trained.best_layer,
        "layers": trained.layers,
        "untrained_layers": untrained.layers,
        "examples": len(examples),
        "classes": len(set(protocol.labels)),
        "protocol": protocol.description,
    }


def plot(result: dict[str, Any], target: str, path: Path) -> None:
    figure = Figure(figsize=(6.4, 4), dpi=130, layout="constrained")
    axes = figure.subplots()
    axes.plot(100 * np.array(result["layers"]), "o-", label="model")
    axes.plot(100 * np.array(result["untrained_layers"]), "s--", label="untrained")
    axes.axhline(100 * result["logmel"], color="C2", linestyle="-.", label="mean log-mel")
    axes.axhline(100 * result["majority"], color="0.5", linestyle=":", label="commonest class")
    axes.set(xlabel="layer (0 is the Transformer's input)", ylabel="accuracy, %", ylim=(0, 102))
    axes.set_title(target, parse_math=False)
    axes.xaxis.get_major_locator().set_params(integer=True)
    figure.legend(loc="outside lower center", ncols=4)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path)
