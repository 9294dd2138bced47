"""Where the plugin attaches itself to fairseq and Hydra, as they are imported."""

import argparse
import importlib
import logging
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

from mert_plugin.config import patches

# Make Hydra compose a MERT config as the launcher does. Other configs are unchanged.

# Preset values that fairseq's schema has no field for are passed through Hydra under `task.CARRIER`. Its presence marks
# a config as ours.
CARRIER = "_mert_preset"
MERGE_OPTION = "optimization.merge_batches"


@contextmanager
def mert_overrides(module: Any) -> Iterator[None]:
    """Accept both `+key=value` and `key=value`, whether or not the key exists; Hydra allows only one.

    Users of the original MERT write the `+` for options that their file omits, and a user's own class has its own
    options. A mistyped key is rejected first, because Hydra would advise adding a `+`.
    """
    yield
    apply = module.ConfigLoaderImpl._apply_overrides_to_config

    def apply_to_existing(overrides: list[Any], cfg: Any) -> None:
        content = module.OmegaConf.to_container(cfg)
        if isinstance(content.get("task"), dict) and CARRIER in content["task"]:
            overrides = _fitted(overrides, content)
        apply(overrides, cfg)

    module.ConfigLoaderImpl._apply_overrides_to_config = staticmethod(apply_to_existing)


def _fitted(overrides: list[Any], content: dict[str, Any]) -> list[Any]:
    import copy

    from mert_plugin.config.support import refuse_unknown
    from mert_plugin.core.processes import reported_exit

    overrides = [copy.copy(override) for override in overrides]
    sections = {name: values for name, values in content.items() if isinstance(values, dict)}
    named = {
        each.key_or_group[:-6]: {"_name": each.value()} for each in overrides if each.key_or_group[-6:] == "._name"
    }
    for override in overrides:
        with reported_exit():
            refuse_unknown(override.key_or_group, sections | named)
        if override.key_or_group == MERGE_OPTION:
            override.key_or_group = f"task.{CARRIER}.merge_batches"
        section, *names = override.key_or_group.split(".")
        if section in sections and names and not override.is_delete():
            override.type = type(override.type)["CHANGE" if _claim(sections[section], names) else "ADD"]
    return overrides


def _claim(options: dict[str, Any], names: list[str]) -> bool:
    """Tell whether the nested key `names` exists, and create it for the overrides that follow."""
    for name in names[:-1]:
        if not isinstance(options.get(name), dict):
            options[name] = {}
        options = options[name]
    exists = names[-1] in options
    options.setdefault(names[-1])
    return exists


@contextmanager
def preset_expansion(module: Any) -> Iterator[None]:
    """Expand a MERT config file with the launcher's own code.

    In Hydra 1.0 an entry of `defaults` overrides the file that lists it, so one file cannot extend another.
    """
    yield
    load_config = module.ConfigRepository.load_config

    def load_expanded(self: Any, config_path: str, *arguments: Any, **keywords: Any) -> Any:
        result = load_config(self, config_path, *arguments, **keywords)
        if config_path.startswith(("MERT_", "MuQ_")) and (result is None or not result.path.startswith("file://")):
            from mert_plugin.config.presets import PRESET_DIR, short_name

            for source in self.sources:
                if source.full_path() == f"file://{PRESET_DIR}" and source.is_config(name := short_name(config_path)):
                    config_path, result = name, source.load_config(name, *arguments, **keywords)
        if result is not None and result.path.startswith("file://"):
            _expand(result, config_path)
        return result

    module.ConfigRepository.load_config = load_expanded


def _expand(result: Any, config_path: str) -> None:
    from omegaconf import DictConfig, OmegaConf

    from mert_plugin.config import presets
    from mert_plugin.core.processes import reported_exit

    if not isinstance(result.config, DictConfig):
        return
    content = OmegaConf.to_container(result.config)
    if getattr(result, "defaults_list", None):  # Hydra 1.1 and later have taken it out by now
        content["defaults"] = [entry.path for entry in result.defaults_list if hasattr(entry, "path")]
    folder = Path(result.path.removeprefix("file://"))
    file = folder / (config_path if config_path.endswith((".yaml", ".yml")) else f"{config_path}.yaml")
    if not presets.is_mert_config(content, file):
        return
    with reported_exit():
        preset = presets.load_preset(file)
    config, merges = preset.config, preset.config["optimization"].pop("merge_batches")
    config["task"][CARRIER] = {"merge_batches": merges, "users_keys": sorted(preset.users_keys)}
    result.config = OmegaConf.create(config)
    if getattr(result, "defaults_list", None):
        result.defaults_list = []


