import json

import pytest

from mert_plugin.cli.main import main
from mert_plugin.data.unpacked import Manifest
from mert_plugin.launch.bench import Timing, write_corpus
from mert_plugin.launch.plan import Request, make_plan
from tests.helpers import MICRO, mert


def test_bench_runs_the_real_trainer_and_its_figures_fit_together(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    overrides = ("common.cpu=true", "optimization.update_freq=[3]")
    status, printed = mert(capsys, "bench", MICRO, "--json", "--seconds", 0, *overrides)
    assert status == 0 and "Each pass merges 3" in printed, printed
    result = json.loads(printed[printed.index("{") :])
    assert result["audio_seconds_per_second"] * result["seconds_per_update"] == pytest.approx(6 * 0.4, rel=0.3)
    assert result["clips_per_update"] == 6 and 0 < result["share_of_matmul_rate"] < 1
    assert result["peak_memory_bytes"] > 10**8 and not list(tmp_path.iterdir())


def test_a_run_that_fails_gives_its_cause(capsys, tmp_path):
    status, printed = mert(capsys, "bench", MICRO, "--data", tmp_path / "nowhere")
    assert status == 2 and "There is no corpus at" in printed


def test_its_clips_have_the_lengths_of_real_segments(tmp_path):
    write_corpus(tmp_path, 5000, 10, ["a"], has_track_ends=True)
    seconds = Manifest(tmp_path / "train.tsv").samples / 24000
    assert (seconds < 10).mean() == pytest.approx(7 / 30 / 8.4, rel=0.25)  # a track has 8.4 segments on average
    assert len(set(seconds)) > 100
    for suffix in ("tsv", "a"):
        lines = (tmp_path / f"train.{suffix}").read_text().splitlines(keepends=True)
        for split in ("train", "valid"):  # enough to have clips of many lengths
            (tmp_path / f"{split}.{suffix}").write_text("".join(lines[: 300 + (suffix == "tsv")]))
    assert main(["check", str(tmp_path), "--quick"]) == 0


def test_a_stall_counts_in_the_speed_and_as_the_slowest_update():
    lines = [{"speed/seconds_per_update": each, "speed/tflops": 1 / each} for each in (1, 1, 2)]
    timing = Timing(make_plan(Request(str(MICRO), overrides=["common.log_interval=4"]), {}, False), lines)
    assert (timing.mean("tflops"), timing.slowest_update) == (0.75, 5)
