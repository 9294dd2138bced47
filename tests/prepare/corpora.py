"""Making small corpora, and reading them without the package's own readers."""

import errno
import functools
import gc
import io
import itertools
import json
import os
import shutil
import signal
import sys
import tempfile
import threading
import zipfile
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import numpy as np
import soundfile
import torch

from mert_plugin.cli.main import main
from mert_plugin.core.stores import RemoteStore, store_at
from mert_plugin.data.catalog import Catalog
from mert_plugin.data.catalog_header import Header, parse_header, read_published
from mert_plugin.data.generations import read_generation
from mert_plugin.dsp.synthesis import synthesise
from mert_plugin.prepare import destination
from mert_plugin.teachers import register_teacher
from mert_plugin.teachers.base import Teacher
from tests.helpers import tone

OPTIONS = ("--segment=0.5", "--min-seconds=0.5", "--teacher=peak")


@register_teacher("peak")
class PeakTeacher(Teacher):
    """Its label is the number of the piece."""

    def __init__(self, setup):
        super().__init__(setup)
        self.codebooks, self.identity = {"peak_0": 200}, "peaks"

    def forward(self, waveforms, lengths=None):
        return (200 * waveforms.abs().amax(dim=1)).round().long()[None, :, None].expand(1, -1, 99)


def write_piece(path, number):
    """All are equally long, and too plain to have a fingerprint. Its peak tells its number."""
    path.parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, tone(1, frequency_hz=600) * number / 100, 24000)


@functools.cache
def song(number, seconds=12):
    """Synthetic music at 24 kHz, which has a fingerprint."""
    return synthesise(np.random.default_rng(number), seconds)


