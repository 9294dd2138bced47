"""Fine-tuned models in Python and as exports, against what `mert predict` writes."""

import json
import pickle
import re

import mir_eval
import numpy as np
import pytest
import soundfile
import transformers

import mert_plugin
from mert_plugin.dsp.synthesis import synthesise
from mert_plugin.encoders.checkpoints.format import weights_identity
from mert_plugin.encoders.checkpoints.sources import read_source
from mert_plugin.inference.export.model_card import is_edited
from tests.helpers import FAST, mert, tone
from tests.inference.fine_tuned import OUTPUTS, saved_fine_tuned
from tests.inference.test_export import export, saved
from tests.inference.test_handover import MUQ
from tests.test_recipes import answers

SCORE = "Its accuracy on 1,200 held-out rows is 81.2% (95% interval 79.0% to 83.4%)."


@pytest.fixture(scope="module")
def song(tmp_path_factory):
    """A stereo file that is longer than a window, and not at the model's rate."""
    left = synthesise(np.random.default_rng(0), 9)
    soundfile.write(path := tmp_path_factory.mktemp("song") / "a.flac", np.stack([left, 0.5 * left], 1), 16000)
    return path


def assert_as_written(prediction, row, folder):
    if isinstance(prediction, mert_plugin.BeatPrediction):
        assert len(prediction.beats) > 5
        assert prediction.beats == pytest.approx(mir_eval.io.load_events(folder / row["label"]), abs=1e-3)
        assert prediction.downbeats == pytest.approx(mir_eval.io.load_events(folder / row["downbeats"]), abs=1e-3)
        assert prediction.tempo == pytest.approx(float(row["tempo"]), abs=0.01)
    elif isinstance(prediction, mert_plugin.SegmentPrediction):
        spans, labels = mir_eval.io.load_labeled_intervals(folder / row["label"])
        assert [segment.label for segment in prediction.segments] == labels
        assert np.array([segment[:2] for segment in prediction.segments]) == pytest.approx(spans, abs=1e-3)
    else:
        scores = {name.removeprefix("score_"): float(cell) for name, cell in row.items() if name.startswith("score_")}
        assert prediction.scores == pytest.approx(scores, rel=1e-4)
        assert prediction.label == row.get("label", "")


@pytest.mark.parametrize("changes", [{}, {"preset": FAST}], ids=["conv", "fast"])
@pytest.mark.parametrize("kind", OUTPUTS)
def test_a_model_and_its_export_predict_what_the_command_writes(song, tmp_path, capsys, kind, changes):
    checkpoint = saved_fine_tuned(tmp_path / "model.pt", kind, **changes)
    assert mert(capsys, "predict", checkpoint, song, "--out", tmp_path / "a.csv")[0] == 0
    (row,) = answers(tmp_path / "a.csv").values()
    assert_as_written(mert_plugin.load(checkpoint).predict(*soundfile.read(song, dtype="int16")), row, tmp_path)
    export(capsys, checkpoint, tmp_path / "out")
    assert_as_written(mert_plugin.load(tmp_path / "out").predict(song), row, tmp_path)


@pytest.mark.parametrize(
    ("kind", "changes"),
    [("key", {}), ("key", {"preset": FAST}), ("class", MUQ), ("regression", {"audio_extract_type": "melspec"})],
    ids=["hubert", "conformer", "muq", "melspec"],
)
def test_a_classifier_of_every_family_works_in_the_pipeline(tmp_path, capsys, kind, changes):
    export(capsys, checkpoint := saved_fine_tuned(tmp_path / "model.pt", kind, **changes), tmp_path / "out")
    pipeline = transformers.pipeline("audio-classification", str(tmp_path / "out"), trust_remote_code=bool(changes))
    theirs = pipeline([tone(1), tone(2)], top_k=24, batch_size=2 if changes else 1)[0]  # HuBERT hears the padding
    ours = mert_plugin.load(checkpoint).predict(tone(1), 24000)
    assert {each["label"]: each["score"] for each in theirs} == pytest.approx(ours.scores, rel=1e-4)


