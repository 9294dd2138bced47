"""`scripts/check_gpu`: `steps` says what is checked, and `runner` how a step is run."""
