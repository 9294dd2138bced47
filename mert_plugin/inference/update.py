"""Bring a folder of embeddings up to date. If nothing is new, this imports neither torch nor NumPy."""

import functools
import os
import zlib
from collections import defaultdict
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar, NamedTuple

from mert_plugin.config.checkpoint_folder import checkpoint_file, is_model_name, without_own_prefix
from mert_plugin.config.paths import absolute
from mert_plugin.core.errors import UserError
from mert_plugin.core.files import digest
from mert_plugin.core.outputs import Output, Provenance
from mert_plugin.core.parallel import RankInfo
from mert_plugin.inference.results import (
    AudioFile,
    Claim,
    EmbeddingFolder,
    Journal,
    audio_stamp,
    claimed_share,
    has_content,
    running_ranks,
)

if TYPE_CHECKING:
    from mert_plugin.encoders.audio_encoder import AudioEncoder
    from mert_plugin.inference.computing import Computation
    from mert_plugin.inference.embed import Embedder


# The model and the options of one `mert embed`. The model is loaded only if something has to be computed.

MODEL, LAYERS, POOL = "model or checkpoint", "choice of --layers", "choice of --pool"  # keys of a record's settings
PRECISION, DTYPE, POOL_SECONDS = "--precision", "--dtype", "--pool-seconds"


def _local_model(source: str) -> Path | None:
    """Return the file or the Hugging Face folder that MODEL stands for, or None if it is not a path."""
    if is_model_name(source := without_own_prefix(source)):
        return None
    path = absolute(source)
    is_onnx = path.suffix.lower() == ".onnx" and not path.is_dir()
    return path if is_onnx or (path / "config.json").is_file() else checkpoint_file(path)


def with_later_settings(earlier: Provenance | None) -> Provenance | None:
    """Complete the record of the third release, which had no choice of these."""
    if earlier is None or not earlier.settings:
        return earlier
    return replace(earlier, settings={PRECISION: "fp32", DTYPE: "float32", POOL_SECONDS: None} | earlier.settings)


@dataclass
class EmbedRequest:
    command: ClassVar[str] = "embed"
    is_searched: ClassVar[bool] = True  # whether the folder gets fingerprints and a search index

    model: str
    layers: Sequence[int] | None
    pool: bool
    window_seconds: float
    overlap_seconds: float
    local_rank: int = 0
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
            self.precision = (earlier.settings if earlier else {}).get(PRECISION, "fp32")
        if not self._is_recorded(earlier):
            _ = self.embedder

    def prepare(self, output: Output, files: Sequence[Path]) -> None:
        """Do what only one rank may do, before any result is computed."""

    def _loaded(self) -> "AudioEncoder":
        import torch

        from mert_plugin.encoders.loading import load_encoder, placed

        if torch.cuda.is_available():
            torch.cuda.set_device(self.local_rank % torch.cuda.device_count())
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

    def work(self, folder: Path, earlier: Provenance | None) -> Provenance:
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


class Outcome(NamedTuple):
    """What happened to one file that was not up to date."""

    audio: Path
    is_computed: bool = False
    damage: str = ""
    error: str = ""


