"""A packed corpus gives the batches of the unpacked one, from a folder or from a bucket."""

import dataclasses
import math
import shutil
from contextlib import closing

import numpy as np
import pytest
import torch

from mert_plugin.config.sections import BatchLimits
from mert_plugin.core.errors import UserError
from mert_plugin.core.stores import Outage, StorageError
from mert_plugin.data.crops import announcer
from mert_plugin.data.loader import Loader
from mert_plugin.data.packed import PackedCorpus
from mert_plugin.data.schedule import Epoch, Position
from tests.data.test_batches import maker_for
from tests.helpers import mert
from tests.packing import write_twins
from tests.s3 import FAULTS

LIMITS = BatchLimits(None, 3, 1)


def epoch_of(task, split="train", epoch=1, workers=0):
    """Each batch's audio, rows, starts and labels."""
    plan = Epoch(split, task.mixture.split(split), 1, Position(epoch).under(LIMITS), split != "valid")
    orders, found = [plan.order(step, 0, 1) for step in range(len(plan))], []
    with closing(
        Loader(task.make_batches, orders, workers, 10**6, announce=announcer(task.mixture, task.corruption))
    ) as loader:
        for uses in loader:
            for batch in (batch.rendered() for batch in uses):
                assert batch.failures == ()
                tensors = [batch.source, batch.clips.rows, batch.clips.starts, batch.labels]
                found.append([tensor.clone() for tensor in tensors if tensor is not None])
            loader.release()
    return found


def assert_same(found, expected):
    assert len(expected) > 0
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.fixture(params=["folder", "bucket"])
def packed(request, twins):
    return twins[1] if request.param == "folder" else request.getfixturevalue("s3").upload(twins[1])


@pytest.mark.parametrize(
    ("split", "labels", "options"),
    [
        ("train", ["b", "a"], {}),
        ("valid", ["a"], {}),
        ("train_1_2", ["b"], {"pad_audio": True, "max_sample_size": 30_000}),
        ("train", ["rq_0"], {"transpose_semitones": 3.0, "reuse_crops": 2}),
    ],
)
def test_the_batches_are_those_of_the_unpacked_corpus(twins, packed, split, labels, options):
    found, expected = (epoch_of(maker_for(data, labels, **options), split) for data in (packed, twins[0]))
    assert_same(found, expected)


def test_pairs_of_crops_are_the_same_and_each_crop_is_fetched_once(twins, s3):
    remote, local = (maker_for(data, ["rq_0"]) for data in (s3.upload(twins[1]), twins[0]))
    for task in (remote, local):
        task.corruption = dataclasses.replace(task.corruption, pairs=True)
    assert_same(epoch_of(remote), epoch_of(local))
    s3.proxy.reset()
    crops = sum(len(batch[0]) for batch in epoch_of(remote, epoch=2))
    assert s3.proxy.requests == crops


def test_label_files_of_the_unpacked_corpus_fit_the_packed_one(twins, packed):
    found = epoch_of(maker_for(packed, ["a"], label_dir=str(twins[0])))
    assert_same(found, epoch_of(maker_for(twins[0], ["a"])))


def test_a_mixture_may_have_a_corpus_in_a_bucket(twins, s3, tmp_path):
    plain, other = write_twins(tmp_path, tracks=4, seed=1)
    found, expected = (
        epoch_of(maker_for(twins[0], ["a"], more_data=[str(data)], data_weights=[1, 3]))
        for data in (s3.upload(other), plain)
    )
    assert_same(found, expected)


def test_a_packed_corpus_on_a_disk_is_not_read_ahead_beside_one_in_a_bucket(twins, s3, tmp_path, monkeypatch):
    other, announced, start = s3.upload(write_twins(tmp_path, tracks=4, seed=1)[1]), set(), PackedCorpus.start_reading
    monkeypatch.setattr(PackedCorpus, "start_reading", lambda c, *crop: announced.add(str(c.data)) or start(c, *crop))
    epoch_of(maker_for(twins[1], ["a"], more_data=[other]))
    assert announced == {other}


@pytest.mark.parametrize("split", ["train", "train_0_2", "train_1_2"])
def test_the_rows_of_a_track_are_those_in_its_folder(twins, split):
    folders = [line.rsplit("/", 1)[0] for line in (twins[0] / f"{split}.tsv").read_text().splitlines()[1:]]
    expected = [[row for row, other in enumerate(folders) if other == folder] for folder in folders]
    for data in twins:
        clips = maker_for(data, ["a"]).corpus.split(split)
        assert [list(clips.track_rows(row)) for row in range(len(folders))] == expected


