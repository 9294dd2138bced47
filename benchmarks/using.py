"""Measure what uses a model. A command is timed whole, in a process of its own.

`embed` compares `mert embed` with transformers. `evaluate` and `finetune` compare with an earlier commit, on the song
suite and without a cache. `wide` times every command and Python method on a small input and on one ten times as large.
"""

import argparse
import dataclasses
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import soundfile
import torch
import yaml

import mert_plugin
from benchmarks.release import ROOT, checked_out
from benchmarks.timing import in_turn, machine, seconds
from mert_plugin.cli.main import COMMANDS
from mert_plugin.core.commands import table
from mert_plugin.dsp.decoding import blocks_of
from mert_plugin.encoders.checkpoints.sources import read_source
from mert_plugin.encoders.family import Backbone, train_low_rank
from mert_plugin.prepare.library import find_audio
from mert_plugin.training.optimizers import FusedAdam

RATE_HZ = 24000
AS_ITS_CARD = """
import pathlib, sys, numpy, soundfile, torch, transformers
folder, clips, out = map(pathlib.Path, sys.argv[1:])
extractor = transformers.AutoFeatureExtractor.from_pretrained(folder)
model = transformers.AutoModel.from_pretrained(folder)
out.mkdir()
for clip in clips.iterdir():
    inputs = extractor(soundfile.read(clip, dtype="float32")[0], sampling_rate=24000, return_tensors="pt")
    with torch.no_grad():
        numpy.save(out / clip.stem, torch.cat(model(**inputs, output_hidden_states=True).hidden_states).mean(dim=1))
"""


