"""From the config that Hydra composed to fairseq's loop, running on the devices that the machine has."""

import logging
import multiprocessing
import multiprocessing.connection
import os
import signal
import sys
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import torch
from omegaconf import OmegaConf

from mert_plugin import status
from mert_plugin.checkpoints.folder import hold_run
from mert_plugin.compat.training_loop import run_training_loop
from mert_plugin.config.overrides import override_key
from mert_plugin.config.paths import encode_path
from mert_plugin.config.presets import Config
from mert_plugin.config.run import RunConfig
from mert_plugin.config.support import refuse_unknown
from mert_plugin.data.corpus import Corpus
from mert_plugin.data.layout import Layout, require_corpus, shard_names
from mert_plugin.errors import EXIT_FAILED, EXIT_STOPPED, UserError
from mert_plugin.processes import STOP_SIGNALS, die_with_parent, free_port, keep_freed_memory, usable_cores
from mert_plugin.training.conductor import AlreadyFinished, Conductor
from mert_plugin.training.world import World, join_world

logger = logging.getLogger(__name__)

_HEADERS_AT_START = 64
_MIXED_PRECISION = ("fp16", "bf16", "amp", "memory_efficient_fp16", "memory_efficient_bf16")


def hydra_main(cfg: Any) -> None:
    with status.reported_exit():
        status.catch_stop_signals()
        run = _read(cfg)
        require_corpus(run)
        preset_size = run["distributed_training.distributed_world_size"]
        under_torchrun = "WORLD_SIZE" in os.environ and "RANK" in os.environ
        size = int(os.environ["WORLD_SIZE"]) if under_torchrun else _processes(run)
        run.config["optimization"]["update_freq"], note = run.update_freq_for(size, preset_size)
        run.config["distributed_training"]["distributed_world_size"] = size
        if under_torchrun or size == 1:
            _train(run, note)
        else:
            _spawn(run, note, size)


def _read(cfg: Any) -> RunConfig:
    from hydra.core.hydra_config import HydraConfig

    hydra = OmegaConf.to_container(HydraConfig.get())
    overridden = {override_key(override) for override in hydra["overrides"]["task"]}
    for key in overridden:
        refuse_unknown(key)
    config = OmegaConf.to_container(cfg, resolve=True, enum_to_str=True)
    if os.getcwd() != hydra["runtime"]["cwd"]:  # hydra.run.dir, or a sweep, names the run folder
        if "task.run_dir" not in overridden:
            config["task"]["run_dir"] = encode_path(os.getcwd())
            overridden.add("task.run_dir")
        os.chdir(hydra["runtime"]["cwd"])
    return RunConfig.of(config, overridden)


def _gpus(run: RunConfig) -> int:
    return 0 if run["common.cpu"] else torch.cuda.device_count()


def _processes(run: RunConfig) -> int:
    key = "distributed_training.distributed_world_size"
    wanted, gpus = run[key], _gpus(run)
    if key not in run.overridden:
        return int(min(wanted, max(1, gpus)))
    if 0 < gpus < wanted:
        raise UserError(f"{key}={wanted}, but {gpus} GPUs are visible. For several nodes use `mert launch`.")
    return int(wanted)


def _spawn(run: RunConfig, note: str | None, size: int) -> None:
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(free_port()), WORLD_SIZE=str(size))
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, usable_cores() // size)))
    context = multiprocessing.get_context("spawn")
    workers = [context.Process(target=_spawned, args=(run, note, rank)) for rank in range(size)]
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
        if status.stop_requested():
            running[0].terminate()
    sys.exit(max(abs(worker.exitcode or 0) for worker in workers))


def _spawned(run: RunConfig, note: str | None, rank: int) -> None:
    die_with_parent()
    status.catch_stop_signals()
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank))
    with status.reported_exit():
        _train(run, note)


def _train(run: RunConfig, note: str | None) -> None:
    use_cuda, stopped = _gpus(run) > 0, False
    if not use_cuda:
        keep_freed_memory()
    backend = run["distributed_training.distributed_backend"]
    with join_world(use_cuda, backend, needs_group=run.task.strategy != "ddp") as world, ExitStack() as cleanup:
        if status.status_dir() is None:  # else the launcher holds it
            world.on_first(lambda: cleanup.enter_context(hold_run(run.folders())))
        _start_log(run, world)
        if note:
            logger.info(note)
        config = _for_fairseq(run, world)
        world.together(lambda: _check_corpus(run, world))
        conductor = Conductor(run, world, cleanup)
        try:
            with suppress(AlreadyFinished):
                run_training_loop(OmegaConf.create(config), conductor)
        except status.Stopped:
            stopped = True
    if stopped:
        raise status.Stopped


def _check_corpus(run: RunConfig, world: World) -> None:
    corpus = Corpus(Layout.of(run.task), run.task)
    splits = [*shard_names(run["dataset.train_subset"], run.task.sharding_data), *run.valid_splits]
    for name in splits[world.rank :: world.size]:
        corpus.check(name, clips=max(8, _HEADERS_AT_START // len(splits)))
        split = corpus.split(name)
        if (shortest := split.usable_samples(split.rows).min()) < run.shortest_crop:
            raise UserError(
                f"{split.manifest.path} has a clip of {shortest} samples, too short to mask. "
                f"Set task.min_sample_size={run.shortest_crop} or more."
            )
        logger.info(
            "%s: %d of %d clips are kept, %.2f hours.",
            *(name, len(split.rows), len(split.manifest)),
            split.manifest.samples[split.rows].sum() / run.task.sample_rate / 3600,
        )


def _start_log(run: RunConfig, world: World) -> None:
    folder = run.folders().run
    handlers: list[logging.Handler] = [logging.StreamHandler(sys.stdout)]
    for file in (folder / "train.log", run["common.log_file"]):
        if file and Path(file).parent.is_dir():
            handlers.append(logging.FileHandler(file, encoding="utf-8", errors="backslashreplace", delay=True))
    logging.basicConfig(
        format="%(asctime)s | %(message)s" if world.rank == 0 else f"%(asctime)s | rank {world.rank} | %(message)s",
        datefmt="%Y-%m-%d %H:%M:%S",
        level=logging.INFO if world.rank == 0 else logging.WARNING,
        handlers=handlers,
        force=True,
    )
    logging.getLogger("matplotlib").setLevel(logging.WARNING)


def _for_fairseq(run: RunConfig, world: World) -> Config:
    """Settle the config: absolute paths, and none of the switches for what the plugin does itself."""
    config, folders, layout = run.config, run.folders(), Layout.of(run.task)
    config["task"].update(labels=run.task.label_names, data=encode_path(layout.data), run_dir=encode_path(folders.run))
    config["task"]["label_dir"] = encode_path(layout.label_dir) if run.task.label_dir else None
    config["checkpoint"]["save_dir"] = encode_path(folders.checkpoints)
    config["common"].update(dict.fromkeys(_MIXED_PRECISION, False), user_dir=None, log_file=None)
    config["common"]["tensorboard_logdir"] = folders.tensorboard and encode_path(folders.tensorboard)
    config["distributed_training"].update(ddp_backend="pytorch_ddp", zero_sharding="none", device_id=0)
    config["dataset"]["ignore_unused_valid_subsets"] = True
    config["criterion"]["_name"] = "mert"
    config["optimizer"]["_name"] = "mert_adam"
    return config
