"""One thin module for each command, and the hooks into fairseq's own commands."""
