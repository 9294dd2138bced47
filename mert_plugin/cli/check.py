"""`mert check`: what training checks at its start, and then every clip."""

import argparse
import dataclasses
import functools
import sys
from dataclasses import dataclass, field

from mert_plugin.config.paths import absolute, encode_path
from mert_plugin.config.presets import find_preset, load_preset
from mert_plugin.config.task import TaskOptions
from mert_plugin.core.commands import table
from mert_plugin.core.errors import EXIT_FAILED, UserError
from mert_plugin.core.parallel import RankInfo, in_threads
from mert_plugin.core.urls import location
from mert_plugin.data.layout import shard_counts

_MOST_SHOWN = 50


def add_arguments(parser: argparse.ArgumentParser) -> None:
    task = load_preset(find_preset("MERT_95M")).config["task"]
    add, default = parser.add_argument, "(default: %(default)s)"
    add("data", metavar="DATA", help="the corpus: a folder or a URL")
    add("--label-dir", metavar="DIR", help="the folder of the labels and dictionaries, if they are not in the corpus")
    add("--labels", metavar="A,B", help="the label sets to check (default: all that are found)")
    add("--label-rate", type=float, default=task["label_rate"], metavar="HZ", help=f"labels in each second {default}")
    add(
        "--sample-rate",
        type=int,
        default=task["sample_rate"],
        metavar="HZ",
        help=f"the rate that the clips must have {default}",
    )
    add(
        "--min-samples",
        type=int,
        default=task["min_sample_size"],
        metavar="N",
        help=f"clips with fewer samples are not trained on {default}",
    )
    add("--quick", action="store_true", help="read each clip's header and end, not all of it")


def run(arguments: argparse.Namespace) -> int:
    options = TaskOptions.of(
        {
            "data": encode_path(location(arguments.data)),
            "label_dir": arguments.label_dir and encode_path(absolute(arguments.label_dir)),
            "label_rate": arguments.label_rate,
            "sample_rate": arguments.sample_rate,
            "min_sample_size": arguments.min_samples,
        }
    )
    options.labels = arguments.labels.strip("[]").split(",") if arguments.labels else []
    findings = check_corpus(options, decode=not arguments.quick)
    rows = [(name, clips, kept, f"{hours:.2f}") for name, (clips, kept, hours) in findings.splits.items()]
    print(table([("Split", "Clips", "Long enough", "Hours"), *rows]))
    print(f"Labels: {', '.join(findings.labels) or 'none; MERT_fast, MuQ, MERT_tiny and MERT_95M_bestrq need none'}")
    for problem in findings.problems[:_MOST_SHOWN]:
        print(f"error: {problem}", file=sys.stderr)
    if findings.problems:
        print(f"Problems: {len(findings.problems)}.", file=sys.stderr)
        return EXIT_FAILED
    print("The corpus can be trained on.")
    return 0


@dataclass
class Findings:
    labels: list[str]
    splits: dict[str, tuple[int, int, float]] = field(default_factory=dict)  # clips, clips kept, hours kept
    problems: list[str] = field(default_factory=list)


def check_corpus(options: TaskOptions, decode: bool) -> Findings:
    """Without `options.labels`, this checks every label set that it finds. With `decode`, it reads whole clips."""
    from tqdm import tqdm

    from mert_plugin.data.corpus import REMOTE_THREADS, open_corpus

    corpus = open_corpus(options)
    names = [name for name in corpus.splits_found() if name.startswith(("train", "valid"))]
    if not options.label_names:
        if not any(map(corpus.labels.found, names)):
            corpus = open_corpus(dataclasses.replace(options, numpy_memmap_label=True))
        labels = list(dict.fromkeys(label for name in names for label in corpus.labels.found(name)))
        corpus = open_corpus(dataclasses.replace(corpus.options, labels=labels))
    findings, counts = Findings(corpus.options.file_labels), shard_counts(names, "train")
    for shards in [0] * ("train" in names or not counts) + counts:
        corpus.require("train", shards, ["valid"], findings.labels)
    threads = max(RankInfo.of({}).threads, REMOTE_THREADS * corpus.is_remote)
    for name in names:
        try:
            split = corpus.split(name)
        except UserError as error:
            findings.problems += [] if str(error) in findings.problems else [str(error)]
            continue
        findings.splits[name] = (len(split.manifest), len(split.rows), split.hours)
        found = in_threads(functools.partial(split.clip_problem, decode=decode), split.rows, threads)
        for problem in filter(None, tqdm(found, name, len(split.rows), unit="clip", delay=2, mininterval=1)):
            findings.problems.append(f"{problem}. Fix the file, or remove its line here and in the label files.")
    return findings
