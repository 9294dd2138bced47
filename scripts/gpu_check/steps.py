"""The steps of the GPU check, in order of value.

To add one, write a function that takes a `Check`, and put `@step(PART, SECONDS)` above it. It starts its processes with
`check.run`, fails through `require`, and reports through `check.findings` and `check.target`. It must also work alone,
and at the sizes of `--emulate` and `--toy`.
"""

import functools
import itertools
import json
import math
import os
import re
import shutil
import sysconfig
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from mert_plugin.config.paths import path_override
from mert_plugin.core.errors import EXIT_STOPPED
from mert_plugin.core.processes import free_port
from mert_plugin.dsp.synthesis import write_chord_test, write_music
from mert_plugin.launch.plan import Request, make_plan
from scripts.gpu_check.runner import ROOT, Check, Step, require

STEPS: list[Step] = []

_LABELS = [f"melrvq_{index}" for index in range(8)]  # EnCodec's rate and size, but without its weights
_CORPUS_CLIPS = 4096  # more than an update of MERT_330M has
_SMALL_BATCH = ("dataset.max_tokens=250000", "optimization.update_freq=[2]")
_TOY = (
    *("model.encoder_layers=2", "model.encoder_embed_dim=32", "model.encoder_ffn_embed_dim=32", "model.final_dim=8"),
    "model.encoder_attention_heads=2",
)
_TOY_MERT = ("model.conv_feature_layers='[(8,10,5),(8,16,64)]'", "model.audio_cqt_bins=14")
_TOY_FAST = ("model.rq_codebook_size=8", "model.tokenizer_updates=2")
_TOY_MUQ = ("model.subsampler_channels=4", "model.rq_codebook_size=8")
_MERT = ("-m", "mert_plugin")
_FAIRSEQ = Path(sysconfig.get_path("scripts"), "fairseq-hydra-train")
_WITH_PEAK = (
    "import sys, torch; from mert_plugin.cli.main import main; status = main(sys.argv[1:]); "
    "print('GPU bytes:', torch.cuda.max_memory_allocated()); sys.exit(status)"
)


def step(part: str, seconds: int, **variants: tuple[Any, ...]) -> Callable[[Any], Any]:
    """Add a step, or with `variants` one step for each name, which calls the function with those further arguments."""

    def add(function: Any) -> Any:
        for name, arguments in (variants or {function.__name__: ()}).items():
            STEPS.append(Step(name, part, seconds, lambda check, given=arguments: function(check, *given)))
        return function

    return add


def _sized(check: Check, preset: str) -> list[str]:
    """The overrides of `--emulate` and `--toy`."""
    own = _TOY_FAST if "fast" in preset else _TOY_MUQ if "MuQ" in preset else _TOY_MERT
    toy = [*_TOY, *own] if check.is_toy else []
    return [*toy, *_SMALL_BATCH] if check.is_small else []


def _one_gpus_share(check: Check, preset: str) -> list[str]:
    """The overrides that give one GPU the work that it has in the preset's own node."""
    update_freq = make_plan(Request(preset), {}, for_this_machine=False).update_freq
    return _sized(check, preset) or [f"optimization.update_freq=[{update_freq}]"]


def _music(check: Check) -> Path:
    if check.music is None:
        write_music(check.work / "music", tracks=4, seconds=14)
    return check.music or check.work / "music"


def _on_gpu(check: Check, *words: object) -> str:
    """Run a `mert` command that must compute on the GPU itself."""
    output = check.run("-c", _WITH_PEAK, *words)
    require(re.search(r"GPU bytes: [1-9]", output), f"mert {words[0]} did not use the GPU.")
    return output


def _json(output: str) -> Any:
    return json.JSONDecoder().raw_decode(output[re.search(r"^\{$", output, re.MULTILINE).start() :])[0]


def _logged(output: str, split: str) -> list[dict[str, float]]:
    return [json.loads(line) for line in re.findall(rf'\{{"split": "{split}".*', output)]


@step("train", 180)
def prepare(check: Check) -> Path:
    """Label the music on the GPU. The corpus lists its clips many times over, so that updates have their full size."""
    prepared, corpus = check.work / "prepared", check.work / "corpus"
    if (corpus / "train.tsv").exists():
        return corpus
    _on_gpu(check, "prepare", _music(check), prepared, "--teacher=melrvq", "--segment=6")
    corpus.mkdir(exist_ok=True)
    for label in _LABELS:
        shutil.copy(prepared / f"dict.{label}.txt", corpus)
    for split, suffix in itertools.product(("valid", "train"), (*_LABELS, "tsv")):
        rows = (prepared / f"{split}.{suffix}").read_text().splitlines(keepends=True)
        root = [f"{prepared}/{rows.pop(0)}"] if suffix == "tsv" else []
        copies = 1 if split == "valid" or check.is_small else math.ceil(_CORPUS_CLIPS / len(rows))
        (corpus / f"{split}.{suffix}").write_text("".join(root + rows * copies))
    return corpus


