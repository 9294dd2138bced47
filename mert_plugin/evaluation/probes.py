"""The probes. Each is fitted to parts of the samples, and gives a network for each penalty, the strongest first."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from scipy import linalg, special
from torch import nn

from mert_plugin.encoders.loading import best_device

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


def outputs(networks: Sequence[Network], part: Part) -> list[np.ndarray]:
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


BY_NAME: dict[str, Callable[..., list[Network]]] = {"linear": linear, "mlp": mlp}
