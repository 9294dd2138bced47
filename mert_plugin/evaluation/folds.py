"""Which rows a probe is fitted on, selected on, and scored on.

For a fair score, the copies of a recording stay in one fold or split, and count once.
"""

import logging
import warnings
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from sklearn.model_selection import StratifiedGroupKFold, StratifiedKFold

from mert_plugin.core.errors import UserError
from mert_plugin.dsp.fingerprints import Fingerprint, RecordingIndex, Sound, compare
from mert_plugin.evaluation.columns import joined
from mert_plugin.evaluation.table import UNUSED, Table

logger = logging.getLogger(__name__)

FOLDS, INNER_FOLDS = 5, 3
LEAST_RESAMPLED_GROUPS = 4  # fewer say too little about how groups differ to give an interval
MANY_GROUPS = 500  # scikit-learn balances a few large groups best, but takes 0.2 ms for each

Fold = tuple[np.ndarray, np.ndarray]  # rows to fit on, and rows to score


def _divided(rows: np.ndarray, folds: np.ndarray) -> list[Fold]:
    return [(rows[folds != fold], rows[folds == fold]) for fold in np.unique(folds)]


def _greedy_folds(strata: np.ndarray, groups: np.ndarray, count: int) -> np.ndarray:
    """Return each row's fold. Groups go, largest first, to the fold with the fewest rows of their first stratum."""
    _, firsts, places, sizes = np.unique(groups, return_index=True, return_inverse=True, return_counts=True)
    shuffled = np.random.default_rng(0).permutation(len(sizes))
    order = shuffled[np.argsort(-sizes[shuffled], kind="stable")]
    loads: dict[str, list[int]] = defaultdict(lambda: [0] * count)
    totals, folds = [0] * count, []
    for stratum, size in zip(strata[firsts[order]].tolist(), sizes[order].tolist()):
        folds.append(fold := min(zip(loads[stratum], totals, range(count)))[2])
        loads[stratum][fold] += size
        totals[fold] += size
    return np.array(folds)[np.argsort(order)][places]


class Folds:
    """Outer folds give the score. Inner folds, among each one's training rows, choose the layer and the penalty."""

    def __init__(self, table: Table, recordings: Sequence[Hashable], left_out: Collection[int] = ()) -> None:
        """Rows of one recording stay together, as do those of one group. Rows in `left_out` are in no fold."""
        self._path, count = table.task.table, len(table.audio)
        self.groups = joined(recordings, table.groups or recordings)
        self.left_out, rows = left_out, np.setdiff1d(np.arange(count), np.array(list(left_out), int))
        self._strata = np.array(table.kind.strata or [""] * count)
        train, valid, test = (rows[np.array(table.parts)[rows] == split] for split in ("train", "valid", "test"))
        self._own = np.array(table.folds or [""] * count)
        if table.splits is None and table.folds:
            self.outer = self._own_folds(rows, count)
            self.description = f"the file's {len(self.outer)} folds"
        elif table.splits is None:
            self.outer = self._folds(rows, FOLDS)
            self.description = f"{len(self.outer)}-fold cross-validation" + (" by group" if table.groups else "")
        elif not len(train) or len(test if len(test) else valid) < 2:
            raise UserError(f"{self._path}: the split column needs train rows, and valid or test rows. Add some.")
        else:
            self.outer = [(train, test if len(test) else valid)]
            self.description = f"the file's {'test' if len(test) else 'valid'} split"
        has_valid = len(valid) and len(test)
        self.inner = [[(train, valid)] if has_valid else self._inner(fit) for fit, _ in self.outer]
        self.scored = np.sort(np.concatenate([rows for _, rows in self.outer]))

    def _own_folds(self, rows: np.ndarray, most: int) -> list[Fold]:
        """Return the table's own folds among `rows`, merged if there are more than `most`."""
        return _divided(rows, np.unique(self._own[rows], return_inverse=True)[1] % most)

    def _inner(self, rows: np.ndarray) -> list[Fold]:
        own = set(self._own[rows].tolist())
        return self._own_folds(rows, INNER_FOLDS) if len(own) > 1 and "" not in own else self._folds(rows, INNER_FOLDS)

    def _folds(self, rows: np.ndarray, count: int) -> list[Fold]:
        strata, groups = self._strata[rows], self.groups[rows]
        distinct = len(np.unique(groups))
        count = min(count, distinct, max(Counter(strata.tolist()).values()))
        if count < 2:
            raise UserError(f"{self._path} has too few rows of each class, or too few groups, to cross-validate.")
        is_grouped = distinct < len(rows)
        if is_grouped and distinct > MANY_GROUPS:
            return _divided(rows, _greedy_folds(strata, groups, count))
        splitter = (StratifiedGroupKFold if is_grouped else StratifiedKFold)(count, shuffle=True, random_state=0)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", UserWarning)  # about rare classes
            folds = splitter.split(rows, strata, groups if is_grouped else None)
            return [(rows[fit], rows[score]) for fit, score in folds if len(fit) and len(score)]

    def resamples(self, count: int) -> list[np.ndarray]:
        """Draw bootstrap resamples of the scored groups, as a weight for each row. All models get the same ones."""
        _, groups = np.unique(self.groups[self.scored], return_inverse=True)
        size, rng = groups.max() + 1, np.random.default_rng(0)
        if size < LEAST_RESAMPLED_GROUPS:
            return []
        return [
            np.bincount(rng.integers(size, size=size), minlength=size).astype(np.uint8)[groups] for _ in range(count)
        ]


