"""Beats and segments, from a cell or from the file that it names.

mir_eval reads the plain files. The rest is for JAMS, and for what Audacity and spreadsheets save.
"""

import csv
import io
import itertools
import re
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import mir_eval
import numpy as np

from mert_plugin.core.errors import UserError, listed
from mert_plugin.core.files import read_json
from mert_plugin.evaluation.columns import WHOLE, Span, is_missing, is_number
from mert_plugin.evaluation.sheets import Cell, each, read_sheet, refuse, words
from mert_plugin.evaluation.suites import Task

# Which beats begin a bar, from the columns that stand beside their times.

_MOST_BAR_BEATS = 16
_COUNT_WORDS = {"position", "pos", "count"}
_FLAG_WORDS = {"downbeat", "downbeats", "db"}
_BEAT_NAMES = {"b", "br", "beat"}  # ASAP writes `bR` where the score gives no certain beat


class _Column(NamedTuple):
    name: str  # its header, or else its number
    texts: Sequence[str]


def _numbers(texts: Sequence[str]) -> np.ndarray:
    return np.array(
        [
            float(text.replace(",", ".")) if is_number(text) and text.isascii() and "%" not in text else np.nan
            for text in texts
        ]
    )


def _by_name(texts: Sequence[str]) -> np.ndarray | None:
    """`db` and `b`, perhaps followed by a time signature and a key."""
    names = [text.partition(",")[0].casefold() for text in texts]
    is_known = np.isin(names, list(_FLAG_WORDS | _BEAT_NAMES))
    return np.isin(names, list(_FLAG_WORDS)) if is_known.mean() > 0.5 else None


def _by_count(texts: Sequence[str]) -> np.ndarray | None:
    """1 2 3 4 1, or 7.4 8.1. A beat without a count, such as Isophonics' `New Point`, follows from the next."""
    in_bars = [match[1] if (match := re.fullmatch(r"[0-9]+[.:]([0-9]{1,2})", text)) else "" for text in texts]
    for counts in (_numbers(texts), _numbers(in_bars)):
        known = counts[~np.isnan(counts)]
        if len(known) < max(3, 0.75 * len(texts)) or (known % 1).any():
            continue
        if (first := np.median([*known[1:][np.diff(known) < 0]] or [-1])) not in (0, 1):  # where the count restarts
            continue
        for place in np.flatnonzero(np.isnan(counts[:-1]))[::-1]:
            counts[place] = counts[place + 1] - 1
        is_regular = (counts[1:] == first) | (np.diff(counts) == 1)
        starts = counts == first
        restarts = starts[1:].any() and starts.mean() < 0.6  # else it numbers the bars or the rows
        if restarts and 0 < known.max() - first < _MOST_BAR_BEATS and is_regular.mean() > 0.9:
            return starts
    return None


def _by_fraction(texts: Sequence[str], times: np.ndarray) -> np.ndarray | None:
    """1.000 1.250 1.500 1.750 2.000, in bars. The end of a label also rises so, but in step with its start."""
    steps = np.diff(places := _numbers(texts))
    if len(steps) < 2 or not ((steps > 0.06) & (steps < 0.51)).all() or np.ptp(places - times) < 0.1:
        return None
    return places % 1 == 0 if (np.abs(steps - 1 / np.rint(1 / steps)) < 0.002).all() else None


def _is_a_bar_apart(marks: np.ndarray) -> bool:
    """Marks on every second beat may as well be on the strong beats, or on the second beats of a count from 0."""
    gaps = np.diff(np.flatnonzero(marks))
    return bool(3 <= np.median(gaps) <= _MOST_BAR_BEATS if len(gaps) else 3 <= len(marks) <= 2 * _MOST_BAR_BEATS)


