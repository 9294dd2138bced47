"""The steps of `mert finetune`: probe the frozen model, copy the audio, train and score."""

import logging
import math
import os
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import yaml

from mert_plugin.config.model import WINDOW_SECONDS
from mert_plugin.config.paths import path_override
from mert_plugin.config.presets import read_yaml
from mert_plugin.config.task import CLASSIFIER, FINETUNING_TASK, SUPERVISED
from mert_plugin.core.errors import UserError
from mert_plugin.core.files import digest, write_json, write_text
from mert_plugin.core.outputs import Output, Provenance
from mert_plugin.dsp.decoding import DecodeError
from mert_plugin.encoders import family_of
from mert_plugin.encoders.checkpoints.format import Checkpoint, weights_identity
from mert_plugin.encoders.checkpoints.sources import read_source
from mert_plugin.encoders.loading import best_device, encoder_of, release_gpu_memory, subclass_name
from mert_plugin.evaluation.features import ModelSource
from mert_plugin.evaluation.folds import Folds, named_pairs
from mert_plugin.evaluation.kinds import Beats, Kind, Metrics, Segments
from mert_plugin.evaluation.run import Evaluation
from mert_plugin.evaluation.scoring import Interval, interval
from mert_plugin.evaluation.supervised import clip_file, with_splits, with_stored_splits, write_dataset
from mert_plugin.evaluation.table import Table
from mert_plugin.inference.export.model_card import RESULT
from mert_plugin.inference.predict import Predictor
from mert_plugin.launch.plan import Placement, Plan, Request, configure, make_plan
from mert_plugin.launch.sizes import model_size
from mert_plugin.launch.summary import describe

logger = logging.getLogger(__name__)

EPOCHS = 10
CLIP_SCHEDULE, FRAME_SCHEDULE = (16, 1000), (8, 600)  # the clips in a batch, and the least number of updates
LR_TIMES_WIDTH = 0.05  # a wider model gets a lower learning rate
CONFIG = "finetune.yaml"
_INPUTS, _TARGET, _RANK = "model, table, target or --layers", "--target", "--lora"  # what a folder was begun with


def _transposition(kind: Kind) -> dict[str, Any]:
    """Transposition changes pitch and speed together. It is used only where the labels are known to follow it."""
    if kind.name == "key" or (isinstance(kind, Segments) and kind.are_chords):
        return {"transpose_semitones": 6, "whole_semitones": True, "random_eq_db": 6}
    return {"transpose_semitones": 4, "random_eq_db": 6} if kind.name == "beats" else {}


class Trained(NamedTuple):
    """Which weights a fine-tuning changes."""

    layers: int = -1  # how many top layers; -1 is the whole encoder
    lora_rank: int = 0


def _recipe(
    source: Checkpoint, kind: Kind, splits: Sequence[str], trained: Trained, updates: int | None = None
) -> dict[str, Any]:
    """Return the fine-tuning config for rows in these `splits`. A user may have chosen the `updates`."""
    names = family_of(source.model, source.task.sample_rate).weight_options
    # A loss at every frame learns more from each clip. The key's head has one too.
    batch_clips, least_updates = FRAME_SCHEDULE if kind.rate_hz or kind.name == "key" else CLIP_SCHEDULE
    warmup_updates = min(least_updates, updates or least_updates) // 10
    return {
        "extends": "base",
        "distributed_training": {"distributed_world_size": 1, "nprocs_per_node": 1},
        "task": {
            "_name": FINETUNING_TASK,
            "labels": [],
            "sample_rate": source.task.sample_rate,
            "normalize": source.task.normalize,
            "max_sample_size": round(WINDOW_SECONDS * source.task.sample_rate),
            "min_sample_size": 0,
            "pad_audio": True,
            "precision": "fastest",
            "random_gain_db": [-18, 6],
            **_transposition(kind),
        },
        "dataset": {
            "batch_size": batch_clips,
            "num_workers": 1,
            "disable_validation": "valid" not in splits,
            "validate_interval_updates": 250,
        },
        "model": {
            "_name": CLASSIFIER,
            **{name: getattr(source.model, name) for name in (*names, "dropout")},
            "attention_dropout": 0.0,
            "mixture_prob": 0.0,
            "audio_cqt_loss_m": False,
            "trained_layers": trained.layers,
            "lora_rank": trained.lora_rank,
        },
        "criterion": {"_name": SUPERVISED},
        "optimization": {
            "max_update": max(least_updates, EPOCHS * math.ceil(splits.count("train") / batch_clips)),
            "lr": [LR_TIMES_WIDTH / source.model.encoder_embed_dim],
            "clip_norm": 1.0,
        },
        "lr_scheduler": {"_name": "hold_decay", "warmup_updates": warmup_updates, "decay_share": 0.6},
    }


