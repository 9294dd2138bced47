"""Which teacher made a corpus's labels."""

import hashlib
import re
import zipfile
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import numpy as np

from mert_plugin.config.task import teacher_name
from mert_plugin.core.files import read_json

LABELS_RECORD = "labels.json"  # the identity of each label set's teacher
TEACHERS_FOLDER = "teachers"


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
