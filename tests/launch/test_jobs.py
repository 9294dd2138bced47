import os
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from mert_plugin.core.processes import free_port
from tests.helpers import MICRO, mert, write_corpus
from tests.runs import Run

AWKWARD = "a b,'c' \"d\" $HOME ${x} $(touch ran) `touch ran` e=é日"
ENVIRON = {**os.environ, "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}


def submit(capsys, *arguments):
    status, printed = mert(capsys, "submit", *arguments)
    assert status == 0, printed
    return printed


def test_sbatch_directives(capsys):
    options = [
        "--partition",
        "gpu",
        "--account",
        "lab",
        "--time",
        "1-00:00",
        "--accelerators",
        "h100:4",
        "--memory",
        400,
    ]
    lines = submit(capsys, "slurm", "MERT_330M_multinodes", *options, "--disk", 50).splitlines()
    assert [line.removeprefix("#SBATCH --") for line in lines if line.startswith("#SBATCH")] == [
        *("job-name=mert-330m-multinodes", "nodes=4", "ntasks-per-node=1", "gres=gpu:h100:4", "cpus-per-task=12"),
        *("mem=400G", "tmp=50G", "partition=gpu", "account=lab", "time=1-00:00", "signal=TERM@180"),
        *("open-mode=append", "requeue"),
    ]


@pytest.mark.parametrize(
    "arguments",
    [["--partition", "gpu\ntouch ran"], ["--bucket", "b"], ["--time", "24h"], ["--accelerators", "a:b"], [1]],
)
def test_what_has_no_place_in_an_sbatch_file_is_refused(capsys, arguments):
    status, printed = mert(capsys, "submit", "slurm", "MERT_95M", *arguments)
    assert status == 2 and printed.startswith("error:")


def test_the_sbatch_file_trains_on_awkward_paths(capsys, tmp_path, monkeypatch):
    """Here `srun` only runs its command; scripts/check_slurm uses a real Slurm."""
    data, folder = write_corpus(tmp_path / AWKWARD), tmp_path / f"run {AWKWARD}"
    monkeypatch.chdir(data)
    (tmp_path / "job").write_text(
        submit(capsys, "slurm", MICRO, "--data", data, "--run-dir", folder, "common.cpu=true")
    )
    (tmp_path / "srun").write_text('#!/bin/sh\nshift 2\nexec "$@"\n')
    (tmp_path / "srun").chmod(0o755)
    environ = {**ENVIRON, "PATH": f"{tmp_path}:{ENVIRON['PATH']}", "SLURM_JOB_ID": str(os.getpid())}
    result = subprocess.run(["bash", tmp_path / "job"], env=environ, capture_output=True, text=True)
    assert Run(folder, result.returncode, result.stdout + result.stderr).ok().updates() == 8
    assert not list(tmp_path.rglob("ran"))


def test_the_skypilot_run_step_trains_under_its_variables(capsys, tmp_path, monkeypatch):
    data, folder = write_corpus(tmp_path / AWKWARD), tmp_path / f"run {AWKWARD}"
    monkeypatch.chdir(tmp_path)
    Path("mine.yaml").write_text(MICRO.read_text())
    options = ["--nnodes", 2, "--accelerators", "L4:1", "--memory", 64, "--disk", 200, "--data-source", "s3://music"]
    options += ["--master-port", free_port(), "--data", data, "--run-dir", folder, "common.cpu=true"]
    task = yaml.safe_load(submit(capsys, "skypilot", "mine.yaml", *options))
    wanted = {"accelerators": "L4:1", "memory": "64+", "disk_size": 200, "use_spot": True}
    assert task["num_nodes"] == 2 and wanted.items() <= task["resources"].items()
    assert task["file_mounts"] == {
        str(folder): {"name": "mine-run", "mode": "MOUNT"},
        str(data): {"source": "s3://music", "mode": "MOUNT"},
    }
    sky = {"SKYPILOT_NUM_NODES": "2", "SKYPILOT_NUM_GPUS_PER_NODE": "1", "SKYPILOT_NODE_IPS": "127.0.0.1\n127.0.0.2"}
    steps = [
        subprocess.Popen(
            ["bash", "-c", task["run"]],
            env={**ENVIRON, **sky, "SKYPILOT_NODE_RANK": rank},
            stdout=subprocess.PIPE,
            text=True,
        )
        for rank in "01"
    ]
    outputs = [step.communicate(timeout=240)[0] for step in steps]
    assert [step.returncode for step in steps] == [0, 0] and "on 2 × cpu" in outputs[0]
    assert Run(folder, 0, "").updates() == 8 and not list(tmp_path.rglob("ran"))
