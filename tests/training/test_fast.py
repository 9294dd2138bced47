"""MERT_fast through the real trainer, and what takes its checkpoints."""

import re
import shutil

import numpy as np
import pytest
import torch

import mert_plugin
from mert_plugin.dsp.synthesis import write_music
from mert_plugin.encoders.checkpoints.sources import read_source
from mert_plugin.encoders.loading import encoder_of
from mert_plugin.training.optimizers import MATRICES, MuonWithAdam
from tests.helpers import FAST, assert_close, mert, prepare
from tests.runs import assert_same_weights, train
from tests.training.test_step import ROUNDING, with_backend


def fast(*arguments, **options):
    return train(*arguments, preset=FAST, **options)


def test_it_fits_its_teacher_once_keeps_short_clips_and_resumes_exactly(corpus, tmp_path, fast_run):
    assert "Fitting the melrvq teacher" in fast(corpus, tmp_path, "dataset.num_workers=1", stop_at=3).ok(75).output
    resumed = fast(corpus, tmp_path).ok()
    assert_same_weights(resumed, fast_run)
    weights, first_epoch = resumed.state()["model"], [e for e in fast_run.logged() if e["epoch"] == 1]
    assert "Fitting" not in resumed.output and weights["teachers.melrvq.melrvq_1"].std() > 0
    assert sum(entry["bsz"] for entry in first_epoch) == 14 and "loss/chroma" in first_epoch[0]
    assert "post_extract_proj.weight" not in read_source(tmp_path).optimizer  # it is frozen
    untrained = encoder_of(read_source(tmp_path), trained=False).feature_extractor.statistics
    assert torch.equal(untrained, weights["feature_extractor.statistics"]) and untrained[0].any()


@pytest.mark.parametrize("strategy", [pytest.param("ddp", marks=pytest.mark.long), "zero", "fsdp"])
def test_so_it_does_on_two_ranks(corpus, tmp_path, fast_run, strategy):
    options = (f"task.strategy={strategy}", "optimization.max_update=4")
    whole = fast(corpus, tmp_path / "whole", *options, ranks=2).ok()
    fast(corpus, tmp_path / "parts", *options, ranks=2, stop_at=2).ok(75)
    assert_same_weights(fast(corpus, tmp_path / "parts", *options, ranks=2).ok(), whole)
    assert torch.equal(*(run.state()["model"]["teachers.melrvq.melrvq_0"] for run in (whole, fast_run)))


def test_the_captured_step_is_the_same_update(corpus, tmp_path):
    options = (
        "optimizer._name=adam",
        "model.encoder_layers=1",
        "model.audio_register_layer=1",
        "optimization.max_update=4",
    )
    plain = fast(corpus, tmp_path / "plain", *options).ok()
    captured = fast(corpus, tmp_path / "run", *options, "task.capture=true", before_update=(with_backend,)).ok()
    assert 2 <= captured.output.count("compiled on rank 0") <= 3 and "could not" not in captured.output
    assert_same_weights(captured, plain, 4 * ROUNDING)


def test_a_run_that_is_extended_from_before_its_decay_is_the_longer_run(corpus, tmp_path, fast_run):
    rates = [entry["lr"] / 2e-3 for entry in fast_run.logged()]
    assert rates == pytest.approx([1, 1, 1, 1, 0.75, 0.5, 0.25, 0])
    short = fast(corpus, tmp_path, "optimization.max_update=4").ok()
    (milestone,) = re.findall(r"--resume-from (\S+)", short.output)
    assert_same_weights(fast(corpus, tmp_path, f"checkpoint.continue_once={milestone}").ok(), fast_run)


@pytest.mark.parametrize("has_bf16", [True, False])
def test_muon_is_torchs_for_the_marked_matrices_and_adam_for_the_rest(has_bf16, monkeypatch):
    monkeypatch.setattr("mert_plugin.training.optimizers.cpu_has_bf16", lambda: has_bf16)
    torch.manual_seed(0)
    ours = [torch.nn.Parameter(torch.randn(6, 4)) for _ in range(2)]
    theirs, ours[0].param_group = [torch.nn.Parameter(p.detach().clone()) for p in ours], MATRICES
    optimizers = [
        MuonWithAdam(ours, 0.9, 5, lr=0.1, betas=(0.9, 0.98), eps=1e-12, weight_decay=0.1),
        torch.optim.Muon(theirs[:1], 0.1, 0.1, 0.9, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(theirs[1:], 0.1, (0.9, 0.98), 1e-12, 0.1),
    ]
    for _ in range(3):
        for one, other in zip(ours, theirs):
            one.grad = (grad := torch.randn(6, 4)).clone()
            other.grad = grad
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close(ours[1], theirs[1])
    torch.testing.assert_close(ours[0], theirs[0], rtol=0, atol=0 if has_bf16 else 5e-3)  # each step is about 0.05

    with torch.profiler.profile(record_shapes=True) as profile:
        optimizers[0].step()
    products = {event.input_dtypes[0] for event in profile.events() if event.name in ("aten::mm", "aten::addmm")}
    assert products == {"c10::BFloat16" if has_bf16 else "float"}


def test_the_card_of_the_export_runs(fast_run, tmp_path, capsys):
    assert mert(capsys, "export", fast_run.folder, tmp_path)[0] == 0
    code = (tmp_path / "README.md").read_text().split("```python")[1].split("```")[0]
    for samples in (1025, 9590, 500_000):  # the shortest; one that padding gives another frame; over 20 s
        names = {"waveform": np.random.default_rng(0).normal(0, 0.1, samples).astype(np.float32)}
        exec(code.replace("THIS_FOLDER", str(tmp_path)), names)
        expected = torch.stack(mert_plugin.load(fast_run.folder)(names["waveform"]).layers)
        assert_close(torch.stack(names["states"]), expected)
    assert torch.equal(torch.stack(mert_plugin.load(tmp_path)(names["waveform"]).layers), expected)


def test_a_model_labels_a_corpus_for_a_second_stage(fast_run, finished_run, tmp_path, capsys):
    music, data, source = tmp_path / "music", tmp_path / "data", shutil.copy(fast_run.last, tmp_path / "first.pt")
    write_music(music, tracks=3, seconds=11)
    assert "Name it: --teacher-model" in mert(capsys, "prepare", music, data, "--teacher=model")[1]
    printed = prepare(capsys, music, data, "--teacher=model", "--teacher-model", source)
    assert "MERT_fast_tiny" in printed and "task.labels=[model_0,model_1,model_2,model_3]" in printed
    before = (data / "valid.model_0").read_text()
    codes = np.array(before.split(), int)
    assert len(codes) == 11 * 75 and np.array_equal(codes[2:300:3], codes[3:301:3]) and len(set(codes)) > 20
    status, printed = mert(capsys, "prepare", data, "--teacher=model", "--teacher-model", finished_run.folder)
    assert status == 2 and "another model or layer" in printed

    source.unlink()
    write_music(music, tracks=4, seconds=11)
    assert "1 added" in prepare(capsys, music, data) and (data / "valid.model_0").read_text().startswith(before)
    second = fast(data, tmp_path / "second", "task.labels=[model_0,model_1]", "optimization.max_update=2").ok()
    assert "accuracy/model_1" in second.logged()[-1] and "not transposed" in second.output
