"""The trainer's GPU branches, on the emulated GPU. A tensor on the wrong device raises there."""

import os
import re
import subprocess

import pytest
import soundfile
import torch

from tests.gpu import emulator
from tests.gpu.helpers import ENVIRON, emulated_run, needs_emulator
from tests.helpers import FAST, MICRO, ROOT, SONGS, write_corpus
from tests.runs import UNMERGED, Run, assert_same_weights, signal_at, train
from tests.training.test_faults import kill_loaders, poison
from tests.training.test_step import ROUNDING, STEADY

pytestmark = needs_emulator
QUIET = ("common.log_interval=100", "dataset.disable_validation=true", "lr_scheduler.decay_share=0")


@pytest.fixture(scope="module")
def pcm_corpus(tmp_path_factory):
    folder = write_corpus(tmp_path_factory.mktemp("pcm"))
    for file in folder.glob("*.wav"):
        soundfile.write(file, soundfile.read(file)[0], 24000, subtype="PCM_16")
    return folder


def report(trainer):
    """Prints, for the time since the last update began, the waits and the most bytes that the host copied to pin."""
    if trainer.progress.updates == 0:
        trainer.pinned, pin = [], torch.Tensor.pin_memory
        torch.Tensor.pin_memory = lambda tensor: trainer.pinned.append(tensor.nbytes) or pin(tensor)
    elif trainer.world.rank == 0:
        print(f"waits {sorted(emulator.gpu.waits)}, copied {max(trainer.pinned)}", flush=True)
    emulator.gpu.waits.clear()
    trainer.pinned.clear()


@pytest.mark.parametrize(
    ("preset", "ranks", "overrides"),
    [
        pytest.param(MICRO, 1, (*QUIET[:2], "ema.store_ema=true"), id="adam"),
        pytest.param(FAST, 1, QUIET, id="muon", marks=pytest.mark.long),
        pytest.param(FAST, 2, (*QUIET, "optimization.update_freq=[2]"), id="muon-ddp"),
        pytest.param(MICRO, 2, (*QUIET[:2], "task.strategy=zero", "optimization.update_freq=[2]"), id="adam-zero"),
    ],
)
def test_an_ordinary_update_neither_waits_nor_copies_audio(pcm_corpus, tmp_path, preset, ranks, overrides):
    overrides = (*overrides, "task.precision=bf16", "dataset.num_workers=1", "optimization.max_update=6")
    run = emulated_run(pcm_corpus, tmp_path, *overrides, preset=preset, ranks=ranks, before_update=(report,)).ok()
    assert f"in bf16 on {ranks} × cuda" in run.output and "strides do not match" not in run.output
    waits, copied = zip(*re.findall(r"^waits (.*), copied (\d+)", run.output, re.MULTILINE)[1:])
    assert waits == ("[]",) * 4
    assert max(map(int, copied)) < 8000  # masks and labels; the shortest clip has 16,000 bytes


def read_a_value(trainer):
    report(trainer)
    if trainer.progress.updates == 0:
        trainer.state.model.register_forward_hook(lambda model, given, terms: print(terms.output.sum().item()))


def mix_devices(trainer):
    trainer.state.model.register_forward_hook(lambda model, given, terms: terms.output * torch.ones(16))


def test_the_emulator_notices_a_wait_and_a_tensor_on_the_host(corpus, tmp_path):
    assert "waits [('_local_scalar_dense'" in emulated_run(corpus, tmp_path / "a", before_update=(read_a_value,)).output
    assert "to be on the same device" in emulated_run(corpus, tmp_path / "b", before_update=(mix_devices,)).ok(1).output


@pytest.mark.parametrize(
    ("preset", "overrides"),
    [(MICRO, STEADY), (FAST, ("optimization.update_freq=[2]", "optimizer._name=adam", "task.normalize=true"))],
    ids=["micro", "fast"],
)
def test_it_reaches_the_weights_of_a_cpu(corpus, tmp_path, preset, overrides):
    overrides = (*overrides, "task.precision=fp32", "optimization.max_update=4")
    on_cpu = train(corpus, tmp_path / "cpu", *overrides, UNMERGED, preset=preset).ok()
    on_gpu = emulated_run(corpus, tmp_path / "gpu", *overrides, preset=preset).ok()
    assert_same_weights(on_gpu, on_cpu, 4 * ROUNDING)
    assert on_gpu.logged("valid")[0]["loss"] == pytest.approx(on_cpu.logged("valid")[0]["loss"], rel=1e-4)


def show_places(trainer):
    def show(model, given):
        mask = given[0].mask
        weights = torch.cat([mask.masked.weights, mask.unmasked.weights])
        print(f"padding {len(weights) - int(weights.sum())}", flush=True)

    if trainer.progress.updates == 1:
        trainer.state.model.register_forward_pre_hook(show)


