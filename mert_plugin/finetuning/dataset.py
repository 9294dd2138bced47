"""A table as a corpus: a copy of its audio at the model's rate, manifests, and each row's target."""

import dataclasses
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import soundfile
from tqdm import tqdm

from mert_plugin.data.manifest import write_manifest
from mert_plugin.downstream.head import TARGET_FILE, VALUES_FILE, Target
from mert_plugin.evaluation.folds import Folds
from mert_plugin.evaluation.table import Table
from mert_plugin.files import whole_file, write_json
from mert_plugin.prepare.decode import DecodeError, decode
from mert_plugin.prepare.workers import in_threads
from mert_plugin.processes import usable_cores


def with_splits(table: Table, folds: Folds) -> Table:
    """Without a split column, the first of the evaluation's folds is held out."""
    if table.splits is not None:
        return table
    held_out = set(folds.outer[0][1].tolist())
    return dataclasses.replace(
        table, splits=["test" if row in held_out else "train" for row in range(len(table.audio))]
    )


def clip_file(data: Path, row: int) -> Path:
    return data / "audio" / f"{row}.flac"


def _copy(table: Table, row: int, file: Path, rate_hz: int, least_samples: int) -> int:
    def write(blocks: Iterator[np.ndarray]) -> None:
        with (
            whole_file(file, sync=False) as out,
            soundfile.SoundFile(out, "w", rate_hz, 1, "PCM_24", format="FLAC") as flac,
        ):
            for block in blocks:
                flac.write(block.clip(-1, 1))
            flac.write(np.zeros(max(0, least_samples - flac.frames), np.float32))

    try:
        if not file.exists():
            decode(table.audio[row], rate_hz, write)
    except DecodeError as error:
        raise table.cells[row].error(f"{table.audio[row]} is {error}. Mend the file, or remove its row.") from None
    return int(soundfile.info(file).frames)


def write_dataset(table: Table, data: Path, rate_hz: int, least_samples: int) -> None:
    """`table` has splits. A clip is padded with silence to `least_samples`."""
    assert table.splits is not None
    rows, kind = range(len(table.audio)), table.kind
    clip_file(data, 0).parent.mkdir(parents=True, exist_ok=True)
    copies = in_threads(
        lambda row: _copy(table, row, clip_file(data, row), rate_hz, least_samples), rows, usable_cores()
    )
    lengths = list(tqdm(copies, "Copying", len(rows), unit="file", delay=2, disable=None))
    for split in set(table.splits):
        own = [(clip_file(data, row).name, lengths[row]) for row in rows if table.splits[row] == split]
        write_manifest(data / f"{split}.tsv", "audio", own)

    values = np.concatenate([kind.targets(row, 1) for row in rows]).astype(np.float64)
    means, deviations = np.zeros(len(kind.outputs)), np.ones(len(kind.outputs))
    if kind.name == "regression":
        taught = values[np.array(table.splits) == "train"]
        means, deviations = taught.mean(axis=0), np.where(np.ptp(taught, axis=0) > 0, taught.std(axis=0), 1)
    with whole_file(data / VALUES_FILE) as out:
        np.save(out, ((values - means) / deviations).astype(np.float32))
    target = Target(table.task.name, kind.name, list(kind.outputs), means.tolist(), deviations.tolist())
    write_json(data / TARGET_FILE, dataclasses.asdict(target))
