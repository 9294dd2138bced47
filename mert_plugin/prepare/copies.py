"""Finding the tracks that are the same recording. Copies count once, and related tracks share a split."""

from collections.abc import Callable, Iterable, Sequence

from mert_plugin.config.task import SAMPLE_RATE_HZ
from mert_plugin.core.files import digest
from mert_plugin.core.parallel import batches, in_threads
from mert_plugin.data.catalog import IN_CORPUS, IN_MANIFESTS, MISSING, PRESENT, SUITE, Catalog, Track
from mert_plugin.dsp.decoding import rated
from mert_plugin.dsp.fingerprints import MOST_UNHELD_SECONDS, MOST_UNHELD_SHARE, Fingerprint, Match

BATCH_TRACKS = 2000  # searched for in one pass over the index
_LOSSLESS_SUFFIXES = (".wav", ".wave", ".w64", ".flac", ".aif", ".aiff", ".alac", ".ape", ".wv", ".tta")


def add_fingerprints(record: Catalog, fingerprint_of: Callable[[Track], bytes], threads: int) -> None:
    """Gives every track of the corpus a fingerprint. Those that are new get into the table `unchecked`."""
    tracks, database = record.tracks, record.database
    database.run("INSERT INTO unchecked SELECT id FROM unmatched")

    def look_up(track: Track) -> tuple[Track, Track | None, bytes]:
        same = tracks.first("content = ? AND fingerprint IS NOT NULL", track.content)
        return track, same, b"" if same else fingerprint_of(track)

    for track, same, stored in in_threads(look_up, tracks.each(f"{IN_CORPUS} AND fingerprint IS NULL"), threads):
        if same:
            tracks.update(track, fingerprint=same.fingerprint)
            continue
        keys = Fingerprint.from_bytes(stored).keys() if stored else []
        tracks.update(track, fingerprint=record.sounds.add(track.content, stored, keys) if keys else "")
        database.run("INSERT OR IGNORE INTO unchecked VALUES (?)", track.id)
    record.sounds.flush()


def exclude(record: Catalog, clips: Iterable[tuple[str, Fingerprint, str]]) -> None:
    """Leaves out the tracks that share audio with a suite's clips, each of which has a name and a file's digest.

    The record keeps the clips' fingerprints, so music that is added later is kept out too.
    """
    tracks = record.tracks
    for batch in batches(clips, BATCH_TRACKS):
        prints, names = [], []
        for name, fingerprint, file in batch:
            content = digest(file, stored := fingerprint.to_bytes())
            if not tracks.first("content = ?", content):
                pointer = record.sounds.add(content, stored, fingerprint.keys()) if fingerprint else ""
                tracks.insert(
                    Track(name, [], content=content, file=file, unit=content, fingerprint=pointer, state=SUITE)
                )
                prints.append(fingerprint)
                names.append(name)
        for name, matches in zip(names, record.matches(prints)):
            for track, _ in matches:
                _exclude(record, track.content, name)
    record.sounds.flush()
    for clip in tracks.each(f"state = '{SUITE}' AND file IN (SELECT file FROM tracks WHERE samples AND file != '')"):
        for track in tracks.all("file = ?", clip.file):
            _exclude(record, track.content, clip.source)


def _exclude(record: Catalog, content: str, clip: str) -> None:
    for track in record.tracks.all(f"content = ? AND {IN_CORPUS} AND omitted != 'excluded'", content):
        record.tracks.update(track, omitted="excluded", copy_of="", reason=f"excluded: it has the audio of {clip}")


def find_copies(record: Catalog, prune: bool, rechecks: bool = False) -> None:
    """Leaves new copies out, and fills the table `related` with the pairs of tracks that must share a split.

    Two copies that were both in the manifests before they had fingerprints stay there until `prune`, because runs on
    that corpus must be able to continue. `rechecks` judges all recorded copies again.
    """
    tracks, database = record.tracks, record.database
    original = f"SELECT 1 FROM tracks WHERE content = copy.copy_of AND {IN_MANIFESTS}"
    orphans = f"id IN (SELECT id FROM tracks AS copy WHERE copy_of != '' AND NOT EXISTS ({original}))"
    database.run("INSERT INTO entering SELECT id FROM unmatched")
    _check(record, "omitted = 'conflict' OR " + ("copy_of != ''" if rechecks else orphans))
    _check(record, orphans)  # those whose original has just given way to a better copy
    for track in tracks.each(f"{IN_MANIFESTS} AND copy_of != ''") if prune else ():
        tracks.update(track, omitted="copy")


