"""An evaluation's results as JSON, as tables, and as a folder of files."""

import dataclasses
import itertools
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import fmean
from typing import Any
from urllib.parse import quote

import numpy as np

from mert_plugin.core.files import (
    csv_text,
    digest,
    file_digest,
    latex_text,
    whole_file,
    write_json,
    write_text,
)
from mert_plugin.core.outputs import Occupied, Output, Provenance, claimed
from mert_plugin.dsp.degradations import CHANGES
from mert_plugin.encoders.loading import OpenModel
from mert_plugin.evaluation.folds import LEAST_RESAMPLED_GROUPS
from mert_plugin.evaluation.run import TaskResults
from mert_plugin.evaluation.scoring import ProbeResult, interval
from mert_plugin.evaluation.suites import MEAN, Task
from mert_plugin.inference import migration
from mert_plugin.inference.results import run_identities

RESULTS, PLOT = "results.json", "layers.png"
NO_INTERVALS = f"without intervals, which take {LEAST_RESAMPLED_GROUPS} scored groups"

Results = Mapping[str, Any]  # what `as_json` gives


def with_interval(figures: Mapping[str, Any], key: str, written: Callable[[float], str]) -> str:
    ends = "no interval" if figures["low"] is None else f"{written(figures['low'])}, {written(figures['high'])}"
    return f"{written(figures[key])} [{ends}]"


def _result(result: ProbeResult) -> dict[str, Any]:
    low, high = result.interval
    return {
        "score": result.score,
        "low": low,
        "high": high,
        **result.extras,
        "layer": result.layer,
        "layers": result.layers,
        **({"robustness": result.robustness} if result.robustness else {}),
        **({"seeds": result.seeds} if result.seeds else {}),
    }


def in_corpus(outcome: TaskResults, model: str) -> dict[str, int] | None:
    """Count the scored rows that are in a model's corpus. Return None if that corpus was not searched."""
    return dataclasses.asdict(outcome.in_corpus[model]) if model in outcome.in_corpus else None


def copies(outcome: TaskResults) -> list[dict[str, Any]]:
    """List the rows that repeat a recording, or that leak it into another split."""
    cells, found = outcome.table.cells, outcome.copies
    return [
        {
            "path": cells[row].text,
            "line": cells[row].line,
            "copy_of": cells[other].text,
            "across_splits": row in found.leaks,
            "left_out": row in found.left_out,
        }
        for row, other in sorted((found.leaks | found.repeats).items())
    ]


def corpus_notes(results: Results) -> list[str]:
    """Say, for each model whose corpus was searched, how many scored rows it has."""
    tasks, notes = results["tasks"], []
    for model in next(iter(tasks.values()))["models"]:
        counts = {name: own for name, task in tasks.items() if (own := task["models"][model].get("in_corpus"))}
        found = [
            f"{name}: {own['rows']} of {tasks[name]['scored_rows']} scored rows are in the corpus of {model} "
            f"({own['training_rows']} in its training split), which may raise its score."
            for name, own in counts.items()
            if own["rows"]
        ]
        notes += found or ([f"None of the scored rows is in the corpus of {model}."] if counts else [])
    return notes


def differences(outcome: TaskResults) -> list[dict[str, Any]]:
    """Compare the models with each other and with the best baseline, paired on the same resamples."""
    best = max(outcome.baselines.items(), key=lambda item: item[1].score)
    pairs = [*itertools.combinations(outcome.models.items(), 2), *((model, best) for model in outcome.models.items())]
    found = []
    for (first, one), (second, other) in pairs:
        low, high = interval(np.subtract(one.resampled, other.resampled), difference := one.score - other.score)
        found.append({"first": first, "second": second, "difference": difference, "low": low, "high": high})
    return found


