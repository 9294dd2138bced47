"""Bring a folder of embeddings up to date. If nothing is new, this imports neither torch nor NumPy."""

import functools
import zlib
from collections import defaultdict
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from mert_plugin.errors import UserError
from mert_plugin.inference.collection.folder import Audio, EmbeddingFolder
from mert_plugin.inference.collection.journal import Journal, has_content
from mert_plugin.inference.collection.ranks import Claim, claimed_share, running_ranks
from mert_plugin.inference.collection.request import Request, with_later_settings
from mert_plugin.runtime.parallel import Share
from mert_plugin.storage.digests import digest
from mert_plugin.storage.outputs import Output, Work

if TYPE_CHECKING:
    from mert_plugin.inference.collection.computing import Computation


class Outcome(NamedTuple):
    """What happened to one file that was not up to date."""

    audio: Path
    is_computed: bool = False
    damage: str = ""
    error: str = ""


class Update:
    def __init__(self, path: Path, request: Request, names: Mapping[Path, Path], share: Share) -> None:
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
            from mert_plugin.inference.collection.search.index import Index, NoEmbeddings

            with suppress(NoEmbeddings):
                Index(self._path)  # so that the first search is quick too

    def _computation(self, claim: Claim, work: Work) -> "Computation":
        from mert_plugin.inference.collection.computing import Computation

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

    def _check_settings(self, claim: Claim, work: Work) -> bool:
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
                audio = Audio(track.audio, track.name, track.stamp, track.digest)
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
