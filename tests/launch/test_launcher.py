"""Real launchers, torchrun and workers, on loopback. Each worker takes seconds to import, so there are few."""

import os
import signal
import subprocess
import sys
import tempfile

import pytest

from mert_plugin.cli.main import main
from mert_plugin.core.processes import free_port
from tests.helpers import MICRO, ROOT, mert, write_corpus
from tests.launch.test_jobs import AWKWARD
from tests.runs import (
    CONTEXT,
    TIMEOUT_SECONDS,
    UNMERGED,
    Launcher,
    Run,
    assert_all_gone,
    assert_same_weights,
    family,
    train,
)

ENDLESS = "optimization.max_update=100000"


def _launch(arguments, environ, log):
    os.environ.update(environ)
    with open(log, "a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    sys.exit(main(["launch", *arguments]))


class Forked(Launcher):
    """A launcher that is forked from a process that has done its imports. It starts torchrun as usual."""

    def __init__(self, data, folder, *arguments):
        self.folder, self._log = folder, tempfile.NamedTemporaryFile("w+")  # noqa: SIM115
        arguments = [*map(str, (MICRO, *arguments)), "common.cpu=true", f"--data={data}", f"--run-dir={folder}"]
        self.process = CONTEXT.Process(target=_launch, args=(arguments, dict(os.environ), self._log.name), daemon=True)
        self.process.start()
        self.process.poll = lambda: self.process.exitcode

    def result(self):
        self.process.join(TIMEOUT_SECONDS)
        self.process.kill()
        return Run(self.folder, self.process.exitcode, self.output)


def nodes(count, *arguments):
    return ["--nnodes", count, "--master-addr", "127.0.0.1", "--master-port", free_port(), *arguments]


@pytest.mark.long
def test_two_nodes_of_two_processes_train_one_model(corpus, tmp_path):
    arguments = nodes(2, "--nproc-per-node", 2, "optimization.update_freq=[1]")
    launchers = [Forked(corpus, tmp_path / "run", rank, *arguments) for rank in (1, 0)]
    second, first = (launcher.result().ok() for launcher in launchers)
    assert "ranks 2 to 3 of a world of 4" in second.output and "on 4 × cpu" in first.output
    assert_same_weights(first, train(corpus, tmp_path / "alone", "optimization.update_freq=[4]", UNMERGED).ok(), 2e-5)


def test_a_node_says_whom_it_waits_for_and_times_out(corpus, tmp_path):
    first, second = (Forked(corpus, tmp_path / str(rank), rank, *nodes(3, "--wait", 1)) for rank in (0, 1))
    first.result().refused("Waiting for nodes 1, 2", "Timed out after 1 s")
    second.result().refused("Waiting for node 0 at 127.0.0.1:", "Timed out after 1 s")


def test_nodes_whose_options_differ_are_refused(corpus, tmp_path):
    arguments = nodes(2)
    for launcher in [Forked(corpus, tmp_path, n, *arguments, f"optimization.clip_norm={n}") for n in (0, 1)]:
        launcher.result().refused("Nodes 0 and 1 disagree on optimization.clip_norm")


def test_nodes_whose_corpora_differ_are_refused_by_their_workers_whose_error_comes_last(corpus, tmp_path):
    arguments, corpora = nodes(2), (corpus, write_corpus(tmp_path / "other", clips=12))
    for launcher in [Forked(data, tmp_path / "run", rank, *arguments) for rank, data in enumerate(corpora)]:
        last = launcher.result().refused().output.splitlines()[-1]
        assert last.startswith("error: Ranks 0 and 1 disagree on")
        assert "the data in train.tsv" in last


def test_a_dead_worker_ends_every_node_and_is_named_last(corpus, tmp_path):
    arguments = nodes(2, ENDLESS, "dataset.num_workers=1")
    launchers = [Forked(corpus, tmp_path, rank, *arguments) for rank in (0, 1)]
    launchers[0].wait_for('"num_updates": 2')
    families = [family(launcher.process.pid) for launcher in launchers]
    os.kill(families[1][1][0], signal.SIGKILL)
    for launcher, processes in zip(launchers, families):
        assert launcher.result().ok(1).output.splitlines()[-1].startswith("error: rank 1 failed. It died without")
        assert_all_gone(processes)


@pytest.mark.long
def test_a_workers_own_error_comes_last_without_a_traceback(own_corpus, tmp_path):
    (own_corpus / "dict.b.txt").write_text("")
    result = Forked(own_corpus, tmp_path / "run", "--nproc-per-node", 2).result().refused()
    assert "dict.b.txt is empty" in result.output.splitlines()[-1]


def test_ctrl_c_saves_and_stops_and_the_run_folder_is_held_until_then(corpus, tmp_path, capsys):
    launcher = Forked(corpus, tmp_path, "--nproc-per-node", 2, ENDLESS, "dataset.num_workers=1")
    processes = family(launcher.wait_for('"num_updates": 2').process.pid)
    assert [len(generation) for generation in processes] == [1, 2, 2]
    status, printed = mert(capsys, "launch", MICRO, "--data", corpus, "--run-dir", tmp_path)
    assert status == 2 and f"Another process is training in {tmp_path} (process {launcher.process.pid}" in printed
    os.kill(launcher.process.pid, signal.SIGINT)
    os.kill(launcher.process.pid, signal.SIGINT)
    result = launcher.result().ok(75)
    assert f"Stopped at update {result.updates()}." in result.output and not result.logged("valid")
    assert_all_gone(processes)
    assert "resumes from" in mert(capsys, "launch", MICRO, "--run-dir", tmp_path, "--dry-run")[1]


@pytest.mark.long
def test_term_to_every_process_as_a_scheduler_sends_it(corpus, tmp_path):
    launcher = Forked(corpus, tmp_path, "--nproc-per-node", 2, ENDLESS, "dataset.num_workers=1")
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


def test_torchrun_never_sees_a_stop_so_its_30_second_limit_cannot_cut_a_save(tmp_path, monkeypatch):
    """This run also has paths that a shell or Hydra could take apart."""
    data, folder = write_corpus(tmp_path / AWKWARD), tmp_path / f"run {AWKWARD}"
    monkeypatch.setenv("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", "0")  # what any limit does to a save that outlasts it
    launcher = Forked(data, folder, ENDLESS, "model.encoder_ffn_embed_dim=65536", "dataset.num_workers=1")
    (torchrun,), _, (loader,) = family(launcher.wait_for('"num_updates": 2').process.pid)
    for pid in (loader, torchrun):  # a scheduler signals every process
        os.kill(pid, signal.SIGTERM)
    result = launcher.result().ok(75)
    assert result.updates() == result.logged()[-1]["num_updates"]
    assert "loader worker died" not in result.output
