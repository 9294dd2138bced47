"""Where a run starts from: its own newest checkpoint, a rollback, a warm start, or nothing."""

import logging
from pathlib import Path

from mert_plugin.checkpoints.folder import ROLLBACKS, checkpoint_file, rollbacks
from mert_plugin.checkpoints.format import Checkpoint, read_checkpoint, verify
from mert_plugin.checkpoints.sources import read_source
from mert_plugin.checkpoints.store import CheckpointStore
from mert_plugin.checkpoints.transfer import fit_for_resume, fit_for_warm_start
from mert_plugin.config.run import RunConfig, lookup
from mert_plugin.errors import UserError
from mert_plugin.training.world import World

logger = logging.getLogger(__name__)

_WORTH_TELLING = (
    *("distributed_training.distributed_world_size", "optimization.update_freq", "optimization.lr"),
    *("optimization.clip_norm", "optimization.max_update", "dataset.max_tokens", "dataset.batch_size", "common.seed"),
    *("task.data", "task.strategy", "task.precision", "task.sharding_data", "task.max_sample_size"),
)


def stored_run(store: CheckpointStore, run: RunConfig, world: World, fresh: Checkpoint) -> Checkpoint | None:
    """The checkpoint to go on from, fitted to `fresh`, the run as it would start from nothing."""

    def choose() -> tuple[Path, int] | None:
        _roll_back(store, run.resume_from, fresh)
        return (store.last, store.last.stat().st_size) if store.newest() else None

    if (chosen := world.on_first(choose)) is None:
        return None
    path, size = chosen
    if all(world.gather(path.is_file() and path.stat().st_size == size)):
        stored = read_checkpoint(path)
    else:  # some node has a disk of its own
        stored = read_checkpoint(world.file_of_first(path, size), str(path))
    stored = fit_for_resume(stored, fresh)

    logger.info("Resuming from %s at update %d.", path, stored.updates)
    for key in _WORTH_TELLING:
        if (then := lookup(stored.config, key)) not in (None, run[key]):
            name = "The world size" if key.endswith("world_size") else key
            logger.info("%s changed from %s to %s.", name, then, run[key])
    if stored.optimizer is None and world.rank == 0:
        logger.warning("%s has no optimiser state for each parameter, so Adam's moments start from zero.", path)
    if run.init_from:
        logger.info("The run's own checkpoint takes the place of --init-from.")
    return stored


def _roll_back(store: CheckpointStore, source: Path | None, fresh: Checkpoint) -> None:
    if source is None:
        return
    if str(source) in rollbacks(store.folder):
        logger.info("%s was taken before; to take it again, remove it from %s.", source, store.folder / ROLLBACKS)
        return
    verify(file := checkpoint_file(source))
    checkpoint = read_checkpoint(file)
    fit_for_resume(checkpoint, fresh)  # refuse before anything has moved
    try:
        aside = store.roll_back(source, checkpoint)
    except OSError as error:
        raise UserError(f"Cannot copy {file} to {store.folder}: {error.strerror}. Free some space there.") from None
    logger.info("Going on from %s.%s", file, f" The other recent checkpoints are now in {aside}." if aside else "")


def warm_start(source: str, fresh: Checkpoint, world: World) -> None:
    """Copy into the weights of `fresh`, which are the model's own, all that fits."""
    weights, notes = fit_for_warm_start(read_source(source), fresh)
    for name, tensor in weights.items():
        fresh.weights[name].copy_(tensor)
    logger.info("Loaded %d of %d tensors from %s.", len(weights), len(fresh.weights), source)
    for note in notes if world.rank == 0 else ():
        logger.warning(note)
