"""`mert evaluate` on the folder of a sweep."""

import json

import numpy as np
import pytest

from tests.helpers import mert
from tests.runs import train


def test_a_sweep_has_a_column_for_each_setting_and_each_baseline_once(corpus, notes, tmp_path, capsys):
    settings = {"a": ("model.mask_prob=0.5", 1), "b": ("model.mask_prob=0.5", 2), "c": ("model.mask_prob=0.7", 1)}
    for name, (option, seed) in settings.items():
        train(corpus, tmp_path / "sweep" / name, option, f"common.seed={seed}", "optimization.max_update=2").ok()
    status, printed = mert(capsys, "evaluate", notes / "suite.yaml", tmp_path / "sweep", "--out", tmp_path / "report")
    assert status == 0, printed
    assert "model.mask_prob=0.5 (2 seeds)" in printed
    assert r"$\pm$" in (tmp_path / "report/table.tex").read_text()
    task = json.loads((tmp_path / "report/results.json").read_text())["tasks"]["odd"]
    assert sorted(task["models"]) == ["model.mask_prob=0.5", "model.mask_prob=0.7"]
    assert sorted(task["baselines"]) == ["cqt", "logmel", "untrained"]

    runs = [str(tmp_path / "sweep" / name) for name in settings]
    alone = json.loads(mert(capsys, "evaluate", notes / "suite.yaml", *runs, "--json")[1])["tasks"]["odd"]["models"]
    mean = task["models"]["model.mask_prob=0.5"]
    assert mean["seeds"] == {run: alone[run]["score"] for run in runs[:2]}
    assert mean["layers"] == pytest.approx(np.mean([alone[run]["layers"] for run in runs[:2]], axis=0))
    assert mean["low"] <= mean["score"] == pytest.approx(np.mean(list(mean["seeds"].values())))
    assert task["models"]["model.mask_prob=0.7"]["score"] == alone[runs[2]]["score"]


def test_features_of_one_precision_do_not_stand_in_for_another(finished_run, notes, tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    scores = []
    for precision in ("fp32", "bf16"):
        printed = mert(
            capsys, "evaluate", notes / "suite.yaml", finished_run.folder, "--json", "--precision", precision
        )[1]
        scores.append(
            json.loads(printed[printed.index("{") :])["tasks"]["register"]["models"][str(finished_run.folder)]["score"]
        )
    assert scores[0] == pytest.approx(scores[1], abs=0.1)
    assert len(list(tmp_path.glob("*/features/*/*-bf16"))) == 2  # the model and its untrained twin
