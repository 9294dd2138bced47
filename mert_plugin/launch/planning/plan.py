"""From what the user asked for to the plan of a run and its torchrun command. Writes nothing."""

import dataclasses
import functools
import shlex
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mert_plugin.checkpoints.folder import is_model_name, resumed_config
from mert_plugin.config.batch import with_batch_for
from mert_plugin.config.begun import with_begun_recipe
from mert_plugin.config.options.task import STRATEGIES
from mert_plugin.config.overrides import apply_overrides, override_key
from mert_plugin.config.paths import absolute, path_override, path_value
from mert_plugin.config.presets import PRESET_DIR, Preset, find_preset, load_preset
from mert_plugin.config.run import RunConfig
from mert_plugin.errors import UserError, suggestion
from mert_plugin.launch.planning import environment
from mert_plugin.launch.planning.corpora import Corpora, look_at
from mert_plugin.launch.planning.sizes import adaptation
from mert_plugin.launch.planning.topology import Placement, Topology, resolve, with_environment
from mert_plugin.runtime.devices import Gpu, unusable_gpus, visible_gpus
from mert_plugin.runtime.processes import free_port
from mert_plugin.storage.urls import Url, location

ADDRESS_PLACEHOLDER = "ADDRESS_OF_NODE_0"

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
        environ = {**environment.read_env_file(request.env_file), **environ}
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
        run, adapting = run.adapted(adaptation(run))
        notes += adapting
    run, batch_notes = with_batch_for(run, topology.world_size, stored)  # as the workers will
    notes += batch_notes
    env_defaults = environment.defaults(environ, topology.nproc_per_node, on_gpus=gpus != [])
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
