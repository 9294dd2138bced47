"""The checkpoint file: fairseq's layout, with only tensors and plain values. Original MERT checkpoints load too."""

import hashlib
import json
import pickle
import re
import warnings
import zipfile
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path, PureWindowsPath
from typing import IO, Any

import numpy as np
import torch
from torch import Tensor

from mert_plugin.config.checkpoint_folder import MODEL_PREFIX
from mert_plugin.config.model import ModelOptions
from mert_plugin.config.paths import decode_path
from mert_plugin.config.support import refuse_unsupported
from mert_plugin.config.task import SPECIAL_ROWS, TASK_NAME, LabelSet, TaskOptions, code_symbols, teacher_name
from mert_plugin.core.errors import UserError
from mert_plugin.data.provenance import TEACHERS_FOLDER
from mert_plugin.encoders.checkpoints import migration
from mert_plugin.encoders.checkpoints.migration import RunState, as_extra_state, from_extra_state, renamed

# Loading a file of tensors without running anything from it.


class DamagedCheckpoint(UserError):
    """The file is truncated or corrupt, as opposed to intact but of another kind."""


class _Dictionary:
    """A stand-in for a pickled fairseq `Dictionary`, the only class on the allow-list."""


def safe_load(source: Path | IO[bytes], name: str) -> Any:
    """Call `torch.load` without running any code from the file."""
    try:
        with (
            warnings.catch_warnings(),
            torch.serialization.safe_globals([(_Dictionary, "fairseq.data.dictionary.Dictionary")]),
        ):
            warnings.simplefilter("ignore")
            mmap = isinstance(source, Path) and zipfile.is_zipfile(source)
            return torch.load(source, map_location="cpu", weights_only=True, mmap=mmap)
    except (FileNotFoundError, PermissionError, IsADirectoryError) as error:
        raise UserError(f"Cannot read {name}: {error.strerror}.") from None
    except MemoryError:
        raise
    except Exception as error:  # random bytes can make the unpickler raise nearly anything
        if isinstance(error, pickle.UnpicklingError) and _is_pickle(source):
            found = re.search(r"GLOBAL (\S+)", str(error))
            raise UserError(
                f"{name} holds {found[1] if found else 'objects'}, not just tensors and plain values. Loading it could "
                "run code, so it was refused. Move it away, or use another checkpoint."
            ) from None
        raise DamagedCheckpoint(
            f"{name} is damaged, or is not a checkpoint ({type(error).__name__}). Use another checkpoint."
        ) from None


def _is_pickle(source: Path | IO[bytes]) -> bool:
    if not isinstance(source, Path) or zipfile.is_zipfile(source):
        return True
    with open(source, "rb") as file:
        return re.match(rb"\x80[\x02-\x05]|c\w+(\.\w+)*\n", file.read(64)) is not None


def verify(path: Path) -> None:
    """Check the archive's checksums, which torch does not."""
    if not zipfile.is_zipfile(path):
        return  # left to `safe_load`
    try:
        with zipfile.ZipFile(path) as archive:
            bad = archive.testzip()
    except (zipfile.BadZipFile, EOFError, ValueError, NotImplementedError, RuntimeError) as error:
        bad = str(error)
    if bad:
        raise DamagedCheckpoint(f"{path} is damaged ({bad} fails its checksum). Use another checkpoint.")


FORMAT_VERSION = 1
LABEL_KEYS = ("symbols", "teachers", "dictionaries")  # keys in a task's state; the last is the original MERT's
TARGET = "target"  # in the state of a fine-tuning task
PROBE = "probe"  # beside the target, if the head is a probe: its shape and its score
LINEAGE = "lineage"  # among the attachments: the `base_model` names and `license` names that it descends from
CRITERION_PREFIX = "criterion."  # marks the criterion's parameters in `Checkpoint.optimizer`


