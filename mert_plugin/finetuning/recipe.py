"""The config of a fine-tuning run."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from mert_plugin.checkpoints.format import Checkpoint
from mert_plugin.config.options.task import CLASSIFIER, FINETUNING_TASK, SUPERVISED
from mert_plugin.config.windows import WINDOW_SECONDS
from mert_plugin.encoders import family_of
from mert_plugin.evaluation.kinds import Kind, Segments

EPOCHS = 10
CLIP_SCHEDULE, FRAME_SCHEDULE = (16, 1000), (8, 600)  # the clips in a batch, and the least number of updates
LR_TIMES_WIDTH = 0.05  # a wider model gets a lower learning rate


def _transposition(kind: Kind) -> dict[str, Any]:
    """Transposition changes pitch and speed together. It is used only where the labels are known to follow it."""
    if kind.name == "key" or (isinstance(kind, Segments) and kind.are_chords):
        return {"transpose_semitones": 6, "whole_semitones": True, "random_eq_db": 6}
    return {"transpose_semitones": 4, "random_eq_db": 6} if kind.name == "beats" else {}


class Trained(NamedTuple):
    """Which weights a fine-tuning changes."""

    layers: int = -1  # how many top layers; -1 is the whole encoder
    lora_rank: int = 0


def recipe(
    source: Checkpoint, kind: Kind, splits: Sequence[str], trained: Trained, updates: int | None = None
) -> dict[str, Any]:
    """Return the fine-tuning config for rows in these `splits`. A user may have chosen the `updates`."""
    names = family_of(source.model, source.task.sample_rate).weight_options
    # A loss at every frame learns more from each clip. The key's head has one too.
    batch_clips, least_updates = FRAME_SCHEDULE if kind.rate_hz or kind.name == "key" else CLIP_SCHEDULE
    warmup_updates = min(least_updates, updates or least_updates) // 10
    return {
        "extends": "base",
        "distributed_training": {"distributed_world_size": 1, "nprocs_per_node": 1},
        "task": {
            "_name": FINETUNING_TASK,
            "labels": [],
            "sample_rate": source.task.sample_rate,
            "normalize": source.task.normalize,
            "max_sample_size": round(WINDOW_SECONDS * source.task.sample_rate),
            "min_sample_size": 0,
            "pad_audio": True,
            "precision": "fastest",
            "random_gain_db": [-18, 6],
            **_transposition(kind),
        },
        "dataset": {
            "batch_size": batch_clips,
            "num_workers": 1,
            "disable_validation": "valid" not in splits,
            "validate_interval_updates": 250,
        },
        "model": {
            "_name": CLASSIFIER,
            **{name: getattr(source.model, name) for name in (*names, "dropout")},
            "attention_dropout": 0.0,
            "mixture_prob": 0.0,
            "audio_cqt_loss_m": False,
            "trained_layers": trained.layers,
            "lora_rank": trained.lora_rank,
        },
        "criterion": {"_name": SUPERVISED},
        "optimization": {
            "max_update": max(least_updates, EPOCHS * math.ceil(splits.count("train") / batch_clips)),
            "lr": [LR_TIMES_WIDTH / source.model.encoder_embed_dim],
            "clip_norm": 1.0,
        },
        "lr_scheduler": {"_name": "hold_decay", "warmup_updates": warmup_updates, "decay_share": 0.6},
    }
