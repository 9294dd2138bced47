"""Decoding and resampling against an earlier commit's, for each usual format, in CPU time."""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import soundfile
import soxr

from benchmarks.release import ROOT, checked_out, for_checkout
from benchmarks.timing import in_turn, machine
from mert_plugin.dsp.synthesis import synthesise

FORMATS = {"wav": "PCM_16", "flac": "PCM_16", "mp3": "MPEG_LAYER_III", "ogg": "VORBIS"}
TIMER = """import pathlib, sys, time, av
from mert_plugin.dsp.decoding import decode
start = time.process_time()
for _ in range(5):
    decode(pathlib.Path(sys.argv[1]), 24000, lambda blocks: sum(map(len, blocks)))
print((time.process_time() - start) / 5)"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--commit", default="c8dcb55")
    parser.add_argument("--seconds", type=int, default=120, help="of stereo at 44.1 kHz")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    left = soxr.resample(synthesise(np.random.default_rng(0), arguments.seconds), 24000, 44100)
    music = np.stack([left, 0.6 * left + 0.3 * np.roll(left, 999)], axis=1)

    def seconds(code: Path, file: Path) -> float:
        environ = {**os.environ, "PYTHONPATH": str(code)}
        command = [sys.executable, "-c", for_checkout(TIMER, code), file]
        return float(subprocess.check_output(command, cwd=code, env=environ))

    with checked_out(arguments.commit) as earlier, tempfile.TemporaryDirectory() as folder:
        print(f"Decoding {arguments.seconds} s on {machine()}")
        for suffix, subtype in FORMATS.items():
            with soundfile.SoundFile(file := Path(folder, f"music.{suffix}"), "w", 44100, 2, subtype) as sound:
                for block in np.array_split(music, arguments.seconds):
                    sound.write(block)
            codes = {arguments.commit: earlier, "now": ROOT}
            timers = {name: lambda code=code, file=file: seconds(code, file) for name, code in codes.items()}
            times = in_turn(timers, arguments.rounds, warm_up=0)
            print(f"{suffix}: {times[arguments.commit] / times['now']:.2f} × as fast as {arguments.commit}")


if __name__ == "__main__":
    main()