class Desk:
    """Runs commands in a scratch folder, each with an empty cache and a new output."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.printed = folder, ""

    def new(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.folder), "out")

    def python(self, *words: object, code: Path = ROOT, status: int = 0) -> float:
        environ = os.environ | {"PYTHONPATH": str(code), "XDG_CACHE_HOME": str(cache := self.new())}
        start = time.perf_counter()
        done = subprocess.run([sys.executable, *map(str, words)], cwd=self.folder, env=environ, capture_output=True)
        taken, self.printed = time.perf_counter() - start, done.stdout.decode()
        if done.returncode != status:
            raise SystemExit(self.printed + done.stderr.decode())
        shutil.rmtree(cache, ignore_errors=True)
        return taken

    def mert(self, *words: object, code: Path = ROOT, status: int = 0) -> float:
        return self.python("-m", "mert_plugin", *words, code=code, status=status)

    def clips(self, music: Path, count: int, clip_seconds: float) -> Path:
        """Write excerpts of evenly spaced tracks, and `labels.csv` beside them with an arbitrary class for each."""
        (folder := self.new()).mkdir()
        files, size = find_audio(music.absolute()), round(clip_seconds * RATE_HZ)
        for number in range(count):
            audio = np.concatenate(list(blocks_of(files[number * len(files) // count], RATE_HZ)))
            start = np.random.default_rng(number).integers(max(1, len(audio) - size))
            soundfile.write(folder / f"{number}.flac", np.resize(audio[start:], size).clip(-1, 1), RATE_HZ)
        rows = "".join(f"out/{number}.flac,{'ab'[number % 2]}\n" for number in range(count))
        folder.with_name("labels.csv").write_text(f"path,label\n{rows}")
        return folder


def embed(desk: Desk, given: argparse.Namespace) -> None:
    """MODEL is an export that transformers loads as a `HubertModel`. Start-up is counted on both sides."""
    clips = desk.clips(given.data, given.clips, given.seconds)
    ours = "embed", given.model, clips, "--pool", "--out"
    timers: dict[str, Callable[[], float]] = {
        "transformers": lambda: desk.python("-c", AS_ITS_CARD, given.model, clips, desk.new())
    }
    for option in ("--precision=fp32", "--precision=bf16", "--precision=int8", f"--layers={given.layer}"):
        timers[option] = lambda option=option: desk.mert(*ours, desk.new(), option)  # type: ignore[misc]
    times = in_turn(timers, given.rounds, warm_up=0)
    for name in list(times)[1:]:
        print(f"{name}: {times['transformers'] / times[name]:.2f} × as fast as transformers")


def precision(desk: Desk, given: argparse.Namespace) -> None:
    files = list(desk.clips(given.data, given.clips, given.seconds).iterdir())
    exact = mert_plugin.load(given.model).embed(files)
    for name in ("bf16", "int8"):
        pairs = zip(mert_plugin.load(given.model, precision=name).embed(files), exact)
        cosines = torch.cat([torch.cosine_similarity(*map(torch.from_numpy, pair), dim=-1).flatten() for pair in pairs])
        print(
            f"{name}: the least cosine of any frame in any layer is {cosines.min():.4f}, the mean {cosines.mean():.5f}"
        )


def evaluate(desk: Desk, given: argparse.Namespace) -> None:
    """Every row is kept, since commits differ in what they take for a copy, and other rows would give other folds."""
    suite = yaml.safe_load((given.data / "suite.yaml").read_text())
    for task in suite["tasks"].values():
        task |= {"table": str(given.data / task["table"]), "keep_copies": True}
    (file := desk.folder / "suite.yaml").write_text(yaml.safe_dump(suite))

    def scored(*options: str, code: Path = ROOT) -> tuple[float, dict[str, float]]:
        taken = desk.mert("evaluate", file, given.model, "--json", *options, code=code)
        tasks = json.loads(desk.printed)["tasks"].items()
        return taken, {
            f"{name}, {source}": 100 * result["score"]
            for name, task in tasks
            for source, result in (task["models"] | task["baselines"]).items()
        }

    with checked_out(given.commit) as code:
        before, then = scored(code=code)
    print(f"{given.commit}: {before:.1f} s", flush=True)
    for name in ("fp32", "bf16"):
        taken, now = scored(f"--precision={name}")
        most = max(then, key=lambda key: abs(now[key] - then[key]))
        print(f"{name}: {taken:.1f} s, {before / taken:.2f} × as fast. The score that moves most is", end=" ")
        print(f"{most}, by {now[most] - then[most]:+.2f} points.", flush=True)


def finetune(desk: Desk, given: argparse.Namespace) -> None:
    with checked_out(given.commit) as earlier:
        for file, kind in (("midi_beats.csv", "beats"), ("midi.csv", "key")):
            words, times = ("finetune", given.model, given.data / file, f"--target={kind}", f"--kind={kind}"), []
            for name, code in ((given.commit, earlier), ("now", ROOT)):
                times.append(desk.mert(*words, *given.set, "--json", "--out", desk.new(), code=code))
                score = json.loads(desk.printed)["score"]
                print(f"{kind}, {name}: {times[-1]:.0f} s, with a score of {100 * score:.1f}", flush=True)
            print(f"{kind}: {times[1] / times[0]:.2f} of the time")


def lora(desk: Desk, given: argparse.Namespace) -> None:
    """Count the bytes of the weights, the gradients and Adam's state after one update."""
    checkpoint, totals = read_source(given.model), []
    for rank in (0, 8):
        train_low_rank(model := Backbone(dataclasses.replace(checkpoint.model, lora_rank=rank), RATE_HZ))
        optimizer = FusedAdam([each for each in model.parameters() if each.requires_grad], 1e-5, (0.9, 0.98), 1e-6, 0)
        model.states(torch.randn(1, RATE_HZ)).last_hidden_state.sum().backward()
        optimizer.step()
        state = [value for own in optimizer.state.values() for value in own.values()]
        held = [*model.parameters(), *(each.grad for each in model.parameters()), *state]
        totals.append(sum(each.nbytes for each in held if isinstance(each, torch.Tensor)) / 1e9)
        del model, optimizer, state, held
    print(
        f"Full fine-tuning holds {totals[0]:.2f} GB, and --lora 8 {totals[1]:.2f} GB: {totals[1] / totals[0]:.2f} of it"
    )


