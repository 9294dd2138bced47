import json

import pytest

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
