"""Beats and segments, from a cell or from the file that it names.

mir_eval reads the plain files. The rest is for JAMS, and for what Audacity and spreadsheets save.
"""

import csv
import io
import itertools
import re
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import mir_eval
import numpy as np

from mert_plugin.errors import UserError
from mert_plugin.tables.cells import is_missing, is_number
from mert_plugin.tables.clips import WHOLE, Span
from mert_plugin.tables.code_pages import read_sheet
from mert_plugin.tables.faults import each, refuse
from mert_plugin.tables.jams import read_jams
from mert_plugin.tables.sheet import Cell, words
from mert_plugin.tables.suite import Task

MOST_SECONDS = 30_000
MOST_BAR_BEATS = 16
_HEADER_WITHIN_ROWS = 5
_TIME_WORDS = {"time", "times", "timestamp", "start", "onset", "begin", "seconds", "sec", "s"}
_END_WORDS = {"end", "stop", "offset"}
_LABEL_WORDS = {"label", "chord", "segment", "section", "value", "name", "class"}
_OTHER_UNITS = {"ms", "milliseconds", "sample", "samples", "frame", "frames"}


@dataclass(frozen=True)
class Annotation:
    times: np.ndarray  # seconds: [beats], or [segments, 2] with gaps allowed
    labels: list[str]  # of segments
    downbeats: np.ndarray | None = None  # the times of the beats that begin a bar, if the annotation says


def _lines(cell: Cell, task: Task) -> list[Cell]:
    """Read an annotation file's lines, without comments, empty rows and Audacity's frequency-range lines."""
    lines = enumerate(read_sheet(path := cell.path(), task.encoding).splitlines(), start=1)
    skipped = re.compile(r'[\s,;"]*$|\s*"?(\\|#(?!N/A|NV\b|DIV/0!|[A-Z]+[!?]))|sep=.$')  # `#N/A` is no comment
    return [Cell(text.rstrip(), path, number) for number, text in lines if not skipped.match(text)]


def _by_mir_eval(load: Callable[[io.StringIO], Any], lines: Sequence[Cell]) -> Any:
    """Parse the lines with a mir_eval loader, or return None if it cannot read them."""
    if any(line.text.startswith("#") for line in lines):  # it would skip a spreadsheet's error as a comment
        return None
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # unsorted times are reported later, with their line number
        try:
            return load(io.StringIO("\n".join(line.text for line in lines)))
        except ValueError:
            return None


def _delimiter(lines: Sequence[Cell]) -> str:
    """Guess the delimiter from what follows each line's first number. A comma may instead be a decimal mark."""
    texts = [line.text.strip() for line in lines if re.match(r'[\s,;]*"?[-+.]?[0-9]', line.text)]
    if not texts:  # the labels come first
        return next((mark for mark in "\t;," if all(mark in line.text for line in lines)), " ")
    marks = {match[1] for text in texts if (match := re.match(r'"?[-+0-9.,eE:]+"? *([\t;|])', text))}
    if marks:
        return min(marks)
    firsts = [text.split()[0] for text in texts]
    return "," if any("," in first and not is_number(first) for first in firsts) else " "


def _fields(line: Cell, delimiter: str) -> list[str]:
    text = " ".join(line.text.split()) if delimiter == " " else line.text
    try:
        fields = [field.strip() for field in next(csv.reader([text], delimiter=delimiter, skipinitialspace=True))]
    except csv.Error:
        raise line.error("this is not a line of an annotation. Save the file as plain text.") from None
    while fields and not fields[-1]:
        fields.pop()
    return fields


class _Grid:
    """An annotation file's lines split into fields, below any title and header."""

    def __init__(self, lines: Sequence[Cell]) -> None:
        self.delimiter = _delimiter(lines)
        rows = [(line, fields) for line in lines if (fields := _fields(line, self.delimiter))]
        top = [fields for _, fields in rows[:_HEADER_WITHIN_ROWS]]
        timed = [
            n for n, fields in enumerate(top) if re.fullmatch(r"[-+.]?[0-9][-+0-9.,:eE]*", next(filter(None, fields)))
        ]
        first = (timed or [n for n, fields in enumerate(top) if any(map(is_number, fields))] or [0])[0]
        self.lines, self.rows = [line for line, _ in rows[first:]], [fields for _, fields in rows[first:]]
        self.header = [set(words(name)) for name in rows[first - 1][1]] if first else []
        above = " ".join(top[first - 1]) if first else ""
        if first and len(top[first - 1]) == len(top[first]) and (re.search(r"\b[0-9]", above) or is_missing(above)):
            raise _bad_time(rows[first - 1][0], rows[first - 1][1][0])
        if first and self.delimiter == " ":
            heading = rows[first - 1][0].text.strip()
            self.header = [set(words(name)) for name in re.split(r"[\s,]+(?![\s(\[])", heading)]
            if re.fullmatch(r"\w+, ?\w+", heading) and all(re.fullmatch(r"\d+,\d", x.text) for x in self.lines):
                self.rows = [row[0].split(",") for row in self.rows]  # whole seconds, and no decimal commas
        if any(name & _OTHER_UNITS for name in self.header) and self.place(_TIME_WORDS, _OTHER_UNITS) is None:
            raise rows[first - 1][0].error("these times are not in seconds. Give seconds.")
        if self.header and not self.header[0] and all(not row[0] for row in self.rows):
            self.header = self.header[1:]
        while self.rows and all(row[1:] and not row[0] for row in self.rows):  # empty columns on the left
            self.rows = [row[1:] for row in self.rows]

    def place(self, names: set[str], others: set[str]) -> int | None:
        """Return the index of the first column whose header has one of `names` and none of `others`."""
        if len(self.header) > max(map(len, self.rows), default=0):  # a title, and no header
            return 0 if names is _TIME_WORDS and not any(name & others for name in self.header) else None
        return next((n for n, name in enumerate(self.header) if name & names and not name & others), None)

    def column(self, place: int) -> list[Cell]:
        return [replace(line, text="".join(row[place : place + 1])) for line, row in zip(self.lines, self.rows)]


