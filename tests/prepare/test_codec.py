"""`mert prepare --codec`."""

import numpy as np
import soundfile

from mert_plugin.data.unpacked import Manifest
from mert_plugin.dsp.synthesis import write_music
from tests.helpers import mert, prepare


def segments(data):
    """For each split, the format and the samples of each clip."""
    manifests = {split: Manifest(data / f"{split}.tsv") for split in ("train", "valid")}
    paths = {split: list(map(manifest.audio, range(len(manifest)))) for split, manifest in manifests.items()}
    return (
        {(soundfile.info(path).format, soundfile.info(path).subtype) for own in paths.values() for path in own},
        {split: [soundfile.read(path, dtype="int16")[0] for path in own] for split, own in paths.items()},
    )


def test_a_corpus_changes_its_codec_with_the_same_samples_splits_and_labels(tmp_path, capsys):
    music, data = tmp_path / "music", tmp_path / "data"
    write_music(music, tracks=3, seconds=4)
    prepare(capsys, music, data, "--teacher=kmeans")
    (_, before), labels = segments(data), (data / "train.kmeans_logmel").read_text()
    assert "0 added, 0 moved, 3 changed" in prepare(capsys, music, data, "--codec=pcm", "--prune")
    formats, after = segments(data)
    assert formats == {("WAV", "PCM_16")} and not list(data.rglob("*.flac"))
    np.testing.assert_equal(after, before)
    assert (data / "train.kmeans_logmel").read_text() == labels
    assert mert(capsys, "check", data)[0] == 0


def test_later_runs_keep_the_codec_and_a_missing_track_stays(tmp_path, capsys):
    music, data = tmp_path / "music", tmp_path / "data"
    write_music(music, tracks=2, seconds=4)
    prepare(capsys, music, data, "--codec=pcm")
    write_music(music, tracks=3, seconds=4)
    assert "1 added, 0 moved, 0 changed" in prepare(capsys, music, data)
    assert segments(data)[0] == {("WAV", "PCM_16")}
    (music / "piece_00.flac").unlink()
    assert "2 changed, 1 missing" in prepare(capsys, music, data, "--codec=flac")
    assert "0 changed, 1 missing" in prepare(capsys, music, data)
    assert sum(map(len, segments(data)[1].values())) == 3
