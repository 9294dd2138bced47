"""`mert demo`."""

import argparse
import os
import shlex
import sys
from pathlib import Path

from mert_plugin.cli.prepare import fitting_overrides
from mert_plugin.config.paths import absolute
from mert_plugin.core.commands import table
from mert_plugin.core.files import digest
from mert_plugin.core.parallel import RankInfo
from mert_plugin.evaluation.suites import Task
from mert_plugin.launch.launcher import launch
from mert_plugin.launch.plan import Placement, Request, make_plan


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("music", nargs="?", metavar="AUDIO_DIR", help="a folder of music (default: synthesise some)")
    parser.add_argument(
        "--updates", type=int, default=240, metavar="N", help="how many updates to train for (default: 240)"
    )


def _show_learning(run_dir: Path) -> None:
    from mert_plugin.dsp.synthesis import write_chord_test
    from mert_plugin.encoders.loading import open_model
    from mert_plugin.evaluation.run import UNTRAINED, evaluate

    task = Task("root", write_chord_test(absolute("data/demo_chords")), ("root",), "class")
    (outcome,) = evaluate([task], {str(run_dir): open_model(absolute(run_dir))}).outcomes
    (model,), baselines = outcome.models.values(), outcome.baselines
    scores = {"Your model": model, "The same model, untrained": baselines[UNTRAINED], "Log-mel": baselines["logmel"]}
    print(f"\nLinear probe accuracy on the chord root, in {len(outcome.table.audio)} new pieces:")
    print(table([*((title, f"{result.score:.0%}") for title, result in scores.items()), ("Guessing", "8%")]))


def run(arguments: argparse.Namespace) -> int:
    from mert_plugin.dsp.synthesis import write_music
    from mert_plugin.prepare.pipeline import Settings, build_corpus

    if arguments.music is None:
        name, music = "demo", absolute("data/demo_music")
        print(f"Synthesising music in {music}.", flush=True)
        write_music(music)
    else:  # each folder has a corpus and a run of its own
        music = absolute(arguments.music)
        name = f"demo_{digest(str(music))[:6]}"
    data, run_dir = absolute(f"data/{name}"), Path("runs", name)
    prepared = build_corpus(music, data, Settings(segment_seconds=5), {}, RankInfo.of({}))
    assert prepared is not None and prepared.summary is not None
    print(prepared.summary.describe(data) + "\n", flush=True)
    overrides = [
        *fitting_overrides(prepared),
        f"optimization.max_update={arguments.updates}",
        f"dataset.validate_interval_updates={max(1, arguments.updates // 6)}",
        f"lr_scheduler.warmup_updates={arguments.updates // 10}",
        "dataset.max_valid_steps=10",
    ]
    request = Request("MERT_fast_tiny", Placement(1, 1, 0), overrides, {"data": str(data), "run_dir": str(run_dir)})
    status = launch(make_plan(request, os.environ, for_this_machine=True))
    if status == 0:
        _show_learning(run_dir)
        tensorboard = Path(sys.executable).with_name("tensorboard")
        command = [
            str(tensorboard) if tensorboard.exists() else "tensorboard",
            "--logdir",
            str(absolute(run_dir) / "tensorboard"),
        ]
        print(f"\nTo see the curves and pictures, run this and open http://localhost:6006:\n  {shlex.join(command)}")
    return status
