"""Acoustic fingerprints: making and caching them, comparing two, and finding a recording's copies among many.

A fingerprint is what stays the same when a recording is re-encoded, resampled, turned down or trimmed. It is a list of
anchors, about three a second. An anchor lies at a peak of the spectral flux, so a trimmed copy has its anchors at the
same places in the music. Its 128-bit code holds the signs of a two-dimensional cosine transform of the log spectrogram
around it. The transform leaves out each band's mean, and with it level and EQ.
"""

import hashlib
import struct
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import soxr
from numpy.lib.stride_tricks import sliding_window_view
from scipy import fft, ndimage, sparse

from mert_plugin.core.files import cache_folder, file_digest, whole_file
from mert_plugin.core.parallel import in_threads

VERSION = 1  # fingerprints are stored in corpora: any change to their values needs a new version
RATE_HZ, WINDOW_SAMPLES, HOP_SAMPLES = 8000, 512, 128
FRAMES_PER_SECOND = RATE_HZ / HOP_SAMPLES
PATCH_FRAMES = 56  # the stretch of the spectrogram that one code describes
CODE_BYTES, KEY_BYTES = 16, 5
MIN_ANCHORS, MIN_SPAN_FRAMES = 3, 56  # less cannot tell a recording from a similar sound
# `margin` says how far the bits of the anchor's first key are from flipping.
ANCHOR = np.dtype([("frame", "<u4"), ("margin", "u1"), ("code", "u1", CODE_BYTES)])

_BANDS, _LOWEST_HZ, _HIGHEST_HZ = 48, 125, 3600
_FLOOR_SHARE, _FLOOR_FRAMES = 0.1, 33  # bands far below the local mean hold mostly a codec's noise
_SILENCE = 1e-6
_FLUX_LAG_FRAMES, _FLUX_SIGMA_FRAMES, _PEAK_RADIUS_FRAMES = 4, 1.5, 9
_MIN_DETAIL_DB, _MIN_DETAIL_SHARE = 0.03, 0.1
_CHUNK_FRAMES, _CONTEXT_FRAMES = 2048, 64
_PADDING = np.zeros(_CONTEXT_FRAMES * HOP_SAMPLES, np.float32)  # at both ends, so that a short clip has enough anchors
_KEY_EVERY_SECONDS, _KEYS_OF_SHORT_CLIPS = 2, 64
_HEADER = struct.Struct("<Bd")  # the version and the seconds
_CACHE_VERSION = 2  # raise it when audio is decoded differently


def _band_weights() -> np.ndarray:
    """Return triangular bands that are evenly spaced in pitch, as [FFT bins, bands]."""
    edges_hz, bins_hz = np.geomspace(_LOWEST_HZ, _HIGHEST_HZ, _BANDS + 2), fft.rfftfreq(WINDOW_SAMPLES, 1 / RATE_HZ)
    half_widths_hz = np.maximum((edges_hz[2:] - edges_hz[:-2]) / 2, bins_hz[1])
    return np.asarray((1 - np.abs(bins_hz[:, None] - edges_hz[1:-1]) / half_widths_hz).clip(0), np.float32)


def _time_basis(shift_frames: float) -> np.ndarray:
    """Return eight tapered cosines that each sum to zero, as [8, patch frames]."""
    time = (np.arange(PATCH_FRAMES) + 0.5 - shift_frames) / PATCH_FRAMES
    taper = np.sin(np.pi * time)
    cosines = np.cos(np.pi * np.arange(1, 9)[:, None] * time) * taper
    return np.asarray((cosines - cosines.sum(axis=1, keepdims=True) * taper / taper.sum()) / PATCH_FRAMES)


_WINDOW = np.hanning(WINDOW_SAMPLES + 1)[:-1].astype(np.float32)
_BAND_WEIGHTS = sparse.csr_array(_band_weights())  # a dense product would wake BLAS's threads in every worker
_BAND_BASIS = np.cos(np.pi * (np.arange(_BANDS)[:, None] + 0.5) / _BANDS * np.arange(2, 34, 2)) / _BANDS
_TIME_BASIS, _TIME_BASIS_SLOPE = _time_basis(0), _time_basis(0.5) - _time_basis(-0.5)


def _are_enough(frames: np.ndarray) -> bool:
    """Say whether anchors at these frames, in order, can identify a recording."""
    return len(frames) >= MIN_ANCHORS and int(frames[-1]) - int(frames[0]) >= MIN_SPAN_FRAMES


