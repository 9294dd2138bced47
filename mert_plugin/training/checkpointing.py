"""Saving and restoring a run: its checkpoint folder, the state of its parts, and where it starts."""

import dataclasses
import logging
import os
import shutil
import zlib
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol, TypeVar

import numpy as np
import torch
from torch import Tensor

from mert_plugin.config import checkpoint_folder as names
from mert_plugin.config.checkpoint_folder import ROLLBACKS, checkpoint_file, rollbacks
from mert_plugin.config.run import RunConfig
from mert_plugin.config.sections import LAST_CHECKPOINT
from mert_plugin.core.errors import UserError, listed
from mert_plugin.core.files import file_digest, partial_name, remove_partials, unused_name, whole_file, write_json
from mert_plugin.data.corpus import open_corpus
from mert_plugin.encoders.checkpoints.format import (
    CRITERION_PREFIX,
    LABEL_KEYS,
    LINEAGE,
    Checkpoint,
    DamagedCheckpoint,
    checkpoint_state,
    lineage_of,
    read_checkpoint,
    verify,
)
from mert_plugin.encoders.checkpoints.sources import read_source
from mert_plugin.models.heads import Head
from mert_plugin.training.distributed import World
from mert_plugin.training.reporting import abandon_run
from mert_plugin.training.strategies import Replicated, on_host
from mert_plugin.training.transfer import fit_for_resume, fit_for_warm_start

logger = logging.getLogger(__name__)


def _copy(source: Path, target: Path) -> None:
    """Copy a file rather than link it, so that damage to one name cannot affect the other."""
    with open(source, "rb") as original, whole_file(target) as file:
        shutil.copyfileobj(original, file, 16 << 20)


