"""`task.evaluate`: score a suite at each validation, on rank 0, with a copy of the weights."""

import dataclasses
import tempfile
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import torch

from mert_plugin.core.files import digest
from mert_plugin.core.processes import Stopped, stop_requested
from mert_plugin.encoders.checkpoints.format import Checkpoint
from mert_plugin.encoders.loading import encoder_of
from mert_plugin.evaluation.features import ModelSource, hand_made
from mert_plugin.evaluation.run import UNTRAINED, Evaluation
from mert_plugin.evaluation.scoring import ProbeResult
from mert_plugin.evaluation.suites import MEAN, read_suite
from mert_plugin.evaluation.table import read_tables
from mert_plugin.training.distributed import World
from mert_plugin.training.validation import SCORE_PREFIX


class SuiteScores(NamedTuple):
    scores: dict[str, float]  # of each task, and their mean
    layers: dict[str, int]  # the best for each task
    baselines: dict[str, dict[str, float]]  # the same scores of the untrained network and of log-mel features


class SuiteScorer:
    """Scores a model on a suite. All ranks must call it together, but only rank 0 reads the suite."""

    def __init__(self, suite: Path, world: World, fresh: Checkpoint) -> None:
        self._world, self._fresh = world, fresh
        self._latest: dict[str, Any] = {}  # for the model card
        self._baselines: dict[str, dict[str, dict[str, float]]] = {}  # by the suite's identity, so they are scored once
        self.names, self.identity = world.on_first(lambda: self._read(suite))

    def _read(self, suite: Path) -> tuple[list[str], str]:
        """Return the names of the scores, and a digest of all that they are measured on."""
        tasks = read_suite(suite)
        self._evaluation = Evaluation(tables := read_tables(tasks))
        rows = [
            (each.kind.truth, each.splits, each.groups, each.folds, self._evaluation.clip_keys(each)) for each in tables
        ]
        return [SCORE_PREFIX + name for name in (*(task.name for task in tasks), MEAN)], digest(rows)

    def state_dict(self) -> dict[str, Any]:
        return {**self._latest, "baselines": self._baselines} if self._latest else {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._latest, self._baselines = state, state.get("baselines", {})

    def __call__(self, weights: dict[str, torch.Tensor], updates: int) -> SuiteScores | None:
        """Return the score on each task, or None if a stop was requested meanwhile."""
        stops = threading.Event()
        with ThreadPoolExecutor(1) as thread:
            work = thread.submit(self._scores, weights, stops) if self._world.rank == 0 else None
            while True:  # the ranks synchronise every second, so none times out however long this takes
                is_busy = work is not None and bool(wait([work], timeout=1).not_done)
                is_busy, stop = map(bool, self._world.max([is_busy, stop_requested()]))
                if stop:
                    stops.set()
                    return None
                if not is_busy:
                    scored = self._world.on_first(lambda: None if work is None else work.result())
                    assert scored is not None  # it is rank 0's
                    named = {name.removeprefix(SCORE_PREFIX): float(score) for name, score in scored.scores.items()}
                    self._latest = {"updates": updates, "scores": named}
                    self._baselines = {self.identity: scored.baselines}
                    return scored

    def _scores(self, weights: dict[str, torch.Tensor], stops: threading.Event) -> SuiteScores:
        def tick() -> None:
            if stops.is_set():
                raise Stopped

        device = self._world.device
        if device.type == "cuda":
            torch.cuda.set_device(device)  # each thread has its own
        checkpoint, known = dataclasses.replace(self._fresh, weights=weights), self._baselines.get(self.identity, {})
        model = ModelSource("The model", encoder_of(checkpoint), device)
        new = [] if known else [ModelSource(UNTRAINED, encoder_of(checkpoint, False), device), hand_made(device)[0]]
        with tempfile.TemporaryDirectory(prefix="mert-features-") as folder:
            outcomes = self._evaluation.run([model], new, device, Path(folder), tick)
        return SuiteScores(
            self._named([outcome.models[model.name] for outcome in outcomes]),
            {outcome.table.task.name: outcome.models[model.name].layer for outcome in outcomes},
            known or {each.name: self._named([outcome.baselines[each.name] for outcome in outcomes]) for each in new},
        )

    def _named(self, results: Sequence[ProbeResult]) -> dict[str, float]:
        scores = [float(result.score) for result in results]
        return dict(zip(self.names, [*scores, fmean(scores)]))
