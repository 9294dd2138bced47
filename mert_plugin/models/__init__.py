"""An encoder with its pretraining heads. Only `mert` knows fairseq."""
