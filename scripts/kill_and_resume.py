"""Kills a two-process run again and again, and checks that it ends with the weights of an undisturbed one.

Run it with `.venv/bin/python -m scripts.kill_and_resume`. With --bucket, the killed run reads a packed corpus from
an S3 server on loopback, where 5% of the requests fail, and the undisturbed run reads it unpacked from the disk.
"""

import argparse
import os
import random
import signal
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path

from tests import runs
from tests.helpers import write_corpus
from tests.packing import write_twins
from tests.runs import Launcher, assert_all_gone, assert_same_weights, family, train
from tests.s3 import serving

TARGETS = ("launcher", "worker", "all", "torchrun")
UPDATES_PER_KILL = 12


def wait_for_moment(launcher: Launcher, moment: str, rng: random.Random) -> None:
    if moment == "start-up":
        time.sleep(rng.uniform(0.8, 5))
        return
    launcher.wait_for('"num_updates"')
    time.sleep(rng.uniform(0, 0.25))


def wait_for_save(launcher: Launcher) -> None:
    while not any((launcher.folder / "checkpoints").glob(".*.partial")):
        assert launcher.process.poll() is None, launcher.output


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--bucket", action="store_true")
    arguments = parser.parse_args()
    rng, updates = random.Random(arguments.seed), UPDATES_PER_KILL * (arguments.kills + 1)
    overrides = [
        *(f"optimization.max_update={updates}", "optimization.update_freq=[2]", "task.sharding_data=2"),
        *("checkpoint.save_interval_updates=25", "model.encoder_ffn_embed_dim=8192"),
    ]
    runs.TIMEOUT_SECONDS += updates
    os.environ["OMP_NUM_THREADS"] = "1"  # as in the undisturbed run: the thread count changes the rounding
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as stack:
        data, folder = write_corpus(Path(scratch, "data")), Path(scratch, "run")
        source, cache = data, []
        if arguments.bucket:
            data, packed = write_twins(Path(scratch), tracks=12)
            s3 = stack.enter_context(serving(Path(scratch, "server")))
            os.environ.update(s3.environ)
            source, cache = s3.upload(packed), [f"--cache={scratch}/cache", "--cache-gb=0.001"]
            s3.proxy.fail_every = 20

        def start() -> Launcher:
            often = ("task.save_interval_minutes=0.002", f"dataset.num_workers={rng.randrange(2)}")
            return Launcher(source, folder, "--nproc-per-node=2", *overrides, *often, *cache)

        for kill in range(arguments.kills):
            number, moment = (
                (signal.SIGKILL, signal.SIGTERM)[kill % 2],
                ("save", "training", "save", "training", "start-up")[kill % 5],
            )
            launcher, target = start(), rng.choice(TARGETS)
            wait_for_moment(launcher, moment, rng)
            processes = family(launcher.process.pid)
            if moment == "start-up":
                target = "launcher"
            elif moment == "save":
                wait_for_save(launcher)
            everyone = [launcher.process.pid, *(pid for generation in processes for pid in generation)]
            victims = {
                "launcher": everyone[:1],
                "torchrun": everyone[1:2],
                "worker": everyone[2 + rng.randrange(2) :][:1],
            }
            for pid in victims.get(target, everyone):
                with suppress(ProcessLookupError):
                    os.kill(pid, number)
            result = launcher.result()
            assert_all_gone(processes)
            assert result.status in ((75,) if number == signal.SIGTERM else (1, -signal.SIGKILL)), result.output
            assert "DAMAGED" not in result.output, result.output
            saved = result.updates() if result.last.exists() else 0
            blow = f"{number.name} to {target:<9} during {moment:<9}"
            print(f"{kill + 1:3}  {blow} status {result.status:3}, saved {saved}", flush=True)

        result = start().result().ok()
        assert_same_weights(result, train(data, Path(scratch, "undisturbed"), *overrides, ranks=2).ok())
        assert result.events("train")["loss"] == list(range(1, updates + 1))
        if arguments.bucket:
            print(f"{s3.proxy.failures} of {s3.proxy.requests} requests failed.")
    print(f"The weights are bit-identical, and TensorBoard has each of {updates} steps once.")


if __name__ == "__main__":
    main()