# The copies among a table's rows.

_MOST_NAMED = 20  # in a message; the JSON results name all
_KEPT_FIRST = {"test": 0, "valid": 1, "train": 2}  # so the scored rows stay those of the published split


class Link(NamedTuple):
    """Two rows that share audio."""

    row: int
    other: int
    is_copy: bool = False  # whether `row` is a copy of `other`, and has hardly any sound of its own
    has_copy: bool = False  # the same the other way round


@dataclass(frozen=True)
class Copies:
    recordings: list[int]  # rows with the same number share audio, directly or through other rows
    leaks: dict[int, int] = field(default_factory=dict)  # a row, and its copy in another split or fold
    repeats: dict[int, int] = field(default_factory=dict)  # a row, and the row with the same label that it is a copy of
    left_out: frozenset[int] = frozenset()


def clip_fingerprints(table: Table, sounds: Sequence[Sound]) -> list[Fingerprint]:
    """Return the fingerprint of each row's excerpt, given the sound of each row's file."""
    if not table.spans:
        return [sound.fingerprint for sound in sounds]
    return [sound.fingerprint.excerpt(*span) for sound, span in zip(sounds, table.spans)]


def _matches(prints: Mapping[int, Fingerprint], sounds: Sequence[Sound]) -> Iterable[Link]:
    """Search `prints`, which are keyed by row, for pairs from different files."""
    rows, index = list(prints), RecordingIndex.in_memory(list(prints.values()))
    compared: set[tuple[int, int]] = set()
    for row in rows:
        for other in (rows[position] for position in index.candidates([prints[row]])[0]):
            if sounds[row].digest != sounds[other].digest and (other, row) not in compared:
                compared.add((row, other))
                if match := compare(prints[row], prints[other]):
                    yield Link(row, other, match.first_is_copy, match.second_is_copy)


def _first_rows(table: Table, sounds: Sequence[Sound]) -> list[int]:
    """Return, for each row, the first row that has exactly its samples."""
    first: dict[object, int] = {}
    return [first.setdefault((sound.digest, table.span(row)), row) for row, sound in enumerate(sounds)]


def find_links(table: Table, sounds: Sequence[Sound]) -> list[Link]:
    """Link the rows that have the same sound but not the same samples. `sounds` has the sound of each row's file."""
    clips = clip_fingerprints(table, sounds)
    links = list(_matches({row: clips[row] for row in _first_rows(table, sounds)}, sounds))
    if table.spans:  # the excerpts of a file stay together, and so must the excerpts of two copies of it
        rows = {sound.digest: row for row, sound in enumerate(sounds)}.values()
        links += [Link(*link[:2]) for link in _matches({r: sounds[r].fingerprint for r in rows}, sounds)]
    return links


def _linked_rows(links: Iterable[Link]) -> dict[int, list[int]]:
    others = defaultdict(list)
    for row, other, *_ in links:
        others[row].append(other)
        others[other].append(row)
    return others


