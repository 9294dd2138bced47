"""`mert merge`."""

import argparse
import math

from mert_plugin.config.fields import parse_numbers
from mert_plugin.config.paths import absolute
from mert_plugin.core.errors import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("models", nargs="+", metavar="CKPT", help="two or more checkpoints, run folders, exports or hub names")
    add("--out", required=True, metavar="DIR", help="the folder for the merged model, which is an export")
    add("--weights", nargs="+", metavar="W,W", help="how much each model counts (default: all equally)")


def run(arguments: argparse.Namespace) -> None:
    from mert_plugin.encoders.checkpoints.sources import read_source
    from mert_plugin.inference.export.job import export, merged

    count, out = len(arguments.models), absolute(arguments.out)
    weights = parse_numbers("--weights", f"[{','.join(arguments.weights)}]") if arguments.weights else [1] * count
    if count < 2 or len(weights) != count or not all(0 < weight < math.inf for weight in weights):
        raise UserError("Give at least two models, and with --weights one number above 0 for each.")
    models, shares = list(map(read_source, arguments.models)), [weight / sum(weights) for weight in weights]
    if any(absolute(model.source).resolve() == out.resolve() for model in models):
        raise UserError(f"{out} is one of the models, and would be overwritten. Give another --out.")
    export(merged(models, shares), out)
    parts = ", ".join(f"{share:.0%} of {name}" for share, name in zip(shares, arguments.models))
    print(f"Wrote {parts} to {arguments.out}.")
