"""The probes, and how they are fitted to one source's features and scored on one task.

Inner folds choose the layer and the penalty. The scored rows influence no choice.
"""

import functools
import itertools
import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from scipy import linalg, special
from threadpoolctl import threadpool_limits
from torch import nn

from mert_plugin.core.errors import UserError
from mert_plugin.core.parallel import in_threads
from mert_plugin.core.processes import usable_cores
from mert_plugin.encoders.loading import best_device
from mert_plugin.evaluation.folds import Fold, Folds
from mert_plugin.evaluation.kinds import Classes, Metrics
from mert_plugin.evaluation.sheets import each
from mert_plugin.evaluation.table import Table

SCORING_VERSION = 3  # raise it when features are probed or scored differently

# The probes. Each is fitted to parts of the samples, and gives a network for each penalty, the strongest first.

RIDGES = (10.0, 1.0, 1e-1, 1e-2, 1e-3, 1e-4)  # penalties added to the mean squared error, on standardised features
EPOCHS = (2, 5, 12, 30)  # stopping early is the MLP's penalty
MLP_WIDTH, MLP_DROPOUT, MLP_RATE, MLP_BATCH = 512, 0.2, 1e-3, 64
_LEAST_SINGLE_RIDGE = 1e-2  # from here up, float32 solves well enough to choose a penalty
_CHUNK = 4096  # samples whose products are summed in float32


class Part:
    """Some samples, with the sums that a linear probe needs. The sums of parts add up, so each is computed once."""

    def __init__(self, inputs: np.ndarray, targets: np.ndarray) -> None:
        """`inputs` is float32 [samples, features], and is centred in place."""
        self.mean = inputs.mean(axis=0, dtype=np.float64).astype(np.float32)
        self.centred, self.targets = np.subtract(inputs, self.mean, out=inputs), targets
        self._sums: dict[str, np.ndarray] = {}

    def squares(self) -> np.ndarray:
        return self._sum("squares", lambda x, _: np.einsum("ij,ij->j", x, x))

    def gram(self) -> np.ndarray:
        return self._sum("gram", lambda x, _: x.T @ x)

    def moments(self) -> np.ndarray:
        return self._sum("moments", lambda x, y: x.T @ (y - self.targets.mean(axis=0, dtype=float)).astype(np.float32))

    def _sum(self, name: str, term: Callable[[np.ndarray, np.ndarray], np.ndarray]) -> np.ndarray:
        if name not in self._sums:
            chunks = (slice(start, start + _CHUNK) for start in range(0, len(self), _CHUNK))
            terms = (term(self.centred[chunk], self.targets[chunk]) for chunk in chunks)
            self._sums[name] = functools.reduce(lambda total, each: np.add(total, each, dtype=np.float64), terms)
        return self._sums[name]

    def __len__(self) -> int:
        return len(self.centred)


class Network(NamedTuple):
    """A fitted probe: one linear layer, or two with a ReLU between them."""

    mean: np.ndarray  # of the features, which is subtracted first
    layers: list[tuple[np.ndarray, np.ndarray]]  # a weight [inputs, outputs] and a bias
    has_sigmoid: bool = False


def outputs_of(networks: Sequence[Network], part: Part) -> list[np.ndarray]:
    """Run the networks of one fit. Their first layers share one product."""
    first = np.concatenate([network.layers[0][0] for network in networks], axis=1)
    products = part.centred @ first.astype(np.float32) + ((part.mean - networks[0].mean) @ first).astype(np.float32)
    results = []
    for network, x in zip(networks, np.hsplit(products, len(networks))):
        x = x + network.layers[0][1]
        for weight, bias in network.layers[1:]:
            x = x.clip(0) @ weight + bias
        results.append(special.expit(x) if network.has_sigmoid else x)
    return results


