"""A folder with one subfolder for each class serves as a table."""

import json
import shutil

import pytest

from mert_plugin.core.errors import UserError
from mert_plugin.evaluation.suites import Task
from mert_plugin.evaluation.table import read_table
from tests.evaluation.conftest import ROWS
from tests.helpers import mert
from tests.runs import launch_forked
from tests.test_recipes import answers


def folder_table(folder, names, kind=None):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(b"RIFF")
    return read_table(Task("class", folder, ("class",), kind))


def test_each_subfolder_is_a_class_whatever_its_name(tmp_path):
    classes = ["1990", "=jazz", "NA", "drum & bass", "none", "é, ü"]
    table = folder_table(tmp_path, [f"{name}/{n}.wav" for name in classes for n in range(2)])
    assert table.kind.texts == [path.parent.name for path in table.audio]
    assert len(table.kind.outputs) == len(classes)


def test_covers_and_hidden_files_are_not_rows(tmp_path):
    extras = ["a/cover.jpg", "a/._1.wav", ".DS_Store", "notes.txt", ".trash/1.wav"]
    assert folder_table(tmp_path, ["a/1.wav", "a/2.flac", "b/1.MP3", *extras]).kind.texts == ["a", "a", "b"]


@pytest.mark.parametrize("layout", ["{split}/{name}/{n}.wav", "{name}/{split}/{n}.wav"])
def test_folders_of_splits_are_splits(tmp_path, layout):
    names = [layout.format(split=split, name=name, n=n) for split in ("train", "test") for name in "ab" for n in (1, 2)]
    table = folder_table(tmp_path, names)
    assert table.kind.outputs == ["a", "b"]
    assert all(split in path.parts for split, path in zip(table.splits, table.audio))


def test_the_albums_of_a_class_are_groups(tmp_path):
    table = folder_table(tmp_path, [f"{name}/{album}/{n}.wav" for name in "ab" for album in "xy" for n in (1, 2)])
    assert table.groups == [f"{path.parent.parent.name}/{path.parent.name}" for path in table.audio]


@pytest.mark.parametrize(
    ("names", "kind", "message"),
    [
        (["a/1.wav", "b/1.wav", "loose.wav"], None, "loose.wav is in no class's subfolder"),
        (["a/notes.txt"], None, "holds no audio files"),
        (["a/1.wav", "a/2.wav"], None, "fewer than two classes"),
        (["a/1.wav", "b/1.wav"], "beats", "can only be classes"),
        (["train/a/1.wav", "test/a/1.wav", "extra/a/1.wav"], None, "folders of splits beside others"),
    ],
)
def test_another_layout_is_refused(tmp_path, names, kind, message):
    with pytest.raises(UserError, match=message):
        folder_table(tmp_path, names, kind)


def test_a_model_is_finetuned_on_a_folder(notes, fast_run, tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("mert_plugin.cli.finetune.launch", launch_forked)
    for name, register, _ in ROWS:
        (tmp_path / "coll" / register).mkdir(parents=True, exist_ok=True)
        shutil.copy(notes / name, tmp_path / "coll" / register)
    short = ("common.cpu=true", "optimization.max_update=40", "lr_scheduler.warmup_updates=2")
    status, printed = mert(capfd, "finetune", fast_run.folder, "coll", *short, "--out=tuned")
    assert status == 0, printed
    assert json.loads((tmp_path / "tuned/result.json").read_text())["score"] == 1
    assert mert(capfd, "predict", "tuned", "coll/löw", "--out=out.csv")[0] == 0
    assert {row["class"] for row in answers("out.csv").values()} == {"löw"}
