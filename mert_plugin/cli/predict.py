"""`mert predict`."""

import argparse
import csv
import io
import os
import sys

from tqdm import tqdm

from mert_plugin.checkpoints.sources import read_source
from mert_plugin.config.paths import absolute
from mert_plugin.downstream.outputs import output_names
from mert_plugin.downstream.predict import Predictor
from mert_plugin.errors import EXIT_FAILED, UserError
from mert_plugin.files import as_cell, write_text
from mert_plugin.prepare.decode import Damage, DecodeError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="DIR", help="the folder of `mert finetune`, or its export")
    add("audio", nargs="+", metavar="AUDIO", help="files or folders")
    add("--out", required=True, metavar="FILE.csv", help="gets a row for each file")


def run(arguments: argparse.Namespace) -> int:
    out, files = absolute(arguments.out), list(output_names([absolute(path) for path in arguments.audio]))
    predictor = Predictor(read_source(arguments.model))

    def line(cells: list[str]) -> str:
        csv.writer(text := io.StringIO(), lineterminator="\n").writerow(map(as_cell, cells))
        return text.getvalue()

    lines = [line(["path", *predictor.columns])]
    if out.exists() and not (
        (out.is_file() and out.read_bytes().startswith(lines[0].encode())) or not out.stat().st_size
    ):
        raise UserError(f"{out} holds something other than this model's predictions. Give another --out.")
    out.parent.mkdir(parents=True, exist_ok=True)
    for audio in tqdm(files, "Predicting", unit="file", delay=2, mininterval=1):
        try:
            answers = predictor(audio, damage := Damage())
        except DecodeError as error:
            tqdm.write(f"error: {audio} is {error}. It was left out.", file=sys.stderr)
            continue
        if str(damage):
            tqdm.write(f"warning: {audio} is {damage}.", file=sys.stderr)
        name = audio.relative_to(out.parent) if audio.is_relative_to(out.parent) else audio
        lines.append(line([os.fspath(name), *predictor.cells(answers)]))
    write_text(out, "".join(lines))
    print(f"Wrote the answers for {len(lines) - 1} of {len(files)} files to {arguments.out}.")
    return EXIT_FAILED if len(lines) <= len(files) else 0