def as_json(outcomes: Sequence[TaskResults]) -> dict[str, Any]:
    tasks = {
        outcome.table.task.name: {
            "kind": outcome.table.kind.name,
            "metric": outcome.table.kind.metric,
            "protocol": outcome.folds.description,
            "rows": outcome.rows_used,
            "scored_rows": len(outcome.folds.scored),
            "copies": copies(outcome),
            "models": {
                name: _result(result) | {"in_corpus": in_corpus(outcome, name)}
                for name, result in outcome.models.items()
            },
            "baselines": {name: _result(result) for name, result in outcome.baselines.items()},
            "differences": differences(outcome),
        }
        for outcome in outcomes
    }
    return {"tasks": tasks}


def _spread(figures: Mapping[str, Any]) -> str:
    return f" ± {100 * np.std(list(figures['seeds'].values()), ddof=1):.1f}" if "seeds" in figures else ""


def score_rows(results: Results) -> list[list[str]]:
    """Return a header and a row for each task. Scores are percentages, with their intervals."""
    tasks = results["tasks"]
    figures = [[*t["models"].values(), *t["baselines"].values()] for t in tasks.values()]
    first = next(iter(tasks.values()))
    models = (
        f"{name} ({len(own['seeds'])} seeds)" if "seeds" in own else name for name, own in first["models"].items()
    )
    rows = [["Task", "Score", *models, *first["baselines"]]]
    for (name, task), row in zip(tasks.items(), figures):
        cells = [with_interval(each, "score", lambda value: f"{100 * value:.1f}") + _spread(each) for each in row]
        rows.append([name, task["metric"], *cells])
    means = [f"{100 * fmean(each['score'] for each in column):.1f}" for column in zip(*figures)]
    return rows + [[MEAN, "", *means]] * (len(tasks) > 1)


def robustness_rows(results: Results) -> list[list[str]]:
    """Return a header and a row for each task and model, or nothing if no changes were scored."""

    def cell(figures: Mapping[str, float]) -> str:
        return f"{100 * figures['score']:.1f} ({100 * figures['difference']:+.1f})"

    rows = [
        [name, source, f"{100 * result['score']:.1f}", *(cell(result["robustness"][change]) for change in CHANGES)]
        for name, task in results["tasks"].items()
        for source, result in (*task["models"].items(), *task["baselines"].items())
        if "robustness" in result
    ]
    return [["Task", "Features", "Clean", *CHANGES], *rows] if rows else []


def difference_rows(results: Results) -> list[list[str]]:
    return [["Task", "Paired difference", "Points"]] + [
        [name, f"{each['first']} - {each['second']}", with_interval(each, "difference", lambda x: f"{100 * x:+.1f}")]
        for name, task in results["tasks"].items()
        for each in task["differences"]
    ]


def _markdown_text(text: str) -> str:
    return re.sub(r"([|*\\`<])", r"\\\1", " ".join(text.splitlines()))


def _markdown(rows: list[list[str]]) -> str:
    lines = [" | ".join(map(_markdown_text, row)) for row in rows]
    return "".join(f"| {line} |\n" for line in (lines[0], " | ".join(["---"] * len(rows[0])), *lines[1:]))


def _predictions(outcome: TaskResults) -> str:
    table, results = outcome.table, [*outcome.models.values(), *outcome.baselines.values()]
    rows = [["path", "truth", *outcome.models, *outcome.baselines]] + [
        [table.cells[row].text, table.kind.texts[row], *predicted]
        for row, *predicted in zip(outcome.folds.scored, *(result.predictions for result in results))
    ]
    if table.spans:
        times = [("start", "end"), *(table.span(row) for row in outcome.folds.scored)]
        rows = [[path, *map(str, span), *rest] for (path, *rest), span in zip(rows, times)]
    return csv_text(rows)


