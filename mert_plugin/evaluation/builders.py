"""Suites for public data sets, from their folders as they are distributed; and one of synthetic music."""

import os
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
import yaml

from mert_plugin.config.task import SAMPLE_RATE_HZ
from mert_plugin.core.errors import UserError, listed
from mert_plugin.core.files import csv_text, open_text, read_json, whole_file, write_text
from mert_plugin.dsp.music import KEYS, NOTES
from mert_plugin.dsp.synthesis import compose
from mert_plugin.evaluation.columns import read_splits
from mert_plugin.evaluation.sheets import Cell, Faults, Sheet, each, read_sheet, tidy
from mert_plugin.prepare.library import find_audio

SYNTHETIC_PIECES, SYNTHETIC_SECONDS = 240, 10
_SPLITS = ("train", "valid", "test")
_TRIADS = {(4, 7): "maj", (3, 7): "min", (3, 6): "dim"}
_MARK = "# Written by `mert suite`."


@dataclass(frozen=True)
class Built:
    rows: list[dict[str, Any]]  # `path` is a Path
    tasks: dict[str, dict[str, Any]]
    remark: str = ""


def _found(folder: Path, pattern: str, what: str) -> Path:
    """Find `pattern` in the folder or up to three levels below it, where an archive may have been unpacked."""
    for depth in range(4):
        if paths := sorted(folder.glob("*/" * depth + pattern)):
            return paths[0]
    raise UserError(f"There is no {pattern} in {folder}. Put {what} there.")


class _Audio:
    """Finds a data set's files by their stems. A spreadsheet writes the id 0002 as 2, so either finds the other."""

    def __init__(self, folder: Path, faults: Faults) -> None:
        paths = list(find_audio(folder))
        self._folder, self._faults = folder, faults
        self._files = {tidy(path.stem): path for path in paths} | {path.stem: path for path in paths}

    def find(self, stem: str) -> Path | None:
        return self._files.get(stem) or self._files.get(tidy(stem))

    def __call__(self, stem: str) -> Path:
        if (path := self.find(stem)) is None:
            self._faults.add(UserError(f"{self._folder} has no audio for {stem}. Unpack all of the set's audio there."))
        return path or self._folder / stem


def _columns(path: Path, key: str, *names: str) -> list[tuple[str, ...]]:
    sheet = Sheet(path, names, keys=[key])
    sheet.refuse_overflow()
    return list(zip(*([cell.text for cell in sheet.column(name)] for name in (key, *names))))


def gtzan(folder: Path, faults: Faults) -> Built:
    audio, rows = _Audio(folder, faults), []
    for split in _SPLITS:
        lists = "the three lists of the fault-filtered split, from github.com/jongpillee/music_dataset_split,"
        with open_text(_found(folder, f"{split}_filtered.txt", lists)) as file:
            stems = [Path(name).stem for name in file.read().split()]
        rows += [{"path": audio(stem), "genre": stem.partition(".")[0], "split": split} for stem in stems]
    return Built(rows, {"gtzan_genre": {"target": "genre", "kind": "class"}})


def giantsteps(folder: Path, faults: Faults) -> Built:
    training = _found(folder, "giantsteps-mtg-key-dataset*", "that repository, with its audio,")
    test = _found(folder, "giantsteps-key-dataset*", "that repository, with its audio,")
    audio, rows = _Audio(training, faults), []
    for name, key, confidence in _columns(_found(training, "annotations.txt", "it"), "id", "manual key", "c"):
        if confidence == "2" and len(words := key.split()) == 2 and words[1] in ("major", "minor") and "/" not in key:
            rows.append({"path": audio(f"{name}.LOFI"), "key": key, "split": "train"})
    audio = _Audio(test, faults)
    for file in sorted(_found(test, "annotations/key", "the annotations").glob("*.key")):
        rows.append({"path": audio(file.stem), "key": read_sheet(file).strip(), "split": "test"})
    remark = "The download lacks MARBLE's list of validation tracks, so choices are cross-validated within train."
    return Built(rows, {"giantsteps_key": {"target": "key", "kind": "key"}}, remark)


