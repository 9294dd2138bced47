"""Convert a table to a corpus: its audio at the model's sample rate, manifests, and each row's target."""

import dataclasses
import io
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

import numpy as np
import soundfile
from tqdm import tqdm

from mert_plugin.data.corpus.manifest import write_manifest
from mert_plugin.data.corpus.targets import TARGET_FILE
from mert_plugin.errors import UserError
from mert_plugin.evaluation.folds import Folds
from mert_plugin.evaluation.labels import rows_by_clip
from mert_plugin.evaluation.table import UNUSED, Table
from mert_plugin.finetuning.targets import write_targets
from mert_plugin.runtime.parallel import in_threads
from mert_plugin.runtime.processes import usable_cores
from mert_plugin.storage.text import open_text
from mert_plugin.storage.writes import whole_file
from mert_plugin.tables.clips import Recording
from mert_plugin.tables.faults import each, refuse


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

    def write(recording: Recording, row: int) -> None:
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
            with closing(Recording(table.cells[rows[0]], table.audio[rows[0]], rate_hz)) as recording:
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
    write_targets(table, splits, data)