def _statistics(parts: Sequence[Part]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each part's size, the features' mean, and the factors that standardise them. Constant ones get 0."""
    sizes, means = np.array(list(map(len, parts))), np.array([part.mean for part in parts], np.float64)
    mean = sizes @ means / sizes.sum()
    deviation = np.sqrt((sum(part.squares() for part in parts) + sizes @ np.square(means - mean)) / sizes.sum())
    return sizes, mean, 1 / np.where(deviation > 1e-5 * deviation.max(), deviation, np.inf)


def _standardised(parts: Sequence[Part], mean: np.ndarray, factors: np.ndarray) -> np.ndarray:
    shifted = np.concatenate([part.centred + (part.mean - mean).astype(np.float32) for part in parts])
    return np.multiply(shifted, factors.astype(np.float32), out=shifted)


def _solved(matrix: np.ndarray, ridge: float, right: np.ndarray, dtype: type) -> np.ndarray:
    penalised: np.ndarray = matrix.T.astype(dtype)
    penalised[np.diag_indices(len(matrix))] += ridge
    try:
        factor = linalg.cho_factor(penalised, overwrite_a=True, check_finite=False)
    except linalg.LinAlgError:  # the rounding of the sums has outweighed the ridge
        return np.asarray(np.linalg.lstsq(matrix + ridge * np.eye(len(matrix)), right, rcond=1e-7)[0])
    return np.asarray(linalg.cho_solve(factor, right.astype(dtype), check_finite=False))


def linear(parts: Sequence[Part], loss: str, penalty: int | None = None) -> list[Network]:
    """Ridge regression, with targets of 0 and 1 for classes and tags. It is solved for one `penalty`, or for all."""
    sizes, mean, factors = _statistics(parts)
    target_means = np.array([part.targets.mean(axis=0, dtype=np.float64) for part in parts])
    bias, samples = sizes @ target_means / sizes.sum(), None
    if sizes.sum() < len(mean):  # the dual form is smaller
        samples = _standardised(parts, mean, factors).astype(np.float64)
        matrix, right = samples @ samples.T, np.concatenate([part.targets for part in parts]) - bias
    else:
        shifts = np.array([part.mean for part in parts]) - mean
        matrix, right = (shifts.T * sizes) @ shifts, (shifts.T * sizes) @ (target_means - bias)
        for part in parts:
            matrix += part.gram()
            right += part.moments()
        matrix *= factors
        matrix *= factors[:, None]
        right *= factors[:, None]
    networks = []
    for ridge in RIDGES if penalty is None else [RIDGES[penalty]]:
        dtype = np.float32 if penalty is None and ridge >= _LEAST_SINGLE_RIDGE else np.float64
        solution = _solved(matrix, ridge * sizes.sum(), right, dtype)
        weight = solution if samples is None else samples.T @ solution
        networks.append(Network(mean, [(factors[:, None] * weight, bias)]))
    return networks


def mlp(parts: Sequence[Part], loss: str, penalty: int | None = None) -> list[Network]:
    """The probe of the MARBLE benchmark: one hidden layer, with dropout."""
    (_, mean, factors), targets = _statistics(parts), np.concatenate([part.targets for part in parts])
    device, networks, epochs = best_device(), [], EPOCHS if penalty is None else [EPOCHS[penalty]]
    shift, scale = (targets.mean(axis=0), targets.std(axis=0) + 1e-12) if loss == "numbers" else (0.0, 1.0)
    x, y = (
        torch.tensor(a, dtype=torch.float32, device=device)
        for a in (_standardised(parts, mean, factors), (targets - shift) / scale)
    )
    criteria: dict[str, Any] = {
        "choice": F.cross_entropy,
        "flags": F.binary_cross_entropy_with_logits,
        "numbers": F.mse_loss,
    }
    with torch.random.fork_rng([device] if device.type == "cuda" else []), torch.enable_grad():
        torch.manual_seed(0)
        hidden = (nn.Linear(x.shape[1], MLP_WIDTH), nn.ReLU(), nn.Dropout(MLP_DROPOUT))
        network = nn.Sequential(*hidden, nn.Linear(MLP_WIDTH, y.shape[1])).to(device)
        optimizer = torch.optim.Adam(network.parameters(), MLP_RATE, fused=True)
        for epoch in range(1, epochs[-1] + 1):
            for rows in torch.randperm(len(x), device=device).split(MLP_BATCH):
                optimizer.zero_grad()
                criteria[loss](network(x[rows]), y[rows]).backward()
                optimizer.step()
            if epoch in epochs:
                first, offset, last, bias = (each.numpy(force=True).copy() for each in network.parameters())
                layers = [(factors[:, None] * first.T, offset), (last.T * scale, bias * scale + shift)]
                networks.append(Network(mean, layers, loss == "flags"))
    return networks


PROBES_BY_NAME: dict[str, Callable[..., list[Network]]] = {"linear": linear, "mlp": mlp}


# Scoring.

MOST_FITTED = 100_000  # samples; a larger training set is thinned at random
_MOST_BYTES = 2 << 30  # for all the layers that are probed at once
_AVERAGED = ("score", "extras", "layers", "resampled", "robustness")

Interval = tuple[float, float] | tuple[None, None]


@dataclass(frozen=True)
class ProbeResult:
    score: float
    extras: dict[str, float]
    layers: list[float]  # the score of each layer
    layer: int  # the layer that most folds chose
    predictions: list[str]  # for the scored rows
    resampled: list[float]  # the score on each of the task's bootstrap resamples
    robustness: dict[str, dict[str, Any]] = field(default_factory=dict)  # the figures under each change
    penalty: int = 0  # the one that most folds chose for that layer
    seeds: dict[str, float] = field(default_factory=dict)  # of a mean over runs: the score of each

    @property
    def interval(self) -> Interval:
        return interval(self.resampled, self.score)


def interval(resampled: Sequence[float] | np.ndarray, value: float) -> Interval:
    """Return the 95% bootstrap interval, widened if need be to contain `value`. Without resamples it has no ends."""
    if not len(resampled):
        return None, None
    low, high = np.nanquantile([*resampled, value], [0.025, 0.975])
    return min(float(low), value), max(float(high), value)


def mean_over_seeds(results: Mapping[str, ProbeResult]) -> ProbeResult:
    """Average the results of runs, by their names. The predictions are those of the first."""
    first, *others = each_run = list(results.values())
    if not others:
        return first

    def mean(values: Iterable[Any]) -> Any:
        if isinstance((values := list(values))[0], dict):
            return {key: mean(value[key] for value in values) for key in values[0]}
        return None if values[0] is None else np.mean(values, axis=0).tolist()

    means = {name: mean(getattr(run, name) for run in each_run) for name in _AVERAGED}
    layer, seeds = statistics.mode(run.layer for run in each_run), {name: run.score for name, run in results.items()}
    return replace(first, **means, layer=layer, seeds=seeds)


def transposed_copies(table: Table) -> list[tuple[int, int]]:
    """List the row and the semitones of each transposed copy that a probe may be fitted to."""
    rows = (row for row, part in enumerate(table.parts) if part != "test")
    return [(row, semitones) for row in rows for semitones in table.kind.transpositions(row)]


class _Division(NamedTuple):
    """The samples of one outer fold, in groups. Each group is a list of parts, which are known by their numbers."""

    groups: list[list[int]]
    fitted: int  # how many groups, from the first, a probe is fitted to
    held_out: list[int]  # the group that each inner fold scores; it is fitted to the others

    def parts(self, made: Mapping[int, Part], without: int = -1) -> list[Part]:
        places = [place for place in range(self.fitted) if place != without] or [without]
        return [made[number] for place in places for number in self.groups[place]]


class _Choice(NamedTuple):
    """The best penalty for one layer in one outer fold."""

    selection_score: float
    penalty: int
    outputs: dict[int, np.ndarray]  # by clip


class Scorer:
    """Its features are those of a list of clips: the table's rows, the scored rows under each change, and then the
    `transposed_copies`. A copy is used for fitting and selection wherever its row is, and is never scored.
    """

    def __init__(
        self, table: Table, folds: Folds, samples: Sequence[int], tick: Callable[[], None], changes: Sequence[str] = ()
    ) -> None:
        """`samples` says how many samples each clip has. `tick` is called often, and may raise."""
        self._kind, self._folds, self._probe, self._tick = table.kind, folds, PROBES_BY_NAME[table.task.probe], tick
        self._path, self._ends, rows = table.task.table, np.cumsum([0, *samples]), len(table.audio)
        copies, first_copy = transposed_copies(table), rows + len(changes) * len(folds.scored)
        own = each(lambda row: table.kind.targets(row, samples[row]), range(rows))
        unlabelled = np.full((sum(samples[rows:first_copy]), own[0].shape[1]), np.nan, own[0].dtype)
        moved = [table.kind.transpositions(row)[semitones] for row, semitones in copies]
        self._targets = np.concatenate([*own, unlabelled, *moved])
        self._first_copy, self._copied_rows = first_copy, np.array([row for row, _ in copies], int)
        self._is_labelled = ~np.isnan(self._targets[:, 0])
        self._changed_clips = dict(zip(changes, np.arange(rows, first_copy).reshape(-1, len(folds.scored))))

    def _samples(self, clips: np.ndarray) -> np.ndarray:
        return np.concatenate([np.arange(self._ends[clip], self._ends[clip + 1]) for clip in clips])

    def _labelled_samples(self, rows: np.ndarray) -> np.ndarray:
        """Return the samples of some rows that a probe can be fitted or selected on."""
        copies = self._first_copy + np.flatnonzero(np.isin(self._copied_rows, rows))
        samples = self._samples(np.concatenate([rows, copies]))
        samples = samples[self._is_labelled[samples]]
        if len(samples) > MOST_FITTED:
            return np.sort(np.random.default_rng(0).choice(samples, MOST_FITTED, replace=False))
        return samples

    def _part(self, layer: np.ndarray, samples: np.ndarray) -> Part:
        """Give each sample its features, with those of its neighbours in the clip if the kind uses context."""
        clips, reach = np.searchsorted(self._ends, samples, side="right"), self._kind.context
        first, last = self._ends[clips - 1, None], self._ends[clips, None] - 1
        near = np.clip(samples[:, None] + np.arange(-reach, reach + 1), first, last)
        inputs = layer.take(near, axis=0).reshape(len(samples), -1).astype(np.float32, copy=False)
        return Part(inputs, self._targets[samples])

    def _groups(self, fit: np.ndarray, inner: list[Fold]) -> tuple[list[np.ndarray], int, list[int]]:
        """Group the samples of the rows `fit` by their inner fold. The result is as in `_Division`."""
        samples = self._labelled_samples(fit)
        if len(inner) == 1 and np.array_equal(inner[0][0], fit):  # the table has its own validation rows
            valid = self._labelled_samples(inner[0][1])
            return ([samples, valid], 1, [1]) if len(valid) else ([samples], 1, [0])
        rows = np.concatenate([np.arange(self._first_copy), self._copied_rows])
        rows = rows[np.searchsorted(self._ends, samples, side="right") - 1]
        held_out = [own for _, scored in inner if len(own := samples[np.isin(rows, scored)])]
        rest = [own] if len(own := np.setdiff1d(samples, np.concatenate(held_out))) else []
        return [*held_out, *rest], len(held_out) + len(rest), list(range(len(held_out)))

    def _divided(
        self, folds: Iterable[tuple[np.ndarray, list[Fold]]], width: int
    ) -> tuple[list[np.ndarray], list[_Division]]:
        """Return the samples of each part, and a division for each outer fold's rows and inner folds.

        Samples that lie together in every fold form a part that all folds share, unless such parts are so small that
        adding up their sums would cost more than computing each fold's own.
        """
        grouped, kinds = [self._groups(*fold) for fold in folds], np.zeros(len(self._targets), int)
        for groups, _, _ in grouped:
            kinds *= len(groups) + 1
            for place, samples in enumerate(groups, start=1):
                kinds[samples] += place
            kinds = np.unique(kinds, return_inverse=True)[1]
        if (kinds.max() + 1) * width * (2 * self._kind.context + 1) <= min(len(kinds), MOST_FITTED):
            shared = [np.flatnonzero(kinds == kind) for kind in range(kinds.max() + 1)]
            return shared, [
                _Division([np.unique(kinds[g]).tolist() for g in groups], n, held) for groups, n, held in grouped
            ]
        numbers = itertools.count()
        divisions = [_Division([[next(numbers)] for _ in groups], n, held) for groups, n, held in grouped]
        return [samples for groups, _, _ in grouped for samples in groups], divisions

    def _made(
        self, layer: np.ndarray, parts: list[np.ndarray], division: _Division, earlier: Mapping[int, Part]
    ) -> dict[int, Part]:
        numbers = itertools.chain.from_iterable(division.groups)
        return {number: earlier.get(number) or self._part(layer, parts[number]) for number in numbers}

    def _held_out(self, made: Mapping[int, Part], division: _Division) -> tuple[np.ndarray, list[np.ndarray]]:
        """Cross-validate on the inner folds. Return their targets, and the outputs under each penalty."""
        outputs, targets = [], []
        for held in division.held_out:
            self._tick()
            networks = self._probe(division.parts(made, without=held), self._kind.loss)
            outputs += [outputs_of(networks, made[number]) for number in division.groups[held]]
            targets += [made[number].targets for number in division.groups[held]]
        return np.concatenate(targets), [np.concatenate(each) for each in zip(*outputs)]

    def _predict(self, layer: np.ndarray, network: Network, rows: np.ndarray) -> dict[int, np.ndarray]:
        """Return a probe's outputs for a fold's test rows, clean and changed."""
        positions = np.searchsorted(self._folds.scored, rows)
        clips = np.concatenate([rows, *(changed[positions] for changed in self._changed_clips.values())])
        (outputs,) = outputs_of([network], self._part(layer, self._samples(clips)))
        return dict(zip(clips.tolist(), np.split(outputs, np.cumsum(np.diff(self._ends)[clips])[:-1])))

    def final(self, layer: np.ndarray, penalty: int) -> tuple[Network, np.ndarray, np.ndarray]:
        """Fit the probe to be kept: to the table's training rows, or to all rows if it was cross-validated.

        Also return the targets and the outputs of held-out samples, from which its confidence can be judged.
        """
        outer = self._folds.outer
        fit, inner = (outer[0][0], self._folds.inner[0]) if len(outer) == 1 else (self._folds.scored, outer)
        parts, (division,) = self._divided([(fit, inner)], layer.shape[1])
        targets, outputs = self._held_out(made := self._made(layer, parts, division, {}), division)
        return self._probe(division.parts(made), self._kind.loss, penalty)[0], targets, outputs[penalty]

    def _of_layer(self, parts: list[np.ndarray], divisions: list[_Division], layer: np.ndarray) -> list[_Choice]:
        """Return each outer fold's choice."""
        choices, made = [], dict[int, Part]()
        is_shared = len(parts) != sum(len(group) for division in divisions for group in division.groups)
        for (_, rows), division in zip(self._folds.outer, divisions):
            made = made if is_shared else {}
            made |= self._made(layer, parts, division, made)
            targets, held_out = self._held_out(made, division)
            by_penalty = np.nan_to_num([self._kind.selection_score(targets, each) for each in held_out])
            (network,) = self._probe(division.parts(made), self._kind.loss, penalty := int(by_penalty.argmax()))
            choices.append(_Choice(by_penalty.max(), penalty, self._predict(layer, network, rows)))
        return choices

    def _threads(self, width: int) -> int:
        """How many layers to probe at once. The MLP draws from torch's one generator, so it takes them in turn."""
        features = width * (2 * self._kind.context + 1)
        layer_bytes = features * (8 * min(len(self._targets), 2 * MOST_FITTED) + 64 * features)
        return max(1, min(usable_cores(), _MOST_BYTES // layer_bytes)) if self._probe is linear else 1

    def _measure(self, outputs: Mapping[int, np.ndarray], clips: np.ndarray) -> Metrics:
        return self._kind.measure(self._folds.scored.tolist(), [outputs[clip] for clip in clips])

    def result(self, layers: Iterable[np.ndarray], resamples: Sequence[np.ndarray]) -> ProbeResult:
        """Choose a layer and a penalty for each fold, and score them. Each of `layers` is [samples, width]."""
        folds, ones, scores = self._folds, np.ones(len(self._folds.scored)), []
        width = (first := next(layers := iter(layers))).shape[1]
        parts, divisions = self._divided(zip((fit for fit, _ in folds.outer), folds.inner), width)
        best, threads = [(0, _Choice(-np.inf, 0, {}))] * len(folds.outer), self._threads(width)
        each_layer = functools.partial(self._of_layer, parts, divisions), itertools.chain([first], layers)
        is_small = len(self._targets) < 5000  # on small matrices, the threads of BLAS contend
        with threadpool_limits(1 if is_small else max(1, usable_cores() // threads), "blas"):
            results = in_threads(*each_layer, threads, ahead=2) if threads > 1 else map(*each_layer)
            for number, choices in enumerate(results):
                outputs = {clip: values for choice in choices for clip, values in choice.outputs.items()}
                scores.append(self._measure(outputs, folds.scored).score(ones))
                best = [
                    max(old, (number, new), key=lambda pair: pair[1].selection_score) for old, new in zip(best, choices)
                ]
        outputs = {clip: values for _, choice in best for clip, values in choice.outputs.items()}
        clean = self._measure(outputs, folds.scored)
        if not np.isfinite(score := clean.score(ones)):
            raise UserError(f"The scored rows of {self._path} all have the same target. Add rows that differ.")
        chosen = statistics.mode(number for number, _ in best)
        penalty = statistics.mode(choice.penalty for number, choice in best if number == chosen)
        resampled = list(map(clean.score, resamples))
        result = ProbeResult(score, clean.extras, scores, chosen, clean.predictions, resampled, penalty=penalty)
        for change, clips in self._changed_clips.items():
            result.robustness[change] = self._against_clean(self._measure(outputs, clips), result, resamples)
        return result

    def _against_clean(self, changed: Metrics, clean: ProbeResult, resamples: Sequence[np.ndarray]) -> dict[str, Any]:
        score = changed.score(np.ones(len(self._folds.scored)))
        differences = np.subtract(list(map(changed.score, resamples)), clean.resampled)
        low, high = interval(differences, difference := score - clean.score)
        figures = {"score": score, "difference": difference, "difference_low": low, "difference_high": high}
        if isinstance(self._kind, Classes):
            figures["changed_answers"] = float(np.mean(np.not_equal(changed.predictions, clean.predictions)))
        return figures
