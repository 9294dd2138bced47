"""Reading the target column: its kind of task, and which rows have a label."""

import re
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import replace

from mert_plugin.errors import UserError
from mert_plugin.evaluation.kinds import implied_kind
from mert_plugin.tables import tags
from mert_plugin.tables.cells import NO_NUMBER, are_flags, is_missing, is_number, says_mode
from mert_plugin.tables.faults import each, refuse
from mert_plugin.tables.jams import read_jams
from mert_plugin.tables.sheet import Cell, Sheet, tidy, words
from mert_plugin.tables.suite import Task

_WEIGHTS = {"relevance", "confidence", "present", "presence", "value", "score", "weight", "probability", "positive"}


def has_ragged_tags(sheet: Sheet, task: Task) -> bool:
    """Tell whether further tags follow the target in cells without a header."""
    if task.kind not in (None, "tags") or task.targets[1:] or not sheet.is_last(task.targets[0]):
        return False
    rows = [[first, *others] for first, others in zip(sheet.texts(task.targets[0]), sheet.overflow())]
    if not any(row[1:] for row in rows) or are_flags(sheet.column(task.targets[0])):
        return False
    are_words = not all(is_number(text) for row in rows for text in row if text)
    return task.kind == "tags" or (are_words and tags.recombine(map("\t".join, rows), re.compile("\t")))


def kind_of(sheet: Sheet, task: Task) -> str:
    """Return the kind that the task states, or else infer it from the cells."""
    column = sheet.column(task.targets[0])
    filled = [cell for cell in column if not is_missing(cell.text)]
    given = [cell for cell in filled if cell.text.casefold() not in NO_NUMBER] or filled
    if not given and len(task.targets) == 1:
        raise UserError(f"{task.table}, column {task.targets[0]} is empty. Fill it, or choose another target.")
    if task.kind:
        return task.kind
    kind = implied_kind(given)[0]
    if kind == "class" and (cell := tags.possible_list(given)):
        raise cell.error(f"{cell.text[:40]!r} may be one class or several tags. Set the kind to class or to tags.")
    return kind


def labelled_rows(sheet: Sheet, task: Task, is_ragged: bool) -> list[int]:
    if task.table.is_dir():  # a folder's name is a class, even if it is `NA`
        return list(range(len(sheet)))
    columns = [sheet.texts(name) for name in task.targets]
    columns += [["".join(row) for row in sheet.overflow()]] if is_ragged else []
    has_signs = "+" in columns[0]  # then `-` is a class

    def is_given(text: str) -> bool:
        is_no_number = task.kind == "regression" and text.casefold() in NO_NUMBER
        return not (is_missing(text) or is_no_number) or (has_signs and text == "-")

    counts = any if task.kind == "tags" else all
    return [row for row, texts in enumerate(zip(*columns)) if counts(map(is_given, texts))]


def rows_by_clip(clips: Sequence[Hashable]) -> list[list[int]]:
    rows = defaultdict(list)
    for row, clip in enumerate(clips):
        rows[clip].append(row)
    return list(rows.values())


def is_long_form(column: Sequence[Cell], clips: list[list[int]]) -> bool:
    """Tell whether so many clips have several labels that these must be tags rather than mistakes."""
    if all(is_number(cell.text) for cell in column):
        return False
    several = sum(len({tidy(column[row].text).casefold() for row in rows}) > 1 for rows in clips if rows[1:])
    return several > 1 and 4 * several >= len(clips)


def refuse_contradictions(cells: Sequence[Cell], truths: Sequence[str], clips: list[list[int]]) -> None:
    refuse(
        cells[row].error(
            f"{cells[row].text} is {truths[row]} here, but {truths[first]} in line {cells[first].line}. Keep one row, "
            "give excerpts a `start` and an `end`, or set the kind to tags."
        )
        for first, *others in clips
        for row in others
        if truths[row] != truths[first]
    )


def tag_columns(
    sheet: Sheet, task: Task, free: list[str], clips: list[list[int]], is_ragged: bool
) -> dict[str, list[Cell]]:
    """Return one cell for each clip: either 0/1 columns, or one column of names joined by `;`."""
    columns = {name: sheet.column(name) for name in task.targets}
    first, *others = columns.values()
    filled = [cell for column in columns.values() for cell in column if not is_missing(cell.text)]
    if are_flags(first) if not others else any(are_flags([cell]) or is_number(cell.text) for cell in filled):
        return columns
    is_long = len(clips) < len(first)
    if is_long:
        _refuse_weights(sheet, free, clips)
    extra = sheet.overflow() if is_ragged else [[]] * len(first)
    texts = [[*(cell.text for cell in row), *more] for row, more in zip(zip(*columns.values()), extra)]
    parts = iter(tags.split_tags([text for row in texts for text in row], is_long or is_ragged or bool(others)))
    found = [[tag for _ in row for tag in next(parts)] for row in texts]
    # The last `;` keeps a tag named 1 from being taken for a flag.
    joined = [replace(first[rows[0]], text=";".join(tag for row in rows for tag in found[row]) + ";") for rows in clips]
    return {task.targets[0]: joined}


def _refuse_weights(sheet: Sheet, free: list[str], clips: list[list[int]]) -> None:
    """Refuse a table with one row for each clip and tag if another column may say that the tag is absent."""

    def is_weight(name: str) -> bool:
        texts = sheet.texts(name)
        differs_in_a_clip = any(len({texts[row] for row in rows}) > 1 for rows in clips)
        is_share = are_flags(sheet.column(name)) or all(re.fullmatch(r"-?[01]([.,][0-9]*)?", text) for text in texts)
        return len(set(texts)) > 1 and (bool(_WEIGHTS & set(words(name))) or (differs_in_a_clip and is_share))

    if found := list(filter(is_weight, free)):
        raise sheet.unclear(found, "say whether a row's tag applies", "Keep only the rows whose tag applies")


def key_column(sheet: Sheet, task: Task, free: list[str]) -> list[Cell]:
    """Return each row's key, which may be in a JAMS file or have its mode in another column."""

    def from_file(cell: Cell) -> Cell:
        if not cell.text.lower().endswith(".jams"):
            return cell
        if len(keys := {str(key.value) for key in read_jams(cell.path(), "key", task)} - {"N"}) != 1:
            raise cell.error(f"{cell.text} has {len(keys)} keys. Write one in the cell, or set the kind to segments.")
        return replace(cell, text=keys.pop())

    column = each(from_file, sheet.column(task.targets[0]))
    names = [name for name in free if words(name) in (["mode"], ["scale"], ["key", "mode"], ["key", "scale"])]
    if not names or any(says_mode(cell.text) for cell in column):
        return column
    if names[1:] or not all(re.fullmatch("(?i)maj(or)?|min(or)?", text) for text in sheet.texts(names[0])):
        raise sheet.unclear(names, "be the key's mode", "Write major or minor in every row")
    return [replace(cell, text=f"{cell.text} {mode}") for cell, mode in zip(column, sheet.texts(names[0]))]
