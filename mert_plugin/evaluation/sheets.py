"""Reading a CSV file as a spreadsheet saves it, and reporting the faults in its rows."""

import codecs
import copy
import csv
import functools
import io
import itertools
import logging
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, TypeVar

from mert_plugin.core.errors import UserError, listed, suggestion
from mert_plugin.core.files import UNICODE_ENCODINGS, named_path, reading_errors

logger = logging.getLogger(__name__)


# Errors in rows are collected, so that one run reports them all.

T = TypeVar("T")
R = TypeVar("R")

MOST_IN_FULL = 200  # further rows are listed only by line number


class _RowFault(NamedTuple):
    message: str
    file: Path | None = None
    line: int = 0


class _BadRows(UserError):
    def __init__(self, *faults: _RowFault) -> None:
        super().__init__(*faults)
        self.faults = faults

    def __str__(self) -> str:
        lines = [fault.message for fault in self.faults[:MOST_IN_FULL]]
        further = defaultdict(set)
        for fault in self.faults[MOST_IN_FULL:]:
            if fault.file is None:
                lines.append(fault.message)
            else:
                further[fault.file].add(fault.line)
        lines += [f"{file} also has errors in lines {_ranges(numbers)}." for file, numbers in further.items()]
        return lines[0] if len(lines) == 1 else "\n  ".join([f"There are {len(self.faults)} errors:", *lines])


def _ranges(numbers: Iterable[int]) -> str:
    runs = ([n for _, n in run] for _, run in itertools.groupby(enumerate(sorted(numbers)), lambda p: p[1] - p[0]))
    return ", ".join(f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs)


class Faults:
    """A `with` block that raises, at its end, all the errors that were added or raised in it."""

    def __init__(self) -> None:
        self._found: dict[_RowFault, None] = {}

    def __bool__(self) -> bool:
        return bool(self._found)

    def add(self, error: UserError) -> None:
        self._found |= dict.fromkeys(error.faults if isinstance(error, _BadRows) else [_RowFault(str(error))])

    @contextmanager
    def caught(self) -> Iterator[None]:
        try:
            yield
        except UserError as error:
            self.add(error)

    def check(self) -> None:
        if self._found:
            raise _BadRows(*self._found) from None

    def __enter__(self) -> "Faults":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, UserError):
            self.add(error)
        if error is None or isinstance(error, UserError):
            self.check()


def each(read: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """Like `map`, but continue after a bad item and then raise all the errors together."""
    results = []
    with Faults() as faults:
        for item in items:
            try:
                results.append(read(item))
            except UserError as error:
                faults.add(error)
    return results


def refuse(errors: Iterable[UserError]) -> None:
    """Raise all of `errors` as one, if there are any."""
    with Faults() as faults:
        for error in errors:
            faults.add(error)


# The text of a table, in whichever encoding a spreadsheet saved it.

ENCODING_FIX = "save the file as UTF-8, or name its encoding with --encoding, or with `encoding:` in the suite."
_CODE_PAGES = ["cp1252", "iso8859-1", "cp1251"]  # with more to choose from, short tables in these are guessed wrongly


def read_sheet(path: Path, encoding: str | None = None) -> str:
    """Read a table's text, guessing its code page if it is not Unicode and no `encoding` is given."""
    import chardet

    with reading_errors(path, f"If it is text, {ENCODING_FIX}"):
        content, known = path.read_bytes(), UNICODE_ENCODINGS + _CODE_PAGES
        guess = functools.partial(chardet.detect, max_bytes=len(content) + 1, include_encodings=known)
        name = encoding or guess(content, prefer_superset=True)["encoding"]
        if name is None:
            raise UnicodeError
        try:
            text = content.decode(name)
        except LookupError:
            raise UserError(
                f"{path}: there is no encoding {name}. Give one such as cp1250, shift_jis or gbk."
            ) from None
    if not (encoding or name.lower().startswith("utf") or text.isascii()):
        logger.warning(
            "%s is read as %s, which is a guess. If names look wrong, %s", path, codecs.lookup(name).name, ENCODING_FIX
        )
    return text.removeprefix("\ufeff")


# Its rows and cells.

PATH_COLUMNS = (
    *("path", "file", "filename", "file_name", "filepath", "file_path", "audio"),
    *("audio_path", "audio_file", "audio_filename", "audio_filepath", "wav_path", "mp3_path", "slice_file_name"),
    "fname",
)
_HEADER_WITHIN_ROWS = 20
_INVISIBLE = re.compile("[\\0\\u200b\\ufeff]")


def tidy(cell: str) -> str:
    """Normalise a cell: collapse spaces, drop invisible characters, and turn `3.0` into `3`."""
    text = " ".join(_INVISIBLE.sub("", unicodedata.normalize("NFKC", cell)).split())
    return str(int(match[1])) if (match := re.fullmatch(r"([+-]?[0-9]{1,18})([.,]0{1,2})?", text)) else text


def words(name: str) -> list[str]:
    """Split a column name into lower-case words: `startTime (s)` gives start, time and s."""
    return re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold())


def _column_name(cell: str) -> str:
    return re.sub(r"[ -]", "_", tidy(cell).casefold())


@dataclass(frozen=True)
class Cell:
    text: str
    file: Path
    line: int

    def error(self, message: str) -> UserError:
        place = self.file if self.file.is_dir() else f"{self.file}, line {self.line}"  # a folder may serve as a table
        return _BadRows(_RowFault(f"{place}: {message}", self.file, self.line))

    def path(self) -> Path:
        """Return the existing file that this cell names."""
        spellings = [self.text, self.text.replace("\\", "/")]
        for spelling in (*spellings, *(unicodedata.normalize(form, s) for s in spellings for form in ("NFC", "NFD"))):
            if os.path.isfile(path := self.file.parent / spelling):
                return path
        if os.path.isfile(path := named_path(self.text, self.file.parent)):
            return path
        fix = "Give paths relative to the table, or absolute."
        if not self.text.isascii():
            fix += f" If the name looks garbled, {ENCODING_FIX}"
        raise self.error(f"there is no file {self.text[:200]!r}. {fix}")


