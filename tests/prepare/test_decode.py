import csv
import tracemalloc

import av
import numpy as np
import pytest
import soundfile

from mert_plugin.prepare.decode import decode, windows
from mert_plugin.prepare.tracks import Cutter, Cutting
from tests.helpers import shared, tone


def decoded(path):
    return decode(path, 24000, lambda blocks: np.concatenate(list(blocks)))


def write_with_av(path, codec, audio, rate_hz=44100, **options):
    with av.open(str(path), "w", options=options) as container:
        stream = container.add_stream(codec, rate=rate_hz, layout="mono")
        if codec == "libmp3lame":
            stream.options = {"abr": "1"}
        frame = av.AudioFrame.from_ndarray(audio[None], format="fltp", layout="mono")
        frame.sample_rate = rate_hz
        container.mux([*stream.encode(frame), *stream.encode(None)])


def test_awkward_files_decode_to_their_true_lengths():
    folder = shared("formats")
    with open(folder / "expected.csv") as file:
        expected = {row["file"]: float(row["seconds"]) for row in csv.DictReader(file)}
    assert {name: len(decoded(folder / name)) / 24000 for name in expected} == pytest.approx(expected, abs=0.05)


@pytest.mark.parametrize(
    ("name", "rate_hz", "channels", "subtype"),
    [
        ("a.wav", 8000, 1, "PCM_U8"),
        ("a.flac", 35467, 6, "PCM_24"),
        ("a.aiff", 96000, 2, "PCM_16"),
        ("a.ogg", 44100, 2, "VORBIS"),
        ("b.ogg", 48000, 2, "OPUS"),
        ("a.mp3", 44100, 2, "MPEG_LAYER_III"),
        ("a.m4a", 44100, 1, None),
    ],
)
def test_a_tone_keeps_its_length_pitch_and_level(tmp_path, name, rate_hz, channels, subtype):
    if subtype:
        soundfile.write(tmp_path / name, np.tile(tone(2, rate_hz)[:, None], channels), rate_hz, subtype)
    else:
        write_with_av(tmp_path / name, "aac", tone(2, rate_hz))
    audio = decoded(tmp_path / name)
    assert len(audio) / 24000 == pytest.approx(2, abs=0.05)
    assert np.abs(np.fft.rfft(audio[12000:36000])).argmax() == 440 and audio.std() == pytest.approx(0.354, rel=0.05)


def test_lengths_come_from_decoding_not_from_headers(tmp_path):
    noise = np.random.default_rng(0).normal(0, 0.2, 44100).astype(np.float32)
    write_with_av(tmp_path / "vbr.mp3", "libmp3lame", np.r_[noise, np.zeros(5 * 44100, np.float32)], write_xing="0")
    assert len(decoded(tmp_path / "vbr.mp3")) / 24000 == pytest.approx(6, abs=0.06)
    soundfile.write(tmp_path / "cut.wav", tone(4), 24000)
    (tmp_path / "cut.wav").write_bytes((tmp_path / "cut.wav").read_bytes()[:48044])
    assert len(decoded(tmp_path / "cut.wav")) == 24000


def test_windows_cover_a_stream_however_it_is_cut_up():
    rng = np.random.default_rng(0)
    for _ in range(300):
        stream, size = np.arange(rng.integers(1, 200)), int(rng.integers(1, 50))
        hop, blocks = int(rng.integers(1, size + 1)), np.split(stream, np.sort(rng.integers(0, len(stream), 5)))
        found = list(windows(blocks, size, hop))
        assert all(np.array_equal(window, stream[hop * n :][:size]) for n, (window, _) in enumerate(found))
        assert [last for _, last in found] == [False] * (len(found) - 1) + [True] and found[-1][0][-1] == stream[-1]


def test_a_long_track_needs_no_more_memory_than_a_short_one(tmp_path):
    peaks = []
    for name, seconds in (("short.wav", 20), ("long.wav", 400)):
        soundfile.write(tmp_path / name, tone(seconds, 8000), 8000)
        tracemalloc.start()
        assert len(Cutter(tmp_path, tmp_path / "data", Cutting(5, 1)).cut(name).segments) == seconds // 5
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.5 * peaks[0]