@dataclass
class Checkpoint:
    """Model weights and their options. A training checkpoint also has the state needed to resume."""

    source: str
    model: ModelOptions
    task: TaskOptions
    weights: dict[str, Tensor]
    label_sets: dict[str, LabelSet] = field(default_factory=dict)
    config: dict[str, Any] = field(default_factory=dict)
    updates: int = 0
    criterion: dict[str, Tensor] = field(default_factory=dict)  # its parameters and buffers
    criterion_name: str = "MertCriterion"
    task_state: dict[str, Any] = field(default_factory=dict)  # besides the label sets
    run_state: RunState = field(default_factory=dict)
    attachments: dict[str, Any] = field(default_factory=dict)  # files stored with the weights, such as teachers

    @property
    def optimizer(self) -> dict[str, dict[str, Any]] | None:
        """The optimiser's state for each parameter, by name."""
        return self.run_state.get("optimizer", {}).get("state")

    def with_parameter(self, name: str, change: Callable[[Any], Any]) -> "Checkpoint":
        """Return a copy with `change` applied to one parameter, its EMA and its optimiser state."""
        state = dict(self.run_state)
        if name in (average := state.get("average", {})):
            state["average"] = {**average, name: change(average[name])}
        if self.optimizer and name in self.optimizer:
            own = {key: change(value) for key, value in self.optimizer[name].items()}
            state["optimizer"] = {**state["optimizer"], "state": {**self.optimizer, name: own}}
        return replace(self, weights={**self.weights, name: change(self.weights[name])}, run_state=state)

    @property
    def symbols(self) -> dict[str, list[str]]:
        """The dictionary symbols of each label set that is read from label files."""
        return label_state(self.label_sets.values())["symbols"]

    def for_sharing(self) -> "Checkpoint":
        """Return a copy with only the weights, label sets and options: no optimiser state and no local paths."""
        sections = {"task": {"_name": TASK_NAME, **vars(self.task)}, "model": {"_name": "mert", **vars(self.model)}}
        config = {name: {**own, **self.config.get(name, {})} for name, own in sections.items()}
        config["task"] |= {
            "data": TaskOptions.data,
            "more_data": [],
            "data_weights": [],
            **dict.fromkeys(("label_dir", "cache_dir", "run_dir", "evaluate")),
        }
        config["model"]["heads"] = _without_folders(self.model.named_heads)
        facts = self.source, self.model, self.task, self.weights, self.label_sets, config, self.updates
        return Checkpoint(*facts, task_state=self.task_state)


def lineage_of(*models: Checkpoint) -> dict[str, list[str]]:
    """Join the lineages of models. It is empty if none descends from a published one."""
    lineages = [model.attachments.get(LINEAGE, {}) for model in models]
    joined = {key: [name for each in lineages for name in each.get(key, ())] for key in ("base_model", "license")}
    return {key: list(dict.fromkeys(names)) for key, names in joined.items() if names}


def _without_folders(value: Any) -> Any:
    """Options in which each absolute path, such as a distilled teacher's, is cut down to its last name."""
    if isinstance(value, dict):
        return {key: _without_folders(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_without_folders, value))
    return decode_path(value).name if isinstance(value, str) and decode_path(value).is_absolute() else value


def label_state(label_sets: Iterable[LabelSet]) -> dict[str, Any]:
    """Convert label sets to the plain values that a task's state stores."""
    sets = list(label_sets)
    return {
        "symbols": {each.name: list(each.symbols) for each in sets if each.online_teacher is None},
        "teachers": {
            each.name: {"identity": each.identity, "examples": dict(each.examples), "rows": each.rows} for each in sets
        },
    }


def stored_label_sets(task_state: Mapping[str, Any], task: TaskOptions) -> dict[str, LabelSet]:
    """Rebuild the label sets that are read from label files, given a task's stored state."""
    symbols = task_state.get("symbols")
    if symbols is None:
        symbols = {name: each.symbols for name, each in zip(task.label_names, task_state.get("dictionaries", ()))}
    teachers = {name: task_state.get("teachers", {}).get(name, {}) for name in task.file_labels if name in symbols}
    return {
        name: LabelSet(name, task.label_rate, tuple(symbols[name]), None, of.get("identity"), of.get("examples", {}))
        for name, of in teachers.items()
    }


def _online_label_sets(task_state: Mapping[str, Any], task: TaskOptions, model: ModelOptions) -> dict[str, LabelSet]:
    sets = {}
    for teacher, names in task.online_labels.items():
        for name in names:
            of = task_state.get("teachers", {}).get(name, {})
            codes = of["rows"] - SPECIAL_ROWS if of else model.rq_codebook_size
            sets[name] = LabelSet(name, task.label_rate, code_symbols(codes), teacher, of.get("identity"))
    return sets


def _names_our_task(config: Mapping[str, Any]) -> bool:
    return bool((config.get("task") or {}).get("_name") == TASK_NAME)


