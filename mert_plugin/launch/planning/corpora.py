"""What a plan can learn of its corpora. A dry run needs none of them to be there."""

from typing import NamedTuple

from mert_plugin.config.options.task import TaskOptions
from mert_plugin.data.packs.layout import AnyLayout, PackedLayout, layouts_of
from mert_plugin.errors import UserError
from mert_plugin.storage.stores import BACKENDS
from mert_plugin.storage.urls import Url


class Corpora(NamedTuple):
    layouts: list[AnyLayout | None]  # None for a packed corpus that was not read
    notes: list[str]


def why_unread(layout: AnyLayout, is_dry_run: bool) -> str | None:
    """None if the corpus is a folder, or its generation has been read.

    A dry run contacts a server only where variables hold keys for it, so it never waits for a search for keys.
    """
    if not isinstance(layout, PackedLayout):
        return None
    url = layout.data
    if is_dry_run and isinstance(url, Url) and not (url.scheme in BACKENDS and BACKENDS[url.scheme].is_configured()):
        return f"{url} was not read, so the plan has no figures for it. The run checks it when it starts."
    try:
        _ = layout.generation
    except UserError as error:
        if not is_dry_run:
            raise
        return str(error)
    return None


def look_at(options: TaskOptions, is_dry_run: bool) -> Corpora:
    found = [(layout, why_unread(layout, is_dry_run)) for layout in layouts_of(options)]
    return Corpora([None if reason else layout for layout, reason in found], [reason for _, reason in found if reason])
