"""The header of a catalog: the corpus's settings, and the names of the catalog's files. This imports no NumPy."""

import json
import re
from dataclasses import asdict, dataclass, field
from typing import Any

from mert_plugin.core.errors import UserError
from mert_plugin.core.stores import Store
from mert_plugin.data.generations import RECORD, Generation, read_generation

CORPUS_FORMAT = 4
BYTES_PER_SAMPLE = {"flac": 1.2, "pcm": 2.0}  # of music in each codec, roughly
PARTS_FOLDER, FINGERPRINTS_FOLDER = "record", "fingerprints"
PACKED_MARKER = {"format": CORPUS_FORMAT, "packed": True}  # all that the `corpus.json` of a packed corpus holds


@dataclass(frozen=True)
class Cutting:
    segment_seconds: float = 30.0
    min_seconds: float = 3.0


@dataclass(frozen=True)
class Header:
    music: str = ""  # the SOURCE of the last `mert prepare`
    cutting: Cutting = field(default_factory=Cutting)
    shards: int = 0
    codec: str = "flac"
    group_by: str = ""  # empty for the default, which groups by small folders
    older_ogg_seconds: list[int] = field(default_factory=list)  # lengths of Ogg tracks that libsndfile may have cut
    parts: list[str] = field(default_factory=list)  # the validation tracks, then the others by the slot of their file
    digests: str = ""  # the file that tells which part has a digest; a small catalog has none
    fingerprint_data: list[str] = field(default_factory=list)
    fingerprint_keys: list[Any] = field(default_factory=list)  # the name and the number of keys of each file

    def files(self) -> set[str]:
        fingerprints = [*self.fingerprint_data, *(name for name, _ in self.fingerprint_keys)]
        parts = {f"{PARTS_FOLDER}/{name}" for name in (*self.parts, self.digests) if name}
        return parts | {f"{FINGERPRINTS_FOLDER}/{name}" for name in fingerprints}

    def as_json(self) -> dict[str, Any]:
        return {"format": CORPUS_FORMAT, **asdict(self)}


@dataclass(frozen=True)
class Published:
    """The state of a corpus at one moment. Both fields are None for a new corpus, or for one from another tool."""

    stored: dict[str, Any] | None = None  # the header as it is stored; in formats 1 and 2, the whole catalog
    generation: Generation | None = None  # of a packed corpus

    def is_before(self, version: int) -> bool:
        """Whether there is a catalog in an earlier format. Format 3 brought fingerprints, and the catalog's parts."""
        return self.stored is not None and self.stored["format"] < version


def damaged_header(store: Store) -> UserError:
    return UserError(f"{store.location / RECORD} is not as `mert prepare` wrote it. Restore it from a copy.")


def read_published(store: Store) -> Published:
    if generation := read_generation(store):
        stored = generation.record or None
    elif store.stat(RECORD) is None:
        stored = None
    else:
        try:
            stored = json.loads(store.read(RECORD))
        except ValueError:
            raise damaged_header(store) from None
    if stored is not None and not (isinstance(stored, dict) and isinstance(stored.get("format"), int)):
        raise damaged_header(store)
    if stored and stored["format"] > CORPUS_FORMAT:
        raise UserError(f"{store.location / RECORD} has a format newer than this release's. Upgrade mert_plugin.")
    if stored and stored.get("packed"):
        raise UserError(f"{store.location} is a packed corpus that has lost its folder `generations`. Copy it again.")
    return Published(stored, generation)


def parse_header(stored: dict[str, Any], store: Store) -> Header:
    try:
        values = {name: value for name, value in stored.items() if name != "format"}
        header = Header(**{**values, "cutting": Cutting(**values["cutting"])})
        if not header.parts or not all(re.fullmatch(r"\w+/\w[\w.-]*", name) for name in header.files()):
            raise ValueError
    except (KeyError, TypeError, ValueError):
        raise damaged_header(store) from None
    return header
