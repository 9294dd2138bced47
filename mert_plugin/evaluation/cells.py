"""What the cells of a target mean: names, tags, numbers, keys, beats and segments."""

import logging
import math
import re
from collections.abc import Sequence

import numpy as np

from mert_plugin.errors import listed
from mert_plugin.evaluation.sheet import Cell, tidy
from mert_plugin.files import read_sheet

logger = logging.getLogger(__name__)

NOTES = ("C", "C#", "D", "Eb", "E", "F", "F#", "G", "Ab", "A", "Bb", "B")
KEYS = [f"{note} {mode}" for mode in ("major", "minor") for note in NOTES]
NO_NUMBER = ("na", "n/a", "#n/a", "nan", "null")

_NUMBER = re.compile(r"[+-]?([0-9]+[.,]?[0-9]*|[.,][0-9]+)([eE][+-]?[0-9]+)?%?")
_THOUSANDS = re.compile(r"[+-]?[1-9][0-9]{0,2},[0-9]{3}")
_NOTATION = re.compile(  # chords, keys and Roman numerals
    r"([a-h]|[#b♯♭]?[iv]{1,4})(maj|min|dim|aug|sus|add|[mb#♯♭0-9:+°ø(),-]){0,12}(/[a-h0-9][#b♯♭0-9]?)?", re.IGNORECASE
)
_KEY = re.compile(r"([a-g])[ -]?(#|♯|sharp|b|♭|flat)?[ :_-]*(major|maj|minor|min|m)?", re.IGNORECASE)
_FLAGS = {"1": 1, "0": 0, "": 0, "true": 1, "false": 0, "yes": 1, "no": 0}


def names(texts: Sequence[str], where: str) -> list[str]:
    """Letter case makes no other name, except in notation: `CM7` is not `Cm7`."""
    first: dict[str, str] = {}
    spellings = {text: tidy(text) for text in dict.fromkeys(texts)}
    for text, spelling in spellings.items():
        spellings[text] = first.setdefault(spelling if _NOTATION.fullmatch(spelling) else spelling.casefold(), spelling)
    if merged := [f"{tidy(text)} as {name}" for text, name in spellings.items() if tidy(text) != name]:
        logger.warning("%s: reading %s.", where, listed(dict.fromkeys(merged), 4))
    return [spellings[text] for text in texts]


def is_number(text: str) -> bool:
    return _NUMBER.fullmatch(text.replace("−", "-").replace(" %", "%")) is not None


def numbers(cells: Sequence[Cell]) -> np.ndarray:
    """With a decimal point or a decimal comma. `1,234` is a fraction only where its column shows that."""
    texts = [cell.text.replace("−", "-").replace(" %", "%") for cell in cells]
    commas_are_decimal = any("," in text and not _THOUSANDS.fullmatch(text) for text in texts)
    values = []
    for cell, text in zip(cells, texts):
        if "," in text and not commas_are_decimal:
            raise cell.error(f"{text} may be a fraction or thousands. Write numbers with a point, and no separators.")
        value = float(text.replace(",", ".").removesuffix("%")) if is_number(text) else math.nan
        if not math.isfinite(value):
            raise cell.error(f"{text[:40]!r} is no number. Write one such as 1234.5, or leave the cell empty.")
        values.append(value / 100 if text.endswith("%") else value)
    return np.array(values)


def are_flags(cells: Sequence[Cell]) -> bool:
    return all(tidy(cell.text).casefold() in _FLAGS for cell in cells)


def flags(cells: Sequence[Cell]) -> np.ndarray:
    for cell in (cell for cell in cells if not are_flags([cell])):
        raise cell.error(f"{cell.text[:40]!r} is neither 0 nor 1. Give one 0/1 column a tag, or names joined by `;`.")
    return np.array([_FLAGS[tidy(cell.text).casefold()] for cell in cells])


def keys(cells: Sequence[Cell]) -> list[str]:
    """As in `KEYS`. Where no cell says `minor` but some are capitals, a small letter means it."""
    matches = []
    for cell in cells:
        if (match := _KEY.fullmatch(tidy(cell.text))) is None:
            raise cell.error(f"{cell.text[:40]!r} is no key. Write it like `F# minor`, `Gb:min` or `f#m`.")
        matches.append(match)
    says_minor = [match[3] == "m" or (match[3] or "").lower().startswith("min") for match in matches]
    goes_by_case = not any(says_minor) and any(match[1].isupper() for match in matches)
    found = []
    for (letter, sign, mode), is_minor in zip((match.groups() for match in matches), says_minor):
        shift = 0 if sign is None else 1 if sign.lower() in ("#", "♯", "sharp") else -1
        is_minor |= goes_by_case and mode is None and letter.islower()
        found.append(KEYS[(NOTES.index(letter.upper()) + shift) % 12 + 12 * is_minor])
    return found


def _lines(cell: Cell) -> list[Cell]:
    lines = enumerate(read_sheet(path := cell.path()).splitlines(), start=1)
    return [Cell(text.strip(), path, number) for number, text in lines if text.strip() and text.strip()[0] != "#"]


def _seconds(place: Cell, text: str) -> float:
    if not is_number(text) or not 0 <= (value := float(text.replace(",", ".").removesuffix("%"))) < 30_000:
        raise place.error(f"{text[:40]!r} is no time. Give seconds, from 0 to 30000, separated by spaces or tabs.")
    return value


def beats(cell: Cell) -> np.ndarray:
    """Seconds: in the cell, or in a file, on one line or in its first column."""
    rows = [cell] if is_number(cell.text.split()[0].rstrip(",;")) else _lines(cell)
    words = [(row, word.rstrip(",;")) for row in rows for word in row.text.split()[: 1 if rows[1:] else None]]
    times = np.array([_seconds(row, word) for row, word in words])
    for index in np.flatnonzero(np.diff(times) < 0)[:1]:
        raise words[index + 1][0].error(f"the beat at {times[index + 1]:g} s follows a later one. Sort them.")
    return times


def segments(cell: Cell) -> tuple[np.ndarray, list[str]]:
    """Starts and ends [segments, 2], and labels. There may be gaps."""
    spans: list[tuple[float, float]] = []
    labels = []
    for line in _lines(cell):
        if len(fields := line.text.split(None, 2)) < 3:
            raise line.error("expected a start, an end and a label, separated by spaces or tabs.")
        (start, end), last = (_seconds(line, field) for field in fields[:2]), spans[-1][1] if spans else 0.0
        if end < start or start < last - 0.01:
            raise line.error("this segment ends before it starts, or overlaps the one above. Correct its times.")
        if end > max(start, last):
            spans.append((max(start, last), end))
            labels.append(fields[2])
    if not spans:
        raise cell.error(f"{cell.text} has no segments. Give it `start end label` lines, or leave the cell empty.")
    return np.array(spans), labels
