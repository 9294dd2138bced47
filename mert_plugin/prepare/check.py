"""The full check of a corpus: what training checks at its start, and then every clip."""

import dataclasses
from dataclasses import dataclass, field

import numpy as np
from tqdm import tqdm

from mert_plugin.config.task import TaskOptions
from mert_plugin.core.errors import UserError
from mert_plugin.core.parallel import RankInfo, in_threads
from mert_plugin.data.corpus import REMOTE_THREADS, Split
from mert_plugin.data.layout import Layout, layout_of
from mert_plugin.data.packed import open_corpus
from mert_plugin.dsp.clips import ClipError

_DECODED_SAMPLES = 1 << 22


@dataclass
class Findings:
    labels: list[str]
    splits: dict[str, tuple[int, int, float]] = field(default_factory=dict)  # clips, clips kept, hours kept
    problems: list[str] = field(default_factory=list)


def check_corpus(options: TaskOptions, decode: bool) -> Findings:
    """Without `options.labels`, this checks every label set that it finds. With `decode`, it reads whole clips."""
    layout = layout_of(options)
    counts = layout.shard_counts_found("train")
    families = [0] * ("train" in layout.splits_found() or not counts) + counts
    names = [name for name in layout.splits_found() if name.startswith(("train", "valid"))]
    labels = options.label_names
    if not labels:
        if isinstance(layout, Layout) and not any(map(layout.labels_found, names)):
            layout = dataclasses.replace(layout, numpy_labels=True)
        labels = list(dict.fromkeys(label for name in names for label in layout.labels_found(name)))
    options = dataclasses.replace(options, labels=labels, numpy_memmap_label=layout.numpy_labels)
    for shards in families:
        layout.require("train", shards, ["valid"], options.file_labels)

    corpus, findings = open_corpus(layout, options), Findings(options.file_labels)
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
