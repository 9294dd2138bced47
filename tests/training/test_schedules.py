"""What changes as a run goes on: masks, crops, the clock, the average, and the ranking of validations."""

import random
import signal
from types import SimpleNamespace

import pytest
import torch

import mert_plugin
from mert_plugin.config.model import ModelOptions
from mert_plugin.config.task import TaskOptions
from mert_plugin.core.errors import UserError
from mert_plugin.training import progress
from mert_plugin.training.callbacks import Validator
from tests.helpers import FAST, assert_close, mert
from tests.runs import assert_same_weights, signal_at, train

ORIGINAL = (
    *("model.mask_dynamic_prob=[0.1,0.9]", "model.mask_dynamic_prob_step=[3]"),
    *("model.mask_dynamic_len=[1,2,4]", "model.mask_dynamic_len_step=[3,5]"),
    *("task.dynamic_crops=[0.4,0.3]", "task.dynamic_crops_epoches=[1,2]", "task.pad_audio=true"),
    *("model.audio_mel_loss_m=true", "model.feature_extractor_cqt=true", "model.feature_extractor_cqt_bins=14"),
    *("ema.store_ema=true", "ema.ema_decay=0.5", "optimization.update_freq=[2]", "criterion.loss_weights=[10,1,2]"),
)


def show_batches(trainer, stop_at=0):
    if not hasattr(trainer, "shows"):
        trainer.shows, plan_passes = True, trainer._plan_passes

        def shown(packer, batches):
            share = max(batch.mask.is_masked.float().mean().item() for batch in batches)
            print(f"batch {max(batch.source.shape[1] for batch in batches)} {share}", flush=True)
            return plan_passes(packer, batches)

        trainer._plan_passes = shown
    signal_at(trainer, stop_at)


def test_the_originals_schedules_heads_and_front_end_train_resume_and_export(corpus, tmp_path, capsys):
    whole = train(corpus, tmp_path / "whole", *ORIGINAL, "dataset.num_workers=1", before_update=(show_batches,)).ok()
    crops, shares = zip(*(map(float, line.split()[1:]) for line in whole.output.splitlines() if line[:6] == "batch "))
    assert max(crops[:4]) == 9600 and set(crops[4:]) == {7200} and max(shares[:3]) < 0.2 < 0.4 < min(shares[3:])
    assert whole.logged()[-1]["loss/mel"] > 0 and "encoder_mel_model.fc.weight" in whole.state()["model"]

    before = train(corpus, tmp_path / "parts", *ORIGINAL, stop_at=2).ok(75).state()["extra_state"]["ema"]
    after = train(corpus, tmp_path / "parts", *ORIGINAL, stop_at=3).ok(75).state()
    assert_close(after["extra_state"]["ema"]["mask_emb"], (before["mask_emb"] + after["model"]["mask_emb"]) / 2, 1e-6)
    resumed = train(corpus, tmp_path / "parts", *ORIGINAL).ok()
    assert_same_weights(resumed, whole)
    torch.testing.assert_close(*(run.state()["extra_state"]["ema"] for run in (resumed, whole)), rtol=0, atol=0)
    assert mert(capsys, "export", whole.folder, tmp_path / "out", "--ema")[0] == 0
    assert torch.equal(mert_plugin.load(tmp_path / "out").mask_emb, whole.state()["extra_state"]["ema"]["mask_emb"])


def test_any_schedule_is_read_as_written_or_refused():
    rng = random.Random(0)
    for _ in range(200):
        values, steps = ([rng.choice([0, 1, 2, 3, 5, 2.5]) for _ in range(rng.randrange(4))] for _ in range(2))
        section = {"mask_dynamic_len": str(values), "mask_dynamic_len_step": steps}
        is_sound = len(steps) == max(0, len(values) - 1) and steps == sorted(set(steps))
        if is_sound and not {0, 2.5} & {*values, *steps}:
            lengths = [ModelOptions.of(section).mask_lengths.at(update) for update in range(7)]
            assert lengths == [(values or [10])[sum(step <= update for step in steps)] for update in range(7)]
        else:
            with pytest.raises(UserError, match="mask_dynamic_len"):
                ModelOptions.of(section)
    with pytest.raises(UserError, match="from 1"):
        TaskOptions.of({"labels": ["rq_0"], "dynamic_crops": [5, 10], "dynamic_crops_epoches": [2, 3]})


def minute_an_update(trainer, kill_at=0):
    """Moves the training clock on by a minute."""
    if not hasattr(trainer, "now"):
        trainer.now = progress.time.monotonic()
        progress.time = SimpleNamespace(monotonic=lambda: trainer.now, perf_counter=progress.time.perf_counter)
    trainer.now += 60
    signal_at(trainer, kill_at, signal.SIGKILL)


def test_hours_hold_the_whole_schedule_across_a_kill(corpus, tmp_path):
    options = (f"task.train_hours={1 / 3}", "optimization.max_update=100", "dataset.disable_validation=true")
    train(corpus, tmp_path, *options, preset=FAST, before_update=(minute_an_update, 8)).ok(-signal.SIGKILL)
    run = train(corpus, tmp_path, *options, preset=FAST, before_update=(minute_an_update,)).ok()
    rates = {entry["num_updates"]: entry["lr"] / 2e-3 for entry in run.logged()}
    assert list(rates) == list(range(8, 21)) and [rates[n] for n in (9, 15, 20)] == pytest.approx([1, 0.5, 0], abs=0.05)
    assert run.output.count("rate now decays") == 1
    assert "already finished" in train(corpus, tmp_path, *options, preset=FAST).ok().output


def test_fresh_heads_get_a_twentieth_of_the_hours_and_the_encoder_a_warm_up(corpus, finished_run, tmp_path):
    options = (f"checkpoint.finetune_from_model={finished_run.folder}", "task.labels=[rq_1]", "task.train_hours=1")
    options += ("optimization.max_update=100000", "optimization.stop_time_hours=0.1", "dataset.disable_validation=true")
    run = train(corpus, tmp_path, *options, "lr_scheduler.warmup_updates=3", before_update=(minute_an_update,)).ok()
    assert "the first 500 updates" in run.output and run.state()["extra_state"]["head_updates"] == 3
    assert [entry["lr"] / 3e-3 for entry in run.logged()][:4] == pytest.approx([1, 1, 1 / 3, 2 / 3])


def given_scores(trainer, scores, stop_at=0):
    Validator.__call__ = lambda self, updates, epoch: scores[updates - 1]
    signal_at(trainer, stop_at)


def test_patience_and_the_best_checkpoints_outlast_a_restart(corpus, tmp_path):
    options = ("checkpoint.patience=3", "checkpoint.keep_best_checkpoints=2", "checkpoint.save_interval_updates=1")
    scores = [5.0, 6.0, 2.0, 4.0, 9.0, 3.0, 7.0, 1.0]
    train(corpus, tmp_path, *options, before_update=(given_scores, scores, 5)).ok(75)
    run = train(corpus, tmp_path, *options, before_update=(given_scores, scores)).ok()
    assert run.updates() == 7 and "3 validations were no better" in run.output  # a stop skips that of update 5
    kept = sorted(file.name for file in run.last.parent.glob("checkpoint.best*"))
    assert kept == ["checkpoint.best_loss_2.000000_3.pt", "checkpoint.best_loss_3.000000_6.pt"]
    assert "already finished" in train(corpus, tmp_path, *options).ok().output
