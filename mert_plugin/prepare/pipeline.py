"""One run of `mert prepare`, from top to bottom: cut, plan, label, and publish all at once."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from mert_plugin.core.errors import UserError
from mert_plugin.core.parallel import RankInfo
from mert_plugin.core.stores import Outage
from mert_plugin.core.urls import Location
from mert_plugin.data.catalog_header import Published
from mert_plugin.data.layout import Layout
from mert_plugin.data.unpacked import Manifest
from mert_plugin.prepare.destination import Destination, open_destination
from mert_plugin.prepare.labelling import fetch_teachers
from mert_plugin.prepare.pending import cut_share, draft_corpus
from mert_plugin.prepare.publishing import (
    Teachers,
    Usage,
    earlier_teachers,
    label_manifests,
    publish_packed,
    publish_unpacked,
)
from mert_plugin.prepare.settings import Settings
from mert_plugin.prepare.summary import Shape, Summary, summarise

Adopt = Callable[[Path], None]  # brings teachers from elsewhere into `teachers/` of a folder


@dataclass(frozen=True)
class Prepared:
    summary: Summary | None  # None if only manifests were labelled
    usage: Usage
    shape: Shape


def build_corpus(
    source: Location | None,
    data: Location,
    settings: Settings,
    teachers: Teachers,
    share: RankInfo,
    adopt: Adopt = lambda home: None,
) -> Prepared | None:
    """None if another rank will finish the corpus. Without a source, an existing corpus is packed or labelled."""
    with open_destination(data) as destination:
        old = destination.published()
        _refuse_unfit_corpus(destination, old, source, settings)
        if source is None and destination.folder and not (settings.pack or old.generation):
            adopt(destination.folder)
            usage = label_manifests(destination, destination.folder, teachers, share)
            return Prepared(None, usage, shape_of_manifests(destination.folder))
        if source is not None and share.ranks > 1:
            labels = (
                teachers or earlier_teachers(destination.teachers_home) or (old.generation and old.generation.teachers)
            )
            if not cut_share(source, destination, settings, share, waits=bool(labels)):
                return None
        try:
            return _finish(source, destination, settings, teachers, share, adopt)
        except Outage:
            raise
        except UserError:
            if share.ranks == 1 or destination.published() == old:
                raise
        # Another rank of this job has published first, and may have removed files that this one was reading.
        return _finish(source, destination, settings, teachers, share, adopt)


def _finish(
    source: Location | None,
    destination: Destination,
    settings: Settings,
    teachers: Teachers,
    share: RankInfo,
    adopt: Adopt,
) -> Prepared:
    with ExitStack() as stack:
        draft = draft_corpus(source, destination, settings, share, stack)
        if draft.is_packed:
            fetch_teachers(destination, draft.old.generation, set(teachers))
        adopt(destination.teachers_home)
        if draft.is_packed or destination.folder is None:
            usage = publish_packed(destination, draft, teachers, share, settings.prune)
        else:
            usage = publish_unpacked(destination, destination.folder, draft, teachers, share, settings.prune)
        summary = summarise(draft)
    return Prepared(summary, usage, summary.shape)


def _refuse_unfit_corpus(destination: Destination, old: Published, source: Location | None, settings: Settings) -> None:
    data, folder = destination.location, destination.folder
    if folder is None and old.stored is not None and old.generation is None:
        raise UserError(
            f"{data} is an unpacked corpus. Run `mert prepare DATA --pack` on a local copy, and upload that."
        )
    if source is not None or old.stored is not None:
        return
    if folder is None or not Layout(folder, folder).splits_found():
        raise UserError(f"{data} has no train.tsv with clips, and no packs. Run `mert prepare SOURCE DATA` first.")
    if settings.pack:
        raise UserError(
            f"{data} is another tool's corpus, and only one from `mert prepare` can be packed in place. Give the "
            "folder of its audio as SOURCE, and a new DATA."
        )


def shape_of_manifests(data: Path) -> Shape:
    layout = Layout(data, data)
    lengths = {split: Manifest(layout.manifest(split)).samples for split in layout.splits_found()}
    longest = {split: int(samples.max()) for split, samples in lengths.items() if len(samples)}
    return Shape(next(iter(layout.shard_counts_found("train")), 0), longest)
