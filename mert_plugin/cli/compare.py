"""`mert compare`."""

import argparse
import json
import logging
from pathlib import Path
from typing import Any

from mert_plugin.config.paths import absolute
from mert_plugin.core.commands import table
from mert_plugin.core.errors import UserError
from mert_plugin.core.files import csv_text, latex_text, write_text
from mert_plugin.core.outputs import Provenance, claimed

logger = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", nargs="+", metavar="RUN_DIR", help="run folders, or the folder of a sweep")
    parser.add_argument("--out", metavar="FILE", help="also write the table, as a .csv or a .tex file")
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def _cell(name: str, score: dict[str, Any] | None) -> str:
    if score is None:
        return "-"
    scale, digits = (1, 3) if name.endswith("/loss") else (100, 1)
    return " ± ".join(f"{scale * score[key]:.{digits}f}" for key in ("mean", "deviation") if score[key] is not None)


def _on_one_line(value: object) -> str:
    """Escape unprintable characters, such as a carriage return in a path."""
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in str(value))


def _updates(group: dict[str, Any]) -> str:
    return f"{group['updates']} (unfinished)" if group["finished"] is False else str(group["updates"])


def _numbers(groups: list[dict[str, Any]], names: list[str]) -> list[list[str]]:
    """The table for a program: a column for each mean and each deviation, neither rounded nor in percent."""
    rows = [[*groups[0]["options"], "seeds", "updates", *(f"{n}{end}" for n in names for end in ("", " deviation"))]]
    for group in groups:
        scores = (group["scores"].get(name, {}).get(key) for name in names for key in ("mean", "deviation"))
        cells = *group["options"].values(), len(group["runs"]), group["updates"], *scores
        rows.append(["" if cell is None else str(cell) for cell in cells])
    return rows


def _save(file: Path, text: str) -> None:
    with claimed(file, "compare", is_file=True) as output:
        write_text(output.staged / file.name, text)
        output.publish(Provenance())


def run(arguments: argparse.Namespace) -> None:
    if (out := arguments.out and absolute(arguments.out)) and out.suffix.lower() not in (".csv", ".tex"):
        raise UserError(f"--out {arguments.out} must end in .csv or .tex.")

    from mert_plugin.evaluation.comparison import compare, read_run, run_folders

    folders = dict.fromkeys(folder for path in arguments.runs for folder in run_folders(absolute(path)))
    runs = list(map(read_run, folders))
    for each in (each for each in runs if not each.scores):
        logger.warning("%s has no validation in its TensorBoard files yet.", each.folder)
    groups = compare(runs)
    names = list(dict.fromkeys(name for group in groups for name in group["scores"]))
    rows = [
        [*map(_on_one_line, group["options"].values()), str(len(group["runs"])), _updates(group)]
        + [_cell(name, group["scores"].get(name)) for name in names]
        for group in groups
    ]
    rows.insert(0, [*groups[0]["options"], "Seeds", "Updates", *names])
    if out:
        is_csv = out.suffix.lower() == ".csv"
        _save(out, csv_text(_numbers(groups, names)) if is_csv else latex_text(rows, len(groups[0]["options"])))
    if arguments.json:
        print(json.dumps({"groups": groups}, indent=1))
        return
    print(table(rows))
    print("\nLosses are in bits and other scores in percent, with their standard deviation over the seeds.")
