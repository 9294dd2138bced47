"""Presets and users' own YAML files, expanded to one plain config. Hydra and the launcher both read them here."""

import copy
import dataclasses
import functools
import hashlib
import io
import itertools
import urllib.parse
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from mert_plugin.config import support
from mert_plugin.config.fields import parse_list
from mert_plugin.config.paths import encode_path
from mert_plugin.config.sections import OptimizationOptions
from mert_plugin.config.support import OPTION_CLASSES, refuse_unknown
from mert_plugin.config.task import TASK_NAME
from mert_plugin.core.errors import UserError, suggestion
from mert_plugin.core.files import open_text

_HERE = Path(__file__).resolve().parent
PRESET_DIR = _HERE / "pretrain" if (_HERE / "pretrain").is_dir() else _HERE.parents[1] / "config" / "pretrain"
ORIGINAL_PREFIX = "MERT_RVQ-VAE_CQT_"
MISSING = "???"
_DEEPEST = 20
_MOST_FILES = 100
MOST_VALUES = 10_000  # in one file, with its aliases written out

Config = dict[str, Any]

# Hydra would move to a new, timestamped folder and write its own files there.
_HYDRA: Config = {
    "run": {"dir": "."},
    "output_subdir": None,
    "job_logging": {"root": {"handlers": ["console"]}, "handlers": {"file": {"delay": True}}},
}

# Options of `task` that adapt a preset's value to the run, each with the keys of that value and its setting for off.
_RULES = {
    "max_warmup_share": ({"lr_scheduler.warmup_updates"}, 0.0),
    "stretch_milestones": ({"checkpoint.save_interval_updates"}, False),
    "batch_hours": ({"optimization.update_freq", "task.batch_world_size"}, 0.0),
}
_WORLD_SIZE = "distributed_training.distributed_world_size"


@dataclass(frozen=True)
class Preset:
    name: str
    file: Path
    config: Config
    users_keys: frozenset[str]  # the dotted keys that come from files of the user's own


def preset_names() -> list[str]:
    return sorted(file.stem for file in PRESET_DIR.glob("M*.yaml"))


def short_name(name: str) -> str:
    """Convert an original MERT config name to its preset's: MERT_RVQ-VAE_CQT_95M becomes MERT_95M."""
    return "MERT_" + name.removeprefix(ORIGINAL_PREFIX) if name.startswith(ORIGINAL_PREFIX) else name


def find_preset(name: str, folder: Path | None = None) -> Path:
    """Find the YAML file for a preset name, or for a path relative to `folder`."""
    stem = short_name(name.removesuffix(".yaml"))
    path = (folder or Path.cwd()) / Path(name).expanduser()
    candidates = [path] if path.suffix in (".yaml", ".yml") else [Path(f"{path}.yaml")] if folder else []
    for candidate in [*candidates, *([PRESET_DIR / f"{stem}.yaml"] if "/" not in stem else [])]:
        if candidate.is_file():
            return candidate.resolve()
    if "/" in name or path.suffix in (".yaml", ".yml"):
        raise UserError(f"There is no config file {path}. Give a YAML file, or a name from `mert presets`.")
    raise UserError(f"There is no preset {name}.{suggestion(stem, preset_names())} `mert presets` lists them.")


def is_mert_config(content: Any, file: Path, depth: int = 0) -> bool:
    """Whether a file that Hydra has loaded is ours to expand: it names our task, or builds on a file that does."""
    if not isinstance(content, Mapping) or depth > _DEEPEST:
        return False
    task = content.get("task")
    if isinstance(task, Mapping) and task.get("_name") == TASK_NAME:
        return True
    for name in (content.get("extends"), *(content.get("defaults") or ())):
        if isinstance(name, str):
            if name.startswith(("MERT_", "MuQ_")):
                return True
            with suppress(UserError):
                parent = find_preset(name, file.parent)
                if is_mert_config(read_yaml(parent), parent, depth + 1):
                    return True
    return False