@dataclass(frozen=True)
class FinetuningSettings:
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
        config = _recipe(checkpoint, table.kind, table.splits, self.trained)
        if (self.folder / CONFIG).is_file() and any(self.folder.rglob("checkpoint*.pt")):
            begun = read_yaml(self.folder / CONFIG)  # a run keeps the warm-up and the precision that it began with
            config["lr_scheduler"] = begun["lr_scheduler"]
            config["task"]["precision"] = begun["task"].get("precision", "auto")
        else:
            write_text(file, yaml.safe_dump(config))
            updates = configure(request)[1].optimization.max_update
            config = _recipe(checkpoint, table.kind, table.splits, self.trained, updates)
        if checkpoint.model.audio_extract_type == "mel_cnn":  # one of its layers has no pitch, and one is mostly pitch
            config["model"]["favoured_layer"] = best_layer
        write_text(file, yaml.safe_dump(config))
        return make_plan(request, os.environ, for_this_machine)


def dry_run(settings: FinetuningSettings, table: Table) -> str:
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
        trained = size.parameters - size.frozen_parameters
        weight_bytes = size.weight_bytes(plan.run, plan.topology.world_size)
        text += f"\n{trained:,} of the encoder's {size.parameters:,} parameters are trained."
        text += f" Weights, gradients and optimiser state take {weight_bytes / 1e9:.3g} GB."
    return text


class Finetuning:
    def __init__(self, settings: FinetuningSettings, table: Table, output: Output) -> None:
        """Check the inputs, then probe the frozen model."""
        if output.earlier is None and not output.is_empty():
            raise output.refusal("holds something other than a fine-tuning")
        self._settings, self._checkpoint = settings, settings.checkpoint()
        self._output, self._folder = output, output.folder
        try:
            self._provenance = self._probe_frozen(table)
        finally:
            release_gpu_memory()  # the workers need it

    def _probe_frozen(self, table: Table) -> Provenance:
        """Score the frozen probe and return the run's inputs. No GPU tensor outlives this call."""
        frozen = ModelSource(self._settings.source, encoder_of(self._checkpoint), best_device())
        evaluation = Evaluation([table])
        self._framing, (layers, rank) = frozen.framing, self._settings.trained
        rows = (table.kind.name, table.kind.truth, table.splits, table.groups, evaluation.clip_keys(table))
        inputs = digest(frozen.identity, *rows, layers, *filter(None, [table.folds]))
        provenance = Provenance({_INPUTS: inputs, _TARGET: table.task.name.casefold(), _RANK: rank})
        self._output.require_same(provenance)
        evaluation.extract([frozen], best_device())
        begun = with_stored_splits(table, self._folder / "data")
        self._table = begun or with_splits(table, evaluation.divide(table)[1])
        copies = evaluation.copies(self._table)
        if begun and copies.leaks:
            logger.warning(
                "This fine-tuning keeps the splits that it began with, but they share recordings, so its score is "
                "too high. For a fair score, start again with another --out:%s",
                named_pairs(begun, copies.leaks),
            )
        self._folds = Folds(self._table, copies.recordings)
        self._probe = evaluation.results(self._table, self._folds, [frozen])[frozen.key]
        return provenance

    def plan(self) -> Plan:
        """Write the run's config and corpus, and return its launch plan."""
        table, data, framing = self._table, self._folder / "data", self._framing
        self._output.record(self._provenance)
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
        score, probe = measured.score(np.ones(len(rows))), self._probe
        resampled = list(map(measured.score, folds.resamples(kind.resamples)))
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
