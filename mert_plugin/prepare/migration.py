"""Reading the catalog of a corpus of format 1 or 2, which was all in `corpus.json`. Every track keeps its split."""

import struct
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from mert_plugin.config.task import SAMPLE_RATE_HZ
from mert_plugin.core.errors import UserError
from mert_plugin.core.files import read_json
from mert_plugin.data.catalog import Catalog
from mert_plugin.data.catalog_header import Cutting, Header, Published, damaged_header, parse_header
from mert_plugin.data.tracks import CODEC_SUFFIXES, DUPLICATE, FORMER, MISSING, PRESENT, REPLACED, UNUSABLE, Track
from mert_plugin.data.unpacked import Manifest
from mert_plugin.prepare.destination import Destination
from mert_plugin.prepare.library import AUDIO_FOLDER
from mert_plugin.prepare.scan import OGG_SUFFIXES
from mert_plugin.prepare.unpacked import track_folder

_STATES = {"replaced": REPLACED, "unused": DUPLICATE, "missing": MISSING, "tracks": PRESENT}  # the latest come last


def catalog_of(destination: Destination, published: Published) -> Catalog:
    """The catalog in today's format; an empty one for a new corpus. Nothing is written to the corpus."""
    store, stored = destination.store, published.stored
    if stored is None or not published.is_before(3):
        return Catalog(store, parse_header(stored, store) if stored else Header(), destination.new_scratch())
    try:
        if stored["format"] == 1:
            stored = _from_format_1(stored, Path(str(destination.location)))
        catalog = Catalog(store, _header(stored), destination.new_scratch())
        for track in _tracks(stored):
            catalog.insert(track)
    except (AttributeError, LookupError, TypeError, ValueError, struct.error):
        raise damaged_header(store) from None
    return catalog


def _codec(segments: list[Any]) -> str:
    return ("pcm" if segments[0][0].endswith(CODEC_SUFFIXES["pcm"]) else "flac") if segments else ""


def _header(stored: dict[str, Any]) -> Header:
    used = [*stored.get("tracks", ()), *stored.get("missing", ())]
    known = (track for name in _STATES for track in stored.get(name, ()))
    oggs = (track for track in known if track["source"].lower().endswith(OGG_SUFFIXES))
    seconds = sorted({sum(samples for _, samples in track["segments"]) // SAMPLE_RATE_HZ for track in oggs})
    codec = (_codec(used[0]["segments"]) if used else "") or "flac"
    return Header(stored["music"], Cutting(**stored["cutting"]), stored["shards"], codec, older_ogg_seconds=seconds)


def _tracks(stored: dict[str, Any]) -> Iterator[Track]:
    """Format 2 kept the split of each digest in `sides`, and the last split of each name in `splits`."""
    by_digest, by_name = stored.get("sides", {}), stored["splits"]
    used = [Track(**track) for name in ("tracks", "missing") for track in stored.get(name, ())]
    for digest in sorted(by_digest.keys() - {digest for track in used for digest in track.digests}):
        content, file = (digest, "") if len(digest) == 16 else ("", digest)
        yield Track("", [], content=content, file=file, unit=digest, state=FORMER, split=by_digest[digest])
    for name in sorted(by_name.keys() - {track["source"] for track in stored.get("tracks", ())}):
        yield Track(name, [], unit=name, state=FORMER, split=by_name[name])
    for name, state in _STATES.items():
        for track in (Track(**fields) for fields in stored.get(name, ())):
            split = next((by_digest[digest] for digest in track.digests if digest in by_digest), "")
            # An older decoder may have been wrong about these, so they are read once more.
            is_in_doubt = bool(track.damage) or (track.left_out or "").startswith(("unreadable", "silent"))
            track = replace(track, unit=track.source, codec=_codec(track.segments), is_in_doubt=is_in_doubt)
            yield replace(track, state=state if track.segments else UNUSABLE, split="" if name == "unused" else split)


def _from_format_1(stored: dict[str, Any], data: Path) -> dict[str, Any]:
    """Format 1 kept each track's entry beside its segments, and a split for each name that a source ever had."""
    tracks = []
    for source in stored["splits"]:
        with suppress(UserError, KeyError, TypeError):
            track = read_json(data / AUDIO_FOLDER / track_folder(source) / "track.json")
            track = vars(Track(**{**track, "stamp": track["stamp"][:2], "cutting": track["stamp"][2:]}))
            tracks += [track] if track["segments"] else []
    manifests = [Manifest(file) for split in ("train", "valid") if (file := data / f"{split}.tsv").is_file()]
    listed = {manifest.name(row) for manifest in manifests for row in range(len(manifest))}
    used = {track["content"]: track for track in reversed(tracks) if track["segments"][0][0] in listed}
    sides = {track["content"]: stored["splits"][track["source"]] for track in (*tracks, *used.values())}
    others = [track for track in tracks if used.get(track["content"]) is not track]
    return {**stored, "tracks": list(used.values()), "replaced": others, "sides": sides}