@dataclass(frozen=True, eq=False)
class Fingerprint:
    seconds: float
    anchors: np.ndarray  # of the type ANCHOR, in order of time

    def __bool__(self) -> bool:
        """Silence, steady tones, single notes and very short clips have too few anchors to be recognised."""
        return _are_enough(self.anchors["frame"])

    def excerpt(self, start_s: float, end_s: float) -> "Fingerprint":
        """Return the fingerprint of a part of the audio, without the anchors whose patches reach outside it."""
        start, end = round(start_s * FRAMES_PER_SECOND), end_s * FRAMES_PER_SECOND
        limits = start + PATCH_FRAMES // 2 * (start > 0), end - PATCH_FRAMES // 2
        anchors = self.anchors[slice(*np.searchsorted(self.anchors["frame"], limits))].copy()
        anchors["frame"] = anchors["frame"].astype(np.int64) - start
        return Fingerprint(max(0, min(end_s, self.seconds) - start_s), anchors)

    def all_keys(self) -> np.ndarray:
        """Cut each anchor's code into three integers, as [anchors, 3]. A copy has many of them exactly."""
        parts = self.anchors["code"][:, : 3 * KEY_BYTES].reshape(-1, 3, KEY_BYTES).astype(np.int64)
        return np.asarray(parts @ 256 ** np.arange(KEY_BYTES) + np.arange(3) * 256**KEY_BYTES)

    def keys(self) -> list[int]:
        """Return the keys to index and to look up: the most reliable one of every two seconds, and more if short."""
        if not self:
            return []
        best_first = np.argsort(255 - self.anchors["margin"], kind="stable")
        stretches = self.anchors["frame"][best_first] // int(_KEY_EVERY_SECONDS * FRAMES_PER_SECOND)
        ranked = self.all_keys()[best_first].T.ravel()
        regular = ranked[np.unique(stretches, return_index=True)[1]]
        keys = dict.fromkeys([*regular.tolist(), *ranked[:_KEYS_OF_SHORT_CLIPS].tolist()])
        return list(keys)[: max(len(regular), _KEYS_OF_SHORT_CLIPS)]

    def to_bytes(self) -> bytes:
        return _HEADER.pack(VERSION, self.seconds) + self.anchors.tobytes()

    @classmethod
    def from_bytes(cls, data: bytes) -> "Fingerprint":
        if len(data) < _HEADER.size or (len(data) - _HEADER.size) % ANCHOR.itemsize or data[0] != VERSION:
            raise ValueError(f"these bytes are not a fingerprint of version {VERSION}")
        seconds, anchors = _HEADER.unpack_from(data)[1], np.frombuffer(data, ANCHOR, offset=_HEADER.size)
        frames = anchors["frame"].astype(np.int64)
        if not frames.max(initial=0) <= seconds * FRAMES_PER_SECOND < np.inf or (np.diff(frames) < 0).any():
            raise ValueError("the times in this fingerprint are damaged")
        return cls(seconds, anchors)


