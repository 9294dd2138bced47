"""`mert submit`."""

import argparse
import dataclasses
import sys
from pathlib import Path

from mert_plugin.config.paths import encode_path
from mert_plugin.config.task import TaskOptions
from mert_plugin.core.errors import UserError
from mert_plugin.core.urls import is_url, location
from mert_plugin.launch.command import add_request_arguments, request_of
from mert_plugin.launch.jobs import Resources, processes_on_a_node, skypilot_task, slurm_job
from mert_plugin.launch.plan import look_at, make_plan, shared_part, sweep_jobs
from mert_plugin.launch.summary import summary

_ONLY_FOR = {
    "slurm": ("partition", "account", "time", "warning_seconds"),
    "skypilot": ("bucket", "data_source", "setup"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("scheduler", choices=tuple(_ONLY_FOR), help="the scheduler to write a job file for")
    add_request_arguments(parser)
    add = parser.add_argument_group("resources for each node").add_argument
    add("--name", help="the job's name (default: the preset's)")
    add(
        "--accelerators",
        metavar="TYPE[:N]",
        help="the GPUs of each node, such as H100:8, or none (default: one for each process)",
    )
    add("--cpus", type=int, metavar="N", help="the number of cores (default: as many as the loader needs)")
    add("--memory", metavar="GB", help="the main memory, in gigabytes")
    add("--disk", dest="disk_gb", type=int, metavar="GB", help="the local disk, in gigabytes")
    add = parser.add_argument_group("Slurm").add_argument
    add("--partition", help="the Slurm partition to run in")
    add("--account", help="the Slurm account to charge")
    add("--time", help="the time limit, such as 24:00:00; the job is queued again after it")
    add("--warning-seconds", type=int, metavar="N", help="save this long before the limit (default: 180)")
    add = parser.add_argument_group("SkyPilot").add_argument
    add("--bucket", help="the bucket to mount at --run-dir: its URL, or a name for a new one")
    add(
        "--data-source",
        metavar="BUCKET",
        help="the URL of an unpacked corpus, to mount at --data; give a packed one as --data",
    )
    add("--setup", metavar="COMMAND", help="the command that sets up each machine (default: scripts/setup)")


def _needs_no_mount(source: str) -> bool:
    """Whether a corpus can be read straight from its bucket."""
    return is_url(source) and not look_at(TaskOptions(data=encode_path(source)), is_dry_run=True).notes


def run(arguments: argparse.Namespace) -> None:
    given = {f.name: value for f in dataclasses.fields(Resources) if (value := getattr(arguments, f.name)) is not None}
    for scheduler, names in _ONLY_FOR.items():
        if scheduler != arguments.scheduler and (wrong := [name for name in names if name in given]):
            raise UserError(f"--{wrong[0].replace('_', '-')} is for {scheduler} only. Remove it.")
    for url in filter(is_url, (arguments.bucket, arguments.data_source)):
        location(url)  # refuses one that holds keys, which would end up in the job file
    request = request_of(arguments)
    if request.placement.node_rank is not None:
        raise UserError("A job file serves all nodes. Leave out the node rank.")
    if "data" not in request.paths and _needs_no_mount(given.get("data_source", "")):
        request = dataclasses.replace(request, paths={"data": given.pop("data_source"), **request.paths})
    # The environment and the env file belong to the job's machines, not to this one.
    shared = shared_part(request) if request.is_sweep else request
    resources = Resources(**given)
    placement = dataclasses.replace(request.placement, nproc_per_node=processes_on_a_node(request, resources))
    shared = dataclasses.replace(shared, placement=placement)
    requests = [shared, *sweep_jobs(request)]  # all are planned, so that a mistake in any is refused now
    plan, *_ = [make_plan(dataclasses.replace(each, env_file=None), {}, False) for each in requests]
    if arguments.scheduler == "slurm":
        print(slurm_job(request, plan, resources, sys.executable, Path.cwd()), end="")
    else:
        print(skypilot_task(request, plan, resources, Path.cwd()), end="")
    sys.stdout.flush()
    for note in summary(plan)["notes"]:  # as comments, in case both streams go into the job file
        print(f"# Note: {note}", file=sys.stderr)
