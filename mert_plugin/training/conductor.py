"""What happens around the updates: starting, logging, validating, saving and stopping. fairseq's loop calls this."""

import logging
import math
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, closing
from typing import Any

import yaml
from fairseq.logging import metrics
from omegaconf import OmegaConf

from mert_plugin.checkpoints.folder import BEST_CHECKPOINT
from mert_plugin.checkpoints.format import Checkpoint
from mert_plugin.checkpoints.store import CheckpointStore
from mert_plugin.config.run import RunConfig
from mert_plugin.data.batches import BatchMaker
from mert_plugin.data.schedule import Position
from mert_plugin.errors import UserError, some
from mert_plugin.files import write_text
from mert_plugin.status import Stopped, stop_requested
from mert_plugin.training.feed import Feed
from mert_plugin.training.reporter import Reporter
from mert_plugin.training.restore import stored_run, warm_start
from mert_plugin.training.trainer import MertTrainer
from mert_plugin.training.validation import validate
from mert_plugin.training.world import World

logger = logging.getLogger(__name__)

_NOT_SHOWN = ("num_updates", "wall")


class AlreadyFinished(Exception):
    """Leaves fairseq's loop before its first update."""


def _every(count: int, interval: int | None) -> bool:
    return interval is not None and interval > 0 and count % interval == 0


