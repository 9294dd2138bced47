"""The tasks on recordings: composer, retrieval, and the beats of rock songs."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import soundfile
import soxr
from scipy import signal

from benchmarks.songs.clips import CLIP_SECONDS, Row, beats_cell, generator, read_mono, spread_starts, write_clip
from benchmarks.songs.midi import read_score
from mert_plugin.core.errors import UserError
from mert_plugin.dsp.degradations import CHANGES

EXCERPTS = 3  # of each piece
COPIED_SONGS = 100
COPIES = ("-12dB", "mp3")
LEAST_RMS = 10 ** (-50 / 20)
ROCK_CLIPS = 4  # of each song
MOST_LAG_SECONDS = 0.1  # by which a song's audio may lie beside its tempo map
LEAST_BEAT_CONTRAST = 1.1  # onset strength on the beats over its mean; a wrong tempo gives up to 1.04
_ONSET_HZ, _ONSET_WINDOW, _ONSET_HOP = 16000, 256, 80


def _audible_excerpts(path: Path, rng: np.random.Generator) -> list[tuple[np.ndarray, int]]:
    """Return excerpts of a piece that do not overlap, or none if the piece is too short or mostly silent."""
    seconds = soundfile.info(path).duration
    for _ in range(5 if 0.9 * seconds >= EXCERPTS * CLIP_SECONDS else 0):
        starts = spread_starts(0.05 * seconds, 0.95 * seconds, EXCERPTS, rng)
        excerpts = [read_mono(path, start, CLIP_SECONDS) for start in starts]
        if all(audio.std() >= LEAST_RMS for audio, _ in excerpts):
            return excerpts
    return []


def composer_and_copy_rows(pieces: Mapping[str, Sequence[Path]], suite: Path, seed: int) -> tuple[list[Row], list[Row]]:
    """Cut excerpts of each composer's pieces at their own level, and copy the middle excerpt of some pieces."""
    named = [(composer, f"{composer}/{path.stem}", path) for composer, paths in pieces.items() for path in paths]
    rows, copies, copied = [], [], 0
    for index in generator(seed, "copies").permutation(len(named)):
        composer, piece, path = named[index]
        for n, (audio, rate_hz) in enumerate(_audible_excerpts(path, generator(seed, piece))):
            clip = write_clip(suite, f"composer/{piece}_{n}", audio, rate_hz)
            rows.append({"path": clip, "composer": composer, "group": piece})
            if n == EXCERPTS // 2 and (copied := copied + 1) <= COPIED_SONGS:
                copies.append({"path": clip, "version": "original", "group": piece})
                for name in COPIES:
                    copy = write_clip(suite, f"copies/{piece}_{name}", CHANGES[name](audio, rate_hz), rate_hz)
                    copies.append({"path": copy, "version": f"copy_{name}", "group": piece})
    return sorted(rows, key=lambda row: row["path"]), copies


def beat_lag(audio: np.ndarray, rate_hz: int, beats: np.ndarray) -> tuple[float, float]:
    """Return the lag in seconds at which `beats` meet the strongest onsets, and that strength over the mean."""
    samples, overlap = soxr.resample(audio, rate_hz, _ONSET_HZ), _ONSET_WINDOW - _ONSET_HOP
    _, times, spectrum = signal.stft(samples, _ONSET_HZ, nperseg=_ONSET_WINDOW, noverlap=overlap)
    strength = np.diff(np.sqrt(np.abs(spectrum)), prepend=0).clip(0).sum(axis=0)
    lags = np.arange(-MOST_LAG_SECONDS, MOST_LAG_SECONDS, _ONSET_HOP / _ONSET_HZ)
    on_beats = np.interp(beats + lags[:, None], times, strength).mean(axis=1)
    overall = strength[(times >= beats[0]) & (times <= beats[-1])].mean()
    return float(lags[on_beats.argmax()]), float(on_beats.max() / overall)


def rock_beat_rows(songs: Sequence[Path], suite: Path, seed: int) -> list[Row]:
    """Mix the two stems in each Frets on Fire folder, and align the beats of its tempo map with the mix."""
    rows = []
    for song in songs:
        (band, rate_hz), (guitar, guitar_hz) = read_mono(song / "song.ogg"), read_mono(song / "guitar.ogg")
        guitar = soxr.resample(guitar, guitar_hz, rate_hz)
        mix = (band[: len(guitar)] + guitar[: len(band)]) / 2
        score = read_score(song / "notes.mid")
        first, last = score.notes[0].start, min(score.notes[-1].start, len(mix) / rate_hz)
        lag, contrast = beat_lag(mix, rate_hz, score.beats[(score.beats >= first) & (score.beats <= last)])
        print(f"{song.name}: onsets are {contrast:.2f} times their mean, {1000 * lag:+.0f} ms from the tempo map.")
        if contrast < LEAST_BEAT_CONTRAST:
            raise UserError(f"The tempo map of {song.name} does not fit its audio. Use the package from Debian 12.")
        for n, start in enumerate(spread_starts(first, last, ROCK_CLIPS, generator(seed, song.name))):
            audio = mix[round(start * rate_hz) :][: CLIP_SECONDS * rate_hz]
            clip = write_clip(suite, f"rock_beats/{song.name}_{n}", audio, rate_hz)
            rows.append({"path": clip, "beats": beats_cell(score.beats + lag, start), "group": song.name})
    return rows
