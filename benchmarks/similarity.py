"""Compare layers and scalings for `mert similar` on the song suite, and check `--duplicates` there.

Each cell is two percentages: how often an excerpt's nearest other excerpt is from the same piece, and how often a
quieter or MP3 copy is nearest to its own original, among all excerpts. `small` is `whitened` in collections of
8 pieces. The default of `mert similar` is `whitened`, at the layer that is marked.
"""

import argparse
import csv
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import soundfile

from mert_plugin.cli.main import main as mert
from mert_plugin.config.task import SAMPLE_RATE_HZ
from mert_plugin.core.commands import table
from mert_plugin.dsp.degradations import CHANGES
from mert_plugin.dsp.synthesis import synthesise
from mert_plugin.inference.duplicates import duplicates
from mert_plugin.inference.search import Index, Whitening

SMALL_PIECES, SMALL_ROUNDS = 8, 20
Row = dict[str, str]
SCALINGS: dict[str, Callable[[np.ndarray], Whitening]] = {
    "raw": lambda x: Whitening(0 * x[0], np.eye(x.shape[1])),
    "centred": lambda x: Whitening(x.mean(axis=0), np.eye(x.shape[1])),
    "standardised": lambda x: Whitening(x.mean(axis=0), np.diag(1 / x.std(axis=0).clip(1e-9))),
    "whitened": Whitening.fit,
}


def read_suite(suite: Path) -> tuple[list[Row], list[Row]]:
    """Return the excerpts and the copies, each with its `path` and its piece as `group`; a copy also has `original`."""
    excerpts, versions = (
        [row | {"path": str(suite / row["path"])} for row in csv.DictReader((suite / name).read_text().splitlines())]
        for name in ("composer.csv", "copies.csv")
    )
    originals = {row["group"]: row["path"] for row in versions if row["version"] == "original"}
    return excerpts, [row | {"original": originals[row["group"]]} for row in versions if row["version"] != "original"]


def synthetic_suite(folder: Path, pieces: int) -> tuple[list[Row], list[Row]]:
    excerpts, copies = [], []
    for piece in range(pieces):
        first, second = np.split(synthesise(np.random.default_rng(piece), 8).astype(np.float32), 2)
        paths = [str(folder / f"{piece}_{name}.flac") for name in ("a", "b", "copy")]
        for path, clip in zip(paths, (first, second, CHANGES["-12dB"](first, SAMPLE_RATE_HZ))):
            soundfile.write(path, clip, SAMPLE_RATE_HZ)
        excerpts += [{"path": path, "group": str(piece)} for path in paths[:2]]
        copies.append({"path": paths[2], "group": str(piece), "original": paths[0]})
    return excerpts, copies


def scores(vectors: dict[str, np.ndarray], excerpts: list[Row], copies: list[Row], scaling: str) -> np.ndarray:
    searched, queries = (np.stack([vectors[row["path"]] for row in rows]) for rows in (excerpts, copies))
    whitening = SCALINGS[scaling](searched)
    searched, queries = whitening.directions(searched), whitening.directions(queries)
    np.fill_diagonal(cosines := searched @ searched.T, -np.inf)
    same = [excerpts[found]["group"] == row["group"] for found, row in zip(cosines.argmax(axis=1), excerpts)]
    own = [
        excerpts[found]["path"] == row["original"] for found, row in zip((queries @ searched.T).argmax(axis=1), copies)
    ]
    return 100 * np.array([np.mean(same), np.mean(own)])


def small_scores(vectors: dict[str, np.ndarray], excerpts: list[Row], copies: list[Row]) -> np.ndarray:
    rng, pieces = np.random.default_rng(0), sorted({row["group"] for row in copies})
    rounds = [set(rng.permutation(pieces)[:SMALL_PIECES]) for _ in range(SMALL_ROUNDS)]
    subsets = ([[row for row in rows if row["group"] in chosen] for rows in (excerpts, copies)] for chosen in rounds)
    return np.mean([scores(vectors, *subset, "whitened") for subset in subsets], axis=0)


def compare(model: str, excerpts: list[Row], copies: list[Row], out: Path) -> None:
    if mert(["embed", model, *(row["path"] for row in excerpts + copies), "--pool", f"--out={out}"]):
        raise SystemExit(1)
    index, rows = Index(out), [["Layer", *SCALINGS, "small"]]
    results = {track.audio: np.load(out / track.name) for track in index}
    for layer in range(index.record.progress["depth"] + 1):
        vectors = {path: result[layer] for path, result in results.items()}
        cells = [
            *(scores(vectors, excerpts, copies, name) for name in SCALINGS),
            small_scores(vectors, excerpts, copies),
        ]
        rows.append([f"{layer}{' *' * (layer == index.layer)}", *(f"{same:.0f} / {own:.0f}" for same, own in cells)])
    groups, piece_of = duplicates(index), {row["path"]: row["group"] for row in excerpts + copies}
    found = sum(any({row["path"], row["original"]} <= set(group) for group in groups) for row in copies)
    mixed = [group for group in groups if len({piece_of[path] for path in group}) > 1]
    print(model, table(rows), sep="\n")
    print(f"--duplicates: {found} of {len(copies)} copies found, {len(mixed)} groups with different pieces", *mixed)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="+", metavar="MODEL")
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--songs", type=Path, metavar="DIR", help="the folder that benchmarks.songs.build wrote")
    source.add_argument("--synthetic", type=int, metavar="PIECES", help="use synthetic music instead")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        work = Path(name)
        suite = (
            read_suite(arguments.songs.absolute()) if arguments.songs else synthetic_suite(work, arguments.synthetic)
        )
        for number, model in enumerate(arguments.models):
            compare(model, *suite, work / f"embeddings_{number}")


if __name__ == "__main__":
    main()
