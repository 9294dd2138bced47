import csv
import os
import random
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch

from mert_plugin.cli.main import main
from mert_plugin.core.files import sync_disk
from mert_plugin.core.processes import free_port
from mert_plugin.data.tracks import Track
from mert_plugin.dsp.synthesis import write_music
from mert_plugin.prepare import destination
from mert_plugin.prepare.scan import Scan
from mert_plugin.prepare.splits import Grouping, assign_splits
from tests.helpers import files_of, mert, prepare, tone
from tests.prepare.corpora import empty_catalog, prepare_until, splits_of, write_piece
from tests.runs import CONTEXT, launch_forked


@pytest.fixture
def library(tmp_path):
    music = tmp_path / "my music"
    (music / "Älbum 1").mkdir(parents=True)
    names = [
        "Älbum 1/01 söng.FLAC",
        "Älbum 1/01 söng.ogg",
        "tab\tand\nbreak .wav",
        os.fsdecode(b"caf\xe9.wav"),
        "b.wav",
    ]
    for number, name in enumerate(names):
        soundfile.write(
            os.fsencode(music / name), tone(9, 44100, 200 + 50 * number), 44100, format=name.rpartition(".")[2]
        )
    soundfile.write(music / "short.wav", tone(1), 24000)
    soundfile.write(music / "silent.wav", np.zeros(120_000), 24000)
    soundfile.write(music / "nan.wav", np.r_[tone(9), np.nan], 24000, subtype="FLOAT")
    for junk in ("broken.mp3", "cover.jpg", "._b.wav"):
        (music / junk).write_bytes(b"junk" * 100)
    (music / "link.wav").symlink_to("b.wav")
    (music / "loop").symlink_to(".")
    return music


def rows(data, split):
    return (data / f"{split}.tsv").read_text().splitlines()[1:]


def test_a_library_as_it_is(library, tmp_path, capsys):
    before, data = files_of(library), tmp_path / "data"
    printed = prepare(capsys, library, data, "--segment", 4, "--shards", 2)
    with open(data / "left_out.csv") as file:
        reasons = {row["file"]: row["reason"].partition(":")[0] for row in csv.DictReader(file)}
    assert reasons == {
        "broken.mp3": "unreadable",
        "nan.wav": "non-finite",
        "short.wav": "too short",
        "silent.wav": "silent",
        "link.wav": "a link to b.wav",
    }
    train, valid = rows(data, "train"), rows(data, "valid")
    assert len(train + valid) == len(list(data.rglob("*.flac"))) == 10 and train and valid
    assert not {os.path.dirname(row) for row in train} & {os.path.dirname(row) for row in valid}
    assert sorted(rows(data, "train_0_2") + rows(data, "train_1_2")) == sorted(train)
    assert files_of(library) == before and mert(capsys, "check", data)[0] == 0
    command = shlex.split(printed.splitlines()[-1])
    assert "task.sharding_data=2" in command and mert(capsys, "launch", *command[3:], "--dry-run")[0] == 0
    prepare(capsys, library, data, "--shards", 0)
    assert rows(data, "train") == train and not list(data.glob("train_*"))


def test_resampling_does_not_clip(tmp_path, capsys):
    (tmp_path / "music").mkdir()
    soundfile.write(tmp_path / "music/square.wav", np.sign(tone(4, 44100)), 44100, subtype="FLOAT")
    printed = prepare(capsys, tmp_path / "music", tmp_path / "data")
    audio = np.abs(soundfile.read(next((tmp_path / "data").rglob("*.flac")))[0])
    assert audio.max() > 0.99 and np.median(audio) < 0.9 and (audio == audio.max()).mean() < 0.01
    assert "takes a second track" in printed and "dataset.disable_validation=true" in printed


def test_no_split_is_empty_and_new_tracks_move_none(tmp_path):
    rng = random.Random(0)

    def add(*sources):
        for source in sources:
            catalog.insert(Track(source, [], [["x/00000.flac", 10**5]], unit=source, codec="flac"))
        assign_splits(catalog, Grouping(), related=np.zeros((0, 3), np.int64))
        return {track.source: track.split for track in catalog.tracks()}

    for attempt in range(20):
        catalog, splits = empty_catalog(tmp_path / str(attempt)), {}
        for count in (2, rng.randrange(5), rng.randrange(100)):
            before, splits = splits, add(*(f"{rng.random()}.mp3" for _ in range(count)))
            assert before.items() <= splits.items() and set(splits.values()) == {"train", "valid"}
        assert list(splits.values()).count("valid") == max(1, round(0.05 * len(splits)))
        twin = max(splits, key=splits.get).replace(".mp3", ".flac")
        assert add(twin)[twin] == "valid"


