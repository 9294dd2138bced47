"""The cross-entropy of cosine logits, for all label sets at once."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from mert_plugin.data.batches import Picks

MOST_LOGITS = {"cpu": 2**22, "cuda": 2**26}  # that exist at one time


class Scores(NamedTuple):
    loss: Tensor  # the summed cross-entropy of each scored label set, [sets]
    predicted: Tensor  # rows, [sets, places]
    target: Tensor
    picks: Picks


def _score(
    queries: Tensor, tables: Tensor, bias: Tensor | None, target: Tensor, weights: Tensor | None
) -> tuple[Tensor, Tensor]:
    logits = queries @ tables.mT if bias is None else torch.baddbmm(bias[:, None], queries, tables.mT)
    losses = F.cross_entropy(logits.flatten(0, 1), target.flatten(), reduction="none").view_as(target)
    return (losses if weights is None else losses * weights).sum(dim=1), logits.detach().max(dim=-1).indices


def score(queries: Tensor, tables: Sequence[Tensor], target: Tensor, picks: Picks) -> Scores:
    """`queries` [sets, places, size] against each set's embeddings [rows, size].

    Many places are scored a stretch at a time, and the backward pass computes each stretch's logits again.
    """
    most, bias = max(len(table) for table in tables), None
    if any(len(table) < most for table in tables):  # pad the smaller sets with rows that can never win
        bias = torch.stack([F.pad(t.new_zeros(len(t)), (0, most - len(t)), value=-torch.inf) for t in tables])
        tables = [F.pad(table, (0, 0, 0, most - len(table))) for table in tables]
    stacked = torch.stack(list(tables))
    step = max(1, MOST_LOGITS["cpu" if queries.is_cpu else "cuda"] // (len(tables) * most))
    if target.shape[1] <= step:
        return Scores(*_score(queries, stacked, bias, target, picks.weights), target, picks)
    losses, predictions = [], []
    for index, (some_queries, some_targets) in enumerate(zip(queries.split(step, dim=1), target.split(step, dim=1))):
        weights = None if picks.weights is None else picks.weights[index * step : (index + 1) * step]
        loss, predicted = checkpoint(_score, some_queries, stacked, bias, some_targets, weights, use_reentrant=False)
        losses.append(loss)
        predictions.append(predicted)
    return Scores(torch.stack(losses).sum(dim=0), torch.cat(predictions, dim=1), target, picks)
