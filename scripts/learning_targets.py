"""Train a preset, score it on songs and on SUITE.yaml, and exit with 1 if it misses a learning target.

A run folder that has finished is scored as it is, and one that has not is resumed.
"""

import argparse
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

import torch

from benchmarks.songs import ladder
from benchmarks.songs.retrieval import PIECE_PRECISION, SAME_PIECE, retrieve
from mert_plugin.config.checkpoint_folder import candidates
from mert_plugin.core.commands import table
from mert_plugin.core.errors import UserError
from mert_plugin.core.files import write_json
from mert_plugin.core.processes import keep_freed_memory
from mert_plugin.encoders.checkpoints.format import Checkpoint, read_checkpoint
from mert_plugin.encoders.loading import best_device, encoder_of, open_model, trained_encoder, untrained_encoder
from mert_plugin.evaluation.features import ModelSource
from mert_plugin.evaluation.run import Evaluation, TaskResults
from mert_plugin.evaluation.scoring import ProbeResult
from mert_plugin.evaluation.suites import read_suite
from mert_plugin.evaluation.table import read_tables

Scores = Mapping[str, Mapping[str, float]]  # in percent, by task and then by model

RUN, UNTRAINED, DISTILLED, TEACHER = MODELS = ("run", "untrained", "distilled", "teacher")
RELEASED = {"MERT_fast_small": 81.8, "MERT_fast_tiny": 80.3}  # mean scores on the suite of notes and soundtracks
RELEASED_SONGS = {
    "composer": 51.4,
    "rock_beats": 56.2,
    "midi_beats": 67.7,
    "key": 61.0,
    "instruments": 69.0,
    SAME_PIECE: 36.7,
}
LEAST_COPIES_FOUND = 98
LEAST_OVER_UNTRAINED = 5
MOST_BELOW_RELEASED = 1
LEAST_SHARE_OF_LEAD = 50
MOST_MINUTES = 30
LEAST_STYLE = 42
LEAST_STEP = 0.1
QUIETER, MOST_CHANGED = "-12dB", 5


@dataclass(frozen=True)
class Verdict:
    measure: str
    value: float | None  # None if it cannot be measured, which is a miss
    limit: float
    is_most: bool = False

    @property
    def is_met(self) -> bool:
        if self.value is None:
            return False
        margin = round(self.value - self.limit, 6)  # so that rounding errors do not decide at the limit
        return margin <= 0 if self.is_most else margin >= 0


def share_of_lead(songs: Scores) -> float | None:
    """Return the percentage of the teacher's lead that distillation gains, summed over the tasks where it leads."""
    led = [task for task in songs.values() if task[TEACHER] > task[RUN]]
    lead = sum(task[TEACHER] - task[RUN] for task in led)
    return 100 * sum(task[DISTILLED] - task[RUN] for task in led) / lead if led else None


def verdicts(
    copies: Scores,
    songs: Scores,
    suite: Scores,
    style: Scores,
    changed: Scores,
    minutes: Mapping[str, float],
    released: float,
) -> list[Verdict]:
    over_untrained = fmean(task[RUN] - task[UNTRAINED] for task in songs.values())
    suite_mean = fmean(task[RUN] for task in suite.values())
    found = [
        *(Verdict(f"{name}: originals found, %", task[RUN], LEAST_COPIES_FOUND) for name, task in copies.items()),
        Verdict("Songs: points above itself untrained", over_untrained, LEAST_OVER_UNTRAINED),
        Verdict("Suite: mean score", suite_mean, released - MOST_BELOW_RELEASED),
        *(
            Verdict(f"Songs: {name}", songs[name][RUN], score - MOST_BELOW_RELEASED)
            for name, score in RELEASED_SONGS.items()
            if name in songs
        ),
        *(Verdict(f"Style: {name}", task[RUN], LEAST_STYLE) for name, task in style.items()),
        *(
            Verdict(f"{name}: answers changed at {QUIETER}, %", task[RUN], MOST_CHANGED, True)
            for name, task in changed.items()
        ),
    ]
    if DISTILLED in minutes:
        found.append(Verdict("Songs: share of the teacher's lead gained, %", share_of_lead(songs), LEAST_SHARE_OF_LEAD))
    return found + [Verdict(f"Minutes of training: {name}", own, MOST_MINUTES, True) for name, own in minutes.items()]


def _minutes(checkpoint: Checkpoint) -> float:
    return checkpoint.run_state["clock"]["seconds"] / 60


