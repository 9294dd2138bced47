"""Which teacher made a corpus's labels."""

import hashlib
import re
import zipfile
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

import numpy as np

from mert_plugin.config.task import teacher_name
from mert_plugin.core.errors import UserError
from mert_plugin.core.files import read_json
from mert_plugin.data.labels import Labels
from mert_plugin.data.layout import AnyLayout, PackedLayout
from mert_plugin.data.unpacked import Manifest

LABELS_RECORD = "labels.json"  # the identity of each label set's teacher
TEACHERS_FOLDER = "teachers"
_PREPARED_CLIP = re.compile(r"(.*)/audio/[0-9a-f]{2}/[^/]+/\d+\.(?:flac|wav)", re.DOTALL)
_MOST_TRACED = 2000


def identity_of_arrays(arrays: Iterable[np.ndarray]) -> str:
    return hashlib.sha256(b"".join(array.tobytes() for array in arrays)).hexdigest()


def codes_folder(corpus: Path, teacher: str, identity: str) -> Path:
    name = identity if re.fullmatch("[0-9a-f]{64}", identity) else hashlib.sha256(identity.encode()).hexdigest()
    return corpus / TEACHERS_FOLDER / teacher / f"codes-{name[:8]}"


def lines_file(corpus: Path, label: str, identity: str) -> Path:
    """The file with the `line_digest` of every line that this teacher has written."""
    return codes_folder(corpus, teacher_name(label), identity) / f"lines.{label}.npy"


def saved_identity(corpus: Path, teacher: str) -> str | None:
    """The identity of a built-in teacher, computed from the files that it has saved."""
    folder = corpus / TEACHERS_FOLDER / teacher
    if (folder / "model.json").is_file():
        return str(read_json(folder / "model.json")["identity"])
    with suppress(OSError, ValueError, EOFError, zipfile.BadZipFile), np.load(folder / "fitted.npz") as stored:
        return identity_of_arrays(stored[name] for name in stored.files if name != "format")
    return None


def identities(corpus: Path, labels: Iterable[str], record: Path | None = None) -> dict[str, str]:
    """The identity of each label set's teacher, if known. A corpus of format 1 has only the teacher's own files."""
    record = record or corpus / LABELS_RECORD
    stored = read_json(record) if record.is_file() else None
    known = stored["teachers"] if isinstance(stored, dict) and isinstance(stored.get("teachers"), dict) else {}
    found = {label: known.get(label) or saved_identity(corpus, teacher_name(label)) for label in labels}
    return {label: identity for label, identity in found.items() if identity}


def identities_in(layout: AnyLayout, labels: Iterable[str]) -> dict[str, str]:
    """As `identities`, for a corpus that may be packed."""
    if isinstance(layout, PackedLayout) and not layout.label_files:
        known = layout.identities()
        return {label: known[label] for label in labels if label in known}
    return identities(layout.label_dir, labels)


class TeacherCheck:
    """Refuses label files whose lines come from several teachers, as those of corpora joined by hand may."""

    def __init__(self, corpus: Path, own: Mapping[str, str]) -> None:
        self._corpus = corpus
        self._first = {label: (identity, corpus) for label, identity in own.items()}

    def __call__(self, label: str, labels: Labels, manifest: Manifest) -> None:
        if labels.digests is None:
            return
        unexplained, is_recorded = np.ones(len(manifest), bool), False
        if label in self._first and (file := lines_file(self._corpus, label, self._first[label][0])).is_file():
            unexplained, is_recorded = ~np.isin(labels.digests, np.load(file)), True
        for corpus, rows in self._other_corpora(manifest, np.flatnonzero(unexplained)).items():
            if (identity := identities(corpus, [label]).get(label)) is None:
                continue
            file = lines_file(corpus, label, identity)
            theirs = (
                np.isin(labels.digests, np.load(file)) if file.is_file() else np.isin(np.arange(len(manifest)), rows)
            )
            if not (theirs & unexplained).any():
                continue  # only its audio is borrowed
            first_identity, first_corpus = self._first.setdefault(label, (identity, corpus))
            if identity != first_identity and (file.is_file() or first_corpus != self._corpus):
                raise self._mixed(label, labels.where(rows[0]), f"of {corpus}, not that of {first_corpus}")
            unexplained &= ~theirs
        if is_recorded and unexplained.any():
            where = labels.where(int(np.argmax(unexplained)))
            raise self._mixed(label, where, f"that is not the one in {self._corpus / TEACHERS_FOLDER}")

    def _other_corpora(self, manifest: Manifest, rows: np.ndarray) -> dict[Path, list[int]]:
        """The other prepared corpora that hold the audio of `rows`, judged by an even sample of them."""
        found: dict[str, list[int]] = {}
        for row in rows[:: max(1, len(rows) // _MOST_TRACED)].tolist():
            if match := _PREPARED_CLIP.fullmatch(manifest.audio(row)):
                found.setdefault(match[1], []).append(row)
        return {Path(name): rows for name, rows in found.items() if Path(name).resolve() != self._corpus.resolve()}

    def _mixed(self, label: str, where: str, whose: str) -> UserError:
        return UserError(
            f"{where} comes from a teacher {whose}, so its codes mean something else. Were two corpora joined? "
            f"Label all clips with one: `mert prepare DATA --teacher {teacher_name(label)}`, with no other "
            f"{label} files in DATA; or link to all the music from one folder, and prepare that."
        )
