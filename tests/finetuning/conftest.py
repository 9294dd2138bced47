import csv

import numpy as np
import pytest
import soundfile

from mert_plugin.cli.main import main
from mert_plugin.dsp.music import NOTES
from tests.helpers import tone
from tests.runs import launch_forked

SECTION_SECONDS = 1.5


def write_song(folder, number, seconds=6):
    """Clicks over a tone that changes every 1.5 s. The tone is the root of a "chord", and the first names the key."""
    rng = np.random.default_rng(number)
    beats = np.arange(rng.uniform(0.1, 0.4), seconds - 0.1, rng.uniform(0.4, 0.6))
    roots = np.resize([tonic := number % 12, tonic, (tonic + 7) % 12], round(seconds / SECTION_SECONDS))
    audio = np.concatenate([0.1 * tone(SECTION_SECONDS, frequency_hz=523.25 * 2 ** (root / 12)) for root in roots])
    for count, time in enumerate(beats):
        audio[round(24000 * time) :][:120] += rng.choice([-0.8, 0.8], 120)
        if count % 3 == 0:
            audio[round(24000 * time) :][:1200] += tone(0.05, frequency_hz=90)[: len(audio) - round(24000 * time)] / 4
    soundfile.write(folder / f"{number}.wav", audio, 24000)
    (folder / f"{number}.beats").write_text("".join(f"{time:.4f}\t{n % 3 + 1}\n" for n, time in enumerate(beats)))
    lines = (f"{n * SECTION_SECONDS} {(n + 1) * SECTION_SECONDS} {NOTES[root]}:min\n" for n, root in enumerate(roots))
    (folder / f"{number}.lab").write_text("".join(lines))
    return [f"{folder.name}/{number}.{suffix}" for suffix in ("wav", "beats", "lab")] + [f"{NOTES[tonic]} minor"]


@pytest.fixture(scope="session")
def songs(tmp_path_factory):
    """A table of 12 songs. The held-out ones are in keys that no training song has."""
    (folder := tmp_path_factory.mktemp("songs") / "songs").mkdir()
    rows = [[*write_song(folder, number), "train" if number < 8 else "test"] for number in range(12)]
    with open(table := folder.parent / "songs.csv", "w") as file:
        csv.writer(file).writerows([("path", "beats", "chords", "key", "split"), *rows])
    return table


KINDS = {"beats": "beats", "chords": "segments", "key": "key"}


def finetune(checkpoint, table, target, out, *more):
    words = ("finetune", checkpoint, table, "common.cpu=true", "dataset.num_workers=0", *more)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("mert_plugin.cli.finetune.launch", launch_forked)
        assert main([*map(str, words), f"--target={target}", f"--kind={KINDS[target]}", f"--out={out}"]) == 0
    return out


@pytest.fixture(scope="session")
def tuned(fast_run, songs, tmp_path_factory):
    """Gives the run folder of a short fine-tuning on a target. Shared by all tests: do not change it."""
    folder = tmp_path_factory.mktemp("tuned")
    short = ("optimization.max_update=80", "lr_scheduler.warmup_updates=5", "task.max_sample_size=72000")

    def run(target):
        out = folder / target
        return out if out.exists() else finetune(fast_run.folder, songs, target, out, *short, "dataset.batch_size=4")

    return run
