"""Corpora of synthetic music with random labels, for the benchmarks that read files."""

import os
from pathlib import Path

import numpy as np
import soundfile

from mert_plugin.data.dictionary import write_dictionary
from mert_plugin.data.manifest import write_manifest
from mert_plugin.prepare.synthesis import synthesise

FILES = 8


def write_corpus(folder: Path, rows: int, seconds: int, label_sets: int) -> None:
    """`rows` clips that are links to a few files, and so all in the page cache."""
    rng = np.random.default_rng(0)
    for number in range(FILES):
        soundfile.write(folder / f"{number}.flac", synthesise(rng, seconds), 24000)
    for number in range(1000):
        os.symlink(".", folder / f"album_{number:04d}")
    names = (f"album_{row % 1000:04d}/album_{row // 1000 % 1000:04d}/{row % FILES}.flac" for row in range(rows))
    write_manifest(folder / "train.tsv", str(folder), ((name, seconds * 24000) for name in names))
    lines = [" ".join(map(str, rng.integers(1024, size=75 * seconds))) + "\n" for _ in range(64)]
    for index in range(label_sets):
        write_dictionary(folder / f"dict.encodec_{index}.txt", [1] * 1024)
        with open(folder / f"train.encodec_{index}", "w") as file:
            file.writelines(lines[row % len(lines)] for row in range(rows))
