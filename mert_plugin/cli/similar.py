"""`mert similar`."""

import argparse
import functools
import json
import os
import shlex
import sys

from mert_plugin.config.fields import checked
from mert_plugin.config.paths import absolute
from mert_plugin.core.errors import UserError
from mert_plugin.inference.search import Index, nearest, one_line, query_embedder, write_projector


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("embeddings", metavar="EMBEDDINGS", help="the --out folder of `mert embed`")
    add(
        "queries",
        nargs="*",
        metavar="QUERY",
        help="audio files, in the collection or not; with neither these nor --duplicates, the files for "
        "TensorBoard's projector are written",
    )
    add("--top", type=int, default=10, metavar="N", help="how many tracks to list for a query (default: %(default)s)")
    add("--duplicates", action="store_true", help="list the groups of copies: re-encoded, quieter or trimmed")
    add("--projector", metavar="DIR", help="where to write the projector's files (default: EMBEDDINGS/projector)")
    add("--layer", type=int, metavar="N", help="the layer to compare (default: the one a sixth of the way up)")
    add("--model", metavar="MODEL", help="the model that made the embeddings, if it is no longer where it was")
    add("--json", action="store_true", help="print the results as JSON")


def _check(arguments: argparse.Namespace) -> None:
    checked("--top", arguments.top, int, least=1)
    if arguments.queries and arguments.duplicates:
        raise UserError("--duplicates searches the whole collection. Give either that or a QUERY.")
    if not absolute(arguments.embeddings).is_dir():
        raise UserError(f"{arguments.embeddings} is not a folder. Give the --out folder of `mert embed` first.")
    for query in arguments.queries:
        if not absolute(query).is_file():
            raise UserError(f"{query} is not a file. Give audio files as the queries.")


def _print_neighbours(index: Index, arguments: argparse.Namespace) -> None:
    embedder = functools.cache(lambda: query_embedder(index, arguments.model))
    if arguments.model:
        embedder()  # so that a wrong model is refused even if no query needs it
    queries = list(dict.fromkeys(arguments.queries))
    found = dict(zip(queries, nearest(index, [absolute(query) for query in queries], arguments.top, embedder)))
    if arguments.json:
        print(json.dumps({query: [each._asdict() for each in tracks] for query, tracks in found.items()}, indent=1))
        return
    for query, tracks in found.items():
        print(one_line(query), *(f"  {each.score:6.3f}  {one_line(each.path)}" for each in tracks), sep="\n")


def _print_duplicates(index: Index, as_json: bool) -> None:
    from mert_plugin.inference.duplicates import duplicates  # imports SciPy

    groups = duplicates(index)
    if as_json:
        print(json.dumps(groups, indent=1))
        return
    for group in groups:
        print(*map(one_line, group), sep="\n", end="\n\n")
    print(f"Groups of copies among {len(index)} tracks: {len(groups)}.", file=sys.stderr)


def _write_projector(index: Index, folder: str) -> None:
    count, command = write_projector(index, absolute(folder)), shlex.join(["tensorboard", f"--logdir={folder}"])
    print(f"Wrote {count} of {len(index)} tracks for the projector. To see them, run: {command}", file=sys.stderr)


def run(arguments: argparse.Namespace) -> None:
    _check(arguments)
    index = Index(absolute(arguments.embeddings), arguments.layer)
    if arguments.projector or not (arguments.queries or arguments.duplicates):
        _write_projector(index, arguments.projector or os.path.join(arguments.embeddings, "projector"))
    if arguments.duplicates:
        _print_duplicates(index, arguments.json)
    else:
        _print_neighbours(index, arguments)
