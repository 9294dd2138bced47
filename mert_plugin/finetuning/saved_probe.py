"""Turn a fitted probe and its frozen encoder into a model that predicts."""

import dataclasses

import numpy as np
import torch
from scipy import optimize, special

from mert_plugin.checkpoints.format import LINEAGE, PROBE, TARGET, Checkpoint, lineage_of
from mert_plugin.config.options.task import TaskOptions
from mert_plugin.encoders import family_of
from mert_plugin.encoders.loading import OpenModel, encoder_of, subclass_name
from mert_plugin.errors import UserError
from mert_plugin.evaluation.kinds import Segments
from mert_plugin.evaluation.probes import Network
from mert_plugin.evaluation.run import Outcome
from mert_plugin.finetuning.targets import plain_target, segment_seconds
from mert_plugin.inference.export.held_out import Score
from mert_plugin.models.heads import HeadSetup
from mert_plugin.models.heads.tasks.probe import probe_head

_STEEPNESS = (0.05, 50.0)  # the bounds of the factor on a probe's outputs; without any errors it would be infinite


def require_saveable(model: OpenModel) -> Checkpoint:
    if not isinstance(model, Checkpoint) or subclass_name(model):
        raise UserError(
            f"{model.source} is not a plain MERT, MuQ or HuBERT encoder, so its probe cannot be saved as a model. "
            "Leave out --out; or, for a model of your own, probe its export."
        )
    return model


def _calibration(loss: str, targets: np.ndarray, outputs: np.ndarray) -> tuple[float, float]:
    """Return the factor and the offset that turn held-out outputs into the best logits. Their order is unchanged."""

    def cross_entropy(line: np.ndarray) -> float:
        logits = line[0] * outputs + line[1]
        if loss == "flags":
            return float(np.mean(np.logaddexp(0, logits) - targets * logits))
        return -float((targets * special.log_softmax(logits, axis=1)).sum(axis=1).mean())

    factor, offset = optimize.minimize(cross_entropy, [1.0, 0.0], bounds=[_STEEPNESS, (None, None)]).x
    return factor, offset


def with_probe(
    model: Checkpoint, outcome: Outcome, network: Network, targets: np.ndarray, outputs: np.ndarray
) -> Checkpoint:
    """`targets` and `outputs` are those of held-out samples."""
    table, kind, (result,) = outcome.table, outcome.table.kind, outcome.models.values()
    target, (*hidden, (weight, bias)) = plain_target(table, list(kind.outputs)), network.layers
    if isinstance(kind, Segments):
        target = dataclasses.replace(target, segment_seconds=segment_seconds(kind, range(len(table.audio))))
    if kind.name not in ("regression", "beats") and not network.has_sigmoid:
        factor, offset = _calibration(kind.loss, targets, outputs)
        weight, bias = factor * weight, factor * bias + offset
    shape = {
        "layer": result.layer,
        "hidden": len(weight) if hidden else 0,
        "rate_hz": kind.rate_hz,
        "context": kind.context,
        "score": f"{kind.metric} on {len(outcome.folds.scored):,} rows, by {outcome.folds.description}, is "
        f"{Score(result.score, *result.interval)}",
    }
    task = TaskOptions(labels=[], sample_rate=model.task.sample_rate, normalize=model.task.normalize)
    head = probe_head(HeadSetup(model.model, task, family_of(model.model, task.sample_rate), target=target), shape)
    arrays = {"mean": network.mean, "floor": np.quantile(outputs, 0.25)}
    for name, (matrix, vector) in zip(("first", "rest.1"), [*hidden, (weight, bias)]):
        arrays |= {f"{name}.weight": matrix.T, f"{name}.bias": vector}
    weights = {head.prefix() + name: torch.tensor(arrays[name], dtype=torch.float32) for name in head.state_dict()}
    return Checkpoint(
        f"{model.source} with a probe of {target.name} in {table.task.table}",
        *(model.model, task, encoder_of(model).state_dict() | weights),
        task_state={TARGET: dataclasses.asdict(target), PROBE: shape},
        attachments={LINEAGE: lineage_of(model)},
    )
