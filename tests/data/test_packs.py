"""The pack format, and the generations that publish packs."""

import dataclasses
import io
import json
import zipfile

import numpy as np
import pytest
import soundfile
from fairseq.data.audio.audio_utils import parse_path, read_from_stored_zip
from hypothesis import given, settings
from hypothesis import strategies as st

from mert_plugin.core.errors import UserError
from mert_plugin.core.stores import store_at
from mert_plugin.data.generations import Generation, publish, read_generation
from mert_plugin.data.packs import PackedSegment, PackReader, PackWriter
from mert_plugin.dsp.clips import ClipError
from tests.packing import encoded

NOISE = np.random.default_rng(0).integers(-32768, 32768, 600_000).astype(np.int16)


def packed(folder, content, samples):
    writer = PackWriter(store_at(folder), folder)
    writer.add_track([PackedSegment("segment", content, samples)])
    return PackReader(store_at(folder), writer.finish(), 24000)


@settings(derandomize=True, max_examples=40, deadline=None)
@given(
    st.sampled_from([1, 4095, 8192, 8193, 24_576, 600_000]),  # the longest has frame numbers of two bytes
    st.sampled_from([{"codec": "wav"}, {"codec": "flac"}, {"codec": "flac", "compression_level": 0.0}]),
    st.sampled_from([1, 300, 40_000]),  # from noise that FLAC cannot compress, to near silence
    st.data(),
)
def test_any_crop_of_a_packed_segment_has_its_samples(tmp_path_factory, samples, form, divisor, data):
    pcm = (NOISE[:samples].astype(int) // divisor).astype(np.int16)
    reader = packed(tmp_path_factory.mktemp("pack"), encoded(pcm, **form), samples)
    start = data.draw(st.integers(0, samples - 1))
    for end in (data.draw(st.integers(start + 1, samples)), samples):
        reader.read_into(out := np.empty(end - start, np.int16), reader.row(0), start)
        assert np.array_equal(out, pcm[start:end])


def test_a_damaged_frame_is_a_bad_clip(tmp_path):
    content = bytearray(encoded(NOISE[:48_000] // 50))
    content[len(content) // 2] ^= 0xFF
    reader = packed(tmp_path, bytes(content), 48_000)
    with pytest.raises(ClipError):
        reader.read_into(np.empty(20_000, np.int16), reader.row(0), 14_000)


def test_fairseq_reads_the_clips_of_a_packs_own_manifest(twins):
    plain, corpus = twins
    with zipfile.ZipFile(corpus / read_generation(store_at(corpus)).packs[0].file) as archive:
        assert archive.testzip() is None
        root, *lines = archive.read("manifest.tsv").decode().splitlines()
        members = archive.namelist()[:-2]
    for member, line in zip(members, lines, strict=True):
        path, (offset, length) = parse_path(str(corpus / root / line.split("\t")[0]))
        content = read_from_stored_zip(path, offset, length)
        assert content == (plain / "audio" / member).read_bytes()
        assert soundfile.info(io.BytesIO(content)).frames == int(line.split("\t")[1])


@pytest.mark.parametrize("place", ["folder", "bucket"])
def test_of_two_writers_that_change_one_generation_only_the_first_succeeds(request, tmp_path, place):
    store = store_at(tmp_path if place == "folder" else request.getfixturevalue("s3").url())
    base = publish(store, Generation())
    first = publish(store, dataclasses.replace(base, shards=1))
    assert publish(store, dataclasses.replace(base, shards=2)) is None
    assert read_generation(store) == first


@pytest.mark.parametrize(
    ("change", "message"),
    [({"format": 99}, "Upgrade"), ({"files": {"../x": "files/y"}}, "damaged"), ({"packs": 3}, "damaged")],
)
def test_a_generation_that_cannot_be_trusted_is_refused(tmp_path, change, message):
    file = tmp_path / publish(store_at(tmp_path), Generation()).file
    file.write_text(json.dumps(json.loads(file.read_text()) | change))
    with pytest.raises(UserError, match=message):
        read_generation(store_at(tmp_path))