def _training(check: Check, name: str) -> list[str]:
    """The overrides for a short run on the corpus, in a folder of this name."""
    return [
        *(path_override("task.data", prepare(check)), path_override("task.run_dir", check.work / name)),
        *(f"task.labels=[{','.join(_LABELS)}]", "common.log_interval=1", "common.log_format=json"),
        *("dataset.max_valid_steps=2", "task.keep_recent_checkpoints=0"),
    ]


def _report_updates(check: Check, output: str) -> None:
    updates = _logged(output, "train")
    require("× cuda" in output, "The run did not use the GPU.")
    require("Skipping update" not in output, "An update was not finite.")
    require("be captured" not in output, "The step or the optimiser could not be captured.")
    losses = ", ".join(f"{entry['loss']:.2f}" for entry in updates[:8])
    peak = updates[-1]["speed/peak_memory_gb"]
    check.findings.append(f"Updates of {updates[0]['bsz']:.0f} clips, with the losses {losses}; peak {peak:.1f} GB.")


@step(
    "train",
    300,
    train_95M=("MERT_95M", ("-m", "mert_plugin.launch", "MERT_95M", 0)),
    train_330M=("MERT_330M", (_FAIRSEQ, "--config-name", "MERT_330M")),
)
def _train(check: Check, preset: str, command: tuple[object, ...]) -> None:
    """Take updates at the preset's own batch, stop on a signal, resume, validate and save."""
    folder, one_gpu = check.work / preset, ["distributed_training.distributed_world_size=1"] * check.is_emulated
    words = (*command, *_training(check, preset), *_sized(check, preset), *one_gpu)
    first = check.start(*words)
    first.stop_after('"num_updates": 1,')
    stopped = int(re.search(r"Stopped at update (\d+)", first.finish(EXIT_STOPPED))[1])
    second = check.run(*words, f"optimization.max_update={stopped + 2}")
    _report_updates(check, first.output + second)
    resumed = [entry["num_updates"] for entry in _logged(second, "train")]
    require(resumed == [stopped + 1, stopped + 2], f"After a stop at update {stopped} it took the updates {resumed}.")
    require(math.isfinite(loss := _logged(second, "valid")[0]["loss"]), "The validation loss is not finite.")
    require((folder / "checkpoints/checkpoint_best.pt").is_file(), "It did not save its best checkpoint.")
    check.findings.append(f"It stopped at update {stopped} and resumed. The validation loss is {loss:.2f}.")
    if preset != "MERT_95M":  # which `_model` uses
        shutil.rmtree(folder)


@step("presets", 200, speed_95M=("MERT_95M",), speed_330M=("MERT_330M",))
def _speed(check: Check, preset: str, *overrides: str) -> None:
    """Time the launched run with its real loader. DATA may name a corpus for the MERT_fast presets."""
    is_fast, data = "fast" in preset, os.environ.get("DATA")
    words = [
        preset,
        *_one_gpus_share(check, preset),
        *overrides,
        *[f"--data={Path(data or '').resolve()}"] * bool(is_fast and data),
    ]
    words += ["task.max_sample_size=120000"] * (check.is_small and (is_fast or "MuQ" in preset))
    words += ["--seconds=0", "common.log_interval=1"] if check.is_small else ["--seconds=10"]
    figures = _json(output := check.run(*_MERT, "bench", *words, "--nproc-per-node=1", "--json"))
    require("be captured" not in output, "The step or the optimiser could not be captured.")
    share, wait, slowest = (figures[name] for name in ("share_of_matmul_rate", "data_wait_share", "slowest_update"))
    speed, peak, least = figures["audio_seconds_per_second"], figures["peak_memory_bytes"], 0.35 if is_fast else 0.45
    check.findings.append(f"{speed:,.0f} s of audio a second; peak {peak / 1e9:.1f} GB.")
    check.target(f"{share:.0%} of the matrix rate", f"{least:.0%}", share >= least)
    check.target(f"Data wait {wait:.1%}", "under 2%", wait < 0.02)
    check.target(f"The slowest update took {slowest:.1f} times the median", "under 3", slowest < 3)


def _model(check: Check) -> Path:
    """The run of `train_95M`, or else one update of that preset."""
    if not (check.work / "MERT_95M/checkpoints/checkpoint_last.pt").exists():
        overrides = (*_training(check, "MERT_95M"), *_one_gpus_share(check, "MERT_95M"), "optimization.max_update=1")
        check.run("-m", "mert_plugin.launch", "MERT_95M", "--nproc-per-node=1", *overrides)
    return check.work / "MERT_95M"


