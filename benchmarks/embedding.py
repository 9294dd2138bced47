"""Time `mert embed --pool` beside the bare model, and time a second run that finds nothing new.

Speeds are in seconds of the model's input, so the overlap between windows counts as work done. They leave out the
loading of the model. To set decoding aside, the command is also run on audio that was decoded beforehand; it still
digests and fingerprints each file, writes each result and builds the search index.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch

from benchmarks.timing import ON_GPU, machine
from mert_plugin.core.parallel import RankInfo
from mert_plugin.core.processes import keep_freed_memory
from mert_plugin.dsp import decoding
from mert_plugin.dsp.decoding import decode
from mert_plugin.dsp.synthesis import write_music
from mert_plugin.encoders.audio_encoder import Products
from mert_plugin.inference.results import output_names
from mert_plugin.inference.update import EmbedRequest, FolderUpdate
from mert_plugin.prepare.library import find_audio

BATCHES = (8, 16, 32, 64, 128) if ON_GPU else (1, 2, 4, 8, 16)


def cpu_seconds() -> float:
    return time.process_time() + sum(os.times()[2:4])


def timed(work: Callable[[], object], clock: Callable[[], float]) -> float:
    start = clock()
    work()
    if ON_GPU:
        torch.cuda.synchronize()
    return clock() - start


def compare_speeds(model: str, files: list[Path], work: Path, rounds: int, clock: Callable[[], float]) -> None:
    request = EmbedRequest(model, pool=True)
    embedder = request.embedder
    rate_hz = embedder.model.sample_rate
    decoded = {file: decode(file, rate_hz, list) for file in files}
    windows = [window.samples for blocks in decoded.values() for window in embedder.windowing.cut(iter(blocks))]
    input_seconds = sum(map(len, windows)) / rate_hz
    audio_seconds = sum(len(block) for blocks in decoded.values() for block in blocks) / rate_hz
    longest = max(windows, key=len)

    @torch.no_grad()
    def bare(clips: int) -> float:
        batch, calls = torch.from_numpy(np.tile(longest, (clips, 1))).to(embedder.model.device), BATCHES[-1] // clips
        with Products(embedder.model, embedder.model.device, embedder.model.precision).running():
            embedder.model.states(batch)
            seconds = timed(lambda: [embedder.model.states(batch).frames for _ in range(calls)], clock)
        return calls * batch.numel() / rate_hz / seconds

    def command(decodes: bool) -> float:
        update = FolderUpdate(Path(tempfile.mkdtemp(dir=work)), request, output_names(files), RankInfo.of())
        from_memory = patch.object(decoding, "decode", lambda file, rate, use, damage: use(iter(decoded[file])))
        with nullcontext() if decodes else from_memory:
            return input_seconds / timed(lambda: list(update.run(files)), clock)

    def one_round() -> dict[str, float]:
        speeds = {f"bare model, batch {clips}": bare(clips) for clips in BATCHES}
        return speeds | {"mert embed, decoding aside": command(False), "mert embed": command(True)}

    results = [one_round() for _ in range(rounds)]
    speeds = {name: statistics.median(each[name] for each in results) for name in results[0]}
    best = max(speed for name, speed in speeds.items() if name.startswith("bare"))
    print(f"{len(files)} files, {audio_seconds:.0f} s of audio, {input_seconds:.0f} s of input to the model")
    for name, speed in speeds.items():
        print(f"  {name:<28}{speed:8.0f}× real time {speed / best:6.0%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", metavar="MODEL")
    parser.add_argument("--music", type=Path, metavar="DIR", help="a folder of songs (default: synthetic music)")
    parser.add_argument("--files", type=int, default=8, help="how many of them, evenly spaced")
    parser.add_argument("--seconds", type=float, default=120, help="the length of each synthetic piece")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--cpu-time", action="store_true", help="count CPU time in all threads, for a busy machine")
    arguments = parser.parse_args()
    clock = cpu_seconds if arguments.cpu_time else time.perf_counter
    keep_freed_memory()
    print(machine())
    with tempfile.TemporaryDirectory() as name:
        work = Path(name)
        if not arguments.music:
            write_music(work / "music", arguments.files, arguments.seconds)
        files = find_audio((arguments.music or work / "music").absolute())
        files = files[:: max(1, len(files) // arguments.files)][: arguments.files]
        compare_speeds(arguments.model, files, work, arguments.rounds, clock)
        command = [sys.executable, "-m", "mert_plugin", "embed", arguments.model, *files, "--pool", f"--out={work}/out"]
        first, second = (timed(lambda: subprocess.run(command, check=True, capture_output=True), clock) for _ in "12")
        print(f"The whole command takes {first:.2f} s, and {second:.2f} s with nothing new: 1/{first / second:.0f}.")


if __name__ == "__main__":
    main()
