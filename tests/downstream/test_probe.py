import csv
import io
import json
import random
from pathlib import Path

import numpy as np
import pytest
import soundfile

from mert_plugin.downstream.label_table import Example, read_examples
from mert_plugin.downstream.linear_probe import Protocol
from mert_plugin.errors import UserError
from tests.helpers import mert, tone

ROWS = [(f"n, é/{number}.wav", ("löw", "mid", "high")[number % 3], str(number % 2)) for number in range(30)]


@pytest.fixture(scope="module")
def notes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("notes")
    (folder / "n, é").mkdir()
    for number, (name, _, _) in enumerate(ROWS):
        soundfile.write(folder / name, tone(0.3, frequency_hz=200 * 3 ** (number % 3) + number), 24000)
    with open(folder / "labels.csv", "w", newline="") as file:
        csv.writer(file).writerows([("path", "register", "odd"), *ROWS])
    return folder


def test_a_probe_with_its_baselines_table_and_plot(finished_run, notes, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    arguments = ("probe", finished_run.folder, notes / "labels.csv", "--target", "Register")
    result = json.loads(mert(capsys, *arguments, "--json")[1])
    assert (result["logmel"], result["majority"], len(result["layers"])) == (1, pytest.approx(1 / 3), 4)
    assert 0.6 < result["accuracy"] <= 1 and 0 < result["untrained"] <= 1
    assert "The commonest class" in mert(capsys, *arguments)[1] and Path("probe_Register.png").stat().st_size > 10_000


def examples(labels, splits=None, groups=None):
    nothing = [None] * len(labels)
    return [
        Example(Path(str(n)), str(label), split, group)
        for n, (label, split, group) in enumerate(zip(labels, splits or nothing, groups or nothing))
    ]


def test_shuffled_labels_score_at_chance_however_many_layers_there_are():
    rng = np.random.default_rng(0)
    labels = np.arange(200) % 2
    features = rng.normal(size=(200, 25, 4))
    features[:, 7, 0] += 6 * labels
    true = Protocol(examples(labels)).score(features)
    assert true.accuracy > 0.97 and true.best_layer == 7
    shuffled = [Protocol(examples(rng.permutation(labels))).score(features) for _ in range(3)]
    assert np.mean([score.accuracy for score in shuffled]) == pytest.approx(0.5, abs=0.05)
    assert all(score.accuracy < max(score.layers) for score in shuffled)  # which choosing on the test rows would give


def test_groups_stay_together():
    rng = np.random.default_rng(0)
    groups = np.repeat(np.arange(60), 4)
    features, labels = rng.normal(size=(60, 1, 80))[groups], groups % 2
    assert Protocol(examples(labels)).score(features).accuracy > 0.95
    assert Protocol(examples(labels, groups=[f"g{group}" for group in groups])).score(features).accuracy < 0.7


def test_a_split_column_decides_and_the_layer_is_chosen_on_valid():
    labels, splits = np.arange(60) % 2, ["train"] * 20 + ["valid"] * 20 + ["test"] * 20
    features = np.stack([labels, labels], axis=1)[:, :, None].astype(float)
    features[20:40, 0], features[40:, 1] = 1 - features[20:40, 0], 1 - features[40:, 1]
    score = Protocol(examples(labels, splits)).score(features)
    assert (score.layers, score.best_layer, score.accuracy) == ([1, 0], 1, 0)


@pytest.mark.parametrize("seed", range(25))
def test_a_csv_as_a_spreadsheet_saves_it(notes, seed):
    rng, text = random.Random(seed), io.StringIO()
    case = [str, str.upper, lambda cell: f" {cell.title()} "]
    rows = [
        [path.replace("/", rng.choice("/\\")), rng.choice(case)(label), odd + rng.choice(["", ".0"])]
        for path, label, odd in ROWS
    ]
    rows.insert(rng.randrange(30), rng.choice([[], ["", "", ""]]))
    above = rng.choice([[], [["My notes"], []]])
    writer = csv.writer(
        text, delimiter=rng.choice(",;\t"), lineterminator=rng.choice(["\n", "\r\n", "\r"]), quoting=rng.randrange(2)
    )
    writer.writerows([*above, [rng.choice(case)(name) for name in ("path", "register", "odd")], *rows])
    (notes / "saved.csv").write_bytes(text.getvalue().encode(rng.choice(["utf-8", "utf-8-sig", "utf-16", "cp1252"])))
    for target in ("register", "odd"):
        assert read_examples(notes / "saved.csv", target) == read_examples(notes / "labels.csv", target)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no header with a `path` column"),
        ("path,genres\n", "Did you mean genres"),
        ("path,genre\nlabels.csv,a\ngone.wav,b\n", "line 3: there is no file 'gone.wav'"),
        ("path,genre\nlabels.csv,a,b\n", "line 2: more cells"),
        ("path,genre,split\nlabels.csv,a,later\n", "line 2: the split 'later'"),
        ("path,genre\nlabels.csv,a\n", "fewer than two classes"),
    ],
)
def test_a_bad_csv_is_refused(notes, text, message):
    (notes / "bad.csv").write_text(text)
    with pytest.raises(UserError, match=message):
        read_examples(notes / "bad.csv", "genre")


def test_the_table_before_the_model_is_refused(tmp_path, capsys):
    status, printed = mert(capsys, "probe", "labels.csv", tmp_path, "--target", "pitch")
    assert status == 2 and "Give the model first" in printed
