"""`mert export`."""

import argparse

from mert_plugin.checkpoints.sources import read_source
from mert_plugin.config.paths import absolute
from mert_plugin.downstream.export import export
from mert_plugin.downstream.model import stock_model
from mert_plugin.encoders import family_of


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("checkpoint", metavar="CKPT", help="a checkpoint file or a run folder")
    parser.add_argument("out", metavar="OUT_DIR", help="the folder to write")


def run(arguments: argparse.Namespace) -> None:
    checkpoint = read_source(arguments.checkpoint)
    difference = export(checkpoint, absolute(arguments.out))
    print(f"Exported {checkpoint.source} to {arguments.out}. Their outputs differ by {difference:.1e} of their scale.")
    if stock_model(checkpoint):
        print(
            f"Load it with transformers.AutoModel, as its README.md shows, or with mert_plugin.load({arguments.out!r})."
        )
    else:
        lacking = family_of(checkpoint.model, checkpoint.task.sample_rate).beyond_hubert
        print(f"transformers' HubertModel cannot express {lacking}. Load it with mert_plugin.load({arguments.out!r}).")
