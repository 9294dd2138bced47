"""Corrections to fairseq that apply on import. Those of its training loop are in `training_loop`."""

import functools
import importlib
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

_REGISTERING_MODULES = ("tasks.pretraining", "models.mert", "criterions.mert", "optim.mert_adam")


@contextmanager
def registered_plugin(module: Any) -> Iterator[None]:
    """fairseq skips discovery in a `user_dir` that is already imported, as this package is by now. Register here."""
    advert = logging.getLogger("fairseq.tasks.text_to_speech")  # asks for tensorboardX, which nothing here needs
    advert.disabled = True
    try:
        yield
    finally:
        advert.disabled = False
    for name in _REGISTERING_MODULES:
        importlib.import_module(f"mert_plugin.{name}")


@contextmanager
def loadable_dictionaries(module: Any) -> Iterator[None]:
    """torch 2.6 and later refuse the `Dictionary` objects in the checkpoints of HuBERT and the original MERT."""
    yield
    load = module.load_checkpoint_to_cpu

    @functools.wraps(load)
    def load_checkpoint_to_cpu(*arguments: Any, **keywords: Any) -> Any:
        import torch
        from fairseq.data import Dictionary

        with torch.serialization.safe_globals([Dictionary]):
            return load(*arguments, **keywords)

    module.load_checkpoint_to_cpu = load_checkpoint_to_cpu


@contextmanager
def mert_entry(module: Any) -> Iterator[None]:
    """A MERT config is fitted to the machine before fairseq starts processes for it. Other tasks run as before."""
    yield
    stock_main, stock_init = module._hydra_main, module.hydra_init

    def hydra_init(cfg_name: str = "config") -> None:
        """fairseq stores its defaults under any name, so Hydra never misses a mistyped preset."""
        if cfg_name.upper().startswith("MERT_"):
            _refuse_missing_preset(cfg_name)
        stock_init(cfg_name)

    def _hydra_main(cfg: Any, **keywords: Any) -> Any:
        from omegaconf import OmegaConf

        from mert_plugin.config.options import TASK_NAME

        if not OmegaConf.is_config(cfg.get("task")) or cfg.task.get("_name") != TASK_NAME:
            return stock_main(cfg, **keywords)
        from mert_plugin.training.entry import hydra_main

        return hydra_main(cfg)

    module._hydra_main, module.hydra_init = _hydra_main, hydra_init


def _refuse_missing_preset(name: str) -> None:
    from hydra._internal.utils import get_args

    from mert_plugin.config.presets import find_preset
    from mert_plugin.status import reported_exit

    arguments = get_args()
    if not arguments.config_path:  # which may name a package
        with reported_exit():
            find_preset(name, Path(arguments.config_dir) if arguments.config_dir else None)
