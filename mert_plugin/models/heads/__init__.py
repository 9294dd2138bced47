"""Heads: one module for each training objective and each task head."""

from mert_plugin.config.options.fields import option
from mert_plugin.models.heads.base import Head, HeadOptions, HeadSetup
from mert_plugin.models.heads.encoded import Encoded
from mert_plugin.models.heads.registry import register_head

# isort: off
# Heads are built in the order of these imports, which therefore decides the initial weights for a seed.
from mert_plugin.models.heads import feature_penalty, labels, cqt, chroma, register, mel, tasks  # noqa: F401
from mert_plugin.models.heads.songs import contrastive, key, onsets  # noqa: F401
from mert_plugin.models.heads import distill  # noqa: F401

__all__ = ["Encoded", "Head", "HeadOptions", "HeadSetup", "option", "register_head"]
