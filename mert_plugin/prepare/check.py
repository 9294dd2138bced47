"""The full check of a corpus: what training checks at its start, and then every clip."""

import dataclasses
from dataclasses import dataclass, field

import numpy as np
from tqdm import tqdm

from mert_plugin.config.task import TaskOptions
from mert_plugin.core.errors import UserError
from mert_plugin.core.parallel import RankInfo, in_threads
from mert_plugin.data.corpus import REMOTE_THREADS, Split, open_corpus
from mert_plugin.data.layout import shard_counts
from mert_plugin.dsp.clips import ClipError

_DECODED_SAMPLES = 1 << 22


@dataclass
class Findings:
    labels: list[str]
    splits: dict[str, tuple[int, int, float]] = field(default_factory=dict)  # clips, clips kept, hours kept
    problems: list[str] = field(default_factory=list)


def check_corpus(options: TaskOptions, decode: bool) -> Findings:
    """Without `options.labels`, this checks every label set that it finds. With `decode`, it reads whole clips."""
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
    for name in names:
        try:
            split = corpus.split(name)
        except UserError as error:
            findings.problems += [] if str(error) in findings.problems else [str(error)]
            continue
        findings.splits[name] = (len(split.manifest), len(split.rows), split.hours)
        findings.problems += _audio_problems(name, split, decode)
    return findings


def _audio_problems(name: str, split: Split, decode: bool) -> list[str]:
    def problem(row: int) -> str | None:
        if found := split.audio_problem(row):
            return found
        samples = int(split.manifest.samples[row])
        try:
            for start in range(0, samples, _DECODED_SAMPLES) if decode else [max(0, samples - 1024)]:
                split.read_crop(row, start, min(_DECODED_SAMPLES, samples - start))
            split.read_labels(row, 0, split.label_count(int(split.usable_samples(slice(row, row + 1))[0])))
        except ClipError as error:
            return f"{split.manifest.where(row)}: {split.manifest.audio(row)}: {error}"
        return None

    rows: np.ndarray = split.rows
    threads = max(RankInfo.of({}).threads, REMOTE_THREADS * split.is_remote)
    results = tqdm(in_threads(problem, rows, threads), name, len(rows), unit="clip", delay=2, mininterval=1)
    return [f"{found}. Fix the file, or remove its line here and in the label files." for found in results if found]