def finished_checkpoint(folder: Path) -> Checkpoint | None:
    """Return the newest checkpoint in a run folder, if it is from the end of that run's own schedule."""
    if not (files := candidates(folder / "checkpoints")):
        return None
    checkpoint = read_checkpoint(files[0])
    if hours := checkpoint.task.train_hours:
        return checkpoint if _minutes(checkpoint) >= 60 * hours else None
    return checkpoint if 0 < checkpoint.config["optimization"]["max_update"] <= checkpoint.updates else None


def _trained(folder: Path, launch_arguments: Sequence[str]) -> Checkpoint:
    if checkpoint := finished_checkpoint(folder):
        print(f"{folder} has finished {checkpoint.updates} updates, and is scored as it is.", file=sys.stderr)
        return checkpoint
    status = subprocess.call([sys.executable, "-m", "mert_plugin.launch", *launch_arguments, "--run-dir", folder])
    if status or not (checkpoint := finished_checkpoint(folder)):
        raise UserError(f"The run in {folder} did not reach the end of its schedule. Its output above says why.")
    return checkpoint


def _changed_answers(result: ProbeResult) -> float:
    return result.robustness[QUIETER]["changed_answers"]


def _scores(
    outcomes: Sequence[TaskResults], value: Callable[[ProbeResult], float] = lambda result: result.score
) -> dict[str, dict[str, float]]:
    return {each.table.task.name: {name: 100 * value(own) for name, own in each.models.items()} for each in outcomes}


def _climbed(arguments: argparse.Namespace, style: Evaluation, device: torch.device) -> list[Verdict]:
    """Train and score the ladder, and write its figures and plot. The checked run serves as its preset's first."""

    def measured(source: ModelSource) -> dict[str, float]:
        (scores, *_), layers = (
            _scores(style.run([source], [], device)).values(),
            retrieve(arguments.songs, [source], device),
        )
        return {ladder.STYLE: scores[source.name], ladder.PRECISION: 100 * max(layers[source.name][PIECE_PRECISION])}

    figures: dict[str, dict[str, list[float]]] = {}
    for rung in (ladder.PEER, *ladder.RUNGS):
        for seed in range(1, rung.seeds + 1):
            is_checked = seed == 1 and rung.launch == (arguments.preset, *arguments.overrides)
            folder = (arguments.run if is_checked else arguments.ladder / f"{rung.name}-{seed}").resolve()
            checkpoint = _trained(folder, [*rung.launch, f"common.seed={seed}", "--data", arguments.data])
            own = {
                ladder.MINUTES: _minutes(checkpoint),
                **measured(ModelSource(RUN, trained_encoder(checkpoint), device)),
            }
            for measure, value in own.items():
                figures.setdefault(rung.name, {}).setdefault(measure, []).append(value)
    untrained = measured(ModelSource(UNTRAINED, encoder_of(checkpoint, trained=False), device))
    write_json(arguments.ladder / "ladder.json", {**figures, UNTRAINED: untrained})
    ladder.plot(figures, untrained, arguments.ladder / "ladder.png")
    return [
        Verdict(f"Ladder: {measure} of {name} above the step before", margin, LEAST_STEP)
        for measure in ladder.TITLES
        for name, margin in ladder.margins(figures, measure).items()
    ]


def _score_rows(groups: Mapping[str, Scores]) -> list[list[str]]:
    names = [name for name in MODELS if name in groups["songs"][SAME_PIECE]]
    rows = [["Group", "Task", *names]]
    for group, tasks in (each for each in groups.items() if each[1]):
        means = {name: fmean(task[name] for task in tasks.values()) for name in next(iter(tasks.values()))}
        for task, scores in [*tasks.items(), *([] if group not in ("songs", "suite") else [("mean", means)])]:
            rows.append([group, task, *(f"{scores[name]:.1f}" if name in scores else "" for name in names)])
    return rows


def _verdict_row(verdict: Verdict) -> list[str]:
    value = "the teacher leads on no task" if verdict.value is None else f"{verdict.value:.2f}"
    limit = f"at {'most' if verdict.is_most else 'least'} {verdict.limit:g}"
    return [verdict.measure, value, limit, "met" if verdict.is_met else "MISSED"]


