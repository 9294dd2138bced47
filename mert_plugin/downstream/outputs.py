"""Which file of an output folder belongs to which audio, also across runs."""

import itertools
import json
import logging
import os
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from mert_plugin.errors import UserError
from mert_plugin.files import append, file_digest
from mert_plugin.prepare.library import find_audio

logger = logging.getLogger(__name__)

SOURCES = ".sources.jsonl"


def output_names(inputs: Sequence[Path]) -> dict[Path, Path]:
    """For each audio file, its .npy below the output folder, mirroring what lies below the inputs' common folder."""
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


class OutputFolder:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._owners: dict[str, list[str]] = {}  # the path and the digest of the audio behind each name
        for line in (folder / SOURCES).read_text().splitlines() if (folder / SOURCES).is_file() else ():
            with suppress(ValueError):  # torn by a kill
                name, *self._owners[name] = json.loads(line)

    def claim(self, audio: Path, name: Path) -> Path:
        """Where to write. The result for other audio is never replaced: this one then goes below its album's name."""
        owner = [str(audio), file_digest(audio) if audio.is_file() and os.access(audio, os.R_OK) else ""]
        album = audio.parents[len(name.parts) - 1].name or "audio"
        others = (Path(album if number == 1 else f"{album} {number}", name) for number in itertools.count(1))
        for choice in itertools.chain([name], others):
            earlier = self._owners.get(str(choice))
            if not (self._folder / choice).exists() or earlier is None or set(earlier) & set(owner):
                break
        if choice != name:
            logger.warning("%s belongs to %s, so %s goes to %s.", name, self._owners[str(name)][0], audio, choice)
        elif earlier is None and (self._folder / name).exists():
            logger.warning("Replacing %s, whose audio is not known.", self._folder / name)
        self._folder.mkdir(parents=True, exist_ok=True)
        self._owners[str(choice)] = owner
        append(self._folder / SOURCES, json.dumps([str(choice), *owner]).encode() + b"\n")
        return self._folder / choice