def test_albums_that_begin_with_a_dot_are_music_and_all_else_is_counted(tmp_path, capsys):
    names = ("...And Justice for All/1.wav", ".38 Special/1.wav", "=1+1.wav", ".Trash-1000/1.wav", "._1.wav")
    for number, name in enumerate(names):
        (tmp_path / "music" / name).parent.mkdir(parents=True, exist_ok=True)
        soundfile.write(tmp_path / "music" / name, tone(1 if "=" in name else 4, frequency_hz=200 + number), 24000)
    (tmp_path / "music/notes.txt").touch()
    printed = prepare(capsys, tmp_path / "music", tmp_path / "data")
    assert "2 added, 0 moved, 0 changed, 0 missing, 4 skipped" in printed
    assert ".Trash-1000: a hidden folder" in printed and "1 .txt" in printed and "1 hidden" in printed
    assert "\n'=1+1.wav," in (tmp_path / "data/left_out.csv").read_text()


def test_what_would_lose_data_is_refused(library, own_corpus, tmp_path, capsys):
    write_music(tmp_path / "other", tracks=2, seconds=4)
    prepare(capsys, tmp_path / "other", tmp_path / "data")
    before = files_of(tmp_path / "data")
    for arguments, message in (
        ([library, library / "corpus"], "overlap"),
        ([library, own_corpus], "will not overwrite"),
        ([library, tmp_path / "data"], "was made from"),
        ([tmp_path / "data", tmp_path / "other"], "holds a corpus and no other music"),
        ([library, tmp_path / "other"], "is no corpus"),
        ([tmp_path / "nowhere", tmp_path / "data"], "not a folder"),
        ([library, tmp_path / "new", "--segment", "nan"], "--segment must be"),
        ([tmp_path / "other", tmp_path / "data", "--shards", 5], "more than the 1 training segments"),
        ([tmp_path / "other", tmp_path / "data", "--segment", 600, "--min-seconds", 100], "No track can be used"),
        ([tmp_path / "other", tmp_path / "data", "--teacher", "melrqv"], "There is no teacher melrqv"),
    ):
        status, printed = mert(capsys, "prepare", *arguments)
        assert status == 2 and message in printed, printed
    assert len(list((tmp_path / "other").iterdir())) == 2 and files_of(tmp_path / "data") == before
    prepare(capsys, tmp_path / "other", tmp_path / "data")


def test_a_corpus_among_the_music_is_not_taken_for_music(tmp_path, capsys):
    write_music(tmp_path / "all/album", tracks=2, seconds=4)
    prepare(capsys, tmp_path / "all/album", tmp_path / "all")
    assert "2 tracks gave 2 segments" in prepare(capsys, tmp_path / "all", tmp_path / "data")
    assert "audio,the segments of a corpus" in (tmp_path / "data/left_out.csv").read_text()


@pytest.fixture(scope="module")
def labelled(tmp_path_factory):
    """Music, and the command and the files of an undisturbed run on it."""
    folder = tmp_path_factory.mktemp("labelled")
    write_music(folder / "music", tracks=8, seconds=2)
    command = ["-m", "mert_plugin", "prepare", str(folder / "music"), "--teacher=kmeans", "--segment=1"]
    assert main([*command[2:], str(folder / "data")]) == 0
    return command, result_of(folder / "data")


def result_of(data):
    return {name: content for name, content in files_of(data).items() if "/" not in name or name.endswith(".flac")}


def test_it_continues_after_a_kill_to_the_same_result(labelled, tmp_path, capsys):
    command, expected = labelled
    for sign_of_work in (".flac", ".npy"):
        arguments = sign_of_work, torch.get_num_threads(), tempfile.gettempdir(), *command[3:], tmp_path
        (child := CONTEXT.Process(target=prepare_until, args=arguments)).start()
        child.join()
        assert child.exitcode == -9
    prepare(capsys, *command[3:], tmp_path)
    assert result_of(tmp_path) == expected


@pytest.mark.long
def test_ranks_of_torchrun_reach_the_same_result(labelled, tmp_path):
    command, _ = labelled
    half_the_cores = {**os.environ, "LOCAL_WORLD_SIZE": "2"}  # as a rank has: the thread count changes the rounding
    subprocess.run([sys.executable, *command, tmp_path / "alone"], check=True, capture_output=True, env=half_the_cores)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", f"--master-port={free_port()}"]
    subprocess.run([*torchrun, *command, tmp_path / "ranks"], check=True, capture_output=True)
    assert result_of(tmp_path / "ranks") == result_of(tmp_path / "alone")


def interrupt(*_):
    raise KeyboardInterrupt


def test_a_task_of_a_slurm_array_leaves_a_share_that_another_has_begun(labelled, tmp_path, capsys, monkeypatch):
    command, expected = labelled
    for name, value in (("ID", 2), ("MIN", 1), ("COUNT", 2)):
        monkeypatch.setenv(f"SLURM_ARRAY_TASK_{name}", str(value))
    with monkeypatch.context() as patch:  # task 2 is killed at its start
        patch.setattr(Scan, "cut", interrupt)
        assert mert(capsys, "prepare", *command[3:], tmp_path)[0] == 130
    for task, segments in ((1, 8), (2, 16)):
        monkeypatch.setenv("SLURM_ARRAY_TASK_ID", str(task))
        prepare(capsys, *command[3:], tmp_path)
        assert len(list(tmp_path.rglob("*.flac"))) == segments and (tmp_path / "train.tsv").exists() == (task == 2)
    assert result_of(tmp_path) == expected


