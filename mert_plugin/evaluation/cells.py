"""Parse the cells of a target column as names, flags, numbers or musical keys."""

import ast
import logging
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np

from mert_plugin.core.errors import listed
from mert_plugin.dsp.music import KEYS, NOTES
from mert_plugin.evaluation.sheets import Cell, each, refuse, tidy

logger = logging.getLogger(__name__)


NO_NUMBER = ("na", "n/a", "#n/a", "nan", "null", "none")

# Letter case counts: `Na` is a drum stroke. The words after `#` are the errors of spreadsheets.
_MISSING = re.compile(
    r"|NA|<NA>|[Nn]/[Aa]|N\.A\.|n\.a\.|NaN|nan|NULL|null|\\N|\?|--?|[–—]"
    r"|#(N/A|NA|NV|N/D|N/B|Н/Д|DIV/0!|[A-Z]{3,}[!?])|Err:[0-9]{3}"
)
_NUMBER = re.compile(r"[+-]?([0-9]+[.,]?[0-9]*|[.,][0-9]+)([eE][+-]?[0-9]+)?%?")
_THOUSANDS = re.compile(r"[+-]?[1-9][0-9]{0,2},[0-9]{3}")
_NOTATION = re.compile(  # chords, keys and Roman numerals
    r"([a-h]|[#b♯♭]?[iv]{1,4})(maj|min|dim|aug|sus|add|[mb#♯♭0-9:+°ø(),-]){0,12}(/[a-h0-9][#b♯♭0-9]?)?", re.IGNORECASE
)
_KEY = re.compile(  # music21 writes a flat as a hyphen: `E- major`, but `E-major` has none
    r"([a-g])(?:[ -]?(#|♯|sharp|b|♭|flat)|(-)(?![a-z]))?(?:[ :_-]*(major|maj|minor|min|m))?", re.IGNORECASE
)
_FLAGS = {"1": 1, "0": 0, "": 0, "true": 1, "false": 0, "yes": 1, "no": 0}


def is_missing(text: str) -> bool:
    return _MISSING.fullmatch(text) is not None


def names(texts: Sequence[str], where: str) -> list[str]:
    """Unify names that differ only in letter case, except in musical notation, where `CM7` is not `Cm7`."""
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
    """Parse numbers with a decimal point or comma. `1,234` is a decimal only if other cells show that commas are."""
    texts = [cell.text.replace("−", "-").replace(" %", "%") for cell in cells]
    commas_are_decimal = any("," in text and not _THOUSANDS.fullmatch(text) for text in texts)

    def number(pair: tuple[Cell, str]) -> float:
        cell, text = pair
        if "," in text and not commas_are_decimal:
            raise cell.error(
                f"{text} is ambiguous: its comma may mark decimals or thousands. Write numbers with a decimal point "
                "and no separators."
            )
        value = float(text.replace(",", ".").removesuffix("%")) if is_number(text) else math.nan
        if not math.isfinite(value):
            raise cell.error(f"{text[:40]!r} is not a number. Write one such as 1234.5, or leave the cell empty.")
        return value / 100 if text.endswith("%") else value

    return np.array(each(number, zip(cells, texts)))


def are_flags(cells: Sequence[Cell]) -> bool:
    return all(tidy(text).casefold() in _FLAGS for text in {cell.text for cell in cells})


def flags(cells: Sequence[Cell]) -> np.ndarray:
    values = {text: _FLAGS.get(tidy(text).casefold()) for text in {cell.text for cell in cells}}
    refuse(
        cell.error(f"{cell.text[:40]!r} is neither 0 nor 1. Give one 0/1 column for each tag, or names joined by `;`.")
        for cell in cells
        if values[cell.text] is None
    )
    return np.array([values[cell.text] for cell in cells])


def says_mode(text: str) -> bool:
    return (match := _KEY.fullmatch(tidy(text))) is not None and match[4] is not None


def _key(cell: Cell) -> re.Match[str]:
    if (match := _KEY.fullmatch(tidy(cell.text))) is None:
        raise cell.error(f"{cell.text[:40]!r} is not a key. Write it like `F# minor`, `Gb:min` or `f#m`.")
    return match


