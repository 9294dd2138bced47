"""From a model's scores to music: keys, segments and beats."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from scipy import ndimage, special

# The names of the 24 keys.

NOTES = ("C", "C#", "D", "Eb", "E", "F", "F#", "G", "Ab", "A", "Bb", "B")
KEYS = [f"{note} {mode}" for mode in ("major", "minor") for note in NOTES]


def transposed_key(key: str, semitones: int) -> str:
    note, mode = key.split()
    return f"{NOTES[(NOTES.index(note) + semitones) % 12]} {mode}"


# From a score for each label at each step to segments, smoothed over time.


class Segment(NamedTuple):
    start: float  # in seconds
    end: float
    label: str


def smoothed(probabilities: np.ndarray, segment_steps: float) -> np.ndarray:
    """Return the label of each step on the best path through `probabilities` [steps, labels], by Viterbi's algorithm.

    `segment_steps` is the usual length of a segment. A model's errors last for many steps, so they are not independent
    evidence: a change of label costs as much as a fifth of a usual segment at odds of 1 to e.
    """
    scores, cost = np.log(probabilities.clip(1e-4)), segment_steps / 5
    stays, leaders, totals = np.empty(scores.shape, bool), np.empty(len(scores), int), np.zeros(scores.shape[1])
    for step, own in enumerate(scores):
        leaders[step] = totals.argmax()
        changing = totals[leaders[step]] - cost
        stays[step], totals = totals >= changing, np.maximum(totals, changing) + own
    path, label = np.empty(len(scores), int), totals.argmax()
    for step in reversed(range(len(scores))):
        path[step] = label
        label = label if stays[step, label] else leaders[step]
    return path


def as_segments(path: np.ndarray, names: Sequence[str], times: np.ndarray, seconds: float) -> list[Segment]:
    """Join the steps of `path`, whose middles are at `times`, into segments that cover a track of `seconds`."""
    changes = np.flatnonzero(np.diff(path)) + 1
    edges = [0.0, *((times[changes - 1] + times[changes]) / 2).tolist(), seconds]
    return [Segment(start, end, names[path[step]]) for start, end, step in zip(edges, edges[1:], [0, *changes])]


# A beat tracker. From the probability of a beat at each step, it finds beats whose tempo changes slowly.

SLOWEST_BPM, FASTEST_BPM = 40, 240
METERS = (2, 3, 4)  # beats in a bar, where no annotations say
_LEAST_METER_SHARE, _MOST_BAR_BEATS = 0.05, 32
_USUAL_BPM = 115
_TEMPO_CHANGE_COST = 60.0  # times the logarithm of the ratio of two successive intervals
_UNUSUAL_TEMPO_COST = 0.7  # for each second, times the squared distance from the usual tempo in octaves
_BEAT_SHARE = 0.35  # a step that reaches this share of the usual peak speaks neither for a beat nor against one
_FLOOR_SHARE = 0.08  # of the usual peak; it limits what a beat without any evidence costs
_HEARD_SHARE = 0.15  # of the usual peak; below it there is no sign of a beat
_PAUSE_SECONDS = 4.0  # a shorter pause is filled with beats
_JITTER_SECONDS = 0.02  # a peak counts in full this far from a beat
_PEAK_REACH_SECONDS = 0.04
_LEAST_RATE_HZ = 50  # of the steps on which the tempo is followed
_BAR_CHANGE_COST = 6.0


def _best_steps(rewards: np.ndarray, rate_hz: float) -> np.ndarray:
    """Find the steps with the largest sum of `rewards`, less the costs of their tempo, by dynamic programming.

    A state is a beat's step together with the interval that led to it.
    """
    periods = np.arange(math.ceil(60 * rate_hz / FASTEST_BPM), round(60 * rate_hz / SLOWEST_BPM) + 1)
    shortest, longest, places = periods[0], periods[-1], np.arange(len(periods))
    # Beats lie between steps, so even a steady tempo has intervals that differ by one step.
    differences = (np.abs(periods[:, None] - periods) - 0.9).clip(0)
    changes = _TEMPO_CHANGE_COST * 2 * differences / (periods[:, None] + periods)
    octaves = np.abs(np.log2(periods * _USUAL_BPM / (60 * rate_hz))).clip(max=1.1)  # so that the slowest can still win
    unusual = _UNUSUAL_TEMPO_COST * octaves**2 / rate_hz  # for each step
    # The path begins before the track and ends after it, where there is no evidence.
    padded = np.pad(rewards, longest)
    totals, choices = np.zeros((len(padded), len(periods))), np.zeros((len(padded), len(periods)), np.int16)
    totals[:longest] = np.arange(longest, 0, -1)[:, None] * unusual
    for first in range(longest, len(padded), shortest):  # no beat of a block can follow another of the same block
        steps = np.arange(first, min(first + shortest, len(padded)))
        options = totals.take(steps[:, None] - periods, axis=0)
        options -= changes
        choices[steps] = best = options.argmax(axis=2)
        totals[steps] = options[steps[:, None] - first, places, best] + padded[steps, None] - periods * unusual
    ends = totals[-longest:] + np.arange(longest)[:, None] * unusual
    offset, place = np.unravel_index(
        np.where(np.arange(longest)[:, None] < periods, ends, -np.inf).argmax(), ends.shape
    )
    step, found = len(padded) - longest + int(offset), []
    while step >= longest:
        found.append(step - longest)
        step, place = step - periods[place], places[choices[step, place]]
    return np.array([step for step in reversed(found) if step < len(rewards)], int)


def _tops(values: np.ndarray, steps: np.ndarray) -> np.ndarray:
    """Place each peak between steps, at the top of a parabola through its step and the two neighbours."""
    before, own, after = (np.pad(values, 1, "edge")[steps + shift] for shift in range(3))
    curvature = np.minimum(before - 2 * own + after, -1e-9)
    return (steps + ((before - after) / (2 * curvature)).clip(-0.5, 0.5)).clip(0, len(values) - 1)


def _track_stretch(shares: np.ndarray, rate_hz: float) -> np.ndarray:
    """Track a stretch without long pauses. `shares` are its probabilities as shares of the usual peak."""
    finer = math.ceil(_LEAST_RATE_HZ / rate_hz)
    curve = np.interp(np.arange(finer * (len(shares) - 1) + 1) / finer, np.arange(len(shares)), shares)
    curve = ndimage.maximum_filter1d(curve, 2 * round(_JITTER_SECONDS * finer * rate_hz) + 1)
    path = _best_steps(np.log((curve + _FLOOR_SHARE) / (_BEAT_SHARE + _FLOOR_SHARE)), finer * rate_hz) / finer
    # For a steady tempo's sake, the path may pass just beside a peak.
    reach = max(1, round(_PEAK_REACH_SECONDS * rate_hz))
    near = (np.rint(path).astype(int)[:, None] + sorted(range(-reach, reach + 1), key=abs)).clip(0, len(shares) - 1)
    steps = near[np.arange(len(path)), shares[near].argmax(axis=1)]
    is_heard = shares[steps] > _HEARD_SHARE
    is_inside = np.maximum.accumulate(is_heard) & np.maximum.accumulate(is_heard[::-1])[::-1]
    return np.where(is_heard, _tops(shares, steps), path)[is_inside]


def track_beats(probabilities: np.ndarray, rate_hz: float) -> np.ndarray:
    """Return the place of each beat, in steps with a fraction. A long pause gets none, and the tempo restarts there."""
    if len(probabilities := probabilities.clip(0, 1)) < 3:
        return np.zeros(0)
    peaks = ndimage.maximum_filter1d(probabilities, max(1, round(rate_hz)))
    usual = float(np.quantile(peaks[peaks >= 0.1 * peaks.max()], 0.6))  # silence has no say
    if usual <= 1.05 * probabilities.mean():
        return np.zeros(0)
    shares = probabilities / usual
    is_active = ndimage.maximum_filter1d(shares, max(1, round(_PAUSE_SECONDS * rate_hz))) > _HEARD_SHARE
    stretches = (stretch for (stretch,) in ndimage.find_objects(ndimage.label(is_active)[0]))
    return np.concatenate([stretch.start + _track_stretch(shares[stretch], rate_hz) for stretch in stretches])


def meters_of(tracks: Iterable[tuple[np.ndarray, np.ndarray]]) -> list[int]:
    """Return the bar lengths that rule a track or are common overall, given each track's beats and downbeats."""
    bars, ruling = Counter[int](), set[int]()
    for beats, downbeats in tracks:
        lengths = np.diff(np.searchsorted((beats[1:] + beats[:-1]) / 2, downbeats))
        own = Counter(lengths[(lengths > 0) & (lengths <= _MOST_BAR_BEATS)].tolist())
        bars, ruling = bars + own, ruling | {length for length, _ in own.most_common(1)}
    return sorted(ruling | {n for n, count in bars.items() if count >= _LEAST_METER_SHARE * bars.total()}) or [*METERS]