def _bad_time(place: Cell, text: str) -> UserError:
    return place.error(f"{text[:40]!r} is not a time. Give seconds, from 0 to {MOST_SECONDS}.")


def _seconds(cell: Cell) -> float:
    if not is_number(cell.text) or cell.text.endswith("%"):
        raise _bad_time(cell, cell.text)
    return float(cell.text.replace(",", ".").replace("−", "-"))


def _check_range(lines: Sequence[Cell], times: np.ndarray) -> None:
    bad = np.argwhere(~((times >= 0) & (times < MOST_SECONDS)))
    refuse(_bad_time(lines[at[0]], f"{times[tuple(at)]:g}") for at in bad)


def _beat_cells(lines: Sequence[Cell]) -> list[Cell]:
    grid = _Grid(lines)
    if len(grid.rows) == 1 and not grid.header:
        parts = [part.rstrip(",;") for field in grid.rows[0] for part in field.split()]
        return [replace(grid.lines[0], text=part) for part in parts]
    if (place := grid.place(_TIME_WORDS, _OTHER_UNITS | _END_WORDS)) is not None:
        return grid.column(place)
    firsts, seconds = ([cell.text for cell in grid.column(n)] for n in (0, 1))
    if all(re.fullmatch(r"[0-9]+,[1-9]", text) for text in firsts) and len(firsts) > 3:
        counts = [int(text[-1]) for text in firsts]
        if max(counts) > 1 and all(later in (1, earlier + 1) for earlier, later in itertools.pairwise(counts)):
            raise lines[0].error(f"{firsts[0]} may be one time, or a time and a count. Write times with a point.")
    is_counter = firsts in ([str(n + start) for n in range(len(firsts))] for start in (0, 1))
    if is_counter and all(map(is_number, seconds)) and not all(map(str.isdecimal, seconds)):
        values = each(_seconds, grid.column(1))
        if values == sorted(values) and values != list(map(float, firsts)):
            raise lines[0].error("the first column may number the rows. Put `time` above the column of the times.")
    return [replace(cell, text=cell.text.rstrip(",;")) for cell in grid.column(0)]


def _bar_starts(columns: Iterable[Sequence[str]]) -> np.ndarray | None:
    """Tell which beats begin a bar, from the first column that counts them in their bars: 1 2 3 4 1, or 7.4 8.1."""
    for texts in columns:
        for pattern in (r"([0-9]{1,2})(?:[.,]0+)?", r"[0-9]+[.:]([0-9]{1,2})"):
            counts = [int(match[1]) for text in texts if (match := re.fullmatch(pattern, text))]
            if len(counts) < max(3, len(texts)):
                continue
            first = min(counts)
            is_regular = [later in (first, earlier + 1) for earlier, later in itertools.pairwise(counts)]
            if first in (0, 1) and 0 < max(counts) - first < MOST_BAR_BEATS and np.mean(is_regular) > 0.9:
                starts = np.equal(counts, first)
                if starts[1:].any() and starts.mean() < 0.6:  # else it numbers the bars or the rows
                    return starts
    return None


def _beats(cell: Cell, task: Task) -> Annotation:
    columns: Iterable[Sequence[str]] = ()
    if re.fullmatch(r"\[.*\]|[-+0-9.,;|eE\s]+", cell.text, re.DOTALL):
        text = " ".join(cell.text.strip("[]").split())
        lines = _beat_cells([replace(cell, text=text)]) if text else []
        times = np.array(each(_seconds, lines))
    elif cell.text.lower().endswith(".jams"):
        found = read_jams(cell.path(), "beats", task)
        lines, times = [cell] * len(found), np.array([beat.time for beat in found])
        columns = [[str(beat.value.get("position") if isinstance(beat.value, dict) else beat.value) for beat in found]]
    elif (times := _by_mir_eval(mir_eval.io.load_events, lines := _lines(cell, task))) is None:
        grid = _Grid(lines)
        times = np.array(each(_seconds, lines := _beat_cells(lines)))
        others = ([cell.text for cell in grid.column(n)] for n in range(max(map(len, grid.rows), default=0)))
        columns = [texts for texts in others if len(texts) == len(lines) and texts != [cell.text for cell in lines]]
    _check_range(lines, times)
    refuse(
        lines[index].error(f"the beat at {times[index]:g} s is earlier than the one before it. Sort the beats.")
        for index in np.flatnonzero(np.diff(times) < 0) + 1
    )
    starts = _bar_starts(columns)
    return Annotation(times, [], None if starts is None else times[starts])


