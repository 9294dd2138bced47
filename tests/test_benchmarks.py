"""Every benchmark runs to its end at a toy size. No time is judged."""

import importlib
import os
import subprocess
import sys

import pytest

from tests.gpu.emulator import IS_POSSIBLE
from tests.helpers import FAST, MICRO, ROOT
from tests.s3 import NO_SERVER, find_rclone

TINY = ["model.encoder_layers=1", "model.encoder_embed_dim=32", "model.encoder_ffn_embed_dim=32"]
TINY += ["model.encoder_attention_heads=2", "model.conv_feature_layers='[(8,10,5),(8,16,64)]'"]
TINY += ["model.final_dim=4", "task.labels=[encodec_0]"]
TINY_PAIR = [
    *TINY[:4],
    "model.final_dim=4",
    "model.audio_cqt_layer=1",
    "model.audio_register_layer=1",
    "task.labels=[rq_0]",
]
EXPORT = ROOT / "tests/format_1/fast_export"
# The arguments of each, and words from its last lines.
TOYS = {
    "bucket": (["--tracks=3", "--seconds=0", "--delay-ms=1"], "× the bytes of the crops"),
    "cqt": (["--rounds=1"], "× nnAudio"),
    "decoding": (["--commit=HEAD", "--seconds=2", "--rounds=1"], "ogg: "),
    "depthwise": ([FAST], "channels first"),
    "embedding": ([EXPORT, "--files=2", "--seconds=1", "--rounds=1"], "with nothing new"),
    "fast": (["95M", "--clips=1", "--seconds=0", "--set", *TINY_PAIR], "ratio"),
    "fingerprints": (["--synthetic=3", "--seconds=6"], "different pieces joined: 0"),
    "loader": (["--rows", "100", "--rounds=1"], "100 rows, restart"),
    "memory": (["MERT_95M", *TINY], "ours / baseline"),
    "muq": (
        [
            "--seconds=1",
            "--rounds=1",
            "model.subsampler_channels=2",
            "model.encoder_layers=1",
            "model.encoder_embed_dim=32",
        ],
        "× in bf16",
    ),
    "prepare": (["--files=60", "--add=300", "--fingerprints", "3"], "the time without fingerprints"),
    "profile": ([FAST], "ms in operators"),
    "release": (["HEAD", MICRO, "--rounds=1", "--seconds=0"], "× as fast as HEAD"),
    "roofline": ([FAST], "of an H100's peak"),
    "search": ([EXPORT, "--tracks=20", "--seconds=1"], "model loaded"),
    "similarity": ([EXPORT, "--synthetic=3"], "0 groups with different pieces"),
    "update": (["MERT_95M", *TINY, "--rounds=1", "--seconds=0", "--peers", "baseline", "transformers"], "× as fast"),
    "using": (
        [ROOT / "tests/format_1/export", "CORPUS", "precision", "lora", "--clips=2", "--seconds=1"],
        "int8: the least cosine",
    ),
    "worker": (["CORPUS", "--commit=HEAD", "--preset", FAST, "--batches=1", "--rounds=1"], "bare decoding"),
}


def test_no_benchmark_is_left_out():
    programs = {file.stem for file in (ROOT / "benchmarks").glob("*.py") if "def main(" in file.read_text()}
    assert programs == {*TOYS, "annotation"}  # which tests/finetuning runs, since it needs a fine-tuned model


@pytest.mark.parametrize("name", TOYS)
def test_it_imports_and_parses_its_arguments(name, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [name, "--help"])
    with pytest.raises(SystemExit):
        importlib.import_module(f"benchmarks.{name}").main()
    assert capsys.readouterr().out.startswith("usage: ")


@pytest.mark.long
@pytest.mark.parametrize("name", TOYS)
def test_it_runs(name, corpus):
    if name in ("decoding", "release", "worker") and not (ROOT / ".git").exists():
        pytest.skip("needs a git clone")
    if name == "roofline" and not IS_POSSIBLE:
        pytest.skip("the emulated GPU needs a CPU build of torch")
    if name == "bucket" and find_rclone() is None:
        pytest.skip(NO_SERVER)
    arguments, words = TOYS[name]
    command = [sys.executable, "-m", f"benchmarks.{name}", *(corpus if a == "CORPUS" else a for a in arguments)]
    environ = {**os.environ, "CUDA_VISIBLE_DEVICES": ""}
    result = subprocess.run(command, cwd=ROOT, env=environ, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert words in result.stdout
