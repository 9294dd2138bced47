"""Job files for Slurm and SkyPilot, built by pure functions. Users' text reaches them only quoted or checked."""

import re
import shlex
from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import zip_longest
from pathlib import Path, PurePosixPath
from typing import Any

import yaml

from mert_plugin.config.presets import PRESET_DIR
from mert_plugin.core.errors import EXIT_STOPPED, UserError
from mert_plugin.core.urls import is_url, location
from mert_plugin.launch.costs import USUAL_CORES, loading
from mert_plugin.launch.plan import Plan, Request, sweep_jobs


@dataclass(frozen=True)
class Resources:
    """What a job asks its scheduler for. None leaves it to the scheduler."""

    name: str | None = None
    accelerators: str | None = None  # TYPE, TYPE:COUNT or none
    cpus: int | None = None
    memory: str | None = None
    disk_gb: int | None = None
    partition: str | None = None
    account: str | None = None
    time: str | None = None
    warning_seconds: int = 180
    bucket: str | None = None
    data_source: str | None = None
    setup: str = "scripts/setup"


def _word(flag: str, value: object) -> str:
    if not re.fullmatch(r"[\w.,:+@/-]+", str(value), re.ASCII):
        raise UserError(f"{flag} {str(value)!r} may hold only letters, digits and . , : + @ / - _")
    return str(value)


def _name(plan: Plan, resources: Resources) -> str:
    return _word("--name", resources.name or re.sub(r"[^a-z0-9]+", "-", plan.preset.name.lower()).strip("-") or "mert")


def _accelerators(resources: Resources) -> tuple[str, int | None]:
    """The type of the accelerators, which may be empty, and their number on each node if it is given."""
    kind, _, count = _word("--accelerators", resources.accelerators or ":").partition(":")
    if kind.isdecimal():
        kind, count = "", kind
    if count and not count.isdecimal():
        raise UserError(f"--accelerators {resources.accelerators} must be TYPE, TYPE:COUNT or none.")
    return ("", 0) if kind.lower() == "none" else (kind, int(count) if count else None)


def processes_on_a_node(request: Request, resources: Resources) -> int | None:
    """The number of processes on each node, or None if the preset decides."""
    given, gpus = request.placement.nproc_per_node, _accelerators(resources)[1]
    if gpus and given and given > gpus:
        raise UserError(f"--nproc-per-node {given} needs more than {gpus} accelerators.")
    return given or (None if gpus is None else max(1, gpus))


def _node(plan: Plan, resources: Resources) -> tuple[str, int, int]:
    """The type of a node's accelerators, their number, and the number of processes."""
    (kind, gpus), processes = _accelerators(resources), plan.topology.nproc_per_node
    return kind, processes if gpus is None else gpus, processes


def _launch_arguments(request: Request, preset: str, paths: Mapping[str, str], processes: int) -> list[str]:
    """Nodes and node rank are left out: the launcher reads them from the scheduler, inside the job."""
    flags = {
        **paths,
        "cache_gb": request.cache_gb,
        "hours": request.hours,
        "batch_hours": request.batch_hours,
        "nproc_per_node": processes,
        "master_addr": request.placement.master_addr,
        "master_port": request.placement.master_port,
        "strategy": request.strategy,
        "seed_offset": request.seed_offset or None,
    }
    given = [f"--{name.replace('_', '-')}={value}" for name, value in flags.items() if value is not None]
    if request.more_data:
        corpora = zip_longest(
            [paths["data"], *request.more_data], (f":{w!r}" for w in request.data_weights), fillvalue=""
        )
        given = [*(f"--data={folder}{weight}" for folder, weight in corpora), *(g for g in given if g[:7] != "--data=")]
    return ["-m", "mert_plugin.launch", preset, *given, *["--multirun"] * request.is_sweep, *request.overrides]


def _cores(plan: Plan, gpu: str | None, processes: int) -> int:
    """The cores to ask for on each node: one for each configured worker, or else as many as the loader needs."""
    if (workers := plan.run.dataset.num_workers) >= 0 or gpu is None:
        return processes * (1 + abs(workers))
    return loading(plan, gpu, processes).cores_needed or processes * USUAL_CORES


