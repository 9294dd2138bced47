"""One run of `mert embed` or `mert tokenize`, alone or as one of a job's ranks.

If nothing is new, it imports neither torch nor NumPy.
"""

import functools
import logging
import os
import shutil
import zlib
from collections import defaultdict
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass
from datetime import timedelta
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

from mert_plugin.config.checkpoint_folder import checkpoint_file, is_model_name, without_own_prefix
from mert_plugin.config.model import OVERLAP_SECONDS, WINDOW_SECONDS
from mert_plugin.config.paths import absolute
from mert_plugin.core.errors import UserError
from mert_plugin.core.files import digest, locked
from mert_plugin.core.outputs import Output, Provenance, claimed
from mert_plugin.core.parallel import RankInfo
from mert_plugin.inference import migration
from mert_plugin.inference.folder import DTYPE, HIDDEN_FOLDER, POOL, POOL_SECONDS, PRECISION, EmbeddingFolder, Journal
from mert_plugin.inference.results import AudioFile, audio_stamp, update

if TYPE_CHECKING:
    from mert_plugin.dsp.decoding import Windowing
    from mert_plugin.encoders.audio_encoder import AudioEncoder
    from mert_plugin.inference.embed import Embedder
    from mert_plugin.inference.tracks import NewResult, ResultBuilder

logger = logging.getLogger(__name__)

_RANKS = f"{HIDDEN_FOLDER}/ranks"  # a lock, and a folder of unfinished files, for each rank


def _local_model(source: str) -> Path | None:
    """Return the file or the Hugging Face folder that MODEL stands for, or None if it is not a path."""
    if is_model_name(source := without_own_prefix(source)):
        return None
    path = absolute(source)
    is_onnx = path.suffix.lower() == ".onnx" and not path.is_dir()
    return path if is_onnx or (path / "config.json").is_file() else checkpoint_file(path)


@dataclass
class EmbedRequest:
    """The model and the options. The model is loaded only if something has to be computed."""

    command: ClassVar[str] = "embed"
    is_searched: ClassVar[bool] = True  # whether the folder gets fingerprints and a search index

    model: str
    layers: Sequence[int] | None = None
    pool: bool = False
    window_seconds: float = WINDOW_SECONDS
    overlap_seconds: float = OVERLAP_SECONDS
    precision: str | None = None  # by default the folder's, or the device's for a new folder
    dtype: str = "float32"
    pool_seconds: float | None = None

    def __post_init__(self) -> None:
        self._path = path = _local_model(self.model)
        options = self.layers, self.pool, self.window_seconds, self.overlap_seconds
        self.identity = digest(str(path or self.model), *options, self.precision, self.dtype, self.pool_seconds)
        self._stamp = ""  # it changes with the model's files and with the options
        if path:
            # An ONNX file may keep its weights in other files, whose names begin like its own.
            start = "" if path.is_dir() else path.stem if path.suffix.lower() == ".onnx" else path.name
            files = (path if path.is_dir() else path.parent).iterdir()
            stamps = [(str(f), audio_stamp(f)) for f in sorted(files) if f.name.startswith(start) and not f.is_dir()]
            self._stamp = digest(stamps, *options)

    def begin(self, folder: Path, earlier: Provenance | None) -> None:
        """Take the precision with which the folder began. Load the model now, if the record does not spare that."""
        if self.precision is None and next(folder.rglob("*.npy"), None):
            self.precision = migration.folder_precision(earlier)
        if not self._is_recorded(earlier):
            _ = self.embedder

    def prepare(self, output: Output, files: Sequence[Path]) -> None:
        """Do what only one rank may do, before any result is computed."""

    def _loaded(self) -> "AudioEncoder":
        import torch

        from mert_plugin.encoders.loading import load_encoder, placed

        if torch.cuda.is_available():
            torch.cuda.set_device(RankInfo.of().local_rank % torch.cuda.device_count())
        return placed(load_encoder(self._path or self.model), self.precision)

    @cached_property
    def embedder(self) -> "Embedder":
        from mert_plugin.inference.embed import Embedder, every_frame, summed

        windows, reduce = (self.window_seconds, self.overlap_seconds), summed if self.pool else every_frame
        return Embedder(self._loaded(), self.layers, *windows, reduce, self.pool_seconds)

    @property
    def _plain_settings(self) -> dict[str, object]:
        """The settings that are known without the model."""
        return {POOL: self.pool, PRECISION: self.precision, DTYPE: self.dtype, POOL_SECONDS: self.pool_seconds}

    @cached_property
    def settings(self) -> dict[str, object]:
        return self.embedder.settings | self._plain_settings | {PRECISION: self.embedder.model.precision}

    def _is_recorded(self, earlier: Provenance | None) -> bool:
        if not (earlier and self._stamp and earlier.progress.get("stamp") == self._stamp):
            return False
        return all(earlier.settings.get(name) == value for name, value in self._plain_settings.items())

    def record(self, folder: Path, earlier: Provenance | None) -> Provenance:
        """Return the record for `folder`. If its `earlier` record is of this very request, the model is not loaded."""
        if earlier and self._is_recorded(earlier):
            return earlier
        notes = {
            "model": str(self._path or self.model),
            "model_from_here": self._path and os.path.relpath(os.path.realpath(self._path), os.path.realpath(folder)),
            "stamp": self._stamp,
            "depth": self.embedder.model.depth,
            "windowing": asdict(self.embedder.windowing),
        }
        return Provenance(self.settings, progress=notes)


