"""From what the user asked for to the plan of a run and its torchrun command. Writes nothing."""

import dataclasses
import functools
import io
import itertools
import math
import shlex
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from dotenv.parser import parse_stream

from mert_plugin.config.checkpoint_folder import is_model_name, resumed_config
from mert_plugin.config.paths import FOLDER_OPTIONS, absolute, path_override, path_value
from mert_plugin.config.presets import (
    MOST_JOBS,
    PRESET_DIR,
    Preset,
    apply_overrides,
    find_preset,
    load_preset,
    override_key,
    sweep_folder,
    sweep_values,
)
from mert_plugin.config.run import RunConfig, shard_names, with_batch_for, with_begun_recipe
from mert_plugin.config.task import STRATEGIES, TaskOptions
from mert_plugin.core.devices import Gpu, unusable_gpus, visible_gpus
from mert_plugin.core.errors import UserError, suggestion
from mert_plugin.core.files import open_text
from mert_plugin.core.processes import free_port, usable_cores
from mert_plugin.core.remote_stores import BACKENDS
from mert_plugin.core.urls import Url, location
from mert_plugin.launch import sizes
from mert_plugin.launch.nodes import Placement, Topology, resolve, with_environment

if TYPE_CHECKING:
    from mert_plugin.data.corpus import Corpus, CorpusSize

ADDRESS_PLACEHOLDER = "ADDRESS_OF_NODE_0"

SAVE_GRACE_SECONDS = 600
_OTHER_NAMES = {
    "PYTORCH_ALLOC_CONF": "PYTORCH_CUDA_ALLOC_CONF",
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "NCCL_ASYNC_ERROR_HANDLING",
}

# The options that hold paths, which may differ between nodes, by the name of their flag.
PATH_OPTIONS = {
    "data": "task.data",
    "label_dir": "task.label_dir",
    "cache": "task.cache_dir",
    "run_dir": "task.run_dir",
    "init_from": "checkpoint.finetune_from_model",
    "resume_from": "checkpoint.continue_once",
}


@dataclass(frozen=True)
class Request:
    """What the user asked for on the launcher's command line."""

    preset: str
    placement: Placement = field(default_factory=Placement)
    overrides: Sequence[str] = ()
    paths: Mapping[str, str] = field(default_factory=dict)  # by the keys of PATH_OPTIONS
    strategy: str | None = None
    seed_offset: int = 0
    env_file: Path | None = None
    more_data: Sequence[str] = ()  # the corpora after the first
    data_weights: Sequence[float] = ()  # of all corpora, the first included
    hours: float | None = None
    batch_hours: float | None = None
    is_sweep: bool = False
    cache_gb: float | None = None

    def absolute_paths(self) -> dict[str, str]:
        hub = {name for name, path in self.paths.items() if name == "init_from" and is_model_name(path)}
        return {
            name: path if name in hub else str(location(path) if name == "data" else absolute(path))
            for name, path in self.paths.items()
        }


class Corpora(NamedTuple):
    """The corpora of a plan. A dry run needs none of them to be there."""

    each: "list[Corpus | None]"  # None for one that was not read
    notes: list[str]  # which say why


@dataclass(frozen=True)
class Plan:
    preset: Preset
    run: RunConfig  # with its batch for the topology
    topology: Topology
    gpus: list[Gpu] | None  # None in a dry run
    update_freq: int
    overrides: list[str]
    env_defaults: dict[str, str]
    environ: Mapping[str, str] = field(repr=False)  # may hold keys
    notes: list[str]

    @property
    def has_remote_corpus(self) -> bool:
        return any(isinstance(data, Url) for data in self.run.task.corpora)

    @property
    def requested(self) -> RunConfig:
        """The run as the workers get it, before they fit its batch to the world size and to node 0's checkpoint."""
        return _configure(self.preset, self.overrides)

    @functools.cached_property
    def corpora(self) -> Corpora:
        return look_at(self.run.task, is_dry_run=self.gpus is None)

    @functools.cached_property
    def model_size(self) -> sizes.ModelSize | None:
        return sizes.model_size(self.run, self.corpora.each[0])

    @functools.cached_property
    def training_sizes(self) -> "list[CorpusSize | None]":
        """The size of each corpus's training splits, all shards together. None where it is unknown."""
        shards = shard_names(self.run.dataset.train_subset, self.run.task.sharding_data)
        return [_size(corpus, ["train"] if index else shards) for index, corpus in enumerate(self.corpora.each)]

    @property
    def argv(self) -> list[str]:
        topology, file = self.topology, self.preset.file
        return [
            *(sys.executable, "-m", "torch.distributed.run"),
            *(f"--nnodes={topology.nnodes}", f"--nproc-per-node={topology.nproc_per_node}"),
            f"--node-rank={topology.node_rank}",
            f"--master-addr={topology.master_addr or ADDRESS_PLACEHOLDER}",
            f"--master-port={topology.master_port}",
            *("-m", "mert_plugin.launch.worker"),
            *(() if file.parent == PRESET_DIR else ("--config-dir", str(file.parent))),
            *("--config-name", self.preset.name if file.parent == PRESET_DIR else file.name),
            *self.overrides,
        ]

    @property
    def command(self) -> str:
        return shlex.join([*(f"{name}={value}" for name, value in self.env_defaults.items()), *self.argv])


