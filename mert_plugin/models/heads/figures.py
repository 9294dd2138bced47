"""The pictures that heads show in TensorBoard."""

from collections.abc import Mapping

import numpy as np
from matplotlib.figure import Figure


def _figure(height: float = 4.2) -> Figure:
    """Return a small figure, since TensorBoard shrinks a picture to the width of a card, and its text with it."""
    return Figure(figsize=(5.2, height), dpi=130, layout="constrained")


def cqt_figure(pair: np.ndarray, mask: np.ndarray, frames_per_second: float, at_all_frames: bool) -> Figure:
    """`pair` is the true and the predicted CQT, [2, frames, bins]; `mask` is [frames]."""
    titles = "True CQT", "Predicted" if at_all_frames else "Predicted (trained at masked frames only)"
    figure, seconds = _figure(), len(mask) / frames_per_second
    true, strip, predicted = figure.subplots(3, sharex=True, height_ratios=(10, 1, 10))
    shown = np.sqrt(pair.clip(0))  # so that quiet partials show
    for axes, values, title in zip((true, predicted), shown, titles):
        axes.imshow(
            values.T,
            origin="lower",
            aspect="auto",
            extent=(0, seconds, 1, 8),
            cmap="magma",
            vmin=0,
            vmax=shown[0].max(),
        )
        axes.set(title=title, yticks=(2, 4, 6), yticklabels=("C2", "C4", "C6"))
    strip.imshow(
        mask[None], aspect="auto", extent=(0, seconds, 0, 1), cmap="Blues", vmin=0, vmax=1.3, interpolation="none"
    )
    strip.set(yticks=(0.5,), yticklabels=("masked",))
    predicted.set_xlabel("seconds")
    return figure


def accuracy_figure(names: list[str], scalars: Mapping[str, float]) -> Figure:
    figure = _figure(1.4 + 0.45 * len(names))
    axes, places = figure.subplots(), np.arange(len(names))
    for shift, key, label, colour in ((-0.2, "accuracy", "model", "C0"), (0.2, "commonest", "commonest label", "0.65")):
        shares = [100 * scalars[f"{key}/{name}"] for name in names]
        axes.bar_label(axes.barh(places + shift, shares, 0.4, label=label, color=colour), fmt="%.1f", padding=2)
    axes.set(yticks=places, yticklabels=names, xlabel="accuracy at masked frames, %")
    axes.invert_yaxis()
    axes.margins(x=0.15)
    figure.legend(loc="outside upper center", ncols=2)
    return figure


def usage_figure(usage: dict[str, np.ndarray]) -> Figure:
    figure = _figure()
    axes = figure.subplots()
    for index, (name, pair) in enumerate(usage.items()):
        for counts, style, label in zip(pair, ("-", ":"), (name, None)):
            shares = np.sort(counts[counts > 0])[::-1] / counts.sum()
            axes.plot(
                1 + np.arange(len(shares)), shares, style, color=f"C{index}", label=label, marker=".", markevery=[0]
            )
    axes.set(yscale="log", xlabel="labels, commonest first", ylabel="share of frames")
    axes.set_title("Label usage: true (solid), predicted (dotted)")
    axes.legend(ncols=2, fontsize="small")
    return figure
