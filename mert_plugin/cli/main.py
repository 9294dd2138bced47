"""The `mert` command, which dispatches to its subcommands."""

import argparse
import importlib
import sys
from collections.abc import Callable, Sequence

from mert_plugin import __version__
from mert_plugin.config.paths import absolute
from mert_plugin.core.commands import import_user_dir, new_parser, run_command
from mert_plugin.core.errors import UserError, suggestion

_PRETRAINING = {
    "demo": "pretrain MERT_fast_tiny on synthetic music or your own, and test it",
    "prepare": "turn a folder of music into a corpus, and label it",
    "check": "check that a corpus can be trained on",
    "presets": "list the presets",
    "launch": "train on this node, alone or with others",
    "bench": "time the real trainer on this machine",
    "submit": "print a Slurm or SkyPilot job file",
    "compare": "show the options and the scores of runs side by side",
}
_USING = {
    "export": "export a model as a Hugging Face folder",
    "merge": "average models that share a parent",
    "embed": "write a model's embeddings of audio files",
    "tokenize": "write a model's discrete codes of audio files",
    "similar": "find similar tracks or duplicates among embeddings",
    "evaluate": "score models and baselines on a suite of tasks",
    "probe": "score models and baselines on one column of one table",
    "finetune": "fine-tune a model on the classes, tags or numbers in a table",
    "predict": "write a fine-tuned model's predictions for audio files",
    "suite": "build an evaluation suite from a public data set or synthetic music",
}
COMMANDS = _PRETRAINING | _USING

_WITH_USER_CODE = {"prepare", *_USING} - {"suite"}


def _after_user_code(run: Callable[[argparse.Namespace], int | None], arguments: argparse.Namespace) -> int | None:
    import_user_dir(arguments.user_dir and absolute(arguments.user_dir))
    return run(arguments)


def command_parser(name: str) -> argparse.ArgumentParser:
    """Build a command's parser. Only that command's module is imported, so that a dry run needs no torch."""
    if name not in COMMANDS:
        raise UserError(f"There is no command {name}.{suggestion(name, COMMANDS)} `mert --help` lists them.")
    parser = new_parser(name, COMMANDS[name])
    module = importlib.import_module("mert_plugin.launch.command" if name == "launch" else f"mert_plugin.cli.{name}")
    module.add_arguments(parser)
    parser.set_defaults(run=module.run)
    if name in _WITH_USER_CODE:
        parser.add_argument(
            "--user-dir", metavar="DIR", help="a folder that registers your own encoders, heads or teachers"
        )
        parser.set_defaults(run=lambda given: _after_user_code(module.run, given))
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    name, *rest = (sys.argv[1:] if argv is None else argv) or ["--help"]
    if name in ("-h", "--help", "--version"):
        lines = [f"  {command:<9}{text}" for command, text in COMMANDS.items()]
        print(__version__ if name == "--version" else "\n".join(["usage: mert COMMAND [--help]\n", *lines]))
        return 0
    return run_command(lambda: command_parser(name), rest)
