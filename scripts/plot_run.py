"""Draws the main curves of a pretraining run, and prints its first and last validation as a Markdown table."""

import argparse
from collections import defaultdict
from pathlib import Path
from statistics import fmean

from matplotlib.figure import Figure
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

Curve = dict[int, float]  # by update

TUTORIAL_PICTURE = Path(__file__).resolve().parents[1] / "docs" / "images" / "healthy_run.png"
ACCURACY, COMMONEST = "Label accuracy (%)", "Commonest label (%)"
COLUMNS = 4


def read_curves(folder: Path) -> dict[str, Curve]:
    """The curves in one split's TensorBoard folder, by title. The label sets are averaged."""
    events = EventAccumulator(str(folder), {"scalars": 0, "images": 1}, purge_orphaned_data=False).Reload()
    tags = events.Tags()["scalars"]
    labels = [tag.removeprefix("accuracy/") for tag in tags if tag.startswith("accuracy/")]
    losses = [tag.removeprefix("loss/") for tag in tags if tag.startswith("loss/")]
    heads = [name for name in losses if name not in (*labels, "feature_penalty")]

    def mean(names: list[str], scale: float = 1) -> Curve:
        values = defaultdict(list)
        for event in (event for name in names if name in tags for event in events.Scalars(name)):
            values[event.step].append(scale * event.value)
        return {update: fmean(each) for update, each in sorted(values.items())}

    curves = {
        "Total loss": mean(["loss"]),
        "Label loss (bits)": mean([f"loss/{label}" for label in labels]),
        ACCURACY: mean([f"accuracy/{label}" for label in labels], 100),
        COMMONEST: mean([f"commonest/{label}" for label in labels], 100),
        **{f"loss/{head}": mean([f"loss/{head}"]) for head in heads},
        "Retrieval (%)": mean(["retrieval"], 100),
        "Effective rank": mean(["effective_rank"]),
        "Learning rate": mean(["lr"]),
    }
    return {title: curve for title, curve in curves.items() if curve}


def draw(train: dict[str, Curve], valid: dict[str, Curve], name: str) -> Figure:
    titles = [title for title in {**valid, **train} if title != COMMONEST]
    rows = -(-len(titles) // COLUMNS)
    figure = Figure(figsize=(2.6 * COLUMNS, 2.1 * rows + 0.6), layout="constrained")
    legend = {}
    for number, title in enumerate(titles, start=1):
        axes = figure.add_subplot(rows, COLUMNS, number)
        for label, curve, style in (
            ("training", train.get(title), "C0-"),
            ("validation", valid.get(title), "C1.-"),
            ("always guessing the commonest label", valid.get(COMMONEST) if title == ACCURACY else None, "k:"),
        ):
            if curve:
                (legend[label],) = axes.plot(list(curve), list(curve.values()), style)
        axes.set_title(title, fontsize=10)
        axes.set_xlabel("update", fontsize=8)
        axes.set_xlim(left=0)
        if title == "Effective rank":  # a collapse is a fall towards 1, which a narrow axis would suggest too soon
            axes.set_ylim(0, 1.1 * max(valid[title].values()))
        axes.tick_params(labelsize=8)
    figure.suptitle(f"{name}, {max(train['Total loss']):,} updates")
    figure.legend(legend.values(), legend, loc="outside lower center", ncols=len(legend), frameon=False)
    return figure


def validation_table(valid: dict[str, Curve]) -> str:
    updates = min(valid["Total loss"]), max(valid["Total loss"])
    rows = [["Validation", *(f"At update {update:,}" for update in updates)], ["---"] * 3]
    rows += [[title, *(f"{curve[update]:.3g}" for update in updates)] for title, curve in valid.items()]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, metavar="RUN_DIR", help="the run folder, whose name is the picture's title")
    parser.add_argument("--out", type=Path, default=TUTORIAL_PICTURE, help="the picture (default: the tutorial's)")
    arguments = parser.parse_args()
    folders = [arguments.run / "tensorboard" / split for split in ("train", "valid")]
    train, valid = (read_curves(folder) if folder.is_dir() else {} for folder in folders)
    if not train:
        parser.error(f"{folders[0]} has no curves. Give the folder of a run that has logged some updates.")
    draw(train, valid, arguments.run.resolve().name).savefig(arguments.out, dpi=90)
    if valid:
        print(validation_table(valid))


if __name__ == "__main__":
    main()
