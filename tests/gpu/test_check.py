"""`scripts/check_gpu`. One step stands for all here; `--emulate --toy` rehearses the rest."""

import os
import subprocess
import sys
import tarfile

import pytest

from scripts.gpu_check.runner import ARCHIVE, SUMMARY, Check, Step, run_steps
from tests.gpu.helpers import needs_emulator
from tests.helpers import ROOT


def check_gpu(*arguments):
    environ = os.environ | {"PYTHON": sys.executable, "CUDA_VISIBLE_DEVICES": ""}
    return subprocess.run([ROOT / "scripts/check_gpu", *arguments], env=environ, capture_output=True, text=True)


@pytest.mark.long
@needs_emulator
def test_a_rehearsal_trains_stops_and_resumes(tmp_path):
    result = check_gpu(tmp_path, "train_330M", "--emulate", "--toy")
    assert result.returncode == 0, result.stdout + result.stderr
    assert sorted(file.name for file in tmp_path.iterdir()) == [ARCHIVE, SUMMARY]
    assert "and resumed" in (tmp_path / SUMMARY).read_text()


def test_without_a_gpu_it_says_how_to_rehearse(tmp_path):
    result = check_gpu(tmp_path)
    assert result.returncode == 2 and "--emulate" in result.stderr


def test_a_fault_or_a_hang_fails_its_step_alone_and_its_log_is_kept(tmp_path):
    check = Check(tmp_path, None, 1, is_emulated=False, is_toy=False)
    check.results.mkdir()
    steps = [
        Step("crash", "part", 60, lambda check: check.run("-c", "raise KeyError('cause')")),
        Step("hang", "part", 1, lambda check: check.run("-c", "import time; time.sleep(600)")),
        Step("slow", "part", 60, lambda check: check.target("40%", "45%", False)),
    ]
    assert not run_steps(check, steps, "heading", tmp_path)
    summary = (tmp_path / SUMMARY).read_text()
    assert [
        words for words in ("KeyError: 'cause'", "out of time", "MISSED", "1 passed, 2 failed") if words not in summary
    ] == []
    with tarfile.open(tmp_path / ARCHIVE) as archive:
        assert b"Traceback" in archive.extractfile("check_gpu/crash.1.log").read()