def other_version(samples, change):
    """With a "solo" over the last third, or with another "ending" for the last 30%."""
    other, start = song(99, len(samples) // 24000), int(len(samples) * (2 / 3 if change == "solo" else 0.7))
    return np.r_[samples[:start], (samples[start:] + other[start:]) / 1.5 if change == "solo" else other[start:]]


def write_song(path, samples, rate_hz=24000, artist=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    with soundfile.SoundFile(path, "w", rate_hz, 1) as file:
        if artist:
            file.artist = artist
        file.write(samples)
    return path


class Clip(NamedTuple):
    samples: bytes
    labels: dict


def _samples(file):
    return soundfile.read(file, dtype="int16")[0].tobytes()


def is_packed(data):
    return read_generation(store_at(data)) is not None


def clips_of(data):
    """The clips of each split, in order. Those of a packed corpus are read with `zipfile` and NumPy."""
    if (generation := read_generation(store := store_at(data))) is None:
        return {path.stem: _unpacked_clips(path) for path in sorted(data.glob("*.tsv")) if path.exists()}
    packs = [_packed_clips(store, generation, pack) for pack in generation.packs]
    indexes = {name: np.load(io.BytesIO(store.read(split.index))) for name, split in generation.splits.items()}
    return {
        name: [clip for track in index for clip in packs[track["pack"]][track["first"] :][: track["count"]]]
        for name, index in indexes.items()
    }


def _unpacked_clips(manifest):
    files = (file for file in manifest.parent.glob(f"{manifest.stem}.*") if file != manifest and file.exists())
    labels = {file.suffix[1:]: file.read_text().splitlines() for file in files}
    names = [row.split("\t")[0] for row in manifest.read_text().splitlines()[1:]]
    assert all(len(lines) == len(names) for lines in labels.values())
    return [
        Clip(_samples(manifest.parent / "audio" / name), {n: list(map(int, labels[n][row].split())) for n in labels})
        for row, name in enumerate(names)
    ]


def _packed_clips(store, generation, pack):
    with zipfile.ZipFile(io.BytesIO(store.read(pack.file))) as archive:
        audio = [_samples(archive.open(name)) for name in archive.namelist() if name.endswith((".flac", ".wav"))]
    lengths, labels = np.array([len(samples) // 2 for samples in audio]), {}
    starts = (np.cumsum(lengths) - lengths) // 320 + np.arange(len(audio))
    for teacher in generation.teachers.values():
        for name, column in zip(teacher.sets, np.load(io.BytesIO(store.read(teacher.file(pack)))).T):
            labels[name] = [column[start:][: -(-length // 320)] for start, length in zip(starts, lengths)]
    return [Clip(samples, {n: labels[n][row].tolist() for n in labels}) for row, samples in enumerate(audio)]


def cataloged_tracks(data, *states):
    store = store_at(data)
    header = parse_header(read_published(store).stored, store)
    with tempfile.TemporaryDirectory() as scratch, closing(Catalog(store, header, Path(scratch))) as catalog:
        catalog.load_all()
        return list(catalog.tracks(*states))


def empty_catalog(folder):
    return Catalog(store_at(folder), Header(), folder / "scratch")


def splits_of(data):
    """The split of each track that is in the manifests, by its name."""
    return {track.source: track.split for track in cataloged_tracks(data) if track.is_in_manifests}


def downgrade_to_format_2(data):
    """Rewrites the catalog of a new corpus as format 2 had it, and returns that."""
    header, tracks = json.loads((data / "corpus.json").read_text()), cataloged_tracks(data)
    fields = ("source", "stamp", "segments", "silent_segments", "content", "left_out", "file", "cutting", "damage")
    stored = {
        **{key: header[key] for key in ("music", "cutting", "shards")},
        "format": 2,
        "tracks": [{key: getattr(track, key) for key in fields} for track in tracks if track.state == "present"],
        "unused": [{key: getattr(track, key) for key in fields} for track in tracks if track.state != "present"],
        "missing": [],
        "replaced": [],
        "sides": {digest: track.split for track in tracks if track.split for digest in track.digests},
        "splits": {track.source: track.split for track in tracks if track.split},
    }
    (data / "corpus.json").write_text(json.dumps(stored))
    for folder in ("record", "fingerprints"):
        shutil.rmtree(data / folder, ignore_errors=True)
    return stored


def killed_prepare(at, *arguments, has_links=True):
    """Runs in a child that dies just before its change number `at` to the corpus. Returns whether it was killed."""
    return was_killed(start_prepare(at, *arguments, has_links=has_links))


def states_during_prepare(data, *arguments, has_links=True):
    """A copy of `data` as it is just before each change, which is what a kill at that moment would leave."""
    (folder := data.with_name("states")).mkdir()

    def copy(change):
        shutil.copytree(data, folder / f"{change:04d}", symlinks=True)

    assert not was_killed(start_prepare(-1, *arguments, has_links=has_links, before_change=copy))
    return sorted(folder.iterdir())


def start_prepare(at, *arguments, has_links=True, environ=(), before_change=lambda number: None):
    if (child := os.fork()) == 0:
        status = 1
        os.environ.update(environ)
        gc.disable()  # a collection would copy every page of the parent
        changes, is_remote = itertools.count(), any("://" in str(argument) for argument in arguments)
        watching = threading.Lock()

        def watch(event, given):
            if event == "os.link" and not has_links:
                raise OSError(errno.EPERM, "Operation not permitted")
            is_local = event in ("os.rename", "os.remove", "os.link", "os.symlink", "os.rmdir") and not is_remote
            is_change = event == "store" or (is_local and not _is_scratch(event, given))
            if is_change and watching.acquire(blocking=False):  # `before_change` may change files too
                before_change(change := next(changes))
                if change == at:
                    os.kill(os.getpid(), signal.SIGKILL)
                watching.release()

        def audited(method):
            return lambda *given: sys.audit("store") or method(*given)

        for name in ("write", "create", "delete"):
            setattr(RemoteStore, name, audited(getattr(RemoteStore, name)))
        sys.addaudithook(watch)
        destination.sync_disk = os.fsync = lambda *_: None  # a kill loses nothing that the kernel has
        try:
            status = main(["prepare", *map(str, arguments)])
        finally:
            os._exit(status)
    return child


def prepare_until(suffix, threads, scratch, *arguments):
    """For a child process, which dies at its first rename after a file with this suffix has appeared in the corpus."""

    def watch(event, given):
        if event == "os.rename" and any(Path(arguments[-1]).rglob(f"*{suffix}")):
            os.kill(os.getpid(), signal.SIGKILL)

    torch.set_num_threads(threads)  # the count changes the rounding
    torch.set_num_threads, tempfile.tempdir = lambda count: None, scratch
    sys.addaudithook(watch)
    main(["prepare", *map(str, arguments)])


def was_killed(child):
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status in (0, -signal.SIGKILL)
    return status != 0


def _is_scratch(event, given):
    folder = (
        os.readlink(f"/proc/self/fd/{given[1]}") if event in ("os.remove", "os.rmdir") and (given[1] or -1) >= 0 else ""
    )
    return (folder or os.fsdecode(given[0])).startswith(tempfile.gettempdir())