def plot(outcomes: Sequence[TaskResults], path: Path) -> None:
    """Plot each task's score by layer."""
    from matplotlib.figure import Figure

    columns = min(3, len(outcomes))
    rows = -(-len(outcomes) // columns)
    figure = Figure(figsize=(2 + 3.4 * columns, 0.8 + 3 * rows), dpi=130, layout="constrained")
    for place, outcome in enumerate(outcomes, start=1):
        axes, lines, names = figure.add_subplot(rows, columns, place), [], [*outcome.models, *outcome.baselines]
        for index, result in enumerate([*outcome.models.values(), *outcome.baselines.values()]):
            if len(result.layers) == 1:
                lines.append(axes.axhline(100 * result.score, color=f"C{index}", linestyle=":"))
            else:
                style = "o-" if index < len(outcome.models) else "s--"
                lines += axes.plot(100 * np.array(result.layers), style, color=f"C{index}", markersize=4)
        axes.set(xlabel="layer (0 is the Transformer's input)", ylabel=f"{outcome.table.kind.metric}, %")
        axes.set_title(outcome.table.task.name, parse_math=False)
        axes.xaxis.get_major_locator().set_params(integer=True)
    for text in figure.legend(lines, names, loc="outside lower center", ncols=2 * columns).get_texts():
        text.set_parse_math(False)
    path.parent.mkdir(parents=True, exist_ok=True)
    with whole_file(path, sync=False) as file:
        figure.savefig(file, format=path.suffix[1:].lower())


def _tables(results: Results) -> dict[str, str]:
    """Return the text of each table file, by its name."""
    parts = [rows for rows in (score_rows(results), robustness_rows(results)) if rows]
    notes = [f"{_markdown_text(note)}\n" for note in corpus_notes(results)]
    return {"table.md": "\n".join([*map(_markdown, parts), *notes]), "table.tex": "\n".join(map(latex_text, parts))}


def _predictions_file(task: str) -> str:
    return f"predictions/{quote(task, safe=' ')}.csv"


def _file_names(tasks: Sequence[str]) -> list[str]:
    """List the files that `save` writes."""
    return [RESULTS, "table.md", "table.tex", PLOT, *map(_predictions_file, tasks)]


def save(outcomes: Sequence[TaskResults], folder: Path) -> None:
    (folder / "predictions").mkdir(parents=True, exist_ok=True)
    write_json(folder / RESULTS, results := as_json(outcomes))
    for name, text in _tables(results).items():
        write_text(folder / name, text)
    for outcome in outcomes:
        write_text(folder / _predictions_file(outcome.table.task.name), _predictions(outcome))
    plot(outcomes, folder / PLOT)


def _subjects(tasks: Sequence[Task], checkpoints: Mapping[str, OpenModel], folder: Path) -> dict[str, list[str]]:
    """Identify a report's models and tasks. A task keeps its identity if its table is moved, or edited in place."""
    subjects = {f"model {name}": run_identities(checkpoint, folder) for name, checkpoint in checkpoints.items()}
    for task in tasks:
        tables = (os.path.relpath(task.table, folder), task.table.is_file() and file_digest(task.table))
        subjects[f"task {task.name} with the {task.probe} probe"] = [
            digest(task.name, task.probe, task.targets, table) for table in tables
        ]
    return subjects


@contextmanager
def _claimed_for_report(folder: Path, tasks: Sequence[Task], checkpoints: Mapping[str, OpenModel]) -> Iterator[Output]:
    record = Provenance(subjects=_subjects(tasks, checkpoints, folder))
    with claimed(folder, "evaluate", lambda old: migration.report_record(old, record, _tables, _file_names)) as output:
        output.require_same(record)
        output.require_own(_file_names([task.name for task in tasks]))
        yield output
        output.publish(record)


@contextmanager
def report_folder(
    folder: Path, tasks: Sequence[Task], checkpoints: Mapping[str, OpenModel], or_next: bool = False
) -> Iterator[Output]:
    """Claim a folder. The new report may replace one whose tasks and models are all among these.

    With `or_next`, `FOLDER.2`, `FOLDER.3` and so on are tried if the folder holds something else.
    """
    with ExitStack() as stack:
        for number in itertools.count(1):
            choice = folder if number == 1 else folder.with_name(f"{folder.name}.{number}")
            try:
                output = stack.enter_context(_claimed_for_report(choice, tasks, checkpoints))
                break
            except Occupied:
                if not or_next:
                    raise
        yield output
