"""What happens between updates: logging, validating, saving and stopping."""

import logging
import math
import shlex
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from mert_plugin.config.run import RunConfig
from mert_plugin.core.errors import UserError, listed
from mert_plugin.core.processes import Stopped, stop_requested
from mert_plugin.training.checkpointing import Saver
from mert_plugin.training.distributed import World
from mert_plugin.training.progress import Clock, Progress
from mert_plugin.training.reporting import Reporter, TrainingLog
from mert_plugin.training.state import LearningRate
from mert_plugin.training.strategies import Replicated
from mert_plugin.training.validation import RETRIEVAL, Ranking, validate

if TYPE_CHECKING:
    from mert_plugin.training.scores import SuiteScorer

logger = logging.getLogger(__name__)


# One validation of a run: every split, then the downstream scores.


@dataclass
class Validator:
    run: RunConfig
    task: Any
    strategy: Replicated
    reporter: Reporter | None
    scores: "SuiteScorer | None"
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


MAX_UNSAVED_SHARE = 0.02  # the largest share of `task.train_hours` that a killed run may lose


@dataclass
class Due:
    log: bool = False
    validate: bool = False
    save: bool = False
    also_as: list[str] = field(default_factory=list)  # the names of milestones
    before_decay: bool = False  # whether this is the last update at the peak learning rate
    finish: bool = False
    stop: bool = False
    fault: str | None = None

    def __bool__(self) -> bool:
        return any(vars(self).values())


def _every(count: int, interval: int) -> bool:
    return interval > 0 and count % interval == 0


class Callbacks:
    """Decides when to log, validate, save and stop. Every rank has one, and all make the same decisions."""

    def __init__(
        self,
        run: RunConfig,
        world: World,
        progress: Progress,
        clock: Clock,
        learning_rate: LearningRate,
        ranking: Ranking,
        log: TrainingLog,
        validator: Validator,
        saver: Saver,
    ) -> None:
        self._run, self._world, self._progress, self._clock = run, world, progress, clock
        self._learning_rate, self._ranking, self._log, self._validator, self._saver = (
            learning_rate,
            ranking,
            log,
            validator,
            saver,
        )
        clock.start()
        self._saved_at = clock.seconds
        self._handled = self._saved = progress.updates  # the last update handled, and the last saved
        self._validated = 0
        minutes = self._run.task.save_interval_minutes
        self._seconds_between_saves = min(
            60 * minutes, MAX_UNSAVED_SHARE * 3600 * self._run.task.train_hours or math.inf
        )

    def due(self, fault: str | None) -> Due:
        """Decide what to do after an update. `fault` is this rank's error message, if it cannot continue."""
        run, progress, now = self._run, self._progress, self._clock.seconds
        fault = fault or self._saver.failure()
        by_clock = 0 < self._seconds_between_saves <= now - self._saved_at
        *flags, milliseconds = self._world.max([stop_requested(), by_clock, bool(fault), int(1e3 * now)])
        stop, by_clock, any_fault = map(bool, flags)
        finish = progress.is_finished(run, milliseconds / 1e3)
        self._learning_rate.set_clock(milliseconds / 1e3, progress.updates)
        due = Due(fault=next(filter(None, self._world.gather(fault))) if any_fault else None)
        if not progress.epoch:  # before the first update
            return due

        updates, epoch, is_new = progress.updates, progress.epoch, progress.updates > self._handled
        ends_epoch = progress.position.epoch > epoch
        due.stop, due.finish = (
            stop,
            finish or (ends_epoch and self._learning_rate.current <= run.optimization.stop_min_lr),
        )
        due.log = updates > self._log.logged and (due.finish or _every(updates, run.common.log_interval))
        due.before_decay = is_new and self._learning_rate.decays_after(updates) and not run.checkpoint.no_save
        if due.before_decay or (is_new and self._learning_rate.is_milestone(updates)):
            due.also_as.append(f"checkpoint_{epoch}_{updates}.pt")
        validates = (
            due.finish or bool(due.also_as) or (is_new and _every(updates, run.dataset.validate_interval_updates))
        )
        validates |= ends_epoch and _every(epoch, run.dataset.validate_interval)
        is_late_enough = updates > max(self._validated, run.dataset.validate_after_updates - 1)
        due.validate = validates and is_late_enough and self._validator.has_work and not stop
        due.save = due.finish or bool(due.also_as) or by_clock
        if ends_epoch and _every(epoch, run.checkpoint.save_interval):
            due.save = True
            due.also_as += [] if run.checkpoint.no_epoch_checkpoints else [f"checkpoint{epoch}.pt"]
        return due

    def carry_out(self, due: Due) -> bool:
        """Log, validate, save and stop as `due` says. Return whether the run has finished."""
        progress, score = self._progress, None
        if due.log:
            self._log.write(self._learning_rate.current, self._clock.seconds)
        if due.validate and (due.finish or not due.fault):
            try:
                self._validated = progress.updates
                score = self._validator(progress.updates, progress.epoch)
                due.stop = score is None
            except UserError as error:  # on all ranks
                due.fault, due.finish = str(error), False
        if score is not None:
            self._ranking.see(score)
            if self._ranking.should_stop_early and not due.finish:
                logger.info(
                    "Stopping early: the last %d validations were no better than the best.",
                    self._run.checkpoint.patience,
                )
                due.finish = due.save = True
            if due.save:
                self._saver.wait()  # the ranking reads the file names in the folder
                due.also_as += self._ranking.names(score, progress.updates)
        if progress.epoch and progress.position.epoch > progress.epoch:
            self._learning_rate.end_epoch(progress.epoch, progress.updates, score)
        self._handled = progress.updates if due else self._handled
        ends = due.finish or due.stop or bool(due.fault)
        if (
            due.save or due.stop or (due.fault and progress.updates > self._saved)
        ) and not self._run.checkpoint.no_save:
            self._ranking.latest = score
            self._saver.save(due.also_as, self._ranking.superseded(due.also_as, progress.updates))
            self._saved, self._saved_at = progress.updates, self._clock.seconds
            if due.before_decay and self._run.is_pretraining:  # `mert finetune` has no --resume-from
                file = shlex.quote(str(self._run.folders().checkpoints / due.also_as[0]))
                logger.info(
                    "The learning rate now decays. To train for longer, resume from here: --resume-from %s", file
                )
        if ends:
            self._saver.wait()
        if due.finish:
            logger.info("Finished at update %d.", progress.updates)
        elif due.fault:
            raise UserError(due.fault)
        elif due.stop:
            logger.info("Stopped at update %d. The same command continues the run.", progress.updates)
            raise Stopped
        return due.finish
