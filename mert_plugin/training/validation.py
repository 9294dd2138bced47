"""Validation, on crops and masks that are the same every time, and ranking a run's checkpoints by it."""

import logging
import math
from collections.abc import Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from fairseq.logging import metrics
from torch import Tensor

from mert_plugin.config.checkpoint_folder import BEST_CHECKPOINT, among_best, best_files
from mert_plugin.config.run import RunConfig
from mert_plugin.config.support import open_sections
from mert_plugin.core.errors import UserError, listed, suggestion
from mert_plugin.core.processes import stop_requested
from mert_plugin.data.batches import Batch
from mert_plugin.data.crops import announcer
from mert_plugin.data.labels import perplexity
from mert_plugin.data.loader import Loader
from mert_plugin.data.mixture import AnySplit
from mert_plugin.data.schedule import Epoch, Position
from mert_plugin.dsp.framing import within
from mert_plugin.models.heads.base import Head, Monitor
from mert_plugin.models.pretrainer import Terms
from mert_plugin.training.distributed import World
from mert_plugin.training.feed import Uploader, batch_samples
from mert_plugin.training.trainer import CriterionCall, Step

logger = logging.getLogger(__name__)


SCORE_PREFIX = "eval/"  # of the scores of `task.evaluate`
RETRIEVAL, RETRIEVED_CROPS = "retrieval", 1024


def check_best_metric(run: RunConfig, heads: Iterable[Head], scores: Sequence[str]) -> None:
    """Reject a `best_checkpoint_metric` that no validation will produce."""
    metric, names = run.checkpoint.best_checkpoint_metric, ["loss", *scores]
    if run.dataset.valid_splits:
        names += ["effective_rank", RETRIEVAL, *(name for head in heads for name in head.metric_names)]
        names += [f"{RETRIEVAL}_gain", *(f"effective_rank/layer_{n}" for n in range(run.model.encoder_layers + 1))]
    may_be_the_users = {"task", "criterion"} & set(open_sections(run.config)) and not metric.startswith(SCORE_PREFIX)
    if metric not in names and not may_be_the_users:
        raise UserError(
            f"checkpoint.best_checkpoint_metric={metric} does not exist.{suggestion(metric, names)} "
            f"Choose from {listed(names, 24)}."
        )


@dataclass(frozen=True)
class Validation:
    scalars: dict[str, float]
    monitors: list[Monitor]  # one for each head; they draw the pictures

    def pictures(self) -> dict[str, np.ndarray]:
        """Render each head's figures as RGB images [height, width, 3], by name."""
        from matplotlib.backends.backend_agg import FigureCanvasAgg  # it takes a while to import

        images = {}
        for monitor in self.monitors:
            for name, figure in monitor.figures(self.scalars).items():
                canvas = FigureCanvasAgg(figure)
                canvas.draw()
                images[f"pictures/{name}"] = np.asarray(canvas.buffer_rgba())[..., :3]
        return images


def effective_rank(moments: Tensor) -> float:
    """exp(entropy) of the normalised singular values of centred features, from the sum of [1, x] [1, x]ᵀ."""
    mean = moments[0, 1:] / moments[0, 0]
    covariance = moments[1:, 1:] / moments[0, 0] - torch.outer(mean, mean)
    if not covariance.isfinite().all():
        return float("nan")
    return perplexity(torch.linalg.eigvalsh(covariance.cpu()).clamp(min=0).sqrt().numpy())


def centred_cosines(queries: np.ndarray, searched: np.ndarray) -> np.ndarray:
    """Compare vectors [count, width], less the mean of those that are searched. The result is [queries, searched]."""
    centre = searched.mean(axis=0, dtype=np.float64)
    queries, searched = (
        centred / np.linalg.norm(centred, axis=1, keepdims=True).clip(1e-30)
        for centred in (queries - centre, searched - centre)
    )
    return np.asarray(queries @ searched.T)


