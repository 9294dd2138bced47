import os
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from mert_plugin.core.processes import free_port
from tests.helpers import MICRO, mert, write_corpus
from tests.launch.test_plan import dry_run
from tests.runs import Run

AWKWARD = "a b,'c' \"d\" $HOME ${x} $(touch ran) `touch ran` e=é日"
SKY = {"SKYPILOT_NUM_NODES": "2", "SKYPILOT_NUM_GPUS_PER_NODE": "1", "SKYPILOT_NODE_IPS": "127.0.0.1\n127.0.0.2"}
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


def words_passed_to(program, script, folder):
    """Run `script` in bash, with a `program` that only prints its arguments."""
    (folder / program).write_text("#!/bin/sh\nprintf '%s\\n' \"$@\"\n")
    (folder / program).chmod(0o755)
    environ = {**os.environ, "PATH": f"{folder}:{os.environ['PATH']}", "SLURM_JOB_ID": "7"}
    words = subprocess.check_output(["bash", "-c", script], env=environ, cwd=folder, text=True).splitlines()
    assert not list(folder.rglob("ran"))
    return words[words.index("mert_plugin.launch") + 1 :]


def test_the_sbatch_file_passes_awkward_paths_on_unchanged(capsys, tmp_path, monkeypatch):
    data, folder = write_corpus(tmp_path / AWKWARD), tmp_path / f"run {AWKWARD}"
    monkeypatch.chdir(data)
    words = words_passed_to("srun", submit(capsys, "slurm", MICRO, "--data", data, "--run-dir", folder), tmp_path)
    facts = dry_run(capsys, *words)
    assert f"--stop-file={folder}/.stopped-7" in words
    assert (facts["data"], facts["run_dir"]) == (str(data), str(folder))


@pytest.mark.long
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


@pytest.fixture
def sky_task(capsys, tmp_path, monkeypatch):
    """A task for two nodes, with its corpus and its run folder."""
    data, folder = write_corpus(tmp_path / AWKWARD), tmp_path / f"run {AWKWARD}"
    monkeypatch.chdir(tmp_path)
    Path("mine.yaml").write_text(MICRO.read_text())
    options = ["--nnodes", 2, "--accelerators", "L4:1", "--memory", 64, "--disk", 200, "--data-source", "s3://music"]
    options += ["--master-port", free_port(), "--data", data, "--run-dir", folder, "common.cpu=true"]
    return yaml.safe_load(submit(capsys, "skypilot", "mine.yaml", *options)), data, folder


def test_a_skypilot_task_asks_for_its_machines_and_mounts(sky_task):
    task, data, folder = sky_task
    wanted = {"accelerators": "L4:1", "memory": "64+", "disk_size": 200, "use_spot": True}
    assert task["num_nodes"] == 2 and wanted.items() <= task["resources"].items()
    assert task["file_mounts"] == {
        str(folder): {"name": "mine-run", "mode": "MOUNT"},
        str(data): {"source": "s3://music", "mode": "MOUNT"},
    }


def test_the_skypilot_run_step_takes_its_place_from_the_variables(sky_task, capsys, tmp_path, monkeypatch):
    task, data, folder = sky_task
    for name, value in {**SKY, "SKYPILOT_NODE_RANK": "1"}.items():
        monkeypatch.setenv(name, value)
    facts = dry_run(capsys, *words_passed_to("python", task["run"], tmp_path))
    assert (facts["world_size"], facts["first_rank"], facts["master_addr"]) == (2, 1, "127.0.0.1")
    assert (facts["data"], facts["run_dir"]) == (str(data), str(folder))


@pytest.mark.long
def test_the_skypilot_run_step_trains_under_its_variables(sky_task, tmp_path):
    task, _, folder = sky_task
    steps = [
        subprocess.Popen(
            ["bash", "-c", task["run"]],
            env={**ENVIRON, **SKY, "SKYPILOT_NODE_RANK": rank},
            stdout=subprocess.PIPE,
            text=True,
        )
        for rank in "01"
    ]
    outputs = [step.communicate(timeout=240)[0] for step in steps]
    assert [step.returncode for step in steps] == [0, 0] and "on 2 × cpu" in outputs[0]
    assert Run(folder, 0, "").updates() == 8 and not list(tmp_path.rglob("ran"))