def nsynth(folder: Path, faults: Faults) -> Built:
    rows = []
    for split in _SPLITS:
        examples = _found(folder, f"nsynth-{split}/examples.json", "the three archives in their JSON and WAV form")
        for name, note in sorted(read_json(examples).items()):
            labels = {"family": note["instrument_family_str"], "pitch": note["pitch"], "group": note["instrument_str"]}
            rows.append({"path": examples.parent / "audio" / f"{name}.wav", **labels, "split": split})
    tasks = {"nsynth_instrument": "family", "nsynth_pitch": "pitch"}
    return Built(rows, {name: {"target": target, "kind": "class"} for name, target in tasks.items()})


def magnatagatune(folder: Path, faults: Faults) -> Built:
    sheet = Sheet(_found(folder, "annotations_final.csv", "it, beside the unpacked mp3.zip,"), [], keys=["mp3_path"])
    header = sheet.columns_except()
    clips = [dict(zip(header, texts)) for texts in zip(*map(sheet.texts, header))]
    counts = Counter(tag for clip in clips for tag, flag in clip.items() if flag == "1" and tag != "clip_id")
    tags, audio, rows = [tag for tag, _ in counts.most_common(50)], _Audio(folder, faults), []
    for clip in clips:
        path = audio(Path(clip["mp3_path"]).stem)
        if path.is_file() and path.stat().st_size:  # three of the set's files are empty
            split = "train" if clip["mp3_path"][0] < "c" else "valid" if clip["mp3_path"][0] == "c" else "test"
            rows.append(
                {"path": path, **{t: clip[t] for t in tags}, "split": split, "group": path.stem.rsplit("-", 2)[0]}
            )
    return Built(rows, {"magnatagatune": {"target": tags, "kind": "tags"}})


def emomusic(folder: Path, faults: Faults) -> Built:
    songs = _columns(_found(folder, "songs_info.csv", "the annotations"), "song_id", "artist", "mediaeval 2013 set")
    means = _columns(_found(folder, "static_annotations.csv", "them"), "song_id", "mean_valence", "mean_arousal")
    about = {
        tidy(song): {"split": "test" if part == "evaluation" else "train", "group": by} for song, by, part in songs
    }
    audio = _Audio(folder, faults)
    if unknown := [song for song, *_ in means if tidy(song) not in about]:
        raise UserError(f"songs_info.csv in {folder} has no row for {listed(unknown, 50)}. Download it again.")
    rows = [{"path": audio(song), "valence": v, "arousal": a, **about[tidy(song)]} for song, v, a in means]
    remark = "The download lacks MARBLE's split by artist, so this has the set's own. --splits takes another."
    return Built(rows, {"emomusic": {"target": ["valence", "arousal"], "kind": "regression"}}, remark)


def synthetic(folder: Path, faults: Faults) -> Built:
    folder.mkdir(parents=True, exist_ok=True)
    rows = []
    for number in range(SYNTHETIC_PIECES):
        rng = np.random.default_rng([1, number])  # not the demo's seeds
        piece, skipped = compose(rng, SYNTHETIC_SECONDS + 1), round(rng.random(), 2)  # so no beat is at a fixed time
        path, starts = folder / f"synthetic_{number:03d}.flac", [max(0, start - skipped) for start, _ in piece.chords]
        with whole_file(path, sync=False) as file:
            soundfile.write(file, piece.audio[round(skipped * SAMPLE_RATE_HZ) :], SAMPLE_RATE_HZ, format="FLAC")
        names = [f"{NOTES[a % 12]}:{_TRIADS[b - a, c - a]}" for _, (a, b, c) in piece.chords]
        spans = zip(starts, [*starts[1:], SYNTHETIC_SECONDS + 1 - skipped], names)
        write_text(path.with_suffix(".lab"), "".join(f"{start:.3f} {end:.3f} {name}\n" for start, end, name in spans))
        beats = " ".join(f"{time - skipped:.3f}" for time in piece.beats if time >= skipped)
        key = KEYS[piece.tonic % 12 + 12 * piece.is_minor]
        rows.append({"path": path, "key": key, "beats": beats, "chords": path.with_suffix(".lab")})
    kinds = {"key": "key", "beats": "beats", "chords": "segments"}
    tasks = {f"synthetic_{target}": {"target": target, "kind": kind} for target, kind in kinds.items()}
    return Built(
        rows,
        tasks,
        "This music is synthetic: it shows what a model's features encode, not how it does on real recordings.",
    )


