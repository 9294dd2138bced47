"""Where the plugin attaches itself to fairseq and Hydra, as they are imported."""
