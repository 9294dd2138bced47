"""MERT_fast beside MERT of the same size: launched runs on 5 s crops, with the same audio in an update."""

import argparse

from benchmarks.timing import ON_GPU, machine
from mert_plugin.launch.bench import time_run

SAMPLES = 120_000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", nargs="*", default=["95M", "330M"])
    parser.add_argument("--set", nargs="*", default=[], metavar="key=value", help="overrides for both")
    parser.add_argument("--clips", type=int, default=64 if ON_GPU else 4, help="in an update")
    parser.add_argument("--precision", default="auto", help="for both")
    parser.add_argument("--seconds", type=float, default=10, help="for which each is timed")
    arguments = parser.parse_args()
    overrides = [f"task.max_sample_size={SAMPLES}", f"dataset.max_tokens={arguments.clips * SAMPLES}"]
    overrides += ["optimization.update_freq=[1]", f"task.precision={arguments.precision}", *arguments.set]
    print(f"{machine()}, {arguments.clips} clips an update, in seconds of audio a second")
    for size in arguments.sizes:
        speeds = []
        for preset in (f"MERT_{size}", f"MERT_fast_{size}"):
            timing = time_run(preset, overrides, arguments.seconds, processes=1)
            speeds.append(timing.mean("audio_seconds_per_second"))
            print(
                f"  {preset:<16}{speeds[-1]:9.2f}, peak {timing.lines[-1]['speed/peak_memory_gb']:.2f} GB", flush=True
            )
        print(f"  {'ratio':<16}{speeds[1] / speeds[0]:9.2f}", flush=True)


if __name__ == "__main__":
    main()
