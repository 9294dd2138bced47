"""The song suite's labels describe its audio."""

import csv
import io
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import mido
import numpy as np
import pytest
import soundfile

from benchmarks.songs import build, packages, recorded, rendered
from benchmarks.songs.clips import CLIP_SECONDS, spread_starts
from benchmarks.songs.midi import DRUMS, Key, Note, Score, estimate_key, read_score
from mert_plugin.core.errors import UserError
from tests.helpers import ROOT

SOUNDFONT = Path("/usr/share/sounds/sf2/TimGM6mb.sf2")  # the default one depends on what else is installed
needs_fluidsynth = pytest.mark.skipif(
    not (shutil.which("fluidsynth") and SOUNDFONT.exists()), reason="needs Debian's fluidsynth"
)
needs_dpkg = pytest.mark.skipif(not shutil.which("dpkg-deb"), reason="needs dpkg-deb")
TUNE = (60, 64, 60, 67, 60, 62, 60, 67)  # in C major


def tune(seconds=24, signatures=()):
    notes = [Note(n / 2, n / 2 + 0.45, 0, TUNE[n % 8]) for n in range(2 * seconds)]
    return Score(notes, np.arange(0, seconds, 0.5), set(signatures))


def clicks(times, seconds, rate_hz=16000):
    audio = np.random.default_rng(0).normal(0, 0.003, seconds * rate_hz)
    audio[(np.asarray(times) * rate_hz).astype(int)] = 0.9
    return audio


def write_rock_song(folder, click_times):
    """Its tempo map has 120 BPM for 45 s."""
    folder.mkdir()
    soundfile.write(folder / "song.ogg", clicks(click_times, 46), 16000, format="WAV")
    soundfile.write(folder / "guitar.ogg", np.zeros(46 * 8000), 8000, format="WAV")
    notes = [mido.Message(kind, note=60, time=240) for _ in range(90) for kind in ("note_on", "note_off")]
    mido.MidiFile(tracks=[mido.MidiTrack(notes)]).save(folder / "notes.mid")
    return folder


@pytest.fixture
def deb(tmp_path):
    root = tmp_path / "root"
    for folder in ("DEBIAN", "game/music", "game/sounds"):
        (root / folder).mkdir(parents=True)
    control = "Package: game\nVersion: 1\nArchitecture: all\nMaintainer: Nobody\nDescription: A game\n"
    (root / "DEBIAN/control").write_text(control)
    for name, content in {"music/theme": b"theme", "music/jingle": b"j", "sounds/boom": b"boom"}.items():
        (root / f"game/{name}.ogg").write_bytes(content)
    with zipfile.ZipFile(root / "game/data.pk3", "w") as archive:
        archive.writestr("../music/packed.ogg", b"packed")
    subprocess.run(["dpkg-deb", "--nocheck", "-Znone", "--build", root, tmp_path / "game_1_all.deb"], check=True)
    return packages.download("game", tmp_path)


@needs_dpkg
def test_only_music_is_unpacked_also_from_archives(deb, tmp_path):
    paths = packages.unpack(deb, "*/music/*.ogg", tmp_path / "out", least_bytes=1)
    assert {path: path.read_bytes() for path in paths} == {
        tmp_path / "out/packed.ogg": b"packed",
        tmp_path / "out/theme.ogg": b"theme",
    }


@needs_dpkg
def test_a_truncated_package_is_refused(deb, tmp_path):
    deb.write_bytes(deb.read_bytes()[:-6000])
    with pytest.raises(UserError, match="is damaged"):
        packages.unpack(deb, "*.ogg", tmp_path / "out")


def test_no_package_is_in_both_the_suite_and_the_pretraining_music():
    assert not {*build.COMPOSERS, *build.ROCK, build.MIDI} & packages.PRETRAINING.keys()


def test_a_folder_of_other_files_is_left_alone(tmp_path):
    (tmp_path / "suite.yaml").write_text("mine")
    command = [sys.executable, "-m", "benchmarks.songs.build", tmp_path]
    assert "holds other files" in subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stderr
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_excerpts_of_a_piece_never_overlap():
    starts = np.array([spread_starts(2, 35, 3, np.random.default_rng(seed)) for seed in range(100)])
    assert np.diff(starts).min() >= CLIP_SECONDS
    assert 2 <= starts.min() <= starts.max() <= 35 - CLIP_SECONDS


