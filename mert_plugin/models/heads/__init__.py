"""Heads: the training objectives, and the heads of fine-tuning."""

from mert_plugin.config.fields import option
from mert_plugin.models.heads.base import Encoded, Head, HeadOptions, HeadSetup, register_head

# isort: off
# Heads are built in the order of these imports, which therefore decides the initial weights for a seed.
from mert_plugin.models.heads import labels, spectral, tasks, songs, distill  # noqa: F401

__all__ = ["Encoded", "Head", "HeadOptions", "HeadSetup", "option", "register_head"]
