"""What the columns of a table mean: names, flags, numbers, keys or tags; excerpts; and splits, folds or groups.

A column is recognised by its header and its cells. One that is ambiguous, and would change the score, is refused.
"""

import ast
import logging
import math
import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
from scipy.sparse import coo_array, csgraph

from mert_plugin.core.errors import listed
from mert_plugin.dsp.music import KEYS, NOTES
from mert_plugin.evaluation.sheets import Cell, Sheet, each, refuse, tidy, words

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


def parse_names(texts: Sequence[str], where: str) -> list[str]:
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


def parse_numbers(cells: Sequence[Cell]) -> np.ndarray:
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


def parse_flags(cells: Sequence[Cell]) -> np.ndarray:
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


def parse_keys(cells: Sequence[Cell]) -> list[str]:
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


# Tags that are listed in one cell, with any common separator or list syntax.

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


# The columns that say which part of its audio file a row labels.

_TIME_ROLES = {
    **dict.fromkeys(("start", "begin", "onset", "from", "starttime", "tstart", "tmin", "t0"), "start"),
    **dict.fromkeys(("end", "stop", "finish", "to", "endtime", "tend", "tmax", "t1"), "end"),
    **dict.fromkeys(("duration", "dur", "length", "len"), "duration"),
    "offset": "offset",  # the end after an onset, and the start before a duration
}
_SECONDS_IN = {
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1.0),
    **dict.fromkeys(("ms", "msec", "millis", "milliseconds"), 1e-3),
    **dict.fromkeys(("min", "minutes"), 60.0),
    **dict.fromkeys(("sample", "samples", "frame", "frames", "index", "idx", "beat", "bar"), math.nan),
}
_TIME_FILLERS = {"time", "timestamp", "t", "in", "at", "segment", "seg", "clip", "excerpt", "chunk", "event", "audio"}
_CLOCK = re.compile(r"(?:([0-9]{1,2}):)?([0-9]{1,4}):([0-5][0-9](?:[.,][0-9]+)?)")


class Span(NamedTuple):
    start_s: float = 0.0
    end_s: float = math.inf


WHOLE = Span()


class _TimeColumn(NamedTuple):
    name: str
    role: str
    unit_s: float


def _time_columns(sheet: Sheet, free: list[str]) -> list[_TimeColumn]:
    found = []
    for name in free:
        units = [_SECONDS_IN[word] for word in words(name) if word in _SECONDS_IN]
        rest = [word for word in words(name) if word not in _SECONDS_IN and word not in _TIME_FILLERS]
        if len(rest) != 1 or rest[0] not in _TIME_ROLES:
            continue
        texts = [text for text in sheet.texts(name) if not is_missing(text)]
        if not texts or any(is_number(text) or text[0].isdigit() for text in texts):
            found.append(_TimeColumn(name, _TIME_ROLES[rest[0]], units[0] if units else 1.0))
    return found


def _seconds(cells: list[Cell], column: _TimeColumn, absent: float) -> list[float]:
    plain = [cell for cell in cells if cell.text and not _CLOCK.fullmatch(cell.text)]
    values = dict(zip(plain, (parse_numbers(plain) * column.unit_s).tolist()))
    for cell in cells:
        if clock := _CLOCK.fullmatch(cell.text):
            values[cell] = 3600 * int(clock[1] or 0) + 60 * int(clock[2]) + float(clock[3].replace(",", "."))
    return [values.get(cell, absent) for cell in cells]


