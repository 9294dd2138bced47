"""From a preset to running workers. Only `worker`, which torchrun starts, imports fairseq."""
