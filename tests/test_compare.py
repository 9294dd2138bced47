"""`mert compare` sets side by side, and averages, only what means the same."""

import csv
import json
import shutil
import signal
import time

import pytest
import yaml

from tests.helpers import mert, prepare
from tests.prepare.corpora import write_piece
from tests.runs import signal_at, train


def variant(run, folder, **changes):
    """A run's results, under a config with other values. `section__name` is `section.name`."""
    shutil.copytree(run.folder / "tensorboard", folder / "tensorboard")
    config = yaml.safe_load((run.folder / "config.yaml").read_text())
    for key, value in changes.items():
        section, name = key.split("__")
        config[section][name] = value
    (folder / "config.yaml").write_text(yaml.safe_dump(config))
    return folder


def groups(capsys, *folders):
    status, printed = mert(capsys, "compare", *folders, "--json")
    assert status == 0, printed
    return json.loads(printed[printed.index("{") :])["groups"]


@pytest.mark.parametrize(
    ("key", "value", "shown"),
    [
        ("criterion__register_weight", 3.0, ["valid/accuracy"]),
        ("criterion__chroma_weight", 3.0, ["valid/accuracy"]),
        ("criterion__pred_nomask_weight", 0.5, ["valid/accuracy"]),
        ("criterion__weight_of_the_users_own", 0.5, ["valid/accuracy"]),
        ("model__audio_mel_loss_m", True, ["valid/accuracy"]),
        ("model__audio_cqt_bins", 168, ["valid/accuracy"]),
        ("model__valid_mask_prob", 0.123, []),
        ("task__data", "/another\rcorpus", []),
        ("model__encoder_layers", 5, ["valid/loss", "valid/accuracy"]),
        ("model__audio_cqt_layer", 1, ["valid/loss", "valid/accuracy"]),
    ],
)
def test_only_scores_that_mean_the_same_are_shown(finished_run, tmp_path, capsys, caplog, key, value, shown):
    folders = finished_run.folder, variant(finished_run, tmp_path, **{key: value})
    assert [list(group["scores"]) for group in groups(capsys, *folders)] == [shown, shown]
    assert (key.replace("__", ".") in caplog.text) == ("valid/loss" not in shown)


def test_a_carriage_return_in_an_option_does_not_reach_the_table(finished_run, tmp_path, capsys):
    other = variant(finished_run, tmp_path, task__data="/another\rcorpus")
    table = mert(capsys, "compare", finished_run.folder, other)[1]
    assert r"/another\rcorpus" in table
    assert "\r" not in table


def test_a_copy_of_the_corpus_and_another_spelling_of_the_weights_make_no_difference(
    finished_run, corpus, tmp_path, capsys
):
    copy = shutil.copytree(corpus, tmp_path / "copy")
    one = variant(finished_run, tmp_path / "one", criterion__loss_weights=[10, 1])
    other = variant(finished_run, tmp_path / "other", criterion__loss_weights="[10.0, 1]", task__data=str(copy))
    assert "valid/loss" in groups(capsys, one, other)[0]["scores"]
    (copy / "valid.a").write_text("0\n")
    assert groups(capsys, one, other)[0]["scores"] == {}


def test_packed_corpora_are_told_apart_by_their_tracks(finished_run, tmp_path, capsys):
    runs = {}
    for name, first in (("one", 1), ("same", 1), ("other", 5)):
        for number in range(3):
            write_piece(tmp_path / f"{name}/music/{number}.wav", first + number)
        prepare(capsys, tmp_path / name / "music", data := tmp_path / name / "data", "--min-seconds=1", "--pack")
        runs[name] = variant(finished_run, tmp_path / name / "run", task__data=str(data))
    assert groups(capsys, runs["one"], runs["same"])[0]["scores"]
    assert groups(capsys, runs["one"], runs["other"])[0]["scores"] == {}


def use_up_the_hours(trainer, update):
    if trainer.progress.updates + 1 == update:
        clock = time.monotonic
        time.monotonic = lambda: clock() + 3600


def test_a_killed_job_is_not_averaged_with_those_that_used_their_hours(corpus, tmp_path, capsys):
    options = ("task.train_hours=1", "dataset.validate_interval_updates=2", "common.log_interval=100")
    ends = {1: (use_up_the_hours, 3), 2: (use_up_the_hours, 5), 3: (signal_at, 4, signal.SIGKILL)}
    runs = [
        train(corpus, tmp_path / str(seed), *options, f"common.seed={seed}", before_update=end)
        for seed, end in ends.items()
    ]
    assert [run.status for run in runs] == [0, 0, -signal.SIGKILL]
    finished, killed = groups(capsys, tmp_path)
    assert (finished["seeds"], finished["finished"]) == ([1, 2], True)
    assert finished["scores"]["valid/loss"]["values"] == pytest.approx(
        [run.logged("valid")[-1]["loss"] for run in runs[:2]], rel=1e-3
    )
    assert (killed["seeds"], killed["finished"], killed["updates"]) == ([3], False, 2)
    assert "2 (unfinished)" in mert(capsys, "compare", tmp_path)[1]


def test_the_table_is_written_as_csv_and_latex_and_replaces_only_itself(finished_run, tmp_path, capsys):
    folders = finished_run.folder, variant(finished_run, tmp_path / "other", task__run_note="=5% & more")
    for name in ("table.csv", "table.tex", "table.csv"):
        assert mert(capsys, "compare", *folders, "--out", tmp_path / name)[0] == 0
    first, second = csv.DictReader((tmp_path / "table.csv").read_text().splitlines())
    assert float(first["valid/loss"]) == groups(capsys, *folders)[0]["scores"]["valid/loss"]["mean"]
    assert (first["valid/loss deviation"], second["task.run_note"]) == ("", "'=5% & more")
    assert r"=5\% \& more & 1 & 8 & " in (tmp_path / "table.tex").read_text()
    (tmp_path / "table.csv").write_text("mine")
    assert "would be replaced" in mert(capsys, "compare", *folders, "--out", tmp_path / "table.csv")[1]
    assert "must end in .csv or .tex" in mert(capsys, "compare", *folders, "--out", tmp_path / "table.txt")[1]
