"""`mert launch`, which is also `python -m mert_plugin.launch`."""

import argparse
import json
import os
import re
from pathlib import Path

from mert_plugin.errors import EXIT_STOPPED, UserError
from mert_plugin.launch.launcher import DEFAULT_WAIT_SECONDS, launch
from mert_plugin.launch.plan import PATH_OPTIONS, Request, make_plan
from mert_plugin.launch.summary import describe, summary
from mert_plugin.launch.topology import Placement


def add_request_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("preset", metavar="PRESET", help="a name from `mert presets`, or a YAML file")
    add("rest", nargs="*", metavar="[NODE_RANK] key=value", help="this node's index, then overrides for Hydra")
    add("--data", help="the corpus (default: data/corpus)")
    add("--label-dir", metavar="DIR", help="labels and dictionaries, if not in the corpus")
    add("--run-dir", metavar="DIR", help="checkpoints, TensorBoard and the log (default: runs/PRESET)")
    add("--nnodes", type=int, metavar="N", help="number of nodes")
    add("--nproc-per-node", type=int, metavar="N", help="processes on each node, one for each GPU")
    add("--master-addr", metavar="HOST", help="address of node 0")
    add("--master-port", type=int, metavar="PORT", help="port on node 0")
    add("--strategy", metavar="ddp|zero|fsdp", help="how the processes share the model (default: ddp)")
    add("--init-from", metavar="CKPT", help="start a new run from these weights")
    add("--resume-from", metavar="CKPT", help="go on from this checkpoint, once, instead of the run's newest")
    add("--seed-offset", type=int, default=0, metavar="N", help="added to common.seed")
    add("--env-file", type=Path, metavar="FILE", help="NAME=value lines for the workers; never printed")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_request_arguments(parser)
    add = parser.add_argument
    add("--wait", type=float, default=DEFAULT_WAIT_SECONDS, metavar="SECONDS", help="for other nodes (default: 600)")
    add("--stop-file", type=Path, metavar="FILE", help="after a stop, create FILE and exit with 0 instead of 75")
    add("--dry-run", action="store_true", help="print the plan and the torchrun command, and do nothing")
    add("--json", action="store_true", help="with --dry-run, print them as JSON")


def request_of(arguments: argparse.Namespace) -> Request:
    overrides, node_rank = list(arguments.rest), None
    if overrides and re.fullmatch(r"-?[0-9]{1,9}", overrides[0]):
        node_rank = int(overrides.pop(0))
    for word in overrides:
        if "=" not in word and not word.startswith("~"):
            mend = "Give a corpus with --data."
            if "=" in arguments.preset:
                mend = "The preset comes first."
            elif re.fullmatch(r"[a-z_]+\.[a-z_0-9]+", word):
                mend = f"Write {word}=VALUE, without spaces."
            raise UserError(f"{word!r} is neither a node rank nor a key=value override. {mend}")
    placement = Placement(
        arguments.nnodes, arguments.nproc_per_node, node_rank, arguments.master_addr, arguments.master_port
    )
    paths = {name: path for name in PATH_OPTIONS if (path := getattr(arguments, name)) is not None}
    for name in (name for name, path in paths.items() if not path):
        raise UserError(f"--{name.replace('_', '-')} is empty. Is a shell variable unset?")
    return Request(
        arguments.preset, placement, overrides, paths, arguments.strategy, arguments.seed_offset, arguments.env_file
    )


def run(arguments: argparse.Namespace) -> int:
    if arguments.json and not arguments.dry_run:
        raise UserError("--json prints the plan of a dry run. Add --dry-run.")
    plan = make_plan(request_of(arguments), os.environ, for_this_machine=not arguments.dry_run)
    if arguments.dry_run:
        print(json.dumps(summary(plan), indent=1) if arguments.json else f"{describe(plan)}\n\n{plan.command}")
        return 0
    status = launch(plan, arguments.wait)
    if status == EXIT_STOPPED and arguments.stop_file:
        arguments.stop_file.touch()
        return 0
    return status
