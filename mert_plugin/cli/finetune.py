"""`mert finetune`."""

import argparse
import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from mert_plugin.cli.flags import add_annotation, add_encoding
from mert_plugin.cli.predict import how_to_predict
from mert_plugin.config.fields import checked
from mert_plugin.config.paths import absolute
from mert_plugin.core.commands import table
from mert_plugin.core.errors import UserError
from mert_plugin.core.outputs import claimed
from mert_plugin.evaluation.suites import KINDS, Task
from mert_plugin.launch.launcher import launch

_SLIGHT_LOSS = 0.02


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("checkpoint", metavar="CKPT", help="a checkpoint, a run folder, or a Hugging Face folder or hub name")
    add(
        "labels",
        metavar="LABELS.csv|FOLDER",
        help="a `path` column, the target, and optionally `split` or `group`; or a folder of class folders",
    )
    add("overrides", nargs="*", metavar="key=value", help="trainer overrides, such as optimization.max_update=3000")
    add(
        "--target",
        action="append",
        metavar="COLUMN",
        help="the column to predict; repeat it for several tags or numbers. For a folder, it names the classes' column "
        "in the predictions (default: class)",
    )
    add(
        "--kind", choices=KINDS, help="the kind of target (default: class, tags or regression, inferred from the cells)"
    )
    add(
        "--group", metavar="COLUMN", help="rows with the same value in this column stay in one split (default: `group`)"
    )
    add_encoding(parser)
    add_annotation(parser)
    add(
        "--layers",
        default="all",
        metavar="N|all",
        help="how many top layers to train; 0 trains only the head (default: all)",
    )
    add("--lora", type=int, metavar="RANK", help="train only a change of this rank to those layers, which saves memory")
    add("--dry-run", action="store_true", help="print the plan, with its memory, and change nothing")
    add("--out", required=True, metavar="DIR", help="the run folder; the same command continues it")
    add("--nproc-per-node", type=int, metavar="N", help="processes, one for each GPU (default: 1)")
    add("--json", action="store_true", help="print the result as JSON, and the log on stderr")


@contextmanager
def _output_on_stderr() -> Iterator[None]:
    """Redirect stdout to stderr at the file descriptor, so that it covers the workers too."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)


def run(arguments: argparse.Namespace) -> int:
    if not arguments.target and not absolute(arguments.labels).is_dir():
        raise UserError(f"Name the column of {arguments.labels} to predict, with --target COLUMN.")
    targets = tuple(dict.fromkeys(arguments.target or ["class"]))
    if len(targets) > 1 and arguments.kind not in ("tags", "regression"):
        raise UserError("Several --target columns need --kind tags or --kind regression.")
    if arguments.layers != "all" and not (arguments.layers.isascii() and arguments.layers.isdecimal()):
        raise UserError(f"--layers {arguments.layers} must be all, or a number of layers from 0.")
    if arguments.checkpoint.lower().endswith((".csv", ".tsv")):
        raise UserError(f"{arguments.checkpoint} is a table. Give the model first, then the table.")
    if arguments.lora is not None and checked("--lora", arguments.lora, int, 1, 1024) and arguments.layers == "0":
        raise UserError("--layers 0 trains no layer, so --lora would change none. Leave out one of them.")
    if arguments.dry_run and arguments.json:
        raise UserError("--json prints the result of a fine-tuning, which a dry run does not have. Leave it out.")

    from mert_plugin.evaluation.report import NO_INTERVALS, with_interval
    from mert_plugin.evaluation.table import read_table
    from mert_plugin.inference.migration import finetuning_record
    from mert_plugin.launch.finetuning import Finetuning, FinetuningSettings, Trained, dry_run

    name = targets[0] if len(targets) == 1 else arguments.kind
    options = {name: getattr(arguments, name) for name in ("kind", "group", "encoding", "annotation")}
    task = Task(name, absolute(arguments.labels), targets, **options)
    settings = FinetuningSettings(
        *(arguments.checkpoint, absolute(arguments.out)),
        Trained(int(arguments.layers.replace("all", "-1")), arguments.lora or 0),
        arguments.nproc_per_node,
        arguments.user_dir and absolute(arguments.user_dir),
        arguments.overrides,
    )
    if arguments.dry_run:
        print(dry_run(settings, read_table(task)))
        return 0
    with claimed(settings.folder, "finetune", finetuning_record) as output:
        job = Finetuning(settings, read_table(task), output)
        with _output_on_stderr() if arguments.json else nullcontext():
            if status := launch(job.plan()):
                return status
        result = job.result()
    if arguments.json:
        print(json.dumps(result, indent=1))
        return 0
    rows = {"Fine-tuned": result, "Frozen probe": result["frozen_probe"], "Gain": result["gain"]}
    print(
        "\n{target}: {metric} on {held_out_rows} held-out rows, ".format(**result)
        + (NO_INTERVALS if result["low"] is None else "with 95% intervals")
    )
    print(table([(title, with_interval(row, "score", "{:.1%}".format)) for title, row in rows.items()]))
    if result["gain"]["score"] < -_SLIGHT_LOSS:
        print(
            "\nFine-tuning scored below a probe of the frozen model, so do not rely on it yet. Give a higher "
            "optimization.max_update; or train fewer --layers, with another --out."
        )
        return 0
    print(how_to_predict(arguments.out))
    return 0
