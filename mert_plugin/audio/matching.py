"""Finding copies and excerpts of a recording among many fingerprints, without comparing all pairs.

An index maps each fingerprint's keys to its owner. Only the owners that share keys with a query are compared with it.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from mert_plugin.audio.fingerprint import FRAMES_PER_SECOND, PATCH_FRAMES, Fingerprint, are_enough

Id = TypeVar("Id", bound=Hashable)

MOST_PER_KEY = 64  # a lookup may stop after this many rows of one key
MIN_SHARE_OF_SHORTER = 2 / 3  # the overlap over which two recordings are compared as wholes
MIN_SHARE_OF_LONGER = 1 / 2  # that a copy covers; less makes an excerpt
MOST_UNHELD_SHARE, MOST_UNHELD_SECONDS = 0.05, 10  # of a recording that another holds nearly all of
SHARED_PASSAGES = ((30, 0), (10, 1 / 3), (6, 0.55))  # its least seconds, with its least share of the shorter recording
MAX_BIT_ERRORS = 0.11  # a low-rate MP3 flips about 4% of the bits, another melody on the same backing 20%
_MAX_BIT_ERRORS_OF_ANCHOR = 0.25
_MIN_ALIKE_SHARE, _MIN_ALIKE_PER_SECOND = 0.6, 0.1  # of the anchors in the overlap
_SLACK_FRAMES, _CODEC_DELAY_FRAMES = 2, 5
_MOST_VOTERS, _MOST_OFFSETS = 256, 4
_MOST_WITH_ONE_KEY = 32  # in a large index, one shared key is often chance
# A copy's bit errors are even. They are averaged over a fifth of the anchors, within these limits, and an anchor
# without a counterpart counts as fairly wrong.
_LEAST_WINDOW, _MOST_WINDOW, _UNPAIRED_ERRORS, _MOST_COUNTED_ERRORS, _MOST_UNEVENNESS = 10, 40, 0.15, 0.3, 0.1
_LONGEST_SILENCE_SECONDS = 10  # a longer end without anchors may be a drone


class Match(NamedTuple):
    """Two recordings that share material."""

    seconds: float  # how much audio the two share
    offset_seconds: float  # where the second begins in the first; negative if it begins earlier
    holds_first: bool = False  # whether nearly all of the first's sound is in the second
    holds_second: bool = False  # and the other way round
    is_copy: bool = False  # one holds the other, which is not just a short excerpt of it

    @property
    def first_is_copy(self) -> bool:
        """Whether the first can be left out in favour of the second."""
        return self.is_copy and self.holds_first

    @property
    def second_is_copy(self) -> bool:
        return self.is_copy and self.holds_second

    def swapped(self) -> "Match":
        return Match(self.seconds, -self.offset_seconds, self.holds_second, self.holds_first, self.is_copy)


def _ranges(starts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Concatenate `range(start, start + count)` for each pair."""
    return np.asarray(np.repeat(starts - np.cumsum(counts) + counts, counts) + np.arange(counts.sum()))


