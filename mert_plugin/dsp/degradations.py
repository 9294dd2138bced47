"""Ways in which real copies of a recording differ: level, lossy coding, bandwidth and tone.

Each change takes mono float32 [samples] and their rate, and returns as many samples, aligned in time with the input.
"""

import io
from collections.abc import Callable, Iterable, Iterator
from functools import partial

import av
import numpy as np
import soxr
from scipy import fft

from mert_plugin.dsp.decoding import resampled

Change = Callable[[np.ndarray, int], np.ndarray]

LOW_PASS_HZ = 4000
EQ_DB = {100: 4.0, 1000: -2.0, 6000: 3.0}  # the gain at each frequency; between them it is linear in pitch
_MP3_RATES_HZ = (16000, 22050, 24000, 32000, 44100, 48000)
_FILTER_TAIL_SECONDS = 0.1


def gain(audio: np.ndarray, rate_hz: int, db: float) -> np.ndarray:
    return audio * np.float32(10 ** (db / 20))


def mp3(audio: np.ndarray, rate_hz: int, bits_per_second: int = 64_000) -> np.ndarray:
    """Encode as a mono MP3 with LAME, and decode again."""
    coded_hz = rate_hz if rate_hz in _MP3_RATES_HZ else 44100
    samples = audio if coded_hz == rate_hz else soxr.resample(audio, rate_hz, coded_hz)
    # The silence pushes even the shortest clip through the encoder's delay, which the file's header records.
    frame = av.AudioFrame.from_ndarray(np.pad(samples, (0, 2304))[None].astype(np.float32), "fltp", "mono")
    frame.sample_rate, frame.pts = coded_hz, 0
    with av.open(file := io.BytesIO(), "w", "mp3") as writer:
        stream = writer.add_stream("libmp3lame", coded_hz, layout="mono", bit_rate=bits_per_second)
        writer.mux([*stream.encode(frame), *stream.encode(None)])
    with av.open(io.BytesIO(file.getvalue()), "r", "mp3") as reader:
        decoded = np.concatenate([frame.to_ndarray()[0] for frame in reader.decode(audio=0)])
    return (decoded if coded_hz == rate_hz else soxr.resample(decoded, coded_hz, rate_hz))[: len(audio)]


def _filtered(audio: np.ndarray, rate_hz: int, response: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    """Apply a zero-phase filter. `response` gives its amplitude at each frequency in Hz."""
    size = fft.next_fast_len(len(audio) + int(_FILTER_TAIL_SECONDS * rate_hz), real=True)
    spectrum = fft.rfft(audio, size) * response(fft.rfftfreq(size, 1 / rate_hz))
    return np.asarray(fft.irfft(spectrum, size)[: len(audio)], np.float32)


def low_pass(audio: np.ndarray, rate_hz: int) -> np.ndarray:
    """Fall by 48 dB an octave above `LOW_PASS_HZ`, like a Butterworth filter of order 8."""
    return _filtered(audio, rate_hz, lambda hz: (1 + (hz / LOW_PASS_HZ) ** 16) ** -0.5)


def equalize(audio: np.ndarray, rate_hz: int) -> np.ndarray:
    """Raise the bass and the treble and lower the middle, as `EQ_DB` says."""
    octaves, gains_db = np.log2(list(EQ_DB)), list(EQ_DB.values())
    return _filtered(audio, rate_hz, lambda hz: 10 ** (np.interp(np.log2(hz.clip(1)), octaves, gains_db) / 20))


def transposed(blocks: Iterable[np.ndarray], rate_hz: int, semitones: int) -> Iterator[np.ndarray]:
    """Play a stream faster or slower, as on a tape. Unlike the changes above, this alters its length."""
    played_hz = round(rate_hz * 2 ** (semitones / 12))
    yield from resampled(((block, played_hz) for block in blocks), rate_hz)
    yield np.zeros(1, np.float32)  # so that even the shortest clip keeps a sample


CHANGES: dict[str, Change] = {
    "-6dB": partial(gain, db=-6),
    "-12dB": partial(gain, db=-12),
    "mp3": mp3,
    "lowpass": low_pass,
    "eq": equalize,
}
