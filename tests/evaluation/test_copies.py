"""Copies of a recording do not inflate a score."""

import json

import numpy as np
import pytest
import soundfile
import torch
import yaml

from mert_plugin.core.errors import UserError
from mert_plugin.core.outputs import claimed
from mert_plugin.dsp.fingerprints import Fingerprinter
from mert_plugin.dsp.synthesis import synthesise
from mert_plugin.evaluation.features import hand_made
from mert_plugin.evaluation.run import Evaluation
from mert_plugin.evaluation.suites import Task, read_suite
from mert_plugin.evaluation.supervised import write_dataset
from mert_plugin.evaluation.table import read_table
from mert_plugin.launch.finetuning import Finetuning, FinetuningSettings, Trained
from tests.helpers import mert
from tests.prepare.corpora import other_version, song

CPU, PIECES = torch.device("cpu"), 32


@pytest.fixture(scope="module")
def music(tmp_path_factory):
    """Each piece is there as a FLAC file, and as a slightly quieter and shorter MP3."""
    folder = tmp_path_factory.mktemp("music")
    for number in range(PIECES):
        audio = synthesise(np.random.default_rng([7, number]), 4)
        soundfile.write(folder / f"{number}.flac", audio, 24000)
        soundfile.write(folder / f"{number}.mp3", 0.95 * audio[1000:], 24000)
    return folder


def rows(music, suffix, numbers, *cells):
    """The labels have nothing to do with the sound."""
    return [",".join([str(music / f"{number}.{suffix}"), "abcd"[number % 4], *cells]) for number in numbers]


def table_with(folder, header, lines, **options):
    (folder / "table.csv").write_text("\n".join([header, *lines]))
    return read_table(Task("task", folder / "table.csv", ("label",), **options))


def outcome_of(table):
    return Evaluation([table]).run(hand_made(CPU)[1:], [], CPU)[0]


def leaky(music):
    """Every test row is the MP3 of a training row. Half of the training rows have no copy."""
    return [*rows(music, "flac", range(PIECES), "train"), *rows(music, "mp3", range(16), "test")]


def test_flacs_in_train_and_their_mp3s_in_test_are_refused_by_name(music, finished_run, tmp_path, capsys):
    lines = [*rows(music, "flac", range(PIECES), "train"), *rows(music, "mp3", range(PIECES), "test")]
    table_with(tmp_path, "path,label,split", lines)
    status, printed = mert(capsys, "probe", finished_run.folder, tmp_path / "table.csv", "--target", "label", "--json")
    assert status == 2
    assert "32 of 64 rows have the same recording as a row in another split" in printed
    assert f"{music}/3.flac (line 5, train) = {music}/3.mp3 (line 37, test)" in printed


def test_training_rows_with_a_copy_in_test_are_named_and_left_out(music, finished_run, tmp_path, capsys):
    table_with(tmp_path, "path,label,split", leaky(music))
    printed = mert(capsys, "probe", finished_run.folder, tmp_path / "table.csv", "--target", "label", "--json")[1]
    result = json.loads(printed[printed.index("{") :])
    assert max(result["score"], result["logmel"], result["cqt"]) < 0.6  # chance is 0.25
    assert (result["examples"], result["scored_rows"]) == (32, 16)
    assert [(copy["path"], copy["copy_of"]) for copy in result["copies"]] == [
        (f"{music}/{number}.flac", f"{music}/{number}.mp3") for number in range(16)
    ]


def test_keep_copies_scores_the_table_as_it_is_and_warns(music, tmp_path, caplog):
    outcome = outcome_of(table_with(tmp_path, "path,label,split", leaky(music), keep_copies=True))
    assert outcome.models["cqt"].score > 0.9
    assert "They are kept, so the score is too high" in caplog.text


def test_keep_copies_must_be_a_boolean(tmp_path):
    (tmp_path / "suite.yaml").write_text("tasks: {task: {table: t.csv, target: label, keep_copies: some}}")
    with pytest.raises(UserError, match="keep_copies must be true or false"):
        read_suite(tmp_path / "suite.yaml")


def test_a_validation_row_with_a_copy_in_test_is_left_out(music, tmp_path):
    lines = [*rows(music, "flac", range(8, 20), "train"), *rows(music, "flac", range(5), "valid")]
    folds = outcome_of(
        table_with(tmp_path, "path,label,split", [*lines, *rows(music, "mp3", range(4, 8), "test")])
    ).folds
    assert folds.inner[0][0][1].tolist() == [12, 13, 14, 15]


def test_cross_validation_counts_each_recording_once(music, tmp_path):
    lines = [*rows(music, "flac", range(PIECES)), *rows(music, "mp3", range(PIECES)), *rows(music, "mp3", range(4))]
    with_copies = outcome_of(table_with(tmp_path, "path,label", lines))
    without = outcome_of(table_with(tmp_path, "path,label", lines[:PIECES]))
    assert with_copies.folds.scored.tolist() == list(range(PIECES))
    assert with_copies.models == without.models


