"""The arguments that several commands share."""

import argparse

from mert_plugin.core.devices import PRECISIONS


def add_model(parser: argparse.ArgumentParser) -> None:
    kinds = "a checkpoint, a run folder, a Hugging Face folder or hub name, or an .onnx file"
    parser.add_argument("checkpoint", metavar="MODEL", help=kinds)


def add_precision(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--precision",
        choices=PRECISIONS,
        help="of the model's matrix products; int8 runs on the CPU (default: fp32 on a CPU, half precision on a GPU)",
    )


def add_annotation(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--annotation",
        metavar="NAME",
        help="which column of the annotation files to read, or which annotation of JAMS files",
    )


def add_encoding(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--encoding", metavar="NAME", help="the table's encoding if it is not Unicode, such as cp1250, shift_jis or gbk"
    )
