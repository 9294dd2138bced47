"""The audio that one loader worker delivers in a second of CPU time, beside bare decoding and an earlier commit.

The corpora should hold the same music, as from `mert prepare MUSIC DATA` with and without `--codec pcm`.
"""

import argparse
import os
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

import numpy as np
import psutil
import soundfile

from mert_plugin.data.schedule import Position
from mert_plugin.data.unpacked import Manifest
from mert_plugin.dsp.augmentation import Corruption
from mert_plugin.encoders import family_of
from mert_plugin.launch.plan import Request, make_plan
from mert_plugin.tasks.pretraining import MertPretrainingTask
from mert_plugin.training.distributed import World
from mert_plugin.training.feed import Feed


def measure(preset: str, data: str, batches: int) -> None:
    """Prints the CPU seconds of the worker for each hour of audio. It runs on the code of either commit."""
    overrides = [f"task.data={data}", "dataset.num_workers=1", "dataset.data_buffer_size=1"]
    run = make_plan(Request(preset, overrides=overrides), {}, for_this_machine=False).run
    task = MertPretrainingTask(run.config["task"])
    task.corruption = Corruption.of(run.model, family_of(run.model, run.task.sample_rate).framing, run.task.label_rate)
    with closing(Feed(run, World(), task, Position(), 0)) as feed:
        (worker,) = psutil.Process().children()

        def take(count: int) -> tuple[int, float]:
            """The samples, and the worker's time once it has caught up."""
            samples = sum(batch.clip_samples.sum() for _ in range(count) for batch in feed.take().batches)
            time.sleep(0.05)
            while worker.status() != psutil.STATUS_SLEEPING:
                time.sleep(0.05)
            return samples, sum(worker.cpu_times()[:2])

        (_, before), (samples, after) = take(4), take(batches)
    print(3600 * run.task.sample_rate * max(0.01, after - before) / samples)  # the kernel counts in hundredths


def bare_decoding(data: Path, crops: int, crop_seconds: int = 10) -> float:
    """The same figure for nothing but opening, seeking and reading."""
    manifest, rng, start, seconds = Manifest(data / "train.tsv"), np.random.default_rng(0), time.process_time(), 0.0
    for row in rng.integers(len(manifest), size=crops):
        with soundfile.SoundFile(manifest.audio(row)) as clip:
            clip.seekable = lambda: False  # or soundfile would seek a second time
            clip.seek(int(rng.integers(1 + max(0, clip.frames - crop_seconds * clip.samplerate))))
            seconds += len(clip.read(crop_seconds * clip.samplerate, "int16")) / clip.samplerate
    return 3600 * (time.process_time() - start) / seconds


def main() -> None:
    from benchmarks.release import ROOT, checked_out, for_checkout
    from benchmarks.timing import in_turn, machine

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpora", nargs="+", type=Path, metavar="DATA", help="the earlier commit reads the first")
    parser.add_argument("--commit", default="c8dcb55")
    parser.add_argument("--preset", default="MERT_fast_95M")
    parser.add_argument("--batches", type=int, default=26, help="in each round")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()

    def loader(code: Path, data: Path) -> float:
        source = for_checkout(Path(__file__).read_text().partition("\ndef main(")[0], code)
        call = f"measure(*sys.argv[1:], {arguments.batches})"
        command = [sys.executable, "-c", f"{source}\n{call}", arguments.preset, str(data.absolute())]
        return float(subprocess.check_output(command, cwd=code, env={**os.environ, "PYTHONPATH": str(code)}))

    with checked_out(arguments.commit) as earlier:
        timers = {arguments.commit: lambda: loader(earlier, arguments.corpora[0])}
        for data in arguments.corpora:
            timers[f"now, {data.name}"] = lambda data=data: loader(ROOT, data)
            timers[f"bare decoding, {data.name}"] = lambda data=data: bare_decoding(data, 40 * arguments.batches)
        print(f"CPU seconds of one worker for an hour of audio, {arguments.preset} on {machine()}")
        times = in_turn(timers, arguments.rounds, warm_up=0)
    for name, taken in times.items():
        print(f"{name}: {3600 / taken:,.0f} s of audio a CPU second, {times[arguments.commit] / taken:.1f} ×")


if __name__ == "__main__":
    main()
