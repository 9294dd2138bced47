"""`mert probe`: `mert evaluate` for one column and one model."""

import argparse
import json
import re
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mert_plugin.cli.evaluate import add_shared_arguments
from mert_plugin.cli.flags import add_annotation, add_model
from mert_plugin.cli.predict import how_to_predict
from mert_plugin.config.paths import absolute
from mert_plugin.core.commands import table
from mert_plugin.core.errors import UserError
from mert_plugin.evaluation.suites import KINDS, PROBES, Task

if TYPE_CHECKING:
    from mert_plugin.evaluation.run import TaskResults


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add_model(parser)
    add("labels", metavar="LABELS.csv", help="a `path` column, the target, and optionally `split` or `group`")
    add("--target", required=True, metavar="COLUMN", help="the column to predict")
    add(
        "--kind", choices=KINDS, help="the kind of target (default: class, regression or tags, inferred from the cells)"
    )
    add("--probe", choices=PROBES, default="linear", help="the probe to fit (default: %(default)s)")
    add(
        "--plot",
        type=Path,
        metavar="FILE",
        help="the file for the plot of scores by layer (default: probe_COLUMN.png; none with --json)",
    )
    add("--out", metavar="DIR", help="also save the encoder with its fitted probe, as a model for `mert predict`")
    add_annotation(parser)
    add_shared_arguments(parser)


def _figures(outcome: "TaskResults") -> dict[str, Any]:
    from mert_plugin.evaluation import report
    from mert_plugin.evaluation.run import UNTRAINED

    ((model_name, model),), kind, folds = outcome.models.items(), outcome.table.kind, outcome.folds
    figures = {
        "target": outcome.table.task.name,
        "kind": kind.name,
        "metric": kind.metric,
        **dict(zip(("score", "low", "high"), (model.score, *model.interval))),
        **model.extras,
        **{name: result.score for name, result in outcome.baselines.items()},
        "best_layer": model.layer,
        "layers": model.layers,
        "untrained_layers": outcome.baselines[UNTRAINED].layers if UNTRAINED in outcome.baselines else [],
        "examples": outcome.rows_used,
        "scored_rows": len(folds.scored),
        "copies": report.copies(outcome),
        "in_corpus": report.in_corpus(outcome, model_name),
        "protocol": folds.description,
    }
    if kind.name != "class":
        return figures
    commonest = [(Counter(kind.texts[row] for row in fit).most_common(1)[0][0], rows) for fit, rows in folds.outer]
    hits = sum(kind.texts[row] == guess for guess, rows in commonest for row in rows)
    return figures | {"accuracy": model.score, "majority": hits / len(folds.scored), "classes": len(kind.outputs)}


def _show(outcome: "TaskResults", result: dict[str, Any], picture: Path) -> None:
    from mert_plugin.evaluation import report
    from mert_plugin.evaluation.run import UNTRAINED

    columns = {"Model": result["layers"], "Untrained": result["untrained_layers"]}
    columns = {title: [f"{score:.1%}" for score in scores] for title, scores in columns.items() if scores}
    titles = {
        "score": f"Model (layer {result['best_layer']}, chosen without the test rows)",
        UNTRAINED: "The same model, untrained",
        "logmel": "Log-mel features",
        "cqt": "CQT features",
        "majority": "The commonest class",
    }
    print("{target}: {examples} examples of the kind {kind}, by {metric}, {protocol}\n".format(**result))
    print(table([("Layer", *columns), *zip(range(len(result["layers"])), *columns.values())]) + "\n")
    print(table([(title, f"{result[key]:.1%}") for key, title in titles.items() if key in result]))
    said = "The model's 95% interval is {low:.1%} to {high:.1%}"
    said = f"These scores are {report.NO_INTERVALS}" if result["low"] is None else said.format(**result)
    print(f"\n{said}. Plot: {picture}")
    for note in report.corpus_notes(report.as_json([outcome])):
        print(note)


def run(arguments: argparse.Namespace) -> None:
    if arguments.plot and arguments.plot.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise UserError(f"--plot {arguments.plot} must end in .png, .svg or .pdf.")
    if arguments.checkpoint.lower().endswith((".csv", ".tsv")):
        raise UserError(f"{arguments.checkpoint} is a table. Give the model first, then the table.")
    target, options = arguments.target, {name: getattr(arguments, name) for name in ("probe", "encoding", "annotation")}
    task = Task(target, absolute(arguments.labels), (target,), arguments.kind, **options)

    from mert_plugin.encoders.loading import open_model
    from mert_plugin.evaluation import report
    from mert_plugin.evaluation.run import evaluate
    from mert_plugin.evaluation.supervised import require_saveable, with_probe
    from mert_plugin.inference.export.job import export

    model = open_model(arguments.checkpoint)
    encoder = require_saveable(model) if arguments.out else None
    found = evaluate([task], {arguments.checkpoint: model}, arguments.corpus, precision=arguments.precision)
    (outcome,) = found.outcomes
    result, picture = _figures(outcome), arguments.plot
    if arguments.json:
        print(json.dumps(result, indent=1))
    else:
        picture = picture or Path("probe_" + re.sub(r"\W+", "_", arguments.target) + ".png")
        _show(outcome, result, picture)
    if picture:
        report.plot([outcome], picture)
    if encoder:
        probe = found.evaluation.final_probe(outcome, found.models[0])
        export(with_probe(encoder, outcome, *probe), absolute(arguments.out))
        if not arguments.json:
            print(how_to_predict(arguments.out))
