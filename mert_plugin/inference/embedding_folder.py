"""Name the results of audio files, and identify those files by their content."""

import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from mert_plugin.errors import UserError
from mert_plugin.prepare.library import find_audio
from mert_plugin.storage.digests import file_digest

SAMPLES_COMPARED = 3  # how many results are recomputed to recognise an output that has no record


def output_names(inputs: Sequence[Path]) -> dict[Path, Path]:
    """Map each audio file to a .npy path in the output folder, mirroring the inputs' folder structure."""
    files = []
    for path in inputs:
        found = find_audio(path) if path.is_dir() else [path] if path.exists() else []
        if not found:
            raise UserError(f"There is no audio at {path}. Give audio files, or folders that hold some.")
        files += found
    root = os.path.commonpath([path if path.is_dir() else path.parent for path in inputs])
    relative = {file: file.relative_to(root) for file in files}
    stems = Counter(str(name.with_suffix("")).casefold() for name in relative.values())
    stems.update(str(name).casefold() for name in relative.values() if name.suffix)
    return {  # a.mp3 and a.flac become a.mp3.npy and a.flac.npy
        file: name.with_suffix(".npy") if stems[str(name.with_suffix("")).casefold()] == 1 else Path(f"{name}.npy")
        for file, name in relative.items()
    }


def audio_digest(audio: Path) -> str:
    """Return the file's digest, or "" if it is unreadable, which the decoder then reports."""
    return file_digest(audio) if audio.is_file() and os.access(audio, os.R_OK) else ""
