"""`mert embed` keeps finished work."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from mert_plugin.core.processes import free_port
from mert_plugin.encoders.audio_encoder import Extractor
from mert_plugin.inference.folder import EmbeddingFolder, Journal
from mert_plugin.inference.results import audio_digest
from mert_plugin.inference.search import Index
from tests.core.test_outputs import Command, pause
from tests.helpers import ROOT, assert_close, files_of

ENVIRON = os.environ | {"PYTHONPATH": str(ROOT)}


def results(folder="out"):
    return files_of(Path(folder))


def assert_as_if_fresh(embed, *options):
    embed(*options, out="fresh")
    assert results().keys() == results("fresh").keys()
    for name in results():
        assert_close(np.load(f"out/{name}"), np.load(f"fresh/{name}"), 1e-2 if torch.cuda.is_available() else 1e-5)


def test_an_unchanged_file_is_not_read_again(embed, monkeypatch, pieces):
    embed("--pool")
    shutil.copy(pieces[3], "music/new.flac")
    read = []
    monkeypatch.setattr("mert_plugin.inference.results.audio_digest", lambda p: read.append(p.name) or audio_digest(p))
    assert "1 computed, 3 reused" in embed("--pool")
    assert read == ["new.flac"]


@pytest.mark.parametrize(("bad_file", "unwanted"), [(False, "numpy"), (True, "torch")])
def test_with_nothing_new_the_model_is_not_loaded(embed, bad_file, unwanted):
    if bad_file:
        Path("music/bad.mp3").write_text("junk")
    embed("--pool", status=bad_file)
    code = "import sys; from mert_plugin.cli.main import main; main(sys.argv[1:]); print(*sys.modules)"
    command = [sys.executable, "-c", code, "embed", "model", "music", "--out=out", "--pool"]
    printed = subprocess.run(command, env=ENVIRON, capture_output=True, text=True, check=True).stdout
    assert "0 computed, 3 reused" in printed
    assert unwanted not in printed.split()


def test_a_touched_file_is_not_computed_again(embed):
    embed()
    os.utime("music/a.flac", (1, 1))
    assert "0 computed" in embed()


def test_a_change_that_keeps_the_size_and_the_time_is_found(embed):
    embed("--pool")
    before, content = os.stat("music/a.flac"), Path("music/a.flac").read_bytes()
    Path("music/a.flac").write_bytes(content[:30] + bytes([content[30] ^ 1]) + content[31:])  # in the stored checksum
    os.utime("music/a.flac", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert "1 computed" in embed("--pool")


def test_a_result_follows_its_renamed_audio(embed):
    os.renames("music/a.flac", "music/old/a.flac")
    embed()
    before = results()
    os.renames("music/old/a.flac", "music/new/z.flac")
    assert "0 computed" in embed()
    before["new/z.npy"] = before.pop("old/a.npy")
    assert results() == before
    assert not Path("out/old").exists()


def test_tracks_that_swap_their_names_swap_their_results(embed):
    embed("--pool")
    before = results()
    for old, new in ("ax", "ba", "cb", "xc"):
        os.rename(f"music/{old}.flac", f"music/{new}.flac")
    assert "0 computed" in embed("--pool")
    assert results() == {"a.npy": before["b.npy"], "b.npy": before["c.npy"], "c.npy": before["a.npy"]}


def test_a_copy_gets_a_result_of_its_own_without_the_model(embed):
    embed("--pool")
    shutil.copy("music/a.flac", "music/again.flac")
    assert "0 computed" in embed("--pool")
    assert results()["again.npy"] == results()["a.npy"]


def test_an_edited_result_is_not_passed_on_to_a_renamed_file(embed):
    embed("--pool")
    right = np.load("out/a.npy")
    np.save("out/a.npy", 2 * right)
    os.rename("music/a.flac", "music/z.flac")
    assert "1 computed" in embed("--pool")
    assert_close(np.load("out/z.npy"), right, 1e-2)
    assert_close(np.load("out/a.npy"), 2 * right, 0)


def test_a_copied_album_shares_its_results_until_a_track_changes(embed, pieces):
    embed("--pool")
    before = results()
    shutil.copytree("music", "backup")
    embed("--pool", audio="backup")
    assert results() == before
    assert len(Index(Path("out").absolute())) == 6
    shutil.copy(pieces[3], "backup/a.flac")
    assert "1 computed" in embed("--pool", audio="backup")
    assert results().keys() - before.keys() == {"backup/a.npy"}
    assert before.items() < results().items()


def test_copied_embeddings_and_moved_music_are_reused(embed):
    embed("--pool", out="first")
    shutil.copytree("first", "out", copy_function=shutil.copyfile)
    os.rename("music", "elsewhere")
    assert "0 computed" in embed("--pool", audio="elsewhere")
    assert {Path(track.audio).parent.name for track in Index(Path("out").absolute())} == {"elsewhere"}


def test_the_journal_does_not_grow_without_end(embed):
    for time in range(5):
        for file in Path("music").iterdir():
            os.utime(file, (time, time))
        embed("--pool")
    assert len(Path("out/.sources.jsonl").read_text().split()) <= 6


@pytest.mark.parametrize(("number", "status"), [(signal.SIGKILL, -9), (signal.SIGINT, 130)])
def test_a_stopped_command_continues(embed, number, status):
    command = Command("embed model music --out out", pause, EmbeddingFolder, "add", 2).wait_for("paused")
    os.kill(command.process.pid, number)
    assert command.status() == status
    with open("out/.sources.jsonl", "a") as journal:
        journal.write('["c.npy","/mus')
    assert "1 computed, 2 reused" in embed()
    assert "0 computed" in embed()
    assert_as_if_fresh(embed)


@pytest.mark.parametrize("moves", [0, 1])
def test_a_stop_while_a_result_is_replaced_leaves_no_wrong_one(embed, monkeypatch, pieces, moves):
    embed("--pool")
    shutil.copy(pieces[3], "music/a.flac")

    def move(*paths, original=shutil.move, done=[]):  # noqa: B006
        if len(done) == moves:
            raise KeyboardInterrupt
        done.append(paths)
        return original(*paths)

    with monkeypatch.context() as patch:
        patch.setattr(shutil, "move", move)
        embed("--pool", status=130)
    assert "1 computed" in embed("--pool")
    assert_as_if_fresh(embed, "--pool")


def add_more_music(pieces):
    for number, piece in enumerate(pieces[3:]):
        shutil.copy(piece, f"music/{number}.flac")


@pytest.mark.parametrize("is_alone", [False, True])
def test_a_task_of_a_slurm_array_leaves_files_only_to_tasks_that_it_has_seen(embed, monkeypatch, pieces, is_alone):
    add_more_music(pieces)
    with monkeypatch.context() as patch:
        patch.setenv("SLURM_ARRAY_TASK_COUNT", "2")
        for variable, value in {"SLURM_ARRAY_JOB_ID": "7", "SLURM_ARRAY_TASK_ID": "0"}.items():
            patch.setenv(variable, value)
        with monkeypatch.context() as idle:  # task 0 begins, and gets nothing done
            idle.setattr("mert_plugin.inference.update.update", lambda *_: iter(()))
            embed("--pool")
        for mark in Path("out").rglob("share-7-1-by-0"):  # as if it were still at its own share
            mark.unlink()
        patch.setenv("SLURM_ARRAY_JOB_ID", "8" if is_alone else "7")
        patch.setenv("SLURM_ARRAY_TASK_ID", "1")
        embed("--pool")
        assert (first := len(results())) in ([6] if is_alone else range(1, 6))
        patch.setenv("SLURM_ARRAY_TASK_ID", "0")
        assert f"{6 - first} computed" in embed("--pool")
    assert "0 computed, 6 reused" in embed("--pool")
    assert_as_if_fresh(embed, "--pool")


def pause_as_rank(rank):
    os.environ.update(RANK=str(rank), WORLD_SIZE="2")
    pause(Extractor, "encode")


def test_ranks_work_together_and_another_command_waits_for_them(pieces):
    add_more_music(pieces)
    words = "embed model music --out out --pool"
    ranks = [Command(words, pause_as_rank, rank).wait_for("paused") for rank in (0, 1)]
    other = Command(f"{words} --layers=0", int).wait_for("Waiting for it")
    Path("go").touch()
    assert [rank.status() for rank in ranks] == [0, 0]
    assert other.status() == 2
    assert "another choice of --layers" in other.output
    assert len(list(Journal(Path("out")).living())) == 6


@pytest.mark.long
def test_under_torchrun_a_rank_with_a_bad_file_does_not_stop_the_others(pieces):
    for number in range(600):
        shutil.copy(pieces[0], f"music/{number}.flac")
    Path("music/bad.mp3").write_text("junk")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    command = [*torchrun, f"--master-port={free_port()}", "-m", "mert_plugin", "embed", "model", "music", "--out=out"]
    done = subprocess.run([*command, "--pool"], env=ENVIRON, capture_output=True, text=True)
    assert "bad.mp3 is unreadable" in done.stderr
    assert done.stdout.count("Wrote") == 2
    assert len(results()) == 603


def as_first_release():
    """It wrote nothing but the .npy files."""
    shutil.rmtree("out/.collection")
    for hidden in Path("out").glob(".*"):
        hidden.unlink()


def test_a_folder_of_the_first_release_is_taken_over(embed):
    embed("--pool")
    as_first_release()
    embed("--pool")
    assert len(Index(Path("out").absolute())) == 3


def test_a_file_of_the_first_release_is_kept_if_it_is_not_computed_the_same(embed, pieces):
    embed("--pool")
    as_first_release()
    before = results()
    shutil.copy(pieces[3], "music/c.flac")
    assert "c.npy was made from" in embed("--pool", status=1)
    assert results()["c.npy"] == before["c.npy"]
