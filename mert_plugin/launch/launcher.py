"""A launch from start to end: the checks before any worker starts, then torchrun under watch."""

import dataclasses
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from mert_plugin.config.checkpoint_folder import checkpoint_file, hold_run, is_model_name, make_folders, resume_sources
from mert_plugin.config.paths import absolute
from mert_plugin.config.run import RunConfig
from mert_plugin.core import processes
from mert_plugin.core.errors import EXIT_FAILED, EXIT_MISTAKE, EXIT_STOPPED, UserError
from mert_plugin.core.processes import FAILED, FINISHED, RUNNING, STOP_SIGNALS, STOPPED, Report, die_with_parent
from mert_plugin.launch.nodes import NodeConnection, gather_nodes, join_node_zero, listen
from mert_plugin.launch.plan import Plan
from mert_plugin.launch.sizes import check_warm_start
from mert_plugin.launch.summary import describe

DEFAULT_WAIT_SECONDS = 600.0
_POLL_SECONDS = 0.05
_LAST_WORDS_SECONDS = 1.5  # after a failure, for its true cause to come in from other workers and nodes
_CONSEQUENCE_SECONDS = 10  # the same, while only a consequence is known


def launch(plan: Plan, wait_seconds: float = DEFAULT_WAIT_SECONDS) -> int:
    """The exit status: 0 if finished, 75 if stopped and resumable, 1 or 2 if failed."""
    processes.catch_stop_signals()
    topology, folders = plan.topology, plan.run.folders()
    _check(plan)
    facts = _shared_facts(plan) if topology.nnodes > 1 else {}
    with ExitStack() as stack:
        try:
            if topology.node_rank == 0:
                server = stack.enter_context(listen(topology))
                stack.enter_context(hold_run(folders))
                print(describe(plan) + "\n", flush=True)
                links = gather_nodes(server, topology, facts, wait_seconds)
            else:
                make_folders(folders)
                print(describe(plan) + "\n", flush=True)
                links = join_node_zero(topology, facts, wait_seconds)
        except processes.Stopped:
            return EXIT_STOPPED
        for link in links:
            stack.callback(link.close)
        report = _supervise(plan, links)
    if report.outcome != FAILED:
        return EXIT_STOPPED if report.outcome == STOPPED else 0
    who = "" if report.mistake or report.rank < 0 else f"rank {report.rank} failed. "
    print(f"error: {who}{report.message}", file=sys.stderr)
    return EXIT_MISTAKE if report.mistake else EXIT_FAILED


def _check(plan: Plan) -> None:
    from mert_plugin.data.corpus import require_corpus  # which needs NumPy

    run, topology = plan.run, plan.topology
    if topology.master_addr is None:
        raise UserError(
            f"{topology.nnodes} nodes need the master address, node 0's. Give --master-addr, or --nnodes 1."
        )
    _ = plan.model_size  # the model refuses options that it cannot be built with
    require_corpus(run)
    if topology.node_rank == 0:
        check_start(run, reads_weights=False)


def check_start(run: RunConfig, reads_weights: bool) -> None:
    """Refuse a checkpoint to resume or start from that is not there.

    A dry run `reads_weights`, to refuse those that cannot be trained. In a launch the workers do so at once.
    """
    if sources := resume_sources(run):
        checkpoint_file(sources[0])
    elif weights := run.init_from:
        if not (is_model_name(weights) or (absolute(weights) / "config.json").is_file()):
            checkpoint_file(absolute(weights))
        if reads_weights:
            check_warm_start(run)


def _shared_facts(plan: Plan) -> dict[str, Any]:
    """What all nodes must agree on. Paths may differ between them. The ranks compare their corpora themselves."""
    return {
        "the preset": plan.preset.name,
        "--nnodes": plan.topology.nnodes,
        "--nproc-per-node": plan.topology.nproc_per_node,
        "having GPUs": bool(plan.gpus),
        **plan.requested.shared_options(),
    }


