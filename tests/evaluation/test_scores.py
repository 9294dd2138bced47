"""Each kind against a computation by hand, on planted features, and on shuffled labels."""

import numpy as np
import pytest
from sklearn.linear_model import Ridge
from sklearn.metrics import roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from mert_plugin.dsp.music import KEYS
from mert_plugin.evaluation import scoring
from mert_plugin.evaluation.folds import Copies, Folds
from mert_plugin.evaluation.report import differences
from mert_plugin.evaluation.run import TaskResults
from mert_plugin.evaluation.scoring import Scorer, transposed_copies
from tests.evaluation.tables import table_of

SECONDS = 8


def folds_of(table):
    return Folds(table, list(map(str, table.audio)))


def result(table, layers, resamples=0):
    """A transposed copy of a key's row gets the row's features, with their twelve tonics turned."""
    folds, copies = folds_of(table), transposed_copies(table)
    counts = [SECONDS * table.kind.rate_hz or 1] * (len(table.audio) + len(copies))
    if copies:
        turned = [np.roll(layers[:, row].reshape(-1, 2, 12), shift, axis=2).reshape(-1, 24) for row, shift in copies]
        layers = np.concatenate([layers, np.stack(turned, axis=1)], axis=1)
    return Scorer(table, folds, counts, lambda: None).result(np.asarray(layers, np.float32), folds.resamples(resamples))


def marked(table, outputs):
    marks = table.kind.measure(list(range(len(outputs))), [np.array(each, float, ndmin=2) for each in outputs])
    return marks.score(np.ones(len(outputs))), marks.extras


def test_classes_by_hand(tmp_path):
    score, extras = marked(table_of(tmp_path, "class", "aaabbc"), np.eye(3)[[0, 0, 1, 1, 1, 0]])
    assert (score, extras["macro_f1"]) == pytest.approx((4 / 6, (2 / 3 + 4 / 5 + 0) / 3))


def test_keys_by_hand(tmp_path):
    """The same key, its fifth, its relative, its parallel, and another."""
    table = table_of(tmp_path, "key", ["C", "C", "C", "C", "C", "G", "Am", "Cm", "D"])
    outputs = np.eye(24)[[table.kind.outputs.index(key) for key in table.kind.texts[4:]]]
    assert marked(table, outputs)[0] == pytest.approx((1 + 0.5 + 0.3 + 0.2 + 0) / 5)


def test_tags_and_numbers_by_hand(tmp_path):
    rng = np.random.default_rng(0)
    flags, outputs = (rng.random((40, 2)) < 0.4).astype(int), rng.normal(size=(40, 2))
    areas = [np.mean(o[f == 1][:, None] > o[f == 0]) for f, o in zip(flags.T, outputs.T)]
    precisions = [np.mean([f[o >= value].mean() for value in o[f == 1]]) for f, o in zip(flags.T, outputs.T)]
    score, extras = marked(table_of(tmp_path, "tags", dict(zip("xy", flags.T))), outputs)
    assert (score, extras["average_precision"]) == pytest.approx((np.mean(areas), np.mean(precisions)))
    true = outputs + rng.normal(size=(40, 2)) * [0.5, 2]
    expected = np.mean(1 - np.square(true - outputs).mean(axis=0) / true.var(axis=0))
    assert marked(table_of(tmp_path, "regression", dict(zip("xy", true.T))), outputs)[0] == pytest.approx(expected)


def test_the_roc_auc_of_a_resample_is_scikit_learns_also_with_ties(tmp_path):
    rng = np.random.default_rng(0)
    flags, outputs, counts = rng.integers(2, size=(40, 3)), rng.integers(5, size=(40, 3)), rng.integers(3, size=40)
    flags[:, 2] = counts == 0  # no drawn row has this tag
    marks = table_of(tmp_path, "tags", dict(zip("xyz", flags.T))).kind.measure(list(range(40)), list(outputs[:, None]))
    assert marks.score(counts) == pytest.approx(roc_auc_score(flags[:, :2], outputs[:, :2], sample_weight=counts))


def test_beats_and_segments_by_hand(tmp_path):
    activation = np.zeros((100, 1))
    activation[[12, 25, 38, 51]] = 1  # at 0.5, 1.02, 1.54 and 2.06 s: three hits within 70 ms, of five beats
    assert marked(table_of(tmp_path, "beats", ["0.5 1 1.4 2 3"]), [activation])[0] == pytest.approx(2 * 3 / (4 + 5))
    (tmp_path / "a.lab").write_text("0 0.9 x\n1.4 2 y\n")
    (tmp_path / "b.lab").write_text("0 1 y\n")
    outputs = [np.eye(2)[[0, 0, 0, 1, 1, 1, 1, 1, 1, 0]], np.eye(2)[[1] * 5]]
    assert marked(table_of(tmp_path, "segments", ["a.lab", "b.lab"]), outputs)[0] == pytest.approx(
        (0.6 + 0.4 + 1) / 2.5
    )


