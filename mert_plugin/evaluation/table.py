"""Reading a task's table: each row's audio, label, split and group."""

import logging
import os
import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from mert_plugin.core.errors import UserError, listed
from mert_plugin.evaluation.annotations import Annotation, read_annotation, read_jams
from mert_plugin.evaluation.clips import check_opens
from mert_plugin.evaluation.columns import (
    NO_NUMBER,
    WHOLE,
    Span,
    are_flags,
    implied_groups,
    is_missing,
    is_number,
    is_split_name,
    parse_names,
    possible_list,
    read_folds,
    read_spans,
    read_splits,
    recombine,
    says_mode,
    split_tags,
)
from mert_plugin.evaluation.kinds import BY_NAME, Kind, LabelColumns, implied_kind
from mert_plugin.evaluation.sheets import Cell, Faults, Sheet, each, refuse, tidy, words
from mert_plugin.evaluation.suites import Task
from mert_plugin.prepare.library import find_audio

logger = logging.getLogger(__name__)

UNUSED = ""  # the split of a row that a fine-tuning leaves out
MOST_OPENED = 2000  # files that are checked when a table is refused anyway; more would delay its errors by minutes
_LEAST_ALIKE = 4  # if this many test rows all have one label, it is a placeholder


@dataclass(frozen=True)
class Table:
    task: Task
    kind: Kind
    cells: list[Cell]  # the cells that name the audio
    audio: list[Path]
    splits: list[str] | None
    groups: list[str] | None
    folds: list[str] | None = None  # from the table's fold column
    spans: list[Span] | None = None  # None: whole files

    @property
    def parts(self) -> list[str]:
        """Name the split or the fold that the table gives each row. The names are empty if it gives none."""
        return _parts(self.splits, self.folds) or [""] * len(self.audio)

    def span(self, row: int) -> Span:
        return self.spans[row] if self.spans else WHOLE

    def only(self, firsts: Sequence[int]) -> "Table":
        """Keep only these rows. The kind is left alone, since it has merged its rows already."""
        by_row: dict[str, Any] = {
            name: [values[row] for row in firsts] for name, values in vars(self).items() if isinstance(values, list)
        }
        return replace(self, **by_row)

    def refuse_leaks(self, identities: Sequence[str], sameness: str) -> None:
        """Refuse rows that have the same identity but lie in different splits, or in different folds of the table."""
        _refuse_leaks(self.cells, self.parts, identities, sameness)


def _parts(splits: list[str] | None, folds: list[str] | None) -> list[str]:
    return splits or [f"fold {fold}" for fold in folds or ()]


def _refuse_leaks(cells: Sequence[Cell], parts: Sequence[str], identities: Sequence[str], sameness: str) -> None:
    first: dict[str, int] = {}
    refuse(
        cells[row].error(
            f"{cells[row].text} is in {part}, and line {cells[other].line} has {sameness} in {parts[other]}. "
            "That leak would inflate the score: remove one of the rows."
        )
        for row, part in enumerate(parts)
        if parts[other := first.setdefault(identities[row], row)] != part
    )


def read_tables(tasks: Iterable[Task]) -> list[Table]:
    """Read several tables, and report the errors of all together."""
    return each(read_table, tasks)


def read_table(task: Task) -> Table:
    """Read a table, and log how it was understood. One error lists all of its bad rows."""
    reader = _TableReader(task)
    table = reader.table()
    _refuse_hidden_labels(table)
    logger.info("%s", _summary(table, reader.used, reader.left_out))
    return table


