"""Score how often a clip's nearest neighbour is the right one, for each model and for the same network untrained.

same_piece: among all other excerpts, the nearest is from the same piece.
piece_map: the mean average precision of ranking the other excerpts of the piece first, which is less noisy.
copy_-12dB, copy_mp3: among the originals, the nearest to a copy is its own.

Embeddings are means over time, centred on the mean of the clips that are searched, and compared by their cosine.
The last layer counts, since that is the model's output. The other layers are shown beside it.
"""

import argparse
import csv
import json
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch

from mert_plugin.core.commands import table
from mert_plugin.core.errors import UserError
from mert_plugin.core.processes import keep_freed_memory
from mert_plugin.encoders.loading import best_device, open_model
from mert_plugin.evaluation.features import FeatureSource, ModelSource
from mert_plugin.evaluation.run import Evaluation, models_and_baselines
from mert_plugin.evaluation.suites import Task
from mert_plugin.evaluation.table import read_tables
from mert_plugin.training.validation import centred_cosines, mean_average_precision

SAME_PIECE, PIECE_PRECISION = "same_piece", "piece_map"
ORIGINAL = "original"


def same_piece_score(embeddings: np.ndarray, pieces: np.ndarray) -> float:
    """Return the share of `embeddings` [clips, width] whose nearest other clip is from the same piece."""
    cosines = centred_cosines(embeddings, embeddings)
    np.fill_diagonal(cosines, -np.inf)
    return float(np.mean(pieces[cosines.argmax(axis=1)] == pieces))


def copy_scores(embeddings: np.ndarray, pieces: np.ndarray, versions: np.ndarray) -> dict[str, float]:
    """For each kind of copy, return the share of copies whose nearest original is from the same piece."""
    is_original = versions == ORIGINAL
    is_right = pieces[is_original][centred_cosines(embeddings, embeddings[is_original]).argmax(axis=1)] == pieces
    return {name: float(is_right[versions == name].mean()) for name in sorted(set(versions.tolist()) - {ORIGINAL})}


def _column(path: Path, name: str) -> np.ndarray:
    with path.open(newline="", encoding="utf-8") as file:
        return np.array([row[name] for row in csv.DictReader(file)])


def retrieve(suite: Path, sources: Sequence[FeatureSource], device: torch.device) -> dict[str, dict[str, list[float]]]:
    """Return each layer's score, by source and task. The features come from the cache of `mert evaluate`."""
    excerpts, copies = suite.absolute() / "composer.csv", suite.absolute() / "copies.csv"
    if not (excerpts.is_file() and copies.is_file()):
        raise UserError(f"{suite} is not a song suite. Build one with `python -m benchmarks.songs.build OUT`.")
    tables = read_tables(
        [Task(SAME_PIECE, excerpts, ("composer",), "class"), Task("copies", copies, ("version",), "class")]
    )
    evaluation = Evaluation(tables)
    store = evaluation.extract(sources, device)

    def means(source: FeatureSource, index: int) -> Iterator[np.ndarray]:
        files = evaluation.clip_keys(tables[index])
        for layer in store.layers(source.key, 0, files, [1] * len(files)):
            yield np.hsplit(layer, 2)[0]  # the second half has the deviations

    pieces, copied, versions = _column(excerpts, "group"), _column(copies, "group"), _column(copies, "version")
    results = {}
    for source in sources:
        by_layer = [copy_scores(layer, copied, versions) for layer in means(source, 1)]
        results[source.name] = {
            SAME_PIECE: [same_piece_score(layer, pieces) for layer in means(source, 0)],
            PIECE_PRECISION: [mean_average_precision(layer, pieces) for layer in means(source, 0)],
            **{task: [scores[task] for scores in by_layer] for task in by_layer[0]},
        }
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("suite", type=Path, metavar="SUITE_DIR", help="the folder that benchmarks.songs.build wrote")
    parser.add_argument("models", nargs="+", metavar="MODEL", help="anything that `mert evaluate` takes")
    parser.add_argument("--json", action="store_true", help="print each layer's score as JSON, in fractions")
    arguments = parser.parse_args()
    keep_freed_memory()
    device = best_device()
    models, baselines = models_and_baselines({name: open_model(name) for name in arguments.models}, device)
    results = retrieve(arguments.suite, [each for each in models + baselines if isinstance(each, ModelSource)], device)
    rows = [
        (task, name, f"{100 * tasks[task][-1]:.1f}", " ".join(f"{100 * score:5.1f}" for score in tasks[task]))
        for task in results[models[0].name]
        for name, tasks in results.items()
    ]
    print(
        json.dumps(results, indent=1)
        if arguments.json
        else table([("Task", "Model", "Last layer", "Each layer"), *rows])
    )


if __name__ == "__main__":
    try:
        main()
    except UserError as error:
        sys.exit(str(error))
