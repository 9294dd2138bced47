"""Files as people have them."""

import shutil
import struct

import av
import numpy as np
import pytest
import soundfile

from mert_plugin.dsp.decoding import Damage, DecodeError, decode, resampled, soundfile_blocks
from mert_plugin.prepare import scan
from mert_plugin.prepare.sources import Listing
from tests.helpers import mert, shared, tone
from tests.prepare.corpora import cataloged_tracks, downgrade_to_format_2, empty_catalog
from tests.prepare.test_decode import decoded, rising, write_with_av


def examined(path):
    audio = decode(path, 24000, lambda blocks: np.concatenate(list(blocks)), damage := Damage())
    return len(audio) / 24000, str(damage)


def id3(size):
    """A tag whose picture is noise."""
    picture = b"\0image/jpeg\0\3\0" + np.random.default_rng(size).bytes(size)
    body = b"APIC" + struct.pack(">IH", len(picture), 0) + picture
    return b"ID3\3\0\0" + bytes(len(body) >> shift & 127 for shift in (21, 14, 7, 0)) + body


def ape(size):
    item = struct.pack("<II", size, 2) + b"Cover Art (Front)\0" + np.random.default_rng(size).bytes(size)
    header, footer = (b"APETAGEX" + struct.pack("<4I8x", 2000, len(item) + 32, 1, f << 29) for f in (5, 4))
    return header + item + footer


@pytest.mark.parametrize(
    ("name", "seconds", "damage"),
    [
        ("vbr_mp3_in_riff/riff.mp3", 16, ""),
        ("vbr_mp3_in_riff/plain.mp3", 16, ""),
        ("wav_size_too_small/recording.wav", 4, "damaged: its header leaves out what comes after 4.0 s"),
        ("ogg_missing_page/opus.opus", 11, "damaged: it has a hole at 2.0 s"),
        ("ogg_missing_page/vorbis.ogg", 10.5, "damaged: it has a hole at 3.2 s"),
        ("zero_padded_wav/padded.wav", 10, ""),
        ("zero_padded_wav/padded_16bit.wav", 18, ""),
        ("mp3_zero_padding/before.mp3", 8, ""),
        ("mp3_zero_padding/after.mp3", 8, ""),
        ("joined_mp3s_with_covers/joined.mp3", 8, ""),
        ("id3_before_wav/tagged.wav", 8, ""),
    ],
)
def test_lengths_and_damage(name, seconds, damage):
    assert examined(shared("inputs") / name) == (pytest.approx(seconds, abs=0.1), damage)


