"""`mert evaluate` and `mert probe`, on real audio."""

import csv
import json
import shutil
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
from sklearn.linear_model import RidgeClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import mert_plugin
from mert_plugin.evaluation import builders, clips, features, kinds, scoring
from mert_plugin.evaluation.features import Extraction, FeatureCache, Job, ModelSource, hand_made
from mert_plugin.evaluation.run import Evaluation
from mert_plugin.evaluation.suites import read_suite
from mert_plugin.evaluation.table import read_tables
from tests.evaluation.conftest import ROWS, pitch_hz
from tests.helpers import assert_close, mert, tone

CPU = torch.device("cpu")


def as_json(capsys, *arguments):
    status, printed = mert(capsys, *arguments, "--json")
    assert status == 0, printed
    return json.loads(printed[printed.index("{") :])


def pooled(model, file):
    with torch.no_grad():
        states = model(soundfile.read(file, dtype="float32")[0])
    layers = torch.cat([*states.hidden_states[:-1], states.last_hidden_state])
    return torch.cat([layers.mean(dim=1), layers.std(dim=1, correction=0)], dim=1).numpy()


def test_a_probe_with_its_baselines_table_and_plot(finished_run, notes, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    arguments = ("probe", finished_run.folder, notes / "labels.csv", "--target")
    result = as_json(capsys, *arguments, "Register")
    assert (result["logmel"], result["cqt"], result["majority"]) == (1, 1, pytest.approx(1 / 3))
    assert result["accuracy"] > 0.9 and (result["classes"], result["examples"], len(result["layers"])) == (3, 30, 4)
    assert as_json(capsys, *arguments, "odd")["accuracy"] < 0.7
    assert "The commonest class" in mert(capsys, *arguments, "Register")[1]
    assert Path("probe_Register.png").stat().st_size > 10_000


def test_each_layers_score_is_that_of_a_probe_made_by_hand(finished_run, notes, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(scoring, "RIDGES", (0.1,))
    labels, is_test = np.array([f"c{number // 6 % 2}" for number in range(30)]), np.arange(30) % 5 < 2
    rows = [
        (notes / path, label, "test" if test else "train") for (path, *_), label, test in zip(ROWS, labels, is_test)
    ]
    with open(tmp_path / "table.csv", "w", encoding="utf-8") as file:
        csv.writer(file).writerows([("path", "part", "split"), *rows])
    model = mert_plugin.load(finished_run.folder)
    expected = [
        make_pipeline(StandardScaler(), RidgeClassifier(0.1 * 18))
        .fit(layer[~is_test], labels[~is_test])
        .score(layer[is_test], labels[is_test])
        for layer in np.stack([pooled(model, path) for path, *_ in rows], axis=1)
    ]
    result = as_json(capsys, "probe", finished_run.folder, tmp_path / "table.csv", "--target", "part")
    assert result["layers"] == pytest.approx(expected) and result["accuracy"] == result["layers"][result["best_layer"]]


def test_a_column_of_real_numbers_is_a_regression(finished_run, notes, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(kinds.Kind, "resamples", 10)
    lines = [f"{notes / path};{np.log2(pitch_hz(number)):.4f}" for number, (path, *_) in enumerate(ROWS)]
    (tmp_path / "table.csv").write_text("\n".join(["Audio;;", "path;height", *lines]), encoding="utf-8")
    result = as_json(capsys, "probe", finished_run.folder, tmp_path / "table.csv", "--target", "height")
    assert (result["kind"], result["examples"]) == ("regression", 30) and result["logmel"] > 0.99


@pytest.mark.parametrize(("name", "sameness"), [("copy.wav", "a copy of it"), ("copy.flac", "the same samples")])
def test_a_leak_by_content_is_refused(finished_run, notes, tmp_path, capsys, name, sameness):
    soundfile.write(tmp_path / name, soundfile.read(notes / ROWS[0][0], dtype="int16")[0], 24000)
    lines = [f"{notes / path};{label};{'train' if n < 20 else 'test'}" for n, (path, label, _) in enumerate(ROWS)]
    (tmp_path / "table.csv").write_text(
        "\n".join(["path;register;split", *lines, f"{name};mid;test"]), encoding="utf-8"
    )
    status, printed = mert(capsys, "probe", finished_run.folder, tmp_path / "table.csv", "--target", "register")
    assert status == 2 and f"line 32: {name} is in test, and line 2 has {sameness} in train" in printed


def test_a_probe_takes_the_tables_encoding(finished_run, notes, tmp_path, capsys):
    lines = [f"{notes / path};{('nízký', 'střední', 'vyšší')[number % 3]}" for number, (path, *_) in enumerate(ROWS)]
    (tmp_path / "table.csv").write_bytes("\n".join(["path;výška_ř", *lines]).encode("cp1250"))
    arguments = ("probe", finished_run.folder, tmp_path / "table.csv", "--target", "výška_ř")
    assert as_json(capsys, *arguments, "--encoding", "cp1250")["classes"] == 3


def test_the_table_before_the_model_is_refused(tmp_path, capsys):
    status, printed = mert(capsys, "probe", "labels.csv", tmp_path, "--target", "pitch")
    assert status == 2 and "Give the model first" in printed


def test_two_models_share_one_pass_and_a_second_run_needs_none(finished_run, notes, tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    decoded, decode = [], clips.decode
    monkeypatch.setattr(clips, "decode", lambda path, *rest: decoded.append(path) or decode(path, *rest))
    models = [str(finished_run.folder), str(finished_run.last.with_name("checkpoint_1_3.pt"))]
    result = as_json(capsys, "evaluate", notes / "suite.yaml", *models, "--out", tmp_path / "out")
    assert len(decoded) == 30 and list(result["tasks"]) == ["register", "odd"]
    odd = result["tasks"]["odd"]
    assert list(odd["models"]) == models and list(odd["baselines"]) == ["logmel", "cqt", "untrained"]
    assert all(each["low"] < each["score"] < each["high"] for each in odd["models"].values())
    assert odd["differences"][0]["difference"] == odd["models"][models[0]]["score"] - odd["models"][models[1]]["score"]
    with open(tmp_path / "out/predictions/odd.csv", encoding="utf-8") as file:
        hits = [row["truth"] == row[models[1]] for row in csv.DictReader(file)]
    assert np.mean(hits) == odd["models"][models[1]]["score"] and len(hits) == 30
    assert r"checkpoint\_1\_3" in (tmp_path / "out/table.tex").read_text() and (tmp_path / "out/layers.png").exists()

    moved = shutil.copytree(notes, tmp_path / "moved")
    assert as_json(capsys, "evaluate", moved / "suite.yaml", *models) == result and len(decoded) == 30
    soundfile.write(moved / ROWS[0][0], tone(0.3, frequency_hz=1800), 24000)
    assert as_json(capsys, "evaluate", moved / "suite.yaml", *models) != result and len(decoded) == 31


def test_a_damaged_fingerprint_in_the_cache_is_made_again(notes, tmp_path):
    def scores():
        (outcome,) = Evaluation(read_tables(read_suite(notes / "suite.yaml")[:1])).run(
            hand_made(CPU)[:1], [], CPU, tmp_path
        )
        return outcome.models

    before, file = scores(), next(tmp_path.glob("*/sounds-*/*/*"))
    whole = file.read_bytes()
    file.write_bytes(whole[:-3])
    assert scores() == before
    assert file.read_bytes() == whole


def extracted(sources, files, folder, rates):
    store, jobs = FeatureCache(24000, folder), [Job(None, file, file.stem * 2, set(rates)) for file in files]
    Extraction(sources, store, {}, CPU, lambda: None).run(jobs, threads=1)
    return lambda source, rate, job: np.stack(
        list(store.layers(source.key, rate, [jobs[job].digest], store.counts(source.key, rate, [jobs[job].digest])))
    )


def test_padded_batches_give_each_clip_its_own_features(finished_run, notes, tmp_path):
    model, files = mert_plugin.load(finished_run.folder), [notes / path for path, *_ in ROWS]
    read = extracted([source := ModelSource("model", model, CPU)], files, tmp_path, [0])
    for row in (0, 17, 29):
        assert_close(read(source, 0, row)[:, 0], pooled(model, files[row]), 1e-4)


def test_a_long_track_keeps_its_times_and_needs_no_more_memory(tmp_path, monkeypatch):
    monkeypatch.setitem(features.WAITING_SECONDS, "cpu", 20)
    source, peaks = hand_made(CPU)[0], []
    for seconds in (61, 301):
        audio = tone(seconds) * (np.arange(seconds * 24000) // 4800 % 7 == 3)
        soundfile.write(tmp_path / f"{seconds}.wav", audio, 24000)
        tracemalloc.start()
        read = extracted([source], [tmp_path / f"{seconds}.wav"], tmp_path, [0, 5])
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        loudness = read(source, 5, 0)[0].max(axis=1)
        assert np.array_equal(loudness > 5, np.arange(5 * seconds) % 7 == 3)
        whole = source.extractor.model(soundfile.read(tmp_path / f"{seconds}.wav", dtype="float32")[0]).layers[0][0]
        assert_close(read(source, 0, 0)[0, 0], torch.cat([whole.mean(dim=0), whole.std(dim=0)]), 1e-3)
    assert peaks[1] < 1.3 * peaks[0]


def test_key_beats_and_chords_of_synthetic_music_can_be_heard(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(builders, "SYNTHETIC_PIECES", 40)
    monkeypatch.setattr(builders, "SYNTHETIC_SECONDS", 5)
    assert "synthetic" in mert(capsys, "suite", "synthetic", "music")[1]
    monkeypatch.setattr(kinds, "TRANSPOSED_CLIPS", 160)
    outcomes = Evaluation(read_tables(read_suite(tmp_path / "synthetic.yaml"))).run(hand_made(CPU)[1:], [], CPU)
    found = {outcome.table.task.name: outcome.models["cqt"].score for outcome in outcomes}
    scores = [found[f"synthetic_{name}"] for name in ("key", "beats", "chords")]
    assert np.greater(scores, [0.25, 0.55, 0.5]).all(), scores  # chance is about 0.1, 0.25 and 0.05