def _log_spectrogram(samples: np.ndarray) -> np.ndarray:
    """Return decibels as [frames, bands]."""
    spectra = fft.rfft(
        sliding_window_view(np.pad(samples, WINDOW_SAMPLES // 2), WINDOW_SAMPLES)[::HOP_SAMPLES] * _WINDOW
    )
    power = (spectra.real**2 + spectra.imag**2) @ _BAND_WEIGHTS
    floor = _FLOOR_SHARE * ndimage.uniform_filter1d(power.mean(axis=1), _FLOOR_FRAMES).clip(0) + _SILENCE
    return np.asarray(10 * np.log10(power + floor[:, None]))


def _onsets(decibels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the frame of each peak of the flux that has a whole patch around it, and its fraction of a frame."""
    rises = (decibels[_FLUX_LAG_FRAMES:] - decibels[:-_FLUX_LAG_FRAMES]).clip(0).mean(axis=1)
    flux = ndimage.gaussian_filter1d(rises, _FLUX_SIGMA_FRAMES)
    peaks = np.flatnonzero((flux == ndimage.maximum_filter1d(flux, 2 * _PEAK_RADIUS_FRAMES + 1)) & (flux > 0))
    peaks = peaks[(peaks >= PATCH_FRAMES // 2) & (peaks + PATCH_FRAMES // 2 < len(flux))]
    before, at, after = flux[peaks - 1], flux[peaks], flux[peaks + 1]
    return peaks + _FLUX_LAG_FRAMES // 2, (after - before) / (2 * (2 * at - before - after) + 1e-9)


def _anchors(samples: np.ndarray) -> np.ndarray:
    decibels = _log_spectrogram(samples)
    frames, fractions = _onsets(decibels)
    patches = decibels[frames[:, None] + np.arange(PATCH_FRAMES) - PATCH_FRAMES // 2] @ _BAND_BASIS
    values = _TIME_BASIS @ patches + fractions[:, None, None] * (_TIME_BASIS_SLOPE @ patches)
    # One note or stroke is one spectrum times one envelope: a matrix of rank 1, much like that of any similar note.
    strengths = np.linalg.svd(values, compute_uv=False)
    has_detail = strengths[:, 1] > np.maximum(_MIN_DETAIL_DB, _MIN_DETAIL_SHARE * strengths[:, 0])
    values = values[has_detail].reshape(-1, 8 * CODE_BYTES)
    sizes = np.sort(np.abs(values[:, : 8 * KEY_BYTES]), axis=1)
    anchors = np.zeros(len(values), ANCHOR)
    anchors["frame"], anchors["code"] = frames[has_detail], np.packbits(values > 0, axis=1)
    anchors["margin"] = (1000 * sizes[:, :3].mean(axis=1) / np.sqrt(sizes.mean(axis=1) + 1e-9)).clip(0, 255)
    return anchors


class Fingerprinter:
    """Computes a fingerprint from blocks of mono float32 samples. It holds about half a minute of audio at a time."""

    def __init__(self, rate_hz: int) -> None:
        self._rate_hz, self._samples_added = rate_hz, 0
        self._resampler = soxr.ResampleStream(rate_hz, RATE_HZ, 1, quality="LQ")
        self._waiting = _PADDING  # resampled audio; the frame `_first_frame` lies `_CONTEXT_FRAMES` into it
        self._first_frame = 0
        self._anchors: list[np.ndarray] = []

    def add(self, block: np.ndarray) -> None:
        self._samples_added += len(block)
        resampled = self._resampler.resample_chunk(np.ascontiguousarray(block, np.float32))
        self._waiting = np.concatenate([self._waiting, resampled])
        while len(self._waiting) >= (size := (_CHUNK_FRAMES + 2 * _CONTEXT_FRAMES) * HOP_SAMPLES):
            self._analyse(self._waiting[:size])
            self._waiting = self._waiting[_CHUNK_FRAMES * HOP_SAMPLES :]
            self._first_frame += _CHUNK_FRAMES

    def through(self, blocks: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
        """Yield the same blocks, and add each on its way."""
        for block in blocks:
            self.add(block)
            yield block

    def finish(self) -> Fingerprint:
        tail = self._resampler.resample_chunk(np.zeros(0, np.float32), last=True)
        self._analyse(np.concatenate([self._waiting, tail, _PADDING]))
        return Fingerprint(self._samples_added / self._rate_hz, np.concatenate(self._anchors))

    def _analyse(self, samples: np.ndarray) -> None:
        """Keep the anchors of a chunk, except those in the context at either end."""
        anchors, end_frame = _anchors(samples), len(samples) // HOP_SAMPLES - _CONTEXT_FRAMES
        anchors = anchors[(anchors["frame"] >= _CONTEXT_FRAMES) & (anchors["frame"] < end_frame)]
        anchors["frame"] = anchors["frame"] - _CONTEXT_FRAMES + self._first_frame
        self._anchors.append(anchors)


def fingerprint_of(blocks: Iterable[np.ndarray], rate_hz: int) -> Fingerprint:
    printer = Fingerprinter(rate_hz)
    for block in blocks:
        printer.add(block)
    return printer.finish()


class Sound(NamedTuple):
    """What identifies the audio of a file, whatever its format."""

    digest: str  # of the decoded samples
    fingerprint: Fingerprint


class FingerprintCache:
    """The sound of each audio file, by the digest of its bytes. It may be deleted at any time.

    A sound depends on the rate at which the file was decoded. It lies beside the features of audio at that rate.
    """

    def __init__(self, decoded_hz: int = RATE_HZ, root: Path | None = None) -> None:
        self.decoded_hz, self.root = decoded_hz, root or cache_folder() / "features"
        self._folder = self.root / f"{_CACHE_VERSION}-{decoded_hz}" / f"sounds-{VERSION}"

    def get(self, file: str) -> Sound | None:
        """Return None if the entry is missing or damaged."""
        with suppress(OSError, ValueError):
            samples, _, stored = (self._folder / file[:2] / file).read_bytes().partition(b"\n")
            return Sound(samples.decode(), Fingerprint.from_bytes(stored))
        return None

    def add(self, file: str, blocks: Iterable[np.ndarray]) -> Sound:
        """Compute a file's sound from all of its blocks, at `decoded_hz`."""
        samples, printer = hashlib.sha256(), Fingerprinter(self.decoded_hz)
        for block in printer.through(blocks):
            samples.update(np.rint(block.clip(-1, 1) * 32767).astype(np.int16).tobytes())
        sound, path = Sound(samples.hexdigest(), printer.finish()), self._folder / file[:2] / file
        with suppress(OSError):  # a full or read-only cache only costs the next command some time
            path.parent.mkdir(parents=True, exist_ok=True)
            with whole_file(path, sync=False) as out:
                out.write(sound.digest.encode() + b"\n" + sound.fingerprint.to_bytes())
        return sound

    def of_file(self, path: Path) -> tuple[Fingerprint, str]:
        """Return a file's fingerprint, and the digest of its bytes. It is decoded only if the cache lacks it."""
        from mert_plugin.dsp.decoding import decode  # imports FFmpeg, which training does without

        file = file_digest(path)
        sound = self.get(file) or decode(path, self.decoded_hz, lambda blocks: self.add(file, blocks))
        return sound.fingerprint, file


# Comparing two fingerprints.

MIN_SHARE_OF_SHORTER = 2 / 3  # the overlap over which two recordings are compared as wholes
MIN_SHARE_OF_LONGER = 1 / 2  # that a copy covers; less makes an excerpt
MOST_UNHELD_SHARE, MOST_UNHELD_SECONDS = 0.05, 10  # of a recording that another holds nearly all of
SHARED_PASSAGES = ((30, 0), (10, 1 / 3), (6, 0.55))  # its least seconds, with its least share of the shorter recording
MAX_BIT_ERRORS = 0.11  # a low-rate MP3 flips about 4% of the bits, another melody on the same backing 20%
_MAX_BIT_ERRORS_OF_ANCHOR = 0.25
_MIN_ALIKE_SHARE, _MIN_ALIKE_PER_SECOND = 0.6, 0.1  # of the anchors in the overlap
_SLACK_FRAMES, _CODEC_DELAY_FRAMES = 2, 5
_MOST_VOTERS, _MOST_OFFSETS = 256, 4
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
    return len(alike) >= needed and _are_enough(alike) and bool(paired.mean() <= MAX_BIT_ERRORS)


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


# Searching many fingerprints, without comparing all pairs.

MOST_PER_KEY = 64  # a lookup may stop after this many recordings with one key
_MOST_WITH_ONE_KEY = 32  # in a large index, one shared key is often chance

Lookup = Callable[[Sequence[Sequence[int]]], list[list[int]]]


class RecordingIndex:
    """Finds the recordings that share audio with a fingerprint. Only those that share keys with it are compared.

    Each recording has a number. The keys may lie in memory, or in the files of a corpus.
    """

    def __init__(self, lookup: Lookup, load: Callable[[int], Fingerprint | None], threads: int = 1) -> None:
        """For each list of keys, `lookup` gives a recording's number once for each of those keys that it has.

        `load` gives a recording's fingerprint, or None if it is gone. `threads` hide the wait for a remote store.
        """
        self._lookup, self._load, self._threads = lookup, load, threads

    @classmethod
    def in_memory(cls, prints: Sequence[Fingerprint]) -> "RecordingIndex":
        """Index these fingerprints. A recording's number is its position among them."""
        own_keys = [np.array(each.keys(), np.int64) for each in prints]
        keys = np.concatenate([np.zeros(0, np.int64), *own_keys])
        order = np.argsort(keys, kind="stable")
        keys, owners = keys[order], np.repeat(np.arange(len(own_keys)), list(map(len, own_keys)))[order]

        def owners_of(wanted: Sequence[int]) -> list[int]:
            starts, ends = (np.searchsorted(keys, np.array(wanted, np.int64), side) for side in ("left", "right"))
            return list(owners[_ranges(starts, (ends - starts).clip(max=MOST_PER_KEY))].tolist())

        return cls(lambda queries: list(map(owners_of, queries)), prints.__getitem__)

    def candidates(self, prints: Sequence[Fingerprint], own: Sequence[int] = ()) -> list[list[int]]:
        """For each fingerprint, the recordings to compare it with, likeliest first. `own` has one to skip for each."""
        chosen = []
        for position, hits in enumerate(self._lookup([each.keys() for each in prints])):
            counts = Counter(hits)
            if own:
                del counts[own[position]]
            several = sum(count > 1 for count in counts.values())
            chosen.append([number for number, _ in counts.most_common()[: several + _MOST_WITH_ONE_KEY]])
        return chosen

    def find(self, prints: Sequence[Fingerprint], own: Sequence[int] = ()) -> list[list[tuple[int, Match]]]:
        """For each fingerprint, the recordings that share its audio. All are looked up in one pass over the keys."""

        def matches(query: tuple[Fingerprint, list[int]]) -> list[tuple[int, Match]]:
            loaded = ((number, self._load(number)) for number in query[1])
            return [(number, match) for number, other in loaded if other and (match := compare(query[0], other))]

        queries = zip(prints, self.candidates(prints, own))
        return list(in_threads(matches, queries, self._threads) if self._threads > 1 else map(matches, queries))
