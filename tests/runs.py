"""Real training runs. `train` forks fairseq's command from a process that has done the imports, to save their time."""

import gc
import json
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import torch
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

import tests.quick_copies  # noqa: F401
from mert_plugin.config.paths import path_override
from mert_plugin.core.processes import free_port
from tests.helpers import MICRO

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(
    [
        "fairseq_cli.hydra_train",
        "mert_plugin.training.entry",
        "matplotlib.backends.backend_agg",
        "torch._dynamo",
        "torch.distributed.fsdp",
        "torch.distributed.optim",
        "torch.distributed.checkpoint.state_dict",
        "sklearn.cluster",
        "chardet",
        "filelock",
        "pytest",
        "tests.runs",
    ]
)
TIMEOUT_SECONDS = 240
WITH_PICTURES = {"TEST_PICTURES": "1"}
UNMERGED = "optimization.merge_batches=1"  # then accumulation draws the dropout that ranks do


@dataclass
class Run:
    folder: Path
    status: int
    output: str

    def ok(self, status=0):
        assert self.status == status, self.output
        return self

    def refused(self, *phrases):
        assert self.status == 2 and "Traceback" not in self.output, self.output
        for phrase in phrases:
            assert phrase in self.output, self.output
        return self

    @property
    def last(self):
        return self.folder / "checkpoints" / "checkpoint_last.pt"

    def state(self):
        return torch.load(self.last, weights_only=True)

    def updates(self):
        return self.state()["optimizer_history"][-1]["num_updates"]

    def logged(self, split="train"):
        entries = [json.loads(line[line.index("{") :]) for line in self.output.splitlines() if '{"split"' in line]
        return [entry for entry in entries if entry["split"] == split]

    def events(self, split):
        """Each TensorBoard tag's steps, straight from the files."""
        steps = {}
        for file in sorted((self.folder / "tensorboard" / split).glob("*tfevents*")):
            for event in LegacyEventFileLoader(str(file)).Load():
                for value in event.summary.value:
                    steps.setdefault(value.tag, []).append(event.step)
        return steps


def assert_same_weights(one, other, tolerance=0.0):
    torch.testing.assert_close(one.state()["model"], other.state()["model"], rtol=0, atol=tolerance)


def _rank(argv, environ, log, before_start, before_update, cwd):
    gc.disable()  # a collection would copy every page of the parent
    os.environ.update(environ)
    os.chdir(cwd)
    torch.set_num_threads(1)
    with open(log, "a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    multiprocessing.current_process().daemon = False
    from fairseq_cli.hydra_train import cli_main

    from mert_plugin.training.trainer import Trainer
    from mert_plugin.training.validation import Validation

    if "TEST_PICTURES" not in environ:  # they take longer than the rest of a small run
        Validation.pictures = lambda validation: {}
    if before_update:
        step, (function, *arguments) = Trainer.update, before_update

        def update(trainer, batches):
            function(trainer, *arguments)
            return step(trainer, batches)

        Trainer.update = update
    if before_start:
        before_start[0](*before_start[1:])
    sys.argv = ["fairseq-hydra-train", *argv]
    cli_main()


def signal_at(trainer, update, number=signal.SIGTERM):
    """Only the last rank gets it, and twice."""
    if trainer.progress.updates + 1 == update and trainer.world.rank == trainer.world.size - 1:
        os.kill(os.getpid(), number)
        os.kill(os.getpid(), number)


def hydra_train(argv, folder, ranks=1, before_update=None, cwd=None, environ=None, before_start=None):
    """`before_update` is an importable function and its further arguments. It gets the trainer first.
    `before_start` is the same, without the trainer.
    """
    environ = dict(environ or {})
    if ranks > 1:
        environ |= {"WORLD_SIZE": str(ranks), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    with tempfile.TemporaryDirectory() as scratch:
        log, folders = Path(scratch, "log"), cwd if isinstance(cwd, list) else [cwd or scratch] * ranks
        processes = [
            CONTEXT.Process(
                target=_rank,
                args=(
                    list(map(str, argv)),
                    {**environ, "RANK": str(rank)},
                    log,
                    before_start,
                    before_update,
                    folders[rank],
                ),
                daemon=True,
            )
            for rank in range(ranks)
        ]
        for process in processes:
            process.start()
        for process in processes:
            process.join(TIMEOUT_SECONDS)
            process.kill()
        statuses = {process.exitcode for process in processes}
        assert len(statuses) == 1, log.read_text()
        return Run(folder, statuses.pop(), log.read_text())


def train(data, folder, *overrides, ranks=1, stop_at=None, before_update=None, gpu=False, preset=MICRO, **options):
    argv = ["--config-dir", preset.parent, "--config-name", preset.stem, f"common.cpu={not gpu}"]
    argv += [path_override("task.data", data), path_override("task.run_dir", folder), *overrides]
    return hydra_train(argv, folder, ranks, (signal_at, stop_at) if stop_at else before_update, **options)


def forked(function, *arguments):
    """The result of an importable function, from a process of its own that has done the imports."""
    with ProcessPoolExecutor(1, CONTEXT) as pool:
        return pool.submit(function, *arguments).result()


def launch_forked(plan, wait_seconds=0):
    """Stands in for the launcher's last step: the plan's own workers, without the time that torchrun takes to start."""
    arguments = plan.argv[plan.argv.index("mert_plugin.launch.worker") + 1 :]
    run = hydra_train(arguments, None, plan.topology.world_size, cwd=os.getcwd())
    print(run.output, flush=True)
    return run.status


class Launcher:
    """`python -m mert_plugin.launch`, in the background."""

    def __init__(self, data, folder, *arguments, preset=MICRO):
        self.folder, self._log = folder, tempfile.NamedTemporaryFile("w+")  # noqa: SIM115
        command = [sys.executable, "-m", "mert_plugin.launch", preset, *arguments, "common.cpu=true"]
        self.process = subprocess.Popen(
            [*map(str, command), f"--data={data}", f"--run-dir={folder}"], stdout=self._log, stderr=subprocess.STDOUT
        )

    @property
    def output(self):
        return Path(self._log.name).read_text()

    def wait_for(self, phrase):
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while phrase not in self.output:
            assert self.process.poll() is None and time.monotonic() < deadline, self.output
            time.sleep(0.02)
        return self

    def result(self):
        try:
            return Run(self.folder, self.process.wait(TIMEOUT_SECONDS), self.output)
        finally:
            self.process.kill()


def family(pid):
    """The descendants of a process, by generation: for a launcher, torchrun, the workers and their loaders."""
    listing = subprocess.check_output(["ps", "-A", "-o", "pid=,ppid="], text=True)
    pairs = [tuple(map(int, line.split())) for line in listing.splitlines()]
    generations = [[pid]]
    while children := sorted(child for child, parent in pairs if parent in generations[-1]):
        generations.append(children)
    return generations[1:]


def assert_all_gone(generations):
    pids, deadline = ",".join(str(pid) for pids in generations for pid in pids), time.monotonic() + 10
    while pids:
        states = subprocess.run(["ps", "-o", "stat=", "-p", pids], capture_output=True, text=True).stdout.split()
        if all(state.startswith("Z") for state in states):
            return
        assert time.monotonic() < deadline, f"orphans among {pids}"
        time.sleep(0.05)
