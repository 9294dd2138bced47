"""Fine-tuned models of every kind, with random weights in place of a training."""

import dataclasses

import torch

from mert_plugin.data.targets import Target
from mert_plugin.dsp.music import KEYS
from mert_plugin.encoders import family_of
from mert_plugin.encoders.checkpoints.format import TARGET, checkpoint_state, read_checkpoint
from mert_plugin.models.heads import HeadSetup
from mert_plugin.models.heads.tasks import BeatHead, ClassifierHead, KeyClassifierHead, SegmentHead
from tests.inference.test_export import saved

OUTPUTS = {
    "class": ["jazz", "rock", "soul"],
    "tags": ["piano", "slow", "vocal"],
    "regression": ["valence", "arousal"],
    "key": KEYS,
    "beats": ["beat", "downbeat"],
    "segments": ["C:maj", "G:maj", "N"],
}


def saved_fine_tuned(path, kind, outputs=None, **changes):
    changes.setdefault("encoder_layers", 2 if "preset" in changes else 1)
    checkpoint, outputs = read_checkpoint(saved(path, **changes)), outputs or OUTPUTS[kind]
    mean, deviation = (50.0, 10.0) if kind == "regression" else (0.0, 1.0)
    target = Target("label", kind, outputs, [mean] * len(outputs), [deviation] * len(outputs), segment_seconds=0.1)
    setup = HeadSetup(checkpoint.model, checkpoint.task, family_of(checkpoint.model, 24000), target=target)
    head = {"beats": BeatHead, "segments": SegmentHead, "key": KeyClassifierHead}.get(kind, ClassifierHead)(setup)
    weights = {name: t.clone() for name, t in checkpoint.weights.items() if not name.startswith("loss_heads.")}
    weights |= {head.prefix() + name: t + 0.01 * torch.randn_like(t) for name, t in head.state_dict().items()}
    checkpoint = dataclasses.replace(checkpoint, weights=weights, task_state={TARGET: dataclasses.asdict(target)})
    torch.save(checkpoint_state(checkpoint), path)
    return path
