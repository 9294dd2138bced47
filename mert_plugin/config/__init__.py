"""Options, presets and overrides. Imports neither torch nor fairseq."""
