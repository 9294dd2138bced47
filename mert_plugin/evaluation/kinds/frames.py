"""The kinds of task whose labels lie in time: beats and segments."""

import itertools
import logging
import warnings
from collections import Counter
from collections.abc import Sequence

import mir_eval
import numpy as np

from mert_plugin.errors import UserError, listed
from mert_plugin.evaluation.kinds.base import Kind, Labels, Metrics, mean_of
from mert_plugin.music.beats import track_beats
from mert_plugin.music.chords import UNKNOWN, are_chords, chord_names, is_chord
from mert_plugin.music.segments import Segment, as_segments
from mert_plugin.tables import cells as read
from mert_plugin.tables.sheet import Cell

logger = logging.getLogger(__name__)

_BEAT_SPREAD_SECONDS = 0.08  # a probe's target falls to 0 this far from a beat
_CHORD_COMPARISONS = {"root": mir_eval.chord.root, "majmin": mir_eval.chord.majmin, "sevenths": mir_eval.chord.sevenths}


def _f_measure(true: np.ndarray, predicted: np.ndarray) -> float:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # about a track in which no beat is found, which scores 0
        return float(mir_eval.beat.f_measure(true, predicted))


class Beats(Kind):
    name, metric, loss, rate_hz, context = "beats", "F-measure", "flags", 25, 1

    def __init__(self, labels: Labels) -> None:
        (column,) = labels.columns.values()
        self.outputs, self._cells, self.beats = ["beat"], column, [beats.times for beats in labels.annotations]
        self.downbeats = [beats.downbeats for beats in labels.annotations]
        self.texts = [" ".join(f"{time:.3f}" for time in times) for times in self.beats]

    @property
    def truth(self) -> object:
        return self.texts, [None if times is None else times.tolist() for times in self.downbeats]

    def targets(self, row: int, samples: int) -> np.ndarray:
        _refuse_later(self._cells[row], beats := self.beats[row], samples / self.rate_hz)
        times = (np.arange(samples) + 0.5) / self.rate_hz
        later = np.searchsorted(beats, times)
        distances = np.abs(times - beats[np.clip([later - 1, later], 0, len(beats) - 1)]).min(axis=0)
        return (1 - distances / _BEAT_SPREAD_SECONDS).clip(0)[:, None].astype(np.float32)

    def selection_score(self, targets: np.ndarray, outputs: np.ndarray) -> float:
        return -float(np.square(targets - outputs).mean())

    def measure(self, rows: Sequence[int], outputs: Sequence[np.ndarray]) -> Metrics:
        # A probe's output is seldom far below its mean, where the tracker expects probabilities near 0.
        curves = ((output[:, 0] - np.quantile(output, 0.25)).clip(0) for output in outputs)
        return self.measure_beats(rows, [(track_beats(curve, self.rate_hz) + 0.5) / self.rate_hz for curve in curves])

    def measure_beats(
        self, rows: Sequence[int], beats: Sequence[np.ndarray], downbeats: Sequence[np.ndarray | None] = ()
    ) -> Metrics:
        """Score the times of each row's beats, and of its downbeats where both sides have them."""
        pairs = ((self.downbeats[row], times) for row, times in zip(rows, downbeats))
        bars = [_f_measure(true, times) for true, times in pairs if true is not None and times is not None]
        return Metrics(
            mean_of([_f_measure(self.beats[row], times) for row, times in zip(rows, beats)]),
            [" ".join(f"{time:.3f}" for time in times) for times in beats],
            {"downbeat_f_measure": float(np.mean(bars))} if bars else {},
        )


