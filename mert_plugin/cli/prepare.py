"""`mert prepare`."""

from __future__ import annotations

import argparse
import shlex
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from mert_plugin.config.paths import absolute
from mert_plugin.config.task import SAMPLE_RATE_HZ, teacher_name
from mert_plugin.core.commands import table
from mert_plugin.core.errors import UserError
from mert_plugin.core.parallel import RankInfo
from mert_plugin.core.urls import location
from mert_plugin.data.catalog_header import Cutting
from mert_plugin.data.layout import labels_override
from mert_plugin.data.tracks import CODEC_SUFFIXES
from mert_plugin.teachers import CORPUS_TEACHERS, TeacherModel, is_known, teacher_class

if TYPE_CHECKING:
    from mert_plugin.prepare.pipeline import Adopt, Prepared


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    parser.usage = "%(prog)s [SOURCE] DATA [options]"
    add(
        "folders",
        nargs="+",
        metavar="[SOURCE] DATA",
        help="the music and the corpus, each a folder or a URL; audio in tar, zip and Parquet files counts too. "
        "Give only DATA to label or pack a corpus that exists",
    )
    teachers = "|".join(CORPUS_TEACHERS)
    add("--teacher", action="append", metavar=teachers, help="write this teacher's labels; may be repeated")
    add(
        "--teacher-model",
        metavar="NAME",
        help="the model of --teacher model, or another hub name or folder for --teacher encodec",
    )
    add(
        "--teacher-layer",
        type=int,
        metavar="N",
        help="the layer that --teacher model clusters (default: two thirds of the way up)",
    )
    add("--teacher-from", metavar="CORPUS|CKPT", help="label with the teachers of this corpus, run or export")
    add("--pack", action="store_true", help="store the corpus in files of about a gigabyte; always so at a URL")
    add("--shards", type=int, metavar="N", help="also offer the training split as N shards; 0 removes them")
    add("--segment", type=float, metavar="SECONDS", help="the length of a segment (default: 30)")
    add("--min-seconds", type=float, metavar="SECONDS", help="leave out shorter audio (default: 3)")
    add(
        "--codec",
        choices=tuple(CODEC_SUFFIXES),
        help="how segments are stored: flac is smaller, and pcm needs no decoding in training (default: flac)",
    )
    add(
        "--group-by",
        metavar="artist|folder:DEPTH|none",
        help="keep the tracks of one artist, or those that share their first DEPTH folders, in one split "
        "(default: the tracks of each small folder)",
    )
    add(
        "--exclude",
        action="append",
        metavar="SUITE.yaml",
        help="keep the audio of this suite out of the corpus, in later runs too; may be repeated",
    )
    add(
        "--prune",
        action="store_true",
        help="drop the tracks whose source is missing and any copies that an older corpus has; delete unused audio",
    )


def run(arguments: argparse.Namespace) -> None:
    from mert_plugin.prepare.pipeline import Settings, build_corpus

    *sources, data = map(location, arguments.folders)
    cutting = arguments.segment, arguments.min_seconds
    settings = Settings(*cutting, arguments.shards, arguments.prune, arguments.codec, group_by=arguments.group_by)
    has_task = arguments.teacher or arguments.teacher_from or arguments.pack
    if len(sources) > 1 or (not sources and (not has_task or settings != Settings() or arguments.exclude)):
        raise UserError("Give one source and the corpus: SOURCE DATA. DATA alone takes only a teacher or --pack.")
    teachers, share = _teachers(arguments), RankInfo.of()
    adopted, adopt = _adoption(arguments.teacher_from)
    settings = replace(settings, pack=arguments.pack, excluded=_suite_clips(arguments.exclude or []))
    source = sources[0] if sources else None
    prepared = build_corpus(source, data, settings, dict.fromkeys(adopted) | teachers, share, adopt)
    if prepared is None:
        print(f"Rank {share.rank} of {share.ranks} has cut its tracks. The last rank to finish completes the corpus.")
        return
    if prepared.summary is not None:
        print(prepared.summary.describe(data))
    for counts in prepared.usage:
        print(_describe_usage(counts))
    print(_next_steps(arguments.folders[-1], prepared))


def _teachers(arguments: argparse.Namespace) -> dict[str, TeacherModel | None]:
    names = arguments.teacher or []
    model = TeacherModel(arguments.teacher_model, arguments.teacher_layer) if arguments.teacher_model else None
    for name in (name for name in names if not is_known(name)):
        teacher_class(name)  # which refuses it, before any work
    teachers = {name: None if name in ("kmeans", "melrvq") else model for name in names}
    if model and not any(teachers.values()):
        raise UserError("--teacher-model goes with --teacher model or --teacher encodec.")
    if arguments.teacher_layer is not None and not teachers.get("model"):
        raise UserError("--teacher-layer goes with --teacher model --teacher-model MODEL.")
    if model and {"model", "encodec"} <= set(names):
        raise UserError("--teacher-model names the model of one teacher. Run the command once for each.")
    return teachers


def _adoption(source: str | None) -> tuple[list[str], Adopt]:
    """The names of the teachers of --teacher-from, and the function that gives them to the corpus."""
    if source is None:
        return [], lambda home: None
    from mert_plugin.prepare import encoding  # imports torch

    teachers = encoding.teachers_of(source)
    return list(teachers), lambda home: encoding.adopt(home, teachers, source)


def _suite_clips(suites: list[str]) -> list[Any]:
    if not suites:
        return []
    from mert_plugin.evaluation.clips import suite_clips

    return [clip for suite in suites for clip in suite_clips(absolute(suite))]


def _describe_usage(counts: dict[str, list[int]]) -> str:
    from mert_plugin.data.labels import perplexity

    rows = [
        (
            name,
            f"{np.count_nonzero(used)} of {len(used)}",
            f"{perplexity(np.array(used)):.0f}",
            f"{max(used) / sum(used):.1%}",
        )
        for name, used in counts.items()
    ]
    return table([("Label set", "Codes used", "Perplexity", "Most common code"), *rows])


def fitting_overrides(corpus: Prepared) -> list[str]:
    """The overrides that a launch needs for a corpus, apart from the labels."""
    overrides = [f"task.sharding_data={corpus.shards}"] if corpus.shards else []
    if "valid" not in corpus.longest_samples:
        overrides.append("dataset.disable_validation=true")
    if (longest := min(corpus.longest_samples.values())) < Cutting.min_seconds * SAMPLE_RATE_HZ:
        overrides.append(f"task.min_sample_size={longest // 2}")
    return overrides


def _next_steps(data: str, corpus: Prepared) -> str:
    """Recommend the published recipe for GPUs, with the corpus's labels or else with the paper's."""
    labels = list(corpus.usage[0]) if corpus.usage else []

    def launch(preset: str) -> str:
        overrides = fitting_overrides(corpus) + ([labels_override(labels)] if labels else [])
        return shlex.join(["python", "-m", "mert_plugin.launch", preset, "--data", data, *overrides])

    note = "" if "valid" in corpus.longest_samples else "There is no validation split: that takes a second track.\n"
    labelling = "" if labels else f"  {shlex.join(['mert', 'prepare', data, '--teacher', 'encodec'])}\n"
    is_original = bool(labels) and teacher_name(labels[0]) != "model"  # labels that MERT_tiny is made for
    return (
        f"\n{note}On GPUs (docs/reference/presets.md helps to choose a preset):\n{labelling}  {launch('MERT_95M')}\n"
        f"To try it on any machine:\n  {launch('MERT_tiny' if is_original else 'MERT_fast_tiny')}"
    )
