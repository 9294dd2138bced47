"""Run the steps of the GPU check, each under a time limit, and keep one summary and one archive up to date."""

import os
import shlex
import signal
import subprocess
import sys
import tarfile
import time
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from mert_plugin.core.files import whole_file, write_text
from mert_plugin.core.processes import die_with_parent

ROOT = Path(__file__).resolve().parents[2]
SUMMARY, ARCHIVE = "summary.txt", "check_gpu.tar.gz"
_EMULATED_SLOWDOWN = 10  # by which the time limits grow


class Failure(Exception):
    """A step found a fault. The message is one line of the summary."""


def require(holds: object, message: str) -> None:
    if not holds:
        raise Failure(message)


class Process:
    """A Python process with its output in a file, and with its children in a process group of its own."""

    def __init__(self, words: Sequence[object], environ: Mapping[str, str], log: Path, deadline: float) -> None:
        self._log, self._deadline, command = log, deadline, [sys.executable, *map(str, words)]
        self._start = log.write_bytes(f"$ {shlex.join(command)}\n".encode())
        with open(log, "ab") as file:
            streams: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": file, "stderr": file}
            self._process = subprocess.Popen(
                command, cwd=ROOT, env=environ, start_new_session=True, preexec_fn=die_with_parent, **streams
            )

    @property
    def output(self) -> str:
        return self._log.read_bytes()[self._start :].decode(errors="replace")

    def _wait(self, is_over: Callable[[], bool]) -> None:
        while self._process.poll() is None and not is_over():
            require(time.monotonic() < self._deadline, f"It ran out of time; see {self._log.name}.")
            time.sleep(0.05)

    def stop_after(self, words: str) -> None:
        self._wait(lambda: words in self.output)
        self._process.terminate()

    def finish(self, status: int = 0) -> str:
        """Wait for the process to end with `status`, and return its output."""
        self._wait(lambda: False)
        last = self.output.strip().rpartition("\n")[2][:300]
        require(self._process.returncode == status, f"Status {self._process.returncode} in {self._log.name}: {last}")
        return self.output

    def kill(self) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()


@dataclass
class Check:
    """What every step is given."""

    work: Path  # a scratch folder that all steps share
    music: Path | None
    gpus: int
    is_emulated: bool
    is_toy: bool
    _name: str = ""
    _deadline: float = 0.0
    _processes: list[Process] = field(default_factory=list)
    findings: list[str] = field(default_factory=list)  # of the present step

    @property
    def is_small(self) -> bool:
        """Whether batches are tiny, so that no speed means anything."""
        return self.is_emulated or self.is_toy

    @property
    def results(self) -> Path:
        """The folder that becomes the archive."""
        return self.work / "results"

    def start(self, *words: object, on_cpu: bool = False, **variables: object) -> Process:
        """Start Python with these arguments and further environment variables."""
        paths = [ROOT / "tests/gpu/site"] * (self.is_emulated and not on_cpu) + [os.environ.get("PYTHONPATH", ROOT)]
        variables |= {"PYTHONPATH": os.pathsep.join(map(str, paths)), "PYTHONUNBUFFERED": 1}
        variables |= {"CUDA_VISIBLE_DEVICES": ""} if on_cpu else {}
        variables |= {"XDG_CACHE_HOME": self.work / "cache"} if self.is_small else {}  # no plan may use these timings
        environ = os.environ | {name: str(value) for name, value in variables.items()}
        log = self.results / f"{self._name}.{len(self._processes) + 1}.log"
        self._processes.append(Process(words, environ, log, self._deadline))
        return self._processes[-1]

    def run(self, *words: object, **options: Any) -> str:
        return self.start(*words, **options).finish()

    def target(self, figure: str, target: str, is_met: bool) -> None:
        verdict = "not judged at this size" if self.is_small else "met" if is_met else "MISSED"
        self.findings.append(f"{figure} (target: {target}; {verdict})")

    @contextmanager
    def during(self, step: "Step") -> Iterator[None]:
        self._name, self._processes, self.findings = step.name, [], []
        self._deadline = time.monotonic() + step.seconds * (_EMULATED_SLOWDOWN if self.is_emulated else 1)
        try:
            yield
        finally:
            for process in self._processes:
                process.kill()


class Step(NamedTuple):
    name: str
    part: str
    seconds: int  # its time limit
    function: Callable[[Check], None]


def run_steps(check: Check, steps: Sequence[Step], heading: str, out: Path) -> bool:
    """Return whether all steps passed. Both results are written after each step, in case the check is cut short."""
    lines, failed = [heading], 0
    print(heading, flush=True)
    for done, step in enumerate(steps, start=1):
        start, outcome = time.monotonic(), "passed"
        try:
            with check.during(step):
                step.function(check)
        except Exception as error:
            write_text(check.results / f"{step.name}.error.log", traceback.format_exc())
            check.findings.append(str(error) if isinstance(error, Failure) else repr(error))
            outcome, failed = "FAILED", failed + 1
        title = f"{step.name}: {outcome} after {time.monotonic() - start:.0f} s"
        lines.append("\n    ".join([title, *check.findings]))
        print(lines[-1], flush=True)
        total = f"{done - failed} passed, {failed} failed" + f", {len(steps) - done} not reached" * (done < len(steps))
        for folder in (check.results, out):
            write_text(folder / SUMMARY, "\n".join([*lines, total, ""]))
        with whole_file(out / ARCHIVE) as file, tarfile.open(fileobj=file, mode="w:gz") as archive:
            archive.add(check.results, "check_gpu")
    print(f"{total}\nThe summary is {out / SUMMARY}, and {out / ARCHIVE} has it with every log.")
    return not failed
