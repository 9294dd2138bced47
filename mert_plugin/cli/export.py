"""`mert export`."""

import argparse

from mert_plugin.config.paths import absolute
from mert_plugin.core.errors import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("checkpoint", metavar="CKPT", help="a checkpoint file or a run folder")
    parser.add_argument("out", metavar="OUT_DIR", help="the folder to write")
    parser.add_argument(
        "--with-heads",
        action="store_true",
        help="include the heads and teachers, so that others can continue pretraining",
    )
    parser.add_argument(
        "--onnx",
        action="store_true",
        help="also write OUT_DIR/model.onnx: one graph from the waveform to features and a fine-tuned model's answers",
    )
    parser.add_argument("--ema", action="store_true", help="export the EMA weights of a run with ema.store_ema")


def run(arguments: argparse.Namespace) -> None:
    from mert_plugin.encoders import family_of
    from mert_plugin.encoders.checkpoints.format import TARGET
    from mert_plugin.encoders.checkpoints.sources import read_source
    from mert_plugin.inference.export.job import export
    from mert_plugin.inference.export.onnx_graph import ONNX_FILE
    from mert_plugin.inference.export.remote_code import is_built_in

    checkpoint = read_source(arguments.checkpoint)
    if arguments.ema and not checkpoint.run_state.get("average"):
        raise UserError(f"{checkpoint.source} holds no averaged weights. Leave out --ema, or train with ema.store_ema.")
    checkpoint.weights |= checkpoint.run_state["average"] if arguments.ema else {}
    difference, onnx_difference = export(checkpoint, absolute(arguments.out), arguments.with_heads, arguments.onnx)
    print(f"Exported {checkpoint.source} to {arguments.out}. Their outputs differ by {difference:.1e} (relative).")
    if onnx_difference is not None:
        print(f"In onnxruntime, the outputs of its {ONNX_FILE} differ by {onnx_difference:.1e} (relative).")
    if TARGET in checkpoint.task_state:
        print(f"Predict with `mert predict` or mert_plugin.load({arguments.out!r}).predict, as its README.md shows.")
    elif is_built_in(family_of(checkpoint.model, checkpoint.task.sample_rate)):
        print(f"Load it with transformers, as its README.md shows, or with mert_plugin.load({arguments.out!r}).")
    else:
        print(f"transformers does not know an encoder of your own. Load it with mert_plugin.load({arguments.out!r}).")
