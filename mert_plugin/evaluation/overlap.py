"""How many of a task's scored rows were in the corpus that a model was pretrained on."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from mert_plugin.config.task import TaskOptions
from mert_plugin.core.errors import UserError
from mert_plugin.core.urls import Location
from mert_plugin.data.catalog import open_record
from mert_plugin.dsp.fingerprints import Fingerprint
from mert_plugin.encoders.checkpoints.format import TARGET, Checkpoint
from mert_plugin.encoders.loading import OpenModel

logger = logging.getLogger(__name__)


class RowAudio(NamedTuple):
    """What a corpus may know a row's audio by."""

    file_digest: str
    fingerprints: tuple[Fingerprint, ...]  # of its file, and of its excerpt if it is one


@dataclass(frozen=True)
class Overlap:
    rows: int  # scored rows whose recording is in the corpus
    training_rows: int  # those of them that are in its training split


def _no_fingerprints(corpus: Location) -> UserError:
    return UserError(f"{corpus} has no fingerprints. If `mert prepare` made it, run that again to add them.")


def check_corpora(corpora: Sequence[Location]) -> None:
    """Refuse a corpus that cannot be searched, before any features are computed."""
    for corpus in corpora:
        with open_record(corpus) as record:
            if record is None:
                raise _no_fingerprints(corpus)


def _recorded_corpora(model: OpenModel) -> list[Location]:
    """Return the corpora that a checkpoint names. Exports, fine-tuned and other people's models name none."""
    if not isinstance(model, Checkpoint) or model.task.data == TaskOptions.data or TARGET in model.task_state:
        return []
    for corpus in model.task.corpora:
        # A checkpoint may come from anyone, so it does not get to choose which servers are contacted.
        if not isinstance(corpus, Path):
            raise UserError(f"It is at a URL. To search it, add --corpus {corpus}")
        if not corpus.is_dir():
            raise UserError(f"{corpus} is not on this machine. If it has moved, give it with --corpus.")
    return list(model.task.corpora)


def _splits_in(corpus: Location, clips: Sequence[RowAudio]) -> list[set[str]]:
    """Return the splits of the corpus that hold each clip's recording."""
    with open_record(corpus) as record:
        if record is None:
            raise _no_fingerprints(corpus)
        prints = list(dict.fromkeys(fingerprint for clip in clips for fingerprint in clip.fingerprints if fingerprint))
        by_sound = {own: {track.split for track, _ in found} for own, found in zip(prints, record.find_all(prints))}
        return [
            set().union(*(by_sound.get(own, ()) for own in clip.fingerprints))
            or {track.split for track in record.with_digest(clip.file_digest)}
            for clip in clips
        ]


def corpus_overlaps(
    models: Mapping[str, OpenModel], tasks: Sequence[Sequence[RowAudio]], given: Sequence[Location] = ()
) -> list[dict[str, Overlap]]:
    """Return, for each task's scored clips, the overlap of each model whose corpus is at hand.

    `given` replaces the corpora that the checkpoints name. Each corpus is searched once.
    """
    clips = list(dict.fromkeys(clip for own in tasks for clip in own))
    searched: dict[Location, dict[RowAudio, set[str]]] = {}
    overlaps: list[dict[str, Overlap]] = [{} for _ in tasks]
    for name, model in models.items():
        try:
            corpora = given or _recorded_corpora(model)
            searched |= {new: dict(zip(clips, _splits_in(new, clips))) for new in corpora if new not in searched}
        except (UserError, OSError) as error:
            logger.info("The corpus of %s was not searched for the scored rows. %s", name, error)
            continue
        for overlap, own in zip(overlaps, tasks) if corpora else ():
            splits = [set().union(*(searched[corpus][clip] for corpus in corpora)) for clip in own]
            overlap[name] = Overlap(sum(map(bool, splits)), sum("train" in each for each in splits))
    return overlaps