class CheckpointStore:
    """Saving to, and resuming from, a run's checkpoint folder. Only rank 0 does this."""

    def __init__(self, folder: Path, keep_recent: int, keep_milestones: int = -1) -> None:
        self.folder, self.keep_recent, self.keep_milestones = folder, keep_recent, keep_milestones
        self.last = folder / LAST_CHECKPOINT
        self._last_updates: int | None = None

    def newest(self) -> Checkpoint | None:
        """Return the newest intact checkpoint. Newer ones that are damaged are renamed and kept."""
        remove_partials(self.folder)
        damaged: list[Path] = []
        for path in names.candidates(self.folder):
            try:
                verify(path)
                checkpoint = read_checkpoint(path)
            except DamagedCheckpoint:
                damaged.append(path)
                continue
            for bad in damaged:
                kept = bad.rename(unused_name(bad.with_name(bad.name + names.DAMAGED_SUFFIX)))
                logger.warning("%s IS DAMAGED. It is kept as %s. Falling back to %s.", bad, kept.name, path.name)
            if path != self.last:
                _copy(path, self.last)
            self._last_updates = checkpoint.updates
            return checkpoint
        if damaged := damaged or sorted(self.folder.glob(f"*{names.DAMAGED_SUFFIX}*")):
            raise UserError(
                f"Every checkpoint in {self.folder} is damaged: {listed(path.name for path in damaged)}. Restore one "
                "from a backup, or move them away to train from scratch."
            )
        return None

    def roll_back(self, source: Path, checkpoint: Checkpoint) -> Path | None:
        """Make `checkpoint`, read from `source`, the last checkpoint. Return the folder that later ones were moved to.

        An interrupted rollback is simply repeated, because it is recorded only at the end.
        """
        file, aside = Path(checkpoint.source), None
        if not (self.last.exists() and file.samefile(self.last)):
            epoch = checkpoint.run_state.get("progress", {}).get("epoch", 0)
            later = [path for n, path in names.numbered(self.folder, names.MILESTONE) if n > checkpoint.updates]
            later += [path for n, path in names.numbered(self.folder, names.EPOCH) if n >= epoch]
            later += [path for _, path in names.numbered(self.folder, names.RECENT)]  # or pruning would delete them
            later += [path for path in (self.folder / names.BEST_CHECKPOINT, self.last) if path.exists()]
            later += [p for n, p in names.numbered(self.folder, names.AMONG_BEST) if n > checkpoint.updates]
            staged = partial_name(self.last)
            _copy(file, staged)
            if later:
                aside = unused_name(self.folder / "before_rollback")
                aside.mkdir()
                for path in later:
                    if path.samefile(file):  # the source stays, in case this is done again
                        _copy(path, aside / path.name)
                    else:
                        path.rename(aside / path.name)
            staged.rename(self.last)
        write_json(self.folder / names.ROLLBACKS, [*names.rollbacks(self.folder), str(source)])
        return aside

    def set_aside_best(self) -> Path | None:
        """Move the best checkpoints into a new folder, so that no later one replaces them. Return that folder."""
        best = [path for _, path in names.numbered(self.folder, names.AMONG_BEST)]
        if not (best := [path for path in (self.folder / names.BEST_CHECKPOINT, *best) if path.exists()]):
            return None
        (aside := unused_name(self.folder / "best_on_earlier_data")).mkdir()
        for path in best:
            path.rename(aside / path.name)
        return aside

    def save(self, checkpoint: Checkpoint, also_as: Sequence[str] = (), superseded: Sequence[Path] = ()) -> None:
        """Write checkpoint_last.pt, keep the previous one as a recent checkpoint, and delete the `superseded` files."""
        staged = partial_name(self.last)
        try:
            with whole_file(staged) as file:
                torch.save(checkpoint_state(checkpoint), file)
            # Copy first: once checkpoint_last.pt is replaced, a restart would not repeat this update.
            for name in also_as:
                _copy(staged, self.folder / name)
            self._keep_last(checkpoint.updates)
            staged.replace(self.last)
        except (OSError, RuntimeError) as error:  # torch reports a failed write as a RuntimeError
            cause = next((e.strerror for e in (error, error.__context__) if isinstance(e, OSError)), str(error))
            raise UserError(
                f"Cannot save to {self.folder}: {cause}. The earlier checkpoints are untouched. "
                "Free some space, and start the same command again."
            ) from None
        finally:
            staged.unlink(missing_ok=True)
        self._last_updates = checkpoint.updates
        self._sync_folder()
        stale = names.numbered(self.folder, names.RECENT)[self.keep_recent :]
        if self.keep_milestones > 0:
            stale += names.numbered(self.folder, names.MILESTONE)[self.keep_milestones :]
        for path in (*(path for _, path in stale), *superseded):
            path.unlink(missing_ok=True)

    def _keep_last(self, updates: int) -> None:
        kept = [n for n, _ in names.numbered(self.folder, names.MILESTONE, names.RECENT)]
        if self._last_updates in (None, updates, *kept) or not self.last.exists():
            return
        recent = self.folder / f"checkpoint_recent_{self._last_updates}.pt"
        try:
            os.link(self.last, recent)
        except OSError:  # a mounted bucket has no hard links
            _copy(self.last, recent)

    def _sync_folder(self) -> None:
        """Flush the rename to disk, which must happen before an older file is deleted."""
        with suppress(OSError):
            descriptor = os.open(self.folder, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)


# Collect the state of a run's stateful parts into a checkpoint, and restore it.


class Stateful(Protocol):
    def state_dict(self) -> dict[str, Any]:
        """Return a CPU copy of the state, complete on rank 0. All ranks must call this together."""

    def load_state_dict(self, state: dict[str, Any]) -> None: ...


Part = TypeVar("Part", bound=Stateful)


def storable(owner: str, state: dict[str, Any]) -> dict[str, Any]:
    """Return a copy of `state` that can be loaded safely, with NumPy scalars converted to Python numbers."""

    def plain(key: str, value: Any) -> Any:
        if isinstance(value, dict):
            return {name: plain(key, item) for name, item in value.items()}
        if type(value) in (list, tuple):
            return type(value)(plain(key, item) for item in value)
        if isinstance(value, np.generic):
            return value.item()
        if value is not None and type(value) not in (bool, int, float, str, bytes) and not isinstance(value, Tensor):
            raise UserError(
                f"The {owner}'s state has a {type(value).__name__} under {key!r}, which a checkpoint cannot hold. "
                "Use tensors, numbers, text, lists and dicts."
            )
        return on_host(value)

    return {key: plain(key, value) for key, value in state.items()}


