import argparse
import sys

from mert_plugin.core.commands import new_parser, run_command
from mert_plugin.launch import command


def parser() -> argparse.ArgumentParser:
    parser = new_parser("launch", "train on this node, alone or with others")
    command.add_arguments(parser)
    parser.set_defaults(run=command.run)
    return parser


sys.exit(run_command(parser, sys.argv[1:]))
