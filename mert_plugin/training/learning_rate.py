"""The learning rate, from any of fairseq's schedulers."""

from typing import Any

from fairseq.optim.lr_scheduler.reduce_lr_on_plateau import ReduceLROnPlateauLRSchedule

from mert_plugin.config.run import RunConfig
from mert_plugin.training.checkpointing import storable

HEAD_SHARE = 0.05  # the largest share of a run in which only the new heads train


class LearningRate:
    """Drives the scheduler.

    With `task.train_hours`, the elapsed share of the time is passed to it as that share of `max_update`. While only the
    heads train, they get the peak learning rate; the encoder's warm-up begins afterwards.
    """

    def __init__(self, scheduler: Any, optimizer: Any, run: RunConfig, head_updates: int) -> None:
        self._scheduler, self._optimizer, self._run = scheduler, optimizer, run
        self.head_updates = head_updates  # the number of updates for which the encoder is frozen
        self._seconds = self._seconds_before = 0.0
        self.after(0)

    @property
    def current(self) -> float:
        return float(self._optimizer.get_lr())

    def _place(self, updates: int, seconds: float) -> float:
        hours = self._run.task.train_hours
        return min(1.0, seconds / 3600 / hours) * self._run.optimization.max_update if hours else updates

    def set_clock(self, seconds: float, updates: int) -> None:
        self._seconds_before, self._seconds = self._seconds, seconds
        if hours := self._run.task.train_hours:
            if seconds >= HEAD_SHARE * 3600 * hours:
                self.head_updates = min(self.head_updates, updates)
            self.after(updates)

    def decays_after(self, updates: int) -> bool:
        """Tell whether this is the last update before the decay, and so the last from which the run can be extended."""
        start = getattr(self._scheduler, "decay_start", -1)
        return bool(self._place(updates - 1, self._seconds_before) < start <= self._place(updates, self._seconds))

    def is_milestone(self, updates: int) -> bool:
        """Tell whether a milestone checkpoint is due. `task.stretch_milestones` spreads them over `train_hours`."""
        task, interval = self._run.task, self._run.checkpoint.save_interval_updates
        before, now = updates - 1.0, float(updates)
        if task.stretch_milestones:
            before, now = self._place(updates - 1, self._seconds_before), self._place(updates, self._seconds)
        return interval > 0 and before // interval < now // interval

    def begin_epoch(self, epoch: int, updates: int) -> None:
        self._scheduler.step_begin_epoch(epoch)
        self.after(updates)

    def after(self, updates: int) -> None:
        peak = self._run.optimization.lr[0]
        if updates < self.head_updates:
            self._optimizer.set_lr(peak)
            return
        self._scheduler.step_update(self._place(updates, self._seconds))
        if (since := updates - self.head_updates + 1) <= min(self.head_updates, self._run.warmup_updates):
            self._optimizer.set_lr(min(self.current, peak * since / min(self.head_updates, self._run.warmup_updates)))

    def end_epoch(self, epoch: int, updates: int, score: float | None) -> None:
        self._scheduler.step(epoch, score)
        self.after(updates)

    def forget_scores(self) -> None:
        """Make a schedule that follows the validation score start counting afresh."""
        if isinstance(self._scheduler, ReduceLROnPlateauLRSchedule):
            plateau = self._scheduler.lr_scheduler
            plateau.best, plateau.num_bad_epochs = plateau.mode_worse, 0

    def mark(self) -> tuple[dict[str, Any], float]:
        return dict(vars(self._scheduler)), self.current

    def go_back(self, mark: tuple[dict[str, Any], float]) -> None:
        vars(self._scheduler).update(mark[0])
        self._optimizer.set_lr(mark[1])

    def state_dict(self) -> dict[str, Any]:
        state = dict(self._scheduler.state_dict())
        # its state omits the learning rate and the patience
        if isinstance(self._scheduler, ReduceLROnPlateauLRSchedule):
            state["plateau"] = [self.current, self._scheduler.lr_scheduler.num_bad_epochs]
        name = self._run.config["lr_scheduler"]["_name"]
        return {"name": name, "scheduler": storable("scheduler", state), "head_updates": self.head_updates}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the scheduler's state, unless it was saved by a different kind of scheduler."""
        self.head_updates, stored = state.get("head_updates", 0), state.get("scheduler")
        if not stored or state["name"] != self._run.config["lr_scheduler"]["_name"]:
            return
        self._scheduler.load_state_dict(stored)
        if isinstance(self._scheduler, ReduceLROnPlateauLRSchedule) and "plateau" in stored:
            rate, self._scheduler.lr_scheduler.num_bad_epochs = stored["plateau"]
            self._optimizer.set_lr(rate)
