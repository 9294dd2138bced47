"""Digests by which an output's record identifies a model. They reveal no paths, since outputs get shared."""

import os
from pathlib import Path

from mert_plugin.core.files import digest
from mert_plugin.encoders.checkpoints.format import Checkpoint, weights_identity
from mert_plugin.encoders.loading import OpenModel


def run_identities(checkpoint: OpenModel, folder: Path) -> list[str]:
    """Return digests of the run folder, the path from `folder` and the weights. One run's checkpoints share one."""
    if not isinstance(checkpoint, Checkpoint):
        return [checkpoint.identity]
    place = os.path.relpath(os.path.realpath(checkpoint.source), os.path.realpath(folder))
    run = [digest("run", checkpoint.task.run_dir)] if checkpoint.task.run_dir else []
    return [*run, digest("place", place), weights_identity(checkpoint.weights)]
