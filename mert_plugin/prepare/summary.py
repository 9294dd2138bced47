"""What a run of `mert prepare` has done, for the terminal and for `left_out.csv`."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from mert_plugin.config.task import SAMPLE_RATE_HZ
from mert_plugin.core.errors import listed
from mert_plugin.core.files import csv_text, writing_to
from mert_plugin.core.urls import Location
from mert_plugin.data.catalog import Catalog
from mert_plugin.data.tracks import ARCHIVE, DUPLICATE, IN_CORPUS, MISSING, PRESENT, REPLACED

REPORT = "left_out.csv"
_MOST_SHOWN = 10


@dataclass
class Names:
    """A count of things, and the first few of them."""

    count: int = 0
    first: list[str] = field(default_factory=list)

    def add(self, name: str) -> None:
        self.count += 1
        self.first += [name] * (len(self.first) < _MOST_SHOWN)

    @classmethod
    def of(cls, names: Iterable[str]) -> "Names":
        collected = cls()
        for name in names:
            collected.add(name)
        return collected

    def __str__(self) -> str:
        return ", ".join(self.first[:3]) + (f" and {self.count - 3} more" if self.count > 3 else "")


@dataclass
class Changes:
    added: Names = field(default_factory=Names)
    moved: Names = field(default_factory=Names)
    changed: Names = field(default_factory=Names)
    back: Names = field(default_factory=Names)
    missing: Names = field(default_factory=Names)
    pruned: Names = field(default_factory=Names)
    withdrawn: Names = field(default_factory=Names)  # from validation


class Summary:
    def __init__(
        self, catalog: Catalog, changes: Changes, others: Counter[str] | None, by_artist: bool, report: Path
    ) -> None:
        """Writes the `report`. `others` counts the source's files that are not music, and is None without a source."""
        self.changes, self._is_new = changes, not catalog.header.music
        self.tracks, self.segments, self._samples = catalog.totals()
        self._others = Counter[str]() if others is None else others + others_in_archives(catalog)
        self._replaced = catalog.count(REPLACED)
        self._without_artist = catalog.count_without_artist() if by_artist else 0
        self._left_out, self._used_in_part, self._older_copies = Names(), Names(), Names()
        with writing_to(report), open(report, "w", encoding="utf-8", errors="surrogateescape", newline="") as file:
            file.write(csv_text([("file", "reason")]))
            for names, rows in (
                (self._left_out, _left_out(catalog)),
                (self._used_in_part, _used_in_part(catalog)),
                (self._older_copies, _older_copies(catalog)),
                (Names(), _missing(catalog)),
            ):
                for row in rows:
                    names.add(": ".join(row))
                    file.write(csv_text([row]))

    def describe(self, data: Location) -> str:
        changes, others, hours = self.changes, self._others, self._samples / SAMPLE_RATE_HZ / 3600
        lines = [
            f"{self.tracks} tracks gave {self.segments} segments, {hours:.2f} hours, in {data}.",
            f"{changes.added.count} added, {changes.moved.count} moved, {changes.changed.count} changed, "
            f"{changes.missing.count} missing, {self._left_out.count + others.total()} skipped.",
        ]
        for title, names in (
            ("Added", Names() if self._is_new else changes.added),
            ("Moved", changes.moved),
            ("Changed", changes.changed),
            ("Back again", changes.back),
            ("Missing from the source. Their segments stay in the corpus until --prune", changes.missing),
            ("Pruned", changes.pruned),
            ("No longer in validation, since new training music is tied to them", changes.withdrawn),
            (f"Left out; {data / REPORT} lists them all", self._left_out),
            ("Used in part", self._used_in_part),
            ("Copies that stay in the manifests, so that runs on this corpus can continue", self._older_copies),
        ):
            lines += [f"{title}:", *(f"  {name}" for name in names.first)] if names.count else []
            lines += [f"  and {names.count - len(names.first)} more"] if names.count > len(names.first) else []
        if others:
            lines.append(f"Not audio: {listed((f'{n} {suffix}' for suffix, n in others.most_common()), 20)}.")
        if self._without_artist:
            lines.append(
                f"{self._without_artist} of {self.tracks} tracks have no artist, so each is a group of its own."
            )
        if self._replaced:
            lines.append(f"The earlier segments of {self._replaced} tracks are no longer used. --prune deletes them.")
        return "\n".join(lines)


def others_in_archives(catalog: Catalog) -> Counter[str]:
    """The members that are not audio, by suffix."""
    return sum((Counter(archive.others) for archive in catalog.tracks(ARCHIVE)), Counter[str]())


def _left_out(catalog: Catalog) -> Iterator[tuple[str, str]]:
    for track in catalog.left_out():
        originals = catalog.with_content(track.content, PRESENT) if track.state == DUPLICATE else []
        if reason := f"a copy of {originals[0].source}" if originals else track.left_out or track.reason:
            yield track.source, reason
    yield from catalog.source_files.skipped()


def _used_in_part(catalog: Catalog) -> Iterator[tuple[str, str]]:
    for track in catalog.used_in_part():
        remarks = [track.damage, f"{track.silent_segments} silent segments" * bool(track.silent_segments)]
        yield from ((track.source, f"{remark}; the rest is kept") for remark in remarks if remark)


def _older_copies(catalog: Catalog) -> Iterator[tuple[str, str]]:
    """Those that were in the manifests before they were known to be copies."""
    for track in catalog.copies_in_manifests():
        originals = catalog.with_content(track.copy_of, *IN_CORPUS)
        leak = ", which is in the other split" * bool(originals and originals[0].split != track.split)
        yield track.source, f"{track.reason}{leak}; kept until --prune"


def _missing(catalog: Catalog) -> Iterator[tuple[str, str]]:
    return ((track.source, "missing; its segments are kept") for track in catalog.tracks(MISSING) if not track.omitted)
