"""One recipe at three budgets, each four times the last. `scripts/check_learning --ladder` trains and scores them."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from matplotlib.figure import Figure


class Rung(NamedTuple):
    name: str
    launch: tuple[str, ...]  # the preset and its overrides
    seeds: int


RUNGS = (
    Rung("quarter", ("MERT_fast_tiny", "model.subsampler_channels=64", "optimization.max_update=180"), 3),
    Rung("MERT_fast_tiny", ("MERT_fast_tiny",), 3),
    Rung("MERT_fast_small", ("MERT_fast_small",), 1),
)
PEER = Rung("MuQ_tiny", ("MuQ_tiny",), 1)
MINUTES, STYLE, PRECISION = "minutes", "style", "piece_map"
TITLES = {STYLE: "The style task, R² (%)", PRECISION: "Finding the same piece, mAP (%)"}

Figures = Mapping[str, Mapping[str, Sequence[float]]]  # by run and by measure, one for each seed


def margins(figures: Figures, measure: str) -> dict[str, float]:
    """For each rung but the first, how far its worst seed lies above the best seed of the rung before it."""
    names = [rung.name for rung in RUNGS]
    return {high: min(figures[high][measure]) - max(figures[low][measure]) for low, high in pairwise(names)}


def plot(figures: Figures, untrained: Mapping[str, float], file: Path) -> None:
    figure = Figure(figsize=(8.4, 3.4), layout="constrained")
    rungs, peer = [figures[rung.name] for rung in RUNGS], figures[PEER.name]
    minutes = [fmean(rung[MINUTES]) for rung in rungs]
    for axes, (measure, title) in zip(figure.subplots(1, len(TITLES)), TITLES.items()):
        axes.plot(minutes, [fmean(rung[measure]) for rung in rungs], "C0-", label="MERT_fast; a dot for each seed")
        for place, rung in zip(minutes, rungs):
            axes.plot([place] * len(rung[measure]), rung[measure], "C0o", markersize=4)
        axes.plot(peer[MINUTES], peer[measure], "C1s", label=PEER.name)
        axes.axhline(untrained[measure], color="0.4", linestyle=":", label=f"{RUNGS[-1].name}, untrained")
        axes.set(title=title, xscale="log", xlabel="minutes of training")
        axes.set_xticks(minutes, [f"{each:.2g}" for each in minutes])
        axes.minorticks_off()
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(file, dpi=100)
