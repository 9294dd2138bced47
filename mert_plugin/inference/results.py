"""Keep the results of `mert embed`, `mert tokenize` and `mert predict` up to date with their audio.

A result belongs to the content of an audio file, so it is reused when the file is touched or moved. `update` holds that
rule. A `Computation` says how a result is made, and a `ResultStore` where it is kept: in `folder` or in `answers`.
Importing this module imports neither torch nor NumPy.
"""

import os
from collections import Counter
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Protocol, TypeVar

from mert_plugin.core.errors import UserError
from mert_plugin.core.files import digest, file_digest
from mert_plugin.prepare.library import find_audio

if TYPE_CHECKING:
    from mert_plugin.dsp.decoding import Window, Windowing
    from mert_plugin.encoders.loading import OpenModel
    from mert_plugin.inference.embed import Embedder
    from mert_plugin.inference.tracks import ResultBuilder

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)
T_contra = TypeVar("T_contra", contravariant=True)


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


def has_content(path: str | Path, digest: str) -> bool:
    return bool(digest) and audio_digest(Path(path)) == digest


def audio_stamp(path: str | Path) -> str:
    """Return a text that changes with a file's content, or "" if there is no such file.

    It includes the ctime, because tag editors and `cp -p` can keep both the size and the mtime.
    """
    try:
        status = os.stat(path)
    except OSError:
        return ""
    return f"{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}"


def run_identities(model: "OpenModel", folder: Path) -> list[str]:
    """Return digests of the run folder, the path from `folder` and the weights. One run's checkpoints share one.

    They reveal no paths, since outputs get shared.
    """
    from mert_plugin.encoders.checkpoints.format import Checkpoint, weights_identity

    if not isinstance(model, Checkpoint):
        return [model.identity]
    place = os.path.relpath(os.path.realpath(model.source), os.path.realpath(folder))
    run = [digest("run", model.task.run_dir)] if model.task.run_dir else []
    return [*run, digest("place", place), weights_identity(model.weights)]


@dataclass
class AudioFile:
    """An audio file, and what has become of it."""

    path: Path
    stamp: str = ""
    digest: str = ""
    is_computed: bool = False  # if not, it was never decoded
    damage: str = ""
    error: str = ""

    @property
    def complaint(self) -> str:
        """What to tell the user about it, if anything."""
        if self.error:
            return f"error: {self.path} is {self.error}. It was left out."
        return self.damage and f"warning: {self.path} is {self.damage}."


class Computation(Protocol[T_co]):
    @property
    def windowing(self) -> "Windowing": ...

    @property
    def embedder(self) -> "Embedder":
        """It is asked for only when there is a window to encode, so it may load the model."""

    def new_result(self) -> "ResultBuilder[T_co]": ...


class ResultStore(Protocol[T_contra]):
    keeps_order: bool  # whether results must arrive in the order of their files, or may as soon as they are finished

    def has(self, audio: AudioFile) -> bool:
        """Tell whether an earlier command left a result for this content. Any thread may ask."""

    def reuse(self, audio: AudioFile) -> bool:
        """Make that result this file's. Return False if it is no longer whole."""

    def add(self, audio: AudioFile, result: T_contra) -> None:
        """Store a new result, or say in `audio.error` why not."""

    def discard(self, audio: AudioFile) -> None:
        """The file cannot be decoded, so a result for its earlier content is outdated."""


def computed(
    files: Sequence[Path],
    computation: Computation[T],
    threads: int = 1,
    is_known: Callable[[AudioFile], bool] = lambda audio: False,
) -> Generator[tuple[int, tuple[AudioFile, T | None]], None, None]:
    """Yield each file with its result, after its index, as it finishes. A known or unreadable file has no result."""
    from mert_plugin.dsp.decoding import Damage, DecodeError, blocks_of
    from mert_plugin.inference.tracks import through_model

    started, windowing = dict[int, AudioFile](), computation.windowing

    def windows(index: int, result: "ResultBuilder[T]") -> Iterator["Window"]:
        started[index] = audio = AudioFile(files[index])
        audio.stamp, audio.digest = audio_stamp(audio.path), audio_digest(audio.path)
        if not is_known(audio):
            damage = Damage()
            yield from windowing.cut(result.listen(blocks_of(audio.path, windowing.sample_rate_hz, damage)))
            audio.is_computed, audio.damage = True, str(damage)

    results = through_model(
        len(files), windows, windowing, lambda: computation.embedder, computation.new_result, threads
    )
    with closing(results):
        for index, result in results:
            audio = started.pop(index)
            if isinstance(result, DecodeError):
                audio.error = str(result)
                yield index, (audio, None)
            else:
                yield index, (audio, result.finish() if audio.is_computed else None)


def update(
    store: ResultStore[T], files: Sequence[Path], computation: Computation[T], threads: int
) -> Iterator[AudioFile]:
    """Give each file a result, computing only those that the store lacks. Yield each file when it is done."""
    from mert_plugin.inference.tracks import in_order

    lost: list[Path] = []  # files whose stored results turned out to be gone
    for due, is_known in ((files, store.has), (lost, lambda audio: False)):
        with closing(computed(due, computation, threads, is_known)) as results:
            for audio, result in in_order(results) if store.keeps_order else (pair for _, pair in results):
                if audio.error:
                    store.discard(audio)
                elif result is not None:
                    store.add(audio, result)
                elif not store.reuse(audio):
                    lost.append(audio.path)
                    continue
                yield audio
