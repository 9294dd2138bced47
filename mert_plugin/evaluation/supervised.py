"""From a table to a model that predicts: the corpus of a fine-tuning, and a saved probe."""

import dataclasses
import io
from collections.abc import Mapping, Sequence
from contextlib import closing
from pathlib import Path

import numpy as np
import soundfile
import torch
from scipy import optimize, special
from tqdm import tqdm

from mert_plugin.config.task import TaskOptions
from mert_plugin.core.errors import UserError
from mert_plugin.core.files import open_text, whole_file, write_json
from mert_plugin.core.parallel import in_threads
from mert_plugin.core.processes import usable_cores
from mert_plugin.data.targets import TARGET_FILE, Target, TimedLabels, timed_labels_file, values_file
from mert_plugin.data.unpacked import write_manifest
from mert_plugin.dsp.chords import transposed_chord
from mert_plugin.dsp.music import meters_of, transposed_key
from mert_plugin.encoders import family_of
from mert_plugin.encoders.checkpoints.format import LINEAGE, PROBE, TARGET, Checkpoint, lineage_of
from mert_plugin.encoders.loading import OpenModel, encoder_of, subclass_name
from mert_plugin.evaluation.clips import DecodedAudio
from mert_plugin.evaluation.folds import Folds
from mert_plugin.evaluation.kinds import Beats, Segments
from mert_plugin.evaluation.run import TaskResults
from mert_plugin.evaluation.scoring import Network
from mert_plugin.evaluation.sheets import each, refuse
from mert_plugin.evaluation.table import UNUSED, Table, rows_by_clip
from mert_plugin.inference.export.model_card import Score
from mert_plugin.models.heads import HeadSetup
from mert_plugin.models.heads.tasks import probe_head

# What a fine-tuning learns: its outputs, and the labels of each split.


def _plain_target(table: Table, outputs: list[str]) -> Target:
    return Target(table.task.name, table.kind.name, outputs, [0.0] * len(outputs), [1.0] * len(outputs))


def _clip_values(table: Table, training: Sequence[int]) -> tuple[Target, np.ndarray]:
    kind, target = table.kind, _plain_target(table, list(table.kind.outputs))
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
    target = _plain_target(table, ["beat", "downbeat"] if barred else ["beat"])
    return dataclasses.replace(target, meters=meters_of(barred) if barred else None), [
        {"beats": beats.tolist(), "downbeats": None if downbeats is None else downbeats.tolist()}
        for beats, downbeats in zip(kind.beats, kind.downbeats)
    ]


def _segment_seconds(kind: Segments, rows: Sequence[int]) -> float:
    return float(np.median(np.diff(np.concatenate([kind.spans[row] for row in rows]))))


def _segments(table: Table, kind: Segments, training: Sequence[int]) -> tuple[Target, list[TimedLabels]]:
    """Every chord is learnt on all twelve roots."""
    shifts = range(12 if kind.are_chords else 1)
    outputs = sorted({moved for name in kind.outputs for shift in shifts if (moved := transposed_chord(name, shift))})
    places = {name: place for place, name in enumerate(outputs)}
    target = dataclasses.replace(
        _plain_target(table, outputs),
        semitone_up=[places.get(transposed_chord(name, 1) or "", -1) for name in outputs] if kind.are_chords else None,
        segment_seconds=_segment_seconds(kind, training),
    )
    renumbered = np.array([*(places[name] for name in kind.outputs), -1])
    return target, [
        {"spans": spans.tolist(), "labels": renumbered[labels].tolist()}
        for spans, labels in zip(kind.spans, kind.labels)
    ]


def _write_targets(table: Table, splits: Mapping[str, Sequence[int]], data: Path) -> None:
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


# A table as a corpus: its audio at the model's sample rate, manifests, and each row's target.


def with_splits(table: Table, folds: Folds) -> Table:
    """Give each row its split, or `UNUSED` if it is left out. Without a split column, the first fold is held out."""
    held_out, rows = set[int](), range(len(table.audio))
    for _, fold in folds.outer:  # a score takes two rows
        held_out |= set(fold.tolist() if len(held_out) < 2 else ())
    if table.splits is None and len(held_out) + len(folds.left_out) == len(rows):
        raise UserError(f"{table.task.table} has too few rows to train on some and hold others out. Add rows.")
    splits = table.splits or ["test" if row in held_out else "train" for row in rows]
    return dataclasses.replace(table, splits=[UNUSED if row in folds.left_out else splits[row] for row in rows])


def with_stored_splits(table: Table, data: Path) -> Table | None:
    """Give each row the split that it has in the corpus `data`. Return None if that corpus is not complete yet."""
    if not (data / TARGET_FILE).is_file():
        return None
    splits: dict[str, str] = {}
    for split in (split for split in ("train", "valid", "test") if (data / f"{split}.tsv").is_file()):
        with open_text(data / f"{split}.tsv") as manifest:
            splits |= {line.partition("\t")[0]: split for line in manifest}
    names = (clip_file(data, row).name for row in range(len(table.audio)))
    return dataclasses.replace(table, splits=[splits.get(name, UNUSED) for name in names])


def clip_file(data: Path, row: int) -> Path:
    return data / "audio" / f"{row}.flac"


