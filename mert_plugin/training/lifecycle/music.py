"""Know a run's data by its content, so that a restart notices other music at the same path or URL."""

import functools
import hashlib
import logging
import math
from typing import Any, TypedDict

import numpy as np

from mert_plugin.config.run import RunConfig, shard_names
from mert_plugin.data.corpus.mixture import Mixture
from mert_plugin.data.corpus.splits import in_chunks
from mert_plugin.training.validation.loop import SCORE_PREFIX

logger = logging.getLogger(__name__)

_SAMPLED_CLIPS = 256  # other audio of exactly the same lengths goes unnoticed only in about 1% of the clips or fewer


class Contents(TypedDict):
    """The music of a split. It depends neither on paths and file names, nor on whether the corpus is packed."""

    name: str
    clips: int
    hours: float
    lengths: str  # a digest of the lengths of all clips
    audio: list[str | None]  # a digest of each sampled clip; None for one that could not be read


def _contents(mixture: Mixture, name: str, shards: list[str]) -> Contents:
    lengths, clips, hours, audio = hashlib.sha256(), 0, 0.0, []
    for corpus, own_name in map(mixture.owner, shards):
        split = corpus.split(own_name)
        for part in in_chunks(len(split.rows)):
            lengths.update(split.manifest.samples[split.rows[part]].astype(np.int64).tobytes())
        clips, hours = clips + len(split.rows), hours + split.hours
        audio += split.sampled_digests(math.ceil(_SAMPLED_CLIPS / len(shards)))
    return {"name": name, "clips": clips, "hours": hours, "lengths": lengths.hexdigest()[:16], "audio": audio}


def music_of(run: RunConfig, mixture: Mixture) -> dict[str, list[Contents]]:
    """The training music of each corpus, and the music of each validation split."""
    contents, first = functools.partial(_contents, mixture), run.dataset.train_subset
    training = [contents(first, shard_names(first, run.task.sharding_data))]
    return {
        "training": [*training, *(contents(name, [name]) for name in run.task.other_splits("train"))],
        "validation": [contents(name, [name]) for name in run.valid_splits],
    }


def _change(then: Contents, now: Contents) -> str | None:
    if then["lengths"] != now["lengths"]:
        sizes = (f"{each['clips']:,} clips ({each['hours']:,.2f} hours)" for each in (then, now))
        return "it had {}, and now has {}".format(*sizes)
    pairs = [pair for pair in zip(then["audio"], now["audio"]) if all(pair)]
    changed = sum(old != new for old, new in pairs)
    return (
        f"its clips are as long as before, but {changed} of {len(pairs)} that were compared sound different"
        if changed
        else None
    )


class Music:
    """The part of a run's state that records its music. Loading an earlier state logs what has changed since."""

    def __init__(self, run: RunConfig, splits: dict[str, list[Contents]], suite: str | None, logs: bool) -> None:
        """`splits` comes from `music_of`, and `suite` is a digest of the tasks of `task.evaluate`."""
        self._state: dict[str, Any] = {**splits, "suite": suite}
        self._ranks_by_suite = run.checkpoint.best_checkpoint_metric.startswith(SCORE_PREFIX)
        self._warn: Any = logger.warning if logs else logger.debug
        self.outdates_scores = False  # whether the checkpoints were ranked on other music

    def state_dict(self) -> dict[str, Any]:
        return self._state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._state = {key: value or state[key] for key, value in self._state.items()}  # validation may be off for now
        for use in ("training", "validation"):
            then, now = state[use], self._state[use]
            if then and len(then) != len(now):
                self._warn("The run had %d %s splits, and now has %d.", len(then), use, len(now))
            for index, (old, new) in enumerate(zip(then, now)):
                if change := _change(old, new):
                    self._warn("The %s music in the split %s has changed: %s.", use, new["name"], change)
                    self.outdates_scores |= (use, index) == ("validation", 0) and not self._ranks_by_suite
        if state["suite"] not in (None, self._state["suite"]):
            self._warn("The audio or the labels of task.evaluate have changed.")
            self.outdates_scores |= self._ranks_by_suite
