"""Options, presets, and the patches to fairseq and Hydra. It imports neither torch nor fairseq."""