def _running_ranks(folder: Path) -> list[Path]:
    """Return the lock of each rank that is writing to the folder."""
    held = []
    for lock in (folder / _RANKS).glob("*.lock"):
        try:
            with locked(lock, wait=False):
                pass
        except BlockingIOError:
            held.append(lock)
    return held


class _Claim:
    """The right to write to a folder. It begins as the only one, and a rank then calls `admit_other_ranks`."""

    def __init__(self, output: Output, lock: Path, folder_lock: ExitStack, rank_lock: ExitStack) -> None:
        self.output, self.staged = output, output.staged
        self._lock, self._folder_lock, self._rank_lock = lock, folder_lock, rank_lock
        self._marks = lock.with_name(lock.name.rpartition("-")[0])  # the job's folder

    def marks(self) -> list[str]:
        return os.listdir(self._marks)

    def add_mark(self, name: str) -> None:
        self._marks.mkdir(parents=True, exist_ok=True)
        (self._marks / name).touch()

    def admit_other_ranks(self) -> None:
        self.staged = self._lock.with_suffix("")
        self.staged.mkdir(parents=True, exist_ok=True)
        self._rank_lock.enter_context(locked(self._lock))
        self._rank_lock.callback(shutil.rmtree, self.staged, ignore_errors=True)
        self._folder_lock.close()

    def remove_files_of_killed_ranks(self) -> None:
        shutil.rmtree(self._lock.parent, ignore_errors=True)


@contextmanager
def _claimed_for_job(folder: Path, command: str, rank: int, job: str) -> Iterator[_Claim]:
    """Wait until only other ranks of `job` are writing to the folder, and then claim it."""
    own = folder / _RANKS / f"{job}-{rank}.lock"

    def in_the_way() -> list[Path]:
        return [lock for lock in _running_ranks(folder) if lock == own or not lock.name.startswith(job)]

    while True:
        for lock in in_the_way():
            logger.warning("Another `mert %s` is writing to %s. Waiting for it.", command, folder)
            with locked(lock):
                pass
        with ExitStack() as rank_lock, ExitStack() as folder_lock:
            output = folder_lock.enter_context(claimed(folder, command, migration.embeddings_record, wait=True))
            if not in_the_way():
                yield _Claim(output, own, folder_lock, rank_lock)
                return


def wait_for_torchrun_ranks() -> None:
    """Return once all ranks have finished, because torchrun stops them all as soon as one exits with an error."""
    if "TORCHELASTIC_RUN_ID" in os.environ and int(os.environ.get("WORLD_SIZE", 1)) > 1:
        import torch.distributed

        torch.distributed.init_process_group("gloo", timeout=timedelta(days=7))
        torch.distributed.barrier()
        torch.distributed.destroy_process_group()


