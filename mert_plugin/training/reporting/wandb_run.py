"""A run in Weights & Biases: one across restarts, and a new one after each rollback.

W&B ignores a step that it has seen, and only some accounts can rewind a run. So the run from before a rollback stays as
it is, and its successor begins with a copy of the curves up to the rollback.
"""

import importlib.util
import os
import sys
import uuid
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

from mert_plugin.config.run import RunConfig
from mert_plugin.errors import UserError
from mert_plugin.storage.writes import unused_name, write_text

_ID_FILE, _ABANDONED = "wandb_id", "abandoned_wandb_id"
Logged = tuple[int, str, Mapping[str, float]]  # an update, a split and its values


def abandon_run(folder: Path) -> None:
    """Make the next start in this run folder begin a new run in W&B."""
    if (folder / _ID_FILE).is_file():
        (folder / _ID_FILE).rename(unused_name(folder / _ABANDONED))


class WandbRun:
    def __init__(self, run: RunConfig, history: Callable[[], Iterable[Logged]]) -> None:
        """A run that is new to W&B is first given its `history`, which is in the order of the updates."""
        if importlib.util.find_spec("wandb") is None:
            raise UserError("common.wandb_project needs the wandb package. Install it, or remove the option.")
        folder = run.folders().run
        if is_new := not (folder / _ID_FILE).is_file():
            write_text(folder / _ID_FILE, uuid.uuid4().hex[:12])
        rollbacks = len(list(folder.glob(f"{_ABANDONED}*")))
        suffix = f"-rollback-{rollbacks}" if rollbacks else ""
        own_id = os.environ.get("WANDB_RUN_ID")
        self._run = importlib.import_module("wandb").init(
            project=run.common.wandb_project,
            id=own_id + suffix if own_id else (folder / _ID_FILE).read_text(),
            name=os.environ.get("WANDB_NAME", folder.name) + suffix,
            resume=os.environ.get("WANDB_RESUME", "allow"),
            dir=os.environ.get("WANDB_DIR", str(folder)),
        )
        self._run.config.update(run.config, allow_val_change=True)
        for logged in history() if is_new else ():
            self.log(*logged)

    def log(self, update: int, split: str, scalars: Mapping[str, float]) -> None:
        self._run.log({f"{split}/{name}": value for name, value in scalars.items()}, step=update)

    def close(self) -> None:
        if not isinstance(sys.exc_info()[1], Exception):  # wandb itself marks a failed run, as the process exits
            self._run.finish()