class Segments(Kind):
    name, metric, rate_hz = "segments", "accuracy over time", 5

    def __init__(self, labels: Labels) -> None:
        (column,) = labels.columns.values()
        self._cells, self.texts = column, [cell.text for cell in column]
        given = list(dict.fromkeys(label for row in labels.annotations for label in row.labels))
        self.are_chords = are_chords(given)
        names = chord_names(given) if self.are_chords else dict(zip(given, read.names(given, labels.where)))
        self.outputs = sorted(set(names.values()) - ({UNKNOWN} if self.are_chords else set()))
        if self.are_chords and (others := [name for name in self.outputs if not is_chord(name)]):
            logger.warning(
                "%s: these labels are not understood as chords, so they are compared as text and are not learnt from "
                "transposed audio: %s. Write them in Harte's syntax, such as C:7(b9).",
                *(labels.where, listed(others, 8)),
            )
        places = {name: place for place, name in enumerate(self.outputs)}
        self.spans = [row.times for row in labels.annotations]
        self.labels = [np.array([places.get(names[label], -1) for label in row.labels]) for row in labels.annotations]
        if len(self.outputs) < 2:
            raise UserError(f"The files in {labels.where} have fewer than two labels. Choose another target.")

    @property
    def truth(self) -> object:
        return self.outputs, [array.tolist() for array in (*self.spans, *self.labels)]

    def _labels_at(self, row: int, times: np.ndarray) -> np.ndarray:
        """Return the index of the label at each time, or -1 where there is none."""
        return np.array(mir_eval.util.interpolate_intervals(self.spans[row], self.labels[row], times, -1))

    def targets(self, row: int, samples: int) -> np.ndarray:
        _refuse_later(self._cells[row], self.spans[row][:, 0], samples / self.rate_hz)
        labels = self._labels_at(row, (np.arange(samples) + 0.5) / self.rate_hz)[:, None]
        return np.where(labels < 0, np.nan, labels == np.arange(len(self.outputs))).astype(np.float32)

    def measure(self, rows: Sequence[int], outputs: Sequence[np.ndarray]) -> Metrics:
        def segments(output: np.ndarray) -> list[Segment]:
            times = (np.arange(len(output)) + 0.5) / self.rate_hz
            return as_segments(output.argmax(axis=1), self.outputs, times, len(output) / self.rate_hz)

        return self.measure_segments(rows, list(map(segments, outputs)))

    def measure_segments(self, rows: Sequence[int], predicted: Sequence[Sequence[Segment]]) -> Metrics:
        """Score each row's segments, which cover its audio."""
        scores, seconds, confusions = [], [], Counter[tuple[str, str]]()
        for row, segments in zip(rows, predicted):
            ends = np.array([segment.end for segment in segments])
            edges = np.union1d([0, *ends], self.spans[row].clip(max=ends[-1]))  # nothing changes between two of them
            middles, own = (edges[:-1] + edges[1:]) / 2, Counter[tuple[str, str]]()
            for true, place, length in zip(self._labels_at(row, middles), ends.searchsorted(middles), np.diff(edges)):
                if true >= 0:
                    own[self.outputs[true], segments[place].label] += length
            seconds.append(total := sum(own.values()))
            scores.append(sum(length for (true, guess), length in own.items() if true == guess) / (total or 1))
            confusions.update(own)
        texts = [";".join(f"{segment.start:g} {segment.label}" for segment in segments) for segments in predicted]
        return Metrics(mean_of(scores, seconds), texts, _chord_scores(confusions) if self.are_chords else {})


def _chord_scores(confusions: Counter[tuple[str, str]]) -> dict[str, float]:
    """Return MIREX's coarser scores, given the seconds for which each true label met each predicted one."""
    pairs = [(true, guess if is_chord(guess) else UNKNOWN) for true, guess in confusions]
    kept = [is_chord(true) for true, _ in pairs]
    if not any(kept):
        return {}
    (true, guessed), seconds = zip(*itertools.compress(pairs, kept)), np.array(list(confusions.values()))[kept]
    results = {name: compare(true, guessed) for name, compare in _CHORD_COMPARISONS.items()}
    return {
        f"chord_{name}": float(np.average(hits[hits >= 0], weights=seconds[hits >= 0]))
        for name, hits in results.items()
        if (hits >= 0).any()
    }


def _refuse_later(cell: Cell, times: np.ndarray, seconds: float) -> None:
    if np.sum(times > seconds + 1) > len(times) / 10:
        raise cell.error(
            f"its times reach {times[-1]:g} s, but its audio has {seconds:.1f} s. Check that they belong together."
        )
