# This preset under the original's prefix.
extends: MERT_fast_small
