"""The learning rate, from any of fairseq's schedulers."""

from typing import Any

from fairseq.optim.lr_scheduler.reduce_lr_on_plateau import ReduceLROnPlateauLRSchedule


class Rates:
    def __init__(self, scheduler: Any, optimizer: Any) -> None:
        self._scheduler, self._optimizer = scheduler, optimizer

    @property
    def current(self) -> float:
        return float(self._optimizer.get_lr())

    def decays_after(self, updates: int) -> bool:
        """Whether this is the last update from which the run can be extended as if it had always been longer."""
        return bool(updates == getattr(self._scheduler, "decay_start", None))

    def begin_epoch(self, epoch: int, updates: int) -> None:
        self._scheduler.step_begin_epoch(epoch)
        self.after(updates)

    def after(self, updates: int) -> None:
        self._scheduler.step_update(updates)

    def end_epoch(self, epoch: int, updates: int, score: float | None) -> None:
        self._scheduler.step(epoch, score)
        self.after(updates)

    def mark(self) -> tuple[dict[str, Any], float]:
        return dict(vars(self._scheduler)), self.current

    def go_back(self, mark: tuple[dict[str, Any], float]) -> None:
        vars(self._scheduler).update(mark[0])
        self._optimizer.set_lr(mark[1])

    def state_dict(self) -> dict[str, Any]:
        state = dict(self._scheduler.state_dict())
        if isinstance(self._scheduler, ReduceLROnPlateauLRSchedule):  # which forgets its rate and its patience
            state["plateau"] = [self.current, self._scheduler.lr_scheduler.num_bad_epochs]
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._scheduler.load_state_dict(state)
        if isinstance(self._scheduler, ReduceLROnPlateauLRSchedule) and "plateau" in state:
            rate, self._scheduler.lr_scheduler.num_bad_epochs = state["plateau"]
            self._optimizer.set_lr(rate)
