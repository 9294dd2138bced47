"""The heads of fine-tuning: for a whole clip, for its key, for beats and for segments."""

import torch

from mert_plugin.checkpoints.format import PROBE, TARGET, Checkpoint
from mert_plugin.data.corpus.targets import Target
from mert_plugin.encoders import family_of
from mert_plugin.models.heads.base import HeadSetup
from mert_plugin.models.heads.tasks.base import TaskHead
from mert_plugin.models.heads.tasks.classifier import ClassifierHead
from mert_plugin.models.heads.tasks.key import KeyClassifierHead
from mert_plugin.models.heads.tasks.probe import probe_head
from mert_plugin.models.heads.tasks.timed import BeatHead, SegmentHead, TimedHead

__all__ = ["BeatHead", "ClassifierHead", "KeyClassifierHead", "SegmentHead", "TaskHead", "TimedHead", "head_of"]


def head_of(checkpoint: Checkpoint) -> TaskHead | None:
    """Return the head of a fine-tuned model, in eval mode, or None for any other model."""
    if not (stored := checkpoint.task_state.get(TARGET)):
        return None
    family = family_of(checkpoint.model, checkpoint.task.sample_rate)
    setup = HeadSetup(checkpoint.model, checkpoint.task, family, target=Target(**stored))
    with torch.random.fork_rng(devices=[]):
        head: TaskHead
        if shape := checkpoint.task_state.get(PROBE):
            head = probe_head(setup, shape)
        else:
            head = next(k for k in (ClassifierHead, KeyClassifierHead, BeatHead, SegmentHead) if k.is_enabled(setup))(
                setup
            )
    if not shape and head.prefix() + "layer_weights" not in checkpoint.weights:
        return None
    head.load_state_dict({name: checkpoint.weights[head.prefix() + name] for name in head.state_dict()})
    return head.requires_grad_(False).eval()
