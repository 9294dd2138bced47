"""Suites for public data sets, from their folders as they are distributed; and one of synthetic music."""

import csv
import io
import os
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
import yaml

from mert_plugin.config.options import SAMPLE_RATE_HZ
from mert_plugin.errors import UserError
from mert_plugin.evaluation.cells import KEYS, NOTES
from mert_plugin.evaluation.sheet import Sheet
from mert_plugin.evaluation.table import split_of
from mert_plugin.files import as_cell, open_text, read_json, whole_file, write_text
from mert_plugin.prepare.library import find_audio
from mert_plugin.prepare.synthesis import compose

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
    """An archive may have been unpacked a folder or two deeper."""
    for depth in range(4):
        if paths := sorted(folder.glob("*/" * depth + pattern)):
            return paths[0]
    raise UserError(f"There is no {pattern} in {folder}. Put {what} there.")


def _audio_by_stem(folder: Path) -> Callable[[str], Path]:
    files = {path.stem: path for path in find_audio(folder)}

    def audio(stem: str) -> Path:
        if stem not in files:
            raise UserError(f"{folder} has no audio for {stem}. Unpack or download all of the set's audio there.")
        return files[stem]

    return audio


def _columns(path: Path, key: str, *names: str) -> list[tuple[str, ...]]:
    sheet = Sheet(path, names, keys=[key])
    return list(zip(*([cell.text for cell in sheet.column(name)] for name in (key, *names))))


def gtzan(folder: Path) -> Built:
    audio, rows = _audio_by_stem(folder), []
    for split in _SPLITS:
        lists = "the three lists of the fault-filtered split, from github.com/jongpillee/music_dataset_split,"
        with open_text(_found(folder, f"{split}_filtered.txt", lists)) as file:
            stems = [Path(name).stem for name in file.read().split()]
        rows += [{"path": audio(stem), "genre": stem.partition(".")[0], "split": split} for stem in stems]
    return Built(rows, {"gtzan_genre": {"target": "genre", "kind": "class"}})


def giantsteps(folder: Path) -> Built:
    training = _found(folder, "giantsteps-mtg-key-dataset*", "that repository, with its audio,")
    test = _found(folder, "giantsteps-key-dataset*", "that repository, with its audio,")
    audio, rows = _audio_by_stem(training), []
    for name, key, confidence in _columns(_found(training, "annotations.txt", "it"), "id", "manual key", "c"):
        if confidence == "2" and len(words := key.split()) == 2 and words[1] in ("major", "minor") and "/" not in key:
            rows.append({"path": audio(f"{name}.LOFI"), "key": key, "split": "train"})
    audio = _audio_by_stem(test)
    for file in sorted(_found(test, "annotations/key", "the annotations").glob("*.key")):
        rows.append({"path": audio(file.stem), "key": file.read_text().strip(), "split": "test"})
    remark = "The download lacks MARBLE's list of validation tracks, so choices are cross-validated within train."
    return Built(rows, {"giantsteps_key": {"target": "key", "kind": "key"}}, remark)


def nsynth(folder: Path) -> Built:
    rows = []
    for split in _SPLITS:
        examples = _found(folder, f"nsynth-{split}/examples.json", "the three archives in their JSON and WAV form")
        for name, note in sorted(read_json(examples).items()):
            labels = {"family": note["instrument_family_str"], "pitch": note["pitch"], "group": note["instrument_str"]}
            rows.append({"path": examples.parent / "audio" / f"{name}.wav", **labels, "split": split})
    tasks = {"nsynth_instrument": "family", "nsynth_pitch": "pitch"}
    return Built(rows, {name: {"target": target, "kind": "class"} for name, target in tasks.items()})


def magnatagatune(folder: Path) -> Built:
    with open_text(_found(folder, "annotations_final.csv", "it, beside the unpacked mp3.zip,")) as file:
        clips = list(csv.DictReader(file, delimiter="\t"))
    counts = Counter(tag for clip in clips for tag, flag in clip.items() if flag == "1" and tag != "clip_id")
    tags, audio, rows = [tag for tag, _ in counts.most_common(50)], _audio_by_stem(folder), []
    for clip in clips:
        if (path := audio(Path(clip["mp3_path"]).stem)).stat().st_size:  # three of the set's files are empty
            split = "train" if clip["mp3_path"][0] < "c" else "valid" if clip["mp3_path"][0] == "c" else "test"
            rows.append(
                {"path": path, **{t: clip[t] for t in tags}, "split": split, "group": path.stem.rsplit("-", 2)[0]}
            )
    return Built(rows, {"magnatagatune": {"target": tags, "kind": "tags"}})


def emomusic(folder: Path) -> Built:
    songs = _columns(_found(folder, "songs_info.csv", "the annotations"), "song_id", "artist", "mediaeval 2013 set")
    means = _columns(_found(folder, "static_annotations.csv", "them"), "song_id", "mean_valence", "mean_arousal")
    about = {song: {"split": "test" if part == "evaluation" else "train", "group": by} for song, by, part in songs}
    audio = _audio_by_stem(folder)
    rows = [{"path": audio(song), "valence": v, "arousal": a, **about[song]} for song, v, a in means]
    remark = "The download lacks MARBLE's split by artist, so this has the set's own. --splits takes another."
    return Built(rows, {"emomusic": {"target": ["valence", "arousal"], "kind": "regression"}}, remark)


def synthetic(folder: Path) -> Built:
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
    return Built(rows, tasks, "This music is synthetic: it shows what a model can hear, not how it does on records.")


BUILDERS = {build.__name__: build for build in (gtzan, giantsteps, nsynth, magnatagatune, emomusic, synthetic)}


def write_suite(name: str, folder: Path, suite: Path, splits: Path | None = None) -> Built:
    """The table goes beside `suite`. `splits` is a table of `id`, a file's name up to its suffix, and `split`."""
    table = suite.with_suffix(".csv")
    if (suite.exists() and not suite.read_bytes().startswith(_MARK.encode())) or (
        table.exists() and not suite.exists()
    ):
        raise UserError(
            f"{suite} or {table.name} is not from `mert suite`, and would be overwritten. Give another --out."
        )
    built = BUILDERS[name](folder)
    if splits is not None:
        sheet = Sheet(splits, ["split"], keys=["id"])
        given = {key.text: split_of(cell) for key, cell in zip(sheet.column("id"), sheet.column("split"))}
        ids = [(row, row["path"].stem.removesuffix(".LOFI")) for row in built.rows]
        built = Built([row | {"split": given[key]} for row, key in ids if key in given], built.tasks)
    if not built.rows:
        raise UserError(f"No clip of {name} was found in {folder}{f' and in {splits}' if splits else ''}. Check both.")
    suite.parent.mkdir(parents=True, exist_ok=True)
    home = suite.parent.resolve()
    writer = csv.writer(text := io.StringIO(), lineterminator="\n")
    writer.writerow(built.rows[0])
    for row in built.rows:
        writer.writerow(
            os.path.join(".", os.path.relpath(value.resolve(), home))
            if isinstance(value, Path)
            else as_cell(str(value))
            for value in row.values()
        )
    tasks = {task: {"table": table.name, **entry} for task, entry in built.tasks.items()}
    write_text(suite, f"{_MARK} {built.remark}".strip() + "\n" + yaml.safe_dump({"tasks": tasks}, sort_keys=False))
    write_text(table, text.getvalue())
    return built
