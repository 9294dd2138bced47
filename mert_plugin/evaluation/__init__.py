"""Scoring encoders on labelled music. `run` has an evaluation from top to bottom."""
