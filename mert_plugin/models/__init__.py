"""The network as plain torch modules; only `mert` knows fairseq."""