@pytest.mark.parametrize(
    "variables", [{"SLURM_ARRAY_TASK_ID": 70, "SLURM_ARRAY_TASK_COUNT": 500}, {"RANK": 1, "WORLD_SIZE": 3}]
)
def test_a_task_whose_music_is_its_own_makes_the_whole_corpus(tmp_path, capsys, monkeypatch, variables):
    for number in range(1, 7):
        write_piece(tmp_path / f"music/{number}.wav", number)
    for name, value in variables.items():
        monkeypatch.setenv(name, str(value))
    assert "6 added" in prepare(capsys, tmp_path / "music", tmp_path / "data", "--min-seconds=0.5")
    assert len(splits_of(tmp_path / "data")) == 6


def test_two_tasks_of_a_larger_array_may_have_music_of_their_own(tmp_path, capsys, monkeypatch):
    for number in range(1, 9):
        write_piece(tmp_path / f"music/{number}.wav", number)
    words = tmp_path / "music", tmp_path / "data", "--min-seconds=0.5"
    monkeypatch.setenv("SLURM_ARRAY_TASK_COUNT", "4")
    with monkeypatch.context() as patch:  # task 0 is slow
        patch.setattr(Scan, "cut", interrupt)
        mert(capsys, "prepare", *words)
    for task in (1, 0):
        monkeypatch.setenv("SLURM_ARRAY_TASK_ID", str(task))
        prepare(capsys, *words)
    assert len(splits_of(tmp_path / "data")) == 8


def test_only_the_file_system_of_the_corpus_is_flushed(tmp_path, capsys, monkeypatch):
    write_piece(tmp_path / "music/1.wav", 1)
    flushed = []
    monkeypatch.setattr(os, "sync", lambda: flushed.append("all"))
    monkeypatch.setattr(destination, "sync_disk", lambda folder: flushed.append(folder) or sync_disk(folder))
    prepare(capsys, tmp_path / "music", tmp_path / "data", "--min-seconds=0.5")
    assert flushed == [tmp_path / "data"]


def test_prune_deletes_nothing_from_a_folder_that_cannot_be_listed(tmp_path, capsys):
    for number in range(1, 5):
        write_piece(tmp_path / f"{'disk' if number > 2 else 'music'}/{number}.wav", number)
    (tmp_path / "music/mounted").symlink_to(tmp_path / "disk")
    prepare(capsys, tmp_path / "music", tmp_path / "data", "--min-seconds=0.5")
    (tmp_path / "disk").rename(tmp_path / "away")
    status, printed = mert(capsys, "prepare", tmp_path / "music", tmp_path / "data", "--prune")
    assert status == 2 and "music/mounted is unreadable" in printed and len(splits_of(tmp_path / "data")) == 4


def test_the_demo_synthesises_trains_and_points_to_tensorboard(tmp_path, capfd, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("mert_plugin.cli.demo.launch", launch_forked)
    monkeypatch.setattr("mert_plugin.dsp.synthesis.write_music", lambda folder: write_music(folder, 4, seconds=5))
    status, printed = mert(capfd, "demo", "--updates", 2)
    assert status == 0 and "valid at update 2" in printed and f"--logdir {tmp_path}/runs/demo/tensorboard" in printed
    untrained = int(printed.partition("The same model, untrained")[2].partition("%")[0])
    assert 30 < untrained < 90  # the chords can be heard, and leave room to learn


def test_with_nothing_to_do_no_audio_is_read_and_no_torch_imported(labelled):
    command, expected = labelled
    data = Path(command[3]).with_name("data")
    watch = "import sys; sys.addaudithook(lambda event, given: event == 'open' and print('opens', given[0]))"
    code = f"{watch}; from mert_plugin.cli.main import main; main(sys.argv[1:]); print('torch' in sys.modules)"
    printed = subprocess.check_output([sys.executable, "-c", code, *command[2:], data], text=True)
    assert printed.endswith("False\n") and ".flac" not in printed and "0 added, 0 moved, 0 changed" in printed
    assert result_of(data) == expected


def test_its_closing_advice_leads_to_the_published_recipe(tmp_path, capsys):
    write_music(tmp_path / "music", tracks=2, seconds=4)
    advice = prepare(capsys, tmp_path / "music", tmp_path / "data").partition("On GPUs")[2].splitlines()[1:3]
    assert list(map(shlex.split, advice)) == [
        ["mert", "prepare", str(tmp_path / "data"), "--teacher", "encodec"],
        ["python", "-m", "mert_plugin.launch", "MERT_95M", "--data", str(tmp_path / "data")],
    ]