class Sheet:
    def __init__(
        self, path: Path, wanted: Sequence[str], keys: Sequence[str] = PATH_COLUMNS, encoding: str | None = None
    ) -> None:
        """The header is the first row with one of the columns `keys` and all that are `wanted`."""
        self.path, text = path, read_sheet(path, encoding)
        headers = [
            (-len(set(map(_column_name, wanted)) & set(names)), line, -len(names), delimiter)
            for delimiter in ",;\t|"
            for line, row in itertools.islice(self._read(text, delimiter, lenient=True), _HEADER_WITHIN_ROWS)
            if len(names := list(filter(None, map(_column_name, row)))) > 1 and set(names) & set(keys)
        ]
        if not headers:
            raise UserError(
                f"{path} has no header with a `{keys[0]}` column. Save it as CSV, with a first row like "
                f"`{keys[0]},{wanted[0]}`."
            )
        _, first, _, delimiter = min(headers)
        (_, self._header), *rows = (entry for entry in self._read(text, delimiter) if entry[0] >= first)
        self._names = [_column_name(cell) for cell in self._header]
        self._rows = [(line, row) for line, row in rows if not self._repeats_header(row)]
        self.key = next(name for name in keys if name in self._names)
        self._width = width = max(index for index, name in enumerate(self._names) if name) + 1
        for line, row in self._rows:
            later_lines = [part for cell in row for part in cell.strip().splitlines()[1:]]
            if any(part.count(delimiter) >= width - 1 for part in later_lines):
                raise self._unclosed(line)

    @classmethod
    def of_columns(cls, path: Path, columns: Mapping[str, Sequence[str]]) -> "Sheet":
        """Build a sheet that comes from no CSV file. Its first column has the paths, relative to `path`'s parent."""
        sheet = cls.__new__(cls)
        sheet.path, sheet._header, sheet._width = path, list(columns), len(columns)
        sheet._names = list(map(_column_name, columns))
        sheet._rows = list(enumerate(map(list, zip(*columns.values())), 1))
        sheet.key = sheet._names[0]
        return sheet

    def __len__(self) -> int:
        return len(self._rows)

    def _repeats_header(self, row: list[str]) -> bool:
        """Tell whether a row repeats the header, as in concatenated files that each have a byte-order mark."""
        return row[1:] == self._header[1:] and row[0].strip('\ufeff"') == self._header[0]

    def only(self, rows: Sequence[int]) -> "Sheet":
        part = copy.copy(self)
        part._rows = [self._rows[row] for row in rows]
        return part

    def is_last(self, name: str) -> bool:
        return self._names[self._width - 1] == _column_name(name)

    def overflow(self) -> list[list[str]]:
        """Return each row's cells to the right of the last named column."""
        return [[cell.strip() for cell in row[self._width :] if cell.strip()] for _, row in self._rows]

    def refuse_overflow(self) -> None:
        message = (
            "more cells than the header has. Quote a cell that holds the delimiter. For further tags, "
            "make the target the last column and set the kind to tags."
        )
        long = (line for line, row in self._rows if any(cell.strip() for cell in row[len(self._names) :]))
        refuse(Cell("", self.path, line).error(message) for line in long)

    def unclear(self, names: Sequence[str], meaning: str, fix: str) -> UserError:
        """Build the error for columns whose meaning is ambiguous and would change the score."""
        quoted = ", ".join(f"`{name}`" for name in names)
        return UserError(
            f"{self.path}: the column{'s' * (len(names) > 1)} {quoted} may {meaning}. "
            f"{fix}. To ignore a column, rename it, or list it under `ignore:` in the suite."
        )

    def _unclosed(self, line: int) -> UserError:
        return Cell("", self.path, line).error(
            'a quote (") is never closed, so it takes in the rows below. Close or remove it.'
        )

    def _read(self, text: str, delimiter: str, lenient: bool = False) -> Iterator[tuple[int, list[str]]]:
        """Yield the non-empty rows, each with the number of its first line."""
        reader, line = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True), 1
        try:
            for row in reader:
                if any(cell.strip() for cell in row):
                    yield line, row
                line = reader.line_num + 1
        except csv.Error:  # a cell is longer than the csv module allows
            if not lenient:
                raise self._unclosed(line) from None

    def has(self, name: str) -> bool:
        return _column_name(name) in self._names

    def columns_except(self, *names: str) -> list[str]:
        """List all columns but `names`, spelled as in the header."""
        taken = {"", *map(_column_name, names)}
        return list({name: cell.strip() for name, cell in zip(self._names, self._header) if name not in taken}.values())

    def column(self, name: str) -> list[Cell]:
        if not self.has(name):
            others = [cell for cell in self._header if cell]
            raise UserError(f"{self.path} has no column {name}, only {listed(others, 20)}.{suggestion(name, others)}")
        if self._names.count(_column_name(name)) > 1:
            raise UserError(f"{self.path} has two columns named {name}. Rename one.")
        return [Cell(text, self.path, line) for text, (line, _) in zip(self.texts(name), self._rows)]

    def texts(self, name: str) -> list[str]:
        at = self._names.index(_column_name(name))
        return [row[at].strip() if at < len(row) else "" for _, row in self._rows]
