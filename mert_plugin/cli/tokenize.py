"""`mert tokenize`."""

import argparse

from mert_plugin.cli.embed import update_folder
from mert_plugin.cli.flags import add_model, add_precision
from mert_plugin.config.fields import checked
from mert_plugin.config.paths import absolute


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add_model(parser)
    add("audio", nargs="+", metavar="AUDIO", help="files or folders")
    add(
        "--out",
        required=True,
        metavar="DIR",
        help="folder for the tokenizer and one .npy per file: [codebooks, frames]",
    )
    add("--layer", type=int, metavar="N", help="the layer to quantise (default: two thirds of the way up)")
    add("--codebooks", type=int, metavar="K", help="the number of residual codebooks (default: 8)")
    add("--size", type=int, metavar="N", help="the number of codes in each codebook (default: 1024)")
    add("--tokenizer", metavar="DIR", help="use the tokenizer in an earlier --out folder, and fit none")
    add_precision(parser)


def run(arguments: argparse.Namespace) -> int:
    from mert_plugin.inference.tokens import TokenRequest

    for flag, least, most in (("codebooks", 1, 64), ("size", 2, 2**15)):
        if (value := getattr(arguments, flag)) is not None:
            checked(f"--{flag}", value, int, least, most)
    request = TokenRequest(
        arguments.checkpoint,
        None if arguments.layer is None else [arguments.layer],
        precision=arguments.precision,
        codebooks=arguments.codebooks,
        size=arguments.size,
        given=arguments.tokenizer and absolute(arguments.tokenizer),
    )
    return update_folder(arguments, request, "Tokenizing")
