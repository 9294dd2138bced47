"""`mert embed`."""

import argparse
import itertools
import sys
from collections.abc import Iterator
from contextlib import closing

from mert_plugin.cli.flags import add_model, add_precision
from mert_plugin.config.fields import checked, parse_numbers
from mert_plugin.config.model import OVERLAP_SECONDS, WINDOW_SECONDS
from mert_plugin.config.paths import absolute
from mert_plugin.core.errors import EXIT_FAILED
from mert_plugin.core.parallel import RankInfo
from mert_plugin.core.processes import keep_freed_memory
from mert_plugin.inference.results import output_names, wait_for_torchrun_ranks
from mert_plugin.inference.update import EmbedRequest, Outcome, Update


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add_model(parser)
    add("audio", nargs="+", metavar="AUDIO", help="files or folders")
    add("--out", required=True, metavar="DIR", help="folder for one .npy per audio file: [layers, frames, width]")
    layers = "the layers to write; 0 is the Transformer's input, -1 its output (default: all)"
    add("--layers", default="all", metavar="A,B", help=layers)
    pooling = parser.add_mutually_exclusive_group().add_argument
    pooling("--pool", action="store_true", help="take the mean over time: [layers, width]")
    pooling(
        "--pool-seconds", type=float, metavar="S", help="take the mean of every S seconds: [layers, windows, width]"
    )
    add("--dtype", choices=("float32", "float16"), default="float32", help="of the files (default: %(default)s)")
    add_precision(parser)
    add(
        "--window",
        type=float,
        default=WINDOW_SECONDS,
        metavar="SECONDS",
        help="window length for long audio (default: %(default)s)",
    )
    add(
        "--overlap",
        type=float,
        default=OVERLAP_SECONDS,
        metavar="SECONDS",
        help="overlap between windows (default: %(default)s)",
    )


def _reported(update: Update, outcomes: Iterator[Outcome], share: RankInfo, doing: str) -> Iterator[Outcome]:
    """Show the progress, and name each damaged or unreadable file."""
    if (first := next(outcomes, None)) is None:
        return
    from tqdm import tqdm

    every = itertools.chain([first], outcomes)
    for each in tqdm(every, doing, len(update.outdated), unit="file", mininterval=1, disable=share.local_rank > 0):
        if each.error:
            tqdm.write(f"error: {each.audio} is {each.error}. It was left out.", file=sys.stderr)
        elif each.damage:
            tqdm.write(f"warning: {each.audio} is {each.damage}.", file=sys.stderr)
        yield each


def run(arguments: argparse.Namespace) -> int:
    layers, share = None, RankInfo.of()
    if arguments.layers != "all":
        layers = [checked("--layers", n, int) for n in parse_numbers("--layers", f"[{arguments.layers},]")]
    request = EmbedRequest(
        *(arguments.checkpoint, layers, arguments.pool, arguments.window, arguments.overlap, share.local_rank),
        *(arguments.precision, arguments.dtype, arguments.pool_seconds),
    )
    return update_folder(arguments, request, share, "Embedding")


def update_folder(arguments: argparse.Namespace, request: EmbedRequest, share: RankInfo, doing: str) -> int:
    """Bring `--out` up to date with the audio, and return the exit status."""
    names = output_names(inputs := [absolute(path) for path in arguments.audio])
    keep_freed_memory()
    update, computed, failed = Update(absolute(arguments.out), request, names, share), 0, 0
    with closing(update.run(inputs)) as outcomes:
        for outcome in _reported(update, outcomes, share, doing):
            computed, failed = computed + outcome.is_computed, failed + bool(outcome.error)
    done, rank = update.files - failed, f"Rank {share.rank} of {share.ranks}: " * (share.ranks > 1)
    print(
        f"{rank}Wrote {done} of {update.files} files to {arguments.out}: "
        f"{computed} computed, {done - computed} reused.",
        flush=True,
    )
    wait_for_torchrun_ranks()
    return EXIT_FAILED if failed else 0