def _leaks(table: Table, recordings: Sequence[int], links: Sequence[Link]) -> dict[int, int]:
    """Give each recording to one split or fold, and return its rows in the others."""
    if (parts := table.splits or table.folds) is None:
        return {}
    rows = [row for row, part in enumerate(parts) if not table.splits or part != UNUSED]
    keepers: dict[int, int] = {}
    for row in sorted(rows, key=lambda row: _KEPT_FIRST[parts[row]]) if table.splits else rows:
        keepers.setdefault(recordings[row], row)
    others, leaks = _linked_rows(links), {}
    for row in rows:
        if parts[row] != parts[keeper := keepers[recordings[row]]]:
            leaks[row] = next((other for other in others[row] if parts[other] == parts[keeper]), keeper)
    return leaks


def _repeats(table: Table, firsts: Sequence[int], links: Sequence[Link], leaks: Mapping[int, int]) -> dict[int, int]:
    """Return the rows that repeat a row which is kept. A copy with another label is not a repeat."""
    originals, repeats = defaultdict[int, list[int]](list), {}
    for row, other, is_copy, has_copy in links:
        originals[row] += [other] * is_copy
        originals[other] += [row] * has_copy
    is_shortened = {link.row if link.is_copy else link.other for link in links if link.is_copy != link.has_copy}
    kept: dict[tuple[int, str, str], int] = {}
    rows = enumerate(zip(firsts, table.parts, table.kind.texts))
    for row, (first, part, label) in sorted(rows, key=lambda each: each[1][0] in is_shortened):
        if row in leaks:
            continue
        if same := [kept[each, part, label] for each in (first, *originals[first]) if (each, part, label) in kept]:
            repeats[row] = min(same)
        else:
            kept[first, part, label] = row
    return dict(sorted(repeats.items()))


def find_copies(table: Table, sounds: Sequence[Sound], links: Sequence[Link]) -> Copies:
    recordings = joined([sound.digest for sound in sounds], links=[link[:2] for link in links]).tolist()
    leaks = _leaks(table, recordings, links)
    repeats = _repeats(table, _first_rows(table, sounds), links, leaks)
    return Copies(recordings, leaks, repeats, frozenset(() if table.task.keep_copies else (*leaks, *repeats)))


def named_pairs(table: Table, pairs: Mapping[int, int]) -> str:
    """List pairs of rows for a message, one pair a line."""
    parts = table.parts

    def name(row: int) -> str:
        return f"{table.cells[row].text} (line {table.cells[row].line}{f', {parts[row]}' if parts[row] else ''})"

    lines = [f"{name(row)} = {name(other)}" for row, other in list(pairs.items())[:_MOST_NAMED]]
    lines += [f"and {len(pairs) - _MOST_NAMED} more"] if len(pairs) > _MOST_NAMED else []
    return "".join(f"\n  {line}" for line in lines)


def report_copies(table: Table, copies: Copies) -> None:
    """Warn of the copies in a table. Refuse the table if nothing is left to train on without them."""
    path, parts, count = table.task.table, table.parts, len(table.audio)
    if copies.leaks:
        found = (
            f"{path}: {len(copies.leaks)} of {count} rows have the same recording as a row in another "
            f"{'split' if table.splits else 'fold'}"
        )
        remaining = {part for row, part in enumerate(parts) if row not in copies.left_out}
        if ("train" in set(parts) - remaining) if table.splits else len(remaining) < 2:
            raise UserError(
                f"{found}, which leaves nothing else to train on. Keep all copies of a recording together, "
                f"or remove the column and let the rows be cross-validated:{named_pairs(table, copies.leaks)}"
            )
        effect = "They are kept, so the score is too high" if table.task.keep_copies else "They are left out"
        logger.warning("%s. %s:%s", found, effect, named_pairs(table, copies.leaks))
    if copies.repeats:
        effect = "They are kept" if table.task.keep_copies else "Each recording counts once"
        found = f"{path}: {len(copies.repeats)} of {count} rows are copies of another row with the same label"
        logger.warning("%s. %s:%s", found, effect, named_pairs(table, copies.repeats))
