"""The fingerprints of a suite's audio, with which `mert prepare --exclude` keeps that audio out of a corpus."""

from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from tqdm import tqdm

from mert_plugin.core.errors import UserError
from mert_plugin.core.files import cache_folder, file_digest, whole_file
from mert_plugin.core.parallel import in_threads
from mert_plugin.core.processes import usable_cores
from mert_plugin.dsp.decoding import DecodeError, decode
from mert_plugin.dsp.fingerprints import RATE_HZ, VERSION, Fingerprint, fingerprint_of
from mert_plugin.evaluation.clips import unreadable
from mert_plugin.evaluation.sheets import Cell, Sheet, each, refuse
from mert_plugin.evaluation.suites import Task, read_suite
from mert_plugin.prepare.library import find_audio


class SuiteClip(NamedTuple):
    name: str  # the path of its file
    fingerprint: Fingerprint
    file_digest: str


def _audio_cells(task: Task) -> list[Cell]:
    if task.table.is_dir():  # of class folders
        return [Cell(str(path), task.table, 0) for path in find_audio(task.table)]
    sheet = Sheet(task.table, task.targets, encoding=task.encoding)
    return [cell for cell in sheet.column(sheet.key) if cell.text]


def _read_clip(cell: Cell, path: Path) -> SuiteClip | UserError:
    """Fingerprint a file, or take its fingerprint from the cache. An error is returned, so that all can be listed."""
    file = file_digest(path)
    cached = cache_folder() / "fingerprints" / str(VERSION) / file[:2] / file
    with suppress(OSError, ValueError):
        return SuiteClip(str(path), Fingerprint.from_bytes(cached.read_bytes()), file)
    try:
        fingerprint = decode(path, RATE_HZ, lambda blocks: fingerprint_of(blocks, RATE_HZ))
    except DecodeError as error:
        return unreadable(cell, path, error)
    cached.parent.mkdir(parents=True, exist_ok=True)
    with whole_file(cached, sync=False) as out:
        out.write(fingerprint.to_bytes())
    return SuiteClip(str(path), fingerprint, file)


def suite_clips(suite: Path) -> list[SuiteClip]:
    """Every file that a suite's tables name, in any split. A file counts whole, even if its rows are excerpts."""
    cells = list(dict.fromkeys(cell for own in each(_audio_cells, read_suite(suite)) for cell in own))
    by_path = dict(zip(each(Cell.path, cells), cells))
    results = in_threads(lambda path: _read_clip(by_path[path], path), by_path, usable_cores())
    read = list(tqdm(results, "Fingerprinting the suite", len(by_path), unit="file", delay=2, disable=None))
    refuse(result for result in read if isinstance(result, UserError))
    return [result for result in read if isinstance(result, SuiteClip)]
