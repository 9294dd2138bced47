"""Batches against fairseq's `HubertDataset`, and the cost of a restart as the manifest grows."""

import argparse
import multiprocessing
import tempfile
import time
from contextlib import closing
from pathlib import Path

from benchmarks.contenders import configure
from benchmarks.timing import in_turn, machine, seconds
from mert_plugin.data.schedule import Position
from mert_plugin.dsp.augmentation import Corruption
from mert_plugin.encoders import family_of
from mert_plugin.launch.bench import write_corpus
from mert_plugin.tasks.pretraining import MertPretrainingTask
from mert_plugin.training.distributed import World
from mert_plugin.training.feed import Feed

NAMES = [f"encodec_{index}" for index in range(8)]


def open_feed(folder: Path, label_sets: int) -> Feed:
    """All that a run does with its data before the first batch."""
    labels = ",".join(NAMES[:label_sets])
    run = configure("MERT_95M", [f"task.data={folder}", f"task.labels=[{labels}]", "dataset.num_workers=0"])
    task = MertPretrainingTask(run.config["task"])
    task.corruption = Corruption.of(run.model, family_of(run.model, 24000).framing, run.task.label_rate)
    task.corpus.check("train", clips=64)
    return Feed(run, World(), task, Position(), updates=0)


def against_fairseq(folder: Path, rounds: int) -> None:
    from fairseq.data import Dictionary, HubertDataset
    from fairseq.tasks.hubert_pretraining import LabelEncoder

    write_corpus(folder, rows=60, seconds=30, labels=NAMES)
    theirs = HubertDataset(
        *(str(folder / "train.tsv"), 24000, [str(folder / f"train.{name}") for name in NAMES], 75.0, [1] * 8, [2] * 8),
        label_processors=[LabelEncoder(Dictionary.load(str(folder / f"dict.{name}.txt"))) for name in NAMES],
        max_sample_size=120_000,
        store_labels=False,
        random_crop=True,
    )
    print(f"One batch of 15 crops from 30 s FLAC segments with eight label sets, in one process, on {machine()}")
    with closing(open_feed(folder, 8)) as feed:
        times = in_turn(
            {
                "HubertDataset": lambda: seconds(lambda: theirs.collater([theirs[row] for row in range(15)]), 2),
                "ours": lambda: seconds(lambda: feed.take().batches[0].rendered(), 5),
            },
            rounds,
        )
    print(f"{times['HubertDataset'] / times['ours']:.1f} × HubertDataset")


def first_batch(folder: Path, label_sets: int) -> tuple[float, float]:
    """Seconds, and megabytes added to the peak."""
    before, start = resident_bytes("VmRSS"), time.perf_counter()
    with closing(open_feed(folder, label_sets)) as feed:
        feed.take()
        return time.perf_counter() - start, (resident_bytes("VmHWM") - before) / 1e6


def resident_bytes(field: str) -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return 1024 * next(int(line.split()[1]) for line in lines if line.startswith(field))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--label-sets", type=int, default=1, help="for the large manifests; each takes 1.3 GB of disk")
    parser.add_argument("--rows", type=int, nargs="*", default=[100_000, 1_000_000], help="of the large manifests")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    label_sets = arguments.label_sets
    with tempfile.TemporaryDirectory() as folder:
        against_fairseq(Path(folder), arguments.rounds)
    for rows in arguments.rows:
        with tempfile.TemporaryDirectory() as folder:
            write_corpus(Path(folder), rows, seconds=3, labels=NAMES[:label_sets])
            for kind in ("first start", "restart"):
                with multiprocessing.get_context("spawn").Pool(1) as pool:
                    taken, megabytes = pool.apply(first_batch, (Path(folder), label_sets))
                print(
                    f"{rows:>9,} rows, {kind:<12} first batch after {taken:5.1f} s, {megabytes:4.0f} MB added",
                    flush=True,
                )


if __name__ == "__main__":
    main()
