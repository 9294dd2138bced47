"""Reused crops, the number of workers, and a run that waits for them."""

import logging

import pytest

from mert_plugin.core import processes
from mert_plugin.training.progress import DataWait
from tests.config.test_presets import configure
from tests.helpers import FAST
from tests.runs import assert_same_weights, signal_at, train


def show_clips(trainer, stop_at=0):
    if not hasattr(trainer, "shows") and trainer.world.rank == 0:
        trainer.shows = trainer.state.model.register_forward_pre_hook(
            lambda model, given: print(f"clips {' '.join(given[0].names)}", flush=True) if model.training else None
        )
    signal_at(trainer, stop_at)


@pytest.mark.parametrize("ranks", [pytest.param(1, marks=pytest.mark.long), 2])
def test_reused_crops_resume_exactly_between_their_uses(corpus, tmp_path, ranks):
    options = ("task.reuse_crops=3", "optimization.max_update=13", "model.mask_dynamic_len=[1,2]")
    options += ("model.mask_dynamic_len_step=[5]", "dataset.disable_validation=true")
    whole = train(corpus, tmp_path / "whole", *options, preset=FAST, ranks=ranks, before_update=(show_clips,)).ok()
    clips = [line for line in whole.output.splitlines() if line.startswith("clips")]
    assert clips[0] == clips[1] == clips[2] != clips[3] == clips[4] == clips[5]
    assert [entry["epoch"] for entry in whole.logged()][11:] == [1, 2]
    train(corpus, tmp_path / "parts", *options, "dataset.num_workers=1", preset=FAST, ranks=ranks, stop_at=4).ok(75)
    assert_same_weights(train(corpus, tmp_path / "parts", *options, preset=FAST, ranks=ranks).ok(), whole)


@pytest.mark.parametrize(
    ("given", "cores", "on_gpu", "workers"),
    [(None, 14, True, 13), (None, 0, True, 1), (None, 200, True, 32), (None, 14, False, 1), (3, 14, True, 3)],
)
def test_the_workers_follow_the_cores_unless_they_are_given(given, cores, on_gpu, workers):
    run = configure("MERT_fast_95M", *([f"dataset.num_workers={given}"] if given else []))
    assert run.dataset.workers(cores, on_gpu) == workers


@pytest.mark.parametrize(("quota", "cores"), [("400000 100000\n", 4), ("max 100000\n", 64), ("50000 100000\n", 1)])
def test_a_container_has_the_cores_of_its_quota(tmp_path, monkeypatch, quota, cores):
    (tmp_path / "cpu.max").write_text(quota)
    monkeypatch.setattr(processes, "CPU_QUOTA", tmp_path / "cpu.max")
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(64))
    assert processes.usable_cores() == cores


def test_only_a_lasting_wait_for_data_is_told_and_only_once(caplog):
    wait = DataWait(configure("MERT_fast_95M", "dataset.num_workers=2"))
    with caplog.at_level(logging.WARNING):
        for share in [0.9, 0.01, 0.05] * 20:
            wait.see({"speed/data_wait_share": share, "speed/seconds_per_update": 0.5}, updates=100)
        assert not caplog.text
        for _ in range(20):
            wait.see({"speed/data_wait_share": 0.6, "speed/seconds_per_update": 0.5}, updates=100)
    assert caplog.text.count("60% of its time waiting for data") == 1
    assert "--codec pcm" in caplog.text and "task.reuse_crops=2" in caplog.text


def slow_reading(trainer):
    import time

    from mert_plugin.data import unpacked
    from mert_plugin.training import progress

    if trainer.progress.updates == 0:
        progress.LONGEST_WAIT_SECONDS, read = 0.1, unpacked.read_into
        unpacked.read_into = lambda *arguments: time.sleep(0.1) or read(*arguments)


def test_a_run_on_a_slow_disk_tells_it(corpus, tmp_path):
    assert train(corpus, tmp_path, before_update=(slow_reading,)).ok().output.count("waiting for data") == 1
