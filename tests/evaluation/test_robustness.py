"""`mert evaluate --robustness`: probes that were fitted on clean audio score changed test rows."""

import json

import numpy as np
import pytest
import soundfile
import torch

from mert_plugin.dsp.degradations import CHANGES
from mert_plugin.evaluation import clips
from mert_plugin.evaluation.features import hand_made
from mert_plugin.evaluation.run import Evaluation
from tests.evaluation.tables import table_from
from tests.helpers import mert

CPU = torch.device("cpu")
ROWS = [(f"{number}.wav", ("loud", "soft")[number % 2], "test" if number >= 8 else "train") for number in range(12)]
TABLE = "path,target,split\n" + "\n".join(map(",".join, ROWS))


@pytest.fixture
def folder(tmp_path):
    """The two classes are noise at levels 12 dB apart, so a probe must answer `soft` for any row at -12 dB."""
    for number, (name, label, _) in enumerate(ROWS):
        noise = np.random.default_rng(number).normal(0, 0.2 if label == "loud" else 0.05, 12000)
        soundfile.write(tmp_path / name, noise, 24000, "FLOAT")
    return tmp_path


def result_of(table, changes=()):
    return Evaluation([table], changes).run(hand_made(CPU)[:1], [], CPU, table.task.table.parent)[0].models["logmel"]


@pytest.mark.parametrize("text", [TABLE, TABLE.replace(",split", "").replace(",train", "").replace(",test", "")])
def test_a_probe_that_uses_the_level_fails_on_quieter_audio(folder, text):
    result = result_of(table_from(folder, text), ["-12dB"])
    assert result.score == 1
    figures = result.robustness["-12dB"]
    assert (figures["score"], figures["difference"], figures["changed_answers"]) == (0.5, -0.5, 0.5)
    assert figures["difference_low"] < -0.5 < figures["difference_high"]


@pytest.mark.parametrize("change", CHANGES)
def test_the_score_is_that_of_a_table_whose_test_files_were_changed(folder, change, monkeypatch):
    monkeypatch.setattr("mert_plugin.evaluation.kinds.Kind.resamples", 10)
    text = TABLE.replace("loud", "0.5").replace("soft", "-1.5")
    changed = result_of(table_from(folder, text, "regression"), [change]).robustness[change]["score"]
    for name, _, _ in ROWS[8:]:
        audio = soundfile.read(folder / name, dtype="float32")[0]
        soundfile.write(folder / name, CHANGES[change](audio, 24000), 24000, "FLOAT")
    assert changed == pytest.approx(result_of(table_from(folder, text, "regression")).score, rel=1e-3)


def test_frame_tasks_keep_their_times_under_each_change(tmp_path):
    lines = []
    for number in range(12):
        beats, audio = np.arange(0.2 + number / 50, 2, 0.5), np.random.default_rng(number).normal(0, 0.001, 48000)
        for beat in beats:
            audio[int(beat * 24000) :][:500] *= 200
        soundfile.write(tmp_path / f"{number}.wav", audio, 24000)
        lines.append(f"{number}.wav,{' '.join(f'{beat:.2f}' for beat in beats)},{ROWS[number][2]}")
    result = result_of(table_from(tmp_path, "\n".join(["path,target,split", *lines]), "beats"), list(CHANGES))
    assert min(figures["score"] for figures in result.robustness.values()) > 0.9


def test_the_clean_result_is_unchanged_and_each_file_is_decoded_once(folder, monkeypatch):
    decoded, decode, table = [], clips.decode, table_from(folder, TABLE)
    monkeypatch.setattr(clips, "decode", lambda path, *rest: decoded.append(path) or decode(path, *rest))
    result = result_of(table, list(CHANGES))
    assert len(decoded) == 12
    assert vars(result) | {"robustness": {}} == vars(result_of(table))


def test_the_printed_table_and_the_report_files_have_each_change(folder, finished_run, capsys):
    (folder / "table.csv").write_text(TABLE)
    (folder / "suite.yaml").write_text("tasks: {level: {table: table.csv, target: target}}")
    arguments = ("evaluate", folder / "suite.yaml", finished_run.folder, "--robustness", "--out", folder / "out")
    status, printed = mert(capsys, *arguments)
    assert status == 0, printed
    for text in (printed, (folder / "out/table.md").read_text(), (folder / "out/table.tex").read_text()):
        assert any("logmel" in line and "100.0" in line and "50.0 (-50.0)" in line for line in text.splitlines())
    task = json.loads((folder / "out/results.json").read_text())["tasks"]["level"]
    assert task["models"][str(finished_run.folder)]["robustness"].keys() == CHANGES.keys()
