"""MIDI files as notes and beats in seconds, their keys, and their rendering with FluidSynth."""

import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import mido
import numpy as np

from benchmarks.songs.clips import read_mono
from mert_plugin.config.task import SAMPLE_RATE_HZ
from mert_plugin.core.errors import UserError

DRUMS = 9  # the channel
VOLUME, ALL_SOUND_OFF = 7, 120  # controllers
TONICS = ("C", "Db", "D", "Eb", "E", "F", "Gb", "G", "Ab", "A", "Bb", "B")
# Krumhansl and Kessler's (1982) ratings of how well each degree fits a key.
PROFILES = {
    "major": (6.35, 2.23, 3.48, 2.33, 4.38, 4.09, 2.52, 5.19, 2.39, 3.66, 2.29, 2.88),
    "minor": (6.33, 2.68, 3.52, 5.38, 2.60, 3.53, 2.54, 4.75, 3.98, 2.69, 3.34, 3.17),
}
LEAST_KEY_CORRELATION = 0.7
LEAD_IN_SECONDS = 1  # rendered before each clip, so that it starts in the middle of its notes
GAP_SECONDS = 1  # of silence after each clip, in which its reverberation dies


@dataclass(frozen=True)
class Note:
    start: float
    end: float
    channel: int
    pitch: int
    velocity: int = 100
    program: int = 0
    volume: int = 100


@dataclass(frozen=True)
class Key:
    tonic: int  # in semitones above C
    mode: str

    def __str__(self) -> str:
        return f"{TONICS[self.tonic]} {self.mode}"


@dataclass(frozen=True)
class Score:
    notes: list[Note]
    beats: np.ndarray  # the time of each quarter note
    signatures: set[Key]


def _signature(name: str) -> Key:
    tonic = TONICS.index(name[0]) + name.count("#") - name.count("b")
    return Key(tonic % 12, "minor" if name.endswith("m") else "major")


def read_score(path: Path) -> Score:
    """Read the notes, without pedals and pitch bends, and the beats that follow from the tempo map."""
    file = mido.MidiFile(path, clip=True)
    ticks, times, tempo = [0], [0.0], mido.bpm2tempo(120)
    notes, signatures, sounding = [], set(), {}
    programs, volumes = [0] * 16, [100] * 16
    for message in mido.merge_tracks(file.tracks, skip_checks=True):
        if message.time:
            ticks.append(ticks[-1] + message.time)
            times.append(times[-1] + mido.tick2second(message.time, file.ticks_per_beat, tempo))
        if message.type == "set_tempo":
            tempo = message.tempo
        elif message.type == "key_signature":
            signatures.add(_signature(message.key))
        elif message.type == "program_change":
            programs[message.channel] = message.program
        elif message.is_cc(VOLUME):
            volumes[message.channel] = message.value
        elif message.type in ("note_on", "note_off"):
            channel, pitch, now = message.channel, message.note, times[-1]
            if note := sounding.pop((channel, pitch), None):
                notes.append(replace(note, end=now))
            if message.type == "note_on" and message.velocity:
                note = Note(now, now, channel, pitch, message.velocity, programs[channel], volumes[channel])
                sounding[channel, pitch] = note
    beats = np.interp(np.arange(0, ticks[-1] + 1, file.ticks_per_beat), ticks, times)
    return Score(sorted(notes, key=lambda note: note.start), beats, signatures)


def excerpt(notes: Sequence[Note], start: float, seconds: float) -> list[Note]:
    """Return the notes of a clip and its lead-in, with times counted from the clip's start."""
    return [
        replace(note, start=max(note.start - start, -LEAD_IN_SECONDS), end=min(note.end - start, seconds))
        for note in notes
        if note.end > start - LEAD_IN_SECONDS and note.start < start + seconds
    ]


def heard_seconds(note: Note) -> float:
    """Return how long a note sounds after the lead-in."""
    return max(0, note.end - max(0, note.start))


def estimate_key(notes: Sequence[Note]) -> Key | None:
    """Return the key whose profile best fits the durations of the pitch classes, or None if none fits well."""
    pitched = [note for note in notes if note.channel != DRUMS]
    durations = np.bincount([note.pitch % 12 for note in pitched], list(map(heard_seconds, pitched)), 12)
    if np.count_nonzero(durations) < 4 or not durations.std():
        return None
    fits = {
        Key(tonic, mode): np.corrcoef(np.roll(profile, tonic), durations)[0, 1]
        for mode, profile in PROFILES.items()
        for tonic in range(12)
    }
    best = max(fits, key=fits.__getitem__)
    return best if fits[best] >= LEAST_KEY_CORRELATION else None


def _messages(notes: Sequence[Note], origin: float) -> Iterator[tuple[int, int, mido.Message]]:
    """Yield each message with its time in milliseconds, and its rank among the messages of that time."""
    for note in notes:
        start, channel = round(1000 * (origin + note.start)), note.channel
        yield start, 1, mido.Message("program_change", channel=channel, program=note.program)
        yield start, 1, mido.Message("control_change", channel=channel, control=VOLUME, value=note.volume)
        yield start, 2, mido.Message("note_on", channel=channel, note=note.pitch, velocity=note.velocity)
        end = max(start + 1, round(1000 * (origin + note.end)))
        yield end, 0, mido.Message("note_off", channel=channel, note=note.pitch)


def render(clips: Sequence[Sequence[Note]], seconds: float, soundfont: Path) -> Iterator[np.ndarray]:
    """Yield the audio of each clip, with its peak at half of full scale. FluidSynth plays them all in one run."""
    origins = LEAD_IN_SECONDS + np.arange(len(clips)) * (LEAD_IN_SECONDS + seconds + GAP_SECONDS)
    events = [event for notes, origin in zip(clips, origins) for event in _messages(notes, origin)]
    for end in origins + seconds + 0.1:
        offs = (mido.Message("control_change", channel=channel, control=ALL_SOUND_OFF) for channel in range(16))
        events += [(round(1000 * end), 0, message) for message in offs]
    track, now = mido.MidiTrack(), 0
    for time, _, message in sorted(events, key=lambda event: event[:2]):
        message.time, now = time - now, time
        track.append(message)
    with tempfile.TemporaryDirectory() as scratch:
        score, audio = Path(scratch, "clips.mid"), Path(scratch, "clips.wav")
        mido.MidiFile(tracks=[track], ticks_per_beat=500).save(score)  # at the default tempo, a tick is 1 ms
        options = ["-niq", "-O", "float", "-r", str(SAMPLE_RATE_HZ), "-F", audio]
        result = subprocess.run(["fluidsynth", *options, soundfont, score], capture_output=True, text=True)
        if result.returncode or not audio.is_file():
            raise UserError(f"FluidSynth failed: {result.stderr.strip()}")
        for origin in origins:
            samples, _ = read_mono(audio, origin, seconds)
            if (peak := np.abs(samples).max()) < 1e-5:
                raise UserError(f"FluidSynth rendered silence with {soundfont}. {result.stderr.strip()}")
            yield samples * (0.5 / peak)
