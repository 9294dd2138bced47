"""The steps of `mert finetune`: probe the frozen model, copy the audio, train and score."""

import logging
import os
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from mert_plugin.audio.decode import DecodeError
from mert_plugin.checkpoints.format import Checkpoint
from mert_plugin.checkpoints.sources import read_source
from mert_plugin.checkpoints.weights import weights_identity
from mert_plugin.config.paths import path_override
from mert_plugin.config.presets import read_yaml
from mert_plugin.data.corpus.targets import TARGET_FILE
from mert_plugin.encoders.loading import best_device, encoder_of, release_gpu_memory, subclass_name
from mert_plugin.errors import UserError
from mert_plugin.evaluation.copies import named_pairs
from mert_plugin.evaluation.folds import Folds
from mert_plugin.evaluation.kinds import Beats, Kind, Metrics, Segments
from mert_plugin.evaluation.run import Evaluation
from mert_plugin.evaluation.scoring import Interval, interval
from mert_plugin.evaluation.sources import ModelSource
from mert_plugin.evaluation.table import Table
from mert_plugin.finetuning.dataset import clip_file, with_splits, with_stored_splits, write_dataset
from mert_plugin.finetuning.recipe import Trained, recipe
from mert_plugin.inference.export.held_out import RESULT
from mert_plugin.inference.predict import Predictor
from mert_plugin.launch.planning.plan import Plan, Request, configure, make_plan
from mert_plugin.launch.planning.sizes import model_size
from mert_plugin.launch.planning.summary import describe
from mert_plugin.launch.planning.topology import Placement
from mert_plugin.storage.digests import digest
from mert_plugin.storage.outputs import Output, Work
from mert_plugin.storage.text import read_json
from mert_plugin.storage.writes import write_json, write_text

logger = logging.getLogger(__name__)

_INPUTS, _TARGET = "model, table, target or --layers", "--target"
_RANK, CONFIG = "--lora", "finetune.yaml"


def unrecorded_finetuning(output: Output) -> Work | None:
    """Recognise an output folder from the first release, which kept the digest of its inputs in finetune.json."""
    inputs, target = output.folder / "finetune.json", output.folder / "data" / TARGET_FILE
    if not inputs.is_file() or not isinstance(stored := read_json(inputs), dict) or "inputs" not in stored:
        return None
    name = {_TARGET: read_json(target)["name"].casefold()} if target.is_file() else {}
    return Work({_INPUTS: stored["inputs"], **name})


@dataclass(frozen=True)
class Settings:
    source: str
    folder: Path
    trained: Trained
    processes: int | None
    user_dir: Path | None
    overrides: Sequence[str]

    def checkpoint(self) -> Checkpoint:
        if name := subclass_name(checkpoint := read_source(self.source)):
            raise UserError(f"{self.source} is a model of your own, {name}. Fine-tune its export, from `mert export`.")
        return checkpoint

    def plan(
        self, checkpoint: Checkpoint, table: Table, file: Path, for_this_machine: bool, best_layer: int = -1
    ) -> Plan:
        """Write the run's config to `file`, and return its launch plan. `table` has splits."""
        assert table.splits is not None
        paths = {"data": str(self.folder / "data"), "run_dir": str(self.folder), "init_from": self.source}
        overrides = [*self.overrides, *([path_override("common.user_dir", self.user_dir)] if self.user_dir else [])]
        request = Request(str(file), Placement(1, self.processes, 0), overrides, paths)
        config = recipe(checkpoint, table.kind, table.splits, self.trained)
        if (self.folder / CONFIG).is_file() and any(self.folder.rglob("checkpoint*.pt")):
            begun = read_yaml(self.folder / CONFIG)  # a run keeps the warm-up and the precision that it began with
            config["lr_scheduler"], config["task"]["precision"] = (
                begun["lr_scheduler"],
                begun["task"].get("precision", "auto"),
            )
        else:
            write_text(file, yaml.safe_dump(config))
            updates = configure(request)[1].optimization.max_update
            config = recipe(checkpoint, table.kind, table.splits, self.trained, updates)
        if checkpoint.model.audio_extract_type == "mel_cnn":  # one of its layers has no pitch, and one is mostly pitch
            config["model"]["favoured_layer"] = best_layer
        write_text(file, yaml.safe_dump(config))
        return make_plan(request, os.environ, for_this_machine)


