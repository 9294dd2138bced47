"""Peak memory for each further clip in the batch; on a GPU, also the largest `max_tokens` that fits."""

import argparse
import gc
from contextlib import closing

import torch

from benchmarks.contenders import SAMPLES, Contender, bare, baseline, configure
from benchmarks.timing import ON_GPU, machine
from mert_plugin.config.run import RunConfig


def fits(run: RunConfig, clips: int) -> bool:
    try:
        step = bare(run, clips)
        step()
        step()  # with Adam's state
        return True
    except torch.OutOfMemoryError:
        return False


def largest_batch(run: RunConfig, guess: int) -> int:
    """To within 3%, by trying."""
    low, high = 0, int(1.1 * guess) + 1
    attempt = int(0.95 * guess)
    while high - low > max(1, 0.03 * high):
        low, high = (attempt, high) if fits(run, attempt) else (low, attempt)
        attempt = max((low + high) // 2, int(0.9 * high) if not low else 0)
        gc.collect()
        torch.cuda.empty_cache()
    return low


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("preset", nargs="?", default="MERT_95M")
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    parser.add_argument("--no-largest", action="store_true", help="do not look for the largest batch")
    arguments = parser.parse_args()
    run, (few, many) = configure(arguments.preset, arguments.overrides), (5, 15) if ON_GPU else (2, 4)
    print(f"{arguments.preset} on {machine()}: peak {'allocated' if ON_GPU else 'resident'} memory over two updates")
    per_clip = {}
    for build in (baseline, bare):
        peaks = []
        for clips in (few, many):
            with closing(Contender(build, run, clips)) as contender:
                contender()
                contender()
                peaks.append(contender.peak_bytes)
        per_clip[build] = (peaks[1] - peaks[0]) / (many - few)
        print(
            f"  {build.__name__:<9}{peaks[0] / 1e9:6.2f} GB with {few} clips, {peaks[1] / 1e9:6.2f} GB with {many}: "
            f"{per_clip[build] / 1e6:.0f} MB a clip",
            flush=True,
        )
    print(f"ours / baseline: {per_clip[bare] / per_clip[baseline]:.2f}")
    if ON_GPU and not arguments.no_largest:
        clips = largest_batch(run, many + int((torch.cuda.mem_get_info()[0] - peaks[1]) / per_clip[bare]))
        print(f"The largest batch that fits: {clips} clips, dataset.max_tokens={clips * SAMPLES}")


if __name__ == "__main__":
    main()
