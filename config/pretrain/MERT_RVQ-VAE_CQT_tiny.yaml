# The original's name for this preset.
extends: MERT_tiny
