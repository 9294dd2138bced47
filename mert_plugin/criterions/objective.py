"""MERT's loss from its terms, and the sums from which the log is made."""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from mert_plugin.config.options import CriterionOptions
from mert_plugin.models.pretrainer import Scores, Terms

_PER_SET = ("loss", "correct", "count", "top_predicted", "top_target")


def histogram(rows: Tensor, size: int) -> Tensor:
    """[sets, frames] to counts [sets, size]. Unlike `bincount`, it does not wait for the device."""
    return rows.new_zeros(len(rows), size).scatter_add_(1, rows, torch.ones_like(rows))


class Objective:
    def __init__(self, options: CriterionOptions, label_names: Sequence[str], most_rows: int) -> None:
        self.options, self.label_names, self.most_rows = options, list(label_names), most_rows
        self.penalty_weight, self.cqt_weight = options.extra_weights
        self.keys = ["loss", "sample_size", "feature_penalty", "cqt_error", "cqt_count"]
        self.keys += [f"{key}_{kind}_{index}" for kind in "mu" for index in range(len(label_names)) for key in _PER_SET]

    def __call__(self, terms: Terms) -> tuple[Tensor, int, Tensor]:
        """The summed loss in nats, the frames that it covers, and one summable value for each of `keys`."""
        weighted = ((self.options.pred_masked_weight, terms.masked), (self.options.pred_nomask_weight, terms.unmasked))
        scored = [(weight, scores) for weight, scores in weighted if weight and scores is not None]
        frames = sum(scores.target.shape[1] for _, scores in scored)
        penalty = terms.feature_penalty
        cqt_error = torch.zeros_like(penalty) if terms.cqt_error is None else terms.cqt_error
        loss = frames * (self.penalty_weight * penalty + self.cqt_weight * cqt_error)
        for weight, scores in scored:
            loss = loss + weight * scores.loss.sum()
        with torch.no_grad():
            count = torch.full_like(penalty, frames)
            totals = [loss, count, frames * penalty, frames * cqt_error, count * (terms.cqt_error is not None)]
            per_set = [self._sums(scores, terms.label_sets, penalty) for _, scores in weighted]
            return loss, frames, torch.cat([torch.stack(totals), *per_set])

    def _sums(self, scores: Scores | None, sets: Sequence[int], like: Tensor) -> Tensor:
        sums = like.new_zeros(len(self.label_names), len(_PER_SET))
        if scores is None:
            return sums.flatten()
        columns = [
            scores.loss,
            (scores.predicted == scores.target).sum(dim=1),
            torch.full_like(scores.loss, scores.target.shape[1]),
            *(histogram(rows, self.most_rows).amax(dim=1) for rows in (scores.predicted, scores.target)),
        ]
        scored = torch.stack([column.float() for column in columns], dim=1)
        if len(sets) == len(sums):
            return scored.flatten()
        for row, index in zip(scored, sets):
            sums[index] = row
        return sums.flatten()

    def means(self, sums: Mapping[str, float]) -> dict[str, tuple[float, float]]:
        """Each logged name with its value and its weight. Losses are in bits per frame, as fairseq logs them."""
        frames, bit = sums["sample_size"], math.log(2)
        ratios = {
            "loss": (sums["loss"] / bit, frames),
            "loss/feature_penalty": (sums["feature_penalty"], frames),
            "loss/cqt": (sums["cqt_error"], sums["cqt_count"]),
        }
        for kind, suffix in (("m", ""), ("u", "_unmasked")):
            for index, name in enumerate(self.label_names):
                count = sums[f"count_{kind}_{index}"]
                ratios[f"loss{suffix}/{name}"] = (sums[f"loss_{kind}_{index}"] / bit, count)
                ratios[f"accuracy{suffix}/{name}"] = (sums[f"correct_{kind}_{index}"], count)
        return {name: (total / count, count) for name, (total, count) in ratios.items() if count}
