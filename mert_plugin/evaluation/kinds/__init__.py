"""The kinds of task, by name."""

from mert_plugin.evaluation.kinds.base import Kind, Labels, Metrics
from mert_plugin.evaluation.kinds.clips import Classes, Keys, Numbers, Tags, implied_kind
from mert_plugin.evaluation.kinds.frames import Beats, Segments

__all__ = ["BY_NAME", "Beats", "Classes", "Kind", "Labels", "Metrics", "Segments", "implied_kind"]

BY_NAME: dict[str, type[Kind]] = {kind.name: kind for kind in (Classes, Tags, Numbers, Keys, Beats, Segments)}
