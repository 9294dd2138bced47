"""Report a run to the log, TensorBoard and Weights & Biases. Only rank 0 has a reporter."""

import json
import logging
from collections.abc import Mapping
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from statistics import fmean

from torch.utils.tensorboard import summary

from mert_plugin.config.run import RunConfig
from mert_plugin.storage.writes import append
from mert_plugin.training.reporting.events import EventWriter
from mert_plugin.training.reporting.wandb_run import Logged, WandbRun
from mert_plugin.training.validation.loop import SCORE_PREFIX, Validation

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
            for name in ("train", *run.valid_splits, *["eval"] * bool(run.suite)):
                self._writers[name] = EventWriter(folder / name, updates)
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

    def scores(self, update: int, scores: Mapping[str, float]) -> None:
        parts = [f"{name.removeprefix(SCORE_PREFIX)} {score:.1%}" for name, score in scores.items()]
        self._report("eval", update, scores, [f"scores at update {update}", *parts])

    def validation(self, split: str, update: int, result: Validation) -> None:
        scalars = result.scalars
        parts = [f"{split} at update {update}", *_quality(scalars)]
        parts += [f"effective rank {scalars['effective_rank']:.1f}"] if "effective_rank" in scalars else []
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
        if name in self._writers:
            self._writers[name].add(update, [summary.scalar(tag, float(value)) for tag, value in scalars.items()])
        if self._wandb is not None:
            self._wandb.log(update, name, scalars)


def _quality(scalars: Mapping[str, float]) -> list[str]:
    parts = [f"loss {scalars['loss']:.3f}"] if "loss" in scalars else []
    for prefix, title in (("accuracy/", "accuracy"), ("commonest/", "commonest label")):
        if values := [value for name, value in scalars.items() if name.startswith(prefix)]:
            parts.append(f"{title} {fmean(values):.1%}")
    labels = {name.removeprefix("accuracy/") for name in scalars if name.startswith("accuracy/")} | {"feature_penalty"}
    terms = {name[5:]: value for name, value in scalars.items() if name.startswith("loss/") and name[5:] not in labels}
    return parts + [f"{name} {value:.4f}" for name, value in terms.items()]