class _NpyFiles:
    """The `Computation` of a folder's files. Its windowing comes from the record, and so needs no model."""

    def __init__(self, request: EmbedRequest, record: Provenance, claim: _Claim) -> None:
        self._request, self._record, self._claim = request, record, claim

    @cached_property
    def windowing(self) -> "Windowing":
        from mert_plugin.dsp.decoding import Windowing

        return Windowing(**self._record.progress["windowing"])

    @cached_property
    def embedder(self) -> "Embedder":
        if self._request.settings != self._record.settings:
            raise UserError(f"{self._request.model} changed while this command ran. Give a checkpoint that stays.")
        return self._request.embedder

    def new_result(self) -> "ResultBuilder[NewResult]":
        from mert_plugin.inference.tracks import Frames, Mean, Means, NpyFile

        request, staged, rate_hz = self._request, self._claim.staged, self.windowing.sample_rate_hz
        values: Frames | Mean | Means = Mean("float64") if request.pool else Frames(staged, request.dtype)
        if request.pool_seconds:
            values = Means(request.pool_seconds * rate_hz / self.windowing.hop_samples)
        return NpyFile(staged / "result.npy", request.dtype, values, rate_hz if request.is_searched else None)


class FolderUpdate:
    def __init__(self, path: Path, request: EmbedRequest, names: Mapping[Path, Path], own: RankInfo) -> None:
        """`names` maps the audio of all ranks to its .npy files."""
        self._path, self._request, self._names, self._own = path, request, names, own
        self._journal = Journal(path, own.rank)
        self._shares = defaultdict[int, list[Path]](list)
        for audio, name in names.items():  # by name, so that ranks agree even if files were added between their starts
            self._shares[zlib.crc32(str(name).encode(errors="replace")) % own.ranks].append(audio)
        self.files = 0  # that this rank has taken on
        self.outdated: Sequence[Path] = ()

    def run(self, inputs: Sequence[Path]) -> Generator[AudioFile, None, None]:
        """Do this rank's share, and yield each file that was not up to date.

        `inputs`, the paths that the user gave, tell one job's ranks from another job's.
        """
        request, earlier = self._request, None
        with suppress(UserError):
            earlier = migration.embeddings_record(Output(self._path, request.command))
        request.begin(self._path, earlier)  # if the model is needed, ranks load it before they take turns
        job = digest(request.identity, [str(path) for path in inputs], self._own.ranks)
        with _claimed_for_job(self._path, request.command, self._own.rank, job) as claim:
            yield from self._update(claim)
            if self._own.ranks == 1 and self._journal.has_changed:
                claim.remove_files_of_killed_ranks()
                self._journal.compact()
        if request.is_searched and self._journal.has_changed and not _running_ranks(self._path):
            from mert_plugin.inference.search import Index, NoEmbeddings

            with suppress(NoEmbeddings):
                Index(self._path)  # so that the first search is quick too

    def _update(self, claim: _Claim) -> Iterator[AudioFile]:
        output, journal, is_alone = claim.output, self._journal, self._own.ranks == 1
        self._request.prepare(output, list(self._names))
        record = self._request.record(self._path, output.earlier)
        computation = _NpyFiles(self._request, record, claim)
        has_other_settings = not output.earlier or output.earlier.settings != record.settings
        starts_anew = has_other_settings and not any(journal.living())
        if has_other_settings and not starts_anew:
            migration.require_same_embeddings(output, journal, self._names, computation)
            output.require_same(record)
        if not is_alone:
            output.record(record)
            claim.admit_other_ranks()
        elif starts_anew:
            journal.entries = {}  # its files are cleared only once nothing can be refused
        is_same = functools.partial(migration.is_same_result, computation)
        folder = EmbeddingFolder(output, journal, self._names, claim.staged, is_same)
        for part in self._own.with_absent(claim.marks):
            if not is_alone:
                claim.add_mark(self._own.mark(part))
            self.files += len(self._shares[part.rank])
            self.outdated = folder.outdated(self._shares[part.rank])
            unlisted = {audio: name for audio in self.outdated if folder.is_unlisted(name := str(self._names[audio]))}
            migration.require_own_arrays(output, unlisted, computation)
            if is_alone:
                if starts_anew:
                    journal.clear()
                output.record(record)
            if self.outdated:
                yield from update(folder, self.outdated, computation, self._own.threads)