def mean_average_precision(vectors: np.ndarray, groups: np.ndarray) -> float:
    """How well each of `vectors` [count, width] ranks the others of its group first. One with no other is left out."""
    cosines = centred_cosines(vectors, vectors)
    np.fill_diagonal(cosines, -np.inf)
    hits = groups[np.argsort(-cosines, axis=1, kind="stable")[:, :-1]] == groups[:, None]
    hits = hits[hits.any(axis=1)]
    return float(np.mean((hits * hits.cumsum(axis=1) / np.arange(1, len(groups))).sum(axis=1) / hits.sum(axis=1)))


class _OutputStatistics:
    """Collects validation statistics that need the model's outputs rather than the criterion's sums."""

    def __init__(self, model: Any, world: World, split: AnySplit) -> None:
        self._world, self._split, size = world, split, model.family.width + 1
        self._moments = torch.zeros(model.family.layers + 1, size, size, dtype=torch.float64, device=world.device)
        self._monitors: dict[str, Monitor] = {name: head.monitor() for name, head in model.loss_heads.items()}
        self._latest: Terms | None = None
        self._crops: list[tuple[int, int, np.ndarray]] = []  # each one's place in the split's order, track and means

    def see(self, model: torch.nn.Module, inputs: object, output: object) -> None:
        self._latest = output if isinstance(output, Terms) else self._latest

    def add(self, batch: Batch, place: int) -> None:
        """`place` is the batch's place among those of all ranks."""
        if (terms := self._latest) is None:
            return
        for name, monitor in self._monitors.items():
            monitor.add(terms.heads[name], batch)
        if (mask := batch.mask) is None:
            return
        layers = torch.stack([*terms.lower, terms.output])  # [layers, clips, frames, width]
        features = torch.nn.functional.pad(layers, (1, 0), value=1.0)
        if mask.frames is not None:
            features = features * within(mask.frames.to(layers.device), layers.shape[2])[..., None]
        for moments, frames in zip(self._moments[-len(layers) :], features.flatten(1, 2)):
            moments += frames.double().T @ frames.double()
        if len(self._crops) < RETRIEVED_CROPS:
            sums = features.sum(dim=2, dtype=torch.float32).transpose(0, 1).cpu().numpy()
            tracks = [self._split.track_rows(row).start for row in batch.clips.rows.tolist()]
            self._crops += [(place, track, own[:, 1:] / own[:, :1]) for track, own in zip(tracks, sums)]

    def _retrieval(self) -> dict[str, float]:
        """In the best layer, how well each crop finds the other crops of its track."""
        crops = sorted((crop for own in self._world.gather(self._crops) for crop in own), key=lambda crop: crop[0])
        tracks = np.array([track for _, track, _ in crops[:RETRIEVED_CROPS]])
        if not 1 < len(set(tracks)) < len(tracks):  # no crop could be wrong, or none right
            return {}
        layers = np.stack([means for _, _, means in crops[:RETRIEVED_CROPS]], axis=1)
        return {RETRIEVAL: max(mean_average_precision(layer, tracks) for layer in layers)}

    def result(self, scalars: dict[str, float]) -> Validation:
        moments = self._world.sum(self._moments)
        ranks = {f"effective_rank/layer_{n}": effective_rank(own) for n, own in enumerate(moments) if own[0, 0]}
        if ranks:
            scalars |= {"effective_rank": list(ranks.values())[-1], **ranks, **self._retrieval()}
        for monitor in self._monitors.values():
            scalars |= monitor.scalars(self._world.sum)
        return Validation(scalars, list(self._monitors.values()))


