"""Detects faults that would silently waste a run: unreadable clips, divergence, collapse and lack of memory."""

import logging
import statistics
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any

from mert_plugin.config.task import TaskOptions
from mert_plugin.core.errors import UserError, listed
from mert_plugin.models.heads.labels import counts_by_label_set

logger = logging.getLogger(__name__)

LEAST_CLIPS = 200  # the share of failed clips is judged as if at least this many had been read
MOST_OUT_OF_MEMORY, OUT_OF_MEMORY_WINDOW = 3, 100
SPIKE_FACTOR, SPIKE_WINDOW, SPIKE_RUN = 10, 50, 5
COLLAPSE_UPDATES = 200
_ROLL_BACK = (
    "roll back to an earlier checkpoint with --resume-from (checkpoint.continue_once) and a lower optimization.lr."
)


class TrainingFault(UserError):
    """An error that all ranks hit at the same update, with the weights intact. The run saves before it exits."""


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or "out of memory" in str(error) or "can't allocate memory" in str(error)


class Health:
    """Checks each update's statistics. They are summed over all ranks, so all ranks reach the same decision."""

    def __init__(self, options: TaskOptions, max_tokens: int | None, logs_warnings: bool = True) -> None:
        self._options, self._max_tokens = options, max_tokens
        self._warn: Any = logger.warning if logs_warnings else logger.debug
        self._clips = self._failed_clips = self._skipped_in_a_row = 0
        self._out_of_memory: list[int] = []
        self._norms: deque[float] = deque(maxlen=SPIKE_WINDOW)
        self._jumps: deque[bool] = deque(maxlen=SPIKE_RUN)
        self._warned_at = -SPIKE_WINDOW
        self._is_pretraining = bool(options.label_names)
        self._collapsed_for = dict.fromkeys(options.label_names, 0)

    def clips_read(self, clips: int, failed: int) -> None:
        self._clips += clips + failed
        self._failed_clips += failed

    def check_clips(self) -> None:
        if self._failed_clips > self._options.max_failed_share * max(self._clips, LEAST_CLIPS):
            raise TrainingFault(
                f"{self._failed_clips} of {self._clips} clips failed to load, more than task.max_failed_share="
                f"{self._options.max_failed_share}. The log names them. Fix or remove them; `mert check DATA` helps."
            )

    def out_of_memory(self, update: int, can_skip: bool) -> None:
        self._out_of_memory = [seen for seen in self._out_of_memory if seen > update - OUT_OF_MEMORY_WINDOW] + [update]
        if not can_skip or len(self._out_of_memory) >= MOST_OUT_OF_MEMORY:
            raise UserError(
                f"Out of memory at update {update}. Lower dataset.max_tokens (now {self._max_tokens}) and raise "
                "optimization.update_freq to match, or set model.checkpoint_activations=true."
            )
        self._warn("Out of memory at update %d with dataset.max_tokens=%s; skipping it.", update, self._max_tokens)

    def not_finite(self, update: int, clips: Sequence[str]) -> None:
        self._skipped_in_a_row += 1
        self._warn("Skipping update %d: its loss or gradient is not finite. Clips: %s", update, listed(clips, 64))
        if self._skipped_in_a_row >= self._options.max_skipped_updates:
            raise UserError(
                f"The loss or gradient was not finite {self._skipped_in_a_row} times in a row at update {update}. "
                "Those updates were skipped, so the weights are intact. Check the clips that the log names, or "
                + (_ROLL_BACK if self._is_pretraining else "start again in a new --out with a lower optimization.lr.")
            )

    def updated(self, update: int, gradient_norm: float, sums: Mapping[str, float]) -> None:
        self._skipped_in_a_row = 0
        usual = statistics.median(self._norms) if len(self._norms) >= SPIKE_WINDOW // 5 else 0
        self._jumps.append(0 < SPIKE_FACTOR * usual < gradient_norm)
        # A single spike is normal: one odd batch, such as a silent one, or a hard fine-tuning example causes it.
        if self._is_pretraining and 2 * sum(self._jumps) > SPIKE_RUN and update >= self._warned_at + SPIKE_WINDOW:
            self._warned_at = update
            self._warn(
                "The gradient norm jumped to %.3g at update %d, from about %.3g. If the loss rises too, %s",
                *(gradient_norm, update, usual, _ROLL_BACK),
            )
        self._norms.append(gradient_norm)
        for name, count in counts_by_label_set(sums, "m").items():
            if not count:
                continue
            predicted, true = (sums[f"top_{kind}_m/{name}"] / count for kind in ("predicted", "target"))
            self._collapsed_for[name] = self._collapsed_for[name] + 1 if predicted > 0.9 and true < 0.7 else 0
            if self._collapsed_for[name] % (10 * COLLAPSE_UPDATES) == COLLAPSE_UPDATES:
                self._warn(
                    "The predictions for %s have collapsed: for %d updates one label has been predicted for over "
                    "90%% of the frames, though the commonest true label covers %.0f%%. If the warm-up is over, "
                    "lower optimization.lr.",
                    *(name, self._collapsed_for[name], 100 * true),
                )
