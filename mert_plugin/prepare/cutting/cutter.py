"""Cutting one audio file into segments, in a scratch folder."""

import hashlib
import io
import shutil
import uuid
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import soundfile

from mert_plugin.audio.decode import Damage, DecodeError, decode, resampled, soundfile_blocks, windows
from mert_plugin.audio.fingerprint import Fingerprinter
from mert_plugin.audio.streams import quality_of
from mert_plugin.config.options.task import SAMPLE_RATE_HZ
from mert_plugin.data.record.header import Cutting
from mert_plugin.data.record.tracks import CODEC_SUFFIXES, UNUSABLE, Track, segment_name

SILENCE_RMS = 1e-4  # -80 dBFS, about three steps of 16-bit audio
_FULL_SCALE = 32767
_HOLE_MARGIN_SECONDS = 0.5


class Cut(NamedTuple):
    track: Track
    folder: Path | None = None  # holds new segments, which have no place in the corpus yet
    fingerprint: bytes = b""


class Cutter:
    def __init__(self, cutting: Cutting, codec: str, scratch: Path) -> None:
        self._cutting, self._codec, self._scratch = cutting, codec, scratch

    def cut(self, path: Path, track: Track) -> Cut:
        """Fills in `track`, which has only its name and stamp so far."""
        damage, printer = Damage(), Fingerprinter(SAMPLE_RATE_HZ)
        try:
            cut = decode(
                path, SAMPLE_RATE_HZ, lambda blocks: self._write(track, printer.through(blocks), damage), damage
            )
        except DecodeError as error:
            return Cut(replace(track, left_out=str(error), state=UNUSABLE))
        if cut.folder is None:
            return cut
        return Cut(replace(cut.track, quality=quality_of(path)), cut.folder, printer.finish().to_bytes())

    def as_libsndfile_cuts(self, path: Path, track: Track) -> Track | None:
        """Older corpora hold Ogg tracks as libsndfile decodes them, whose samples are not quite FFmpeg's."""
        blocks = ((block.mean(axis=1), rate_hz) for block, rate_hz in soundfile_blocks(path))
        with suppress(soundfile.SoundFileError, DecodeError):
            other, folder, _ = self._write(track, resampled(blocks, SAMPLE_RATE_HZ), Damage())
            if folder:
                shutil.rmtree(folder)
                return other if abs(other.seconds - track.seconds) < 2 else None
        return None

    def _write(self, track: Track, blocks: Iterator[np.ndarray], damage: Damage) -> Cut:
        (folder := self._scratch / uuid.uuid4().hex).mkdir()
        segments: dict[int, list[Any]] = {}
        try:
            content, silent, total = self._write_segments(blocks, folder, segments)
        except BaseException:
            shutil.rmtree(folder)
            raise
        length, margins = self._cutting.segment_seconds, (-_HOLE_MARGIN_SECONDS, 0, _HOLE_MARGIN_SECONDS)
        for number in {int((hole + margin) // length) for hole in damage.holes for margin in margins} & set(segments):
            (folder / segments.pop(number)[0]).unlink()
        track = replace(track, silent_segments=silent, content=content, damage=str(damage))
        if segments:
            return Cut(replace(track, segments=list(segments.values()), codec=self._codec), folder)
        folder.rmdir()
        short = f"too short: {total / SAMPLE_RATE_HZ:.2f} s, and --min-seconds is {self._cutting.min_seconds:g}"
        return Cut(replace(track, left_out=str(damage) or ("silent" if silent else short), state=UNUSABLE))

    def _write_segments(
        self, blocks: Iterator[np.ndarray], folder: Path, segments: dict[int, list[Any]]
    ) -> tuple[str, int, int]:
        """Returns the digest of the samples that were kept, the number of silent segments, and the track's samples."""
        size, content, silent, total = round(self._cutting.segment_seconds * SAMPLE_RATE_HZ), hashlib.sha256(), 0, 0
        for number, (segment, _) in enumerate(windows(blocks, size, size)):
            total += len(segment)
            if len(segment) < self._cutting.min_seconds * SAMPLE_RATE_HZ:
                continue
            # Resampling can overshoot full scale: turn such a segment down rather than clip it.
            segment = segment / max(1.0, float(np.abs(segment).max()) * 32768 / (_FULL_SCALE - 1))
            if segment.std() < SILENCE_RMS:
                silent += 1
                continue
            pcm = np.rint(segment * 32768).astype(np.int16)
            content.update(pcm.data)
            encoded = io.BytesIO()  # written by Python, so that a full disk is not taken for a bad track
            soundfile.write(encoded, pcm, SAMPLE_RATE_HZ, "PCM_16", format=CODEC_SUFFIXES[self._codec][1:])
            (folder / (name := segment_name(".", number, self._codec))).write_bytes(encoded.getbuffer())
            segments[number] = [name, len(pcm)]
        return content.hexdigest()[:16], silent, total