class _TableReader:
    """Each step reads some columns of the rows that earlier steps have kept."""

    def __init__(self, task: Task) -> None:
        if task.table.is_dir():
            sheet, task = _class_folders(task), replace(task, kind="class")
        else:
            sheet = Sheet(task.table, task.targets, encoding=task.encoding)
        self._faults, self._given, self._sheet = Faults(), task, sheet
        each(sheet.column, (*task.targets, *task.ignore))
        grouping = [task.group] if task.group and task.group.casefold() != "split" else []
        self._free = sheet.columns_except(sheet.key, *task.targets, *task.ignore, *grouping)
        self._is_ragged = _has_ragged_tags(sheet, task)
        if not self._is_ragged:
            with self._faults.caught():
                sheet.refuse_overflow()
        self.used: dict[str, list[str]] = {}  # the columns used for each purpose
        self.left_out: Counter[str] = Counter()

    def _keep(self, rows: Sequence[int], reason: str) -> None:
        self.left_out[reason] += len(self._sheet) - len(rows)
        self._sheet = self._sheet.only(rows)
        if not rows:
            task = self._given
            raise UserError(f"{task.table} has no row with a label in {', '.join(task.targets)}. Fill in some.")

    def table(self) -> Table:
        with self._faults as faults:
            task = replace(self._given, kind="tags" if self._is_ragged else _kind_of(self._sheet, self._given))
            self._keep(_labelled_rows(self._sheet, task, self._is_ragged), "without a label")
            spans = splits = folds = groups = None
            with faults.caught():
                spans, self.used["excerpts"] = read_spans(self._sheet, self._free)
            annotations, spans = self._annotations(task, spans)
            sheet, cells = self._sheet, self._sheet.column(self._sheet.key)
            audio = self._audio(cells)
            files = list(map(os.path.realpath, audio))
            with faults.caught():
                splits, self.used["split"] = read_splits(sheet, self._free)
                folds, self.used["folds"] = read_folds(sheet, self._free, are_needed=splits is None)
                _refuse_leaks(cells, _parts(splits, folds), files, "the same file")
            with faults.caught():
                groups = self._groups(task, splits, folds)
            is_placed = "excerpts" in self.used  # else rows of one file may be excerpts whose columns were refused
            clips = rows_by_clip(list(zip(files, spans or files)) if is_placed else range(len(files)))
            with faults.caught():
                kind = self._kind(task, cells, clips, annotations)
            if faults and len(set(files)) <= MOST_OPENED:
                tried = {path: cell for cell, path in zip(cells, audio) if os.path.isfile(path)}
                each(lambda path: check_opens(tried[path], path), tried)
        table = Table(self._given, kind, cells, audio, splits, groups, folds, spans)
        if len(kind.texts) < len(cells):  # the rows of a clip's tags have become one
            firsts = [rows[0] for rows in clips]
            table, sheet = table.only(firsts), sheet.only(firsts)
        if not (splits or folds or groups):
            groups, self.used["groups"] = implied_groups(sheet, self._free, kind.strata)
            table = replace(table, groups=groups)
        return table

    def _audio(self, cells: Sequence[Cell]) -> list[Path]:
        paths = [cell.file / str(cell.line) for cell in cells]  # a unique placeholder for each missing file
        for row, cell in enumerate(cells):
            with self._faults.caught():
                paths[row] = cell.path()
        return paths

    def _annotations(self, task: Task, spans: list[Span] | None) -> tuple[list[Annotation] | None, list[Span] | None]:
        """Read each row's annotation, and drop the rows whose annotation is empty or bad, with their spans."""
        if task.kind not in ("beats", "segments"):
            return None, spans
        found: dict[int, Annotation] = {}
        columns = [name for name in self._free if name.casefold() == "downbeats" and task.kind == "beats"]
        bars = self._sheet.column(columns[0]) if columns else None
        for row, (cell, audio) in enumerate(zip(*map(self._sheet.column, (task.targets[0], self._sheet.key)))):
            try:
                annotation = read_annotation(cell, task, span := spans[row] if spans else WHOLE)
                if bars and not is_missing(bars[row].text):
                    annotation = replace(annotation, downbeats=read_annotation(bars[row], task, span).times)
                if len(annotation.times):
                    found[row] = annotation
            except UserError as error:
                self._faults.add(error)
                self._audio([audio])
        if not found:
            self._faults.check()
        self._keep(list(found), "with an empty annotation")
        return list(found.values()), spans and [spans[row] for row in found]

    def _groups(self, task: Task, splits: list[str] | None, folds: list[str] | None) -> list[str] | None:
        name = task.group or "group"
        if not task.group and (not self._sheet.has(name) or name in map(str.casefold, task.ignore)):
            return None
        column, self.used["groups"] = self._sheet.column(name), [name]
        refuse(c.error("the group is empty. Give every row one, or remove the column.") for c in column if not c.text)
        groups = parse_names([cell.text for cell in column], f"{task.table}, column {name}")
        if len(set(zip(groups, splits or folds or groups))) > len(set(groups)):
            if not splits:
                meaning = f"be the folds, but a group of `{name}` lies in several"
                raise self._sheet.unclear(self.used["folds"], meaning, f"To use these folds, do not group by `{name}`")
            logger.warning("%s: some groups lie in several splits. The split column decides.", task.table)
        return groups

    def _kind(
        self, task: Task, cells: Sequence[Cell], clips: list[list[int]], annotations: list[Annotation] | None
    ) -> Kind:
        name, sheet, target = task.kind or "class", self._sheet, task.targets[0]
        columns = {column: sheet.column(column) for column in task.targets}
        if self._given.kind is None and name == "class" and _is_long_form(columns[target], clips):
            name = "tags"
        if name == "tags":
            columns = _tag_columns(sheet, task, self._free, clips, self._is_ragged)
        elif name == "key":
            columns = {target: _key_column(sheet, task, self._free)}
        kind = BY_NAME[name](LabelColumns(columns, f"{task.table}, column {target}", annotations or []))
        if annotations is None and len(kind.texts) == len(cells):
            _refuse_contradictions(cells, kind.texts, clips)
        return kind