def _copy(table: Table, rows: Sequence[int], data: Path, rate_hz: int, least_samples: int) -> UserError | None:
    """Copy the clips of `rows`, which share one audio file, decoding it once. Return the error, if any."""

    def write(recording: DecodedAudio, row: int) -> None:
        blocks = recording.blocks(table.cells[row], table.span(row))
        encoded = io.BytesIO()  # libsndfile does not report a failed write
        with soundfile.SoundFile(encoded, "w", rate_hz, 1, "PCM_24", format="FLAC") as flac:
            for block in blocks:
                flac.write(block.clip(-1, 1))
            flac.write(np.zeros(max(0, least_samples - flac.frames), np.float32))
        with whole_file(clip_file(data, row), sync=False) as out:
            out.write(encoded.getbuffer())

    try:
        if lacking := [row for row in rows if not clip_file(data, row).exists()]:
            with closing(DecodedAudio(table.cells[rows[0]], table.audio[rows[0]], rate_hz)) as recording:
                each(lambda row: write(recording, row), lacking)
    except UserError as error:
        return error
    return None


def write_dataset(table: Table, data: Path, rate_hz: int, least_samples: int) -> None:
    """Write the corpus for a table that has splits. Short clips are padded with silence to `least_samples`."""
    assert table.splits is not None
    clip_file(data, 0).parent.mkdir(parents=True, exist_ok=True)
    used = [row for row, split in enumerate(table.splits) if split != UNUSED]
    files = [[used[place] for place in own] for own in rows_by_clip([table.audio[row] for row in used])]
    errors = in_threads(lambda own: _copy(table, own, data, rate_hz, least_samples), files, usable_cores())
    refuse(filter(None, tqdm(errors, "Copying", len(files), unit="file", delay=2, disable=None)))
    lengths = {row: int(soundfile.info(clip_file(data, row)).frames) for row in used}
    splits = {split: [row for row in used if table.splits[row] == split] for split in set(table.splits) - {UNUSED}}
    for split, own in splits.items():
        write_manifest(data / f"{split}.tsv", "audio", [(clip_file(data, row).name, lengths[row]) for row in own])
    _write_targets(table, splits, data)


# A fitted probe and its frozen encoder, as a model that predicts.

_STEEPNESS = (0.05, 50.0)  # the bounds of the factor on a probe's outputs; without any errors it would be infinite


def require_saveable(model: OpenModel) -> Checkpoint:
    if not isinstance(model, Checkpoint) or subclass_name(model):
        raise UserError(
            f"{model.source} is not a plain MERT, MuQ or HuBERT encoder, so its probe cannot be saved as a model. "
            "Leave out --out; or, for a model of your own, probe its export."
        )
    return model


def _calibration(loss: str, targets: np.ndarray, outputs: np.ndarray) -> tuple[float, float]:
    """Return the factor and the offset that turn held-out outputs into the best logits. Their order is unchanged."""

    def cross_entropy(line: np.ndarray) -> float:
        logits = line[0] * outputs + line[1]
        if loss == "flags":
            return float(np.mean(np.logaddexp(0, logits) - targets * logits))
        return -float((targets * special.log_softmax(logits, axis=1)).sum(axis=1).mean())

    factor, offset = optimize.minimize(cross_entropy, [1.0, 0.0], bounds=[_STEEPNESS, (None, None)]).x
    return factor, offset


def with_probe(
    model: Checkpoint, outcome: TaskResults, network: Network, targets: np.ndarray, outputs: np.ndarray
) -> Checkpoint:
    """`targets` and `outputs` are those of held-out samples."""
    table, kind, (result,) = outcome.table, outcome.table.kind, outcome.models.values()
    target, (*hidden, (weight, bias)) = _plain_target(table, list(kind.outputs)), network.layers
    if isinstance(kind, Segments):
        target = dataclasses.replace(target, segment_seconds=_segment_seconds(kind, range(len(table.audio))))
    if kind.name not in ("regression", "beats") and not network.has_sigmoid:
        factor, offset = _calibration(kind.loss, targets, outputs)
        weight, bias = factor * weight, factor * bias + offset
    shape = {
        "layer": result.layer,
        "hidden": len(weight) if hidden else 0,
        "rate_hz": kind.rate_hz,
        "context": kind.context,
        "score": f"{kind.metric} on {len(outcome.folds.scored):,} rows, by {outcome.folds.description}, is "
        f"{Score(result.score, *result.interval)}",
    }
    task = TaskOptions(labels=[], sample_rate=model.task.sample_rate, normalize=model.task.normalize)
    head = probe_head(HeadSetup(model.model, task, family_of(model.model, task.sample_rate), target=target), shape)
    arrays = {"mean": network.mean, "floor": np.quantile(outputs, 0.25)}
    for name, (matrix, vector) in zip(("first", "rest.1"), [*hidden, (weight, bias)]):
        arrays |= {f"{name}.weight": matrix.T, f"{name}.bias": vector}
    weights = {head.prefix() + name: torch.tensor(arrays[name], dtype=torch.float32) for name in head.state_dict()}
    return Checkpoint(
        f"{model.source} with a probe of {target.name} in {table.task.table}",
        *(model.model, task, encoder_of(model).state_dict() | weights),
        task_state={TARGET: dataclasses.asdict(target), PROBE: shape},
        attachments={LINEAGE: lineage_of(model)},
    )
