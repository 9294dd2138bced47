"""`mert evaluate`."""

import argparse
import dataclasses
import json
from contextlib import nullcontext
from typing import TYPE_CHECKING

from mert_plugin.cli.flags import add_encoding, add_precision
from mert_plugin.config.paths import absolute
from mert_plugin.core.commands import table
from mert_plugin.evaluation.suites import PROBES, read_suite

if TYPE_CHECKING:
    from mert_plugin.evaluation.run import TaskResults


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("suite", metavar="SUITE.yaml", help="the tasks to score; `mert suite` writes this file for a public data set")
    add(
        "checkpoints",
        nargs="+",
        metavar="MODEL",
        help="checkpoints, run folders, sweeps' folders, Hugging Face folders or hub names, or .onnx files",
    )
    add(
        "--out",
        metavar="DIR",
        help="the folder for tables, predictions and a plot (default: evaluation; none with --json)",
    )
    add("--probe", choices=PROBES, help="the probe for all tasks (default: each task's own, or linear)")
    add(
        "--robustness",
        action="store_true",
        help="also score the test rows 6 and 12 dB quieter, as 64 kbit/s MP3, low-passed and with mild EQ",
    )
    add_shared_arguments(parser)


def add_shared_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the flags that `mert probe` has too."""
    add = parser.add_argument
    add(
        "--corpus",
        action="append",
        default=[],
        metavar="DATA",
        help="a pretraining corpus, as a folder or URL, to search for the scored rows; repeat it for a mixture "
        "(default: the local folders that each checkpoint names)",
    )
    add_encoding(parser)
    add_precision(parser)
    add("--json", action="store_true", help="print the results as JSON")


def _show(outcomes: list["TaskResults"], as_json: bool) -> None:
    from mert_plugin.evaluation import report

    results = report.as_json(outcomes)
    if as_json:
        print(json.dumps(results, indent=1))
        return
    print(f"{table(report.score_rows(results))}\n\n{table(report.difference_rows(results))}\n")
    if rows := report.robustness_rows(results):
        print(f"Probes fitted on clean audio and scored on changed audio, with the difference:\n\n{table(rows)}\n")
    for note in report.corpus_notes(results):
        print(note)


def run(arguments: argparse.Namespace) -> None:
    given = {name: value for name in ("probe", "encoding") if (value := getattr(arguments, name))}
    tasks = [dataclasses.replace(task, **given) for task in read_suite(absolute(arguments.suite))]

    from mert_plugin.dsp.degradations import CHANGES
    from mert_plugin.encoders.loading import open_model
    from mert_plugin.evaluation import report
    from mert_plugin.evaluation.comparison import model_columns
    from mert_plugin.evaluation.run import evaluate

    columns, changes = model_columns(arguments.checkpoints), list(CHANGES) if arguments.robustness else []
    checkpoints = {name: open_model(name) for runs in columns.values() for name in runs}
    firsts = {column: checkpoints[runs[0]] for column, runs in columns.items()}
    folder = report.report_folder(absolute(arguments.out or "evaluation"), tasks, checkpoints, not arguments.out)
    with nullcontext() if arguments.json and not arguments.out else folder as output:
        outcomes = evaluate(tasks, checkpoints, arguments.corpus, changes, arguments.precision, firsts).outcomes
        _show(outcomes := [outcome.averaged(columns) for outcome in outcomes], arguments.json)
        if output:
            report.save(outcomes, output.staged)
    if output and not arguments.json:
        seeds = " and the deviation over seeds" * (len(columns) < len(checkpoints))
        where = arguments.out or output.folder.name
        print(f"Scores are in percent, with 95% intervals{seeds}. Tables, predictions and a plot are in {where}.")
