"""Encoders, one module for each family. They map audio and lengths to hidden states and frame counts."""

from mert_plugin.encoders import convolutional, mel_cnn, muq
from mert_plugin.encoders.family import Family, family_of, register_encoder
from mert_plugin.encoders.layers import Stack

__all__ = ["Family", "Stack", "convolutional", "family_of", "mel_cnn", "muq", "register_encoder"]
