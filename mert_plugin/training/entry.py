"""Start one training process for each device, from the config that Hydra composed."""

import multiprocessing
import multiprocessing.connection
import os
import signal
import sys
import urllib.parse
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import torch

from mert_plugin.config.model import ModelOptions
from mert_plugin.config.paths import FOLDER_OPTIONS, absolute, decode_path, encode_path
from mert_plugin.config.presets import Config, override_key, sweep_folder, swept_keys
from mert_plugin.config.run import RunConfig
from mert_plugin.config.support import refuse_unknown
from mert_plugin.core import processes
from mert_plugin.core.commands import import_user_dir
from mert_plugin.core.devices import unusable_gpus
from mert_plugin.core.errors import EXIT_FAILED, EXIT_STOPPED, UserError
from mert_plugin.core.files import cache_folder
from mert_plugin.core.processes import STOP_SIGNALS, die_with_parent, free_port, keep_freed_memory, usable_cores
from mert_plugin.data.corpus import require_corpus
from mert_plugin.encoders import family_of
from mert_plugin.training.distributed import join_world
from mert_plugin.training.parts import fit_sections
from mert_plugin.training.start import train

_MIXED_PRECISION = ("fp16", "bf16", "amp", "memory_efficient_fp16", "memory_efficient_bf16")
_WORLD_SIZE = "distributed_training.distributed_world_size"


def hydra_main(config: Config, hydra: dict[str, Any], sweep: Sequence[str] | None, file_keys: Collection[str]) -> None:
    """Run training. `sweep` has the overrides as typed under --multirun; `file_keys` has the user's YAML keys."""
    processes.catch_stop_signals()
    run = _read(config, hydra, sweep, file_keys)
    require_corpus(run)
    gpus = 0 if run.common.cpu or not torch.cuda.is_available() else torch.cuda.device_count()
    under_torchrun = "WORLD_SIZE" in os.environ and "RANK" in os.environ
    notes = []
    if not gpus and not run.common.cpu and processes.status_dir() is None:
        notes.append(unusable_gpus(os.environ, run.distributed.distributed_world_size > 1))
    size = int(os.environ["WORLD_SIZE"]) if under_torchrun else _world_size(run, gpus)
    run = run.with_config(_without_unused_options(run))
    _finalise_config(run)
    arguments = (run, gpus > 0, list(filter(None, notes)))
    if under_torchrun or size == 1:
        _train(*arguments)
    else:
        _spawn(arguments, *_rendezvous_settings(run, gpus, size))


def _read(config: Config, hydra: dict[str, Any], sweep: Sequence[str] | None, file_keys: Collection[str]) -> RunConfig:
    overrides = {override_key(override): override for override in hydra["overrides"]["task"]}
    overridden = set(overrides)
    for key in overridden:
        refuse_unknown(key, {name: section for name, section in config.items() if isinstance(section, dict)})
    if swept := [key for key in swept_keys(sweep or ()) if key not in FOLDER_OPTIONS]:  # each job needs its own
        name = sweep_folder([overrides[key] for key in swept])
        for section, option in (key.split(".") for key in FOLDER_OPTIONS if key in overridden):
            if config[section][option]:
                config[section][option] = encode_path(decode_path(config[section][option]) / name)
    if os.getcwd() != hydra["runtime"]["cwd"]:  # hydra.run.dir, or a sweep, names the run folder
        if "task.run_dir" not in overridden:
            config["task"]["run_dir"] = encode_path(os.getcwd())
            overridden.add("task.run_dir")
        os.chdir(hydra["runtime"]["cwd"])
    return RunConfig.of(config, overridden, file_keys)


def _without_unused_options(run: RunConfig) -> Config:
    """Reset a preset's options for other encoder families to their defaults. Reject any that the user set."""
    import_user_dir(run.user_dir)
    (family := family_of(run.model, run.task.sample_rate)).check(run.users_keys)
    run.config["model"] |= {name: getattr(ModelOptions, name) for name in family.unused_options}
    return run.config


def _finalise_config(run: RunConfig) -> None:
    """Finalise the config: make paths absolute, and turn off the fairseq features that the plugin replaces."""
    config, folders, data = run.config, run.folders(), run.task.corpora[0]
    config["task"].update(labels=run.task.label_names, data=encode_path(data), run_dir=encode_path(folders.run))
    config["task"]["more_data"] = [encode_path(path) for path in run.task.corpora[1:]]
    for name in ("label_dir", "cache_dir"):
        folder = getattr(run.task, name)
        config["task"][name] = encode_path(absolute(decode_path(folder))) if folder else None
    config["checkpoint"]["save_dir"] = encode_path(folders.checkpoints)
    config["common"].update(dict.fromkeys(_MIXED_PRECISION, False), log_file=None)
    config["common"]["user_dir"] = run.user_dir and encode_path(run.user_dir)
    config["common"]["tensorboard_logdir"] = folders.tensorboard and encode_path(folders.tensorboard)
    config["distributed_training"].update(ddp_backend="pytorch_ddp", zero_sharding="none", device_id=0)
    config["dataset"]["ignore_unused_valid_subsets"] = True
    fit_sections(config, run.overridden)


