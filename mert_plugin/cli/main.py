"""`mert`: picks the command, and turns a user's mistake into a message."""

import argparse
import importlib
import logging
import os
import sys
from collections.abc import Sequence

from mert_plugin import __version__
from mert_plugin.errors import EXIT_MISTAKE, UserError, suggestion

COMMANDS = {
    "demo": "synthesise or take some music, and pretrain MERT_tiny on it",
    "prepare": "turn a folder of music into a corpus, and label it",
    "check": "check that a corpus can be trained on",
    "presets": "list the presets",
    "launch": "train on this node, alone or with others",
    "submit": "print a Slurm or SkyPilot job file",
    "export": "write a Hugging Face folder",
    "embed": "write the model's states for audio files",
    "probe": "measure what each layer knows, with a linear probe",
}
_EXIT_INTERRUPTED = 130


def command_parser(name: str) -> argparse.ArgumentParser:
    """Only the chosen command's module is imported, so that a dry run needs no torch."""
    parser = argparse.ArgumentParser(prog=f"mert {name}", description=COMMANDS[name], allow_abbrev=False)
    module = importlib.import_module(f"mert_plugin.cli.{name}")
    module.add_arguments(parser)
    parser.set_defaults(run=module.run)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    name, *rest = (sys.argv[1:] if argv is None else argv) or ["--help"]
    if name in ("-h", "--help", "--version"):
        lines = [f"  {command:<9}{text}" for command, text in COMMANDS.items()]
        print(__version__ if name == "--version" else "\n".join(["usage: mert COMMAND [--help]\n", *lines]))
        return 0
    logging.basicConfig(format="%(message)s")
    logging.getLogger("mert_plugin").setLevel(logging.INFO)
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="backslashreplace")  # a file's name need not be text
    try:
        if name not in COMMANDS:
            raise UserError(f"There is no command {name}.{suggestion(name, COMMANDS)} `mert --help` lists them.")
        arguments = command_parser(name).parse_intermixed_args(rest)
        return int(arguments.run(arguments) or 0)
    except UserError as error:
        print(f"error: {error}", file=sys.stderr)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except OSError as error:  # a full disk, a missing permission
        print(
            f"error: {error.filename or 'a file'}: {error.strerror or error}. Mend that and run again.", file=sys.stderr
        )
    except KeyboardInterrupt:
        return _EXIT_INTERRUPTED
    return EXIT_MISTAKE
