"""The tasks on rendered MIDI: key, instruments and beats."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks.songs.clips import CLIP_SECONDS, Row, beats_cell, generator, spread_starts, write_clip
from benchmarks.songs.midi import DRUMS, Key, Note, Score, estimate_key, excerpt, heard_seconds, render
from mert_plugin.config.task import SAMPLE_RATE_HZ

KEY_CLIP_SECONDS = 6
BEAT_CLIPS = 2  # of each piece
BEAT_SECONDS = (60 / 181, 60 / 69)  # outside this range, a quarter note is probably not the beat that a listener taps
BASS_PROGRAMS = range(32, 40)
# General MIDI programs, counted from 0.
INSTRUMENTS = {
    "piano": (0, 1, 2),
    "electric piano": (4, 5),
    "mallets": (11, 12, 13),
    "organ": (16, 17, 18, 19),
    "acoustic guitar": (24, 25),
    "electric guitar": (26, 27, 29, 30),
    "strings": (40, 41, 42, 48),
    "choir": (52, 53),
    "brass": (56, 57, 60, 61),
    "reeds": (65, 66, 68, 71),
    "flute": (73, 74, 75),
    "synthesizer": (80, 81, 90),
}


def key_excerpts(score: Score) -> tuple[Key | None, list[list[Note]]]:
    """Return a piece's key and the excerpts that are in it. There are none unless its signature and notes agree."""
    key = estimate_key(score.notes)
    if key is None or score.signatures - {key}:
        return None, []
    starts = np.arange(0, score.notes[-1].start - KEY_CLIP_SECONDS, KEY_CLIP_SECONDS / 2)
    excerpts = [excerpt(score.notes, start, KEY_CLIP_SECONDS) for start in starts]
    return key, [notes for notes in excerpts if estimate_key(notes) == key and _lead_channels(notes)]


def transposed(notes: Sequence[Note], semitones: int) -> list[Note]:
    moved = (note if note.channel == DRUMS else replace(note, pitch=note.pitch + semitones) for note in notes)
    return [note for note in moved if 0 <= note.pitch < 128]


def _is_lead(note: Note) -> bool:
    return note.channel != DRUMS and note.program not in BASS_PROGRAMS


def _lead_channels(notes: Sequence[Note]) -> list[int]:
    """List the channels, besides bass and drums, whose notes fill a quarter of the clip. The busiest is first."""
    seconds: Counter[int] = Counter()
    for note in filter(_is_lead, notes):
        seconds[note.channel] += heard_seconds(note)
    return [channel for channel, total in seconds.most_common() if total >= KEY_CLIP_SECONDS / 4]


def orchestrated(notes: Sequence[Note], rng: np.random.Generator) -> tuple[list[Note], list[str]]:
    """Give the parts besides bass and drums to up to three random instruments, and return their names too."""
    leads = _lead_channels(notes)
    names = rng.choice(list(INSTRUMENTS), min(3, len(leads)), replace=False).tolist()
    programs = [int(rng.choice(INSTRUMENTS[name])) for name in names]
    by_channel = {channel: programs[rank % len(programs)] for rank, channel in enumerate(leads)}
    changed = [
        replace(note, program=by_channel.get(note.channel, programs[0]), volume=90) if _is_lead(note) else note
        for note in notes
    ]
    return changed, sorted(names)


def key_and_instrument_rows(scores: Mapping[str, Score], soundfont: Path, suite: Path, seed: int) -> list[Row]:
    """Render each piece once on each of the twelve tonics, each time with another excerpt and other instruments."""
    clips, labels = [], []
    for name, score in scores.items():
        rng, (key, excerpts) = generator(seed, f"key/{name}"), key_excerpts(score)
        if len(excerpts) < 3:
            continue
        for semitones, index in zip(range(-5, 7), np.resize(rng.permutation(len(excerpts)), 12)):
            notes, instruments = orchestrated(transposed(excerpts[index], semitones), rng)
            clips.append(notes)
            new_key = Key((key.tonic + semitones) % 12, key.mode)
            labels.append({"key": str(new_key), "instruments": ";".join(instruments), "group": name})
    return [
        {"path": write_clip(suite, f"midi/{row['group']}_{n % 12}", audio, SAMPLE_RATE_HZ), **row}
        for n, (row, audio) in enumerate(zip(labels, render(clips, KEY_CLIP_SECONDS, soundfont)))
    ]


def follows_its_beats(score: Score) -> bool:
    """Tell whether the quarter notes are at a usual tempo, and at least a fifth of the notes start on them."""
    places = np.interp([note.start for note in score.notes], score.beats, np.arange(len(score.beats)))
    is_usual = BEAT_SECONDS[0] <= np.median(np.diff(score.beats)) <= BEAT_SECONDS[1]
    return bool(is_usual and np.mean(np.abs(places - places.round()) < 0.06) >= 0.2)


def beat_rows(scores: Mapping[str, Score], soundfont: Path, suite: Path, seed: int) -> list[Row]:
    """Render excerpts of each piece with its own instruments."""
    clips, labels = [], []
    for name, score in scores.items():
        first, last = score.notes[0].start, score.notes[-1].start
        if follows_its_beats(score) and last - first >= BEAT_CLIPS * CLIP_SECONDS:
            for start in spread_starts(first, last, BEAT_CLIPS, generator(seed, f"beats/{name}")):
                clips.append(excerpt(score.notes, start, CLIP_SECONDS))
                labels.append({"beats": beats_cell(score.beats, start), "group": name})
    return [
        {"path": write_clip(suite, f"midi_beats/{row['group']}_{n % BEAT_CLIPS}", audio, SAMPLE_RATE_HZ), **row}
        for n, (row, audio) in enumerate(zip(labels, render(clips, CLIP_SECONDS, soundfont)))
    ]
