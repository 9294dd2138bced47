"""Stored weights: their formats, and the checkpoint folder of a run."""