def test_a_model_predicts_after_pickling_and_in_bfloat16(tmp_path):
    model = mert_plugin.load(saved_fine_tuned(tmp_path / "model.pt", "class"))
    prediction = pickle.loads(pickle.dumps(model)).bfloat16().predict(tone(1), 24000)
    assert prediction.scores == pytest.approx(model.predict(tone(1), 24000).scores, abs=0.05)


def test_a_pretrained_model_says_what_can_predict(tmp_path):
    with pytest.raises(mert_plugin.UserError, match="--out folder of `mert finetune`"):
        mert_plugin.load(saved(tmp_path / "model.pt")).predict(tone(1), 24000)


@pytest.fixture
def run(tmp_path):
    """A run folder with the result of its checkpoint."""
    (folder := tmp_path / "run/checkpoints").mkdir(parents=True)
    weights = read_source(saved_fine_tuned(folder / "checkpoint_last.pt", "class", preset=FAST)).weights
    result = {"metric": "accuracy", "held_out_rows": 1200, "score": 0.812, "low": 0.79, "high": 0.834}
    result |= {"frozen_probe": {"score": 0.7, "low": 0.6, "high": 0.8}, "weights": weights_identity(weights)}
    (folder.parent / "result.json").write_text(json.dumps(result))
    return folder.parent


def card(capsys, source, folder):
    export(capsys, source, folder)
    return (folder / "README.md").read_text()


def test_the_card_names_the_target_the_classes_and_the_score(run, tmp_path, capsys):
    text = card(capsys, run, tmp_path / "out")
    assert "the target `label`" in text
    assert "`jazz`, `rock`, `soul`" in text
    assert SCORE in text


def test_an_export_of_an_export_keeps_the_score(run, tmp_path, capsys):
    export(capsys, run, tmp_path / "first")
    assert SCORE in card(capsys, tmp_path / "first", tmp_path / "second")


def test_the_score_of_other_weights_is_not_quoted(run, tmp_path, capsys, caplog):
    export(capsys, run, tmp_path / "out")
    saved_fine_tuned(run / "checkpoints/checkpoint_last.pt", "class", preset=FAST, encoder_ffn_embed_dim=8)
    assert "No held-out score" in card(capsys, run, tmp_path / "out")
    assert "run the same `mert finetune` command again" in caplog.text
    assert not (tmp_path / "out/held_out_score.json").exists()


@pytest.mark.parametrize("content", ["", "[1]", "null", '{"score": 0.9}'])
def test_an_unusable_result_does_not_stop_the_export(run, tmp_path, capsys, content):
    (run / "result.json").write_text(content)
    assert "No held-out score" in card(capsys, run, tmp_path / "out")


def test_class_names_stay_text_in_the_card(tmp_path, capsys):
    names = ["<img src=x>", "a`b", "two\r\n# lines", "民謡", "caf\udce9"]
    text = card(capsys, saved_fine_tuned(tmp_path / "model.pt", "class", names, preset=FAST), tmp_path / "out")
    assert r"`<img src=x>`, `` a`b ``, `two # lines`, `民謡`, `caf\udce9`." in text
    assert not is_edited(tmp_path / "out/README.md")


@pytest.mark.parametrize(("kind", "changes"), [("tags", {}), ("beats", {}), ("segments", {"preset": FAST})], ids=str)
def test_the_code_in_the_card_runs(tmp_path, capsys, song, kind, changes):
    text = card(capsys, saved_fine_tuned(tmp_path / "model.pt", kind, **changes), tmp_path / "out")
    code = "".join(re.findall("```python\n(.*?)```", text, re.DOTALL))
    exec(
        code.replace("THIS_FOLDER", str(tmp_path / "out")).replace("song.mp3", str(song)),
        names := {"waveform": tone(1)},
    )
    assert isinstance(names["prediction"], mert_plugin.Prediction)
    assert ("answers" if kind == "tags" else "states") in names
