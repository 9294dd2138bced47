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


def apply_overrides(config: Config, overrides: Sequence[str]) -> Config:
    """`config` with the overrides applied and its `${...}` references resolved."""
    for override in overrides:
        key = override_key(override)
        refuse_unknown(key)
        value = _value(override)
        for part in reversed(key.split(".")):
            value = {part: value}
        config = merged(config, value)
    try:
        sections = OmegaConf.create({name: values for name, values in config.items() if name != "hydra"})
        return dict(OmegaConf.to_container(sections, resolve=True))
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