def slurm_job(request: Request, plan: Plan, resources: Resources, python: str, folder: Path) -> str:
    """An sbatch file that runs `python` in `folder`."""
    kind, gpus, processes = _node(plan, resources)
    if resources.time and not re.fullmatch(r"(?i)([0-9]+-)?[0-9]+(:[0-9]+){0,2}|unlimited|infinite", resources.time):
        raise UserError(f"--time {resources.time!r} is no Slurm time. Write it as 24:00:00, or 2-00:00:00 with days.")
    directives = {
        "job-name": _name(plan, resources),
        "array": f"0-{len(sweep_jobs(request)) - 1}" if request.is_sweep else None,
        "nodes": plan.topology.nnodes,
        "ntasks-per-node": 1,
        "gres": ":".join(filter(None, ("gpu", kind, str(gpus)))) if gpus else None,
        "cpus-per-task": resources.cpus or _cores(plan, kind if gpus else None, processes),
        "mem": resources.memory and (f"{resources.memory}G" if resources.memory.isdecimal() else resources.memory),
        "tmp": resources.disk_gb and f"{resources.disk_gb}G",
        "partition": resources.partition,
        "account": resources.account,
        "time": resources.time,
        "signal": f"TERM@{resources.warning_seconds}",
        "open-mode": "append",
    }
    preset = plan.preset.name if plan.preset.file.parent == PRESET_DIR else str(plan.preset.file)
    paths = request.absolute_paths() | ({"env_file": str(request.env_file.absolute())} if request.env_file else {})
    request = replace(request, more_data=[str(location(path)) for path in request.more_data])
    command = " \\\n    ".join(map(shlex.quote, _launch_arguments(request, preset, paths, processes)[2:]))
    command += ' --job="$SLURM_ARRAY_TASK_ID"' * request.is_sweep
    # One task of an array has the array's own number, which would requeue them all.
    job = "${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID" if request.is_sweep else "$SLURM_JOB_ID"
    header = "".join(f"#SBATCH --{key}={_word(f'--{key}', value)}\n" for key, value in directives.items() if value)
    return f"""#!/bin/bash
{header}#SBATCH --requeue
set -u
cd {shlex.quote(str(folder))} || exit
export MASTER_PORT="${{MASTER_PORT:-$((20000 + SLURM_JOB_ID % 10000))}}"

# A stop leaves this file instead of a failing status, which would make srun kill the other nodes.
stopped={shlex.quote(str(plan.run.folders().run))}/".stopped-$SLURM_JOB_ID"
rm -f -- "$stopped"

# One launcher for each node.
srun --kill-on-bad-exit=1 --cpus-per-task="${{SLURM_CPUS_PER_TASK:-1}}" \\
    {shlex.quote(python)} -m mert_plugin.launch --stop-file="$stopped" \\
    {command} || exit

# The warning before the time limit goes to the launchers alone, and --requeue does not cover that limit.
# scancel ends this script too, so a cancelled job stays cancelled.
if [ -e "$stopped" ]; then
    rm -f -- "$stopped"
    scontrol requeue "{job}"
fi
"""


def skypilot_task(request: Request, plan: Plan, resources: Resources, folder: Path) -> str:
    """A managed spot task that uploads `folder`. Paths are those on the cloud's machines."""
    name = _name(plan, resources)
    kind, gpus, processes = _node(plan, resources)
    paths = {"data": "/corpus", "run_dir": f"/runs/{name}", **request.paths}
    if is_url(paths["data"]) and resources.data_source:
        raise UserError(
            "--data is a URL, so the corpus is read from its bucket, and not mounted. Remove --data-source."
        )
    for flag in ("data", "run_dir") if resources.data_source else ("run_dir",):
        if not PurePosixPath(paths[flag]).is_absolute():
            raise UserError(f"--{flag.replace('_', '-')} {paths[flag]} is where a bucket is mounted. Make it absolute.")
    mounts: dict[str, Any] = {paths["run_dir"]: _storage(resources.bucket or f"{name}-run")}
    if resources.data_source:
        mounts[paths["data"]] = _storage(resources.data_source)
    elif "data" not in request.paths:
        paths["data"] = plan.run.task.data  # uploaded with the folder
    if request.env_file:
        paths["env_file"] = str(request.env_file)
    file = plan.preset.file
    if file.parent != PRESET_DIR and not file.is_relative_to(folder.resolve()):
        raise UserError(f"{file} would not be uploaded. Move it into {folder}.")
    preset = plan.preset.name if file.parent == PRESET_DIR else f"./{file.relative_to(folder.resolve())}"
    kind = kind or "A100"
    arguments = _launch_arguments(request, preset, paths, processes)
    wanted = {
        "accelerators": f"{kind}:{gpus}" if gpus else None,
        "cpus": f"{resources.cpus or _cores(plan, kind if gpus else None, processes)}+",
        "memory": resources.memory and f"{_word('--memory', resources.memory).upper().rstrip('GB+')}+",
        "disk_size": resources.disk_gb,
        "use_spot": True,
        "job_recovery": {"recover_on_exit_codes": [EXIT_STOPPED]},
    }
    task = {
        "name": name,
        "num_nodes": plan.topology.nnodes,
        "resources": {key: value for key, value in wanted.items() if value},
        "workdir": ".",
        "file_mounts": mounts,
        "setup": resources.setup + "\n",
        "run": f'export PATH="$PWD/.venv/bin:$PATH"\npython {shlex.join(arguments)}\n',
    }
    body = yaml.dump(task, Dumper=_BlockDumper, sort_keys=False, allow_unicode=True, width=10_000)
    header = "# Start with `sky jobs launch FILE`: `sky launch` does not recover a spot machine.\n"
    if plan.has_remote_corpus:
        header += (
            "# The corpus is read from its bucket, so the machines need a role or keys (--env-file) that can read it.\n"
        )
    if not resources.data_source and not is_url(paths["data"]):
        header += "# No --data-source: the corpus must be uploaded with this folder, so .gitignore must not list it.\n"
    return header + body


def _storage(bucket: str) -> dict[str, str]:
    """An address is a bucket that exists; a bare name is one that SkyPilot makes."""
    return {"source" if "://" in bucket else "name": bucket, "mode": "MOUNT"}


class _BlockDumper(yaml.SafeDumper):
    def represent_scalar(self, tag: str, value: Any, style: str | None = None) -> yaml.ScalarNode:
        return super().represent_scalar(tag, value, "|" if "\n" in value else style)
