"""One source track to its segments. A track's record is written last, so a track with a record is complete."""

import hashlib
import io
import os
import re
import unicodedata
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import soundfile

from mert_plugin.config.options import SAMPLE_RATE_HZ
from mert_plugin.errors import UserError
from mert_plugin.files import read_json, whole_file, write_json
from mert_plugin.prepare.decode import DecodeError, decode, windows

AUDIO_FOLDER = "audio"
SILENCE_RMS = 1e-4  # -80 dBFS, about three steps of 16-bit audio
_FULL_SCALE = 32767


@dataclass(frozen=True)
class Cutting:
    segment_seconds: float = 30.0
    min_seconds: float = 3.0


@dataclass
class Track:
    source: str  # relative to the music folder
    stamp: list[Any]  # size and time of the source, and how it was cut
    segments: list[tuple[str, int]] = field(default_factory=list)  # path in the audio folder, and samples
    silent_segments: int = 0
    content: str = ""  # digest of the decoded audio
    left_out: str | None = None


def track_folder(source: str) -> str:
    """A name that is safe in a manifest, and differs for `a.mp3`, `a.flac` and `A.mp3` on any file system."""
    digest = hashlib.sha256(os.fsencode(source)).hexdigest()
    plain = unicodedata.normalize("NFKD", Path(source).stem).encode("ascii", "ignore").decode()
    return f"{digest[:2]}/{re.sub(r'[^A-Za-z0-9]+', '_', plain).strip('_')[:48] or 'track'}-{digest[2:14]}"


class Cutter:
    def __init__(self, music: Path, data: Path, cutting: Cutting) -> None:
        self._music, self._audio, self._cutting = music, data / AUDIO_FOLDER, cutting

    def _stamp(self, source: str) -> list[Any]:
        try:
            stat = (self._music / source).stat()
        except OSError:
            return []
        return [stat.st_size, stat.st_mtime_ns, *asdict(self._cutting).values()]

    def done(self, source: str) -> Track | None:
        """The record of a track, if it is up to date and its segments are there."""
        try:
            track = Track(**read_json(self._audio / track_folder(source) / "track.json"))
        except UserError:
            return None
        whole = all((self._audio / name).is_file() for name, _ in track.segments)
        return track if whole and track.stamp == self._stamp(source) else None

    def cut(self, source: str) -> Track:
        if (track := self.done(source)) is not None and not (track.left_out or "").startswith("unreadable"):
            return track  # an unreadable one is tried again: the fault may have been the disk's
        folder, stamp = self._audio / track_folder(source), self._stamp(source)
        folder.mkdir(parents=True, exist_ok=True)
        if track is None:
            (folder / "track.json").unlink(missing_ok=True)
        try:
            track = decode(
                self._music / source, SAMPLE_RATE_HZ, lambda blocks: self._write(Track(source, stamp), blocks)
            )
        except DecodeError as error:
            track = Track(source, stamp, left_out=str(error))
        for stale in set(folder.glob("*.flac")) - {self._audio / name for name, _ in track.segments}:
            stale.unlink()
        write_json(folder / "track.json", asdict(track))
        return track

    def _write(self, track: Track, blocks: Iterator[np.ndarray]) -> Track:
        size, total, content = round(self._cutting.segment_seconds * SAMPLE_RATE_HZ), 0, hashlib.sha256()
        for number, (segment, _) in enumerate(windows(blocks, size, size)):
            total += len(segment)
            if len(segment) < self._cutting.min_seconds * SAMPLE_RATE_HZ:
                continue
            # Resampling can overshoot full scale: turn such a segment down rather than clip it.
            segment = segment / max(1.0, float(np.abs(segment).max()) * 32768 / (_FULL_SCALE - 1))
            if segment.std() < SILENCE_RMS:
                track.silent_segments += 1
                continue
            pcm = np.rint(segment * 32768).astype(np.int16)
            content.update(pcm.data)
            name = f"{track_folder(track.source)}/{number:05d}.flac"
            with whole_file(self._audio / name, sync=False) as file:
                encoded = io.BytesIO()  # written by Python, so that a full disk is not taken for a bad track
                soundfile.write(encoded, pcm, SAMPLE_RATE_HZ, format="FLAC")
                file.write(encoded.getbuffer())
            track.segments.append((name, len(pcm)))
        track.content = content.hexdigest()[:16]
        if not track.segments:
            short = f"too short: {total / SAMPLE_RATE_HZ:.2f} s, and --min-seconds is {self._cutting.min_seconds:g}"
            track.left_out = "silent" if track.silent_segments else short
        return track
