"""One validation of a run: every split, then the downstream scores."""

import logging
import math
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from mert_plugin.config.run import RunConfig
from mert_plugin.errors import listed
from mert_plugin.training.distributed.strategies import Replicated
from mert_plugin.training.reporting.reporter import Reporter
from mert_plugin.training.validation.loop import RETRIEVAL, validate

if TYPE_CHECKING:
    from mert_plugin.training.validation.scores import Scores

logger = logging.getLogger(__name__)


@dataclass
class Validator:
    run: RunConfig
    task: Any
    strategy: Replicated
    reporter: Reporter | None
    scores: "Scores | None"
    at_start: dict[str, float] = field(default_factory=dict)  # each split's retrieval at update 0

    def state_dict(self) -> dict[str, Any]:
        return self.at_start

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.at_start = dict(state)

    @property
    def has_work(self) -> bool:
        return bool(self.run.dataset.valid_splits or self.scores)

    def __call__(self, updates: int, epoch: int) -> float | None:
        """Validate, and return `best_checkpoint_metric` on the first split, or None if a stop interrupted it.

        At update 0, a model with random weights only gives the figures that later validations are shown beside.
        """
        world, metric = self.strategy.world, self.run.checkpoint.best_checkpoint_metric
        values: dict[str, float] = {}
        for split in self.run.valid_splits:
            if (result := validate(self.run, world, self.task, self.strategy.step, split, epoch)) is None:
                return None
            if not updates and RETRIEVAL in result.scalars:
                self.at_start[split] = result.scalars[RETRIEVAL]
            if split in self.at_start and RETRIEVAL in result.scalars:
                result.scalars[f"{RETRIEVAL}_gain"] = result.scalars[RETRIEVAL] - self.at_start[split]
            if self.reporter is not None and (updates or self.run.init_from):
                self.reporter.validation(split, updates, result)
            values = values or result.scalars
        if self.scores is not None:
            if (scored := self.scores(self.strategy.weights(), updates)) is None:
                return None
            if self.reporter is not None:
                self.reporter.scores(updates, *scored)
            values = values | scored.scores
        if metric not in values and metric != "loss" and world.rank == 0:
            logger.warning("checkpoint.best_checkpoint_metric=%s is not one of %s.", metric, listed(values, 40))
        return values.get(metric, math.nan)