@torch.no_grad()
def validate(run: RunConfig, world: World, task: Any, step: Step, split: str, epoch: int) -> Validation | None:
    """Validate on one split through the task's `valid_step` and `reduce_metrics`. Return None if asked to stop."""
    options, watch, logs = run.dataset, _OutputStatistics(step.model, world, task.mixture.split(split)), []
    position = Position().under(options.valid_limits)
    plan = Epoch(split, task.mixture.split(split), options.valid_seed, position, training=False)
    steps = min(plan.steps(world.size), options.max_valid_steps or len(plan))
    orders = [plan.order(index, world.rank, world.size) for index in range(steps)]
    step.eval()
    task.begin_valid_epoch(epoch, step.model)
    samples, upload = batch_samples(run, options.valid_limits, [None]), Uploader(world.device)
    loader = Loader(
        task.make_batches,
        orders,
        min(options.num_workers, steps // 4),
        samples,
        announce=announcer(task.mixture, task.corruption),
    )
    with closing(loader), step.model.register_forward_hook(watch.see):
        for index in range(steps):
            loader.release()  # its memory is not pinned, so an upload has made a copy
            try:
                batch, fault = next(loader)[0], None
            except UserError as error:
                fault = str(error)
            stop, any_fault = world.max([stop_requested(), bool(fault)])
            if any_fault:
                raise UserError(next(filter(None, world.gather(fault))))
            if stop:
                return None
            criterion = CriterionCall(step.criterion, step.model, step)
            loss, _, log = task.valid_step(upload.batch(batch), step.model, criterion)
            for failure in () if batch.filler else batch.failures:
                logger.warning("Replaced the validation clip %s.", failure)
            if not batch.filler and not loss.isfinite():
                logger.warning("Left out of validation, as the loss is not finite: %s", ", ".join(batch.names))
            elif not batch.filler:
                logs.append(log)
                watch.add(batch, index * world.size + world.rank)
    with metrics.aggregate(new_root=True) as meters:
        task.reduce_metrics([log for theirs in world.gather(logs) for log in theirs], step.criterion)
    scalars = {name: value for name, value in meters.get_smoothed_values().items() if name != "bsz"}
    return watch.result({"loss": float("nan"), **scalars})


class Ranking:
    """Compare a run's validation scores, to keep the best checkpoints and to stop early."""

    def __init__(self, run: RunConfig) -> None:
        self._options, self._folder = run.checkpoint, run.folders().checkpoints
        metric = self._options.best_checkpoint_metric
        self._sign = (
            -1 if self._options.maximize_best_checkpoint_metric or metric.startswith((SCORE_PREFIX, RETRIEVAL)) else 1
        )
        self.forget()

    def forget(self) -> None:
        """Start without any score."""
        self._best_saved: float | None = None
        self._best_seen: float | None = None
        self._since = 0  # validations since the best
        self.latest: float | None = None  # the current update's score, if it was validated

    def _beats(self, score: float, other: float | None) -> bool:
        return math.isfinite(score) and (other is None or self._sign * score < self._sign * other)

    def see(self, score: float) -> None:
        self._best_seen, self._since = (
            (score, 0) if self._beats(score, self._best_seen) else (self._best_seen, self._since + 1)
        )

    @property
    def should_stop_early(self) -> bool:
        return bool(0 < self._options.patience <= self._since)

    def names(self, score: float, updates: int) -> list[str]:
        """Return the best-checkpoint names that this score earns. `superseded` lists the files that they replace."""
        names = []
        if self._beats(score, self._best_saved):
            self._best_saved = score
            names.append(BEST_CHECKPOINT)
        if (count := self._options.keep_best_checkpoints) > 0 and math.isfinite(score):
            others = list(self._others(updates).values())
            if len(others) < count or self._beats(score, others[count - 1]):
                names.append(among_best(self._options.best_checkpoint_metric, score, updates))
        return names

    def superseded(self, names: list[str], updates: int) -> list[Path]:
        is_among_best = any(name.startswith("checkpoint.best_") for name in names)
        return list(self._others(updates))[self._options.keep_best_checkpoints - 1 :] if is_among_best else []

    def _others(self, updates: int) -> dict[Path, float]:
        """Return the other best checkpoints, best first, ignoring a file that a killed run left for this update."""
        files = best_files(self._folder, self._options.best_checkpoint_metric).items()
        others = [(file, score) for file, score in files if not file.stem.endswith(f"_{updates}")]
        return dict(sorted(others, key=lambda item: self._sign * item[1]))

    def state_dict(self) -> dict[str, Any]:
        metric, patience = self._options.best_checkpoint_metric, [self._best_seen, self._since]
        return {"metric": metric, "best": self._best_saved, "patience": patience, "last": self.latest}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the best scores, unless they were measured with another metric."""
        if state.get("metric") == self._options.best_checkpoint_metric:
            self._best_saved, (self._best_seen, self._since) = state.get("best"), state.get("patience", (None, 0))
