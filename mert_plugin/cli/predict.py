"""`mert predict`."""

import argparse
import shlex
import sys

from mert_plugin.cli.flags import add_precision
from mert_plugin.config.paths import absolute
from mert_plugin.core.errors import EXIT_FAILED
from mert_plugin.core.outputs import claimed
from mert_plugin.core.processes import keep_freed_memory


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
    from mert_plugin.cli.embed import reported
    from mert_plugin.encoders.checkpoints.sources import read_source
    from mert_plugin.inference.answers import AnswerFile
    from mert_plugin.inference.migration import predictions_record
    from mert_plugin.inference.results import output_names

    keep_freed_memory()
    out, files = absolute(arguments.out), list(output_names([absolute(path) for path in arguments.audio]))
    checkpoint = read_source(arguments.model)
    with claimed(out, "predict", predictions_record, is_file=True) as output:
        answers = AnswerFile(output, checkpoint, files, arguments.plot, arguments.precision)
        try:
            failed = sum(bool(audio.error) for audio in reported(answers.update(), "Predicting", len(files), delay=2))
        except KeyboardInterrupt:
            kept = f"The predictions so far are in {arguments.out}."
            print(f"\nStopped. {kept} The same command continues.", file=sys.stderr)
            raise
        finally:
            answers.save()
    done = len(files) - failed
    earlier = f" It keeps {len(answers.rows) - done} earlier ones." if len(answers.rows) > done else ""
    print(f"Wrote predictions for {done} of {len(files)} files to {arguments.out}.{earlier}")
    return EXIT_FAILED if failed else 0