BUILDERS = {build.__name__: build for build in (gtzan, giantsteps, nsynth, magnatagatune, emomusic, synthetic)}


def _with_splits(built: Built, folder: Path, splits: Path) -> Built:
    """Keep only the clips that `splits` lists. Refuse an id that names no audio of the data set."""
    sheet = Sheet(splits, ["split"], keys=["id"])
    sheet.refuse_overflow()
    parts, _ = read_splits(sheet, sheet.columns_except("id"))
    if parts is None:
        raise UserError(f"{splits} has no `split` column. Add one, of train, valid and test.")
    audio, given = _Audio(folder, Faults()), dict[str, str]()

    def place(pair: tuple[Cell, str]) -> None:
        cell, split = pair
        name = Path(cell.text.replace("\\", "/"))
        if (path := audio.find(name.name) or audio.find(f"{name.name}.LOFI") or audio.find(name.stem)) is None:
            raise cell.error(f"{folder} has no audio for the id {cell.text!r}. Correct the id, or remove its row.")
        if given.setdefault(path.stem, split) != split:
            raise cell.error(f"{cell.text} is in {split}, and in {given[path.stem]} above. Remove one of the rows.")

    each(place, zip(sheet.column("id"), parts))
    rows: list[dict[str, Any]] = [
        row | {"split": given[row["path"].stem]} for row in built.rows if row["path"].stem in given
    ]
    unlisted, unlabelled = len(built.rows) - len(rows), len(given) - len({row["path"].stem for row in rows})
    remark = f"Left out: {unlisted} clips that {splits.name} does not list, and {unlabelled} ids without a label."
    return Built(rows, built.tasks, remark if unlisted or unlabelled else "")


def write_suite(name: str, folder: Path, suite: Path, splits: Path | None = None) -> Built:
    """Write a suite and its table. `splits` is a table of `id` (a file's name without its suffix) and `split`."""
    table = suite.with_suffix(".csv")
    if suite.exists() and not (suite.is_file() and suite.read_bytes().startswith(_MARK.encode())):
        raise UserError(f"{suite} is not from `mert suite`, and would be overwritten. Give another --out.")
    with Faults() as faults:
        built = BUILDERS[name](folder, faults)
    if splits is not None:
        built = _with_splits(built, folder, splits)
    if not built.rows:
        raise UserError(f"No clip of {name} was found in {folder}{f' and in {splits}' if splits else ''}. Check both.")
    suite.parent.mkdir(parents=True, exist_ok=True)
    home = suite.parent.resolve()
    rows = [
        [os.path.join(".", os.path.relpath(v.resolve(), home)) if isinstance(v, Path) else str(v) for v in row.values()]
        for row in built.rows
    ]
    tasks = {task: {"table": table.name, **entry} for task, entry in built.tasks.items()}
    heading = f"{_MARK} {built.remark}".strip()
    contents = {
        table: csv_text([built.rows[0], *rows]),
        suite: f"{heading}\n{yaml.safe_dump({'tasks': tasks}, sort_keys=False)}",
    }
    for path, content in contents.items():
        if path.exists() and not (path.is_file() and path.read_bytes() == content.encode("utf-8", "surrogateescape")):
            raise UserError(f"{path} has other content, and would be overwritten. Delete it, or give another --out.")
    for path, content in contents.items():
        write_text(path, content)
    return built
