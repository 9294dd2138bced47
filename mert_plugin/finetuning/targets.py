"""Write what a fine-tuning learns: its outputs, and the labels of each split."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from mert_plugin.data.corpus.targets import TARGET_FILE, Target, timed_labels_file, values_file
from mert_plugin.data.timed_labels import TimedLabels
from mert_plugin.evaluation.kinds import Beats, Segments
from mert_plugin.evaluation.table import Table
from mert_plugin.music.beats import meters_of
from mert_plugin.music.chords import transposed_chord
from mert_plugin.music.keys import transposed_key
from mert_plugin.storage.writes import whole_file, write_json


def plain_target(table: Table, outputs: list[str]) -> Target:
    return Target(table.task.name, table.kind.name, outputs, [0.0] * len(outputs), [1.0] * len(outputs))


def _clip_values(table: Table, training: Sequence[int]) -> tuple[Target, np.ndarray]:
    kind, target = table.kind, plain_target(table, list(table.kind.outputs))
    values = np.concatenate([kind.targets(row, 1) for row in range(len(table.audio))]).astype(np.float64)
    if kind.name == "regression":
        own = values[training]
        means, deviations = own.mean(axis=0), np.where(np.ptp(own, axis=0) > 0, own.std(axis=0), 1)
        target = dataclasses.replace(target, means=means.tolist(), deviations=deviations.tolist())
    elif kind.name == "key":
        higher = [kind.outputs.index(transposed_key(key, 1)) for key in kind.outputs]
        target = dataclasses.replace(target, semitone_up=higher)
    return target, ((values - target.means) / target.deviations).astype(np.float32)


def _beats(table: Table, kind: Beats, training: Sequence[int]) -> tuple[Target, list[TimedLabels]]:
    barred = [(kind.beats[row], downbeats) for row in training if (downbeats := kind.downbeats[row]) is not None]
    target = plain_target(table, ["beat", "downbeat"] if barred else ["beat"])
    return dataclasses.replace(target, meters=meters_of(barred) if barred else None), [
        {"beats": beats.tolist(), "downbeats": None if downbeats is None else downbeats.tolist()}
        for beats, downbeats in zip(kind.beats, kind.downbeats)
    ]


def segment_seconds(kind: Segments, rows: Sequence[int]) -> float:
    return float(np.median(np.diff(np.concatenate([kind.spans[row] for row in rows]))))


def _segments(table: Table, kind: Segments, training: Sequence[int]) -> tuple[Target, list[TimedLabels]]:
    """Every chord is learnt on all twelve roots."""
    shifts = range(12 if kind.are_chords else 1)
    outputs = sorted({moved for name in kind.outputs for shift in shifts if (moved := transposed_chord(name, shift))})
    places = {name: place for place, name in enumerate(outputs)}
    target = dataclasses.replace(
        plain_target(table, outputs),
        semitone_up=[places.get(transposed_chord(name, 1) or "", -1) for name in outputs] if kind.are_chords else None,
        segment_seconds=segment_seconds(kind, training),
    )
    renumbered = np.array([*(places[name] for name in kind.outputs), -1])
    return target, [
        {"spans": spans.tolist(), "labels": renumbered[labels].tolist()}
        for spans, labels in zip(kind.spans, kind.labels)
    ]


def write_targets(table: Table, splits: Mapping[str, Sequence[int]], data: Path) -> None:
    """`splits` has the rows of each split. The target's own file comes last, and marks the corpus as complete."""
    kind, training = table.kind, splits["train"]
    if isinstance(kind, Beats | Segments):
        target, labels = _beats(table, kind, training) if isinstance(kind, Beats) else _segments(table, kind, training)
        for split, rows in splits.items():
            write_json(timed_labels_file(data, split), [labels[row] for row in rows])
    else:
        target, values = _clip_values(table, training)
        for split, rows in splits.items():
            with whole_file(values_file(data, split)) as out:
                np.save(out, values[rows])
    write_json(data / TARGET_FILE, dataclasses.asdict(target))
