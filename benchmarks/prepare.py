"""`mert prepare` at scale: the files of a packed corpus, adding one track, and what fingerprints cost."""

import argparse
import multiprocessing
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from pathlib import Path

import numpy as np
import soundfile

from mert_plugin.core.parallel import RankInfo
from mert_plugin.core.stores import store_at
from mert_plugin.data import packs as writer
from mert_plugin.data.catalog import COLUMNS, Catalog
from mert_plugin.data.catalog_header import Header
from mert_plugin.data.generations import Generation, Pack, publish
from mert_plugin.data.tracks import ARCHIVE, Track, segment_name
from mert_plugin.dsp.fingerprints import Fingerprinter
from mert_plugin.prepare.pipeline import Settings, build_corpus

RATE_HZ = 24_000
TRACK_SEGMENTS, TRACK_KEYS, PACK_TRACKS, SHARD_TRACKS = 19, 90, 60, 1000  # 90 keys are those of a 3-minute song


def _prepare(music: Path, data: Path, settings: Settings, pack_bytes: int, has_fingerprints: bool) -> tuple:
    writer.PACK_BYTES = pack_bytes
    if not has_fingerprints:
        Fingerprinter.add = lambda printer, block: None
    began, cpu = time.perf_counter(), time.process_time()
    summary = build_corpus(music, data, settings, {}, RankInfo.of({})).summary
    seconds, cpu = time.perf_counter() - began, time.process_time() - cpu
    return summary, seconds, cpu, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def prepare(music: Path, data: Path, settings: Settings, pack_bytes: int = 1 << 30, has_fingerprints: bool = True):
    """Runs in a process of its own. Returns the summary, the seconds, the CPU seconds and the peak megabytes."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
        return pool.submit(_prepare, music, data, settings, pack_bytes, has_fingerprints).result()


def write_melodies(folder: Path, count: int, seconds: int = 6) -> None:
    """Random notes over noise: each track has its own fingerprint, and compresses about as well as music."""
    folder.mkdir(exist_ok=True)
    rng, times = np.random.default_rng(count), np.arange(RATE_HZ // 4) / RATE_HZ
    notes = np.sin(2 * np.pi * np.geomspace(100, 4000, 200)[:, None] * times) * np.exp(-8 * times) / 8
    for number in range(count):
        melody = notes[rng.integers(200, size=(4, 4 * seconds))].sum(axis=0).ravel()
        soundfile.write(folder / f"{count}-{number}.wav", melody + rng.normal(0, 0.005, len(melody)), RATE_HZ)


def count_files(folder: Path, segments: int) -> None:
    """Segments and packs are both 1/300 of their real size, so the number of packs is that of 30 s segments."""
    write_melodies(folder / "music", segments // 20, seconds=2)
    summary, *_ = prepare(folder / "music", folder / "data", Settings(0.1, pack=True), (1 << 30) // 300)
    files, packs = (len(list(store_at(folder / "data").list(name))) for name in ("", "packs"))
    print(f"{summary.segments} segments: {files} files, of which {packs} are packs. Each teacher adds one a pack.")


def write_synthetic_corpus(music: Path, data: Path, count: int, scratch: Path) -> None:
    """A packed corpus of `count` tracks from tar shards. Its catalog is real, and its packs and shards are empty."""
    rng, packs, store = np.random.default_rng(0), [], store_at(data)
    (data / "packs").mkdir(parents=True)
    music.mkdir()
    with closing(Catalog(store, Header(), scratch)) as catalog:
        for first in range(0, count, SHARD_TRACKS):
            (shard := music / f"{first:08d}.tar").touch()
            stamp, members = [0, shard.stat().st_mtime_ns, shard.stat().st_ctime_ns], min(SHARD_TRACKS, count - first)
            pointer = catalog.fingerprints.add("0" * 16, b"0", rng.integers(1 << 46, size=TRACK_KEYS * members))
            common = {"cutting": [30.0, 3.0], "unit": shard.name}
            catalog.insert(Track(shard.name, stamp, state=ARCHIVE, members=members, **common))
            for start in range(first, first + members, PACK_TRACKS):
                packs.append(pack := Pack(f"{start:032x}", 0, PACK_TRACKS * TRACK_SEGMENTS, 0, 0))
                (data / pack.file).touch()
                segments = [[segment_name(pack.file, n, "flac"), 30 * RATE_HZ] for n in range(TRACK_SEGMENTS)]
                split = "valid" if 0 < start <= 200 else "train"
                track = Track("", stamp, segments, codec="flac", fingerprint=pointer, split=split, **common)
                _insert_copies(catalog, track, min(PACK_TRACKS, first + members - start))
        catalog.fingerprints.flush()
        header = catalog.save(Header(str(music)))
        catalog.files.upload(header.files())
    publish(store, Generation(packs=packs, record=header.as_json()))


def _insert_copies(catalog: Catalog, track: Track, count: int) -> None:
    """In SQL, which is quicker. Each copy gets a random name and random digests."""
    template = catalog.insert(track)
    own = {"content": "lower(hex(randomblob(8)))", "file": "lower(hex(randomblob(16)))"}
    own["source"] = "CAST(? || '/' || hex(randomblob(12)) || '.mp3' AS BLOB)"
    values, numbers = ", ".join(own.get(name, name) for name in COLUMNS), f"json_each('{[0] * count}')"
    sql = f"INSERT INTO tracks ({', '.join(COLUMNS)}) SELECT {values} FROM tracks, {numbers} WHERE tracks.id = ?"
    catalog.database.run(sql, track.unit.encode(), template.id)
    catalog.delete(template)


def add_one_track(folder: Path, count: int) -> None:
    music, data = folder / "music", folder / "data"
    write_synthetic_corpus(music, data, count, folder / "scratch")
    before = {entry.name for entry in store_at(data).list()}
    write_melodies(music, 1, seconds=180)
    summary, seconds, cpu, megabytes = prepare(music, data, Settings())
    assert (summary.tracks, summary.changes.added.count, summary.changes.missing.count) == (count + 1, 1, 0)
    written = sum(entry.size for entry in store_at(data).list() if entry.name not in before) / 2**20
    print(
        f"Adding one track to {count} ({summary.segments} segments): {seconds:.1f} s, {cpu:.1f} s of CPU, "
        f"{megabytes:.0f} MB of memory, {written:.0f} MB written"
    )


def fingerprint_cost(folder: Path, counts: list[int], music: Path | None) -> None:
    for count in [0] if music else counts:
        with tempfile.TemporaryDirectory(dir=folder) as own:
            source = music or Path(own, "music")
            if not music:
                write_melodies(source, count)
            (summary, _, ours, _), (_, _, plain, _) = (
                prepare(source, Path(own, str(has)), Settings(pack=True), has_fingerprints=has) for has in (True, False)
            )
        print(
            f"{summary.tracks} tracks: {ours:.1f} s of CPU, {1000 * ours / summary.tracks:.1f} ms a track, "
            f"{ours / plain:.2f}× the time without fingerprints"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--files", type=int, metavar="SEGMENTS", help="count the files of a packed corpus, e.g. 100000")
    parser.add_argument("--add", type=int, metavar="TRACKS", help="add a track to a corpus of this size, e.g. 1000000")
    parser.add_argument("--fingerprints", type=int, nargs="*", metavar="TRACKS", help="e.g. 3000 30000")
    parser.add_argument("--music", type=Path, help="for --fingerprints, real music instead of 6 s melodies")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        for name in ("files", "add"):
            Path(scratch, name).mkdir()
        if arguments.files:
            count_files(Path(scratch, "files"), arguments.files)
        if arguments.add:
            add_one_track(Path(scratch, "add"), arguments.add)
        if arguments.fingerprints is not None:
            fingerprint_cost(Path(scratch), arguments.fingerprints, arguments.music and arguments.music.absolute())


if __name__ == "__main__":
    main()