def _arguments(words: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser("scripts/check_learning", description=__doc__)
    add = parser.add_argument
    add("data", metavar="DATA", help="the corpus to train on")
    add("suite", type=Path, metavar="SUITE.yaml", help="the suite of notes, strokes and soundtracks")
    add("run", type=Path, metavar="RUN_DIR", help="the folder of the self-supervised run")
    add("overrides", nargs="*", metavar="key=value", help="options for training")
    add("--songs", type=Path, required=True, metavar="DIR", help="the folder that benchmarks.songs.build wrote")
    add("--style", type=Path, metavar="FILE", help="a suite file with the style task")
    add(
        "--ladder",
        type=Path,
        metavar="DIR",
        help="also train the scaling ladder there, and plot it; this needs --style",
    )
    add("--preset", default="MERT_fast_small", help="the preset to train (default: MERT_fast_small)")
    add("--released", type=float, metavar="PERCENT", help="the mean on SUITE.yaml to keep (default: the preset's)")
    add("--distill", metavar="MODEL", help="also train a second run with this teacher")
    add("--distilled-run", type=Path, metavar="DIR", help="the folder of that run (default: RUN_DIR-distilled)")
    add("--out", type=Path, metavar="FILE", help="for the results as JSON (default: RUN_DIR/learning.json)")
    arguments = parser.parse_intermixed_args(words)
    if arguments.released is None and arguments.preset not in RELEASED:
        parser.error(f"{arguments.preset} has no released score. Give the score to keep with --released.")
    if arguments.ladder and not arguments.style:
        parser.error("--ladder is scored on the style task. Name its suite file with --style.")
    if arguments.distilled_run and not arguments.distill:
        parser.error("--distilled-run needs the teacher of that run. Name it with --distill.")
    return arguments


def main(words: Sequence[str] | None = None) -> int:
    arguments, device = _arguments(words), best_device()
    keep_freed_memory()
    # The suites and the teacher are opened first, so that a mistake in them does not cost an hour of training.
    songs, suite = (
        Evaluation(read_tables(read_suite(path.absolute())))
        for path in (arguments.songs / "suite.yaml", arguments.suite)
    )
    style = Evaluation(read_tables(read_suite(arguments.style.absolute()))) if arguments.style else None
    classes = [task for task in read_suite(arguments.songs.absolute() / "suite.yaml") if task.kind == "class"]
    teacher = trained_encoder(open_model(arguments.distill)) if arguments.distill else None
    run, launch = arguments.run.resolve(), [arguments.preset, *arguments.overrides, "--data", arguments.data]
    runs = {RUN: _trained(run, launch)}
    if teacher is not None:
        folder = arguments.distilled_run or run.with_name(f"{run.name}-distilled")
        runs[DISTILLED] = _trained(folder, [*launch, "--distill", arguments.distill])

    ours = [ModelSource(name, trained_encoder(checkpoint), device) for name, checkpoint in runs.items()]
    others = {UNTRAINED: untrained_encoder(runs[RUN]), TEACHER: teacher}
    sources = ours + [ModelSource(name, model, device) for name, model in others.items() if model is not None]
    layers = retrieve(arguments.songs, sources, device)
    retrieved = {task: {name: 100 * own[task][-1] for name, own in layers.items()} for task in layers[RUN]}
    groups = {
        "copies": {task: scores for task, scores in retrieved.items() if task.startswith("copy_")},
        "songs": _scores(songs.run(sources, [], device)) | {SAME_PIECE: retrieved[SAME_PIECE]},
        "suite": _scores(suite.run(ours, [], device)),
        "style": _scores(style.run(sources, [], device)) if style else {},
        "changed": _scores(Evaluation(read_tables(classes), [QUIETER]).run(ours, [], device), _changed_answers),
    }

    released = RELEASED[arguments.preset] if arguments.released is None else arguments.released
    found = verdicts(**groups, minutes={name: _minutes(own) for name, own in runs.items()}, released=released)
    if style and arguments.ladder:
        found += _climbed(arguments, style, device)
    print(f"{table(_score_rows(groups))}\n\n{table(list(map(_verdict_row, found)))}\n")
    for flag in (flag for flag in ("style", "ladder") if not getattr(arguments, flag)):
        print(f"The {flag} was not checked. Give --{flag} to check it.")
    if teacher is None:
        print("Distillation was not checked. Name a teacher with --distill to check it.")
    out = arguments.out or run / "learning.json"
    out.parent.mkdir(parents=True, exist_ok=True)
    results = {
        "runs": {name: {"checkpoint": own.source, "updates": own.updates} for name, own in runs.items()},
        "teacher": arguments.distill,
        "scores": groups,
        "targets": [vars(verdict) | {"is_met": verdict.is_met} for verdict in found],
    }
    write_json(out, results)
    print(f"The results are in {out}.")
    return int(not all(verdict.is_met for verdict in found))


if __name__ == "__main__":
    try:
        sys.exit(main())
    except UserError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
