"""`key=value` arguments, read with Hydra's own grammar so that a plan shows what the workers will get."""

from collections.abc import Sequence
from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from mert_plugin.config.presets import Config, merged
from mert_plugin.config.support import refuse_unknown
from mert_plugin.errors import UserError


def override_key(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")


def swept_keys(overrides: Sequence[str]) -> list[str]:
    """Of the overrides that have several values."""
    from hydra.core.override_parser.overrides_parser import OverridesParser

    parsed = OverridesParser.create().parse_overrides(list(overrides))
    return [override.key_or_group for override in parsed if override.is_sweep_override()]


def apply_overrides(config: Config, overrides: Sequence[str]) -> Config:
    """`config` with the overrides applied and its `${...}` references resolved."""
    for override in overrides:
        value = _value(override)
        for part in reversed(override_key(override).split(".")):
            value = {part: value}
        config = merged(config, value)
    sections = {name: values for name, values in config.items() if isinstance(values, dict)}
    for override in overrides:
        refuse_unknown(override_key(override), sections)
    try:
        ours = OmegaConf.create({name: values for name, values in config.items() if name != "hydra"})
        return dict(OmegaConf.to_container(ours, resolve=True))
    except OmegaConfBaseException as error:
        raise UserError(f"A ${{...}} reference in the config leads nowhere: {str(error).splitlines()[0]}") from None


def _value(override: str) -> Any:
    from hydra.core.override_parser.overrides_parser import OverridesParser
    from hydra.errors import HydraException

    mend = f"Put a value with spaces, commas or brackets in quotes: \"{override_key(override)}='...'\"."
    try:
        (parsed,) = OverridesParser.create().parse_overrides([override])
    except HydraException:
        raise UserError(f"Hydra cannot read the override {override}. {mend}") from None
    if parsed.is_sweep_override():
        raise UserError(f"The override {override} has several values. Write a list as [a,b]. {mend}")
    return None if parsed.is_delete() else parsed.value()
