"""Build the task, model, criterion, optimiser and scheduler that a config names, through fairseq's registries."""

import argparse
import dataclasses
from collections.abc import Collection
from typing import Any

from fairseq import models, optim, tasks
from fairseq.registry import REGISTRIES
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from mert_plugin.config.presets import Config
from mert_plugin.config.run import RunConfig
from mert_plugin.config.support import known_options
from mert_plugin.core.errors import UserError, listed, suggestion
from mert_plugin.data.schedule import seed_globals

_OUR_NAMES = {"criterion": {"hubert": "mert"}, "optimizer": {"adam": "mert_adam"}}
# The classes that presets use. If the user chooses another class, it inherits their options, which are then dropped.
_OF_THE_PRESETS = {"optimizer": ("muon",), "lr_scheduler": ("polynomial_decay", "hold_decay")}


def _registries(section: str) -> tuple[dict[str, Any], dict[str, Any]]:
    if section == "task":
        return tasks.TASK_REGISTRY, tasks.TASK_DATACLASS_REGISTRY
    if section == "model":
        return models.MODEL_REGISTRY, models.MODEL_DATACLASS_REGISTRY
    return REGISTRIES[section]["registry"], REGISTRIES[section]["dataclass_registry"]


def _flag_defaults(cls: Any) -> dict[str, Any]:
    """Return the default options of a class that declares them with `add_args` instead of a dataclass."""
    cls.add_args(parser := argparse.ArgumentParser())
    return vars(parser.parse_args([]))


def _options(section: str, name: str) -> list[str]:
    classes, schemas = _registries(section)
    if name not in classes:
        raise UserError(
            f"{section}._name={name} is not registered.{suggestion(name, classes)} For a class of your own, name "
            "its folder in common.user_dir, and import it in that folder's __init__.py."
        )
    if name in schemas:
        return [field.name for field in dataclasses.fields(schemas[name])]
    if section in ("task", "model"):
        raise UserError(
            f"The {section} {name} is registered without its options. "
            f"Write @register_{section}({name!r}, dataclass=Mert{section.title()}Config), or give a subclass of that."
        )
    return known_options(section) if section == "criterion" else ["_name", "lr", *_flag_defaults(classes[name])]


def fit_sections(config: Config, overridden: Collection[str]) -> None:
    """Check each section against the class that it names."""
    for section in ("task", "model", "criterion", "optimizer", "lr_scheduler"):
        given = config[section]
        given["_name"] = name = _OUR_NAMES.get(section, {}).get(given["_name"], given["_name"])
        known = _options(section, name)
        inherited = [key for other in _OF_THE_PRESETS.get(section, ()) for key in _options(section, other)]
        inherited = known_options(section) if section == "criterion" else inherited
        for key in [key for key in given if key not in known]:
            if key not in inherited or f"{section}.{key}" in overridden:
                hint = suggestion(key, known) or f" It has {listed(known[1:], 12)}."
                raise UserError(f"{section}.{key} is not an option of the {section} {name}.{hint}")
            del given[key]


class Parts:
    def __init__(self, run: RunConfig) -> None:
        self._run, self._cfg = run, OmegaConf.create(run.config)
        seed_globals(run.common.seed)
        self.task = self._built("task", tasks.setup_task)

    def _built(self, section: str, build: Any, *arguments: Any) -> Any:
        options = self._cfg[section]
        classes, schemas = _registries(section)
        if options._name not in schemas and section in _OF_THE_PRESETS:
            given = {**OmegaConf.to_container(options), section: options._name, "lr": list(self._cfg.optimization.lr)}
            options = argparse.Namespace(**{**_flag_defaults(classes[options._name]), **given})
        try:
            return build(options, *arguments)
        except OmegaConfBaseException as error:
            raise UserError(f"An option under `{section}` is wrong: {' '.join(str(error).split())}") from None

    def model_and_criterion(self) -> tuple[Any, Any]:
        return self._built("model", self.task.build_model), self._built("criterion", self.task.build_criterion)

    def optimizer(self, parameters: list[Any]) -> Any:
        return self._built("optimizer", optim.build_optimizer, parameters)

    def scheduler(self, optimizer: Any) -> Any:
        self._cfg.lr_scheduler = self._run.config["lr_scheduler"]  # a resumed run may have kept its original warm-up
        return self._built("lr_scheduler", optim.lr_scheduler.build_lr_scheduler, optimizer)
