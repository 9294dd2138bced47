"""Register the plugin with fairseq and hook into its commands. Other tasks run as before."""

import argparse
import importlib
import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from mert_plugin.hooks.presets import CARRIER

_REGISTERING_MODULES = (
    "tasks.pretraining",
    "models.mert",
    "criterions.mert",
    "optim.mert_adam",
    "optim.muon",
    "optim.hold_decay",
    "tasks.finetuning",
    "models.classifier",
    "criterions.supervised",
)


@contextmanager
def registered_plugin(module: Any) -> Iterator[None]:
    """Register our classes here, because fairseq skips discovery in a `user_dir` that is already imported."""
    noisy_logger = logging.getLogger("fairseq.tasks.text_to_speech")  # asks for tensorboardX, which nothing here needs
    noisy_logger.disabled = True
    try:
        yield
    finally:
        noisy_logger.disabled = False
    for name in _REGISTERING_MODULES:
        importlib.import_module(f"mert_plugin.{name}")


@contextmanager
def train_command(module: Any) -> Iterator[None]:
    """Make `fairseq-hydra-train` use our trainer for any task that derives from ours."""
    yield
    stock_main, stock_init = module._hydra_main, module.hydra_init

    def hydra_init(cfg_name: str = "config") -> None:
        """Reject a mistyped preset. fairseq stores its defaults under any name, so Hydra would accept it."""
        if cfg_name.upper().startswith(("MERT_", "MUQ_")):
            _refuse_missing_preset(cfg_name)
        stock_init(cfg_name)

    def _hydra_main(cfg: Any, **keywords: Any) -> Any:
        from mert_plugin.runtime.status import reported_exit

        with reported_exit():
            if _is_our_task(cfg):
                return _train(cfg)
        return stock_main(cfg, **keywords)

    module._hydra_main, module.hydra_init = _hydra_main, hydra_init


def _is_our_task(cfg: Any) -> bool:
    from fairseq.tasks import TASK_REGISTRY
    from hydra.utils import to_absolute_path
    from omegaconf import OmegaConf

    from mert_plugin.config.options.support import own_user_dir
    from mert_plugin.config.paths import decode_path
    from mert_plugin.runtime.user_code import import_user_dir
    from mert_plugin.tasks.base import MertTask

    if not OmegaConf.is_config(cfg.get("task")):
        return False
    is_preset = CARRIER in cfg.task
    if folder := own_user_dir({"common": {"user_dir": cfg.common.user_dir}}):
        path = Path(to_absolute_path(str(decode_path(folder))))
        import_user_dir(path if is_preset or path.exists() else None)  # fairseq also looks in its own folder
    task = TASK_REGISTRY.get(cfg.task.get("_name"))
    return is_preset if task is None else issubclass(task, MertTask)


def _train(cfg: Any) -> None:
    from hydra._internal.utils import get_args
    from hydra.core.hydra_config import HydraConfig
    from omegaconf import OmegaConf

    from mert_plugin.config.presets import with_defaults
    from mert_plugin.training.lifecycle.entry import hydra_main

    config, hydra = OmegaConf.to_container(cfg, resolve=True, enum_to_str=True), HydraConfig.get()
    if carried := config["task"].pop(CARRIER, None):
        config["optimization"]["merge_batches"], file_keys = carried["merge_batches"], carried["users_keys"]
    else:  # a file that names a task of its own, and builds on no preset
        file_keys = [f"model.{name}" for name in config.get("model") or ()]
        config = with_defaults(
            {key: value for key, value in config.items() if value is not None}, hydra.job.config_name
        )
        del config["hydra"]
    arguments = get_args()
    hydra_main(config, OmegaConf.to_container(hydra), arguments.overrides if arguments.multirun else None, file_keys)


@contextmanager
def validate_command(module: Any) -> Iterator[None]:
    """Make `fairseq-validate` default to a MERT checkpoint's own batch settings.

    The crops and masks then match those of validation during training.
    """
    yield
    stock_main, stock_cli = module.main, module.cli_main

    def cli_main() -> Any:
        """Add --task, without which fairseq does not treat the first argument as the data."""
        from mert_plugin.config.options.task import TASK_NAME

        parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
        parser.add_argument("--task")
        parser.add_argument("--path")
        given, _ = parser.parse_known_args()
        if given.task is None and given.path:
            sys.argv += ["--task", TASK_NAME]
        return stock_cli()

    def main(cfg: Any, override_args: Any = None) -> Any:
        from mert_plugin.runtime.status import reported_exit

        with reported_exit():
            if _takes_stored_batches(cfg, override_args):  # ours, so report a data error as a message
                return stock_main(cfg, override_args)
        return stock_main(cfg, override_args)

    main.__module__, main.__qualname__ = module.__name__, "main"  # so that spawned workers find it
    module.main, module.cli_main = main, cli_main


def _takes_stored_batches(cfg: Any, given: Any) -> bool:
    """Apply the checkpoint's validation batch settings to `cfg`. Return False if the checkpoint is not ours."""
    from mert_plugin.checkpoints.format import read_checkpoint
    from mert_plugin.config.options.sections import DatasetOptions
    from mert_plugin.errors import UserError

    try:
        stored = DatasetOptions.of(read_checkpoint(Path(cfg.common_eval.path)).config["dataset"])
    except (UserError, AttributeError, KeyError, TypeError):
        return False
    if cfg.dataset.max_tokens is None and cfg.dataset.batch_size is None:
        cfg.dataset.max_tokens, cfg.dataset.batch_size, _ = stored.valid_limits
    if getattr(given, "required_batch_size_multiple", None) is None:
        cfg.dataset.required_batch_size_multiple = stored.required_batch_size_multiple
    if getattr(given, "seed", None) is None:
        cfg.common.seed = stored.valid_seed
    return True


def _refuse_missing_preset(name: str) -> None:
    from hydra._internal.utils import get_args

    from mert_plugin.config.presets import find_preset
    from mert_plugin.runtime.status import reported_exit

    arguments = get_args()
    if not arguments.config_path:  # which may name a package
        with reported_exit():
            find_preset(name, Path(arguments.config_dir) if arguments.config_dir else None)
