"""Saving to, and resuming from, a run's checkpoint folder. Only rank 0 does this."""

import logging
import os
import shutil
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import torch

from mert_plugin.checkpoints import folder as names
from mert_plugin.checkpoints.format import Checkpoint, checkpoint_state, read_checkpoint
from mert_plugin.checkpoints.unpickling import DamagedCheckpoint, verify
from mert_plugin.config.options.sections import LAST_CHECKPOINT
from mert_plugin.errors import UserError, listed
from mert_plugin.storage.writes import partial_name, remove_partials, unused_name, whole_file, write_json

logger = logging.getLogger(__name__)


def _copy(source: Path, target: Path) -> None:
    """Copy a file rather than link it, so that damage to one name cannot affect the other."""
    with open(source, "rb") as original, whole_file(target) as file:
        shutil.copyfileobj(original, file, 16 << 20)


class CheckpointStore:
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