@pytest.mark.parametrize("rows", [12, 60])
def test_the_linear_probe_is_scikit_learns_ridge(rows):
    rng = np.random.default_rng(0)
    fit, other, targets = 5 + rng.normal(size=(rows, 20)), 5 + rng.normal(size=(7, 20)), rng.normal(size=(rows, 3))
    fit[: rows // 3] += 3 * rng.normal(size=20)
    parts = [
        scoring.Part(fit[own].astype(np.float32), targets[own]) for own in np.split(np.arange(rows), [1, rows // 3])
    ]
    found = scoring.outputs_of(scoring.linear(parts, "numbers"), scoring.Part(other.astype(np.float32), None))
    for ridge, outputs in zip(scoring.RIDGES, found, strict=True):
        expected = make_pipeline(StandardScaler(), Ridge(ridge * rows)).fit(fit, targets).predict(other)
        np.testing.assert_allclose(outputs, expected, atol=1e-4)


def planted(kind, folder, rng):
    """Cells, and features [rows, samples, width] that hold their truth."""
    if kind in ("class", "key"):
        numbers = rng.permutation(np.arange(240) % (4 if kind == "class" else 24))
        return [f"c{n}" if kind == "class" else KEYS[n] for n in numbers], np.eye(24)[numbers][:, None]
    if kind == "tags":
        flags = rng.random((240, 4)) < 0.4
        return [";".join(["any", *np.array(list("wxyz"))[row]]) for row in flags], flags[:, None]
    if kind == "regression":
        return (values := rng.normal(size=240)), values[:, None, None]
    if kind == "beats":
        times = [np.arange(rng.random(), SECONDS, rng.uniform(0.4, 0.8)) for _ in range(40)]
        frames = [np.histogram(each, 25 * SECONDS, (0, SECONDS))[0] for each in times]
        return [" ".join(map(str, each)) for each in times], np.array(frames)[..., None]
    labels = rng.integers(4, size=(40, SECONDS))
    for number, row in enumerate(labels):
        (folder / f"{number}.lab").write_text("".join(f"{n} {n + 1} part{label}\n" for n, label in enumerate(row)))
    return [f"{number}.lab" for number in range(40)], np.eye(4)[labels.repeat(5, axis=1)]


CHANCE = {"class": 0.25, "key": 2 / 24, "tags": 0.5, "regression": 0, "beats": 0.23, "segments": 0.25}


@pytest.mark.parametrize(
    ("kind", "probe"), [*((kind, "linear") for kind in CHANCE), ("tags", "mlp"), ("regression", "mlp")]
)
def test_planted_features_score_near_the_top_and_shuffled_labels_near_chance(tmp_path, kind, probe):
    rng = np.random.default_rng(0)
    cells, truth = planted(kind, tmp_path, rng)
    layers = 0.05 * rng.normal(size=(2, truth.shape[0] * truth.shape[1], truth.shape[2]))
    layers[1] += truth.reshape(layers[1].shape)
    splits = {"split": ["train", "train", "valid", "test"] * 60} if probe == "mlp" else {}
    true = result(table_of(tmp_path, kind, cells, probe, **splits), layers)
    assert true.score > 0.95 and true.layer == 1 and true.layers[0] < CHANCE[kind] + 0.15
    shuffled = result(table_of(tmp_path, kind, rng.permutation(cells), probe, **splits), layers)
    assert shuffled.score == pytest.approx(CHANCE[kind], abs=0.09)


def test_only_the_mlp_finds_what_is_not_linear(tmp_path):
    points = np.random.default_rng(0).normal(size=(1, 600, 2))
    cells, splits = (points[0].prod(axis=1) > 0).astype(int), ["train", "train", "valid", "test"] * 150
    linear, mlp = (
        result(table_of(tmp_path, "class", cells, name, split=splits), points) for name in scoring.PROBES_BY_NAME
    )
    assert linear.score < 0.7 and mlp.score > 0.9


def test_shuffled_labels_score_at_chance_however_many_layers_there_are(tmp_path):
    rng = np.random.default_rng(0)
    layers = rng.normal(size=(25, 200, 4))
    results = [result(table_of(tmp_path, "class", rng.permutation(200) % 2), layers) for _ in range(3)]
    assert np.mean([each.score for each in results]) == pytest.approx(0.5, abs=0.05)
    assert np.mean([max(each.layers) - each.score for each in results]) > 0.02  # the gain of choosing on scored rows


def test_groups_stay_together(tmp_path):
    groups = np.repeat(np.arange(60), 4)
    layers = np.random.default_rng(0).normal(size=(60, 80))[groups][None]
    assert result(table_of(tmp_path, "class", groups % 2), layers).score > 0.95
    assert result(table_of(tmp_path, "class", groups % 2, group=groups), layers).score < 0.7


def test_a_split_column_decides_and_the_layer_is_chosen_on_valid(tmp_path):
    labels, splits = np.arange(60) % 2, ["train"] * 20 + ["valid"] * 20 + ["test"] * 20
    layers = np.stack([labels, labels])[:, :, None]
    layers[0, 20:40], layers[1, 40:] = 1 - layers[0, 20:40], 1 - layers[1, 40:]
    found = result(table_of(tmp_path, "class", labels, split=splits), layers)
    assert (found.layers, found.layer, found.score) == ([1, 0], 1, 0)


def test_intervals_are_over_groups_and_differences_are_paired(tmp_path):
    groups, rng = np.repeat(np.arange(100), 9), np.random.default_rng(0)
    heard = (groups % 2) ^ (groups % 10 < 2)  # wrong for a fifth of the groups
    layers = heard[None, :, None] + 0.01 * rng.normal(size=(1, 900, 1))
    table = table_of(tmp_path, "class", groups % 2, group=groups)
    one, half_width = result(table, layers, 1000), 1.96 * (0.8 * 0.2 / 100) ** 0.5
    assert one.interval == pytest.approx((0.8 - half_width, 0.8 + half_width), abs=0.015)
    layers[0, ::20] = 1 - layers[0, ::20]
    outcome = TaskResults(table, Copies([]), folds_of(table), {"one": one}, {"other": result(table, layers, 1000)})
    (paired,) = differences(outcome)
    assert 0 < paired["low"] < paired["difference"] < paired["high"] < paired["low"] + half_width / 2
