"""`mert predict`."""

import argparse
import shlex
import sys

from mert_plugin.cli.flags import add_precision
from mert_plugin.config.paths import absolute
from mert_plugin.core.errors import EXIT_FAILED


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="DIR", help="the --out folder of `mert finetune` or `mert probe`, or its export")
    add("audio", nargs="+", metavar="AUDIO", help="files or folders")
    add(
        "--out",
        required=True,
        metavar="FILE.csv",
        help="CSV with a row for each audio file; the same command continues it. Beats and segments go into the folder "
        "FILE_files beside it",
    )
    add("--plot", action="store_true", help="also draw each prediction over its spectrogram, as a PNG in FILE_files")
    add_precision(parser)


def how_to_predict(model: str) -> str:
    return f"\nTo predict:\n  {shlex.join(['mert', 'predict', model, 'AUDIO', '--out', 'answers.csv'])}"


def run(arguments: argparse.Namespace) -> int:
    from tqdm import tqdm

    from mert_plugin.core.outputs import claimed
    from mert_plugin.core.processes import keep_freed_memory
    from mert_plugin.dsp.decoding import DecodeError
    from mert_plugin.encoders.checkpoints.sources import read_source
    from mert_plugin.inference.answers import AnswerFile
    from mert_plugin.inference.results import output_names

    keep_freed_memory()
    out, files = absolute(arguments.out), list(output_names([absolute(path) for path in arguments.audio]))
    checkpoint, failed = read_source(arguments.model), 0
    with claimed(out, "predict", is_file=True) as output:
        answers = AnswerFile(output, checkpoint, files, arguments.plot, arguments.precision)
        try:
            for audio, fault in tqdm(
                answers.answer(files), "Predicting", len(files), unit="file", delay=2, mininterval=1
            ):
                if isinstance(fault, DecodeError):
                    failed += 1
                    tqdm.write(f"error: {audio} is {fault}. It was left out.", file=sys.stderr)
                elif str(fault):
                    tqdm.write(f"warning: {audio} is {fault}.", file=sys.stderr)
        except KeyboardInterrupt:
            print(
                f"\nStopped. The predictions so far are in {arguments.out}. The same command continues.",
                file=sys.stderr,
            )
            raise
        finally:
            answers.save()
    done = len(files) - failed
    earlier = f" It keeps {len(answers.rows) - done} earlier ones." if len(answers.rows) > done else ""
    print(f"Wrote predictions for {done} of {len(files)} files to {arguments.out}.{earlier}")
    return EXIT_FAILED if failed else 0
