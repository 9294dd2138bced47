"""`mert probe`."""

import argparse
import json
import re
from pathlib import Path

from mert_plugin.checkpoints.sources import read_source
from mert_plugin.cli.table import table
from mert_plugin.config.paths import absolute
from mert_plugin.downstream.label_table import read_examples
from mert_plugin.downstream.probe import plot, probe
from mert_plugin.errors import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("checkpoint", metavar="CKPT", help="a checkpoint, a run folder, or a Hugging Face folder or hub name")
    add("labels", metavar="LABELS.csv", help="a `path` column, the target, and optionally `split` or `group`")
    add("--target", required=True, metavar="COLUMN", help="the column to predict")
    add("--plot", type=Path, metavar="FILE", help="the plot by layer (default: probe_COLUMN.png; none with --json)")
    add("--json", action="store_true", help="print the result as JSON")


def run(arguments: argparse.Namespace) -> None:
    if arguments.plot and arguments.plot.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise UserError(f"--plot {arguments.plot} must end in .png, .svg or .pdf.")
    if arguments.checkpoint.lower().endswith((".csv", ".tsv")):
        raise UserError(f"{arguments.checkpoint} is a table. Give the model first, then the table.")
    examples = read_examples(absolute(arguments.labels), arguments.target)
    result = {"target": arguments.target, **probe(read_source(arguments.checkpoint), examples)}
    picture = arguments.plot
    if arguments.json:
        print(json.dumps(result, indent=1))
    else:
        picture = picture or Path("probe_" + re.sub(r"\W+", "_", arguments.target) + ".png")
        layers = [
            (n, f"{a:.1%}", f"{b:.1%}") for n, (a, b) in enumerate(zip(result["layers"], result["untrained_layers"]))
        ]
        titles = {
            "accuracy": f"Model (layer {result['best_layer']}, chosen without the test rows)",
            "untrained": "The same model, untrained",
            "logmel": "Mean log-mel features",
            "majority": "The commonest class",
        }
        print(f"{arguments.target}: {result['examples']} examples, {result['classes']} classes, {result['protocol']}\n")
        print(table([("Layer", "Model", "Untrained"), *layers]) + "\n")
        print(table([(title, f"{result[key]:.1%}") for key, title in titles.items()]) + f"\n\nPlot: {picture}")
    if picture:
        plot(result, arguments.target, picture)
