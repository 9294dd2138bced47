"""A probe's CSV, as a spreadsheet saves it."""

import csv
import io
import os
import re
import unicodedata
from dataclasses import dataclass
from pathlib import Path

from mert_plugin.errors import UserError, listed, suggestion
from mert_plugin.files import read_sheet

PATH_COLUMNS = ("path", "file", "filename", "file_name", "filepath", "file_path", "audio")
_SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("valid", "validation", "val", "dev"), "valid"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_HEADER_WITHIN_ROWS = 20

Rows = list[tuple[int, list[str]]]  # each with its line number


@dataclass(frozen=True)
class Example:
    audio: Path
    label: str
    split: str | None
    group: str | None


def _plain(cell: str) -> str:
    """Letter case, spacing and `3.0` for `3` make no other class."""
    text = " ".join(unicodedata.normalize("NFKC", cell).split()).casefold()
    return str(int(match[1])) if (match := re.fullmatch(r"([+-]?[0-9]{1,18})([.,]0{1,2})?", text)) else text


def _column_name(cell: str) -> str:
    return re.sub(r"[ -]", "_", _plain(cell))


def _rows(path: Path) -> Rows:
    """From the header on, without empty rows. The delimiter is the one under which a header appears."""
    text = read_sheet(path)
    for delimiter in ",;\t|":
        reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
        try:
            rows = [(reader.line_num, row) for row in reader if any(cell.strip() for cell in row)]
        except csv.Error:
            continue
        for index, (_, row) in enumerate(rows[:_HEADER_WITHIN_ROWS]):
            if len(row) > 1 and set(map(_column_name, row)) & set(PATH_COLUMNS):
                return rows[index:]
    raise UserError(f"{path} has no header with a `path` column. Save it as CSV, with a first row like `path,genre`.")


def read_examples(path: Path, target: str) -> list[Example]:
    """Rows whose target is empty are left out."""
    (_, header), *rows = _rows(path)
    columns, wanted = [_column_name(cell) for cell in header], _column_name(target)
    if wanted not in columns:
        raise UserError(f"{path} has no column {target}, only {listed(header, 20)}.{suggestion(target, header)}")
    path_column = next(name for name in PATH_COLUMNS if name in columns)
    for name in (wanted, path_column, "split", "group"):
        if columns.count(name) > 1:
            raise UserError(f"{path} has two columns named {name}. Rename one.")
    examples = []
    for line, row in rows:
        if any(cell.strip() for cell in row[len(columns) :]):
            raise UserError(
                f"{path}, line {line}: more cells than the header has. Quote cells that hold the delimiter."
            )
        cells = dict(zip(columns, row + [""] * len(columns)))
        if not (label := _plain(cells[wanted])) or row == header:
            continue
        split = group = None
        if "split" in columns and (split := _SPLITS.get(_plain(cells["split"]))) is None:
            raise UserError(f"{path}, line {line}: the split {cells['split']!r} must be train, valid or test.")
        if "group" in columns and not (group := _plain(cells["group"])):
            raise UserError(f"{path}, line {line}: the group is empty. Give every row one, or remove the column.")
        examples.append(Example(_audio(path, line, cells[path_column].strip()), label, split, group))
    if len({example.label for example in examples}) < 2:
        raise UserError(f"The column {target} of {path} has fewer than two classes. Choose another --target.")
    return examples


def _audio(table: Path, line: int, name: str) -> Path:
    spellings = [name, name.replace("\\", "/")]
    for spelling in spellings + [unicodedata.normalize(form, s) for s in spellings for form in ("NFC", "NFD")]:
        if os.path.isfile(audio := table.parent / spelling):
            return audio
    raise UserError(f"{table}, line {line}: there is no file {name!r}. Give paths relative to the CSV, or absolute.")