class Update:
    def __init__(self, path: Path, request: EmbedRequest, names: Mapping[Path, Path], share: RankInfo) -> None:
        """`names` maps the audio of all ranks to its .npy files."""
        self._path, self._request, self._names, self._share = path, request, names, share
        self._journal = Journal(path, share.rank)
        # By name, so that ranks agree even if files were added between their starts.
        self._shares: dict[int, dict[Path, Path]] = defaultdict(dict)
        for audio, name in names.items():
            self._shares[zlib.crc32(str(name).encode(errors="replace")) % share.ranks][audio] = name
        self.files = 0  # that this rank has taken on
        self.outdated: Sequence[tuple[Path, Path]] = ()

    def run(self, inputs: Sequence[Path]) -> Generator[Outcome, None, None]:
        """Do this rank's share. `inputs`, the paths that the user gave, tell one job's ranks from another job's."""
        share, earlier = self._share, None
        with suppress(UserError):
            earlier = with_later_settings(Output(self._path, self._request.command, is_file=False).read_record())
        self._request.begin(self._path, earlier)  # if the model is needed, ranks load it before they take turns
        job = digest(self._request.identity, [str(path) for path in inputs], share.ranks)
        with claimed_share(self._path, self._request.command, share, job) as claim:
            yield from self._run(claim)
            if share.ranks == 1 and self._journal.has_changed:
                claim.remove_files_of_killed_ranks()
                self._journal.compact()
        if self._request.is_searched and self._journal.has_changed and not running_ranks(self._path):
            from mert_plugin.inference.search import Index, NoEmbeddings

            with suppress(NoEmbeddings):
                Index(self._path)  # so that the first search is quick too

    def _computation(self, claim: Claim, work: Provenance) -> "Computation":
        from mert_plugin.inference.computing import Computation

        return Computation(self._request, work, claim.staged, self._share.threads)

    def _run(self, claim: Claim) -> Iterator[Outcome]:
        output = claim.output
        output.earlier = with_later_settings(output.earlier)
        self._request.prepare(output, list(self._names))
        work = self._request.work(self._path, output.earlier)
        is_new = not (output.earlier and output.earlier.settings == work.settings) and self._check_settings(claim, work)
        if self._share.ranks > 1:
            output.record(work)
            claim.admit_other_ranks()
        if is_new and self._share.ranks == 1:
            self._journal.entries = {}
        computation = functools.cache(lambda: self._computation(claim, work))
        folder = EmbeddingFolder(self._path, self._journal, self._names, claim.staged)
        for part in self._share.with_absent(claim.marks):
            if part.ranks > 1:
                claim.add_mark(self._share.mark(part))
            self.files += len(self._shares[part.rank])
            survey = folder.survey(self._shares[part.rank])
            if survey.edited:
                raise output.foreign(survey.edited)
            # The first release kept no journal. Its files are taken over, each if it is computed again the same.
            unlisted = [(audio, self._path / name) for audio, name in survey.unlisted]
            if unlisted and not computation().reproduces(unlisted):
                raise output.foreign(name for _, name in survey.unlisted)
            if self._share.ranks == 1:
                if is_new:
                    self._journal.clear()
                output.record(work)
            self.outdated = survey.outdated
            if survey.outdated:
                yield from self._embed(folder, computation())

    def _check_settings(self, claim: Claim, work: Provenance) -> bool:
        """Refuse a folder that has embeddings made in another way. Return whether it has none at all."""
        output, entries = claim.output, self._journal.entries
        if not any(self._journal.living()):
            return True
        if not (output.earlier and output.earlier.settings):  # the second release kept no record
            pairs = [(Path(entry.audio), entry) for entry in self._journal.living()]
            pairs += [(audio, entries[str(name)]) for audio, name in self._names.items() if str(name) in entries]
            found = ((audio, self._path / e.name) for audio, e in pairs if has_content(audio, e.audio_digest))
            if not self._computation(claim, work).reproduces(found):
                raise output.refusal("holds embeddings that could not be matched to this model and these options")
        output.require_same(work)
        return False

    def _embed(self, folder: EmbeddingFolder, computation: "Computation") -> Iterator[Outcome]:
        lost: list[tuple[Path, Path]] = []  # files whose earlier embeddings turned out to be gone
        for files, is_known in ((self.outdated, folder.has_embedded), (lost, lambda digest: False)):
            for track in computation.tracks(files, is_known):
                audio = AudioFile(track.audio, track.name, track.stamp, track.digest)
                if track.error:
                    yield Outcome(track.audio, error=track.error)
                elif not track.is_known:
                    name = folder.place(audio)
                    file = self._path / name
                    if name not in self._journal.entries and file.exists() and not computation.matches(file):
                        yield Outcome(track.audio, error=f"not the audio that {file} was made from; move that away")
                        continue
                    folder.add(audio, name, computation.result, track.fingerprint)
                    yield Outcome(track.audio, True, str(track.damage))
                elif folder.reuse(audio):
                    yield Outcome(track.audio)
                else:
                    lost.append((track.audio, track.name))