def _world_size(run: RunConfig, gpus: int) -> int:
    wanted = run.distributed.distributed_world_size
    if run.distributed.distributed_init_method and (_WORLD_SIZE in run.overridden or run.distributed.distributed_rank):
        return wanted
    if _WORLD_SIZE not in run.overridden:
        return min(wanted, max(1, gpus))
    if 0 < gpus < wanted:
        raise UserError(f"{_WORLD_SIZE}={wanted}, but {gpus} GPUs are visible. For several nodes use `mert launch`.")
    return wanted


def _rendezvous_settings(run: RunConfig, gpus: int, size: int) -> tuple[dict[str, str], range]:
    """Return the environment variables with which the processes find each other, and this node's ranks.

    As in fairseq, `distributed_init_method` is the address of rank 0, and `distributed_rank` is this node's first rank.
    """
    options = run.distributed
    host, port, ranks = "127.0.0.1", free_port(), range(size)
    if options.distributed_init_method:
        address = urllib.parse.urlsplit(options.distributed_init_method)
        if address.scheme != "tcp" or not address.hostname or not address.netloc.rpartition(":")[2].isdecimal():
            raise UserError(
                f"distributed_init_method={options.distributed_init_method} must have the form tcp://HOST:PORT."
            )
        host, port = address.hostname, int(address.netloc.rpartition(":")[2])
        here = gpus or (options.nprocs_per_node if "distributed_training.nprocs_per_node" in run.overridden else size)
        ranks = ranks[options.distributed_rank :][:here]
    if (options.distributed_rank and not options.distributed_init_method) or not ranks:
        raise UserError(
            f"distributed_rank needs distributed_init_method, and must be less than the world size, {size}."
        )
    if len(ranks) < size:
        print(f"This node has ranks {ranks[0]} to {ranks[-1]} of {size}. Waiting for the others at {host}:{port}.")
    threads = os.environ.get("OMP_NUM_THREADS") or str(max(1, usable_cores() // len(ranks)))
    variables = {"MASTER_ADDR": host, "MASTER_PORT": port, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": len(ranks)}
    return {name: str(value) for name, value in (variables | {"OMP_NUM_THREADS": threads}).items()}, ranks


def _spawn(arguments: tuple[Any, ...], variables: dict[str, str], ranks: range) -> None:
    os.environ["OMP_NUM_THREADS"] = variables["OMP_NUM_THREADS"]  # read when torch is imported
    context = multiprocessing.get_context("spawn")
    places = [{**variables, "RANK": str(rank), "LOCAL_RANK": str(index)} for index, rank in enumerate(ranks)]
    workers = [context.Process(target=_spawned, args=(arguments, place)) for place in places]
    signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)  # a worker inherits this, until it has its handlers
    for worker in workers:
        worker.start()
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    while running := [worker for worker in workers if worker.is_alive()]:
        multiprocessing.connection.wait([worker.sentinel for worker in running], timeout=0.2)
        failed = [worker.exitcode for worker in workers if worker.exitcode not in (None, 0, EXIT_STOPPED)]
        if failed:
            for worker in workers:
                worker.kill()
            sys.exit(max(failed[0] or 0, EXIT_FAILED))
        if processes.stop_requested():
            running[0].terminate()
    if worst := max(abs(worker.exitcode or 0) for worker in workers):
        sys.exit(worst)


def _spawned(arguments: tuple[Any, ...], variables: dict[str, str]) -> None:
    die_with_parent()
    processes.catch_stop_signals()
    os.environ.update(variables)
    with processes.reported_exit():
        _train(*arguments)


def _train(run: RunConfig, use_cuda: bool, notes: list[str]) -> None:
    import_user_dir(run.user_dir)
    local_processes = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    workers = run.dataset.workers(usable_cores() // local_processes, use_cuda)
    run.dataset.num_workers = run.config["dataset"]["num_workers"] = workers
    if not use_cuda:
        keep_freed_memory()
    torch.backends.cuda.enable_cudnn_sdp(False)  # as in `attention_kernels`, but also for a user's own modules
    is_default = Path(os.environ.get("TORCHINDUCTOR_CACHE_DIR", "torchinductor_")).name.startswith("torchinductor_")
    if is_default and run.task.capture:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(cache_folder() / "compiled")  # torch's own is a temporary folder
    stopped = False
    with join_world(use_cuda, run.distributed, needs_group=run.task.strategy != "ddp") as world:
        try:
            train(run, world, notes)
        except processes.Stopped:
            stopped = True  # leave the process group cleanly before exiting
    if stopped:
        raise processes.Stopped
