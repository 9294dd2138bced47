"""From a music folder to segments, manifests and a report."""

import csv
import io
import logging
import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from tqdm import tqdm

from mert_plugin.data.layout import Layout, shard_names
from mert_plugin.data.manifest import write_manifest
from mert_plugin.errors import UserError, listed
from mert_plugin.files import locked, read_json, write_json, write_text
from mert_plugin.prepare.decode import find_audio
from mert_plugin.prepare.splits import assign_splits
from mert_plugin.prepare.tracks import AUDIO_FOLDER, Cutter, Cutting, Track
from mert_plugin.prepare.workers import Share, in_threads

logger = logging.getLogger(__name__)

CORPUS_FORMAT = 1
RECORD = "corpus.json"
REPORT = "left_out.csv"
LONGEST_SEGMENT_SECONDS = 3600


def lock_file(data: Path, name: str) -> Path:
    (data / ".locks").mkdir(exist_ok=True)
    return data / ".locks" / name


def read_record(data: Path) -> dict[str, Any]:
    """What `mert prepare` has stored about a corpus; empty for a new one, or one from another tool."""
    record = dict(read_json(data / RECORD)) if (data / RECORD).is_file() else {}
    if record.get("format", 0) > CORPUS_FORMAT:
        raise UserError(f"{data / RECORD} has a format newer than this release's. Upgrade mert_plugin.")
    return record


@dataclass(frozen=True)
class Wishes:
    """None keeps what the corpus was made with, or the default."""

    segment_seconds: float | None = None
    min_seconds: float | None = None
    shards: int | None = None


def build_corpus(music: Path, data: Path, wishes: Wishes, share: Share) -> list[Track] | None:
    """All tracks, once every rank's are cut; None if some rank has yet to start, which will then finish the corpus."""
    if not music.is_dir():
        raise UserError(f"{music} is not a folder. Give the folder that holds the music.")
    if data.resolve().is_relative_to(music.resolve()) or music.resolve().is_relative_to(data.resolve() / AUDIO_FOLDER):
        raise UserError(f"{data} and {music} overlap, and the music folder is never changed. Put DATA elsewhere.")
    unlisted: list[OSError] = []
    found = find_audio(music, unlisted.append)
    corpora = _corpus_audio_folders(music, found)
    sources, passed_over = _each_file_once(music, [path for path in found if corpora.isdisjoint(path.parents)])
    passed_over += [(os.path.relpath(folder, music), "the segments of a corpus") for folder in sorted(corpora)]
    passed_over += [(os.path.relpath(e.filename, music), f"unreadable: {e.strerror}") for e in unlisted]
    if corpora and not sources:
        raise UserError(f"{music} holds a corpus and no other music. Give the music first, then DATA.")
    if not sources:
        raise UserError(f"{music} holds no audio files (WAV, FLAC, MP3, Ogg, Opus, AIFF, M4A). Check the path.")
    cutting, shards = _settings(music, data, wishes, sources)
    cutter, mine = Cutter(music, data, cutting), sources[share.rank :: share.ranks]
    with locked(lock_file(data, f"audio-{share.rank}")):
        cut = list(tqdm(in_threads(cutter.cut, mine, share.threads), "Cutting", len(mine), unit="track", mininterval=1))
    if share.ranks > 1:
        for rank in range(share.ranks):
            with locked(lock_file(data, f"audio-{rank}")):  # waits for a rank that is at work
                pass
        cut = [track for track in in_threads(cutter.done, sources, share.threads) if track is not None]
        if len(cut) < len(sources):
            return None
    with locked(lock_file(data, "corpus")):
        _write_report(data, cut, passed_over)
        _write_manifests(data, cut, shards)
    return cut


def _corpus_audio_folders(music: Path, found: list[Path]) -> set[Path]:
    """Those of the corpora in `music`. Their segments would repeat tracks, and cross the split."""
    folders = {folder for parent in {path.parent for path in found} for folder in (parent, *parent.parents)}
    return {
        folder
        for folder in folders
        if folder.name == AUDIO_FOLDER and folder.parent.is_relative_to(music) and (folder.parent / RECORD).is_file()
    }


