"""What the name of a file or a folder says about it."""

import os
import re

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