def _saved_segments(lines: Sequence[Cell]) -> tuple[list[Cell], np.ndarray, list[str]]:
    grid = _Grid(lines)
    start, end = grid.place(_TIME_WORDS, _END_WORDS) or 0, grid.place(_END_WORDS, set())
    length, label = grid.place({"duration", "length"}, set()), grid.place(_LABEL_WORDS, _TIME_WORDS | _END_WORDS)
    second = next(place for place in (end, length, start + 1) if place is not None)
    are_boundaries = end is None and not any(is_number(cell.text) for cell in grid.column(second))
    rest = second if are_boundaries else max(start, second, length or 0) + 1
    if label is not None and (grid.delimiter != " " or label + 1 < len(grid.header)):
        labels = [cell.text for cell in grid.column(label)]
    elif grid.delimiter != " " and all(row[rest + 1 :] and is_number(row[-1]) for row in grid.rows):
        raise lines[0].error("several columns may be the label. Put `start`, `end` and `label` above the right ones.")
    else:
        labels = [(", " if grid.delimiter == "," else " ").join(row[rest:]) for row in grid.rows]
    wanted = "expected a start, an end and a label, or on every line a start and a label with `end` as the last."
    refuse(line.error(wanted) for line, name in zip(grid.lines, labels) if not name)
    if are_boundaries:
        if labels[-1].casefold() not in ("end", "silence"):
            raise grid.lines[-1].error(wanted)
        starts = each(_seconds, grid.column(start))
        return grid.lines[:-1], np.array([starts[:-1], starts[1:]]).T, labels[:-1]
    starts, ends = np.array(each(lambda place: each(_seconds, grid.column(place)), (start, second)))
    return grid.lines, np.stack([starts, starts + ends if second == length else ends], axis=1), labels


def _segments(cell: Cell, task: Task) -> Annotation:
    if cell.text.lower().endswith(".jams"):
        found = read_jams(cell.path(), "segments", task)
        if any(isinstance(segment.value, dict | list) for segment in found):
            raise cell.error(f"the labels in {cell.text} are not names. Choose another `annotation:` in the suite.")
        lines, labels = [cell] * len(found), ["" if each.value is None else str(each.value) for each in found]
        times = np.array([(segment.time, segment.time + segment.duration) for segment in found])
    else:
        plain = _by_mir_eval(mir_eval.io.load_labeled_intervals, lines := _lines(cell, task))
        if plain is not None and not any(re.search(r'["\t]', label) for label in plain[1]):
            times, labels = plain
        else:
            lines, times, labels = _saved_segments(lines)
    times = times.reshape(-1, 2)
    _check_range(lines, times)
    reached = np.maximum.accumulate([0.0, *times[:, 1]])[:-1]
    refuse(
        lines[index].error("this segment ends before it starts, or overlaps the one above. Correct its times.")
        for index in np.flatnonzero((times[:, 1] < times[:, 0]) | (times[:, 0] < reached - 0.01))
    )
    spans = np.stack([np.maximum(times[:, 0], reached), times[:, 1]], axis=1)
    if len(spans) and not (spans[:, 1] > spans[:, 0]).any():
        raise cell.error(f"the segments of {cell.text} have no length. Give each a start and a later end.")
    return _kept(spans, labels)


def _kept(spans: np.ndarray, labels: Sequence[str]) -> Annotation:
    """Build an annotation in which segments without a length or a label become gaps."""
    rows = [row for row, (start, end) in enumerate(spans) if end > start and not is_missing(labels[row])]
    return Annotation(spans[rows], [labels[row] for row in rows])


def read_annotation(cell: Cell, task: Task, span: Span = WHOLE) -> Annotation:
    """Read beats or segments, whose times count from the start of the file, and shift them to the start of `span`."""
    whole = (_beats if task.kind == "beats" else _segments)(cell, task)
    if span == WHOLE or not len(whole.times):
        return whole
    times, seconds = whole.times - span.start_s, span.end_s - span.start_s
    if span.start_s and whole.times.min() < span.start_s and whole.times.max() <= seconds + 0.01 < np.inf:
        raise cell.error("its times seem to count from the start of the excerpt. Count from the start of the file.")
    if times.ndim == 1:
        beats = times[(times >= 0) & (times < seconds)]
        return Annotation(
            beats, [], None if whole.downbeats is None else np.intersect1d(beats, whole.downbeats - span.start_s)
        )
    return _kept(times.clip(0, seconds), whole.labels)