class Conductor:
    def __init__(self, run: RunConfig, world: World, cleanup: ExitStack) -> None:
        self.run, self.world, self._cleanup = run, world, cleanup
        keep = run.task.keep_recent_checkpoints, run["checkpoint.keep_interval_updates"]
        self._store = CheckpointStore(run.folders().checkpoints, *keep)
        self._reporter: Reporter | None = None
        self._best: float | None = None
        self._earlier_seconds = 0.0
        self._handled = self._logged = self._validated = 0  # the last update of each kind

    def build_trainer(self, cfg: Any, task: Any, model: Any, criterion: Any, quantizer: None) -> MertTrainer:
        self._config = OmegaConf.to_container(cfg, resolve=True, enum_to_str=True)
        self._maker = BatchMaker(task.corpus, model.drawer)
        self.trainer = MertTrainer(cfg, task, model, criterion, self.run, self.world)
        self.trainer.wishes = self._wishes
        return self.trainer

    def load_checkpoint(self, cfg: Any, trainer: MertTrainer, **unused: Any) -> tuple[None, Feed]:
        run, world, model = self.run, self.world, trainer.get_model()
        fresh = Checkpoint("this run", run.model, run.task, model.state_dict(), trainer.task.symbols)
        if (stored := stored_run(self._store, run, world, fresh)) is not None:
            model.load_state_dict(stored.weights)
        elif run.init_from:
            warm_start(run.init_from, fresh, world)
        start = stored or fresh
        position = Position.of(start.extra.get("train_iterator") or {"epoch": 1})
        self._best, self._earlier_seconds = start.extra.get("best"), start.extra.get("previous_training_time", 0.0)
        self._started = self._saved = time.monotonic()
        if self._is_finished(start.updates, position.epoch) or world.on_first(self._is_out_of_time):
            logger.info("This run has already finished, at update %d. Raise its limit to go on.", start.updates)
            raise AlreadyFinished

        trainer.distribute()
        trainer.strategy.load_optimizer_state(trainer.optimizer.local, start.optimizer or {})
        trainer.precision.load_state_dict(start.extra.get("loss_scaler", {}))
        if start.scheduler:
            trainer.lr_scheduler.load_state_dict(start.scheduler)
        trainer.set_num_updates(start.updates)
        self._handled = self._logged = start.updates
        trainer.feed = self._cleanup.enter_context(closing(Feed(run, world, self._maker, position)))
        world.on_first(lambda: self._open_reporter(start.updates))
        logger.info(
            "Training %s parameters in %s on %d × %s (%s).",
            f"{sum(parameter.numel() for parameter in model.parameters()):,}",
            *(trainer.precision.name, world.size, world.device.type, run.task.strategy),
        )
        trainer.throughput.restart()
        return None, trainer.feed

    def _open_reporter(self, updates: int) -> None:
        write_text(self.run.folders().run / "config.yaml", yaml.safe_dump(self._config, allow_unicode=True))
        self._reporter = self._cleanup.enter_context(closing(Reporter(self.run, updates)))

    def progress_bar(self, batches: Iterable[Any], **unused: Any) -> "_Progress":
        return _Progress(batches, self)

    def log(self, stats: Mapping[str, Any]) -> None:
        updates, last = self.trainer.get_num_updates(), self.run["optimization.max_update"]
        self._logged = updates
        if self._reporter is not None:
            scalars = {name: value for name, value in stats.items() if value is not None and name not in _NOT_SHOWN}
            speed = self.trainer.throughput.take(last - updates if last else None)
            self._reporter.training(updates, self.trainer.feed.epoch, scalars | speed)

    def _seconds(self) -> float:
        return self._earlier_seconds + time.monotonic() - self._started

    def _is_out_of_time(self) -> bool:
        return bool(0 < 3600 * self.run["optimization.stop_time_hours"] <= self._seconds())

    def _is_finished(self, updates: int, next_epoch: int) -> bool:
        last_update, last_epoch = self.run["optimization.max_update"], self.run["optimization.max_epoch"]
        return bool(0 < last_update <= updates or 0 < last_epoch < next_epoch)

    def _wishes(self) -> dict[str, bool]:
        due = 0 < 60 * self.run.task.save_interval_minutes <= time.monotonic() - self._saved
        return {"stop": stop_requested(), "save": due, "finish": self._is_out_of_time()}

    def validate_and_save(
        self, cfg: Any, trainer: MertTrainer, task: Any, feed: Feed, splits: Any, end_of_epoch: bool
    ) -> tuple[list[float | None], bool]:
        run, updates, epoch = self.run, trainer.get_num_updates(), feed.epoch
        is_new, self._handled = updates > self._handled, updates
        finished = self._is_finished(updates, feed.next_epoch_idx) or "finish" in trainer.granted
        finished |= end_of_epoch and trainer.get_lr() <= run["optimization.stop_min_lr"]
        stop = "stop" in trainer.granted
        if finished and updates > self._logged:
            self.log(metrics.get_smoothed_values("train_inner"))

        names = []
        if is_new and _every(updates, run["checkpoint.save_interval_updates"]):
            names.append(f"checkpoint_{epoch}_{updates}.pt")
        due = finished or bool(names) or (is_new and _every(updates, run["dataset.validate_interval_updates"]))
        due |= end_of_epoch and _every(epoch, run["dataset.validate_interval"])
        save = finished or bool(names) or "save" in trainer.granted
        if end_of_epoch and _every(epoch, run["checkpoint.save_interval"]):
            save = True
            names += [] if run["checkpoint.no_epoch_checkpoints"] else [f"checkpoint{epoch}.pt"]

        score = None
        if (
            due
            and not stop
            and run.valid_splits
            and updates > max(self._validated, run["dataset.validate_after_updates"] - 1)
        ):
            score = self._validate(updates)
            stop = score is None
        if save and score is not None and self._is_best(score):
            self._best = score
            names.append(BEST_CHECKPOINT)
        if (save or stop) and not run["checkpoint.no_save"]:
            self._save(names, score)
        if finished:
            logger.info("Finished at update %d.", updates)
        elif stop:
            logger.info("Stopped at update %d. The same command continues the run.", updates)
            raise Stopped
        return [score], finished

    def _is_best(self, score: float) -> bool:
        sign = -1 if self.run["checkpoint.maximize_best_checkpoint_metric"] else 1
        return math.isfinite(score) and (self._best is None or sign * score < sign * self._best)

    def _validate(self, updates: int) -> float | None:
        """The first split's score, or None if a stop cut validation short."""
        scores, metric = [], self.run["checkpoint.best_checkpoint_metric"]
        self._validated = updates
        for split in self.run.valid_splits:
            if (result := validate(self.trainer, self._maker, split)) is None:
                return None
            if self._reporter is not None:
                self._reporter.validation(split, updates, result)
            if metric not in result.scalars and self.world.rank == 0:
                logger.warning("checkpoint.best_checkpoint_metric=%s is none of %s.", metric, some(result.scalars, 40))
            scores.append(result.scalars.get(metric, math.nan))
        return scores[0]

    def _save(self, names: list[str], score: float | None) -> None:
        run, trainer = self.run, self.trainer
        checkpoint = Checkpoint(
            "this run",
            run.model,
            run.task,
            trainer.strategy.weights(),
            trainer.task.symbols,
            self._config,
            trainer.get_num_updates(),
            None
            if run["checkpoint.no_save_optimizer_state"]
            else trainer.strategy.optimizer_state(trainer.optimizer.local),
            trainer.lr_scheduler.state_dict(),
            {
                "train_iterator": trainer.feed.position.state_dict(),
                "previous_training_time": self._seconds(),
                "loss_scaler": trainer.precision.state_dict(),
                "val_loss": score,
                "best": self._best,
            },
        )

        def write() -> None:
            assert self._reporter is not None
            self._reporter.flush()  # first, so that the curve reaches at least as far as the checkpoint
            if broken := [name for name, tensor in checkpoint.weights.items() if not tensor.sum().isfinite()]:
                raise UserError(f"{some(broken, 3)} overflowed, so nothing was saved. Lower optimization.lr.")
            self._store.save(checkpoint, names)
            logger.info("Saved update %d to %s.", checkpoint.updates, ", ".join([str(self._store.last), *names]))

        self.world.on_first(write)
        self._saved = time.monotonic()


class _Progress:
    """The face of a fairseq progress bar."""

    def __init__(self, batches: Iterable[Any], conductor: Conductor) -> None:
        self._batches, self._conductor = batches, conductor

    def __iter__(self) -> Iterator[Any]:
        return iter(self._batches)

    def log(self, stats: Mapping[str, Any], tag: str, step: int) -> None:
        self._conductor.log(stats)

    def print(self, stats: Mapping[str, Any], tag: str, step: int) -> None:
        """An epoch's means would put a second point on a step."""

    def update_config(self, config: Any) -> None:
        """The reporter has it already."""
