"""The rows of a table that belong together: a split, folds, or groups."""

import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence

import numpy as np
from scipy.sparse import coo_array, csgraph

from mert_plugin.evaluation.cells import are_flags, flags, is_missing
from mert_plugin.evaluation.sheets import Cell, Sheet, each, tidy, words

# Grouping items that are linked, directly or through other items.


def joined(*keys: Sequence[Hashable], links: Iterable[tuple[int, int]] = ()) -> np.ndarray:
    """Number the groups of items that share a key or are linked. Each of `keys` has one key for each item."""
    first: dict[tuple[int, Hashable], int] = {}
    pairs = [
        (item, first.setdefault((n, key), item)) for n, column in enumerate(keys) for item, key in enumerate(column)
    ]
    pairs += links
    graph = coo_array(([True] * len(pairs), tuple(zip(*pairs))), shape=(len(keys[0]),) * 2)
    return csgraph.connected_components(graph, directed=False)[1]


# The columns that say which rows belong together: a split, folds, or groups.

_SPLITS = {
    **dict.fromkeys(("train", "training", "trn"), "train"),
    **dict.fromkeys(("valid", "validation", "validate", "val"), "valid"),
    **dict.fromkeys(("test", "testing", "tst", "holdout", "heldout"), "test"),
    **dict.fromkeys(("dev", "devel", "development"), "dev"),
    **dict.fromkeys(("eval", "evaluation"), "eval"),
}
_FILLERS = {"is", "in", "set", "split", "data", "balanced", "unbalanced"}
_SPLIT_NAME = re.compile(r"((data|dataset|official|train test) )?(splits?|set|subset|partition)( ?([0-9]+|name|id))?")
_FOLD_NAME = re.compile(r"(.* )?(k|cv)?folds?( ?[0-9]+| .*)?|cv|cross validation")
_FOLD = re.compile(r"fold[ _-]?[0-9]+", re.IGNORECASE)
_GROUP_NAME = re.compile(
    r"(artist|singer|performer|speaker|album|song|track|recording|group)( ?(id|name))?"
    r"|(src|source) (file|id|recording)|fs ?id|yt ?id|video id"
)


def _split_word(text: str) -> str | None:
    rest = [word for word in words(text) if word not in _FILLERS]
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
        if len(marked := {meaning for meaning, flag in zip(meanings, flags(row)) if flag} or lacking) != 1:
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
