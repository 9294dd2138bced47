"""Report a run to the log, TensorBoard and Weights & Biases. Only rank 0 has a reporter."""

import importlib.util
import io
import itertools
import json
import logging
import os
import struct
import sys
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING

from fairseq.logging import metrics
from google.protobuf.message import DecodeError
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.hparams.summary_v2 import hparams_pb
from tensorboard.summary.writer.record_writer import RecordWriter
from torch.utils.tensorboard import summary

from mert_plugin.config.paths import BASELINE_FOLDERS, UNTRAINED_FOLDER
from mert_plugin.config.run import RunConfig
from mert_plugin.core.errors import UserError
from mert_plugin.core.files import append, unused_name, whole_file, write_text
from mert_plugin.training.progress import METERS, DataWait, Progress, Throughput
from mert_plugin.training.validation import RETRIEVAL, SCORE_PREFIX, Validation

if TYPE_CHECKING:
    from mert_plugin.training.state import Precision

logger = logging.getLogger(__name__)


# TensorBoard event files. None is held open, since a mounted bucket uploads a file only when it is closed.

_FILES = "events.out.tfevents.*"
_HEADER_BYTES, _FOOTER_BYTES = 12, 4  # a record: length, checksum, event, checksum
_FILE_BYTES = 4 << 20  # start a new file at this size: where appending fails, each write rewrites the file


def _events(content: bytes) -> Iterator[tuple[Event, int]]:
    """Yield each event with the offset of its end, up to the first record that is incomplete."""
    end = 0
    while end + _HEADER_BYTES <= len(content):
        start = end + _HEADER_BYTES
        (length,) = struct.unpack_from("<Q", content, end)
        if (end := start + length + _FOOTER_BYTES) > len(content):
            return
        try:
            event = Event.FromString(content[start : start + length])
        except DecodeError:
            return
        yield event, end


def cut_events(folder: Path, step: int) -> None:
    """Remove the events after `step`, which a restarted run will log again.

    They are kept beside their file, under a name that TensorBoard does not read.
    """
    for path in sorted(folder.glob(_FILES)):
        content = path.read_bytes()
        end = max(
            (end for _, end in itertools.takewhile(lambda each: each[0].step <= step, _events(content))), default=0
        )
        if end < len(content):
            with whole_file(folder / f"superseded{path.name.partition('tfevents')[2]}.after_{step}") as file:
                file.write(content[end:])
            with whole_file(path) as file:
                file.write(content[:end])


class EventWriter:
    def __init__(self, folder: Path, updates: int) -> None:
        """`updates` is the number of updates that the run has already made."""
        folder.mkdir(parents=True, exist_ok=True)
        cut_events(folder, updates or -1)  # a warm start validates at step 0
        self._folder, self._size = folder, _FILE_BYTES
        restart = Event(step=updates + 1, session_log=SessionLog(status=SessionLog.START))
        self._write([restart] if updates else [])  # tells a running TensorBoard to drop the later steps too

    def scalars(self) -> Iterator[tuple[int, dict[str, float]]]:
        """Yield each step that is in the files, with its numbers."""
        for path in sorted(self._folder.glob(_FILES)):
            for event, _ in _events(path.read_bytes()):
                if values := {
                    each.tag: each.simple_value for each in event.summary.value if each.HasField("simple_value")
                }:
                    yield event.step, values

    def add(self, step: int, summaries: Iterable[Summary]) -> None:
        self._write([Event(step=step, summary=Summary(value=[v for each in summaries for v in each.value]))])

    def _write(self, events: list[Event]) -> None:
        if self._size >= _FILE_BYTES:  # TensorBoard reads the files in the order of their names
            seconds, rest = divmod(time.time_ns(), 10**9)
            self._file, self._size = self._folder / f"events.out.tfevents.{seconds:010d}.{rest:09d}", 0
            events = [Event(file_version="brain.Event:2"), *events]
        records = RecordWriter(content := io.BytesIO())
        for event in events:
            event.wall_time = time.time()
            records.write(event.SerializeToString())
        append(self._file, content.getvalue())
        self._size += content.tell()


# A run in Weights & Biases: one across restarts, and a new one after each rollback.
# W&B ignores a step that it has seen, and only some accounts can rewind a run. So the run from before a rollback stays
# as it is, and its successor begins with a copy of the curves up to the rollback.

_ID_FILE, _ABANDONED = "wandb_id", "abandoned_wandb_id"
Logged = tuple[int, str, Mapping[str, float]]  # an update, a split and its values


def abandon_run(folder: Path) -> None:
    """Make the next start in this run folder begin a new run in W&B."""
    if (folder / _ID_FILE).is_file():
        (folder / _ID_FILE).rename(unused_name(folder / _ABANDONED))


class WandbRun:
    def __init__(self, run: RunConfig, history: Callable[[], Iterable[Logged]]) -> None:
        """A run that is new to W&B is first given its `history`, which is in the order of the updates."""
        if importlib.util.find_spec("wandb") is None:
            raise UserError("common.wandb_project needs the wandb package. Install it, or remove the option.")
        folder = run.folders().run
        if is_new := not (folder / _ID_FILE).is_file():
            write_text(folder / _ID_FILE, uuid.uuid4().hex[:12])
        rollbacks = len(list(folder.glob(f"{_ABANDONED}*")))
        suffix = f"-rollback-{rollbacks}" if rollbacks else ""
        own_id = os.environ.get("WANDB_RUN_ID")
        self._run = importlib.import_module("wandb").init(
            project=run.common.wandb_project,
            id=own_id + suffix if own_id else (folder / _ID_FILE).read_text(),
            name=os.environ.get("WANDB_NAME", folder.name) + suffix,
            resume=os.environ.get("WANDB_RESUME", "allow"),
            dir=os.environ.get("WANDB_DIR", str(folder)),
        )
        self._run.config.update(run.config, allow_val_change=True)
        for logged in history() if is_new else ():
            self.log(*logged)

    def log(self, update: int, split: str, scalars: Mapping[str, float]) -> None:
        self._run.log({f"{split}/{name}": value for name, value in scalars.items()}, step=update)

    def close(self) -> None:
        if not isinstance(sys.exc_info()[1], Exception):  # wandb itself marks a failed run, as the process exits
            self._run.finish()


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
            images = [summary.image(name, image, dataformats="HWC") for name, image in result.pictures().items()]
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


class TrainingLog:
    """Log the statistics of the training updates since the previous log line."""

    def __init__(
        self,
        run: RunConfig,
        progress: Progress,
        throughput: Throughput,
        precision: "Precision",
        reporter: Reporter | None,
    ) -> None:
        self._run, self._progress, self._throughput, self._precision = run, progress, throughput, precision
        self._reporter, self._data_wait = reporter, DataWait(run)
        self.logged = progress.updates  # the last update that was logged

    def write(self, learning_rate: float, seconds: float) -> None:
        """`seconds` is the training time so far."""
        updates, last = self._progress.updates, self._run.optimization.max_update
        scalars = {name: value for name, value in metrics.get_smoothed_values(METERS).items() if value is not None}
        metrics.reset_meters(METERS)
        scalars |= {"lr": learning_rate, **self._throughput.take(last - updates if last else None)}
        if hours := self._run.task.train_hours:
            scalars["speed/hours_left"] = max(0.0, hours - seconds / 3600)
        if self._precision.name == "fp16":
            scalars["loss_scale"] = self._precision.loss_scale
        if self._reporter is not None:
            self._reporter.training(updates, self._progress.epoch, scalars)
            self._data_wait.see(scalars, updates - self.logged)
        self.logged = updates