def read_spans(sheet: Sheet, free: list[str]) -> tuple[list[Span] | None, list[str]]:
    """Return each row's excerpt and the columns that define it. `free` lists the columns not otherwise used."""
    found = _time_columns(sheet, free)
    starts, ends, offsets, lengths = ([c for c in found if c.role == r] for r in ("start", "end", "offset", "duration"))
    starts, ends = (starts, ends or offsets) if starts else (offsets, ends)
    if all(is_missing(text) for column in (*starts, *ends) for text in sheet.texts(column.name)):
        return None, []
    start_texts = (text for column in starts for text in sheet.texts(column.name))
    if not (ends or lengths) and all(re.fullmatch(r"[0:.,]*", text) for text in start_texts):
        return None, []
    used = [*starts, *(ends or lengths)]
    if len(starts) != 1 or len(used) != 2 or any(math.isnan(column.unit_s) for column in used):
        raise sheet.unclear(
            [column.name for column in used], "mark excerpts", "Give one `start` and one `end`, in seconds"
        )
    columns = [sheet.column(column.name) for column in used]
    firsts, lasts = each(lambda n: _seconds(columns[n], used[n], WHOLE[n]), (0, 1))

    def span(row: int) -> Span:
        start, end = firsts[row], lasts[row] + (0 if ends else firsts[row])
        if columns[1][row].text and not columns[0][row].text:
            raise columns[0][row].error(
                f"its {used[0].name} is empty. Fill it in, or leave its {used[1].name} empty too."
            )
        if not 0 <= start < end:
            raise columns[0][row].error(f"the excerpt runs from {start:g} to {end:g} s. Give 0 <= start < end.")
        return Span(start, end)

    return each(span, range(len(firsts))), [column.name for column in used]


# The columns that say which rows belong together: a split, folds, or groups.

_SPLITS = {
    **dict.fromkeys(("train", "training", "trn"), "train"),
    **dict.fromkeys(("valid", "validation", "validate", "val"), "valid"),
    **dict.fromkeys(("test", "testing", "tst", "holdout", "heldout"), "test"),
    **dict.fromkeys(("dev", "devel", "development"), "dev"),
    **dict.fromkeys(("eval", "evaluation"), "eval"),
}
_SPLIT_FILLERS = {"is", "in", "set", "split", "data", "balanced", "unbalanced"}
_SPLIT_NAME = re.compile(r"((data|dataset|official|train test) )?(splits?|set|subset|partition)( ?([0-9]+|name|id))?")
_FOLD_NAME = re.compile(r"(.* )?(k|cv)?folds?( ?[0-9]+| .*)?|cv|cross validation")
_FOLD = re.compile(r"fold[ _-]?[0-9]+", re.IGNORECASE)
_GROUP_NAME = re.compile(
    r"(artist|singer|performer|speaker|album|song|track|recording|group)( ?(id|name))?"
    r"|(src|source) (file|id|recording)|fs ?id|yt ?id|video id"
)


def _split_word(text: str) -> str | None:
    rest = [word for word in words(text) if word not in _SPLIT_FILLERS]
    return _SPLITS.get(rest[0]) if len(rest) == 1 else None


def is_split_name(text: str) -> bool:
    return _split_word(text) is not None


def _named_splits(cells: Sequence[Cell]) -> list[str]:
    """Map cells to train, valid and test. `dev` and `eval` fill whichever roles the other names leave free."""
    said = {text: _split_word(text) for text in {cell.text for cell in cells}}
    present = set(said.values())
    places = {"train": "train", "valid": "valid", "test": "test", "dev": "valid" if "train" in present else "train"}
    if "test" not in present or not present & {"valid", "dev"}:
        places["eval"] = "valid" if "test" in present else "test"

    def split(cell: Cell) -> str:
        if (place := places.get(said[cell.text] or "")) is None:
            raise cell.error(f"the split {cell.text!r} must be train, valid or test.")
        return place

    return each(split, cells)


def _flagged_splits(sheet: Sheet, names: list[str]) -> list[str]:
    """Read each row's split from 0/1 columns such as `is_test`."""
    meanings = [_split_word(name) or "" for name in names]
    lacking = {"train", "test"} - set(meanings)
    # On its own, `valid` may mean that a row is usable, and `train` may be a sound.
    if len(lacking) == 2 or set(meanings) - {"train", "valid", "test"} or list(map(words, names)) == [["train"]]:
        raise sheet.unclear(names, "be a split", "Give a `split` column of train, valid and test")

    def split(row: tuple[Cell, ...]) -> str:
        if len(marked := {meaning for meaning, flag in zip(meanings, parse_flags(row)) if flag} or lacking) != 1:
            raise row[0].error(f"exactly one of {', '.join(names)} must be 1.")
        return next(iter(marked))

    return each(split, zip(*map(sheet.column, names)))


