"""The options of `mert prepare`, and the checks on them and on its two places."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from mert_plugin.core.errors import UserError
from mert_plugin.core.urls import Location
from mert_plugin.data.catalog_header import Cutting, Header
from mert_plugin.data.generations import LOCKS, PACKS
from mert_plugin.dsp.fingerprints import Fingerprint
from mert_plugin.prepare.destination import CUTS_FOLDER, Destination
from mert_plugin.prepare.library import AUDIO_FOLDER, is_archive, is_audio, is_hidden
from mert_plugin.prepare.sources import folder_of
from mert_plugin.prepare.splits import Grouping

LONGEST_SEGMENT_SECONDS = 3600


@dataclass(frozen=True)
class Settings:
    """None keeps what the corpus was made with, or gives the default."""

    segment_seconds: float | None = None
    min_seconds: float | None = None
    shards: int | None = None
    prune: bool = False
    codec: str | None = None
    pack: bool = False
    group_by: str | None = None
    excluded: Sequence[tuple[str, Fingerprint, str]] = ()  # the name, fingerprint and file digest of a suite's clips

    def applied_to(self, old: Header) -> Header:
        given = {name: value for name in asdict(old.cutting) if (value := getattr(self, name)) is not None}
        cutting = replace(old.cutting, **given)
        if not 0.1 <= cutting.segment_seconds <= LONGEST_SEGMENT_SECONDS:
            raise UserError(f"--segment must be between 0.1 and {LONGEST_SEGMENT_SECONDS} seconds.")
        if self.min_seconds is None:
            cutting = replace(cutting, min_seconds=min(cutting.min_seconds, cutting.segment_seconds))
        if not 0 <= cutting.min_seconds <= cutting.segment_seconds:
            raise UserError(f"--min-seconds must be between 0 and --segment, which is {cutting.segment_seconds:g}.")
        if (shards := old.shards if self.shards is None else self.shards) < 0:
            raise UserError("--shards must be 0, for none, or more.")
        group_by = old.group_by if self.group_by is None else self.group_by
        return replace(
            old,
            cutting=Cutting(float(cutting.segment_seconds), float(cutting.min_seconds)),
            shards=shards,
            codec=self.codec or old.codec,
            group_by=Grouping(group_by).text,
        )


def _is_inside(inner: Location, outer: Location) -> bool:
    return f"{inner.resolve()}/".startswith(f"{outer.resolve()}".rstrip("/") + "/")


def refuse_overlap(source: Location, data: Location) -> None:
    if isinstance(source, Path) and not source.is_dir() and folder_of(source) == source:
        raise UserError(f"{source} is not a folder. Give the folder that holds the music, or one archive.")
    if _is_inside(data, source) or any(_is_inside(source, data.resolve() / name) for name in (AUDIO_FOLDER, PACKS)):
        raise UserError(f"{data} and {source} overlap, and the source is never changed. Put DATA elsewhere.")


def refuse_other_folders(source: Location, destination: Destination) -> None:
    """A slip in either path must not mix a new corpus with other things."""
    data, store = destination.location, destination.store
    if isinstance(data, Path) and data.exists() and not data.is_dir():
        raise UserError(f"{data} is a file. Give a new folder as DATA.")
    is_begun = (destination.folder / LOCKS).is_dir() if destination.folder else any(store.list(CUTS_FOLDER))
    names = (file.name for file in data.glob("*.tsv")) if isinstance(data, Path) else (e.name for e in store.list())
    if any("/" not in name and name.endswith(".tsv") and not is_hidden(name) for name in names if _exists(data, name)):
        raise UserError(
            f"{data} holds manifests that `mert prepare` did not write, and it will not overwrite them. "
            "Choose another folder; or, to label that corpus, leave out SOURCE."
        )
    for name in () if is_begun else (entry.name for entry in store.list()):
        is_ours = name.startswith(f"{PACKS}/") or any(map(is_hidden, name.split("/")))
        if (is_audio(name) or is_archive(name)) and not is_ours and not _is_inside(data / name, source):
            raise UserError(f"{data} holds audio ({name}) and is no corpus. Give the music first, then a new folder.")


def _exists(data: Location, name: str) -> bool:
    """A first `mert prepare` that was killed may have left links that lead nowhere."""
    return not isinstance(data, Path) or (data / name).exists()
