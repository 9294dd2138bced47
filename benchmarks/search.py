"""Time `mert similar` in a large collection.

One synthetic piece is embedded. The other tracks are random vectors, with real .npy files and journal lines.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.embedding import cpu_seconds, timed
from benchmarks.timing import machine
from mert_plugin.cli.main import main as mert
from mert_plugin.core.files import digest
from mert_plugin.dsp.synthesis import write_music
from mert_plugin.inference.folder import SOURCES, JournalEntry, entry_line, result_stamp
from mert_plugin.inference.results import audio_stamp
from mert_plugin.inference.search import Index, nearest, query_embedder


def add_tracks(folder: Path, count: int) -> None:
    """Each track's .npy file also stands for its audio, which a search only checks for changes."""
    rng, real = np.random.default_rng(0), np.load(next(folder.glob("*.npy")))
    with open(folder / SOURCES, "ab") as journal:
        for number in range(count):
            name = f"album {number // 100}/{number % 100}.npy"
            (file := folder / name).parent.mkdir(exist_ok=True)
            np.save(file, real + real.std() * rng.standard_normal(real.shape, np.float32))
            facts = digest(number), digest(name), audio_stamp(file), result_stamp(file)
            journal.write(entry_line(JournalEntry(name, str(file), *facts)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", metavar="MODEL")
    parser.add_argument("--tracks", type=int, default=100_000)
    parser.add_argument("--seconds", type=float, default=30, help="the length of the query")
    parser.add_argument("--cpu-time", action="store_true", help="count CPU time, for a busy machine")
    arguments = parser.parse_args()
    clock = cpu_seconds if arguments.cpu_time else time.perf_counter
    with tempfile.TemporaryDirectory() as name:
        music, out = Path(name, "music"), Path(name, "embeddings")
        write_music(music, 2, arguments.seconds)
        inside, outside = sorted(music.iterdir())
        if mert(["embed", arguments.model, str(inside), "--pool", "--layers=1", f"--out={out}"]):
            raise SystemExit(1)
        add_tracks(out, arguments.tracks - 1)
        built = timed(lambda: Index(out), clock)
        embedder = query_embedder(index := Index(out), None)
        command = [sys.executable, "-m", "mert_plugin", "similar", out, inside]
        times = {
            "building the index from nothing": built,
            "a new query, model loaded": timed(lambda: nearest(Index(out), [outside], 10, lambda: embedder), clock),
            "whole command, known query": timed(
                lambda: subprocess.run(command, check=True, capture_output=True), clock
            ),
        }
        print(f"{machine()}; {len(index)} tracks of width {index.vectors.shape[1]}")
        for label, seconds in times.items():
            print(f"  {label:<34}{seconds:7.2f} s")


if __name__ == "__main__":
    main()