class RunState:
    def __init__(self, stored: dict[str, dict[str, Any]]) -> None:
        """`stored` is the state to resume from, and is empty for a new run."""
        self._stored = dict(stored)
        self._parts: dict[str, Stateful] = {}

    def track(self, name: str, part: Part) -> Part:
        """Restore `part`, and save it with every checkpoint from now on."""
        if state := self._stored.pop(name, None):
            part.load_state_dict(state)
        self._parts[name] = part
        return part

    def checkpoint(self, run: Checkpoint, updates: int, strategy: Replicated, task: Any) -> Checkpoint:
        """Return `run` with the current weights and state filled in. All ranks must call this together."""
        self._stored.clear()  # free any stored state that no part has loaded
        tensors = strategy.weights()
        return dataclasses.replace(
            run,
            weights={name: tensor for name, tensor in tensors.items() if not name.startswith(CRITERION_PREFIX)},
            criterion={
                n.removeprefix(CRITERION_PREFIX): t for n, t in tensors.items() if n.startswith(CRITERION_PREFIX)
            },
            criterion_name=type(strategy.step.criterion).__name__,
            updates=updates,
            task_state=storable("task", {k: v for k, v in task.state_dict().items() if k not in LABEL_KEYS}),
            run_state={name: part.state_dict() for name, part in self._parts.items()},
        )


BACKGROUND_BYTES = 16 << 20  # of weights; a smaller checkpoint is quick to write, so training waits for it


class Saver:
    """Saves checkpoints. Training waits only for the copy to the CPU; a large one is written in the background."""

    def __init__(
        self, store: CheckpointStore, world: World, snapshot: Callable[[], Checkpoint], weight_bytes: int
    ) -> None:
        self._store, self._world, self._snapshot = store, world, snapshot
        self._weight_bytes = weight_bytes
        self._thread = ThreadPoolExecutor(1)
        self._writing: Future[None] | None = None

    def save(self, also_as: Sequence[str], superseded: Sequence[Path]) -> None:
        """Save a checkpoint. All ranks must call this together, as they must `wait`."""
        self.wait()
        checkpoint = self._snapshot()
        if self._world.rank == 0:
            self._writing = self._thread.submit(self._write, checkpoint, also_as, superseded)
        if self._weight_bytes < BACKGROUND_BYTES:
            self.wait()

    def _write(self, checkpoint: Checkpoint, also_as: Sequence[str], superseded: Sequence[Path]) -> None:
        if broken := [name for name, tensor in checkpoint.weights.items() if not tensor.sum().isfinite()]:
            raise UserError(f"{listed(broken, 3)} overflowed, so nothing was saved. Lower optimization.lr.")
        self._store.save(checkpoint, also_as, superseded)
        logger.info("Saved update %d to %s.", checkpoint.updates, ", ".join([str(self._store.last), *also_as]))

    def failure(self) -> str | None:
        """Return the error message of a background write that has failed, if any."""
        error = self._writing.exception() if self._writing is not None and self._writing.done() else None
        return None if error is None else str(error)

    def wait(self) -> None:
        writing, self._writing = self._writing, None
        self._world.on_first(lambda: writing and writing.result())

    def close(self) -> None:
        self._thread.shutdown()


# Decide where a run starts: its own newest checkpoint, a rollback, a warm start, or random weights.

_REPORTED_CHANGES = (
    *("distributed_training.distributed_world_size", "optimization.update_freq", "optimization.lr"),
    *("optimization.clip_norm", "optimization.max_update", "dataset.max_tokens", "dataset.batch_size", "common.seed"),
    *("task.data", "task.strategy", "task.precision", "task.sharding_data", "task.max_sample_size"),
)


def stored_run(
    store: CheckpointStore, run: RunConfig, world: World, fresh: Checkpoint, heads: Sequence[Head]
) -> Checkpoint | None:
    """Return the checkpoint to resume from, if any, adapted to `fresh`, which is the newly initialised run."""

    def content(path: Path) -> str:
        return file_digest(path) if world.size > 1 else ""

    def choose() -> tuple[Path, int, str] | None:
        _roll_back(store, run, fresh, heads)
        return (store.last, store.last.stat().st_size, content(store.last)) if store.newest() else None

    if (chosen := world.on_first(choose)) is None:
        return None
    path, size, digest = chosen
    if all(world.gather(world.together(lambda: world.rank == 0 or (path.is_file() and content(path) == digest)))):
        stored = read_checkpoint(path)
    else:  # some node does not share rank 0's disk
        stored = read_checkpoint(world.file_of_first(path, size), str(path))
    stored = fit_for_resume(_with_teachers(stored, fresh, world), fresh, heads)

    logger.info("Resuming from %s at update %d.", path, stored.updates)
    for key in _REPORTED_CHANGES:
        section, option = key.split(".")
        then, now = ((config.get(section) or {}).get(option) for config in (stored.config, run.config))
        if then not in (None, now):
            name = "The world size" if key.endswith("world_size") else key
            logger.info("%s changed from %s to %s.", name, then, now)
    _keep_warmup(run, stored)
    if stored.optimizer is None and world.rank == 0:
        logger.warning("%s has no per-parameter optimiser state, so Adam's moments start from zero.", path)
    if run.init_from:
        logger.info("The run has a checkpoint of its own, so the warm start is skipped.")
    return stored


