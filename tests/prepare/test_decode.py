import csv
import tracemalloc

import av
import numpy as np
import pytest
import soundfile

from mert_plugin.data.catalog_header import Cutting
from mert_plugin.data.tracks import Track
from mert_plugin.dsp.decoding import Damage, decode, windows
from mert_plugin.prepare.library import find_audio
from mert_plugin.prepare.scan import Cutter
from tests.helpers import shared, tone


def cut(path, cutting):
    return Cutter(cutting, "flac", path.parent).cut(path, Track(path.name, []))


def decoded(path):
    return decode(path, 24000, lambda blocks: np.concatenate(list(blocks)))


def write_with_av(path, codec, audio, rate_hz=44100, **options):
    with av.open(str(path), "w", options=options) as container:
        stream = container.add_stream(codec, rate=rate_hz, layout="mono")
        if codec == "libmp3lame":
            stream.options = {"abr": "1"}
        frame = av.AudioFrame.from_ndarray(audio[None], format="fltp", layout="mono")
        frame.sample_rate, frame.pts = rate_hz, 0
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
    for name, seconds in (("short.wav", 80), ("long.wav", 400)):
        soundfile.write(tmp_path / name, tone(seconds, 8000), 8000)
        tracemalloc.start()
        assert len(cut(tmp_path / name, Cutting(5, 1)).track.segments) == seconds // 5
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.5 * peaks[0]


def test_every_stream_of_a_chained_ogg_is_read(tmp_path):
    parts = ((44100, "VORBIS", 300), (22050, "VORBIS", 500), (48000, "OPUS", 700))
    for number, (rate_hz, subtype, pitch_hz) in enumerate(parts):
        noise = np.random.default_rng(0).normal(0, 0.02, 2 * rate_hz)  # FFmpeg is exact for a stream of several pages
        soundfile.write(tmp_path / f"{number}.ogg", tone(2, rate_hz, pitch_hz) + noise, rate_hz, subtype)
    (tmp_path / "rip.ogg").write_bytes(b"".join((tmp_path / f"{n}.ogg").read_bytes() for n in range(3)))
    audio = decode(tmp_path / "rip.ogg", 24000, lambda blocks: np.concatenate(list(blocks)), damage := Damage())
    assert len(audio) == 6 * 24000 and not str(damage)
    assert np.abs(np.fft.rfft(audio.reshape(6, -1)[::2])).argmax(axis=1).tolist() == [300, 500, 700]


def rising(seconds):
    """Noise to fill any codec's frames, under a tone whose pitch tells the time."""
    time = np.arange(seconds * 44100) / 44100
    noise = np.random.default_rng(0).normal(0, 0.03, len(time))
    return (0.4 * np.sin(2 * np.pi * (200 * time + 25 * time**2)) + noise).astype(np.float32)


@pytest.mark.parametrize("name", ["a.wav", "a.aiff", "a.flac", "a.ogg", "a.mp3", "a.m4a"])
def test_a_damaged_download_is_named_and_never_spliced(tmp_path, name, capfd):
    if name.endswith(("m4a", "mp3")):
        options = {"movflags": "faststart"} if name == "a.m4a" else {}
        write_with_av(tmp_path / name, "aac" if options else "libmp3lame", rising(20), **options)
    else:
        with soundfile.SoundFile(tmp_path / name, "w", 44100, 1) as file:
            for second in rising(20).reshape(20, -1):
                file.write(second)
    whole = (tmp_path / name).read_bytes()
    start, end = (int(share * len(whole)) // 4 * 4 for share in (0.43, 0.66))
    versions = {"whole": whole, "cut": whole[:start], "zeroed": whole[:start].ljust(len(whole), b"\0")}
    for kind, content in {**versions, "hole": whole[:start].ljust(end, b"\0") + whole[end:]}.items():
        (tmp_path / f"{kind}{name}").write_bytes(content)
        track, folder, _ = cut(tmp_path / f"{kind}{name}", Cutting(2, 2))
        is_silence = name in ("a.wav", "a.aiff") and kind in ("zeroed", "hole")
        is_unseen = kind == "whole" or is_silence or (name, kind) == ("a.ogg", "cut")  # an Ogg states no length
        assert track.damage.startswith("damaged") != is_unseen and len(track.segments) >= 3, kind
        for segment, _ in [] if is_silence else track.segments:
            ends = soundfile.read(folder / segment)[0].reshape(8, -1)[[1, -1]]
            first, last = 4 * np.abs(np.fft.rfft(ends)).argmax(axis=1)
            assert last - first == pytest.approx(75, abs=12), (kind, segment)
    assert not capfd.readouterr().err


@pytest.mark.parametrize(
    ("name", "codec"), [("a.m4b", "aac"), ("a.mp2", "mp2"), ("a.tta", "tta"), ("a.ac3", "ac3"), ("a.mkv", "flac")]
)
def test_rarer_formats_are_found_and_read(tmp_path, name, codec):
    write_with_av(tmp_path / name, codec, tone(2, 44100))
    (found,) = find_audio(tmp_path)
    assert decode(found, 24000, lambda blocks: sum(map(len, blocks)), damage := Damage()) == pytest.approx(
        48000, abs=1500
    )
    assert not str(damage)


def test_healthy_recordings_are_not_called_damaged():
    for file in (*find_audio(shared("formats")), *find_audio(shared("music"))):
        decode(file, 24000, list, damage := Damage())
        assert not str(damage), file