def load_preset(file: Path) -> Preset:
    """Merge the plugin's defaults, every file that `file` extends, and `file` itself, in that order."""
    chain = _read_chain(file)
    given = functools.reduce(merged, (content for _, content in chain))
    if not given.get("task", {}).get("_name"):
        raise UserError(f"{file} is not a MERT config. Begin it with a line such as `extends: MERT_95M`.")
    users_keys: set[str] = set()
    for source, content in chain:
        for section in content.keys() - set(support.OTHER_SECTIONS):
            try:
                for name in content[section]:
                    support.refuse_unknown(f"{section}.{name}", given)
            except UserError as error:
                raise UserError(f"{source}: {error}") from None
        if source.resolve().parent != PRESET_DIR:
            sections = {section: names for section, names in content.items() if isinstance(names, dict)}
            users_keys |= {f"{section}.{name}" for section, names in sections.items() for name in names}
    yield_to_user(given, users_keys)
    if given["task"].get("batch_world_size") and users_keys & {_WORLD_SIZE, "task.batch_world_size"} == {_WORLD_SIZE}:
        given["task"]["batch_world_size"] = given["distributed_training"]["distributed_world_size"]  # their own batch
    return Preset(file.stem, file, with_defaults(given, file.stem), frozenset(users_keys))


def yield_to_user(config: Config, users_keys: Collection[str]) -> None:
    """Turn off each rule that would change a value which the user gave, unless the user gave the rule too."""
    for rule, (keys, off) in _RULES.items():
        if keys.intersection(users_keys) and f"task.{rule}" not in users_keys:
            config["task"][rule] = off


def with_defaults(given: Config, name: str) -> Config:
    """Fill in every option's default. `name` is the name of the default run folder."""
    defaults: Config = {"hydra": _HYDRA, "optimizer": {"_name": "adam"}, "lr_scheduler": {"_name": "fixed"}}
    for options in OPTION_CLASSES:
        section = options.SECTION
        values = {field.name: field.default for field in dataclasses.fields(options)}
        defaults[section] = {"_name": "mert", **values, **support.FIXED[section]}
    defaults["model"] |= {"dropout_features": 0.0, "attention_relax": -1.0, "heads": {}}
    defaults["task"]["run_dir"] = encode_path(f"runs/{name}")
    defaults["optimization"] = {"merge_batches": OptimizationOptions.merge_batches}
    config = merged(defaults, given)
    for key in ("lr", "update_freq"):  # fairseq types these as lists
        value = config.get("optimization", {}).get(key)
        if isinstance(value, int | float):
            config["optimization"][key] = [value]
        elif isinstance(value, str) and "${" not in value:
            config["optimization"][key] = parse_list(f"optimization.{key}", value)
    return config


def merged(base: Mapping[str, Any], over: Mapping[str, Any]) -> Config:
    result = copy.deepcopy(dict(base))
    for key, value in over.items():
        if isinstance(value, Mapping):
            result[key] = merged(result[key] if isinstance(result.get(key), Mapping) else {}, value)
        elif value != MISSING or key not in result:
            result[key] = copy.deepcopy(value)
    return result


def _read_chain(file: Path, children: tuple[Path, ...] = ()) -> list[tuple[Path, Config]]:
    """Return each file that `file` extends, then `file` itself, each with its content."""
    if file in children:
        raise UserError(f"{file} extends itself. Give it another name than the preset that it extends.")
    content = _read(file)
    parents = [content.pop("extends")] if "extends" in content else []
    parents += [entry for entry in content.pop("defaults", None) or [] if entry != "_self_"]
    chain: list[tuple[Path, Config]] = []
    for parent in parents:
        if not isinstance(parent, str):
            raise UserError(f"{file} extends {parent}, which is not the name of a preset or of a YAML file.")
        # A file may carry the name of the preset that it extends.
        folder = PRESET_DIR if parent.removesuffix(".yaml") == file.stem else file.parent
        chain += _read_chain(find_preset(parent, folder), (*children, file))
        if len(chain) > _MOST_FILES:
            raise UserError(f"{file} builds on more than {_MOST_FILES} files. Merge some of them.")
    return [*chain, (file, content)]