def dry_run(settings: Settings, table: Table) -> str:
    """Describe the plan, without decoding any audio or writing to the run folder."""
    checkpoint, stored = settings.checkpoint(), with_stored_splits(table, settings.folder / "data")
    table = stored or with_splits(table, Folds(table, table.audio))
    with tempfile.TemporaryDirectory() as scratch:
        plan = settings.plan(checkpoint, table, Path(scratch, CONFIG), for_this_machine=False)
        text, size = describe(plan).replace(scratch, str(settings.folder)), model_size(plan.run)
    assert table.splits is not None
    rows = ", ".join(f"{table.splits.count(split):,} {split}" for split in ("train", "valid", "test"))
    text += f"\n\nThe table's rows are {rows}, before any copies among them are left out."
    if size:
        trained, weight_bytes = (
            size.parameters - size.frozen_parameters,
            size.weight_bytes(plan.run, plan.topology.world_size),
        )
        text += f"\n{trained:,} of the encoder's {size.parameters:,} parameters are trained."
        text += f" Weights, gradients and optimiser state take {weight_bytes / 1e9:.3g} GB."
    return text


class Finetuning:
    def __init__(self, settings: Settings, table: Table, output: Output) -> None:
        """Check the inputs, then probe the frozen model."""
        if output.earlier is None and not output.is_empty():
            raise output.refusal("holds something other than a fine-tuning")
        self._settings, self._checkpoint = settings, settings.checkpoint()
        self._output, self._folder = output, output.folder
        try:
            self._work = self._probe_frozen(table)
        finally:
            release_gpu_memory()  # the workers need it

    def _probe_frozen(self, table: Table) -> Work:
        """Score the frozen probe and return the run's inputs. No GPU tensor outlives this call."""
        frozen, evaluation = (
            ModelSource(self._settings.source, encoder_of(self._checkpoint), best_device()),
            Evaluation([table]),
        )
        self._framing, (layers, rank) = frozen.framing, self._settings.trained
        rows = (table.kind.name, table.kind.truth, table.splits, table.groups, evaluation.clip_keys(table))
        inputs = digest(frozen.identity, *rows, layers, *filter(None, [table.folds]))
        work = Work({_INPUTS: inputs, _TARGET: table.task.name.casefold(), _RANK: rank})
        if earlier := self._output.earlier:
            earlier.settings.setdefault(_RANK, 0)  # the earlier releases had no LoRA
        self._output.require_same(work)
        store, begun = evaluation.extract([frozen], best_device()), with_stored_splits(table, self._folder / "data")
        self._table = begun or with_splits(table, evaluation.divide(table, store)[1])
        copies = evaluation.copies(self._table, store)
        if begun and copies.leaks:
            logger.warning(
                "This fine-tuning keeps the splits that it began with, but they share recordings, so its score is "
                "too high. For a fair score, start again with another --out:%s",
                named_pairs(begun, copies.leaks),
            )
        self._folds = Folds(self._table, copies.recordings)
        self._probe = evaluation.results(self._table, self._folds, [frozen], store)[frozen.key]
        return work

    def plan(self) -> Plan:
        """Write the run's config and corpus, and return its launch plan."""
        table, data, framing = self._table, self._folder / "data", self._framing
        self._output.record(self._work)
        plan = self._settings.plan(self._checkpoint, table, self._folder / CONFIG, True, self._probe.layer)
        write_dataset(table, data, framing.sample_rate_hz, framing.window_samples + 3 * framing.hop_samples)
        return plan

    def result(self) -> dict[str, Any]:
        """Score the fine-tuned model, on the same rows and bootstrap resamples as the frozen probe."""
        tuned, kind, folds = read_source(self._folder), self._table.kind, self._folds
        rows = folds.scored.tolist()
        predictions = list(Predictor(tuned).for_files(files := [clip_file(self._folder / "data", row) for row in rows]))
        for file, error in zip(files, predictions):
            if isinstance(error, DecodeError):
                raise UserError(f"{file} is {error}. Delete it, and run the same command again.")
        measured = _measured(kind, rows, predictions)
        score, resampled = (
            measured.score(np.ones(len(rows))),
            list(map(measured.score, folds.resamples(kind.resamples))),
        )
        probe = self._probe
        gain = score - probe.score
        result = {
            "target": self._table.task.name,
            "kind": kind.name,
            "metric": kind.metric,
            "weights": weights_identity(tuned.weights),
            "held_out_rows": len(rows),
            **_figures(score, interval(resampled, score)),
            **measured.extras,
            "frozen_probe": _figures(probe.score, probe.interval),
            "gain": _figures(gain, interval(np.subtract(resampled, probe.resampled), gain)),
        }
        write_json(self._folder / RESULT, result)
        return result


def _measured(kind: Kind, rows: Sequence[int], predictions: Sequence[Any]) -> Metrics:
    if isinstance(kind, Beats):
        return kind.measure_beats(rows, [each.beats for each in predictions], [each.downbeats for each in predictions])
    if isinstance(kind, Segments):
        return kind.measure_segments(rows, [each.segments for each in predictions])
    return kind.measure(rows, [np.array([list(each.scores.values())]) for each in predictions])


def _figures(score: float, ends: Interval) -> dict[str, float | None]:
    return {"score": score, "low": ends[0], "high": ends[1]}
