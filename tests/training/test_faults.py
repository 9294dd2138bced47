import builtins
import errno
import logging
import multiprocessing
import os
import resource
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch

from mert_plugin.config.task import TaskOptions
from mert_plugin.training.health import Health
from tests.helpers import tone
from tests.runs import Run, assert_same_weights, train


def assert_finite(run):
    state = run.state()
    moments = [entry["exp_avg_sq"] for entry in state["last_optimizer_state"]["state"].values()]
    assert all(tensor.isfinite().all() for tensor in [*state["model"].values(), *moments])


def overwrite(corpus, numbers, value):
    for number in numbers:
        samples = soundfile.info(corpus / f"{number}.wav").frames
        soundfile.write(corpus / f"{number}.wav", value * np.sign(tone(1))[:samples], 24000, subtype="FLOAT")


def test_audio_with_nan_is_replaced_until_too_much_fails(own_corpus, tmp_path):
    overwrite(own_corpus, [3], np.nan)
    result = train(own_corpus, tmp_path / "few", "dataset.num_workers=1").ok()
    assert "Replaced the clip" in result.output and "3.wav" in result.output and "NaN" in result.output
    assert_finite(result)
    overwrite(own_corpus, range(6), np.nan)
    train(own_corpus, tmp_path / "many").refused("clips failed to load, more than task.max_failed_share=0.02")


def test_another_sample_rate_is_refused_at_the_start(own_corpus, tmp_path):
    for file in own_corpus.glob("*.wav"):
        soundfile.write(file, soundfile.read(file)[0], 16000)
    train(own_corpus, tmp_path / "run").refused("train.tsv, line 2", "16000 Hz, not 24000 Hz")


def test_float_samples_at_the_scale_of_integers_are_refused(own_corpus, tmp_path):
    overwrite(own_corpus, range(14), 32767.0)
    train(own_corpus, tmp_path / "run").refused("train.tsv, line 2", "Divide them by 32768")


def poison(trainer, names):
    """Passes with one of these clips get audio that overflows."""
    if not hasattr(trainer, "is_poisoned"):
        trainer.is_poisoned = trainer.state.model.register_forward_pre_hook(
            lambda _, given: (given[0].replace(source=1e30 * given[0].source),) if names & set(given[0].names) else None
        )


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_non_finite_update_is_skipped_and_its_clips_are_named(corpus, tmp_path, ranks):
    result = train(corpus, tmp_path / "run", ranks=ranks, before_update=(poison, {"3.wav"})).ok()
    assert any("Skipping update" in line and "3.wav" in line for line in result.output.splitlines())
    assert result.events("train")["loss"] == list(range(1, 9))
    assert_finite(result)
    late = train(corpus, tmp_path / "late", "common.log_interval=100", ranks=ranks, before_update=(poison, {"3.wav"}))
    assert_same_weights(late.ok(), result)  # however late the host reads the results


def test_non_finite_updates_that_persist_stop_the_run(corpus, tmp_path):
    every = {f"{number}.wav" for number in range(14)}
    result = train(corpus, tmp_path / "run", "checkpoint.save_interval_updates=1", before_update=(poison, every))
    assert not result.refused("not finite 10 times in a row").last.exists()


def kill_loaders(trainer, update):
    if trainer.progress.updates + 1 == update:
        for worker in multiprocessing.active_children():
            worker.kill()


def test_a_loader_worker_that_dies_is_replaced_and_the_run_stays_exact(corpus, tmp_path, finished_run):
    few_ahead = ("dataset.num_workers=1", "dataset.data_buffer_size=1")
    result = train(corpus, tmp_path, *few_ahead, before_update=(kill_loaders, 2)).ok()
    assert "A loader worker died, by signal SIGKILL" in result.output and "Traceback" not in result.output
    assert_same_weights(result, finished_run)


def doom_loaders(trainer, update):
    if trainer.progress.updates + 1 == update:
        trainer.state.task.augment = lambda batch, rng: os.kill(os.getpid(), signal.SIGKILL)
    kill_loaders(trainer, update)


def test_loader_workers_that_keep_dying_end_the_run_with_a_save_and_the_cause(corpus, tmp_path, finished_run):
    few_ahead = ("dataset.num_workers=1", "dataset.data_buffer_size=1")
    result = train(corpus, tmp_path, *few_ahead, before_update=(doom_loaders, 3)).refused("lower dataset.num_workers")
    assert result.updates() == result.logged()[-1]["num_updates"] >= 3
    assert_same_weights(train(corpus, tmp_path).ok(), finished_run)


