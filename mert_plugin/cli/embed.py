"""`mert embed`."""

import argparse
import itertools
import sys
from collections.abc import Iterator
from contextlib import closing
from typing import Any

from mert_plugin.cli.flags import add_model, add_precision
from mert_plugin.config.fields import checked, parse_numbers
from mert_plugin.config.model import OVERLAP_SECONDS, WINDOW_SECONDS
from mert_plugin.config.paths import absolute
from mert_plugin.core.errors import EXIT_FAILED
from mert_plugin.core.parallel import RankInfo
from mert_plugin.core.processes import keep_freed_memory
from mert_plugin.inference.results import AudioFile, output_names
from mert_plugin.inference.update import EmbedRequest, FolderUpdate, wait_for_torchrun_ranks


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add_model(parser)
    add("audio", nargs="+", metavar="AUDIO", help="files or folders")
    add("--out", required=True, metavar="DIR", help="folder for one .npy per audio file: [layers, frames, width]")
    layers = "the layers to write; 0 is the Transformer's input, -1 its output (default: all)"
    add("--layers", default="all", metavar="A,B", help=layers)
    pooling = parser.add_mutually_exclusive_group().add_argument
    pooling("--pool", action="store_true", help="take the mean over time: [layers, width]")
    stretches = "take the mean of every S seconds: [layers, windows, width]"
    pooling("--pool-seconds", type=float, metavar="S", help=stretches)
    add("--dtype", choices=("float32", "float16"), default="float32", help="of the files (default: %(default)s)")
    add_precision(parser)
    for flag, default, meaning in (
        ("--window", WINDOW_SECONDS, "window length for long audio"),
        ("--overlap", OVERLAP_SECONDS, "overlap between windows"),
    ):
        add(flag, type=float, default=default, metavar="SECONDS", help=f"{meaning} (default: %(default)s)")


def run(arguments: argparse.Namespace) -> int:
    layers = None
    if arguments.layers != "all":
        layers = [checked("--layers", n, int) for n in parse_numbers("--layers", f"[{arguments.layers},]")]
    request = EmbedRequest(
        arguments.checkpoint,
        layers,
        arguments.pool,
        arguments.window,
        arguments.overlap,
        precision=arguments.precision,
        dtype=arguments.dtype,
        pool_seconds=arguments.pool_seconds,
    )
    return update_folder(arguments, request, "Embedding")


def reported(files: Iterator[AudioFile], doing: str, total: int, **style: Any) -> Iterator[AudioFile]:
    """Show the progress, and name each damaged or unreadable file."""
    from tqdm import tqdm

    for audio in tqdm(files, doing, total, unit="file", mininterval=1, **style):
        if audio.complaint:
            tqdm.write(audio.complaint, file=sys.stderr)
        yield audio


def update_folder(arguments: argparse.Namespace, request: EmbedRequest, doing: str) -> int:
    """Bring `--out` up to date with the audio, and return the exit status."""
    own, names = RankInfo.of(), output_names(inputs := [absolute(path) for path in arguments.audio])
    keep_freed_memory()
    update, computed, failed = FolderUpdate(absolute(arguments.out), request, names, own), 0, 0
    with closing(update.run(inputs)) as files:
        if first := next(files, None):  # only now is the total known
            every = itertools.chain([first], files)
            for audio in reported(every, doing, len(update.outdated), disable=own.local_rank > 0):
                computed, failed = computed + audio.is_computed, failed + bool(audio.error)
    done, rank = update.files - failed, f"Rank {own.rank} of {own.ranks}: " * (own.ranks > 1)
    print(
        f"{rank}Wrote {done} of {update.files} files to {arguments.out}: "
        f"{computed} computed, {done - computed} reused.",
        flush=True,
    )
    wait_for_torchrun_ranks()
    return EXIT_FAILED if failed else 0
