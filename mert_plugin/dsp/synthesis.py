"""A little synthetic music for the demo: chords, a bass, a melody and drums, in several timbres, keys and tempos."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import soundfile
import soxr

from mert_plugin.config.task import SAMPLE_RATE_HZ
from mert_plugin.core.files import whole_file, write_text

# Strength of each harmonic, and how fast a note dies away, per second.
_TIMBRES = (
    ((1, 0.5, 0.3, 0.15, 0.1, 0.05), 3.0),  # plucked
    ((1, 0.8, 0.1, 0.6, 0, 0.3, 0, 0.2), 0.1),  # organ
    ((1, 0, 0.6, 0, 0.35, 0, 0.2), 0.5),  # reed
    ((1, 0.5, 0.33, 0.25, 0.2, 0.17, 0.14, 0.12), 0.3),  # bowed
    ((1, 0.1, 0, 0.4), 6.0),  # mallet
)
_SCALES = ((0, 2, 4, 5, 7, 9, 11), (0, 2, 3, 5, 7, 8, 10))
_PROGRESSIONS = ((0, 4, 5, 3), (0, 5, 3, 4), (1, 4, 0, 0), (0, 3, 0, 4))
_RHYTHMS = ("x.x.x.x.", "x..x..x.", "xx.x.xx.", "x...x.xx")


def _note(midi: int, seconds: float, timbre: int) -> np.ndarray:
    harmonics, decay = _TIMBRES[timbre]
    time = np.arange(int(seconds * SAMPLE_RATE_HZ)) / SAMPLE_RATE_HZ
    phase = 2 * np.pi * 440 * 2 ** ((midi - 69) / 12) * time
    tone = np.sin(np.outer(phase, 1 + np.arange(len(harmonics)))) @ np.array(harmonics) / sum(harmonics)
    return np.asarray(tone * np.exp(-decay * time) * np.minimum(1, 100 * np.minimum(time, seconds - time)))


def _drum(rng: np.random.Generator, low: bool) -> np.ndarray:
    time = np.arange(SAMPLE_RATE_HZ // 8) / SAMPLE_RATE_HZ
    return (
        np.sin(2 * np.pi * 60 * time) * np.exp(-25 * time)
        if low
        else rng.normal(0, 0.15, len(time)) * np.exp(-60 * time)
    )


class SyntheticPiece(NamedTuple):
    audio: np.ndarray  # [samples] at 24 kHz
    tonic: int  # a MIDI note
    is_minor: bool
    beats: np.ndarray  # seconds
    chords: list[tuple[float, list[int]]]  # when each begins, and its notes


def synthesise(rng: np.random.Generator, seconds: float) -> np.ndarray:
    return compose(rng, seconds).audio


def compose(rng: np.random.Generator, seconds: float) -> SyntheticPiece:
    key, eighth = int(rng.integers(48, 60)), 30 / rng.uniform(70, 150)
    scale, chords, rhythm = rng.choice(_SCALES), rng.choice(_PROGRESSIONS), str(rng.choice(_RHYTHMS))
    pad, bass, lead = rng.choice(len(_TIMBRES), 3, replace=False)
    piece = np.zeros(int(seconds * SAMPLE_RATE_HZ))

    def pitch(degree: int) -> int:
        return int(key + 12 * (degree // 7) + scale[degree % 7])

    for step in range(int(seconds / eighth)):
        root, sounds = chords[step // 8 % 4], [_drum(rng, low=step % 4 == 0)]
        if step % 8 == 0:
            sounds += [0.5 * _note(pitch(root + third), 8 * eighth, pad) for third in (0, 2, 4)]
        if step % 4 == 0:
            sounds.append(0.8 * _note(pitch(root) - 12, 3 * eighth, bass))
        if rhythm[step % 8] == "x":
            sounds.append(0.7 * _note(pitch(root + 7 + rng.choice((0, 1, 2, 4))), 1.5 * eighth, lead))
        for sound in sounds:
            place = piece[int(step * eighth * SAMPLE_RATE_HZ) :][: len(sound)]
            place += sound[: len(place)]
    steps = np.arange(int(seconds / eighth))
    triads = [(step * eighth, [pitch(chords[step // 8 % 4] + third) for third in (0, 2, 4)]) for step in steps[::8]]
    return SyntheticPiece(
        np.asarray(0.7 * piece / np.abs(piece).max(), np.float32), key, scale[2] == 3, steps[::2] * eighth, triads
    )


def write_music(folder: Path, tracks: int = 20, seconds: float = 15) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for number in range(tracks):
        if not (path := folder / f"piece_{number:02d}.flac").exists():
            with whole_file(path) as file:
                soundfile.write(file, synthesise(np.random.default_rng(number), seconds), SAMPLE_RATE_HZ, format="FLAC")


def write_chord_test(folder: Path, clips: int = 144, seconds: float = 1.0) -> Path:
    """Write excerpts of pieces that `write_music` does not make, and a table of each one's chord `root`.

    They span three octaves, because within one octave even an untrained model gets nearly every root right.
    """
    folder.mkdir(parents=True, exist_ok=True)
    rows = ["path,root"]
    for number in range(clips):
        piece = compose(rng := np.random.default_rng([2, number]), seconds)
        audio = soxr.resample(piece.audio, 2.0 ** rng.integers(-1, 2), 1)
        with whole_file(folder / f"{number}.flac", sync=False) as file:
            soundfile.write(file, audio, SAMPLE_RATE_HZ, format="FLAC")
        rows.append(f"{number}.flac,root {piece.chords[0][1][0] % 12}")
    write_text(folder / "chords.csv", "\n".join(rows) + "\n")
    return folder / "chords.csv"