def test_a_quiet_copy_is_its_original_at_minus_12_db(song_suite):
    rows = list(csv.DictReader(io.StringIO((song_suite / "copies.csv").read_text())))
    assert [row["version"] for row in rows] == ["original", "copy_-12dB", "copy_mp3"] * 6
    original, quiet = (soundfile.read(song_suite / row["path"])[0] for row in rows[:2])
    np.testing.assert_allclose(quiet, original * 10 ** (-12 / 20), atol=1e-4)


def test_beats_and_notes_follow_a_tempo_change_in_another_track(tmp_path):
    tempi = [mido.MetaMessage("key_signature", key="F#m"), mido.MetaMessage("set_tempo", tempo=1_000_000, time=960)]
    notes = [mido.Message("note_on", note=61, time=480), mido.Message("note_on", note=61, velocity=0, time=1440)]
    mido.MidiFile(tracks=[mido.MidiTrack(tempi), mido.MidiTrack(notes)]).save(tmp_path / "a.mid")
    score = read_score(tmp_path / "a.mid")
    assert score.beats.tolist() == [0, 0.5, 1, 2, 3]
    assert [(note.start, note.end, note.pitch) for note in score.notes] == [(0.5, 3, 61)]
    assert score.signatures == {Key(6, "minor")}


def test_rock_beats_lie_on_the_onsets_of_late_audio(tmp_path):
    song = write_rock_song(tmp_path / "song", np.arange(0, 45, 0.5) + 0.06)
    for row in recorded.rock_beat_rows([song], tmp_path, seed=0):
        audio, rate_hz = soundfile.read(tmp_path / row["path"])
        onsets, beats = np.flatnonzero(audio > 0.2) / rate_hz, np.array(row["beats"].split(), float)[1:-1]
        assert len(beats) == 18
        assert np.abs(beats[:, None] - onsets).min(axis=1).max() < 0.01


def test_a_tempo_map_that_does_not_fit_is_refused(tmp_path):
    song = write_rock_song(tmp_path / "song", [])
    with pytest.raises(UserError, match="does not fit its audio"):
        recorded.rock_beat_rows([song], tmp_path, seed=0)


def test_drums_have_no_say_in_the_key():
    assert str(estimate_key([*tune().notes, Note(0, 100, DRUMS, 42)])) == "C major"


@pytest.mark.parametrize(("signature", "is_kept"), [(Key(0, "major"), True), (Key(9, "minor"), False)])
def test_a_piece_is_kept_only_if_its_signature_agrees_with_its_notes(signature, is_kept):
    assert bool(rendered.key_excerpts(tune(signatures=[signature]))[1]) == is_kept


def test_instrument_labels_name_the_programs_that_play_beside_the_bass():
    notes = [Note(0, 5, 0, 60), Note(0, 4, 1, 64), Note(0, 0.1, 2, 67), bass := Note(0, 5, 3, 36, program=33)]
    (*leads, same_bass), names = rendered.orchestrated(notes, np.random.default_rng(0))
    assert same_bass == bass
    assert len(names) == 2
    assert {name for name, own in rendered.INSTRUMENTS.items() if any(n.program in own for n in leads)} == set(names)


@needs_fluidsynth
def test_each_rendered_clip_sounds_its_labelled_tonic_most(tmp_path, monkeypatch):
    monkeypatch.setattr(rendered, "INSTRUMENTS", {"piano": (0,)})
    rows, heard = rendered.key_and_instrument_rows({"tune": tune()}, SOUNDFONT, tmp_path, seed=0), []
    for row in rows:
        audio, rate_hz = soundfile.read(tmp_path / row["path"])
        hz, power = np.fft.rfftfreq(len(audio), 1 / rate_hz)[1:], np.abs(np.fft.rfft(audio))[1:] ** 2
        classes = (69 + 12 * np.log2(hz / 440)).round().astype(int) % 12
        heard.append(str(Key(np.bincount(classes, power * (hz < 700)).argmax(), "major")))
    assert [row["key"] for row in rows] == heard
    assert len(set(heard)) == 12


@needs_fluidsynth
def test_rendered_beats_lie_on_the_onsets(tmp_path):
    rows = rendered.beat_rows({"tune": tune()}, SOUNDFONT, tmp_path, seed=0)
    assert len(rows) == 2
    for row in rows:
        lag, _ = recorded.beat_lag(*soundfile.read(tmp_path / row["path"]), np.array(row["beats"].split(), float))
        assert abs(lag) <= 0.02
