"""A task's table: its audio, truth, splits and groups."""

import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from mert_plugin.errors import UserError
from mert_plugin.evaluation.cells import NO_NUMBER, names
from mert_plugin.evaluation.kinds import BY_NAME, Kind, implied_kind
from mert_plugin.evaluation.sheet import Cell, Sheet, tidy
from mert_plugin.evaluation.suite import Task

logger = logging.getLogger(__name__)

_SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("valid", "validation", "val", "dev"), "valid"),
    **dict.fromkeys(("test", "testing"), "test"),
}


@dataclass(frozen=True)
class Table:
    task: Task
    kind: Kind
    cells: list[Cell]  # that name the audio
    audio: list[Path]
    splits: list[str] | None
    groups: list[str] | None

    def refuse_leaks(self, identities: Sequence[str], sameness: str) -> None:
        """Rows with one identity must lie in one split."""
        first: dict[str, int] = {}
        for row, split in enumerate(self.splits or ()):
            if self.splits and self.splits[other := first.setdefault(identities[row], row)] != split:
                raise self.cells[row].error(
                    f"{self.cells[row].text} is in {split}, and line {self.cells[other].line} has {sameness} in "
                    f"{self.splits[other]}. That leak would flatter the score: remove one of the rows."
                )


def read_table(task: Task) -> Table:
    """Rows whose target is empty are left out."""
    sheet = Sheet(task.table, task.targets)
    columns = {name: sheet.column(name) for name in task.targets}
    where = f"{task.table}, column {task.targets[0]}"
    given = [cell for cell in columns[task.targets[0]] if cell.text and cell.text.casefold() not in NO_NUMBER]
    if not given and len(columns) == 1:
        raise UserError(f"{where} is empty. Fill it, or choose another target.")
    kind = task.kind or implied_kind(given)[0]
    blank = ("", *NO_NUMBER) if kind == "regression" else ("",)
    counts = any if kind == "tags" else all
    rows = [n for n, row in enumerate(zip(*columns.values())) if counts(c.text.casefold() not in blank for c in row)]
    if not rows:
        raise UserError(f"{task.table} has no row with all of {', '.join(task.targets)}. Fill them.")

    def kept(name: str) -> list[Cell]:
        column = sheet.column(name)
        return [column[row] for row in rows]

    cells, splits, groups = kept(sheet.key), None, None
    audio = [cell.path() for cell in cells]
    if sheet.has("split"):
        splits = [split_of(cell) for cell in kept("split")]
    if task.group or sheet.has("group"):
        column = kept(task.group or "group")
        for cell in (cell for cell in column if not cell.text):
            raise cell.error("the group is empty. Give every row one, or remove the column.")
        groups = names([cell.text for cell in column], f"{task.table}, column {task.group or 'group'}")
    table = Table(task, BY_NAME[kind]({name: kept(name) for name in task.targets}, where), cells, audio, splits, groups)
    table.refuse_leaks([os.path.realpath(path) for path in audio], "the same file")
    if splits and groups and len(set(zip(groups, splits))) > len(set(groups)):
        logger.warning("%s: some groups lie in several splits. The split column decides.", task.table)
    return table


def split_of(cell: Cell) -> str:
    if (split := _SPLITS.get(tidy(cell.text).casefold())) is None:
        raise cell.error(f"the split {cell.text!r} must be train, valid or test.")
    return split
