"""The config of a fine-tuning run."""

import math
from typing import Any

from mert_plugin.checkpoints.format import Checkpoint
from mert_plugin.config.options.task import CLASSIFIER, FINETUNING_TASK, SUPERVISED
from mert_plugin.encoders import family_of
from mert_plugin.encoders.loading import WINDOW_SECONDS
from mert_plugin.evaluation.kinds import Kind, Segments

BATCH_CLIPS, EPOCHS, LEAST_UPDATES = 16, 10, 1000
LR_TIMES_WIDTH = 0.05  # a wider model gets a lower learning rate


def _transposition(kind: Kind) -> dict[str, Any]:
    """Transposition changes pitch and speed together. It is used only where the labels are known to follow it."""
    if kind.name == "key" or (isinstance(kind, Segments) and kind.are_chords):
        return {"transpose_semitones": 6, "whole_semitones": True, "random_eq_db": 6}
    return {"transpose_semitones": 4, "random_eq_db": 6} if kind.name == "beats" else {}


def recipe(source: Checkpoint, kind: Kind, clips: int, has_valid: bool, trained_layers: int) -> dict[str, Any]:
    """Return the fine-tuning config for a training split of `clips` clips."""
    names = family_of(source.model, source.task.sample_rate).weight_options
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
            "random_gain_db": [-18, 6],
            **_transposition(kind),
        },
        "dataset": {
            "batch_size": BATCH_CLIPS,
            "num_workers": 1,
            "disable_validation": not has_valid,
            "validate_interval_updates": 250,
        },
        "model": {
            "_name": CLASSIFIER,
            **{name: getattr(source.model, name) for name in (*names, "dropout")},
            "attention_dropout": 0.0,
            "mixture_prob": 0.0,
            "audio_cqt_loss_m": False,
            "trained_layers": trained_layers,
        },
        "criterion": {"_name": SUPERVISED},
        "optimization": {
            "max_update": max(LEAST_UPDATES, EPOCHS * math.ceil(clips / BATCH_CLIPS)),
            "lr": [LR_TIMES_WIDTH / source.model.encoder_embed_dim],
            "clip_norm": 1.0,
        },
        "lr_scheduler": {"_name": "hold_decay", "warmup_updates": 100, "decay_share": 0.6},
    }