def read_checkpoint(source: Path | IO[bytes], name: str | None = None) -> Checkpoint:
    name = name or str(source)
    state = safe_load(source, name)
    config = state.get("cfg") if isinstance(state, dict) else None
    is_ours = isinstance(config, dict) and "format_version" in state  # whatever its task is called
    if not isinstance(config, dict) or "model" not in state or not (is_ours or _names_our_task(config)):
        raise UserError(f"{name} is not a MERT checkpoint: it lacks the weights or the config of a {TASK_NAME} run.")
    if state.get("format_version", 0) > FORMAT_VERSION:
        raise UserError(f"{name} has format {state['format_version']}, too new for this release. Upgrade mert_plugin.")
    try:
        refuse_unsupported(config, only={"model": migration.ENCODER_CHANGES})
        model, task = ModelOptions.of(config["model"]), TaskOptions.of(config["task"])
        if model.feature_extractor_cqt and not is_ours:  # the original MERT frames its CQT differently
            raise UserError("model.feature_extractor_cqt=True is not supported in original MERT checkpoints.")
    except UserError as error:
        raise UserError(f"{name} was trained with options that mert_plugin does not support: {error}") from None
    task_state, history = state.get("task_state") or {}, (state.get("optimizer_history") or [{}])[-1]
    stored = renamed(migration.without_kernels(state["model"]), TARGET in task_state, for_file=False)
    weights = {key: t.float() if t.dtype in (torch.float16, torch.bfloat16) else t for key, t in stored.items()}
    for option in migration.untrained_heads(model, weights).values():
        setattr(model, option, False)
    if is_ours and "layerdrop_per_update" not in config["task"]:  # as every run did before there was that option
        task.layerdrop_per_update = model.encoder_layerdrop > 0
    checkpoint = Checkpoint(
        name,
        model,
        task,
        weights,
        stored_label_sets(task_state, task) | _online_label_sets(task_state, task, model),
        config,
        history.get("num_updates", 0),
        criterion=dict(state.get("criterion") or {}),
        task_state={key: value for key, value in task_state.items() if key not in LABEL_KEYS},
    )
    checkpoint.run_state, checkpoint.attachments = from_extra_state(state.get("extra_state") or {})
    if checkpoint.updates:
        _read_run_state(checkpoint, history, state.get("last_optimizer_state"), is_ours)
    return checkpoint


def _read_run_state(checkpoint: Checkpoint, history: Mapping[str, Any], optimizer: Any, is_ours: bool) -> None:
    """Add the parts of the run state that fairseq's layout stores outside `extra_state`."""
    parts, names = checkpoint.run_state, _tensor_names(checkpoint)
    if not is_ours:
        own = {"name": "MertAdam", "state": migration.adam_by_name(optimizer, checkpoint.weights)}
    else:
        by_name = optimizer and {names[number]: entry for number, entry in optimizer["state"].items()}
        own = {"name": history["optimizer_name"], "state": by_name}
    parts.setdefault("optimizer", {}).update(own)
    parts.setdefault("learning_rate", {}).update(
        scheduler=history.get("lr_scheduler_state") or {},
        name=(checkpoint.config.get("lr_scheduler") or {}).get("_name"),
    )
    parts.setdefault("ranking", {})["metric"] = (checkpoint.config.get("checkpoint") or {}).get(
        "best_checkpoint_metric"
    )
    if "average" in parts:
        parts["average"] = renamed(parts["average"], TARGET in checkpoint.task_state, for_file=False)
    migration.complete_run_state(parts)


def _tensor_names(checkpoint: Checkpoint) -> list[str]:
    """List the tensor names in the order by which the optimiser state is numbered."""
    return [*checkpoint.weights, *(CRITERION_PREFIX + name for name in checkpoint.criterion)]


def checkpoint_state(checkpoint: Checkpoint) -> dict[str, Any]:
    """Convert a checkpoint to the dictionary that `torch.save` writes."""
    parts, is_fine_tuned = (
        {part: dict(own) for part, own in checkpoint.run_state.items()},
        TARGET in checkpoint.task_state,
    )
    optimizer, rate = parts.get("optimizer", {}), parts.get("learning_rate", {})
    for part, key in ((optimizer, "state"), (rate, "name"), (parts.get("ranking", {}), "metric")):
        part.pop(key, None)  # the first is numbered below, and the config has the others
    history = {
        "criterion_name": checkpoint.criterion_name,
        "optimizer_name": optimizer.pop("name", "MertAdam"),
        "lr_scheduler_state": rate.pop("scheduler", {}),
        "num_updates": checkpoint.updates,
    }
    if "average" in parts:
        parts["average"] = renamed(parts["average"], is_fine_tuned, for_file=True)
    state = {
        "format_version": FORMAT_VERSION,
        "args": None,
        "cfg": checkpoint.config,
        "model": renamed(checkpoint.weights, is_fine_tuned, for_file=True),
        "criterion": checkpoint.criterion or None,
        "optimizer_history": [history],
        "task_state": {**checkpoint.task_state, **label_state(checkpoint.label_sets.values())},
        "extra_state": {**checkpoint.attachments, **as_extra_state(parts)},
    }
    if (by_name := checkpoint.optimizer) is not None:
        names = _tensor_names(checkpoint)
        state["last_optimizer_state"] = {
            "state": {number: by_name[name] for number, name in enumerate(names) if name in by_name},
            "param_groups": [{"params": list(range(len(names)))}],
        }
    return state