@pytest.mark.parametrize("silence_seconds", [0, 2])
def test_dts_in_a_wav_is_music_and_not_noise(tmp_path, silence_seconds):
    samples, rate_hz = soundfile.read(shared("inputs") / "dts_in_wav/surround.wav", dtype="int16")
    soundfile.write(tmp_path / "a.wav", np.pad(samples, ((silence_seconds * rate_hz, 0), (0, 0))), rate_hz)
    power = np.sort(np.abs(np.fft.rfft(decoded(tmp_path / "a.wav"))) ** 2)
    assert power[-len(power) // 50 :].sum() > 0.9 * power.sum()


def test_the_default_stream_is_the_one_read():
    folder = shared("inputs") / "default_stream_is_second"
    assert np.array_equal(decoded(folder / "concert.mka"), decoded(folder / "music.flac"))


def test_integers_saved_as_floats_are_named(tmp_path):
    with pytest.raises(DecodeError, match="dividing by 32768"):
        decoded(shared("inputs") / "float_wav_in_integer_range/loud.wav")
    soundfile.write(tmp_path / "hot.wav", 4 * tone(1), 24000, "FLOAT")
    assert np.array_equal(decoded(tmp_path / "hot.wav"), 4 * tone(1))


@pytest.mark.parametrize("signs", [(1, -1), (1, 0, -1), (0, 1, -1, 1), (1, 1)])
def test_a_downmix_never_cancels_the_music(tmp_path, signs):
    music = np.r_[np.zeros(70_000), tone(8)]
    soundfile.write(tmp_path / "a.wav", music[:, None] * signs, 24000, "FLOAT")
    assert np.allclose(decoded(tmp_path / "a.wav"), music * np.abs(signs).mean(), atol=1e-6)


def test_a_downmix_is_the_plain_mean_of_unlike_channels_and_follows_a_change_without_a_click(tmp_path):
    wide = np.stack([tone(9, 24000, 300), tone(9, 24000, 410)], axis=1)
    soundfile.write(tmp_path / "wide.wav", wide, 24000, "FLOAT")
    assert np.array_equal(decoded(tmp_path / "wide.wav"), wide.mean(axis=1))
    wide[:, 1] = wide[:, 0] * np.clip((100_000 - np.arange(len(wide))) / 20_000, -1, 1)
    soundfile.write(tmp_path / "turning.wav", wide, 24000, "FLOAT")
    mono = decoded(tmp_path / "turning.wav")
    assert mono[-60_000:].std() == pytest.approx(0.354, rel=0.01) and np.abs(np.diff(mono)).max() < 0.045


@pytest.mark.parametrize("xing", "01")
def test_tags_and_padding_of_mp3s_are_no_damage(tmp_path, xing):
    write_with_av(tmp_path / "a.mp3", "libmp3lame", rising(3), write_xing=xing, id3v2_version="0")
    mp3, rng = (tmp_path / "a.mp3").read_bytes(), np.random.default_rng(0)
    for _ in range(25):
        sizes, count = rng.integers(100, 150_000, 3).tolist(), int(rng.integers(1, 4))
        ends = [b"", b"TAG".ljust(128, b" "), ape(sizes[1]), bytes(sizes[2])]
        parts = [id3(sizes[0] + n) + mp3 + ends[rng.integers(len(ends))] for n in range(count)]
        (tmp_path / "b.mp3").write_bytes(b"".join(parts))
        assert examined(tmp_path / "b.mp3") == (pytest.approx(3 * count, abs=0.08 * count), ""), sizes


@pytest.mark.parametrize("suffix", ["wav", "aiff", "flac", "ogg"])
def test_a_tag_may_stand_before_any_file(tmp_path, suffix):
    soundfile.write(path := tmp_path / f"a.{suffix}", rising(2), 44100)
    path.write_bytes(id3(5000) + path.read_bytes())
    assert examined(path) == (2, "")


def test_what_follows_or_is_missing_from_a_wav(tmp_path):
    soundfile.write(tmp_path / "a.wav", rising(2), 44100)
    wav, tag = (tmp_path / "a.wav").read_bytes(), id3(50_000)
    unsized = wav[:4] + b"\xff" * 4 + wav[8:40] + b"\xff" * 4 + wav[44:]
    for content in (wav + b"id3 " + struct.pack("<I", len(tag)) + tag, wav + tag, wav + bytes(9000), unsized):
        (tmp_path / "a.wav").write_bytes(content)
        assert examined(tmp_path / "a.wav") == (2, "")
    (tmp_path / "a.wav").write_bytes(wav[:40] + bytes(4) + wav[44:])  # a recorder that never wrote the size
    assert examined(tmp_path / "a.wav") == (2, "")


def test_a_stream_may_change_its_rate_and_channels(tmp_path):
    for number, (rate_hz, channels) in enumerate(((44100, 2), (22050, 1))):
        soundfile.write(tmp_path / f"{number}.mp3", np.tile(tone(3, rate_hz)[:, None], channels), rate_hz)
    (tmp_path / "both.mp3").write_bytes((tmp_path / "0.mp3").read_bytes() + (tmp_path / "1.mp3").read_bytes())
    seconds = decoded(tmp_path / "both.mp3")[: 6 * 24000].reshape(6, -1)
    assert np.abs(np.fft.rfft(seconds)).argmax(axis=1).tolist() == [440] * 6


def test_any_bytes_give_audio_or_a_reason(tmp_path, capfd):
    rng, outcomes = np.random.default_rng(0), set()
    for suffix in ("wav", "aiff", "flac", "ogg", "mp3"):
        soundfile.write(path := tmp_path / f"a.{suffix}", rising(1), 44100)
        whole = path.read_bytes()
        for _ in range(40):
            start, size = int(len(whole) ** rng.random()) - 1, int(rng.integers(1, 2000))
            rest = rng.bytes(size // 100) + whole[start + size * int(rng.integers(2)) :]
            path.write_bytes(whole[:start] + rest * int(rng.random() < 0.8))
            try:
                outcomes.add(bool(np.isfinite(decoded(path)).all()))
            except DecodeError as error:
                outcomes.add(str(error).split(":")[0])
    assert {True, "unreadable"} <= outcomes <= {True, "unreadable", "too loud", "non-finite"}
    assert not capfd.readouterr().err


def test_a_video_without_sound_says_so(tmp_path):
    with av.open(str(tmp_path / "a.mkv"), "w") as container:
        stream = container.add_stream("ffv1", width=16, height=16)
        container.mux([*stream.encode(av.VideoFrame(16, 16, "yuv420p")), *stream.encode(None)])
    with pytest.raises(DecodeError, match="unreadable: it has no audio stream"):
        decoded(tmp_path / "a.mkv")


def test_recycle_bins_are_passed_over(tmp_path):
    listing = Listing(shared("inputs") / "recycle_bins", empty_catalog(tmp_path).source_files)
    assert sorted(listing[n].name for n in listing.share()) == ["album/01.flac", "album/02.flac"]
    assert len(list(listing.files.skipped())) == 4


def test_tracks_that_libsndfile_cut_keep_their_identity_and_side(tmp_path, capsys, monkeypatch):
    def by_libsndfile(path, rate_hz, consume, damage):
        damage.holes += [2.0] * (path.name == "padded.wav")
        return consume(resampled(((block.mean(axis=1), hz) for block, hz in soundfile_blocks(path)), rate_hz))

    music, data = tmp_path / "music", tmp_path / "data"
    music.mkdir()
    for number, subtype in enumerate(("VORBIS", "OPUS", "VORBIS")):
        soundfile.write(music / f"{number}.ogg", rising(8)[::-1] * (1 - number / 9), 48000, subtype)
    soundfile.write(music / "padded.wav", np.r_[tone(2), np.zeros(70_000)], 24000)
    with monkeypatch.context() as patch:
        patch.setattr(scan, "decode", by_libsndfile)
        assert mert(capsys, "prepare", music, data)[0] == 0
    before = downgrade_to_format_2(data)
    assert [track["source"] for track in before["unused"]] == ["padded.wav"]

    for number in range(3):  # other bytes, and the same sound
        (shutil.copy if number == 2 else shutil.move)(music / f"{number}.ogg", music / f"new {number}.ogg")
        with open(music / f"new {number}.ogg", "ab") as file:
            file.write(b"TAG".ljust(128, b" "))
    status, printed = mert(capsys, "prepare", music, data)
    assert status == 0 and "1 added, 2 moved, 0 changed, 0 missing" in printed
    kept = [track for track in cataloged_tracks(data, "present") if track.source != "padded.wav"]
    assert sorted((track.segments, track.split) for track in kept) == sorted(
        (track["segments"], before["sides"][track["content"]]) for track in before["tracks"]
    )