def test_an_uncaptured_pass_is_not_padded(corpus, tmp_path):
    overrides = (*QUIET, "optimization.update_freq=[2]", "optimization.max_update=4")
    run = emulated_run(corpus, tmp_path, *overrides, preset=FAST, before_update=(show_places,)).ok()
    assert set(re.findall(r"padding (\d+)", run.output)) == {"0"}


def test_a_worker_that_dies_is_replaced_though_its_memory_is_pinned(corpus, tmp_path):
    overrides = (*QUIET, "dataset.num_workers=1", "dataset.data_buffer_size=1")
    whole = emulated_run(corpus, tmp_path / "whole", *QUIET, preset=FAST).ok()
    run = emulated_run(corpus, tmp_path / "run", *overrides, preset=FAST, before_update=(kill_loaders, 2)).ok()
    assert "A loader worker died" in run.output
    assert_same_weights(run, whole)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_muon_skips_what_is_not_finite_however_late_the_host_looks(corpus, tmp_path, precision):
    runs = [
        emulated_run(
            *(corpus, tmp_path / str(interval), f"task.precision={precision}", f"common.log_interval={interval}"),
            *("optimization.max_update=5", *QUIET[1:]),
            preset=FAST,
            before_update=(poison, {"3.wav"}),
        ).ok()
        for interval in (1, 100)
    ]
    assert "Skipping update" in runs[1].output
    assert_same_weights(*runs)
    states = (run.state()["last_optimizer_state"]["state"] for run in runs)
    torch.testing.assert_close(*states, rtol=0, atol=0)


def show_memory(trainer):
    """Of the trial passes, which come before the first update."""
    if trainer.progress.updates == 0:
        peak = torch.cuda.max_memory_allocated
        torch.cuda.max_memory_allocated = lambda *_: print(f"peak {peak()}\n", end="", flush=True) or peak()
    signal_at(trainer, 2)


def test_fsdp_ranks_with_unequal_memory_agree_on_their_passes(tmp_path):
    """Alone, one rank would stop after a trial of two micro-batches, and the other would go on to try four."""
    corpus = write_corpus(tmp_path / "corpus", clips=40)
    overrides = ("task.strategy=fsdp", "optimization.update_freq=[4]", "dataset.disable_validation=true")
    roomy = emulated_run(corpus, tmp_path / "roomy", *overrides, ranks=2, before_update=(show_memory,)).ok(75)
    assert "Each pass merges 4" in roomy.output
    enough = int(max(map(int, re.findall(r"^peak (\d+)", roomy.output, re.MULTILINE))) / 0.85)
    capacities = (int(1.04 * enough), int(0.98 * enough))
    tight = emulated_run(corpus, tmp_path / "tight", *overrides, ranks=2, capacities=capacities, stop_at=2).ok(75)
    assert "Each pass merges 2" in tight.output


@pytest.mark.parametrize(
    "command", ["python -m mert_plugin.launch", pytest.param("fairseq-hydra-train", marks=pytest.mark.long)]
)
def test_both_commands_train_and_resume_with_workers_for_their_cores(pcm_corpus, tmp_path, command):
    preset = [FAST] if command[0] == "p" else ["--config-dir", FAST.parent, "--config-name", FAST.stem]
    options = [*command.split(), *preset, f"task.data={pcm_corpus}", f"task.run_dir={tmp_path}", *QUIET]
    train(pcm_corpus, tmp_path, *QUIET, preset=FAST, stop_at=6).ok(75)
    options += ["dataset.num_workers=-1", "task.precision=auto"]
    result = subprocess.run(options, env=os.environ | ENVIRON, capture_output=True, text=True)
    run = Run(tmp_path, result.returncode, result.stdout + result.stderr).ok()
    assert "at update 6" in run.output and "in bf16 on 1 × cuda" in run.output and run.updates() == 8
    assert run.state()["cfg"]["dataset"]["num_workers"] >= 1


def test_augmentation_pairs_and_distillation_run_on_two_gpus(pcm_corpus, tmp_path):
    overrides = (*QUIET, "task.precision=bf16", "optimization.max_update=4", "task.min_sample_size=20000")
    overrides += (f"model.heads.distill.teachers=[{ROOT}/tests/format_1/export]", "task.transpose_semitones=2")
    run = emulated_run(pcm_corpus, tmp_path, *overrides, preset=SONGS, ranks=2, before_update=(report,)).ok()
    assert re.findall(r"^waits (.*), copied", run.output, re.MULTILINE)[1:] == ["[]"] * 2
