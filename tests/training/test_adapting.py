"""Going on from a model: its teacher for new music, mixed corpora, and fresh heads."""

import shutil

import numpy as np
import pytest
import torch

from mert_plugin.config.sections import BatchLimits
from mert_plugin.config.task import TaskOptions
from mert_plugin.data.corpus import open_corpus
from mert_plugin.data.mixture import Mixture
from mert_plugin.data.schedule import Epoch, Position
from mert_plugin.dsp.synthesis import write_music
from tests.helpers import FAST, ROOT, mert, prepare, write_corpus
from tests.runs import assert_same_weights, train

LABELS = "task.labels=[kmeans_logmel,rq_0]"


def scores(entry):
    return {name: value for name, value in entry.items() if name.startswith(("accuracy/", "loss"))}


def test_a_shared_model_carries_its_teacher_and_begins_where_it_ended(tmp_path, capsys):
    old, music, shared = (
        shutil.copytree(ROOT / "tests/format_1/corpus", tmp_path / "old"),
        tmp_path / "m",
        tmp_path / "s",
    )
    write_music(music, tracks=3, seconds=4)
    prepare(capsys, music, old)
    source = train(old, tmp_path / "source", LABELS).ok()
    old = old.rename(tmp_path / "moved")
    assert mert(capsys, "export", source.folder, shared, "--with-heads")[0] == 0
    assert str(tmp_path).encode() not in (shared / "heads.pt").read_bytes()
    for number, origin in enumerate((old, source.folder, shared)):
        prepare(capsys, music, new := tmp_path / f"new{number}", "--teacher-from", origin)
        assert (new / "labels.json").read_text() == (old / "labels.json").read_text()

    mixed = (LABELS, f"task.more_data=[{old}]", "optimization.max_update=1")
    continued = train(new, tmp_path / "run", *mixed, f"checkpoint.finetune_from_model={shared}").ok()
    first = continued.logged("valid_moved")[0]
    assert first["num_updates"] == 0 and scores(first) == scores(source.logged("valid")[-1])

    write_music(tmp_path / "other", tracks=3, seconds=5)
    prepare(capsys, tmp_path / "other", own := tmp_path / "own", "--teacher", "kmeans")
    train(own, tmp_path / "no", *mixed).refused("different teachers", "--teacher-from")
    assert "has another kmeans teacher" in mert(capsys, "prepare", own, "--teacher-from", shared)[1]
    assert mert(capsys, "export", source.folder, shared)[0] == 0
    assert "--with-heads" in mert(capsys, "prepare", own, "--teacher-from", shared)[1]


def test_a_fitted_online_teacher_and_the_statistics_go_along_too(corpus, fast_run, tmp_path, capsys):
    assert mert(capsys, "export", fast_run.folder, tmp_path / "shared", "--with-heads")[0] == 0
    options = (f"checkpoint.finetune_from_model={tmp_path}/shared", "optimization.max_update=1")
    run = train(
        write_corpus(tmp_path / "new", 6), tmp_path / "run", *options, f"task.more_data=[{corpus}]", preset=FAST
    )
    assert scores(run.ok().logged(f"valid_{corpus.name}")[0]) == scores(fast_run.logged("valid")[-1])
    assert "Fitting" not in run.output and "Only the heads" not in run.output


@pytest.mark.parametrize(("weights", "counts"), [([], [14, 28]), ([0.8, 0.2], [34, 8]), ([1, 6], [6, 36])])
def test_an_epoch_of_a_mixture_has_its_shares_and_repeats_a_small_corpus_evenly(corpus, tmp_path, weights, counts):
    other = write_corpus(tmp_path, clips=28)
    options = TaskOptions(str(corpus), [str(other)], weights, labels=["rq_0"], sample_rate=24000)
    split, seen = Mixture(open_corpus(options), options).split("train"), set()
    for epoch in range(1, 40):
        plan = Epoch("train", split, 1, Position(epoch).under(BatchLimits(None, 3, 1)))
        rows = [crop.row for step in range(len(plan)) for crop in plan.order(step, 0, 1).crops]
        times = np.split(np.bincount(np.array(rows) % 42, minlength=42), [14])
        assert [each.sum() for each in times] == counts and all(np.ptp(each) <= 1 for each in times)
        assert len(set(rows)) == len(rows)  # so each has a crop of its own
        seen.update(part.manifest.audio(row) for part, row in map(split.locate, rows))
    assert len(seen) == 42 and split.locate(15)[0].manifest.audio(split.locate(15)[1]) == str(other / "1.wav")


def test_a_small_corpus_does_not_shrink_the_updates(tmp_path):
    big, small = write_corpus(tmp_path / "big", clips=58), write_corpus(tmp_path / "small", clips=2)
    options = (f"task.more_data=[{small}]", "task.data_weights=[0.7,0.3]", "task.labels=[rq_0]")
    options += ("dataset.batch_size=20", "dataset.max_tokens=null", "optimization.max_update=4")
    assert {entry["bsz"] for entry in train(big, tmp_path / "run", *options).ok().logged()} == {20}


def test_a_mixture_resumes_exactly_and_so_does_a_warm_up_of_fresh_heads(corpus, finished_run, tmp_path):
    options = (
        *(f"task.more_data=[{write_corpus(tmp_path / 'b', 6)}]", "task.data_weights=[1,2]", "task.labels=[rq_1]"),
        *(
            f"checkpoint.finetune_from_model={finished_run.folder}",
            "optimization.max_update=40",
            "common.log_interval=1",
        ),
    )
    whole = train(corpus, tmp_path / "whole", *options, stop_at=7).ok(75)
    part, before = train(corpus, tmp_path / "parts", *options, stop_at=1).ok(75).state(), finished_run.state()["model"]
    assert "Only the heads train for the first 2 updates" in whole.output and whole.logged("valid_b")
    then = train(corpus, tmp_path / "parts", *options, "dataset.num_workers=1", stop_at=2).ok(75).state()["model"]
    moved = {name.split(".")[0] for name in then if not torch.equal(then[name], part["model"][name])}
    assert moved == {"final_proj", "label_embs_concat", "encoder_cqt_model"}
    assert torch.equal(then["mask_emb"], before["mask_emb"])
    assert_same_weights(train(corpus, tmp_path / "parts", *options, stop_at=7).ok(75), whole)
    assert not torch.equal(whole.state()["model"]["mask_emb"], before["mask_emb"])
