"""One validation of a run: every split, then the downstream scores."""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from mert_plugin.config.run import RunConfig
from mert_plugin.errors import listed
from mert_plugin.training.distributed.strategies import Replicated
from mert_plugin.training.reporting.reporter import Reporter
from mert_plugin.training.validation.loop import validate

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Validator:
    run: RunConfig
    task: Any
    strategy: Replicated
    reporter: Reporter | None
    scores: Callable[[dict[str, Tensor], int], dict[str, float] | None] | None  # from the weights and their update

    @property
    def has_work(self) -> bool:
        return bool(self.run.dataset.valid_splits or self.scores)

    def __call__(self, updates: int, epoch: int) -> float | None:
        """Validate, and return `best_checkpoint_metric` on the first split, or None if a stop interrupted it."""
        world, metric = self.strategy.world, self.run.checkpoint.best_checkpoint_metric
        values: dict[str, float] = {}
        for split in self.run.valid_splits:
            if (result := validate(self.run, world, self.task, self.strategy.step, split, epoch)) is None:
                return None
            if self.reporter is not None:
                self.reporter.validation(split, updates, result)
            values = values or result.scalars
        if self.scores is not None:
            if (scores := self.scores(self.strategy.weights(), updates)) is None:
                return None
            if self.reporter is not None:
                self.reporter.scores(updates, scores)
            values = values | scores
        if metric not in values and metric != "loss" and world.rank == 0:
            logger.warning("checkpoint.best_checkpoint_metric=%s is not one of %s.", metric, listed(values, 40))
        return values.get(metric, math.nan)
