"""What needs real audio: excerpts, and files that cannot be decoded."""

import numpy as np
import pytest
import soundfile
import torch

from mert_plugin.core.errors import UserError
from mert_plugin.core.files import csv_text
from mert_plugin.evaluation import clips, report
from mert_plugin.evaluation.features import hand_made
from mert_plugin.evaluation.folds import Folds
from mert_plugin.evaluation.run import Evaluation
from mert_plugin.evaluation.supervised import clip_file, with_splits, with_stored_splits, write_dataset
from tests.evaluation.tables import table_from
from tests.helpers import tone

CPU = torch.device("cpu")
HALVES = "path,target,start,end\n" + "".join(f"{n}.wav,low,0,0.25\n{n}.wav,high,0.25,0.5\n" for n in range(6))


@pytest.fixture
def folder(tmp_path):
    for n in range(6):
        halves = [tone(0.25, frequency_hz=hertz + n) for hertz in (200, 3000)]
        soundfile.write(tmp_path / f"{n}.wav", np.concatenate(halves), 24000)
    return tmp_path


def outcome_of(table, folder):
    return Evaluation([table]).run(hand_made(CPU)[:1], [], CPU, folder / "cache")[0]


def test_excerpts_are_scored_and_those_of_a_file_share_one_decoding_and_one_fold(folder, monkeypatch):
    decoded, decode = [], clips.decode
    monkeypatch.setattr(clips, "decode", lambda path, *rest: decoded.append(path) or decode(path, *rest))
    outcome = outcome_of(table_from(folder, HALVES), folder)
    assert outcome.models["logmel"].score == 1
    assert len(decoded) == 6
    assert all(set(fit // 2).isdisjoint(rows // 2) for fit, rows in outcome.folds.outer)


def test_all_bad_files_and_excerpts_are_named_in_one_run(folder):
    (folder / "8.wav").write_text("no audio")
    table = table_from(folder, HALVES + "".join(f"{n}.wav,low,0,0.25\n" for n in (6, 7, 8)) + "0.wav,low,58.5,62.5")
    with pytest.raises(UserError, match="4 errors") as caught:
        outcome_of(table, folder)
    for part in ("line 14: ", "line 15: ", "line 16: ", "line 17: the excerpt from 58.5 to 62.5 s is not within 0.wav"):
        assert part in str(caught.value)


def test_fine_tuning_copies_the_excerpts_and_a_begun_run_keeps_its_held_out_rows(folder):
    table, data = table_from(folder, HALVES), folder / "data"
    folds = Folds(table, list(map(str, table.audio)))
    write_dataset(begun := with_splits(table, folds), data, 24000, 400)
    np.testing.assert_allclose(soundfile.read(clip_file(data, 3))[0], tone(0.25, frequency_hz=3001), atol=1e-4)
    folds.outer.reverse()
    assert with_splits(table, folds).splits != begun.splits
    assert with_stored_splits(table, data).splits == begun.splits


def test_predictions_tell_the_excerpts_of_a_file_apart(folder):
    model, baseline = hand_made(CPU)
    outcomes = Evaluation([table_from(folder, HALVES)]).run([model], [baseline], CPU, folder / "cache")
    report.save(outcomes, folder / "report")
    (file,) = (folder / "report/predictions").iterdir()
    header, *rows = file.read_text().splitlines()
    assert header == "path,start,end,truth,logmel,cqt"
    assert {"0.wav,0.0,0.25,low,low,low", "0.wav,0.25,0.5,high,high,high"} < {*rows}


def test_a_carriage_return_or_a_sum_stays_text_in_a_table():
    assert csv_text([["a\rb", "-1+1", "-1e-05", "-0.5 0.25"]]) == '"a\rb",\'-1+1,-1e-05,-0.5 0.25\n'