def test_failing_requests_change_no_batch(twins, s3):
    task, expected = maker_for(s3.upload(twins[1]), ["a"]), epoch_of(maker_for(twins[0], ["a"]))
    s3.proxy.fail_every = 2
    assert_same(epoch_of(task, workers=2), expected)
    crops = sum(len(batch[0]) for batch in expected)  # each takes one request for its audio, and one for its labels
    assert s3.proxy.failures >= crops > len(FAULTS)


def test_reads_run_ahead_of_the_batch_that_is_being_made(twins, s3):
    task = maker_for(s3.upload(twins[1]), ["rq_0"])
    epoch_of(task)
    s3.proxy.hold_until = 3 * LIMITS.batch_size + 1
    epoch_of(task, epoch=2, workers=1)
    assert s3.proxy.most_at_once > 3 * LIMITS.batch_size


@pytest.mark.parametrize("codec", ["flac", "wav"])
def test_a_crop_costs_under_twice_its_bytes(s3, tmp_path, codec):
    plain, packed = write_twins(tmp_path, tracks=3, segment_samples=240_000, codecs=[codec])
    task = maker_for(s3.upload(packed), ["a", "b"], max_sample_size=24_000, min_sample_size=24_000)
    samples = sum(batch[0].numel() for epoch in range(1, 9) for batch in epoch_of(task, epoch=epoch))
    segments = list(plain.glob("audio/*/*/00000.*"))
    bytes_per_sample = np.mean([file.stat().st_size for file in segments]) / 240_000
    assert 0.9 < s3.proxy.bytes_sent / (samples * bytes_per_sample) < 2


def test_a_cache_serves_another_process_without_the_server(twins, s3, tmp_path):
    url, expected = s3.upload(twins[1]), epoch_of(maker_for(twins[0], ["a"]))
    assert_same(epoch_of(maker_for(url, ["a"], cache_dir=str(tmp_path)), workers=1), expected)
    task = maker_for(url, ["a"], cache_dir=str(tmp_path))
    task.load_dataset("train")
    s3.proxy.reset()
    assert_same(epoch_of(task), expected)
    assert s3.proxy.requests == 0


def test_an_outage_is_never_taken_for_bad_clips(twins, s3, monkeypatch):
    task = maker_for(s3.upload(twins[1]), ["a"])
    task.load_dataset("train")
    monkeypatch.setenv("MERT_STORAGE_PATIENCE", "0.2")
    s3.proxy.fail_next = math.inf
    with pytest.raises(Outage, match=r"Cannot read s3://bucket/.*\.zip"):
        epoch_of(task, workers=1)


@pytest.mark.parametrize(("damage", "reason"), [("remove", "No such file"), ("cut", "cut short")])
def test_a_lost_pack_stops_the_run(twins, tmp_path, damage, reason):
    pack = next(shutil.copytree(twins[1], tmp_path / "corpus").glob("packs/*"))
    pack.unlink() if damage == "remove" else pack.write_bytes(pack.read_bytes()[:1000])
    with pytest.raises(StorageError, match=f"{pack.name}: .*{reason}"):
        epoch_of(maker_for(tmp_path / "corpus", ["a"]))


@pytest.mark.parametrize(
    ("labels", "options", "fix"),
    [(["c"], {}, r"task.labels=\[a,b\]"), (["a"], {"label_rate": 50}, "task.label_rate=75")],
)
def test_options_that_do_not_fit_a_packed_corpus_are_refused_with_the_fix(twins, labels, options, fix):
    with pytest.raises(UserError, match=fix):
        maker_for(twins[1], labels, **options).load_dataset("train")


def test_check_reads_a_bucket_and_names_a_damaged_clip(twins, s3, capsys, tmp_path):
    assert mert(capsys, "check", s3.upload(twins[1]), "--min-samples", 1)[0] == 0
    for pack in shutil.copytree(twins[1], tmp_path / "corpus").glob("packs/*"):
        content = bytearray(pack.read_bytes())
        content[content.index(b"fLaC") + 5000] ^= 0xFF
        pack.write_bytes(content)
    status, printed = mert(capsys, "check", url := s3.upload(tmp_path / "corpus"), "--min-samples", 1)
    assert status == 1
    assert f"{url}, clip 1 of train: {url}/packs/" in printed


def test_an_unpacked_corpus_in_a_bucket_is_refused_with_the_fix(twins, s3, capsys):
    status, printed = mert(capsys, "check", s3.upload(twins[0]))
    assert status == 2
    assert "--pack" in printed