# Register the plugin with fairseq and hook into its commands. Other tasks run as before.

_REGISTERING_MODULES = (
    "tasks.pretraining",
    "tasks.finetuning",
    "models.mert",
    "criterions.mert",
    "training.optimizers",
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
        from mert_plugin.core.processes import reported_exit

        with reported_exit():
            if _is_our_task(cfg):
                return _train(cfg)
        return stock_main(cfg, **keywords)

    module._hydra_main, module.hydra_init = _hydra_main, hydra_init


def _is_our_task(cfg: Any) -> bool:
    from fairseq.tasks import TASK_REGISTRY
    from hydra.utils import to_absolute_path
    from omegaconf import OmegaConf

    from mert_plugin.config.paths import decode_path
    from mert_plugin.config.support import own_user_dir
    from mert_plugin.core.commands import import_user_dir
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
    from mert_plugin.training.entry import hydra_main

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
        from mert_plugin.config.task import TASK_NAME

        parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
        parser.add_argument("--task")
        parser.add_argument("--path")
        given, _ = parser.parse_known_args()
        if given.task is None and given.path:
            sys.argv += ["--task", TASK_NAME]
        return stock_cli()

    def main(cfg: Any, override_args: Any = None) -> Any:
        from mert_plugin.core.processes import reported_exit

        with reported_exit():
            if _takes_stored_batches(cfg, override_args):  # ours, so report a data error as a message
                return stock_main(cfg, override_args)
        return stock_main(cfg, override_args)

    main.__module__, main.__qualname__ = module.__name__, "main"  # so that spawned workers find it
    module.main, module.cli_main = main, cli_main


def _takes_stored_batches(cfg: Any, given: Any) -> bool:
    """Apply the checkpoint's validation batch settings to `cfg`. Return False if the checkpoint is not ours."""
    from mert_plugin.config.sections import DatasetOptions
    from mert_plugin.core.errors import UserError
    from mert_plugin.encoders.checkpoints.format import read_checkpoint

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
    from mert_plugin.core.processes import reported_exit

    arguments = get_args()
    if not arguments.config_path:  # which may name a package
        with reported_exit():
            find_preset(name, Path(arguments.config_dir) if arguments.config_dir else None)


# Apply each patch as the module that needs it is imported. `mert_plugin_hook` calls this.

Correction = Callable[[ModuleType], AbstractContextManager[None]]

# Each is a context manager around the execution of the module.
CORRECTIONS: dict[str, Correction] = {
    "antlr4.Lexer": patches.typing_io,
    "antlr4.Parser": patches.typing_io,
    "hydra.grammar.gen.OverrideLexer": patches.typing_io,
    "hydra.conf": patches.hashable_dataclasses,
    "hydra.core.plugins": patches.plugin_scan,
    "hydra._internal.utils": patches.error_printer,
    "hydra._internal.config_repository": preset_expansion,
    "hydra._internal.config_loader_impl": mert_overrides,
    "fairseq.dataclass.configs": patches.hashable_dataclasses,
    "fairseq.models.transformer.transformer_config": patches.hashable_dataclasses,
    "fairseq.checkpoint_utils": patches.loadable_dictionaries,
    "fairseq": registered_plugin,
    "fairseq_cli.hydra_train": train_command,
    "fairseq_cli.validate": validate_command,
}


class _CorrectingLoader:
    def __init__(self, loader: Any, correction: Correction) -> None:
        self._loader, self._correction = loader, correction

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ is not None
        module.__loader__ = module.__spec__.loader = self._loader
        with self._correction(module):
            self._loader.exec_module(module)


def corrected_spec(name: str, path: Any, finders: Iterable[Any]) -> ModuleSpec | None:
    """Return the import spec for `name` with its patch attached, or None to leave the import to Python."""
    if name not in CORRECTIONS:
        return None
    for finder in finders:
        spec: ModuleSpec | None = finder.find_spec(name, path)
        if spec is not None:
            if spec.loader is not None:
                spec.loader = _CorrectingLoader(spec.loader, CORRECTIONS[name])  # type: ignore[assignment]
            return spec
    return None