def _check(record: Catalog, reopened: str) -> None:
    """Settles the tracks in the table `unchecked`, and those that meet the condition `reopened`."""
    tracks, database = record.tracks, record.database
    for track in tracks.each(f"{IN_CORPUS} AND omitted != 'excluded' AND ({reopened})"):
        database.run("INSERT OR IGNORE INTO unchecked VALUES (?)", track.id)
        if track.omitted:
            database.run("INSERT OR IGNORE INTO entering VALUES (?)", track.id)
        tracks.update(track, omitted="", reason="", copy_of="")

    # Of copies that are equally good, the first counts: one in use, then the longest, then the largest file.
    order = "id IN (SELECT id FROM entering), split != 'valid', samples DESC, json_extract(stamp, '$[0]') DESC, source"
    condition = "id IN (SELECT id FROM unchecked) AND omitted = '' AND fingerprint != ''"
    database.run(f"DELETE FROM unchecked WHERE id NOT IN (SELECT id FROM tracks WHERE {condition})")
    for batch in batches(tracks.each(condition, order=order), BATCH_TRACKS):
        for track, matches in zip(batch, _matches(record, batch)):
            # The earlier tracks of this batch have been judged since the search.
            matches = [(tracks.all("id = ?", other.id)[0], match) for other, match in matches]
            database.run("DELETE FROM unchecked WHERE id = ?", track.id)
            _settle(record, track, matches)


def _matches(record: Catalog, batch: Sequence[Track]) -> list[list[tuple[Track, Match]]]:
    prints = [record.sounds.load(str(track.fingerprint)) for track in batch]
    return record.matches(prints, [track.content for track in batch])


def related_in_validation(record: Catalog) -> list[tuple[int, int]]:
    """The ids of each pair of validation tracks that share material."""
    valid = list(record.tracks.each(f"{IN_MANIFESTS} AND split = 'valid' AND fingerprint != ''"))
    pairs = ((track, other) for track, matches in zip(valid, _matches(record, valid)) for other, _ in matches)
    return [(track.id, other.id) for track, other in pairs if other.is_in_manifests and other.split == "valid"]


def _quality(track: Track) -> list[int]:
    """Before format 4 the record has only the file's name and size to go by."""
    size = track.stamp[0] if track.stamp and track.source == track.unit else 0
    is_lossless = track.source.lower().endswith(_LOSSLESS_SUFFIXES)
    return track.quality or rated(SAMPLE_RATE_HZ, is_lossless, 8 * size / track.seconds)


def _settle(record: Catalog, track: Track, matches: Sequence[tuple[Track, Match]]) -> None:
    """A track is left out only if the corpus has nearly all of its sound."""
    tracks, database = record.tracks, record.database
    for other, match in matches:
        if other.state == SUITE or (other.omitted == "excluded" and match.is_copy):
            _exclude(record, track.content, other.source)
            return
    earlier = [pair for pair in matches if not database.value("SELECT 1 FROM unchecked WHERE id = ?", pair[0].id)]
    is_entering = database.value("SELECT 1 FROM entering WHERE id = ?", track.id)
    counted = [(other, match) for other, match in earlier if other.is_in_manifests and not other.copy_of]

    def gives_way(other: Track, match: Match) -> bool:
        is_better = is_entering and match.second_is_copy and _quality(track) > _quality(other)
        return match.first_is_copy and not is_better

    def leave_out(copy: Track, original: Track) -> None:
        omitted = "copy" if is_entering else ""
        tracks.update(copy, omitted=omitted, copy_of=original.content, reason=f"a copy of {original.source}")

    if original := next((other for other, match in counted if gives_way(other, match)), None):
        leave_out(track, original)
    elif is_entering and {other.split for other, _ in counted} >= {"train", "valid"} and _is_mix(track, counted):
        reason = "its sound, name or group ties it to tracks in both splits, which hold all of its music"
        tracks.update(track, omitted="conflict", reason=reason)
    else:
        for copy in (other for other, match in counted if match.second_is_copy):
            leave_out(copy, track)
    for other, match in earlier if is_entering else ():
        if other.split or (other.state in (PRESENT, MISSING) and other.omitted in ("", "copy")):
            database.run("INSERT INTO related VALUES (?, ?, ?)", track.id, other.id, match.holds_second)


def _is_mix(track: Track, matches: Sequence[tuple[Track, Match]]) -> bool:
    """Whether nearly all of `track` consists of other tracks."""
    held, reached = 0.0, 0.0
    for start, seconds in sorted((max(0, m.offset_seconds), m.seconds) for _, m in matches if m.holds_second):
        held, reached = held + max(0, start + seconds - max(start, reached)), max(reached, start + seconds)
    return track.seconds - held <= min(MOST_UNHELD_SHARE * track.seconds, MOST_UNHELD_SECONDS)