def _likely_offsets(longer: Fingerprint, shorter: Fingerprint) -> list[int]:
    """Let equal keys vote on the frame of `longer` at which `shorter` begins. Return the best few."""
    keys, step = longer.all_keys(), -(-len(shorter.anchors) // _MOST_VOTERS)
    order = np.argsort(keys, axis=None)
    wanted = shorter.all_keys()[::step].ravel()
    starts, ends = (np.searchsorted(keys.ravel(), wanted, side, order) for side in ("left", "right"))
    found = longer.anchors["frame"][order[_ranges(starts, ends - starts)] // keys.shape[1]].astype(np.int64)
    offsets = np.sort(found - shorter.anchors["frame"][::step].repeat(keys.shape[1]).repeat(ends - starts))
    votes = np.searchsorted(offsets, offsets + 1, "right") - np.searchsorted(offsets, offsets - 1)
    best: list[int] = []
    while len(best) < _MOST_OFFSETS and votes.any():
        best.append(int(offsets[votes.argmax()]))
        votes[np.abs(offsets - best[-1]) <= _SLACK_FRAMES] = 0
    return best


def _anchors_between(anchors: np.ndarray, start_frame: float, end_frame: float) -> np.ndarray:
    return np.asarray(anchors[(anchors["frame"] >= start_frame) & (anchors["frame"] <= end_frame)])


def _aligned(longer: Fingerprint, shorter: Fingerprint, offset_frames: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the frame of each anchor in the overlap, and the share of its bits that differ from its counterpart's.

    A pair of anchors has one entry. The share is NaN for an anchor without a counterpart.
    """
    ends = longer.seconds * FRAMES_PER_SECOND, offset_frames + shorter.seconds * FRAMES_PER_SECOND
    # Where only one of the two is cut off, the patches that cross the cut differ.
    start = max(0, offset_frames) + PATCH_FRAMES / 2 * (abs(offset_frames) > _CODEC_DELAY_FRAMES)
    end = min(ends) - PATCH_FRAMES / 2 * (max(ends) - min(ends) > _CODEC_DELAY_FRAMES)
    ours = _anchors_between(longer.anchors, start, end)
    theirs = _anchors_between(shorter.anchors, start - offset_frames, end - offset_frames)
    if not len(ours):
        return np.zeros(0, np.int64), np.zeros(0)
    frames, wanted = ours["frame"].astype(np.int64), theirs["frame"].astype(np.int64) + offset_frames
    nearest = np.searchsorted(frames, wanted - _SLACK_FRAMES).clip(max=len(frames) - 1)
    is_paired = np.abs(frames[nearest] - wanted) <= _SLACK_FRAMES
    errors = np.where(is_paired, np.unpackbits(ours["code"][nearest] ^ theirs["code"], axis=1).mean(axis=1), np.nan)
    alone = np.delete(frames, nearest[is_paired])
    order = np.argsort(both := np.concatenate([wanted, alone]), kind="stable")
    return both[order], np.concatenate([errors, np.full(len(alone), np.nan)])[order]


def _agree(frames: np.ndarray, errors: np.ndarray, seconds: float) -> bool:
    """Say whether two recordings mostly have the same anchors here, with nearly the same codes."""
    alike, paired = frames[errors <= _MAX_BIT_ERRORS_OF_ANCHOR], errors[~np.isnan(errors)]
    needed = max(_MIN_ALIKE_SHARE * (len(errors) + len(paired)) / 2, _MIN_ALIKE_PER_SECOND * seconds)
    return len(alike) >= needed and are_enough(alike) and bool(paired.mean() <= MAX_BIT_ERRORS)


def _is_even(errors: np.ndarray) -> bool:
    """Say whether no passage differs much more than the rest, as one with a solo or from another take does."""
    size = min(len(errors), max(_LEAST_WINDOW, min(_MOST_WINDOW, len(errors) // 5)))
    counted = np.nan_to_num(errors, nan=_UNPAIRED_ERRORS).clip(max=_MOST_COUNTED_ERRORS)
    return bool(np.ptp(np.convolve(counted, np.ones(size) / size, "valid")) <= _MOST_UNEVENNESS)


def _is_held(own: Fingerprint, start_s: float, end_s: float) -> bool:
    """Say whether nearly all of a recording's sound lies between two times. Silence at its ends does not count."""
    first, last = own.anchors["frame"][[0, -1]] / FRAMES_PER_SECOND
    first = min(first, _LONGEST_SILENCE_SECONDS)
    last = max(last, own.seconds - _LONGEST_SILENCE_SECONDS)
    return bool(
        max(0, start_s - first) + max(0, last - end_s) <= min(MOST_UNHELD_SHARE * own.seconds, MOST_UNHELD_SECONDS)
    )


def _shared_passage(frames: np.ndarray, errors: np.ndarray, shorter_seconds: float) -> float:
    """Return the seconds of the passage in which two recordings agree best, or 0 if it is as slight as a jingle."""
    totals = np.concatenate([[0], np.cumsum(np.where(errors <= _MAX_BIT_ERRORS_OF_ANCHOR, 1, -1))])
    if not (end := int(np.argmax(totals - np.minimum.accumulate(totals)))):
        return 0.0
    passage = slice(int(np.argmin(totals[:end])), end)
    seconds = float(np.ptp(frames[passage]) + PATCH_FRAMES) / FRAMES_PER_SECOND
    is_long = any(seconds >= max(least, share * shorter_seconds) for least, share in SHARED_PASSAGES)
    return min(seconds, shorter_seconds) if is_long and _agree(frames[passage], errors[passage], seconds) else 0.0


def compare(first: Fingerprint, second: Fingerprint) -> Match | None:
    """Return a match if the two recordings share most of the shorter one, or a long passage."""
    if not (first and second):
        return None
    if first.seconds < second.seconds:
        match = compare(second, first)
        return match and match.swapped()
    related = None
    for offset_frames in _likely_offsets(first, second):
        offset, (frames, errors) = offset_frames / FRAMES_PER_SECOND, _aligned(first, second, offset_frames)
        seconds = min(first.seconds, offset + second.seconds) - max(0, offset)
        if seconds >= MIN_SHARE_OF_SHORTER * second.seconds and _agree(frames, errors, seconds):
            held = _is_held(first, offset, offset + second.seconds), _is_held(second, -offset, first.seconds - offset)
            if any(held) and _is_even(errors):
                return Match(seconds, offset, *held, all(held) or seconds >= MIN_SHARE_OF_LONGER * first.seconds)
            related = related or Match(seconds, offset)
        elif not related and (seconds := _shared_passage(frames, errors, second.seconds)):
            related = Match(seconds, offset)
    return related


def candidates(owners: Iterable[Id]) -> list[Id]:
    """Choose whom to compare with, given the owner of each row that a lookup found. The likeliest come first."""
    counts = Counter(owners).most_common()
    several = sum(count > 1 for _, count in counts)
    return [owner for owner, _ in counts[: several + _MOST_WITH_ONE_KEY]]


def find(
    fingerprint: Fingerprint, lookup: Callable[[list[int]], Iterable[Id]], load: Callable[[Id], Fingerprint]
) -> list[tuple[Id, Match]]:
    """Search an index. `lookup` yields the owner of each row that has one of the keys, and `load` its fingerprint."""
    owners = candidates(lookup(fingerprint.keys())) if fingerprint else []
    return [(owner, match) for owner in owners if (match := compare(fingerprint, load(owner)))]


class FingerprintIndex:
    """An index in memory. A fingerprint's owner is its position in the sequence."""

    def __init__(self, fingerprints: Sequence[Fingerprint]) -> None:
        self._fingerprints = fingerprints
        own_keys = [np.array(fingerprint.keys(), np.int64) for fingerprint in fingerprints]
        keys = np.concatenate([np.zeros(0, np.int64), *own_keys])
        order = np.argsort(keys, kind="stable")
        self._keys = keys[order]
        self._owners = np.repeat(np.arange(len(own_keys)), [len(own) for own in own_keys])[order]

    def keys(self) -> np.ndarray:
        return self._keys

    def lookup(self, keys: list[int]) -> list[int]:
        starts, ends = (np.searchsorted(self._keys, np.array(keys, np.int64), side) for side in ("left", "right"))
        return list(self._owners[_ranges(starts, (ends - starts).clip(max=MOST_PER_KEY))].tolist())

    def candidates(self, fingerprint: Fingerprint) -> list[int]:
        return candidates(self.lookup(fingerprint.keys())) if fingerprint else []

    def find(self, fingerprint: Fingerprint) -> list[tuple[int, Match]]:
        return find(fingerprint, self.lookup, self._fingerprints.__getitem__)
