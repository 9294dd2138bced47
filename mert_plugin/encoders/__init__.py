"""Encoders: audio and lengths in, layers and frame counts out. One module a family."""

from mert_plugin.encoders import convolutional, log_mel, mel_conformer
from mert_plugin.encoders.family import Family, family_of, register_encoder

__all__ = ["Family", "convolutional", "family_of", "log_mel", "mel_conformer", "register_encoder"]
