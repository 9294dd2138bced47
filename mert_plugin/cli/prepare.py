"""`mert prepare`."""

import argparse
import shlex
from pathlib import Path

import numpy as np

from mert_plugin.cli.table import table
from mert_plugin.config.options import SAMPLE_RATE_HZ
from mert_plugin.config.paths import absolute
from mert_plugin.data.layout import Layout, labels_override
from mert_plugin.data.manifest import Manifest
from mert_plugin.data.provenance import TEACHERS_FOLDER
from mert_plugin.dsp.statistics import perplexity
from mert_plugin.errors import UserError
from mert_plugin.prepare.corpus_builder import REPORT, Wishes, build_corpus
from mert_plugin.prepare.tracks import Cutting, Track
from mert_plugin.prepare.workers import Share
from mert_plugin.teachers import CORPUS_TEACHERS as TEACHERS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    parser.usage = "%(prog)s [AUDIO_DIR] DATA [options]"
    add("folders", nargs="+", metavar="[AUDIO_DIR] DATA", help="the music and the corpus; only DATA to label one")
    add("--teacher", action="append", choices=tuple(TEACHERS), help="write this teacher's labels; may be repeated")
    add("--teacher-model", metavar="NAME", help="for encodec, another hub name or a folder")
    add("--shards", type=int, metavar="N", help="also write the training split as N shards")
    add("--segment", type=float, metavar="SECONDS", help="length of a segment (default: 30)")
    add("--min-seconds", type=float, metavar="SECONDS", help="leave out shorter audio (default: 3)")


def run(arguments: argparse.Namespace) -> None:
    *music, data = map(absolute, arguments.folders)
    wishes, asked, share = (
        Wishes(arguments.segment, arguments.min_seconds, arguments.shards),
        arguments.teacher or [],
        Share.of(),
    )
    if len(music) > 1 or (not music and (not asked or wishes != Wishes())):
        raise UserError("Give one music folder and the corpus: AUDIO_DIR DATA. DATA alone takes only --teacher.")
    if arguments.teacher_model and "encodec" not in asked:
        raise UserError("--teacher-model goes with --teacher encodec.")
    teachers = list(asked)
    if music:
        tracks = build_corpus(music[0], data, wishes, share)
        if tracks is None:
            print(
                f"Rank {share.rank} of {share.ranks} has cut its tracks. The last rank to finish completes the corpus."
            )
            return
        print(describe_tracks(tracks, data))
        teachers += [name for name in TEACHERS if (data / TEACHERS_FOLDER / name).is_dir()]  # or their labels go stale
    labels: list[str] = []
    for name in dict.fromkeys(teachers):
        from mert_plugin.prepare.labelling import label_corpus  # needs torch

        counts = label_corpus(data, name, arguments.teacher_model if name == "encodec" else None, share)
        print(_describe_usage(counts))
        labels = labels or list(counts)
    print(_next_steps(arguments.folders[-1], labels))


def describe_tracks(tracks: list[Track], data: Path) -> str:
    lengths = [samples for track in tracks for _, samples in track.segments]
    left_out = [track for track in tracks if track.left_out]
    lines = [
        f"{len(tracks) - len(left_out)} tracks gave {len(lengths)} segments, "
        f"{sum(lengths) / SAMPLE_RATE_HZ / 3600:.2f} hours, in {data}."
    ]
    if left_out:
        lines += [f"Left out {len(left_out)} of {len(tracks)} files; {data / REPORT} lists them all:"]
        lines += [f"  {track.source}: {track.left_out}" for track in left_out[:10]]
    return "\n".join(lines)


def _describe_usage(counts: dict[str, list[int]]) -> str:
    rows = [
        (
            name,
            f"{np.count_nonzero(used)} of {len(used)}",
            f"{perplexity(np.array(used)):.0f}",
            f"{max(used) / sum(used):.1%}",
        )
        for name, used in counts.items()
    ]
    return table([("Label set", "Codes used", "Perplexity", "Commonest"), *rows])


def fitting_overrides(data: Path) -> list[str]:
    """What a launch needs besides the labels, for this corpus."""
    layout, overrides = Layout(data, data), []
    if shards := layout.shard_counts_found("train"):
        overrides.append(f"task.sharding_data={shards[0]}")
    lengths = {split: Manifest(layout.manifest(split)).samples for split in layout.splits_found()}
    if not len(lengths.get("valid", ())):
        overrides.append("dataset.disable_validation=true")
    longest = min(int(samples.max()) for samples in lengths.values() if len(samples))
    if longest < Cutting.min_seconds * SAMPLE_RATE_HZ:
        overrides.append(f"task.min_sample_size={longest // 2}")
    return overrides


def _next_steps(data: str, labels: list[str]) -> str:
    overrides = fitting_overrides(absolute(data))
    alone = "dataset.disable_validation=true" in overrides
    note = "There is no validation split: that takes a second track.\n" if alone else ""
    overrides += [labels_override(labels)] if labels else []
    commands = [
        shlex.join(["python", "-m", "mert_plugin.launch", preset, "--data", data, *overrides])
        for preset in ("MERT_tiny", "MERT_95M" if labels else "MERT_95M_bestrq")
    ]
    return f"\n{note}On GPUs:\n  {commands[1]}\nTo try it on any machine:\n  {commands[0]}"
