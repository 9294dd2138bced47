"""Decide where a run starts: its own newest checkpoint, a rollback, a warm start, or random weights."""

import dataclasses
import logging
import zlib
from collections.abc import Sequence
from pathlib import Path

from mert_plugin.checkpoints.folder import ROLLBACKS, checkpoint_file, rollbacks
from mert_plugin.checkpoints.format import LINEAGE, Checkpoint, lineage_of, read_checkpoint
from mert_plugin.checkpoints.sources import read_source
from mert_plugin.checkpoints.store import CheckpointStore
from mert_plugin.checkpoints.unpickling import verify
from mert_plugin.config.run import RunConfig
from mert_plugin.data.corpus.layout import Layout
from mert_plugin.data.corpus.provenance import identities_in
from mert_plugin.data.packs.layout import AnyLayout, is_remote, layout_of
from mert_plugin.errors import UserError, listed
from mert_plugin.models.heads import Head
from mert_plugin.storage.digests import file_digest
from mert_plugin.training.distributed.world import World
from mert_plugin.training.lifecycle.transfer import fit_for_resume, fit_for_warm_start
from mert_plugin.training.reporting.wandb_run import abandon_run

logger = logging.getLogger(__name__)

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
    then, now = (layout_of(each.task) for each in (stored, fresh))
    is_other = not is_remote(then) and _label_source(then) != _label_source(now)
    found = world.on_first(lambda: identities_in(then, unknown) if is_other else {})
    if (unsure := [name for name in unknown if name not in found]) and world.rank == 0:
        logger.warning(
            "%s does not record which teacher produced %s. Assuming that it was this corpus's teacher.",
            stored.source,
            listed(unsure, 3),
        )
    known = {name: dataclasses.replace(stored.label_sets[name], identity=found[name]) for name in found}
    return dataclasses.replace(stored, label_sets=stored.label_sets | known)


def _label_source(layout: AnyLayout) -> object:
    return (layout.label_dir if isinstance(layout, Layout) else layout.data).resolve()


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
