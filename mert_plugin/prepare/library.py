"""Walking through a folder of music, and what the name of a file or a folder says about it."""

import os
import re
from collections.abc import Callable, Generator, Iterator
from pathlib import Path
from typing import NamedTuple

from mert_plugin.data.generations import GENERATIONS, PACKS, RECORD

AUDIO_SUFFIXES = (
    *(".wav", ".wave", ".w64", ".rf64", ".bwf", ".flac", ".mp3", ".ogg", ".oga", ".opus", ".aif", ".aiff", ".aifc"),
    *(".m4a", ".m4b", ".m4r", ".aac", ".alac", ".caf", ".au", ".snd", ".wma", ".wv", ".ape", ".mka", ".weba", ".spx"),
    *(".mp1", ".mp2", ".mpga", ".mpc", ".tta", ".tak", ".shn", ".dsf", ".dff", ".ac3", ".eac3", ".dts", ".amr", ".ra"),
    *(".mp4", ".m4v", ".webm", ".mkv", ".mov", ".avi", ".flv", ".wmv", ".asf", ".mpg", ".mpeg", ".ogv", ".3gp", ".vob"),
    *(".ts", ".mts", ".m2ts"),
)
# `.git`, `.Trash-1000` and `._01.mp3` are a system's. `.38 Special` and `...And Justice for All` are music.
_HIDDEN = re.compile(r"\._.*|\.[A-Za-z][\w.-]*|\.[0-9a-f]{32}\.partial", re.DOTALL)
# The bins, snapshots and previews of Windows, Synology, QNAP, macOS and ext4. They hold deleted tracks, or copies.
_SYSTEM_FOLDERS = (
    *("$recycle.bin", "recycler", "system volume information", "#recycle", "#snapshot", "@eadir", "@recycle"),
    *("@recently-snapshot", "@__thumb", ".@__thumb", "__macosx", "network trash folder", "lost+found"),
)
ARCHIVE_SUFFIXES = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".zip", ".parquet")
ARTIST_KEYS = ("artist", "artist_name", "artist_id")  # as a column of a table, or a key in a JSON file
AUDIO_FOLDER = "audio"  # of an unpacked corpus
SEGMENTS_OF_A_CORPUS = "the segments of a corpus"


def is_audio(name: str) -> bool:
    return name.lower().endswith(AUDIO_SUFFIXES)


def is_archive(name: str) -> bool:
    return name.lower().endswith(ARCHIVE_SUFFIXES)


def is_hidden(name: str) -> bool:
    return name.startswith(".") and _HIDDEN.fullmatch(name) is not None


def kind_of(name: str) -> str:
    """The heading under which a file that is not music is counted."""
    return "hidden" if is_hidden(name) else os.path.splitext(name)[1].lower() or "without a suffix"


def folder_to_skip(name: str) -> str | None:
    """Why a folder of this name is not searched for music."""
    if name.casefold() in _SYSTEM_FOLDERS:
        return "a system's folder of deleted files or copies"
    return "a hidden folder" if is_hidden(name) else None


class File(NamedTuple):
    name: str  # relative to the folder, with forward slashes
    real: str  # its path without symbolic links
    is_link: bool


def walk(folder: Path, skip: Callable[[str, str], None], skips_corpora: bool) -> Iterator[File]:
    """Follows links, and visits each folder once. `skip` gets the name of each folder left out, and the reason."""
    waiting, seen = [""], set()
    while waiting:
        prefix = waiting.pop()
        if (real := os.path.realpath(folder / prefix)) in seen:  # a link that leads back
            continue
        seen.add(real)
        try:
            folders, is_corpus = yield from _files(os.path.join(folder, prefix), prefix, real)
        except OSError as error:
            skip(prefix.rstrip("/") or ".", f"unreadable: {error.strerror}")
            continue
        is_corpus = skips_corpora and (is_corpus or {GENERATIONS, PACKS} <= set(folders))
        for name in sorted(folders, reverse=True):
            if is_corpus and name in (AUDIO_FOLDER, PACKS):  # they would repeat tracks, and cross the split
                skip(prefix + name, SEGMENTS_OF_A_CORPUS)
            elif (reason := folder_to_skip(name)) is None:
                waiting.append(f"{prefix}{name}/")
            elif not (is_corpus and is_hidden(name)):
                skip(prefix + name, reason)


def _files(path: str, prefix: str, real: str) -> Generator[File, None, tuple[list[str], bool]]:
    """Yields the files of one folder. Returns its subfolders, and whether it is a corpus."""
    folders, is_corpus = [], False
    with os.scandir(path) as entries:
        for entry in entries:
            is_link = entry.is_symlink()
            if os.path.isdir(entry.path) if is_link else entry.is_dir():
                folders.append(entry.name)
            else:
                is_corpus |= entry.name == RECORD
                yield File(prefix + entry.name, os.path.realpath(entry) if is_link else f"{real}/{entry.name}", is_link)
    return folders, is_corpus


def find_audio(folder: Path) -> list[Path]:
    """The audio files at any depth, known by their suffix in any letter case."""
    paths = (folder / file.name for file in walk(folder, lambda name, reason: None, skips_corpora=False))
    return sorted(path for path in paths if is_audio(path.name) and not is_hidden(path.name))
