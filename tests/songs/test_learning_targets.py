"""scripts/check_learning passes at each limit, and fails just beyond it."""

import json

import pytest
import torch

from benchmarks.songs import ladder
from scripts.learning_targets import finished_checkpoint, main, share_of_lead, verdicts
from tests.helpers import FAST


def missed(
    quiet=98,
    mp3=98,
    untrained=55,
    suite=80.8,
    distilled=65,
    teacher=70,
    minutes=30,
    distilled_minutes=30,
    key=60,
    style=42,
    changed=5,
):
    """With its defaults, each measure is exactly at its limit."""
    copies = {"copy_-12dB": {"run": quiet}, "copy_mp3": {"run": mp3}}
    songs = {
        "led": {"run": 60, "untrained": untrained, "distilled": distilled, "teacher": teacher},
        "not_led": {"run": 80, "untrained": 75, "distilled": 99, "teacher": 20},
    }
    notes = {"one": {"run": suite - 10}, "other": {"run": suite + 10}}
    songs["key"] = {"run": key, "untrained": key - 5, "distilled": key, "teacher": 0}
    others = {"style": {"run": style}}, {"composer": {"run": changed}}
    found = verdicts(copies, songs, notes, *others, {"run": minutes, "distilled": distilled_minutes}, released=81.8)
    return [verdict.measure for verdict in found if not verdict.is_met]


def test_every_target_is_met_at_its_limit():
    assert missed() == []


def test_every_target_is_met_within_its_limit():
    assert missed(quiet=100, mp3=99, untrained=50, suite=85, distilled=72, minutes=20, distilled_minutes=29) == []


@pytest.mark.parametrize(
    ("change", "measure"),
    [
        ({"quiet": 97}, "copy_-12dB: originals found, %"),
        ({"mp3": 97}, "copy_mp3: originals found, %"),
        ({"untrained": 55.1}, "Songs: points above itself untrained"),
        ({"suite": 80.79}, "Suite: mean score"),
        ({"distilled": 64.9}, "Songs: share of the teacher's lead gained, %"),
        ({"teacher": 60}, "Songs: share of the teacher's lead gained, %"),
        ({"minutes": 30.1}, "Minutes of training: run"),
        ({"distilled_minutes": 30.1}, "Minutes of training: distilled"),
        ({"key": 59.9}, "Songs: key"),
        ({"style": 41.9}, "Style: style"),
        ({"changed": 5.1}, "composer: answers changed at -12dB, %"),
    ],
)
def test_each_target_can_be_missed_alone(change, measure):
    assert missed(**change) == [measure]


def test_a_loss_on_one_led_task_offsets_a_gain_on_another():
    songs = {"a": {"run": 50, "distilled": 60, "teacher": 68}, "b": {"run": 50, "distilled": 48, "teacher": 52}}
    assert share_of_lead(songs) == pytest.approx(40)


def test_a_stopped_run_is_not_taken_as_finished(fast_run, tmp_path):
    state = fast_run.state()
    state["cfg"]["optimization"]["max_update"] += 1
    (tmp_path / "checkpoints").mkdir()
    torch.save(state, tmp_path / "checkpoints" / "checkpoint_last.pt")
    assert finished_checkpoint(tmp_path) is None


def test_finished_runs_are_scored_without_training(song_suite, fast_run, finished_run, tmp_path, capsys):
    words = ["no_such_corpus", song_suite / "suite.yaml", fast_run.folder, "--songs", song_suite, "--preset", FAST]
    words += ["--released", 102, "--distill", finished_run.folder, "--distilled-run", fast_run.folder]
    assert main([*map(str, words), "--out", str(tmp_path / "learning.json")]) == 1
    results = json.loads((tmp_path / "learning.json").read_text())
    songs = results["scores"]["songs"]
    assert list(songs) == ["composer", "same_piece"]
    assert songs["composer"].keys() == {"run", "distilled", "untrained", "teacher"}
    assert {"measure": "Suite: mean score", "limit": 101, "is_met": False}.items() <= results["targets"][3].items()
    rows = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert ["songs", "composer", f"{songs['composer']['run']:.1f}"] in [row[:3] for row in rows]


@pytest.mark.long
def test_a_new_run_is_trained_with_the_overrides(song_suite, corpus, tmp_path):
    words = [corpus, song_suite / "suite.yaml", tmp_path / "run", "--songs", song_suite, "--preset", FAST]
    main([*map(str, words), "--released", "0", "optimization.max_update=4"])
    assert json.loads((tmp_path / "run" / "learning.json").read_text())["runs"]["run"]["updates"] == 4


def test_a_step_of_the_ladder_must_clear_every_seed_of_the_one_before():
    scores = {rung.name: {"style": own} for rung, own in zip(ladder.RUNGS, ([30, 33], [32, 39], [41]), strict=True)}
    assert list(ladder.margins(scores, "style").values()) == [-1, 2]


def test_the_ladder_is_scored_and_plotted(song_suite, fast_run, tmp_path, monkeypatch):
    """Every rung is the same finished run, so none is above another."""
    monkeypatch.setattr(ladder, "RUNGS", [rung._replace(seeds=1) for rung in ladder.RUNGS])
    for rung in (ladder.PEER, *ladder.RUNGS):
        (tmp_path / f"{rung.name}-1").symlink_to(fast_run.folder)
    words = ["no_such_corpus", suite := song_suite / "suite.yaml", fast_run.folder, "--songs", song_suite]
    words += ["--preset", FAST, "--released", 0, "--style", suite, "--ladder", tmp_path, "--out", tmp_path / "all.json"]
    main(list(map(str, words)))
    targets = json.loads((tmp_path / "all.json").read_text())["targets"]
    assert [(each["value"], each["is_met"]) for each in targets if "Ladder" in each["measure"]] == [(0, False)] * 4
    assert (tmp_path / "ladder.png").read_bytes().startswith(b"\x89PNG")
