"""CSV text for spreadsheets and for programs."""

import csv
import io
import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from urllib.parse import quote, unquote_to_bytes

_LATEX = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "²": "$^2$", "±": r"$\pm$"}


def csv_text(rows: Iterable[Iterable[str]]) -> str:
    """Format rows as CSV with line feeds, escaping any cell that could be read as a formula or a line break."""
    lines = []
    for row in rows:  # the writer quotes a carriage return only if its own line ending has one
        csv.writer(line := io.StringIO(), lineterminator="\r\n").writerow(map(as_cell, row))
        lines.append(line.getvalue().removesuffix("\r\n") + "\n")
    return "".join(lines)


_NUMBERS = r"([-+]?[0-9.]+(e[-+]?[0-9]+)?( |$))+|[-+]"


def as_cell(text: str) -> str:
    """Put an apostrophe before text that a spreadsheet would run as a formula."""
    is_formula = text.startswith(("=", "+", "-", "@", "\t", "\r")) and not re.fullmatch(_NUMBERS, text)
    return f"'{text}" if is_formula else text


def path_cell(path: Path, folder: Path) -> str:
    """Name a file in a table that lies in `folder`. A name that is not printable Unicode becomes a `file:` URL."""
    text = os.fspath(path.relative_to(folder) if path.is_relative_to(folder) else path)
    if re.search("[\ud800-\udfff\0-\x1f]", text) or text.startswith("file:") or text != text.rstrip():
        return f"file:{quote(os.fsencode(text))}"
    return f"./{text}" if re.match(r"[-=+@#\s]", text) else text


def named_path(cell: str, folder: Path) -> Path:
    """The reverse of `path_cell`."""
    is_url = cell.startswith("file:")
    return folder / (os.fsdecode(unquote_to_bytes(cell.removeprefix("file:"))) if is_url else cell)


def latex_text(rows: Sequence[Sequence[str]], left_columns: int = 2) -> str:
    """Write a header and rows as a `tabular`."""

    def escaped(cell: str) -> str:
        return re.sub(r"[\\~^²±&%$#_{}]", lambda match: _LATEX.get(match[0], f"\\{match[0]}"), cell)

    head, *body = (" & ".join(map(escaped, row)) + r" \\" for row in rows)
    columns = "l" * left_columns + "r" * (len(rows[0]) - left_columns)
    return "\n".join(
        [rf"\begin{{tabular}}{{{columns}}}", r"\hline", head, r"\hline", *body, r"\hline", "\\end{tabular}\n"]
    )
