"""`mert probe` and `mert evaluate` say how many scored rows were in the model's corpus."""

import dataclasses
import json

import numpy as np
import pytest
import soundfile

from mert_plugin.cli.main import main
from mert_plugin.dsp.synthesis import synthesise
from mert_plugin.encoders.checkpoints.sources import read_source
from mert_plugin.evaluation.run import corpus_overlaps
from tests.helpers import FAST, mert
from tests.runs import train


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """The corpus has pieces 0 to 7. The table has excerpts of pieces 2 to 13 as MP3, and tests on 2 to 5, 12 and 13."""
    folder, lines = tmp_path_factory.mktemp("overlap"), ["path,label,split"]
    (folder / "music").mkdir()
    for number in range(14):
        audio = synthesise(np.random.default_rng([8, number]), 10)
        if number < 8:
            soundfile.write(folder / f"music/{number}.flac", audio, 24000)
        if number >= 2:
            soundfile.write(folder / f"{number}.mp3", audio[30_000:220_000] / 2, 24000)
            lines.append(f"{number}.mp3,{'ab'[number % 2]},{'train' if 6 <= number < 12 else 'test'}")
    (folder / "table.csv").write_text("\n".join(lines))
    (folder / "suite.yaml").write_text("tasks: {task: {table: table.csv, target: label}}")
    assert main(["prepare", str(folder / "music"), str(folder / "data")]) == 0
    return folder


@pytest.fixture(scope="module")
def run(home):
    return train(home / "data", home / "run", "optimization.max_update=1", preset=FAST).ok().folder


def probed(capsys, model, home, *flags):
    status, printed = mert(capsys, "probe", model, home / "table.csv", "--target", "label", "--json", *flags)
    assert status == 0, printed
    return json.loads(printed[printed.index("{") :])


def test_a_probe_counts_the_scored_rows_that_the_model_was_pretrained_on(home, run, capsys):
    manifest = (home / "data/train.tsv").read_text().splitlines()[1:]
    trained = {line.split("/")[1].partition("-")[0] for line in manifest}
    assert probed(capsys, run, home)["in_corpus"] == {"rows": 4, "training_rows": len(trained & set("2345"))}


def test_the_printed_result_and_the_report_say_so(home, run, tmp_path, capsys):
    sentence = "task: 4 of 6 scored rows are in the corpus of"
    assert sentence in mert(capsys, "evaluate", home / "suite.yaml", run, "--out", tmp_path)[1]
    assert sentence in (tmp_path / "table.md").read_text()


def test_a_corpus_without_fingerprints_gives_no_count_rather_than_zero(home, finished_run, capsys):
    assert probed(capsys, finished_run.folder, home)["in_corpus"] is None


def test_another_corpus_can_be_given(home, finished_run, capsys):
    assert probed(capsys, finished_run.folder, home, "--corpus", home / "data")["in_corpus"]["rows"] == 4


def test_a_given_folder_that_is_no_corpus_is_refused(home, run, capsys):
    status, printed = mert(capsys, "evaluate", home / "suite.yaml", run, "--json", "--corpus", home / "music")
    assert status == 2
    assert f"{home / 'music'} has no fingerprints" in printed


@pytest.mark.parametrize(("data", "hint"), [("{home}/gone", "give it with --corpus"), ("memory://a/b", "add --corpus")])
def test_a_corpus_that_is_not_at_hand_is_not_searched(home, run, caplog, data, hint):
    checkpoint = read_source(run)
    moved = dataclasses.replace(checkpoint, task=dataclasses.replace(checkpoint.task, data=data.format(home=home)))
    with caplog.at_level("INFO"):
        assert corpus_overlaps({"model": moved}, [[]]) == [{}]
    assert hint in caplog.text
