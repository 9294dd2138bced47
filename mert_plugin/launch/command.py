"""`mert launch`, which is also `python -m mert_plugin.launch`."""

import argparse
import json
import os
import re
import shlex
import sys
from pathlib import Path

from mert_plugin.config.checkpoint_folder import is_model_name
from mert_plugin.config.fields import checked
from mert_plugin.config.paths import absolute, path_value
from mert_plugin.config.presets import override_key
from mert_plugin.core.errors import EXIT_MISTAKE, EXIT_STOPPED, UserError, listed
from mert_plugin.core.processes import stop_requested
from mert_plugin.core.urls import is_url, parse_url
from mert_plugin.launch.launcher import DEFAULT_WAIT_SECONDS, check_start, launch
from mert_plugin.launch.nodes import Placement
from mert_plugin.launch.plan import PATH_OPTIONS, Plan, Request, make_plan, sweep_jobs
from mert_plugin.launch.summary import describe, summary


def add_request_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("preset", metavar="PRESET", help="a name from `mert presets`, or a YAML file")
    add("rest", nargs="*", metavar="[NODE_RANK] key=value", help="this node's index, then overrides of options")
    add(
        "--data",
        action="append",
        metavar="DATA[:WEIGHT]",
        help="the corpus: a folder, or the URL of a packed one (default: data/corpus); repeat it to mix corpora",
    )
    add("--hours", type=float, metavar="H", help="fit the whole schedule into this many hours of training")
    add("--batch-hours", type=float, metavar="B", help="the hours of audio in each update")
    add("-m", "--multirun", action="store_true", help="run a sweep: one job for each value of every key=a,b")
    add("--label-dir", metavar="DIR", help="the folder of the labels and dictionaries, if they are not in the corpus")
    add("--cache", metavar="DIR", help="keep what was read from a URL in this folder, which a node's ranks share")
    add("--cache-gb", type=float, metavar="N", help="the most that --cache may hold, in gigabytes (default: 50)")
    add("--run-dir", metavar="DIR", help="the folder for checkpoints, TensorBoard and the log (default: runs/PRESET)")
    add("--nnodes", type=int, metavar="N", help="the number of nodes")
    add("--nproc-per-node", type=int, metavar="N", help="the number of processes on each node, one for each GPU")
    add("--master-addr", metavar="HOST", help="the address of node 0")
    add("--master-port", type=int, metavar="PORT", help="the port on which node 0 waits for the others")
    add("--strategy", metavar="ddp|zero|fsdp", help="how the processes share the model (default: ddp)")
    add("--distill", action="append", metavar="MODEL", help="also regress this model's features; repeat it for several")
    add("--init-from", metavar="CKPT", help="start a new run from these weights")
    add("--resume-from", metavar="CKPT", help="resume from this checkpoint, once, instead of the run's newest")
    add("--seed-offset", type=int, default=0, metavar="N", help="add this number to common.seed")
    add("--env-file", type=Path, metavar="FILE", help="a file of NAME=value variables for the run; it is never printed")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_request_arguments(parser)
    add = parser.add_argument
    add(
        "--wait",
        type=float,
        default=DEFAULT_WAIT_SECONDS,
        metavar="SECONDS",
        help="how long to wait for the other nodes to start (default: 600)",
    )
    add("--stop-file", type=Path, metavar="FILE", help="after a stop, create FILE and exit with 0 instead of 75")
    add("--job", type=int, metavar="N", help="run only this job of a sweep, counted from 0")
    add("--dry-run", action="store_true", help="print the plan and the torchrun command, and start nothing")
    add("--json", action="store_true", help="with --dry-run, print the plan as JSON")


def _corpora(given: list[str]) -> tuple[list[str], list[float]]:
    """Split each --data into its location and its weight. A folder that exists keeps a colon in its name."""
    folders, weights = [], []
    for text in dict.fromkeys(given):
        is_whole = os.path.isdir(text) or re.fullmatch(r"https?://[^/]*", text)  # or its port would be a weight
        weighted = None if is_whole else re.fullmatch(r"(?s)(.*):(-?[0-9]*\.?[0-9]+(e-?[0-9]+)?)", text)
        folders.append(weighted[1] if weighted else text)
        if is_url(text):
            parse_url(folders[-1])  # refuses one that holds keys, before any message can repeat it
        weights += [checked(f"The weight in --data {text}", float(weighted[2]), float, 1e-9)] if weighted else []
    if "" in folders:
        raise UserError("--data is empty. Is a shell variable unset?")
    if len(weights) not in (0, len(folders)):
        raise UserError("Give every --data a weight, as in --data NEW:0.8 --data OLD:0.2, or none.")
    return folders, weights


