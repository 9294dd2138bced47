"""Runs fairseq's training loop with four of its parts exchanged. fairseq offers no hook for any of them.

- `Trainer`: the stock one casts the waveform to half precision, seeds all ranks alike, needs CUDA for several
  processes and for sharding, and skips out-of-memory batches without end.
- `load_checkpoint`: lets `restore_file` beat the run's own checkpoint, and broadcasts pickles.
- `validate_and_save`: validates before it saves on a stop, and writes checkpoint_last.pt by a plain copy.
- `progress_bar`: writes steps twice to TensorBoard after a restart.
"""

import logging
from types import SimpleNamespace
from typing import Any

_CHATTY_LOGGERS = ("fairseq_cli.train", "fairseq.trainer", "fairseq.data.iterators", "fairseq.utils")


def run_training_loop(cfg: Any, conductor: Any) -> None:
    """`conductor` supplies the four parts as methods."""
    from fairseq_cli import train

    parts = {
        "Trainer": conductor.build_trainer,
        "checkpoint_utils": SimpleNamespace(
            load_checkpoint=conductor.load_checkpoint, verify_checkpoint_directory=lambda folder: None
        ),
        "validate_and_save": conductor.validate_and_save,
        "progress_bar": SimpleNamespace(progress_bar=conductor.progress_bar),
    }
    stock = {name: getattr(train, name) for name in parts}
    for name in _CHATTY_LOGGERS:  # the whole config, the whole model, and five lines an epoch
        logging.getLogger(name).setLevel(logging.WARNING)
    vars(train).update(parts)
    try:
        train.main(cfg)
    finally:
        vars(train).update(stock)
