"""`mert probe --out`: the saved model answers as the probe that was scored."""

import csv

import mir_eval
import numpy as np
import pytest

import mert_plugin
from mert_plugin.encoders.loading import open_model
from mert_plugin.evaluation.run import evaluate
from mert_plugin.evaluation.suites import Task
from tests.encoders.external.models import save_onnx
from tests.helpers import files_of, mert


@pytest.fixture(autouse=True)
def less_work(monkeypatch):
    """No test here reads a baseline or an interval, or needs the best probe."""
    monkeypatch.setattr("mert_plugin.evaluation.run.hand_made", lambda device: [])
    monkeypatch.setattr("mert_plugin.evaluation.run.untrained_encoder", lambda model: None)
    monkeypatch.setattr("mert_plugin.evaluation.kinds.Kind.resamples", 10)
    monkeypatch.setattr("mert_plugin.evaluation.kinds.TRANSPOSED_CLIPS", 24)
    monkeypatch.setattr("mert_plugin.evaluation.scoring.MLP_WIDTH", 64)
    monkeypatch.setattr("mert_plugin.evaluation.scoring.EPOCHS", (2, 8))


@pytest.fixture(scope="module")
def table(songs):
    """The songs, with a column of each other kind."""
    rows = list(csv.DictReader(songs.read_text().splitlines()))
    for number, row in enumerate(rows):
        row |= {"class": "ab"[number % 2], "regression": 100.5 + number % 5, "tags": ["x;y", "y", "x"][number % 3]}
    with open(file := songs.with_name("every_kind.csv"), "w") as out:
        csv.writer(out).writerows([rows[0], *(row.values() for row in rows)])
    return file


def saved_and_scored(capsys, model, table, column, kind, probe, out, *more):
    words = model, table, "--target", column, "--kind", kind, "--probe", probe, "--out", out, "--json", *more
    status, printed = mert(capsys, "probe", *words, "--precision=fp32")
    assert status == 0, printed
    task = Task(column, table, (column,), kind, probe=probe)
    (outcome,) = evaluate([task], {"model": open_model(model)}, precision="fp32").outcomes
    saved = mert_plugin.load(out)
    return [saved.predict(outcome.table.audio[row]) for row in outcome.folds.scored], outcome.models["model"]


@pytest.mark.parametrize("probe", ["linear", "mlp"])
@pytest.mark.parametrize("kind", ["class", "key", "regression", "tags"])
def test_a_clips_answer_is_the_one_that_was_scored(finished_run, table, tmp_path, capsys, kind, probe):
    answers, scored = saved_and_scored(capsys, finished_run.folder, table, kind, kind, probe, tmp_path)
    if kind == "regression":
        assert [each.scores[kind] for each in answers] == pytest.approx(list(map(float, scored.predictions)), abs=0.01)
    elif kind == "tags":
        theirs = [float(pair[2:]) for text in scored.predictions for pair in text.split(";")]
        ours = np.array([score for each in answers for score in each.scores.values()])
        assert np.all(np.diff(ours[np.argsort(theirs)]) > -1e-3)
        assert 0 <= ours.min() < ours.max() <= 1
    else:
        assert [each.label for each in answers] == scored.predictions
        assert sum(answers[0].scores.values()) == pytest.approx(1, abs=1e-5)


@pytest.mark.parametrize("probe", ["linear", "mlp"])
@pytest.mark.parametrize("run", ["finished_run", "fast_run"], ids=["75 Hz", "25 Hz"])
def test_the_beats_are_those_that_were_scored(request, run, table, tmp_path, capsys, probe):
    model = request.getfixturevalue(run).folder
    answers, scored = saved_and_scored(capsys, model, table, "beats", "beats", probe, tmp_path)
    pairs = zip(scored.predictions, answers)
    assert np.mean([mir_eval.beat.f_measure(np.array(text.split(), float), each.beats) for text, each in pairs]) > 0.85


def test_segments_cover_the_track_with_the_tables_labels(fast_run, table, tmp_path, capsys):
    rows = list(csv.DictReader(table.read_text().splitlines()))
    (whole := table.with_name("without_splits.csv")).write_text(
        "path,chords\n" + "".join(f"{r['path']},{r['chords']}\n" for r in rows)
    )
    answers, scored = saved_and_scored(capsys, fast_run.folder, whole, "chords", "segments", "linear", tmp_path)
    assert all((each.segments[0].start, each.segments[-1].end) == (0, 6) for each in answers)
    first = [(table.parent / row["chords"]).read_text().split()[2] for row in rows]
    found = [next(segment.label for segment in each.segments if segment.end > 1) for each in answers]
    assert np.mean(np.equal(found, first)) >= min(0.9, scored.score)


@pytest.mark.parametrize(
    ("kind", "flags"), [("class", []), ("beats", ["--onnx"]), pytest.param("class", ["--onnx"], marks=pytest.mark.long)]
)
def test_predict_and_export_take_it_and_its_card_has_the_score(fast_run, table, tmp_path, capsys, kind, flags):
    _, scored = saved_and_scored(capsys, fast_run.folder, table, kind, kind, "linear", tmp_path / "probe")
    assert mert(capsys, "export", tmp_path / "probe", tmp_path / "export", *flags)[0] == 0
    assert f"test split, is {scored.score:.1%}" in (tmp_path / "export/README.md").read_text()
    for name in ("probe", "export"):
        (tmp_path / f"of_{name}").mkdir()
        words = tmp_path / name, table.parent / "songs", "--out", tmp_path / f"of_{name}/answers.csv"
        assert mert(capsys, "predict", *words)[0] == 0
    assert files_of(tmp_path / "of_probe") == files_of(tmp_path / "of_export")


def test_it_replaces_only_the_same_probe(fast_run, table, tmp_path, capsys):
    def probed(column, out, model=fast_run.folder):
        return mert(capsys, "probe", model, table, "--target", column, "--out", out, "--json")

    assert probed("class", tmp_path / "probe")[0] == probed("class", tmp_path / "probe")[0] == 0
    assert mert(capsys, "export", fast_run.folder, tmp_path / "export")[0] == 0
    before = files_of(tmp_path)
    assert probed("tags", tmp_path / "probe")[0] == probed("class", tmp_path / "export")[0] == 2
    assert probed("class", tmp_path / "export", tmp_path / "export")[0] == 2
    assert files_of(tmp_path) == before
    save_onnx(tmp_path / "model.onnx")
    assert "cannot be saved as a model" in probed("class", tmp_path / "new", tmp_path / "model.onnx")[1]