def _refuse_hidden_labels(table: Table) -> None:
    """Refuse test labels that are a placeholder such as -1, as in data sets that keep them secret."""
    kind, parts = table.kind, table.splits or table.folds or []
    if kind.rate_hz:
        return
    rows = {part: [text for text, own in zip(kind.texts, parts) if own == part] for part in dict.fromkeys(parts)}
    classes = {
        part: {name for text in texts for name in (text.split(";") if kind.name == "tags" else [text])} - {""}
        for part, texts in rows.items()
    }
    fix = "If those labels are hidden, remove the rows."
    if not table.splits:
        are_disjoint = sum(map(len, classes.values())) == len(set().union(*classes.values()))
        if parts and kind.name != "regression" and are_disjoint:
            raise UserError(f"{table.task.table}: no class is in two folds, so none can be learnt. Give other folds.")
        return
    for part in (part for part in ("test", "valid") if part in rows and "train" in rows):
        needs_examples = kind.name not in ("regression", "key")  # a key is also learnt by transposing other keys
        if needs_examples and classes[part] and not classes[part] & classes["train"]:
            raise UserError(
                f"{table.task.table}: no {part} class ({listed(sorted(classes[part]))}) is in the training rows. {fix}"
            )
        if len(rows[part]) >= _LEAST_ALIKE and len(set(rows[part])) == 1 and (part == "test" or "test" not in rows):
            raise UserError(f"{table.task.table}: all {part} rows have the same target, {rows[part][0]!r}. {fix}")