@functools.cache
def _chords(work: Path) -> Path:
    return write_chord_test(work / "chords", clips=96)


@step("use", 200)
def embed(check: Check) -> None:
    """Embed clips of several lengths in batches, in each precision, and compare with a CPU."""
    model, clips = _model(check), sorted(_chords(check.work).parent.glob("?.flac"))
    check.run(*_MERT, "embed", model, *clips, "--out", check.work / "on_cpu", on_cpu=True)
    for name, most in {"fp32": 0.02, "fp16": 0.02, "default": 0.05}.items():
        options = ["--dtype=float16"] if name == "default" else [f"--precision={name}"]
        _on_gpu(check, "embed", model, *clips, "--out", out := check.work / f"on_gpu_{name}", *options)
        pairs = [(np.load(out / file.name), np.load(file)) for file in check.work.glob("on_cpu/*.npy")]
        require(len(pairs) == len(clips), f"It wrote {len(pairs)} of {len(clips)} files.")
        error = np.max([np.linalg.norm(ours - exact) / np.linalg.norm(exact) for ours, exact in pairs])
        require(error < most, f"In the precision {name}, the embeddings are {error:.1%} from those of a CPU.")
        check.findings.append(f"In the precision {name}, the embeddings are within {error:.1e} of those of a CPU.")


@step("use", 120)
def tokenize(check: Check) -> None:
    """Fit a tokenizer on the GPU, and compare its first codes with those that it gives on a CPU."""
    words = "tokenize", _model(check), *sorted(_chords(check.work).parent.glob("?.flac")), "--out"
    _on_gpu(check, *words, out := check.work / "tokens", "--codebooks=2", "--size=16")
    check.run(*_MERT, *words, check.work / "cpu_tokens", "--tokenizer", out, on_cpu=True)
    same = np.mean([np.mean(np.load(out / f.name)[0] == np.load(f)[0]) for f in check.work.glob("cpu_tokens/*.npy")])
    require(same > 0.8, f"Only {same:.0%} of the codes are those of a CPU.")
    check.findings.append(f"{same:.1%} of the first codebook's codes are those of a CPU.")


@step("use", 240)
def evaluate(check: Check) -> None:
    model, suite = _model(check), _chords(check.work).with_name("suite.yaml")
    suite.write_text("tasks:\n  root: {table: chords.csv, target: root}\n")
    task = _json(_on_gpu(check, "evaluate", suite, model, "--json"))["tasks"]["root"]
    score = task["models"][str(model)]["score"]
    require(0 < score <= 1, f"The score is {score}.")
    check.findings.append(f"A probe names {score:.0%} of the chord roots.")


@step("use", 200)
def predict(check: Check) -> None:
    """Save a probe, and predict with it for the clips that it was fitted to."""
    table, probe, answers = _chords(check.work), check.work / "probe", check.work / "answers.csv"
    _on_gpu(check, "probe", _model(check), table, "--target=root", "--json", "--out", probe)
    _on_gpu(check, "predict", probe, table.parent, "--out", answers)
    labels = {line.split(",")[1] for line in answers.read_text().splitlines()[1:]}
    require(len(labels) > 1, "The saved probe gives every clip the same answer.")


def _finetune(check: Check, table: Path, target: str, *options: str) -> None:
    folder, updates = check.work / f"tuned_{target}", 3 if check.is_small else 30
    words = (table, f"--target={target}", *options, f"optimization.max_update={updates}", "--out", folder, "--json")
    result = _json(output := _on_gpu(check, "finetune", _model(check), *words))
    require("× cuda" in output, "The fine-tuning did not use the GPU.")
    require("Skipping update" not in output, "An update was not finite.")
    check.findings.append(f"{target}: {result['metric']} {result['score']:.0%} after {updates} updates.")
    shutil.rmtree(folder)


@step("use", 240)
def finetune(check: Check) -> None:
    _finetune(check, _chords(check.work), "root")


@step("use", 240)
def finetune_with_lora(check: Check) -> None:
    _finetune(check, _chords(check.work), "root", "--lora=8")


step("presets", 200, speed_fast_95M=("MERT_fast_95M",))(_speed)


