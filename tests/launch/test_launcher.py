"""Real launchers, torchrun and workers, on loopback."""

import os
import signal
import subprocess
import sys

import pytest

from mert_plugin.core.processes import free_port
from tests.helpers import MICRO, ROOT, mert, write_corpus
from tests.runs import UNMERGED, Launcher, assert_all_gone, assert_same_weights, family, train

ENDLESS = "optimization.max_update=100000"


def nodes(count, *arguments):
    return ["--nnodes", count, "--master-addr", "127.0.0.1", "--master-port", free_port(), *arguments]


def test_two_nodes_of_two_processes_train_one_model(corpus, tmp_path):
    arguments = nodes(2, "--nproc-per-node", 2, "optimization.update_freq=[1]")
    launchers = [Launcher(corpus, tmp_path / "run", rank, *arguments) for rank in (1, 0)]
    second, first = (launcher.result().ok() for launcher in launchers)
    assert "ranks 2 to 3 of a world of 4" in second.output and "on 4 × cpu" in first.output
    assert_same_weights(first, train(corpus, tmp_path / "alone", "optimization.update_freq=[4]", UNMERGED).ok(), 2e-5)


def test_a_node_says_whom_it_waits_for_and_times_out(corpus, tmp_path):
    first, second = (Launcher(corpus, tmp_path / str(rank), rank, *nodes(3, "--wait", 1)) for rank in (0, 1))
    first.result().refused("Waiting for nodes 1, 2", "Timed out after 1 s")
    second.result().refused("Waiting for node 0 at 127.0.0.1:", "Timed out after 1 s")


def test_nodes_whose_options_differ_are_refused(corpus, tmp_path):
    arguments = nodes(2)
    for launcher in [Launcher(corpus, tmp_path, n, *arguments, f"optimization.clip_norm={n}") for n in (0, 1)]:
        launcher.result().refused("Nodes 0 and 1 disagree on optimization.clip_norm")


def test_nodes_whose_corpora_differ_are_refused(corpus, tmp_path):
    arguments, corpora = nodes(2), (corpus, write_corpus(tmp_path / "other", clips=12))
    for launcher in [Launcher(data, tmp_path / "run", rank, *arguments) for rank, data in enumerate(corpora)]:
        launcher.result().refused("Ranks 0 and 1 disagree on", "the data in train.tsv", "every node the same corpus")


def test_a_dead_worker_ends_every_node_and_is_named_last(corpus, tmp_path):
    arguments = nodes(2, ENDLESS, "dataset.num_workers=1")
    launchers = [Launcher(corpus, tmp_path, rank, *arguments) for rank in (0, 1)]
    launchers[0].wait_for('"num_updates": 2')
    families = [family(launcher.process.pid) for launcher in launchers]
    os.kill(families[1][1][0], signal.SIGKILL)
    for launcher, processes in zip(launchers, families):
        assert launcher.result().ok(1).output.splitlines()[-1].startswith("error: rank 1 failed. It died without")
        assert_all_gone(processes)


def test_a_workers_own_error_comes_last_without_a_traceback(own_corpus, tmp_path):
    (own_corpus / "dict.b.txt").write_text("")
    result = Launcher(own_corpus, tmp_path / "run", "--nproc-per-node", 2).result().refused()
    assert "dict.b.txt is empty" in result.output.splitlines()[-1]


def test_ctrl_c_saves_and_stops_and_the_run_folder_is_held_until_then(corpus, tmp_path, capsys):
    launcher = Launcher(corpus, tmp_path, "--nproc-per-node", 2, ENDLESS, "dataset.num_workers=1")
    processes = family(launcher.wait_for('"num_updates": 2').process.pid)
    assert [len(generation) for generation in processes] == [1, 2, 2]
    status, printed = mert(capsys, "launch", MICRO, "--data", corpus, "--run-dir", tmp_path)
    assert status == 2 and f"Another process is training in {tmp_path} (process {launcher.process.pid}" in printed
    launcher.process.send_signal(signal.SIGINT)
    launcher.process.send_signal(signal.SIGINT)
    result = launcher.result().ok(75)
    assert f"Stopped at update {result.updates()}." in result.output and not result.logged("valid")
    assert_all_gone(processes)
    assert "resumes from" in mert(capsys, "launch", MICRO, "--run-dir", tmp_path, "--dry-run")[1]


def test_term_to_every_process_as_a_scheduler_sends_it(corpus, tmp_path):
    launcher = Launcher(corpus, tmp_path, "--nproc-per-node", 2, ENDLESS, "dataset.num_workers=1")
    processes = family(launcher.wait_for('"num_updates": 2').process.pid)
    for pid in [launcher.process.pid, *(pid for generation in processes for pid in generation)]:
        os.kill(pid, signal.SIGTERM)
    result = launcher.result().ok(75)
    assert result.updates() == result.logged()[-1]["num_updates"] and "Traceback" not in result.output
    assert_all_gone(processes)


@pytest.mark.long
def test_a_short_form_of_the_kill_script():
    result = subprocess.run(
        [sys.executable, "-m", "scripts.kill_and_resume", "--kills=2"], cwd=ROOT, capture_output=True, text=True
    )
    assert result.returncode == 0 and "bit-identical" in result.stdout, result.stdout + result.stderr


def test_torchrun_never_sees_a_stop_so_its_30_second_limit_cannot_cut_a_save(corpus, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", "0")  # what any limit does to a save that outlasts it
    launcher = Launcher(corpus, tmp_path, ENDLESS, "model.encoder_ffn_embed_dim=65536")
    (torchrun,), *_ = family(launcher.wait_for('"num_updates": 2').process.pid)
    os.kill(torchrun, signal.SIGTERM)
    result = launcher.result().ok(75)
    assert result.updates() == result.logged()[-1]["num_updates"]