def test_copies_with_different_labels_are_all_scored_in_one_fold(music, tmp_path):
    lines = [f"{music}/{number}.{suffix},{suffix}" for number in range(12) for suffix in ("flac", "mp3")]
    folds = outcome_of(table_with(tmp_path, "path,label", lines)).folds
    assert len(folds.scored) == 24
    assert all(set(fit // 2).isdisjoint(scored // 2) for fit, scored in folds.outer)


def test_a_copy_in_another_of_the_tables_folds_is_left_out(music, tmp_path):
    lines = [*rows(music, "flac", range(12), "1"), *rows(music, "mp3", range(8, 24), "2")]
    assert outcome_of(table_with(tmp_path, "path,label,fold", lines)).copies.left_out == {12, 13, 14, 15}


def test_excerpts_of_two_copies_share_a_fold_and_equal_ones_count_once(music, tmp_path):
    lines = [*rows(music, "flac", range(12), "0,2"), *rows(music, "mp3", range(12), "2,3.9")]
    outcome = outcome_of(table_with(tmp_path, "path,label,start,end", lines))
    assert len(outcome.folds.scored) == 24
    assert all(set(fit % 12).isdisjoint(scored % 12) for fit, scored in outcome.folds.outer)
    lines = [*rows(music, "flac", range(12), "0.5,3.9"), *rows(music, "mp3", range(12), "0.5,3.9")]
    assert len(outcome_of(table_with(tmp_path, "path,label,start,end", lines)).folds.scored) == 12


def test_scores_during_training_fingerprint_the_audio_only_once(music, tmp_path, monkeypatch):
    calls, finish = [], Fingerprinter.finish
    monkeypatch.setattr(Fingerprinter, "finish", lambda printer: calls.append(1) or finish(printer))
    evaluation = Evaluation([table_with(tmp_path, "path,label", rows(music, "flac", range(12)))])
    for validation in ("first", "second"):
        evaluation.run(hand_made(CPU)[:1], [], CPU, tmp_path / validation)
    assert len(calls) == 12


def planned_splits(finished_run, table, out):
    with claimed(out, "finetune") as output:
        Finetuning(FinetuningSettings(str(finished_run.folder), out, Trained(0), 1, None, []), table, output).plan()
    manifests = {split: (out / f"data/{split}.tsv").read_text().splitlines()[1:] for split in ("train", "test")}
    return {split: [int(line.partition(".")[0]) for line in lines] for split, lines in manifests.items()}


def test_fine_tuning_does_not_train_on_copies_of_its_test_rows(music, finished_run, tmp_path):
    splits = planned_splits(finished_run, table_with(tmp_path, "path,label,split", leaky(music)), tmp_path / "out")
    assert splits == {"train": list(range(16, 32)), "test": list(range(32, 48))}


def test_fine_tuning_without_splits_uses_each_recording_once(music, finished_run, tmp_path):
    table = table_with(tmp_path, "path,label", [*rows(music, "flac", range(16)), *rows(music, "mp3", range(16))])
    splits = planned_splits(finished_run, table, tmp_path / "out")
    assert sorted(splits["train"] + splits["test"]) == list(range(16))
    assert planned_splits(finished_run, table, tmp_path / "out") == splits


def test_a_fine_tuning_that_began_with_a_leak_keeps_its_rows_and_warns(music, finished_run, tmp_path, caplog):
    table = table_with(tmp_path, "path,label,split", leaky(music))
    planned_splits(finished_run, table, tmp_path / "out")
    write_dataset(table, tmp_path / "out/data", 24000, 400)  # with every row, as earlier releases wrote it
    assert planned_splits(finished_run, table, tmp_path / "out")["train"] == list(range(32))
    assert "keeps the splits that it began with, but they share recordings" in caplog.text


def test_another_version_is_scored_too_in_the_fold_of_the_first(music, tmp_path):
    soundfile.write(tmp_path / "0.flac", song(0), 24000)
    soundfile.write(tmp_path / "4.flac", other_version(song(0), "solo"), 24000)
    outcome = outcome_of(
        table_with(tmp_path, "path,label", [*rows(tmp_path, "flac", (0, 4)), *rows(music, "flac", range(16))])
    )
    assert len(outcome.folds.scored) == 18 and outcome.folds.groups[0] == outcome.folds.groups[1]


def test_a_single_test_group_gives_no_interval(music, finished_run, tmp_path, capsys):
    lines = [
        *rows(music, "flac", range(8), "test", "one"),
        *(rows(music, "flac", [n], "train", str(n))[0] for n in range(8, 20)),
    ]
    table_with(tmp_path, "path,label,split,group", lines)
    (tmp_path / "suite.yaml").write_text("tasks: {task: {table: table.csv, target: label}}")
    status, printed = mert(capsys, "evaluate", tmp_path / "suite.yaml", finished_run.folder, f"--out={tmp_path}/out")
    assert status == 0 and printed.count("[no interval]") == 5
    (difference,) = json.loads((tmp_path / "out/results.json").read_text())["tasks"]["task"]["differences"]
    assert difference["low"] is difference["high"] is None


def test_five_rows_without_splits_can_be_fine_tuned_on(music, finished_run, tmp_path):
    table = table_with(tmp_path, "path,label", [f"{music}/{n}.flac,{n / 10}" for n in range(5)], kind="regression")
    assert {split: len(own) for split, own in planned_splits(finished_run, table, tmp_path / "out").items()} == {
        "train": 3,
        "test": 2,
    }


@pytest.mark.parametrize(("updates", "warmup"), [(30, 3), (5000, 100)])
def test_a_short_fine_tuning_has_a_short_warm_up(music, finished_run, tmp_path, updates, warmup):
    table = table_with(tmp_path, "path,label", rows(music, "flac", range(16)))
    with claimed(tmp_path / "out", "finetune") as output:
        settings = FinetuningSettings(
            str(finished_run.folder), output.folder, Trained(0), 1, None, [f"optimization.max_update={updates}"]
        )
        Finetuning(settings, table, output).plan()
    assert yaml.safe_load((tmp_path / "out/finetune.yaml").read_text())["lr_scheduler"]["warmup_updates"] == warmup