def configure(request: Request) -> tuple[Preset, RunConfig, list[str]]:
    """Return the preset, the run, and the overrides that lead from one to the other."""
    preset = load_preset(find_preset(request.preset))
    given = [path_override(PATH_OPTIONS[name], path) for name, path in request.absolute_paths().items()]
    given += [f"task.strategy={_strategy(request.strategy)}"] if request.strategy else []
    given += [f"task.train_hours={request.hours!r}"] if request.hours else []
    given += [f"task.batch_hours={request.batch_hours!r}"] if request.batch_hours else []
    given += [f"task.cache_gb={request.cache_gb!r}"] if request.cache_gb else []
    if request.more_data:
        given.append(f"task.more_data=[{','.join(path_value(location(path)) for path in request.more_data)}]")
        given.append(f"task.data_weights=[{','.join(map(repr, request.data_weights))}]")
    users = {override_key(override) for override in request.overrides}
    overrides = [override for override in given if override_key(override) not in users] + list(request.overrides)
    run = _configure(preset, overrides)
    if request.seed_offset:
        seed = f"common.seed={run.common.seed + request.seed_offset}"
        overrides = [override for override in overrides if override_key(override) != "common.seed"] + [seed]
        run = _configure(preset, overrides)
    return preset, run, overrides


def make_plan(request: Request, environ: Mapping[str, str], for_this_machine: bool) -> Plan:
    """Unless it is `for_this_machine`, the plan keeps the preset's topology and looks for no GPU."""
    if request.env_file is not None:
        environ = {**read_env_file(request.env_file), **environ}
    preset, run, overrides = configure(request)
    gpus = ([] if run.common.cpu else visible_gpus(environ)) if for_this_machine else None
    placement = with_environment(request.placement, environ)
    preset_world = run.distributed.distributed_world_size
    preset_nproc = run.distributed.nprocs_per_node or 8
    topology, notes = resolve(placement, preset_world, preset_nproc, None if gpus is None else len(gpus))
    if gpus == [] and not run.common.cpu and (warning := unusable_gpus(environ, preset_world > 1)):
        notes.append(warning)
    if for_this_machine and topology.nnodes == 1 and placement.master_port is None:
        topology = dataclasses.replace(topology, master_port=free_port())  # so that two runs can share a machine
    stored = resumed_config(run)
    run, begun = with_begun_recipe(run, stored)
    notes += begun
    if run.is_pretraining and (stored or run.config).get("checkpoint", {}).get("finetune_from_model"):
        run, adapting = run.adapted(sizes.adaptation(run))
        notes += adapting
    run, batch_notes = with_batch_for(run, topology.world_size, stored)  # as the workers will
    notes += batch_notes
    env_defaults = _default_variables(environ, topology.nproc_per_node, on_gpus=gpus != [])
    return Plan(preset, run, topology, gpus, run.optimization.update_freq[-1], overrides, env_defaults, environ, notes)


def _configure(preset: Preset, overrides: Sequence[str]) -> RunConfig:
    keys = {override_key(override) for override in overrides}
    if "hydra.run.dir" in keys or preset.config["hydra"]["run"]["dir"] != ".":
        raise UserError("hydra.run.dir has no place in the launcher. Remove it, and give the folder with --run-dir.")
    config: dict[str, Any] = apply_overrides(preset.config, overrides)
    return RunConfig.of(config, keys, preset.users_keys)


def _strategy(name: str) -> str:
    if name.lower() == "deepspeed":
        raise UserError("DeepSpeed is not needed: --strategy zero shards the optimiser state with torch's own ZeRO.")
    if name not in STRATEGIES:
        raise UserError(f"--strategy must be one of {', '.join(STRATEGIES)}, not {name}.{suggestion(name, STRATEGIES)}")
    return name