def _bar_starts(
    columns: Sequence[_Column], times: np.ndarray, choice: str | None, error: Callable[[str], UserError]
) -> np.ndarray | None:
    """Return a flag for each beat, or None if no column marks bars. `choice` may name the column that does."""
    if choice == "none":
        return None
    chosen = [column for column in columns if column.name.casefold() == choice]
    found: dict[str, np.ndarray] = {}
    flags: dict[str, np.ndarray] = {}
    for name, texts in chosen or columns:
        named, numbers = set(words(name)), _numbers([{"true": "1", "false": "0"}.get(t.lower(), t) for t in texts])
        if set(numbers.tolist()) == {0, 1} and not named & _COUNT_WORDS:
            if chosen or named & _FLAG_WORDS:
                found[name] = numbers == 1
            elif numbers.mean() < 0.6:
                flags[name] = numbers == 1
            continue
        readings = (_by_name(texts), _by_count(texts), _by_fraction(texts, times))
        if (starts := next((each for each in readings if each is not None and each.any()), None)) is not None:
            found[name] = starts
    if not found:  # POP909 flags the strong beats, and among them the downbeats
        spaced = {name: marks for name, marks in flags.items() if name.isdecimal() and _is_a_bar_apart(marks)}
        found = {
            name: marks for name, marks in spaced.items() if not any((marks > other).any() for other in spaced.values())
        } or spaced
    distinct = {starts.tobytes() for starts in found.values()}
    if len(distinct) > 1 or (flags and not found):
        raise error(
            f"it is unclear which beats begin a bar: column {' or '.join(found or flags)} may say so. Name the column "
            "that counts the beats or has 1 for a downbeat, or else `none`, as `annotation:` in the suite or as "
            "--annotation."
        )
    return next(iter(found.values()), None)


# One annotation of a JAMS file.

_NAMESPACES = {"beats": "beat|beat_position", "segments": "segment_.*|chord.*|key_mode", "key": "key_mode"}


class _Observation(NamedTuple):
    time: float
    duration: float
    value: Any


def _observations(data: Any) -> list[_Observation]:
    """Parse JAMS observations in time order. Dense data has one list for each field."""
    rows = [dict(zip(data, values)) for values in zip(*data.values())] if isinstance(data, dict) else data
    found = [_Observation(float(row["time"]), float(row.get("duration") or 0), row.get("value")) for row in rows]
    return sorted(found, key=lambda observation: observation.time)


def read_jams(path: Path, kind: str, task: Task) -> list[_Observation]:
    """Read one annotation of `kind`. If several fit, the task's `annotation` chooses, or else its target's name."""
    found: dict[str, list[_Observation]] = {}  # by NAMESPACE/NUMBER
    try:
        annotations = read_json(path)["annotations"]
        namespaces = [str(annotation["namespace"]) for annotation in annotations]
        for index, namespace in enumerate(namespaces):
            if re.fullmatch(_NAMESPACES[kind], namespace) or namespace == (task.annotation or "").partition("/")[0]:
                number = namespaces[: index + 1].count(namespace)
                found[f"{namespace}/{number}"] = _observations(annotations[index]["data"])
    except (KeyError, TypeError, ValueError, AttributeError, OverflowError):
        raise UserError(f"{path} is not JAMS: it needs `annotations`, each with a `namespace` and `data`.") from None
    if task.annotation:
        names = [name for name in found if task.annotation in (name, name.partition("/")[0])]
    else:
        target = task.targets[0].casefold().removesuffix("s")
        names = [name for name in found if name.startswith(target)] or list(found)
    if annotations and not names:
        raise UserError(
            f"{path} has no annotation of {task.annotation or kind}, only {listed(dict.fromkeys(namespaces))}. "
            "Name one as `annotation:` in the suite, or leave the cell empty."
        )
    filled = [name for name in names if found[name]]
    contents = [[each.time for each in found[name]] if kind == "beats" else found[name] for name in filled]
    if any(content != contents[0] for content in contents):
        raise UserError(
            f"{path} has several annotations: {listed(filled)}. Choose one in the suite, as `annotation: {filled[0]}`."
        )
    return found[filled[0]] if filled else []


# Annotations in a cell or a text file.