def refuse_huge_yaml(file: Path, text: str) -> None:
    """Reject YAML whose nested aliases expand too far: ten lines can stand for a billion values."""
    sizes: dict[str | None, int] = {}
    opened: list[tuple[str | None, int]] = []
    count = 0
    for event in yaml.parse(text, yaml.SafeLoader):
        if isinstance(event, yaml.AliasEvent):
            count += MOST_VALUES if any(event.anchor == name for name, _ in opened) else sizes.get(event.anchor, 1)
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start = opened.pop()
            sizes[anchor] = count - start
        elif isinstance(event, yaml.NodeEvent):
            opened += [(event.anchor, count)] if isinstance(event, yaml.CollectionStartEvent) else []
            count += 1
        if count > MOST_VALUES or len(opened) > _DEEPEST:
            raise UserError(
                f"{file} holds more than {MOST_VALUES:,} values with its aliases written out, or nests them more than "
                f"{_DEEPEST} deep. Remove the aliases that repeat other aliases."
            )


def read_yaml(file: Path) -> Any:
    with open_text(file) as stream:
        text = stream.read()
    try:
        refuse_huge_yaml(file, text)
        return OmegaConf.to_container(OmegaConf.load(io.StringIO(text)))
    except (yaml.YAMLError, OSError, ValueError) as error:
        raise UserError(f"{file} is not valid YAML: {' '.join(str(error).split())}") from None


def _read(file: Path) -> Config:
    content = read_yaml(file)
    if not isinstance(content, dict):
        raise UserError(f"{file} must hold sections such as `model:` and `task:`.")
    content = {section: values for section, values in content.items() if values is not None}
    for section, values in content.items():
        if section in ("extends", "defaults", *support.OTHER_SECTIONS):
            continue
        try:
            support.refuse_unknown(str(section), {})
            if not isinstance(values, dict):
                raise UserError(f"`{section}` must hold options, one on each indented line.")
        except UserError as error:
            raise UserError(f"{file}: {error}") from None
    return content


# `key=value` arguments, read with Hydra's own grammar so that a plan shows what the workers will get.

MOST_JOBS = 1000  # of a sweep


def override_key(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")


def swept_keys(overrides: Sequence[str]) -> list[str]:
    """Return the keys of the overrides that have several values."""
    return [override_key(override) for override in overrides if _parsed(override).is_sweep_override()]


def sweep_folder(swept: Sequence[str]) -> str:
    """Return the folder name for one job of a sweep, from its overrides."""
    name = urllib.parse.quote(",".join(override.lstrip("+") for override in swept), safe="=,[]")
    return name if len(name) <= 255 else f"{name[:200]}-{hashlib.sha256(name.encode()).hexdigest()[:12]}"


def sweep_values(override: str) -> list[str]:
    """Expand a sweep override into one override for each value."""
    parsed = _parsed(override)
    if not parsed.is_sweep_override():
        return [override]
    if not parsed.is_discrete_sweep():
        raise UserError(f"{override} has no list of values. Write {override_key(override)}=a,b or range(first,end).")
    values = itertools.islice(parsed.sweep_string_iterator(), MOST_JOBS + 1)
    return list(dict.fromkeys(f"{override.partition('=')[0]}={value}" for value in values))


def apply_overrides(config: Config, overrides: Sequence[str]) -> Config:
    """Return `config` with the overrides applied and its `${...}` references resolved."""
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
        raise UserError(
            f"A ${{...}} reference in the config cannot be resolved: {str(error).splitlines()[0]}"
        ) from None


def _quoting(override: str) -> str:
    return f"Put a value with spaces, commas or brackets in quotes: \"{override_key(override)}='...'\"."


def _parsed(override: str) -> Any:
    from hydra.core.override_parser.overrides_parser import OverridesParser
    from hydra.errors import HydraException

    try:
        return OverridesParser.create().parse_overrides([override])[0]
    except HydraException:
        raise UserError(f"Hydra cannot read the override {override}. {_quoting(override)}") from None


def _value(override: str) -> Any:
    if (parsed := _parsed(override)).is_sweep_override():
        raise UserError(
            f"The override {override} has several values. For a sweep, add -m. Write a list as [a,b]. "
            + _quoting(override)
        )
    return None if parsed.is_delete() else parsed.value()
