"""Make Hydra compose a MERT config as the launcher does. Other configs are unchanged."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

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

    from mert_plugin.config.options.support import refuse_unknown
    from mert_plugin.runtime.status import reported_exit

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
    from mert_plugin.runtime.status import reported_exit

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
