"""`mert suite`."""

import argparse
import shlex

from mert_plugin.config.paths import absolute
from mert_plugin.core.errors import UserError
from mert_plugin.evaluation.builders import BUILDERS, write_suite


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("name", choices=tuple(BUILDERS), help="the data set to build a suite from")
    add("folder", metavar="DIR", help="the unpacked download; for synthetic, where to put the music")
    add("--out", metavar="SUITE.yaml", help="the suite file to write; its table goes beside it (default: NAME.yaml)")
    add(
        "--splits",
        metavar="FILE.csv",
        help="a table with columns `id` and `split`, to replace the data set's own split",
    )


def run(arguments: argparse.Namespace) -> None:
    suite, splits = arguments.out or f"{arguments.name}.yaml", arguments.splits and absolute(arguments.splits)
    if not suite.endswith((".yaml", ".yml")):
        raise UserError(f"--out {suite} must end in .yaml.")
    built = write_suite(arguments.name, absolute(arguments.folder), absolute(suite), splits)
    print(f"{len(built.rows)} clips, for {', '.join(built.tasks)}. {built.remark}".strip())
    print(f"To score a model:\n  {shlex.join(['mert', 'evaluate', suite, 'CKPT'])}")
