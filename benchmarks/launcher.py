"""A real run through the launcher, between two timings of the bare update in a loop."""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path

from benchmarks.contenders import SAMPLES, Contender, configure, ours
from benchmarks.corpora import write_corpus
from benchmarks.timing import ON_GPU, machine


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    overrides = parser.parse_args().overrides
    clips, interval, intervals = (15, 50, 6) if ON_GPU else (2, 1, 12)
    with (
        tempfile.TemporaryDirectory() as folder,
        closing(Contender(ours, configure("MERT_95M", overrides), clips)) as bare,
    ):
        write_corpus(Path(folder), rows=1500, seconds=10, label_sets=8)
        times = [bare() for _ in range(7)][2:]
        log = subprocess.check_output(
            [
                *(sys.executable, "-m", "mert_plugin.launch", "MERT_95M", "--nproc-per-node=1"),
                *(f"--data={folder}", f"--run-dir={folder}/run", "model.encoder_layerdrop=0"),
                *(f"dataset.max_tokens={clips * SAMPLES}", "optimization.update_freq=[1]"),
                *(f"optimization.max_update={interval * intervals}", f"common.log_interval={interval}"),
                *("common.log_format=json", "dataset.disable_validation=true", "checkpoint.no_save=true", *overrides),
            ],
            text=True,
        )
        times += [bare() for _ in range(5)]
    logged = [json.loads(line[line.index("{") :]) for line in log.splitlines() if '"split"' in line][2:]
    real, loop = statistics.median(entry["speed/seconds_per_update"] for entry in logged), statistics.median(times)
    print(f"MERT_95M, {clips} clips, on {machine()}")
    print(f"bare {loop:.4f} s ({min(times):.4f} to {max(times):.4f}), launched {real:.4f} s: {real / loop - 1:+.1%}")


if __name__ == "__main__":
    main()
