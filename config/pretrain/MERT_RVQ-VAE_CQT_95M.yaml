# The original's name for this preset.
extends: MERT_95M
