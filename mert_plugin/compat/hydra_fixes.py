"""Corrections to Hydra."""

import importlib
import pkgutil
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Any


@contextmanager
def plugin_scan(module: Any) -> Iterator[None]:
    """Hydra 1.0 loads plugins with `find_module`, which Python 3.12 removed."""
    yield
    if module.__dict__.get("pkgutil") is None or "find_module" not in Path(module.__file__).read_text():
        return
    loader = SimpleNamespace(load_module=importlib.import_module)

    def walk_packages(**arguments: Any) -> Iterator[tuple[Any, str, bool]]:
        for finder, name, is_package in pkgutil.walk_packages(**arguments):
            yield SimpleNamespace(find_module=lambda _: loader, find_spec=finder.find_spec), name, is_package

    module.pkgutil = SimpleNamespace(walk_packages=walk_packages)


@contextmanager
def error_printer(module: Any) -> Iterator[None]:
    """Hydra 1.0 prints errors with `print_exception(etype=...)`, which fails from Python 3.10 on and hides them."""
    yield

    def print_exception(etype: object, value: BaseException, tb: object) -> None:
        traceback.print_exception(value)

    module.print_exception = print_exception


@contextmanager
def mert_overrides(module: Any) -> Iterator[None]:
    """Hydra refuses `+key=value` for a key that exists. The original's users need the `+` for any option that their
    file leaves out, and an expanded MERT config has them all. For a mistyped key Hydra advises a `+`, so that is
    refused here first.
    """
    yield
    apply = module.ConfigLoaderImpl._apply_overrides_to_config

    def apply_to_existing(overrides: list[Any], cfg: Any) -> None:
        from mert_plugin.config.options import TASK_NAME

        content = module.OmegaConf.to_container(cfg)
        if isinstance(content.get("task"), dict) and content["task"].get("_name") == TASK_NAME:
            from mert_plugin.config.support import refuse_unknown
            from mert_plugin.status import reported_exit

            for override in overrides:
                with reported_exit():
                    refuse_unknown(override.key_or_group)
                section, _, name = override.key_or_group.partition(".")
                if override.is_add() and isinstance(content.get(section), dict) and name in content[section]:
                    override.type = type(override.type).CHANGE
        apply(overrides, cfg)

    module.ConfigLoaderImpl._apply_overrides_to_config = staticmethod(apply_to_existing)


@contextmanager
def preset_expansion(module: Any) -> Iterator[None]:
    """In Hydra 1.0 an entry of `defaults` overrides the file that lists it, so a file cannot extend another.

    A MERT config file is therefore expanded by the code that the launcher uses. Other configs pass unchanged.
    """
    yield
    load_config = module.ConfigRepository.load_config

    def load_expanded(self: Any, config_path: str, *arguments: Any, **keywords: Any) -> Any:
        result = load_config(self, config_path, *arguments, **keywords)
        if result is not None and result.path.startswith("file://"):
            _expand(result, config_path)
        return result

    module.ConfigRepository.load_config = load_expanded


def _expand(result: Any, config_path: str) -> None:
    from omegaconf import DictConfig, OmegaConf

    from mert_plugin.config import presets
    from mert_plugin.status import reported_exit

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
        result.config = OmegaConf.create(presets.load_preset(file).config)
    if getattr(result, "defaults_list", None):
        result.defaults_list = []
