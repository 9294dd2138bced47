# The original's name for this preset.
extends: MERT_330M_multinodes_debug1node