def read_env_file(path: Path) -> dict[str, str]:
    """`NAME=value` lines. Nothing is expanded or run, and no error shows a line: it may hold a key."""
    variables = {}
    with open_text(path) as file:
        content = file.read()
    if "\0" in content:
        raise UserError(f"{path} is not text. Write one NAME=value on each line.")
    for entry in parse_stream(io.StringIO(content.replace("\\", "\0"))):  # a backslash in a key is no escape
        if entry.error or (entry.key is not None and entry.value is None):
            text = entry.original.string
            line = entry.original.line + text[: len(text) - len(text.lstrip())].count("\n")
            raise UserError(f"{path}, line {line}: expected NAME=value, with any quotes closed.")
        if entry.key is not None and entry.value is not None:
            variables[entry.key.replace("\0", "\\")] = entry.value.replace("\0", "\\")
    return variables


def _default_variables(environ: Mapping[str, str], processes: int, on_gpus: bool) -> dict[str, str]:
    """Values for the workers' variables that neither the user nor `--env-file` sets."""
    threads = max(1, usable_cores() // processes)
    wanted = {
        "OMP_NUM_THREADS": str(min(threads, 4) if on_gpus else threads),
        "TORCH_ELASTIC_SHUTDOWN_TIMEOUT": str(SAVE_GRACE_SECONDS),  # torchrun's 30 s may not cover a step and a save
    }
    if on_gpus:
        wanted |= {"PYTORCH_ALLOC_CONF": "expandable_segments:True", "TORCH_NCCL_ASYNC_ERROR_HANDLING": "1"}
    return {name: value for name, value in wanted.items() if not {name, _OTHER_NAMES.get(name, name)} & environ.keys()}


def look_at(options: TaskOptions, is_dry_run: bool) -> Corpora:
    from mert_plugin.data.corpus import open_corpora  # which needs NumPy

    found = [(corpus, _why_unread(corpus, is_dry_run)) for corpus in open_corpora(options)]
    return Corpora([None if reason else corpus for corpus, reason in found], [reason for _, reason in found if reason])


def _why_unread(corpus: "Corpus", is_dry_run: bool) -> str | None:
    """A dry run contacts a server only where variables hold keys for it, so it never waits for a search for keys."""
    url = corpus.data
    if is_dry_run and isinstance(url, Url) and not (url.scheme in BACKENDS and BACKENDS[url.scheme].is_configured()):
        return f"{url} was not read, so the plan has no figures for it. The run checks it when it starts."
    try:
        corpus.splits_found()
    except UserError as error:
        if not is_dry_run:
            raise
        return str(error)
    return None


def _size(corpus: "Corpus | None", splits: list[str]) -> "CorpusSize | None":
    with suppress(UserError):
        return corpus.size(splits) if corpus else None
    return None


def shared_part(request: Request) -> Request:
    """The request without its swept options."""
    fixed = [override for override in request.overrides if sweep_values(override) == [override]]
    return dataclasses.replace(request, overrides=fixed, is_sweep=False)


def sweep_jobs(request: Request) -> list[Request]:
    """One request for each combination of swept values. Each gets a folder below the run folder, named after them."""
    if not request.is_sweep:
        return [request]
    shared = shared_part(request)
    swept = [sweep_values(override) for override in request.overrides if override not in shared.overrides]
    if not swept:
        raise UserError("-m needs an option with several values, such as common.seed=1,2.")
    if not 0 < math.prod(map(len, swept)) <= MOST_JOBS:
        raise UserError(f"A sweep has 1 to {MOST_JOBS} jobs. Give other values.")
    for key in {override_key(override) for override in request.overrides} & set(FOLDER_OPTIONS):
        raise UserError(f"{key} would be the same for all jobs of a sweep. Give their parent folder with --run-dir.")
    run = configure(shared)[1]
    pinned = _same_validation(run, {override_key(values[0]) for values in swept})
    return [
        dataclasses.replace(
            shared,
            overrides=[*shared.overrides, *pinned, *own],
            paths={**request.paths, "run_dir": str(run.folders().run / sweep_folder(own))},
        )
        for own in itertools.product(*swept)
    ]


def _same_validation(run: RunConfig, swept: set[str]) -> list[str]:
    """Overrides that keep validation's crops and masks as they are without the `swept` options."""
    model, task, limits = run.model, run.task, run.dataset.valid_limits
    pins = {
        "model.mask_prob": ("model.valid_mask_prob", model.valid_mask_prob or model.mask_prob),
        "model.mask_length": ("model.valid_mask_length", model.valid_mask_length or model.mask_length),
        "task.max_sample_size": ("task.valid_sample_size", task.valid_sample_size or task.max_sample_size or 2**40),
        "dataset.max_tokens": ("dataset.max_tokens_valid", limits.max_tokens or 2**40),
        "dataset.batch_size": ("dataset.batch_size_valid", limits.batch_size or 2**40),
    }
    return [f"{key}={value}" for name, (key, value) in pins.items() if name in swept and key not in swept]