def _supervise(plan: Plan, links: list[NodeConnection]) -> Report:
    """Run torchrun, and pass on the wish to stop.

    Returns once no worker is left: with the failure that caused the others, or with how the workers ended.
    """
    with tempfile.TemporaryDirectory(prefix="mert-", ignore_cleanup_errors=True) as name:
        folder = Path(name)
        environ = {**plan.environ, **plan.env_defaults, processes.STATUS_DIR_VARIABLE: name, "PYTHONUNBUFFERED": "1"}
        with open(folder / "torchrun.log", "wb") as log:
            # In a session of its own, so that Ctrl-C reaches the launcher alone.
            torchrun = subprocess.Popen(
                plan.argv,
                env=environ,
                stdin=subprocess.DEVNULL,
                stderr=log,
                start_new_session=True,
                preexec_fn=_shield,
            )
        try:
            (folder / processes.PARENT_FILE).write_text(str(torchrun.pid))
            return _Watch(torchrun, folder, links, plan.topology.first_rank).until_the_end()
        finally:
            for report in processes.read_reports(folder) if torchrun.poll() is None else ():
                with suppress(ProcessLookupError, PermissionError):
                    os.killpg(report.pid, signal.SIGKILL)  # each worker leads a group, with its loaders
            torchrun.kill()
            torchrun.wait()


def _shield() -> None:
    """torchrun must not act on a stop: older versions kill their workers 30 s later, even in the middle of a save."""
    die_with_parent()
    signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)


def _was_signalled(pid: int) -> bool:
    """Whether a stop is waiting, blocked, at a process."""
    with suppress(OSError):
        for line in Path(f"/proc/{pid}/status").read_text().splitlines():
            if line.startswith("ShdPnd:"):
                return any(int(line.split()[1], 16) >> (number - 1) & 1 for number in STOP_SIGNALS)
    return False


def _is_alive(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    return True


class _Watch:
    def __init__(
        self, torchrun: "subprocess.Popen[bytes]", folder: Path, links: list[NodeConnection], first_rank: int
    ) -> None:
        self._torchrun, self._folder, self._links, self._first_rank = torchrun, folder, list(links), first_rank
        self._failures: dict[int, Report] = {}
        self._first_failure_at = 0.0

    def until_the_end(self) -> Report:
        while True:
            if processes.stop_requested() or _was_signalled(self._torchrun.pid):
                (self._folder / processes.STOP_FILE).touch()
            ended = self._torchrun.poll() is not None
            reports = self._reports()
            self._listen()
            if ended and not self._failures:
                if reports and all(report.outcome in (FINISHED, STOPPED) for report in reports):
                    for link in self._links:
                        link.send({"done": True})
                    return reports[0]
                if processes.stop_requested() and not reports:  # the signal came before any worker ran
                    return Report(self._first_rank, 0, STOPPED)
                self._fail(Report(self._first_rank, 0, FAILED, f"torchrun failed.\n{self._log()}", time=time.time()))
            if self._failures:
                cause = min(self._failures.values(), key=lambda report: (report.consequence, report.time))
                patience = _CONSEQUENCE_SECONDS if cause.consequence else _LAST_WORDS_SECONDS
                if time.monotonic() > self._first_failure_at + patience or (ended and not self._links):
                    return cause
            time.sleep(_POLL_SECONDS)

    def _reports(self) -> list[Report]:
        dead = {report.rank for report in processes.read_reports(self._folder) if not _is_alive(report.pid)}
        reports = processes.read_reports(self._folder)  # again: a worker may have reported just before it ended
        for report in reports:
            if report.outcome == FAILED:
                self._fail(report)
            elif report.outcome == RUNNING and report.rank in dead:
                message = "It died without a message: it was killed (often for lack of memory), or it crashed."
                self._fail(dataclasses.replace(report, outcome=FAILED, message=message, time=time.time()))
        return reports

    def _listen(self) -> None:
        for link in list(self._links):
            while message := link.receive():
                if "failure" in message:
                    self._fail(Report(**message["failure"]))
                elif "done" in message and link in self._links:
                    self._links.remove(link)
            if not link.is_open and link in self._links:
                self._links.remove(link)
                message_text = f"Lost node {link.node}: its launcher was killed, or its machine or network went down."
                if all(report.consequence for report in self._failures.values()):
                    self._fail(Report(-1, 0, FAILED, message_text, time=time.time()))

    def _fail(self, report: Report) -> None:
        if report.rank not in self._failures:
            self._first_failure_at = self._first_failure_at or time.monotonic()
            self._failures[report.rank] = report
            for link in self._links:  # node 0 thereby passes it on to all
                link.send({"failure": dataclasses.asdict(report)})

    def _log(self) -> str:
        return "\n".join((self._folder / "torchrun.log").read_text(errors="replace").splitlines()[-40:])
