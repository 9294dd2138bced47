"""A suite file: the tasks to score."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mert_plugin.config.presets import read_yaml
from mert_plugin.core.errors import UserError, suggestion

KINDS = ("class", "tags", "regression", "key", "beats", "segments")
PROBES = ("linear", "mlp")
MEAN = "mean"  # over the tasks
_KEYS = ("table", "target", "kind", "group", "probe", "encoding", "ignore", "annotation", "keep_copies")


@dataclass(frozen=True)
class Task:
    name: str
    table: Path
    targets: tuple[str, ...]  # columns
    kind: str | None = None  # None: inferred from the cells
    group: str | None = None  # None: the column `group`, if there is one
    probe: str = "linear"
    encoding: str | None = None  # of the table and its annotation files; None: Unicode, or a guess
    ignore: tuple[str, ...] = ()  # columns that do not mean what their names suggest
    annotation: str | None = None  # a column of an annotation file; in a JAMS file, NAMESPACE or NAMESPACE/NUMBER
    keep_copies: bool = False  # use every row, even those that repeat a recording or leak it into another split


def read_suite(path: Path) -> list[Task]:
    if path.suffix.lower() not in (".yaml", ".yml"):
        raise UserError(f"{path} is not a suite file. Give SUITE.yaml first, then the models.")
    content = read_yaml(path)
    if not isinstance(content, dict) or not isinstance(content.get("tasks"), dict) or not content["tasks"]:
        raise UserError(f"{path} needs `tasks:`, and below it lines like `genre: {{table: a.csv, target: genre}}`.")
    default = {key: content[key] for key in content.keys() & {"encoding"}}
    return [
        _task(path, str(name), default | entry if isinstance(entry, dict) else entry)
        for name, entry in content["tasks"].items()
    ]


def _task(suite: Path, name: str, entry: Any) -> Task:
    where = f"{suite}, task {name}"
    if not isinstance(entry, dict) or entry.get("table") in (None, "") or entry.get("target") in (None, "", []):
        raise UserError(f"{where}: give a `table` and a `target`.")
    if name == MEAN:
        raise UserError(f"{where}: that name is taken by the mean over all tasks. Choose another.")
    for key in entry.keys() - set(_KEYS):
        raise UserError(f"{where}: {key} is not one of {', '.join(_KEYS)}.{suggestion(str(key), _KEYS)}")
    kind, probe = entry.get("kind"), entry.get("probe", "linear")
    group, encoding, annotation = (
        None if entry.get(key) is None else str(entry[key]) for key in ("group", "encoding", "annotation")
    )
    for key, value, choices in (("kind", kind or "class", KINDS), ("probe", probe, PROBES)):
        if value not in choices:
            raise UserError(
                f"{where}: {key} {value} is not one of {', '.join(choices)}.{suggestion(str(value), choices)}"
            )
    targets, ignore = _names(entry["target"]), _names(entry.get("ignore") or [])
    if len(targets) > 1 and kind not in ("tags", "regression"):
        raise UserError(f"{where}: only the kinds tags and regression take several columns. Make a task for each.")
    if not isinstance(keep_copies := entry.get("keep_copies", False), bool):
        raise UserError(f"{where}: keep_copies must be true or false.")
    table = suite.parent / Path(str(entry["table"])).expanduser()
    return Task(name, table, targets, kind, group, probe, encoding, ignore, annotation, keep_copies)


def _names(value: Any) -> tuple[str, ...]:
    return tuple(map(str, value if isinstance(value, list) else [value]))
