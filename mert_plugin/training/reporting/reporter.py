"""Report a run to the log, TensorBoard and Weights & Biases. Only rank 0 has a reporter."""

import json
import logging
from collections.abc import Mapping
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from statistics import fmean

from tensorboard.plugins.hparams.summary_v2 import hparams_pb
from torch.utils.tensorboard import summary

from mert_plugin.config.folders import BASELINE_FOLDERS, UNTRAINED_FOLDER
from mert_plugin.config.run import RunConfig
from mert_plugin.storage.writes import append
from mert_plugin.training.reporting.events import EventWriter
from mert_plugin.training.reporting.wandb_run import Logged, WandbRun
from mert_plugin.training.validation.loop import RETRIEVAL, SCORE_PREFIX, Validation

logger = logging.getLogger(__name__)


class LogFile(logging.Handler):
    """Closes the file after each line, so that the log reaches a mounted bucket even if the machine is lost."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        self._path = path

    def emit(self, record: logging.LogRecord) -> None:
        with suppress(OSError):  # the line is on the screen too, and a full disk is reported by the next save
            append(self._path, f"{self.format(record)}\n".encode("utf-8", "backslashreplace"))


class Reporter:
    def __init__(self, run: RunConfig, updates: int) -> None:
        """`updates` is the number of updates that the run has already made."""
        self._run = run
        self._writers: dict[str, EventWriter] = {}
        if (folder := run.folders().tensorboard) is not None:
            for name in ("train", *run.valid_splits, *("eval", *BASELINE_FOLDERS) * bool(run.suite)):
                self._writers[name] = EventWriter(folder / name, updates)
            if not updates:  # above the others, so that the HParams page shows their metrics in this run's row
                EventWriter(folder, 0).add(0, [hparams_pb(_hyperparameters(run))])
        self._wandb = WandbRun(run, self._history) if run.common.wandb_project else None

    def _history(self) -> list[Logged]:
        logged = ((step, name, values) for name, writer in self._writers.items() for step, values in writer.scalars())
        return sorted(logged, key=lambda entry: entry[0])

    def close(self) -> None:
        if self._wandb is not None:
            self._wandb.close()

    def training(self, update: int, epoch: int, scalars: Mapping[str, float]) -> None:
        last = 0 if self._run.task.train_hours else self._run.optimization.max_update
        parts = [
            f"update {update}{f'/{last}' if last else ''}",
            f"epoch {epoch}",
            *_quality(scalars),
            f"lr {scalars['lr']:.2e}",
            f"gnorm {scalars['gnorm']:.3g}",
            f"{scalars['speed/audio_seconds_per_second']:.1f} s of audio/s",
            f"{scalars['speed/tflops']:.3g} TFLOP/s",
            f"data wait {scalars['speed/data_wait_share']:.0%}",
            f"peak {scalars['speed/peak_memory_gb']:.1f} GB",
        ]
        if "speed/hours_left" in scalars:
            parts.append(f"{timedelta(seconds=round(3600 * scalars['speed/hours_left']))} left")
        self._report("train", update, {**scalars, "epoch": epoch}, parts)

    def scores(
        self,
        update: int,
        scores: Mapping[str, float],
        layers: Mapping[str, int],
        baselines: Mapping[str, Mapping[str, float]],
    ) -> None:
        """Each baseline has a folder of its own, so that TensorBoard draws it as a level line in the same charts."""
        parts = [
            f"{name.removeprefix(SCORE_PREFIX)} {score:.1%} (untrained {baselines[UNTRAINED_FOLDER][name]:.1%})"
            for name, score in scores.items()
        ]
        best = {f"best_layer/{task}": layer for task, layer in layers.items()}
        self._report("eval", update, {**scores, **best}, [f"scores at update {update}", *parts])
        for name, values in baselines.items():
            self._record(name, update, values)

    def validation(self, split: str, update: int, result: Validation) -> None:
        scalars = result.scalars
        parts = [f"{split} at update {update}", *_quality(scalars)]
        parts += [f"effective rank {scalars['effective_rank']:.1f}"] if "effective_rank" in scalars else []
        if RETRIEVAL in scalars:
            gain = scalars.get(f"{RETRIEVAL}_gain")
            parts.append(f"retrieval {scalars[RETRIEVAL]:.1%}" + ("" if gain is None else f" ({100 * gain:+.1f})"))
        self._report(split, update, scalars, parts)
        if split in self._writers and "effective_rank" in scalars:
            from mert_plugin.training.reporting.pictures import pictures  # matplotlib takes a while to import

            images = [summary.image(name, image, dataformats="HWC") for name, image in pictures(result).items()]
            self._writers[split].add(update, images)

    def _report(self, name: str, update: int, scalars: Mapping[str, float], parts: list[str]) -> None:
        if self._run.common.log_format == "json":
            logger.info(json.dumps({"split": name, "num_updates": update, **scalars}))
        elif self._run.common.log_format != "none":
            logger.info(" | ".join(parts))
        self._record(name, update, scalars)

    def _record(self, name: str, update: int, scalars: Mapping[str, float]) -> None:
        if name in self._writers:
            self._writers[name].add(update, [summary.scalar(tag, float(value)) for tag, value in scalars.items()])
        if self._wandb is not None:
            self._wandb.log(update, name, scalars)


def _hyperparameters(run: RunConfig) -> dict[str, bool | int | float | str]:
    sections = ("task", "model", "criterion", "optimization", "optimizer", "lr_scheduler")
    options = run.shared_options().items()
    shown = {key: value for key, value in options if key.startswith((*sections, "common.seed", "dataset.max_tokens"))}
    return {
        key: value if isinstance(value, bool | int | float) else ascii(value).strip("'") for key, value in shown.items()
    }


def _quality(scalars: Mapping[str, float]) -> list[str]:
    parts = [f"loss {scalars['loss']:.3f}"] if "loss" in scalars else []
    for prefix, title in (("accuracy/", "accuracy"), ("commonest/", "commonest label")):
        if values := [value for name, value in scalars.items() if name.startswith(prefix)]:
            parts.append(f"{title} {fmean(values):.1%}")
    labels = {name.removeprefix("accuracy/") for name in scalars if name.startswith("accuracy/")} | {"feature_penalty"}
    terms = {name[5:]: value for name, value in scalars.items() if name.startswith("loss/") and name[5:] not in labels}
    return parts + [f"{name} {value:.4f}" for name, value in terms.items()]
