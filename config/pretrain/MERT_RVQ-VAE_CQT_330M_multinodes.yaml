# The original's name for this preset.
extends: MERT_330M_multinodes