def _holds_splits(name: str, texts: Sequence[str]) -> bool:
    """Tell whether a column holds splits, by its name or because most of its cells name one."""
    counts = Counter(text for text in texts if text)
    said = {text: word for text in counts if len(text) < 30 and (word := _split_word(text))}
    is_mostly = 2 * sum(counts[text] for text in said) > counts.total()
    is_named = _SPLIT_NAME.fullmatch(" ".join(words(name))) is not None
    return len(set(texts)) > 1 and bool(said) and (is_named or (is_mostly and len(set(said.values())) > 1))


def _holds_folds(name: str, texts: Sequence[str]) -> bool:
    is_named = _FOLD_NAME.fullmatch(" ".join(words(name))) and not _holds_splits(name, texts)
    return len(set(texts)) > 1 and bool(is_named or all(map(_FOLD.fullmatch, texts)))


def read_splits(sheet: Sheet, free: list[str]) -> tuple[list[str] | None, list[str]]:
    """Return each row's split and the columns that define it. `free` lists the columns not otherwise used."""
    free = [name for name in free if not _holds_folds(name, sheet.texts(name))]
    found = [name for name in free if words(name) == ["split"]]
    if found := found or [name for name in free if _holds_splits(name, sheet.texts(name))]:
        first, *others = each(lambda name: _named_splits(sheet.column(name)), found)
        if any(other != first for other in others):
            raise sheet.unclear(found, "each be the split", "Name one of them `split`")
        return first, found[:1]
    varied = [name for name in free if len(set(sheet.texts(name))) > 1]
    if found := [name for name in varied if _split_word(name) and are_flags(sheet.column(name))]:
        return _flagged_splits(sheet, found), found
    if found := [name for name in varied if _SPLIT_NAME.fullmatch(" ".join(words(name)))]:
        raise sheet.unclear(found, "be a split", "Write train, valid and test there, or name folds `fold`")
    return None, []


def read_folds(sheet: Sheet, free: list[str], are_needed: bool) -> tuple[list[str] | None, list[str]]:
    """Return each row's fold and the column that defines it. If the table has a split, a row's fold may be ''."""
    found = [name for name in free if _holds_folds(name, sheet.texts(name))]
    found = [name for name in found if words(name) == ["fold"]] or found
    if found[1:] and are_needed:
        raise sheet.unclear(found, "each be the folds", "Name one of them `fold`")
    if len(found) != 1:
        return None, []

    def fold(cell: Cell) -> str:
        if not is_missing(cell.text) and tidy(cell.text) != "-1":
            return tidy(cell.text).casefold()
        if are_needed:
            raise cell.error(f"its {found[0]} is {cell.text!r}. Give every row a fold, or remove the row.")
        return ""

    return each(fold, sheet.column(found[0])), found


def joined(*keys: Sequence[Hashable], links: Iterable[tuple[int, int]] = ()) -> np.ndarray:
    """Number the groups of items that share a key or are linked. Each of `keys` has one key for each item."""
    first: dict[tuple[int, Hashable], int] = {}
    pairs = [
        (item, first.setdefault((n, key), item)) for n, column in enumerate(keys) for item, key in enumerate(column)
    ]
    pairs += links
    graph = coo_array(([True] * len(pairs), tuple(zip(*pairs))), shape=(len(keys[0]),) * 2)
    return csgraph.connected_components(graph, directed=False)[1]


def implied_groups(sheet: Sheet, free: list[str], classes: Sequence[str] | None) -> tuple[list[str] | None, list[str]]:
    """Derive groups from columns such as `artist`, whose rows would otherwise leak between train and test.

    A column is ignored if the classes could not be learnt across its groups, as when each album is its own class.
    """
    keys: dict[str, list[object]] = {}
    for name in (name for name in free if _GROUP_NAME.fullmatch(" ".join(words(name)))):
        texts = sheet.texts(name)
        own: list[object] = [row if is_missing(text) else tidy(text).casefold() for row, text in enumerate(texts)]
        if len(set(own)) < len(own) and _can_be_held_out(joined(own, *keys.values()).tolist(), classes):
            keys[name] = own
    return (list(map(str, joined(*keys.values()))) if keys else None), list(keys)


def _can_be_held_out(groups: Sequence[int], classes: Sequence[str] | None) -> bool:
    homes = defaultdict(set)
    for group, name in zip(groups, classes or ()):
        homes[name].add(group)
    return len(set(groups)) >= 3 and 2 * sum(len(each) > 1 for each in homes.values()) >= len(homes)
