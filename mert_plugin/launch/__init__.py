"""From a preset to running workers. Planning imports neither torch nor fairseq."""