def keys(cells: Sequence[Cell]) -> list[str]:
    """Parse keys into the spellings of `KEYS`. If no cell says `minor` and some are capitals, lower case is minor."""
    matches = each(_key, cells)
    says_minor = [match[4] == "m" or (match[4] or "").lower().startswith("min") for match in matches]
    goes_by_case = not any(says_minor) and any(match[1].isupper() for match in matches)
    if not any(says_minor) and not (goes_by_case and any(match[1].islower() for match in matches)):
        refuse(  # on a lead sheet, `A-` is A minor
            cell.error(f"{cell.text!r} may be flat or minor. Write it like `Ab major` or `A minor`.")
            for cell, match in zip(cells, matches)
            if match[3] and not match[4]
        )
    found = []
    for (letter, sign, hyphen, mode), is_minor in zip((match.groups() for match in matches), says_minor):
        shift = 0 if not (sign or hyphen) else 1 if (sign or "").lower() in ("#", "♯", "sharp") else -1
        is_minor |= goes_by_case and mode is None and letter.islower()
        found.append(KEYS[(NOTES.index(letter.upper()) + shift) % 12 + 12 * is_minor])
    return found


# Parse tags that are listed in one cell, with any common separator or list syntax.

_LIST = re.compile(r"\[.*\]|\{.*\}|\(\s*['\"].*\)", re.DOTALL)
_COMMA = re.compile(r",(?![^()]*\))")  # not that of `C:maj(9,11)`
_QUOTED = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\"""")


def _items(text: str) -> list[str]:
    """Return the items of a list as Python, NumPy, JSON or PostgreSQL prints it."""
    if not (inside := text[1:-1]).lstrip().startswith(("'", '"')):
        return inside.split(",")
    try:
        return [ast.literal_eval(item) for item in _QUOTED.findall(inside)]
    except (SyntaxError, ValueError):
        return inside.split(",")


def _places(texts: Iterable[str], separator: re.Pattern[str]) -> list[list[int]]:
    """Return each part's position in every distinct text that has it: 0 for first, 1 for later, -1 for alone."""
    places = defaultdict(list)
    for parts in {tuple(part.strip().casefold() for part in separator.split(text)) for text in set(texts)}:
        for index, part in enumerate(parts):
            places[part].append(min(index, 1) if parts[1:] else -1)
    return list(places.values())


def recombine(texts: Iterable[str], separator: re.Pattern[str] = _COMMA) -> bool:
    """Tell whether some part comes later in one text and first or alone in another, as tags do and names do not."""
    return any(1 in places and len(set(places)) > 1 for places in _places(texts, separator))


def sure_list(column: Sequence[Cell]) -> Cell | None:
    """Return a cell that proves that the column holds tag lists rather than classes, if there is one."""
    texts = [cell.text for cell in column]
    if joined := [cell for cell in column if ";" in cell.text.strip(";")]:
        return joined[0]
    if all(map(_LIST.fullmatch, texts)):
        return next((cell for cell in column if _items(cell.text)[1:]), None)
    if not all(map(is_number, texts)):
        for separator in (re.compile(r"\t"), re.compile(r"\|"), _COMMA):
            if (first := next((c for c in column if separator.search(c.text)), None)) and recombine(texts, separator):
                return first
    return None


def possible_list(column: Sequence[Cell]) -> Cell | None:
    """Return a cell that could be either tags or one class, as `Flute, Music` beside `Harp, Music`, if any."""
    separator, texts = re.compile(rf"{_COMMA.pattern}|[|\t]"), [cell.text for cell in column]
    if all(map(is_number, texts)) or not any(places[1:] for places in _places(texts, separator)):
        return None
    return next((cell for cell in column if separator.search(cell.text)), None)


def split_tags(texts: Sequence[str], is_one_a_cell: bool) -> list[list[str]]:
    """Split cells into tags by the column's one separator. If `is_one_a_cell`, a tag may contain a comma."""
    given = [text for text in texts if not is_missing(text)]
    if all(map(_LIST.fullmatch, given)):
        parts = [_items(text) if _LIST.fullmatch(text) else [] for text in texts]
    else:
        mark = next((mark for mark in ";\t|" if any(mark in text for text in given)), None)
        has_commas = mark is None and (not is_one_a_cell or recombine(given))
        parts = [_COMMA.split(text) if has_commas else text.split(mark or ";") for text in texts]
    return [[tag.strip() for tag in row if not is_missing(tag.strip())] for row in parts]
