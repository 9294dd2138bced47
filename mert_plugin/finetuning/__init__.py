"""From a table to a run of the trainer, and to its score beside a frozen probe's."""