def _teacher(model: str) -> str:
    """MODEL as a value in an override."""
    if not model:
        raise UserError("--distill is empty. Is a shell variable unset?")
    return path_value(model if is_model_name(model) else absolute(model))


def request_of(arguments: argparse.Namespace) -> Request:
    overrides, node_rank = list(arguments.rest), None
    if overrides and re.fullmatch(r"-?[0-9]{1,9}", overrides[0]):
        node_rank = int(overrides.pop(0))
    for word in overrides:
        if is_url(word):
            raise UserError(f"{parse_url(word)} is neither a node rank nor an override. Give a corpus with --data.")
        if "=" not in word and not word.startswith("~"):
            fix = "Give a corpus with --data."
            if "=" in arguments.preset:
                fix = "The preset comes first."
            elif re.fullmatch(r"[a-z_]+\.[a-z_0-9]+", word):
                fix = f"Write {word}=VALUE, without spaces."
            raise UserError(f"{word!r} is neither a node rank nor a key=value override. {fix}")
    if arguments.distill:
        overrides.insert(0, f"model.heads.distill.teachers=[{','.join(map(_teacher, arguments.distill))}]")
    placement = Placement(
        arguments.nnodes, arguments.nproc_per_node, node_rank, arguments.master_addr, arguments.master_port
    )
    paths = {name: path for name in PATH_OPTIONS if (path := getattr(arguments, name)) is not None}
    corpora, weights = _corpora(arguments.data or [])
    if corpora:
        paths["data"] = corpora[0]
    for name in ("hours", "batch_hours", "cache_gb"):
        if (value := getattr(arguments, name)) is not None:
            checked(f"--{name.replace('_', '-')}", value, float, 1e-6, 1e6)
    for name in (name for name, path in paths.items() if not path):
        raise UserError(f"--{name.replace('_', '-')} is empty. Is a shell variable unset?")
    if arguments.cache_gb and not arguments.cache and "task.cache_dir" not in map(override_key, overrides):
        raise UserError("--cache-gb sets the size of a cache. Add --cache DIR, a folder on the node's own disk.")
    return Request(
        *(arguments.preset, placement, overrides, paths, arguments.strategy, arguments.seed_offset, arguments.env_file),
        *(corpora[1:], weights, arguments.hours, arguments.batch_hours, arguments.multirun, arguments.cache_gb),
    )


def run(arguments: argparse.Namespace) -> int:
    if arguments.json and not arguments.dry_run:
        raise UserError("--json prints the plan of a dry run. Add --dry-run.")
    requests = sweep_jobs(request_of(arguments))
    if arguments.job is not None:
        requests = [requests[checked("--job", arguments.job, int, 0, len(requests) - 1)]]
    plans = [make_plan(request, os.environ, for_this_machine=not arguments.dry_run) for request in requests]
    if any(plan.has_remote_corpus for plan in plans):  # the launcher reads it too, and --env-file may hold the keys
        os.environ.update({name: value for name, value in plans[0].environ.items() if name not in os.environ})
    for plan in plans if arguments.dry_run else ():
        check_start(plan.run, reads_weights=True)
    if arguments.json:
        print(json.dumps(list(map(summary, plans)) if arguments.multirun else summary(plans[0]), indent=1))
    elif arguments.dry_run:
        print("\n\n".join(f"{describe(plan)}\n\n{plan.command}" for plan in plans))
    status = 0 if arguments.dry_run else _launch_all(plans, arguments.wait)
    if status == EXIT_STOPPED and arguments.stop_file:
        arguments.stop_file.touch()
        return 0
    return status


def _launch_all(plans: list[Plan], wait_seconds: float) -> int:
    """Run the jobs in turn. After a failed job the others still run, but a stop ends them all."""
    if len(plans) == 1:
        return launch(plans[0], wait_seconds)
    failed = {}
    for number, plan in enumerate(plans, start=1):
        print(f"\nJob {number} of {len(plans)}", flush=True)
        try:
            status = EXIT_STOPPED if stop_requested() else launch(plan, wait_seconds)
        except UserError as error:
            print(f"error: {error}", file=sys.stderr)
            status = EXIT_MISTAKE
        if status == EXIT_STOPPED:
            return status
        if status:
            failed[plan.run.folders().run.name] = status
    if failed:
        print(f"error: {len(failed)} of {len(plans)} jobs failed: {listed(failed)}.", file=sys.stderr)
    print(f"\nTo compare them:\n  {shlex.join(['mert', 'compare', str(plans[0].run.folders().run.parent)])}")
    return max(failed.values(), default=0)