# What is computed from a model's weights alone: their digest, and their sum with the changes of LoRA.

LOW_RANK_GAIN = 10.0  # LoRA's two matrices learn this much faster than full weights would
_LOW_RANK_ALPHA = 32.0


def low_rank_scale(rank: int) -> float:
    """The factor on the product of LoRA's stored matrices."""
    return LOW_RANK_GAIN**2 * _LOW_RANK_ALPHA / rank


def merged_low_rank(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Add each change of LoRA to its layer's weight, so that the result is a plain model."""
    merged = dict(weights)
    for layer in [name.removesuffix("lora_up") for name in weights if name.endswith(".lora_up")]:
        up, down = merged.pop(f"{layer}lora_up"), merged.pop(f"{layer}lora_down")
        merged[f"{layer}weight"] = torch.addmm(weights[f"{layer}weight"], up, down, alpha=low_rank_scale(len(down)))
    return merged


def weights_identity(weights: Mapping[str, Tensor]) -> str:
    """Return a digest of the tensors' bytes, which differs between any two checkpoints of a run."""
    whole = hashlib.sha256()
    for name in sorted(weights):
        whole.update(weights[name].detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data)
    return whole.hexdigest()[:16]


# Teacher files stored inside a checkpoint, so that new music can be labelled by the same teachers.

TEACHER_FILES = "teacher_files"  # in `Checkpoint.attachments`
EXTERNAL_MODEL = "external.json"  # names the model teacher's encoder, if that is not MERT and so is not copied
MOST_CARRIED_BYTES = 16 << 20  # in each checkpoint of a run

Files = dict[str, dict[str, torch.Tensor]]  # the bytes of each file of each teacher


def paths_in(corpus: Path, teacher: str) -> list[Path]:
    """List the files that a teacher fitted or downloaded, without its record of the labels written for `corpus`."""
    files = sorted((corpus / TEACHERS_FOLDER / teacher).glob("[!.]*"))
    return [file for file in files if file.is_file() and file.name != "written.json"]


def read_files(paths: list[Path]) -> dict[str, torch.Tensor]:
    return {path.name: torch.from_numpy(np.fromfile(path, np.uint8)) for path in paths}


def _paths(checkpoint: Checkpoint, may_fetch: bool) -> dict[str, list[Path]]:
    """Find the files of each of the checkpoint's teachers that is still in the run's corpus."""
    from mert_plugin.data.corpus import open_corpus  # loading a model needs no audio library

    corpus = open_corpus(checkpoint.task)
    found = corpus.labels.identities(checkpoint.symbols) if may_fetch or not corpus.is_remote else {}
    same = [label for label, identity in found.items() if checkpoint.label_sets[label].identity in (identity, None)]
    return {name: paths_in(corpus.labels.folder, name) for name in map(teacher_name, same)}


def small_teacher_files(run: Checkpoint) -> Files:
    found = _paths(run, may_fetch=True)
    sizes = {name: (paths, sum(path.stat().st_size for path in paths)) for name, paths in found.items()}
    return {name: read_files(paths) for name, (paths, size) in sizes.items() if size <= MOST_CARRIED_BYTES}


def teacher_files(checkpoint: Checkpoint) -> Files:
    """Return each label teacher's files, from the checkpoint or else from the corpus that it was trained on."""
    carried: Files = checkpoint.attachments.get(TEACHER_FILES, {})
    for name in (name for teacher, files in carried.items() for name in (teacher, *files)):
        if not re.fullmatch(r"\w[\w.-]*", name):
            raise UserError(
                f"{checkpoint.source} contains a teacher file with the unsafe name {name!r}. Use another checkpoint."
            )
    found = _paths(checkpoint, may_fetch=False)  # a downloaded checkpoint may name any URL
    return {name: read_files(paths) for name, paths in found.items() if name not in carried} | carried


def without_paths(files: Files) -> Files:
    """Remove local paths before sharing. A teacher model read from a folder is then known only by its identity."""
    shared = {teacher: dict(own) for teacher, own in files.items()}
    for own in shared.values():
        for name in own.keys() & {"model.json", EXTERNAL_MODEL}:
            record = json.loads(own[name].numpy().tobytes())
            source = re.sub(rf"^{MODEL_PREFIX}:", "", str(record.get("model", "")))
            if PureWindowsPath(source).anchor:  # a POSIX path has an anchor too, and a hub name has none
                del record["model"]
                own[name] = torch.tensor(list(json.dumps(record).encode()), dtype=torch.uint8)
    return shared


def labels_without_teacher(checkpoint: Checkpoint, files: Files) -> list[str]:
    """List the checkpoint's label sets whose teacher is not among `files`."""
    return [name for name in checkpoint.symbols if teacher_name(name) not in files]
