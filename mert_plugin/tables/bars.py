"""Which beats begin a bar, from the columns that stand beside their times."""

import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from mert_plugin.errors import UserError
from mert_plugin.tables.cells import is_number
from mert_plugin.tables.sheet import words

MOST_BAR_BEATS = 16
_COUNT_WORDS = {"position", "pos", "count"}
_FLAG_WORDS = {"downbeat", "downbeats", "db"}
_BEAT_NAMES = {"b", "br", "beat"}  # ASAP writes `bR` where the score gives no certain beat


class Column(NamedTuple):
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
        if restarts and 0 < known.max() - first < MOST_BAR_BEATS and is_regular.mean() > 0.9:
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
    return bool(3 <= np.median(gaps) <= MOST_BAR_BEATS if len(gaps) else 3 <= len(marks) <= 2 * MOST_BAR_BEATS)


def bar_starts(
    columns: Sequence[Column], times: np.ndarray, choice: str | None, error: Callable[[str], UserError]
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
