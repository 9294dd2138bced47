"""Let the ranks of one job write to a folder together, while any other `mert embed` waits for them."""

import logging
import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from pathlib import Path

from mert_plugin.inference.collection.journal import HIDDEN_FOLDER, SOURCES
from mert_plugin.runtime.parallel import Share
from mert_plugin.storage.locks import locked
from mert_plugin.storage.outputs import Output, Work, claimed

logger = logging.getLogger(__name__)

_RANKS = f"{HIDDEN_FOLDER}/ranks"  # a lock, and a folder of unfinished files, for each rank


def running_ranks(folder: Path) -> list[Path]:
    """Return the lock of each rank that is writing to the folder."""
    held = []
    for lock in (folder / _RANKS).glob("*.lock"):
        try:
            with locked(lock, wait=False):
                pass
        except BlockingIOError:
            held.append(lock)
    return held


def _unrecorded(output: Output) -> Work | None:
    """Recognise a folder of the second release. It has only the journal, so its settings are unknown."""
    return Work() if (output.folder / SOURCES).is_file() and not output.other_commands() else None


class Claim:
    """The right to write to a folder. It begins as the only one, and a rank then calls `admit_other_ranks`."""

    def __init__(self, output: Output, lock: Path, folder_lock: ExitStack, rank_lock: ExitStack) -> None:
        self.output, self.staged = output, output.staged
        self._lock, self._folder_lock, self._rank_lock = lock, folder_lock, rank_lock
        self._marks = lock.with_name(lock.name.rpartition("-")[0])  # the job's folder

    def marks(self) -> list[str]:
        return os.listdir(self._marks)

    def add_mark(self, name: str) -> None:
        self._marks.mkdir(parents=True, exist_ok=True)
        (self._marks / name).touch()

    def admit_other_ranks(self) -> None:
        self.staged = self._lock.with_suffix("")
        self.staged.mkdir(parents=True, exist_ok=True)
        self._rank_lock.enter_context(locked(self._lock))
        self._rank_lock.callback(shutil.rmtree, self.staged, ignore_errors=True)
        self._folder_lock.close()

    def remove_files_of_killed_ranks(self) -> None:
        shutil.rmtree(self._lock.parent, ignore_errors=True)


@contextmanager
def claimed_share(folder: Path, command: str, share: Share, job: str) -> Iterator[Claim]:
    """Wait until only other ranks of `job` are writing to the folder, and then claim it."""
    own = folder / _RANKS / f"{job}-{share.rank}.lock"

    def in_the_way() -> list[Path]:
        return [lock for lock in running_ranks(folder) if lock == own or not lock.name.startswith(job)]

    while True:
        for lock in in_the_way():
            logger.warning("Another `mert %s` is writing to %s. Waiting for it.", command, folder)
            with locked(lock):
                pass
        with ExitStack() as rank_lock, ExitStack() as folder_lock:
            output = folder_lock.enter_context(claimed(folder, command, _unrecorded, wait=True))
            if not in_the_way():
                yield Claim(output, own, folder_lock, rank_lock)
                return


def wait_for_torchrun_ranks() -> None:
    """Return once all ranks have finished, because torchrun stops them all as soon as one exits with an error."""
    if "TORCHELASTIC_RUN_ID" in os.environ and int(os.environ.get("WORLD_SIZE", 1)) > 1:
        import torch.distributed

        torch.distributed.init_process_group("gloo", timeout=timedelta(days=7))
        torch.distributed.barrier()
        torch.distributed.destroy_process_group()
