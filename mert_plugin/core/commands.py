"""What every command does: parse its arguments, import the user's code, print tables and report mistakes."""

import argparse
import errno
import logging
import os
import re
import sys
from argparse import Namespace
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from mert_plugin.core.errors import EXIT_MISTAKE, UserError

_EXIT_INTERRUPTED = 130


class _Once(argparse.Action):
    """Warns when a flag is given twice; argparse would silently keep the last value."""

    def __call__(self, parser: Any, namespace: argparse.Namespace, values: Any, flag: str | None = None) -> None:
        given = vars(namespace).setdefault("_given", {})
        if flag and str(given.setdefault(self.dest, values)) != str(values):
            logging.getLogger(__name__).warning(
                "%s is given twice, as %s and as %s. The last value is used.", flag, given[self.dest], values
            )
        setattr(namespace, self.dest, values)


def new_parser(name: str, description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog=f"mert {name}", description=description, allow_abbrev=False)
    parser.register("action", None, _Once)
    return parser


def _with_negative_lists(words: Sequence[str]) -> list[str]:
    """Rewrite `--layers -2,-1` as `--layers=-2,-1`, because argparse mistakes the list for a flag."""
    joined: list[str] = []
    for word in words:
        if joined and re.fullmatch(r"--[a-z-]+", joined[-1]) and re.fullmatch(r"-\d+(, *-?\d+)+", word):
            word = f"{joined.pop()}={word}"
        joined.append(word)
    return joined


def run_command(build_parser: Callable[[], argparse.ArgumentParser], words: Sequence[str]) -> int:
    """Parse the arguments, call the parser's `run` function, and return the exit status."""
    logging.basicConfig(format="%(message)s")
    logging.getLogger("mert_plugin").setLevel(logging.INFO)
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="backslashreplace")  # a file name may not be valid Unicode
    try:
        arguments = build_parser().parse_intermixed_args(_with_negative_lists(words))
        return int(arguments.run(arguments) or 0)
    except UserError as error:
        print(f"error: {error}", file=sys.stderr)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except OSError as error:  # a full disk, a missing permission
        is_full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        place = error.filename or (
            f"the output, or the temporary folder {os.environ.get('TMPDIR', '/tmp')}" if is_full else "a file"
        )
        fix = "Free some space there" if is_full else "Fix that"
        print(f"error: {place}: {error.strerror or error}. {fix} and run again.", file=sys.stderr)
    except KeyboardInterrupt:
        return _EXIT_INTERRUPTED
    return EXIT_MISTAKE


def import_user_dir(folder: Path | None) -> None:
    """Import a user's own folder, which registers its tasks, models, criterions, encoders and teachers."""
    if not folder:
        return
    if not folder.exists():
        raise UserError(f"There is no user_dir {folder}. Give the folder that holds your __init__.py.")
    from fairseq.utils import import_user_module

    import_user_module(Namespace(user_dir=str(folder)))


def table(rows: Sequence[Sequence[object]]) -> str:
    """Aligned columns for the terminal."""
    cells = [[str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells)]
    return "\n".join("  ".join(cell.ljust(width) for cell, width in zip(row, widths)).rstrip() for row in cells)