def _keep_warmup(run: RunConfig, stored: Checkpoint) -> None:
    """Keep a resumed run's original warm-up, unless its length changed or the user set another warm-up."""
    then = (stored.config.get("lr_scheduler") or {}).get("warmup_updates")
    is_as_long = run.optimization.max_update == (stored.config.get("optimization") or {}).get("max_update")
    if run.task.max_warmup_share and is_as_long and run.warmup_updates and then not in (None, run.warmup_updates):
        run.config["lr_scheduler"]["warmup_updates"] = then
        logger.info("The run keeps its warm-up of %d updates. Set lr_scheduler.warmup_updates to change it.", then)


def _with_teachers(stored: Checkpoint, fresh: Checkpoint, world: World) -> Checkpoint:
    """Fill in any teacher identities that a checkpoint lacks, from the corpus that it was trained on."""
    unknown = [name for name in stored.symbols if name in fresh.symbols and not stored.label_sets[name].identity]
    unknown = [name for name in unknown if fresh.label_sets[name].has_teacher_of(stored.label_sets[name]) is None]
    if not unknown:
        return stored
    then, now = (open_corpus(each.task) for each in (stored, fresh))
    is_other = not then.is_remote and then.labels.location.resolve() != now.labels.location.resolve()
    found = world.on_first(lambda: then.labels.identities(unknown) if is_other else {})
    if (unsure := [name for name in unknown if name not in found]) and world.rank == 0:
        logger.warning(
            "%s does not record which teacher produced %s. Assuming that it was this corpus's teacher.",
            stored.source,
            listed(unsure, 3),
        )
    known = {name: dataclasses.replace(stored.label_sets[name], identity=found[name]) for name in found}
    return dataclasses.replace(stored, label_sets=stored.label_sets | known)


def _roll_back(store: CheckpointStore, run: RunConfig, fresh: Checkpoint, heads: Sequence[Head]) -> None:
    if (source := run.resume_from) is None:
        return
    if str(source) in rollbacks(store.folder):
        logger.info(
            "Already rolled back to %s once. To do so again, remove it from %s.", source, store.folder / ROLLBACKS
        )
        return
    verify(file := checkpoint_file(source))
    checkpoint = read_checkpoint(file)
    fit_for_resume(checkpoint, fresh, heads)  # refuse before anything has moved
    try:
        aside = store.roll_back(source, checkpoint)
    except OSError as error:
        raise UserError(f"Cannot copy {file} to {store.folder}: {error.strerror}. Free some space there.") from None
    if aside:
        abandon_run(run.folders().run)
    logger.info("Rolling back to %s.%s", file, f" The other recent checkpoints are now in {aside}." if aside else "")


def warm_start(source: str, fresh: Checkpoint, world: World, heads: Sequence[Head]) -> set[str]:
    """Copy every compatible tensor from `source` into the model's weights in `fresh`, and return their names."""
    stored = _with_teachers(world.together(lambda: read_source(source)), fresh, world)
    weights, notes = fit_for_warm_start(stored, fresh, heads)
    fresh.attachments[LINEAGE] = lineage_of(stored)
    for name, tensor in weights.items():
        fresh.weights[name].copy_(tensor)
    if world.size > 1:
        checksums = [zlib.crc32(tensor.contiguous().numpy().data) for tensor in weights.values() if tensor.ndim]
        world.agree({"the weights to start from": checksums}, f"Give every node the same {source}.")
    logger.info("Loaded %d of %d tensors from %s.", len(weights), len(fresh.weights), source)
    for note in notes if world.rank == 0 else ():
        logger.warning(note)
    return set(weights)
