"""The GPU branches of the model, the teachers, evaluation and fine-tuning, on the emulated GPU."""

import json
import os
import re
import subprocess
from contextlib import redirect_stdout
from io import StringIO

import numpy as np
import pytest
import torch

from mert_plugin.cli.main import main
from mert_plugin.data.batches import Batch, Mask
from mert_plugin.dsp.synthesis import synthesise, write_chord_test, write_music
from mert_plugin.encoders.conformer import rotated, rotation_tables
from mert_plugin.training.trainer import Step
from tests.gpu import emulator
from tests.gpu.device import CUDA
from tests.gpu.helpers import ENVIRON, needs_emulator, on_emulated_gpu
from tests.helpers import FAST, ROOT, assert_close, criterion_for, micro_options, pretrainer

pytestmark = needs_emulator


@pytest.mark.long
def test_the_tests_that_take_a_device_pass_on_it():
    command = ["python", "-m", "pytest", "-q", "-k", "cuda", "-p", "no:cacheprovider", "--ignore", "tests/gpu"]
    result = subprocess.run(command, cwd=ROOT, env=os.environ | ENVIRON, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert int(re.search(r"(\d+) passed", result.stdout)[1]) >= 10


def rotation_on_both_devices():
    torch.manual_seed(0)
    qkv, grads, results = torch.randn(2, 9, 3, 2, 8), torch.randn(3, 2, 9, 2, 8), []
    for device in ("cpu", CUDA):
        outputs = rotated(own := qkv.to(device).requires_grad_(), *rotation_tables(9, 4, own))
        (grad,) = torch.autograd.grad(outputs, own, list(grads.to(device)))
        results.append([tensor.detach().cpu().numpy() for tensor in (*outputs, grad)])
    return results


def test_the_gpus_rotation_and_its_gradient_are_autograds():
    for expected, actual in zip(*on_emulated_gpu(rotation_on_both_devices)):
        assert_close(actual, expected, 1e-6)


def bf16_against_fp32():
    """The relative error of each gradient, and the types of the label loss's products."""
    torch.manual_seed(0)
    sizes = {"encoder_embed_dim": 64, "encoder_ffn_embed_dim": 64, "final_dim": 32, "rq_codebook_size": 500}
    model, rng = pretrainer(micro_options(FAST, **sizes), {"rq_0": 504, "rq_1": 504}), np.random.default_rng(0)
    audio = torch.from_numpy(synthesise(rng, 8)[:192_000]).view(4, -1)
    batch, gradients = Batch.of(audio, mask=Mask.of(model.corruption.mask(rng, 4, 49))).to(CUDA), []
    criterion = criterion_for(model, unmasked=1.0, weights=(0, 10)).func
    for precision in ("fp32", "bf16"):
        step, emulator.gpu.kernels = Step(model, criterion, precision, CUDA).to(CUDA), []
        step.zero_grad()
        step(batch)[0].backward()
        gradients.append({name: p.grad.cpu() for name, p in model.named_parameters() if p.grad is not None})
    errors = {name: float((gradients[1][name] - exact).norm() / exact.norm()) for name, exact in gradients[0].items()}
    return errors, {
        kernel.dtype for kernel in emulator.gpu.kernels if kernel.flops and "heads/labels.py" in kernel.caller
    }


def test_the_label_loss_multiplies_in_bf16_and_gradients_stay_close_to_fp32s():
    errors, types = on_emulated_gpu(bf16_against_fp32)
    assert types == {torch.bfloat16}
    assert max(errors.values()) < 0.02
    assert errors["loss_heads.labels.embeddings"] < 0.007


def command(*arguments):
    """What it prints, and how many kernels it ran on an emulated GPU."""
    with redirect_stdout(printed := StringIO()):
        assert main(list(map(str, arguments))) == 0
    return printed.getvalue(), emulator.gpu and emulator.gpu.launches


def test_the_teachers_give_the_labels_of_a_cpu(tmp_path, fast_run):
    write_music(tmp_path / "music", tracks=3, seconds=8)
    teachers = ("--teacher=kmeans", "--teacher=melrvq", "--teacher=model", "--teacher-model", fast_run.folder)
    assert on_emulated_gpu(command, "prepare", tmp_path / "music", tmp_path / "gpu", *teachers)[1] > 0
    command("prepare", tmp_path / "music", tmp_path / "cpu", "--teacher-from", tmp_path / "gpu")
    for teacher, label in (("kmeans", "kmeans_logmel"), ("melrvq", "melrvq_0"), ("model", "model_0")):
        centroids = np.load(tmp_path / f"gpu/teachers/{teacher}/fitted.npz")[label]
        on_gpu, on_cpu = (np.loadtxt(tmp_path / name / f"valid.{label}", dtype=int) for name in ("gpu", "cpu"))
        is_same = np.isclose(centroids[on_gpu], centroids[on_cpu], atol=1e-3).all(axis=1)  # some centroids are twins
        assert is_same.mean() > 0.99, label


def probe(run, table, cache):
    os.environ["XDG_CACHE_HOME"] = str(cache)
    printed, launches = command("probe", run, table, "--target=root", "--json")
    return json.loads(printed), launches


@pytest.fixture(scope="module")
def notes(tmp_path_factory):
    return write_chord_test(tmp_path_factory.mktemp("chords"), clips=60, seconds=1.0)


def test_evaluation_gives_the_scores_of_a_cpu(fast_run, notes, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", "")  # so that it is put back
    on_gpu, launches = on_emulated_gpu(probe, fast_run.folder, notes, tmp_path / "gpu")
    on_cpu, _ = probe(fast_run.folder, notes, tmp_path / "cpu")
    assert launches > 0
    for name in ("accuracy", "logmel", "untrained"):
        assert on_gpu[name] == pytest.approx(on_cpu[name], abs=0.05)


def mlp_answers():
    from mert_plugin.evaluation.scoring import Part, mlp, outputs_of

    x = np.random.default_rng(0).normal(size=(64, 4)).astype(np.float32)
    part = Part(x.copy(), np.eye(2)[(x[:, 0] > 0).astype(int)])
    *_, answers = outputs_of(mlp([part], "choice"), part)
    return np.mean(answers.argmax(axis=1) == (x[:, 0] > 0)), emulator.gpu.launches


def test_the_mlp_probe_learns_on_it():
    accuracy, launches = on_emulated_gpu(mlp_answers)
    assert accuracy > 0.9 and launches > 0


def memory_at_the_launch(*arguments):
    from mert_plugin.cli import finetune

    held = []
    finetune.launch = lambda plan: held.append((emulator.gpu.peak, emulator.gpu.reserved)) or 75
    assert main(["finetune", *map(str, arguments)]) == 75
    return held[0]


def test_a_fine_tunings_parent_leaves_the_gpu_to_its_workers(finished_run, notes, tmp_path):
    peak, reserved = on_emulated_gpu(
        memory_at_the_launch, finished_run.folder, notes, "--target=root", "--out", tmp_path
    )
    assert reserved == 0 < peak


def in_the_products(*arguments):
    """The types of a command's matrix products in the encoder's projection and its attention."""
    emulator.gpu.kernels = []
    command(*arguments)
    return {
        kernel.dtype
        for kernel in emulator.gpu.kernels
        if kernel.flops and re.search("joined_linear|encoders/family.py", kernel.caller)
    }


@pytest.mark.parametrize(
    ("options", "types"),
    [([], {torch.bfloat16}), (["--precision=fp16"], {torch.float16}), (["--precision=int8"], set())],
    ids=["default", "fp16", "int8 on the CPU"],
)
def test_embedding_multiplies_in_half_precision_and_stays_close_to_a_cpu(fast_run, notes, tmp_path, options, types):
    words = "embed", fast_run.folder, notes.parent, "--pool-seconds=0.5", "--dtype=float16", "--out"
    assert on_emulated_gpu(in_the_products, *words, tmp_path / "gpu", *options) == types
    command(*words, tmp_path / "cpu")
    assert_close(*(np.load(tmp_path / name / "0.npy").astype(np.float32) for name in ("gpu", "cpu")), 0.05)


def test_a_folder_that_a_cpu_began_goes_on_in_fp32(fast_run, notes, tmp_path):
    command("embed", fast_run.folder, notes.parent / "0.flac", "--out", tmp_path)
    assert on_emulated_gpu(in_the_products, "embed", fast_run.folder, notes.parent, "--out", tmp_path) == {
        torch.float32
    }


def test_tokens_are_those_of_a_cpu(fast_run, notes, tmp_path):
    words = "tokenize", fast_run.folder, notes.parent, "--out"
    assert on_emulated_gpu(command, *words, tmp_path / "gpu", "--codebooks=2", "--size=8")[1] > 0
    command(*words, tmp_path / "cpu", "--tokenizer", tmp_path / "gpu")
    on_gpu, on_cpu = ([np.load(file)[0] for file in sorted((tmp_path / n).glob("*.npy"))] for n in ("gpu", "cpu"))
    assert np.mean(np.concatenate(on_gpu) == np.concatenate(on_cpu)) > 0.95


def test_a_probe_is_saved_and_predicts_on_it(fast_run, notes, tmp_path):
    on_emulated_gpu(command, "probe", fast_run.folder, notes, "--target=root", "--json", "--out", tmp_path / "probe")
    words = "predict", tmp_path / "probe", notes.parent, "--out"
    assert on_emulated_gpu(in_the_products, *words, tmp_path / "gpu.csv") == {torch.bfloat16}
    command(*words, tmp_path / "cpu.csv")
    on_gpu, on_cpu = (np.loadtxt(tmp_path / f"{n}.csv", str, delimiter=",", usecols=1) for n in ("gpu", "cpu"))
    assert np.mean(on_gpu == on_cpu) > 0.8


def test_lora_trains_on_it(fast_run, notes, tmp_path):
    words = (
        "finetune",
        fast_run.folder,
        notes,
        "--target=root",
        "--lora=2",
        "optimization.max_update=2",
        "--out",
        tmp_path,
    )
    result = subprocess.run(["mert", *words], env=os.environ | ENVIRON, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "in bf16 on 1 × cuda" in result.stdout + result.stderr