def _each_file_once(music: Path, found: list[Path]) -> tuple[list[str], list[tuple[str, str]]]:
    """The sources, and report rows for the links that lead to one of them again."""
    sources: dict[str, str] = {}
    repeats = []
    for path in sorted(found, key=Path.is_symlink):
        source = path.relative_to(music).as_posix()
        if (first := sources.setdefault(os.path.realpath(path), source)) != source:
            repeats.append((source, f"a link to {first}"))
    return sorted(sources.values()), repeats


def _settings(music: Path, data: Path, wishes: Wishes, sources: list[str]) -> tuple[Cutting, int]:
    record = read_record(data)
    if not record and Layout(data, data).splits_found():
        raise UserError(
            f"{data} holds manifests that `mert prepare` did not write, and it will not overwrite them. "
            "Choose another folder; or, to label that corpus, leave out AUDIO_DIR."
        )
    theirs = [] if record else [path for path in find_audio(data) if not path.is_relative_to(music)]
    if theirs and not read_record(data):  # again, since another rank may have begun the corpus
        raise UserError(
            f"{data} holds audio ({theirs[0].name}) and is no corpus. Give the music first, then a new folder as DATA."
        )
    if record.get("music", str(music)) != str(music) and (gone := sorted(set(record["splits"]) - set(sources))):
        raise UserError(
            f"{data} was made from {record['music']}, and {music} lacks its tracks ({listed(gone, 3)}). "
            "Add new music, or a link to it, to the first folder; or choose another DATA."
        )
    given = {name: value for name, value in asdict(wishes).items() if value is not None and name != "shards"}
    settings = {**asdict(Cutting()), **record.get("cutting", {}), **given}
    if wishes.min_seconds is None:
        settings["min_seconds"] = min(settings["min_seconds"], settings["segment_seconds"])
    cutting = Cutting(**settings)
    if not 0.1 <= cutting.segment_seconds <= LONGEST_SEGMENT_SECONDS:
        raise UserError(f"--segment must be between 0.1 and {LONGEST_SEGMENT_SECONDS} seconds.")
    if not 0 <= cutting.min_seconds <= cutting.segment_seconds:
        raise UserError(f"--min-seconds must be between 0 and --segment, which is {cutting.segment_seconds:g}.")
    shards = record.get("shards", 0) if wishes.shards is None else wishes.shards
    if shards < 0:
        raise UserError("--shards must be 0, for none, or more.")
    data.mkdir(parents=True, exist_ok=True)
    with locked(lock_file(data, "corpus")):
        record = {"splits": {}, **read_record(data), "format": CORPUS_FORMAT, "music": str(music), "cutting": settings}
        write_json(data / RECORD, record)
    return cutting, shards


def _write_report(data: Path, tracks: Sequence[Track], passed_over: list[tuple[str, str]]) -> None:
    rows = [(track.source, track.left_out) for track in tracks if track.left_out]
    rows += [
        (t.source, f"{t.silent_segments} silent segments; the rest is kept")
        for t in tracks
        if t.segments and t.silent_segments
    ]
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows([("file", "reason"), *rows, *passed_over])
    write_text(data / REPORT, text.getvalue())


def _write_manifests(data: Path, tracks: Sequence[Track], shards: int) -> None:
    usable, record, layout = [track for track in tracks if track.segments], read_record(data), Layout(data, data)
    if not usable:
        reasons = listed((f"{track.source} ({track.left_out})" for track in tracks), 3)
        raise UserError(f"No track can be used: {reasons}. {data / REPORT} gives each reason.")
    splits = assign_splits(usable, record["splits"])
    rows = {
        split: [row for track in usable if splits[track.source] == split for row in track.segments]
        for split in ("train", "valid")
    }
    if shards > len(rows["train"]):
        raise UserError(f"--shards {shards} is more than the {len(rows['train'])} training segments. Give fewer.")
    if shards:
        rows |= {name: rows["train"][index::shards] for index, name in enumerate(shard_names("train", shards))}
    write_json(data / RECORD, {**record, "splits": splits, "shards": shards})
    for split, segments in rows.items():
        write_manifest(layout.manifest(split), AUDIO_FOLDER, segments)
    for count in set(layout.shard_counts_found("train")) - {shards}:  # they would go stale
        for name in shard_names("train", count):
            layout.manifest(name).unlink(missing_ok=True)
