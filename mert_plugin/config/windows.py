"""The windows in which long audio is encoded. This imports nothing, so that a command can show them without torch."""

WINDOW_SECONDS = 10
OVERLAP_SECONDS = 2.0
LONGEST_WINDOW_SECONDS = 120