def find_downbeats(probabilities: np.ndarray, meters: Sequence[int] = METERS) -> np.ndarray:
    """Tell which beats begin a bar, given the probability of that for each. Bars keep their length where they can."""
    states = [(meter, count) for meter in meters for count in range(meter)]
    begins = np.array([count == 0 for _, count in states])
    follows = np.array([[now == (meter, (count + 1) % meter) for meter, count in states] for now in states])
    moves = np.where(follows, 0, np.where(begins[:, None], -_BAR_CHANGE_COST, -np.inf))
    totals, choices = np.zeros(len(states)), []
    for odds in special.logit(probabilities.clip(1e-3, 1 - 1e-3)):
        choices.append((options := totals + moves).argmax(axis=1))
        totals = options.max(axis=1) + odds * begins
    state, path = totals.argmax(), []
    for choice in reversed(choices):
        path.append(state)
        state = choice[state]
    return begins[np.array(path[::-1], int)]


def tempo_bpm(times: np.ndarray) -> float | None:
    """Return the tempo that most of the beats at `times` have, or None if there are too few."""
    if len(times) < 2:
        return None
    intervals = np.diff(times)
    usual = np.quantile(intervals, 0.5, method="nearest")
    return float(60 / intervals[np.abs(intervals - usual) <= 0.1 * usual].mean())