def be_a_bucket(trainer, folder, uploaded, update):
    """From here on, as under a mounted bucket: no appending, and a file is uploaded only when it is closed."""
    if trainer.progress.updates == 0:
        real_open = builtins.open

        def bucket_open(path, mode="r", *arguments, **keywords):
            if "a" in mode and str(path).startswith(str(folder)):
                raise OSError(errno.EOPNOTSUPP, "Operation not supported", str(path))
            return real_open(path, mode, *arguments, **keywords)

        builtins.open = bucket_open
    if trainer.progress.updates + 1 == update:  # the machine vanishes
        held = {os.path.realpath(link) for link in Path("/proc/self/fd").iterdir()}
        shutil.copytree(folder, uploaded, ignore=lambda parent, names: [n for n in names if f"{parent}/{n}" in held])
        os.kill(os.getpid(), signal.SIGKILL)


def test_a_bucket_keeps_the_log_and_the_curves_of_a_machine_that_vanishes(corpus, tmp_path):
    bucket = (be_a_bucket, tmp_path / "mounted", tmp_path / "uploaded", 6)
    train(corpus, tmp_path / "mounted", before_update=bucket).ok(-signal.SIGKILL)
    uploaded = Run(tmp_path / "uploaded", 0, (tmp_path / "uploaded/train.log").read_text())
    assert uploaded.events("train")["loss"] == [entry["num_updates"] for entry in uploaded.logged()] == [1, 2, 3, 4, 5]


def exhaust_memory(trainer, times):
    """Makes the first `times` forward passes ask for more memory than any machine has."""
    if not hasattr(trainer, "attempts"):
        trainer.attempts = attempts = list(range(times))
        trainer.state.model.register_forward_pre_hook(
            lambda *_: (attempts and attempts.pop() + torch.empty(2**58)) or None
        )


def test_one_lack_of_memory_is_skipped_and_repeated_ones_stop_the_run(corpus, tmp_path):
    once = train(corpus, tmp_path / "once", before_update=(exhaust_memory, 1)).ok()
    assert "Out of memory at update 1" in once.output and once.updates() == 8
    train(corpus, tmp_path / "always", before_update=(exhaust_memory, 99)).refused(
        "Lower dataset.max_tokens (now 19200)"
    )


def fill_disk(trainer, update):
    """From here on the kernel refuses to let any file grow past 50 kB."""
    if trainer.progress.updates + 1 == update:
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))


def test_a_full_disk_leaves_the_last_good_checkpoint(corpus, tmp_path, finished_run):
    often = ("checkpoint.save_interval_updates=3", "dataset.disable_validation=true")
    full = train(corpus, tmp_path, *often, before_update=(fill_disk, 5)).refused("Cannot save to", "File too large")
    assert full.updates() == 3 and not list(full.last.parent.glob("*.partial"))
    assert_same_weights(train(corpus, tmp_path, *often).ok(), finished_run)


def test_a_damaged_checkpoint_gives_way_to_the_one_before(corpus, tmp_path, finished_run):
    last = shutil.copytree(finished_run.folder, tmp_path / "run") / "checkpoints" / "checkpoint_last.pt"
    last.write_bytes(last.read_bytes()[:5000])
    result = train(corpus, tmp_path / "run").ok()
    assert "IS DAMAGED" in result.output and result.logged()[0]["num_updates"] == 7
    assert_same_weights(result, finished_run)


def test_fp16_lowers_its_loss_scale_and_resumes_with_it(corpus, tmp_path):
    fp16 = ("task.precision=fp16", "common.fp16_init_scale=1048576")
    whole = train(corpus, tmp_path / "whole", *fp16).ok()
    assert "fp16 overflowed" in whole.output and 0 < whole.logged()[-1]["loss_scale"] < 1048576
    train(corpus, tmp_path / "parts", *fp16, stop_at=4).ok(75)
    assert_same_weights(train(corpus, tmp_path / "parts", *fp16).ok(), whole)


def test_warnings_of_a_gradient_spike_and_of_collapse(caplog):
    health = Health(TaskOptions(labels=["a"]), None)
    sound = {"count_m/a": 100, "top_predicted_m/a": 30, "top_target_m/a": 10}
    with caplog.at_level(logging.WARNING):
        for update in range(300):
            health.updated(update, 500 if update % 40 == 39 else 1 + update % 3, sound)  # lone jumps are healthy
        assert not caplog.text
        for update in range(300, 600):
            health.updated(update, 50 if 310 <= update < 315 else 1, {**sound, "top_predicted_m/a": 99})
    assert caplog.text.count("jumped to 50 at update 312") == caplog.text.count("predictions for a have collapsed") == 1
