"""Every correction to fairseq and Hydra, each with its reason."""
