"""Pretraining. `trainer` has the loop and the update; `agenda` logs, validates and saves in between."""