@step("tests", 400)
def tests(check: Check) -> None:
    """The tests that take a device or need a GPU. Other test files may import packages that the node lacks."""
    files = sorted(file for file in (ROOT / "tests").rglob("test_*.py") if file.parent.name != "gpu")
    files = [file for file in files if re.search(r"def test_\w+\([^)]*\bdevice\b|cuda.is_available", file.read_text())]
    which = ("-k", "cuda") if check.is_emulated else ("-k", "cuda or gpu")  # the emulator is not in their subprocesses
    output = check.run("-m", "pytest", "-q", "-p", "no:cacheprovider", *which, *files, OMP_NUM_THREADS=1)
    check.findings.append(re.findall(r"\d+ passed.*", output)[-1])


@step("peers", 400, baseline_95M=("MERT_95M", "baseline", 2), baseline_330M=("MERT_330M", "baseline", 2))
def _peer(check: Check, preset: str, peer: str, least: int) -> None:
    sizes = ["--clips=2", "--rounds=1", "--seconds=0", "common.log_interval=1"] if check.is_small else ["--seconds=5"]
    sizes += ["--clips=64"] * (peer != "baseline" and not check.is_small)  # each further size is compiled anew
    overrides = [*_one_gpus_share(check, preset), *(word for word in sizes if word[0] != "-")]
    flags = [word for word in sizes if word[0] == "-"]
    output = check.run("-m", "benchmarks.update", preset, *overrides, *flags, f"--peers={peer}")
    ratio = float(re.search(r"the trainer is (\S+) ×", output)[1])
    check.target(f"The trainer is {ratio:.2f} × as fast as {peer}", f"over {least}", ratio > least)


@step("capture", 500)
def capture_under_ddp(check: Check) -> None:
    """Two ranks take the same updates with and without capture. On one GPU they share it, over gloo."""
    losses = []
    for capture in (False, True):
        words = [_FAIRSEQ, "--config-name", "MERT_95M", *_training(check, f"ddp_{capture}"), f"task.capture={capture}"]
        words += _sized(check, "MERT_95M") or ["optimization.update_freq=[2]", "model.encoder_layers=4"]
        words += [f"model.{name}=0" for name in ("dropout", "dropout_input", "attention_dropout")]
        words += ["optimization.max_update=6", "optimization.merge_batches=1", "checkpoint.no_save=true"]
        words += ["distributed_training.distributed_backend=gloo"] * (check.gpus == 1)
        group = {"WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
        ranks = [check.start(*words, RANK=rank, LOCAL_RANK=rank % check.gpus, **group) for rank in range(2)]
        _report_updates(check, output := "".join(rank.finish() for rank in ranks))
        losses.append([entry["loss"] for entry in _logged(output, "train")])
    require(np.allclose(*losses, rtol=0.02), "Capture changes the losses by more than 2%.")


step("presets", 200, speed_fast_330M=("MERT_fast_330M",), speed_MuQ=("MuQ_330M",))(_speed)
step(
    "peers",
    500,
    hubert_95M=("MERT_95M", "compiled_transformers", 1),
    hubert_330M=("MERT_330M", "compiled_transformers", 1),
)(_peer)
step(
    "capture",
    500,
    captured_95M=("MERT_95M", "task.capture=true"),
    captured_fast_95M=("MERT_fast_95M", "task.capture=true"),
)(_speed)


@step("use", 500)
def finetune_in_time(check: Check) -> None:
    """The heads for keys, beats and chords, on the first pieces of the synthetic suite."""
    check.run(*_MERT, "suite", "synthetic", check.work / "pieces", "--out", check.work / "pieces.yaml", on_cpu=True)
    table = check.work / "some_pieces.csv"
    table.write_text("".join((check.work / "pieces.csv").read_text().splitlines(keepends=True)[:25]))
    for target, kind in (("key", "key"), ("beats", "beats"), ("chords", "segments")):
        _finetune(check, table, target, f"--kind={kind}")


@step("presets", 120, profile_95M=("MERT_95M", 135), profile_fast_95M=("MERT_fast_95M", 24))
def _profile(check: Check, preset: str, clips: int) -> None:
    flags = (f"--clips={2 if check.is_small else clips}", f"--trace={check.results}/trace_{preset}.json")
    output = check.run("-m", "benchmarks.profile", preset, *_sized(check, preset), *flags)
    check.findings.append(re.search(r"\S+ ms an update.*", output)[0])


@step("peers", 300)
def kernels_and_memory(check: Check) -> None:
    check.run("-m", "benchmarks.depthwise", *["--clips=1"] * check.is_small)
    check.findings.append(
        "CQT: " + check.run("-m", "benchmarks.cqt", "--rounds=1" if check.is_small else "--rounds=5").splitlines()[-1]
    )
    flags = ["--no-largest"] * check.is_small
    check.findings.append(
        check.run("-m", "benchmarks.memory", "MERT_95M", *_sized(check, "MERT_95M"), *flags).splitlines()[-1]
    )