def _every_use(desk: Desk, given: argparse.Namespace, count: int) -> dict[str, float]:
    clips, model = desk.clips(given.data, count, given.seconds), given.model
    labels, vectors, probe = clips.with_name("labels.csv"), desk.new(), desk.new()
    (suite := clips.with_name("suite.yaml")).write_text("tasks:\n  label: {table: labels.csv, target: label}\n")
    commands = {
        "prepare": (clips, desk.new(), "--min-seconds=0.5"),
        "embed": (model, clips, "--out", desk.new()),
        "embed --pool": (model, clips, "--out", vectors),
        "similar": (vectors, clips / "0.flac"),
        "similar --duplicates": (vectors,),
        "tokenize": (model, clips, "--out", desk.new(), f"--size={given.codes}"),
        "evaluate": (suite, model, "--out", desk.new()),
        "probe": (model, labels, "--target=label", "--out", probe),
        "predict": (probe, clips, "--out", desk.new().with_suffix(".csv")),
        "finetune --dry-run": (model, labels, "--target=label", "--out", desk.new()),
        "export": (model, desk.new()),
        "merge": (model, model, "--out", desk.new()),
    }
    times = {f"mert {name}": desk.mert(*name.split(), *words) for name, words in commands.items()}
    files, loaded = sorted(clips.iterdir()), mert_plugin.load(probe)
    methods: dict[str, Callable[[], object]] = {
        "load": lambda: mert_plugin.load(model),
        "embed, of a list": lambda: loaded.embed(files, pool=True),
        "embed, of each": lambda: [loaded.embed(file, pool=True) for file in files],
        "predict, of each": lambda: [loaded.predict(file) for file in files],
    }
    return times | {name: seconds(method) for name, method in methods.items()}


def wide(desk: Desk, given: argparse.Namespace) -> None:
    small, large = (_every_use(desk, given, count) for count in (given.clips, 10 * given.clips))
    header = ("Seconds", f"{given.clips} clips", f"{10 * given.clips} clips", "For an hour more")
    hours = 9 * given.clips * given.seconds / 3600
    rows = [(n, *(f"{t:.2f}" for t in (small[n], large[n])), f"{(large[n] - small[n]) / hours:.0f}") for n in small]
    print(table([header, *rows]))


def usage(desk: Desk, given: argparse.Namespace) -> None:
    cases = [(name, flag, status) for name in COMMANDS for flag, status in (("--help", 0), ("--no-such-flag", 2))]
    times = {f"{n} {flag}": min(desk.mert(n, flag, status=s) for _ in range(given.rounds)) for n, flag, s in cases}
    print(f"The slowest help or usage error is that of `mert {max(times, key=times.__getitem__)}`:", end=" ")
    print(f"{max(times.values()):.2f} s")


PARTS = {part.__name__: part for part in (embed, precision, evaluate, finetune, lora, wide, usage)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("model", type=os.path.abspath, metavar="MODEL")
    add("data", type=lambda path: Path(path).absolute(), metavar="DIR", help="music, or the song suite")
    add("parts", nargs="+", choices=PARTS)
    add("--commit", default="5a02c96")
    add("--clips", type=int, default=12)
    add("--seconds", type=float, default=30, help="of each clip")
    add("--layer", type=int, default=4, help="for `embed`")
    add("--codes", type=int, default=1024, help="for `wide`")
    add("--rounds", type=int, default=3)
    add("--set", nargs="*", default=[], metavar="key=value", help="overrides for `finetune`")
    given = parser.parse_args()
    print(machine(), flush=True)
    with tempfile.TemporaryDirectory() as folder:
        for part in given.parts:
            PARTS[part](Desk(Path(folder)), given)


if __name__ == "__main__":
    main()
