"""What `mert prepare --exclude` knows of a suite."""

import numpy as np
import pytest
import soundfile

from mert_plugin.core.errors import UserError
from mert_plugin.core.files import file_digest
from mert_plugin.dsp import decoding
from mert_plugin.dsp.degradations import mp3
from mert_plugin.dsp.fingerprints import compare, fingerprint_of
from mert_plugin.dsp.synthesis import synthesise
from mert_plugin.evaluation.clips import suite_clips
from tests.helpers import tone

TRACK, OTHER = (synthesise(np.random.default_rng(seed), 12) for seed in (0, 1))


@pytest.fixture
def suite(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    soundfile.write(tmp_path / "excerpt.flac", mp3(TRACK[50_000:200_000] / 4, 24000), 24000)
    soundfile.write(tmp_path / "note.flac", tone(0.5), 24000)
    (tmp_path / "table.csv").write_text("path,label\nexcerpt.flac,a\nnote.flac,b\n")
    (tmp_path / "suite.yaml").write_text("tasks: {task: {table: table.csv, target: label}}")
    return tmp_path / "suite.yaml"


def test_a_track_is_known_by_its_excerpt_and_a_clip_without_a_fingerprint_by_its_bytes(suite):
    excerpt, note = suite_clips(suite)
    assert compare(excerpt.fingerprint, fingerprint_of([TRACK], 24000))
    assert compare(excerpt.fingerprint, fingerprint_of([OTHER], 24000)) is None
    assert note.file_digest == file_digest(suite.with_name("note.flac"))


def test_only_a_changed_file_is_decoded_again(suite, monkeypatch):
    before, decoded, decode = suite_clips(suite), [], decoding.decode
    monkeypatch.setattr(decoding, "decode", lambda path, *rest: decoded.append(path.name) or decode(path, *rest))
    soundfile.write(suite.with_name("note.flac"), tone(0.6), 24000)
    assert suite_clips(suite)[1].file_digest != before[1].file_digest
    assert decoded == ["note.flac"]


def test_a_cache_that_cannot_be_written_does_no_harm(suite, tmp_path):
    (tmp_path / "cache").write_text("no folder")
    assert compare(suite_clips(suite)[0].fingerprint, fingerprint_of([TRACK], 24000))


def test_an_unreadable_file_is_named_with_its_line(suite):
    suite.with_name("note.flac").write_text("no audio")
    with pytest.raises(UserError, match=r"line 3: .*note.flac is unreadable"):
        suite_clips(suite)


def test_a_task_may_be_a_folder_of_classes(suite, tmp_path):
    for name in ("excerpt", "note"):
        (tmp_path / "classes" / name).mkdir(parents=True)
        (tmp_path / f"{name}.flac").rename(tmp_path / "classes" / name / "a.flac")
    suite.write_text("tasks: {task: {table: classes, target: label}}")
    assert [clip.name for clip in suite_clips(suite)] == [f"{tmp_path}/classes/{n}/a.flac" for n in ("excerpt", "note")]