MOST_SECONDS = 30_000
_ROUNDING_SECONDS = 0.1  # by which a time may lie before 0, or before the end of the segment above
_HEADER_WITHIN_ROWS = 5
_TIME_WORDS = {"time", "times", "timestamp", "start", "onset", "begin", "seconds", "sec", "s"}
_END_WORDS = {"end", "stop", "offset"}
_LABEL_WORDS = {"label", "chord", "shorthand", "segment", "section"}
_VAGUE_LABEL_WORDS, _IDENTIFIER_WORDS = {"value", "name", "class"}, {"id", "file", "path", "number", "index"}
_SEVERAL_CHORDS = re.compile(r"([A-G][#b]*:\S+|N) +([A-G][#b]*:\S+|N|[0-9.]+)( |$)")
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
        self.names = rows[first - 1][1] if first else []
        above = " ".join(top[first - 1]) if first else ""
        if first and len(top[first - 1]) == len(top[first]) and (re.search(r"\b[0-9]", above) or is_missing(above)):
            raise _bad_time(rows[first - 1][0], rows[first - 1][1][0])
        if first and self.delimiter == " ":
            heading = rows[first - 1][0].text.strip()
            self.names = re.split(r"[\s,]+(?![\s(\[])", heading)
            if re.fullmatch(r"\w+, ?\w+", heading) and all(re.fullmatch(r"\d+,\d", x.text) for x in self.lines):
                self.rows = [row[0].split(",") for row in self.rows]  # whole seconds, and no decimal commas
        if any(name & _OTHER_UNITS for name in self.header) and self.place(_TIME_WORDS, _OTHER_UNITS) is None:
            raise rows[first - 1][0].error("these times are not in seconds. Give seconds.")
        if self.header and not self.header[0] and all(not row[0] for row in self.rows):
            self.names = self.names[1:]
        while self.rows and all(row[1:] and not row[0] for row in self.rows):  # empty columns on the left
            self.rows = [row[1:] for row in self.rows]

    @property
    def header(self) -> list[set[str]]:
        return [set(words(name)) for name in self.names]

    @property
    def width(self) -> int:
        return max(map(len, self.rows), default=0)

    def name(self, place: int) -> str:
        """What a user calls a column: its header, or else its number."""
        return (self.names[place] if place < len(self.names) <= self.width else "") or str(place + 1)

    def place(self, names: set[str], others: set[str]) -> int | None:
        """Return the index of the first column whose header has one of `names` and none of `others`."""
        if len(self.header) > self.width:  # a title, and no header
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


def _in_range(lines: Sequence[Cell], times: np.ndarray) -> np.ndarray:
    bad = np.argwhere(~((times >= -_ROUNDING_SECONDS) & (times < MOST_SECONDS)))
    refuse(_bad_time(lines[at[0]], f"{times[tuple(at)]:g}") for at in bad)
    return np.maximum(times, 0.0)


def _beat_cells(lines: Sequence[Cell]) -> list[Cell]:
    grid = _Grid(lines)
    if len(grid.rows) == 1 and not grid.header:
        parts = [part.rstrip(",;") for field in grid.rows[0] for part in field.split()]
        return [replace(grid.lines[0], text=part) for part in parts]
    if (place := grid.place(_TIME_WORDS, _OTHER_UNITS | _END_WORDS)) is not None:
        return grid.column(place)
    if grid.header[:2] == [set(), {"beats"}]:  # pandas has numbered the rows
        return grid.column(1)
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


def _of_rwc(lines: Sequence[Cell]) -> Annotation | None:
    """The AIST files of RWC count hundredths of a second, and mark a downbeat with 384 and a lost beat with -1."""
    if not lines or not all(re.fullmatch(r"\d{1,7}\t\d{1,7}\t(-1|\d{2,3})", line.text, re.ASCII) for line in lines):
        return None
    ticks, _, marks = np.array([line.text.split() for line in lines], int).T
    if 384 not in marks or (marks[marks > 0] % 24).any() or (np.diff(ticks) < 0).any():
        return None
    times = _in_range(lines, ticks / 100)
    return Annotation(times[marks > 0], [], times[marks == 384])


