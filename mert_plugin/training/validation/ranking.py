"""Compare a run's validation scores, to keep the best checkpoints and to stop early."""

import math
from pathlib import Path
from typing import Any

from mert_plugin.checkpoints.folder import BEST_CHECKPOINT, among_best, best_files
from mert_plugin.config.run import RunConfig
from mert_plugin.training.validation.loop import RETRIEVAL, SCORE_PREFIX


class Ranking:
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
