"""A folder as a table: each subfolder is a class."""

from collections import defaultdict
from pathlib import Path

from mert_plugin.errors import UserError, listed
from mert_plugin.prepare.library import find_audio
from mert_plugin.tables.sheet import Sheet
from mert_plugin.tables.splits import is_split_name
from mert_plugin.tables.suite import Task

_LAYOUT = "Give a folder with one subfolder for each class, or a CSV file."


def class_folders(task: Task) -> Sheet:
    """Read CLASS/FILE, SPLIT/CLASS/FILE or CLASS/SPLIT/FILE.

    Without splits, a class's own subfolders, such as artists or albums, are groups if it has several.
    """
    folder = task.table
    if task.kind not in (None, "class") or task.targets[1:]:
        raise UserError(f"{folder} is a folder, and its subfolders can only be classes. For other labels, give a CSV.")
    if not (files := [file.relative_to(folder) for file in find_audio(folder)]):
        raise UserError(f"{folder} holds no audio files. {_LAYOUT}")
    level = next((n for n in (0, 1) if all(file.parts[n + 1 :] and is_split_name(file.parts[n]) for file in files)), -1)
    parts = [[part for n, part in enumerate(file.parts) if n != level] for file in files]
    if loose := [folder / file for file, own in zip(files, parts) if len(own) < 2]:
        raise UserError(f"{listed(loose, 3)} is in no class's subfolder. Move it into one. {_LAYOUT}")
    if level < 0 and sum(map(is_split_name, names := sorted({own[0] for own in parts}))) > 1:  # `train` may be a sound
        raise UserError(f"{folder} has folders of splits beside others: {listed(names, 8)}. Move those others away.")
    below: dict[str, set[str]] = defaultdict(set)
    for name, second, *_ in parts:
        below[name].add(second)
    groups = [Path(*own[: 2 if len(below[own[0]]) > 1 else None]).as_posix() for own in parts]
    columns = {"path": [f"{folder.name}/{file.as_posix()}" for file in files], task.targets[0]: [p[0] for p in parts]}
    if len(columns) < 2 or task.targets[0].casefold() in ("split", "group"):
        raise UserError(f"The classes of {folder} cannot be called {task.targets[0]}. Choose another target name.")
    if level >= 0:
        columns["split"] = [file.parts[level] for file in files]
    elif len(set(groups)) < len(groups):
        columns["group"] = groups
    return Sheet.of_columns(folder, columns)