def _beats(cell: Cell, task: Task) -> Annotation:
    columns: list[_Column] = []
    if re.fullmatch(r"\[.*\]|[-+0-9.,;|eE\s]+", cell.text, re.DOTALL):
        text = " ".join(cell.text.strip("[]").split())
        lines = _beat_cells([replace(cell, text=text)]) if text else []
        times = np.array(each(_seconds, lines))
    elif cell.text.lower().endswith(".jams"):
        found = read_jams(cell.path(), "beats", task)
        lines, times = [cell] * len(found), np.array([beat.time for beat in found])
        values = (beat.value.get("position") if isinstance(beat.value, dict) else beat.value for beat in found)
        columns = [_Column("position", list(map(str, values)))]
    elif annotation := _of_rwc(lines := _lines(cell, task)):
        return annotation
    elif (times := _by_mir_eval(mir_eval.io.load_events, lines)) is None:
        grid = _Grid(lines)
        times = np.array(each(_seconds, lines := _beat_cells(lines)))
        every = (_Column(grid.name(n), [cell.text for cell in grid.column(n)]) for n in range(grid.width))
        columns = [each for each in every if len(each.texts) == len(lines) and each.texts != [c.text for c in lines]]
    if times.tolist() == [-1]:  # how SIMAC and Saraga say that a track has no beats
        return Annotation(np.zeros(0), [])
    times = _in_range(lines, times)
    refuse(
        lines[index].error(f"the beat at {times[index]:g} s is earlier than the one before it. Sort the beats.")
        for index in np.flatnonzero(np.diff(times) < 0) + 1
    )
    starts = _bar_starts(columns, times, _choice(task), lines[0].error) if lines else None
    return Annotation(times, [], None if starts is None else times[starts])


def _choice(task: Task) -> str | None:
    return task.annotation and task.annotation.casefold()


def _label_place(grid: _Grid, times: set[int], rest: int, task: Task) -> int | None:
    """The column of the labels. None if a label is all that follows the times, from the column `rest` on."""
    free = [place for place in range(grid.width) if place not in times]
    has_header = 0 < len(grid.names) <= grid.width
    headers = {n: own for n in free if has_header and not (own := set(words(grid.name(n)))) & _IDENTIFIER_WORDS}
    named, vague = ([n for n, own in headers.items() if own & each] for each in (_LABEL_WORDS, _VAGUE_LABEL_WORDS))
    named = named or vague
    for name in (_choice(task), *(("label", task.targets[0].casefold()) if named[1:] else ())):
        named = [place for place in free if grid.name(place).casefold() == name] or named
        if name and [grid.name(place).casefold() for place in named] == [name]:
            break
    if len(named) == 1:
        is_last = grid.delimiter == " " and named[0] + 1 == len(grid.names)  # so it may hold spaces
        return None if is_last and named[0] == rest else named[0]
    if grid.delimiter == " ":
        are_several = all(_SEVERAL_CHORDS.match(" ".join(row[rest:])) for row in grid.rows)
    else:
        are_several = all(row[rest + 1 :] for row in grid.rows)
    if named or are_several or (has_header and grid.names[rest + 1 :]):
        raise grid.lines[0].error(
            f"several columns may be the label: {', '.join(map(grid.name, named or free))}. Name one as `annotation:` "
            "in the suite or as --annotation, or put `start`, `end` and `label` above the right ones."
        )
    return None


def _saved_segments(lines: Sequence[Cell], task: Task) -> tuple[list[Cell], np.ndarray, list[str]]:
    grid = _Grid(lines)
    start, end = grid.place(_TIME_WORDS, _END_WORDS) or 0, grid.place(_END_WORDS, set())
    length = grid.place({"duration", "length"}, set())
    second = next(place for place in (end, length, start + 1) if place is not None)
    are_boundaries = end is None and not any(is_number(cell.text) for cell in grid.column(second))
    rest = second if are_boundaries else max(start, second, length or 0) + 1
    times = {start} if are_boundaries else {start, second, start if length is None else length}
    if grid.rows and (label := _label_place(grid, times, rest, task)) is not None:
        labels = [cell.text for cell in grid.column(label)]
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
        if plain is not None and not any(re.search('["\t]', x) or _SEVERAL_CHORDS.match(x) for x in plain[1]):
            times, labels = plain
        else:
            lines, times, labels = _saved_segments(lines, task)
    times = _in_range(lines, times.reshape(-1, 2))
    reached = np.maximum.accumulate([0.0, *times[:, 1]])[:-1]
    refuse(
        lines[index].error("this segment ends before it starts, or overlaps the one above. Correct its times.")
        for index in np.flatnonzero(np.maximum(times[:, 0] - times[:, 1], reached - times[:, 0]) > _ROUNDING_SECONDS)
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
