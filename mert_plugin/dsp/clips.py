"""Reading a crop of a clip, by seeking to it."""

import io
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import soundfile

LOUDEST = 16.0  # 24 dB over full scale, which leaves room for float masters
_ZIP_SLICE = re.compile(r"(.+\.zip):(\d+):(\d+)", re.DOTALL)


class ClipError(Exception):
    """A clip cannot be trained on. The message says why, without naming it."""


class NeedsFloats(Exception):
    """A clip is not 16-bit mono."""


class _Clip(soundfile.SoundFile):
    def seekable(self) -> bool:
        """Or soundfile would seek again after each read, which costs a FLAC file a search. `seek` still works."""
        return False


def file_of(path: str) -> str:
    """The file that holds a clip: itself, or the archive of a slice."""
    match = _ZIP_SLICE.fullmatch(path)
    return match[1] if match else path


@contextmanager
def _decoder(source: int | io.BytesIO, rate_hz: int) -> Iterator[soundfile.SoundFile]:
    try:
        with _Clip(source) as clip:
            if clip.samplerate != rate_hz:
                raise ClipError(f"its sample rate is {clip.samplerate} Hz, not {rate_hz} Hz")
            yield clip
    except soundfile.SoundFileError as error:
        raise ClipError(f"it cannot be decoded ({getattr(error, 'error_string', error)})") from None


@contextmanager
def open_clip(path: str, rate_hz: int) -> Iterator[soundfile.SoundFile]:
    """`path` is a file, or `archive.zip:offset:length` for a member that is stored without compression."""
    try:
        with open(file_of(path), "rb", buffering=0) as file:
            source: int | io.BytesIO
            if match := _ZIP_SLICE.fullmatch(path):
                file.seek(int(match[2]))
                source = io.BytesIO(file.read(min(int(match[3]), os.fstat(file.fileno()).st_size)))
            else:
                source = os.dup(file.fileno())  # libsndfile closes a descriptor that it fails to open
            with _decoder(source, rate_hz) as clip:
                yield clip
    except OSError as error:
        raise ClipError(error.strerror or str(error)) from None


def check_level(audio: np.ndarray) -> None:
    if (peak := np.abs(audio).max(initial=0)) > LOUDEST:
        raise ClipError(
            f"its samples reach {peak:.6g}, where full scale is 1: they may be integers saved as floats. "
            "Divide them by 32768, or make the corpus with `mert prepare`"
        )


def read_into(out: np.ndarray, path: str, start: int, rate_hz: int) -> None:
    """Fill `out`, which is int16 or float32, with mono samples. Raises `NeedsFloats` if int16 would lose some."""
    with open_clip(path, rate_hz) as clip:
        _fill(out, clip, start, can_seek=True)


def decode_into(out: np.ndarray, content: io.BytesIO, start: int, rate_hz: int, can_seek: bool = True) -> None:
    """As `read_into`, from memory. Without `can_seek`, the samples before `start` are decoded and dropped."""
    with _decoder(content, rate_hz) as clip:
        _fill(out, clip, start, can_seek)


def _fill(out: np.ndarray, clip: soundfile.SoundFile, start: int, can_seek: bool) -> None:
    if start + len(out) > clip.frames:
        raise ClipError(f"it has {clip.frames} samples, fewer than the manifest says")
    subtype, is_mono = clip.subtype, clip.channels == 1
    if out.dtype == np.int16 and not (is_mono and subtype == "PCM_16"):
        raise NeedsFloats
    if start and can_seek:
        clip.seek(start)
    elif start:
        clip.read(start, dtype="int16")
    audio = clip.read(out=out) if is_mono else clip.read(len(out), dtype="float32")
    if len(audio) < len(out):
        raise ClipError("it ends earlier than its header says")
    if out.dtype != np.int16 and not np.isfinite(audio).all():
        raise ClipError("it holds NaN or infinite samples")
    if subtype in ("FLOAT", "DOUBLE"):
        check_level(audio)
    if not is_mono:
        audio.mean(axis=1, out=out)


def read_crop(path: str, start: int, samples: int, rate_hz: int) -> np.ndarray:
    """Mono float32 [samples]."""
    read_into(audio := np.empty(samples, np.float32), path, start, rate_hz)
    return audio