def _summary(table: Table, used: dict[str, list[str]], left_out: Counter[str]) -> str:
    kind, columns = table.kind, {purpose: " and ".join(f"`{name}`" for name in used[purpose]) for purpose in used}
    noun = {"class": "classes", "tags": "tags", "key": "keys", "segments": "labels"}.get(kind.name)
    parts = [
        f"{len(table.audio)} " + (f"excerpts by {columns['excerpts']}" if table.spans else "clips"),
        f"kind {kind.name}" + (f", {len(kind.outputs)} {noun} ({listed(kind.outputs, 6)})" if noun else ""),
    ]
    if table.splits:
        sizes = ", ".join(f"{table.splits.count(split)} {split}" for split in ("train", "valid", "test"))
        parts.append(f"split by {columns['split']} ({sizes})")
        trained = {name for name, split in zip(kind.strata or (), table.splits) if split == "train"}
        if untrained := sorted(set(kind.strata or ()) - trained):
            parts.append(f"no training row has {listed(untrained, 4)}")
    elif table.folds:
        parts.append(f"{len(set(table.folds))} folds by {columns['folds']}")
    else:
        parts.append("split by cross-validation" + (f", grouped by {columns['groups']}" if table.groups else ""))
    reasons = ", ".join(f"{count} {reason}" for reason, count in left_out.items() if count)
    parts.append(f"rows left out: {reasons or 0}")
    return f"{table.task.name} ({table.task.table.name}): {'; '.join(parts)}."


# Reading the target column: its kind of task, and which rows have a label.

_WEIGHTS = {"relevance", "confidence", "present", "presence", "value", "score", "weight", "probability", "positive"}


def _has_ragged_tags(sheet: Sheet, task: Task) -> bool:
    """Tell whether further tags follow the target in cells without a header."""
    if task.kind not in (None, "tags") or task.targets[1:] or not sheet.is_last(task.targets[0]):
        return False
    rows = [[first, *others] for first, others in zip(sheet.texts(task.targets[0]), sheet.overflow())]
    if not any(row[1:] for row in rows) or are_flags(sheet.column(task.targets[0])):
        return False
    are_words = not all(is_number(text) for row in rows for text in row if text)
    return task.kind == "tags" or (are_words and recombine(map("\t".join, rows), re.compile("\t")))


def _kind_of(sheet: Sheet, task: Task) -> str:
    """Return the kind that the task states, or else infer it from the cells."""
    column = sheet.column(task.targets[0])
    filled = [cell for cell in column if not is_missing(cell.text)]
    given = [cell for cell in filled if cell.text.casefold() not in NO_NUMBER] or filled
    if not given and len(task.targets) == 1:
        raise UserError(f"{task.table}, column {task.targets[0]} is empty. Fill it, or choose another target.")
    if task.kind:
        return task.kind
    kind = implied_kind(given)[0]
    if kind == "class" and (cell := possible_list(given)):
        raise cell.error(f"{cell.text[:40]!r} may be one class or several tags. Set the kind to class or to tags.")
    return kind


def _labelled_rows(sheet: Sheet, task: Task, is_ragged: bool) -> list[int]:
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


def _is_long_form(column: Sequence[Cell], clips: list[list[int]]) -> bool:
    """Tell whether so many clips have several labels that these must be tags rather than mistakes."""
    if all(is_number(cell.text) for cell in column):
        return False
    several = sum(len({tidy(column[row].text).casefold() for row in rows}) > 1 for rows in clips if rows[1:])
    return several > 1 and 4 * several >= len(clips)


def _refuse_contradictions(cells: Sequence[Cell], truths: Sequence[str], clips: list[list[int]]) -> None:
    refuse(
        cells[row].error(
            f"{cells[row].text} is {truths[row]} here, but {truths[first]} in line {cells[first].line}. Keep one row, "
            "give excerpts a `start` and an `end`, or set the kind to tags."
        )
        for first, *others in clips
        for row in others
        if truths[row] != truths[first]
    )


def _tag_columns(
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
    parts = iter(split_tags([text for row in texts for text in row], is_long or is_ragged or bool(others)))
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


def _key_column(sheet: Sheet, task: Task, free: list[str]) -> list[Cell]:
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


# A folder as a table: each subfolder is a class.

_LAYOUT = "Give a folder with one subfolder for each class, or a CSV file."


def _class_folders(task: Task) -> Sheet:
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
