"""`mert presets`."""

import argparse

from mert_plugin.config.presets import ORIGINAL_PREFIX, preset_names
from mert_plugin.core.commands import table
from mert_plugin.launch.plan import Request, make_plan


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """`mert presets` takes no arguments."""


def run(arguments: argparse.Namespace) -> None:
    rows: list[tuple[object, ...]] = [
        ("Preset", "Nodes × processes", "Layers × width", "max_tokens", "update_freq", "Labels")
    ]
    for name in preset_names():
        plan = make_plan(Request(name), {}, for_this_machine=False)
        model, labels = plan.run.model, plan.run.task.label_names
        rows.append(
            (
                name,
                f"{plan.topology.nnodes} × {plan.topology.nproc_per_node}",
                f"{model.encoder_layers} × {model.encoder_embed_dim}",
                f"{plan.run.dataset.max_tokens:,}",
                plan.update_freq,
                labels[0] if len(labels) == 1 else f"{labels[0]} … {labels[-1]}",
            )
        )
    print(f"{table(rows)}\n\nThe original names work too, with {ORIGINAL_PREFIX} in place of MERT_.")
