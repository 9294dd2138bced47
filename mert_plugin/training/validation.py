"""Validation, on crops and masks that are the same every time."""

import logging
from contextlib import closing
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from mert_plugin.criterions.objective import histogram
from mert_plugin.data.batches import BatchMaker
from mert_plugin.data.loader import Loader
from mert_plugin.data.schedule import Epoch, Position
from mert_plugin.dsp.statistics import perplexity
from mert_plugin.status import stop_requested
from mert_plugin.training.feed import batch_limits
from mert_plugin.training.trainer import MertTrainer

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Validation:
    scalars: dict[str, float]
    usage: dict[str, np.ndarray]  # for each label set, how often each row was true and was predicted: [2, rows]
    cqt_pair: np.ndarray | None  # true and predicted, [2, frames, bins]
    mask: np.ndarray | None  # of that clip, [frames]


def effective_rank(moments: Tensor) -> float:
    """exp(entropy) of the normalised singular values of centred features, from the sum of [1, x] [1, x]ᵀ."""
    mean = moments[0, 1:] / moments[0, 0]
    covariance = moments[1:, 1:] / moments[0, 0] - torch.outer(mean, mean)
    if not covariance.isfinite().all():
        return float("nan")
    return perplexity(torch.linalg.eigvalsh(covariance.cpu()).clamp(min=0).sqrt().numpy())


@torch.no_grad()
def validate(trainer: MertTrainer, maker: BatchMaker, split: str) -> Validation | None:
    """None if a stop was asked for meanwhile."""
    run, world, model, criterion = trainer.run, trainer.world, trainer.get_model(), trainer.get_criterion()
    position = Position().under(batch_limits(run, "_valid"))
    plan = Epoch(split, maker.corpus.split(split), run["dataset.fixed_validation_seed"] or 0, position)
    steps = min(plan.steps(world.size), run["dataset.max_valid_steps"] or len(plan))
    orders = [plan.order(step, world.rank, world.size) for step in range(steps)]
    workers = min(run["dataset.num_workers"], steps // 4)

    width, most_rows = model.options.encoder_embed_dim, max(model.label_rows)
    sums = torch.zeros(len(criterion.objective.keys), dtype=torch.float64, device=world.device)
    counts = sums.new_zeros(len(model.label_rows), 2, most_rows)
    moments = sums.new_zeros(width + 1, width + 1)
    cqt_pair = mask = None
    model.eval()
    with closing(Loader(maker, orders, workers, world.device)) as batches:
        for batch in batches:
            if world.sum(sums.new_full((), stop_requested())).item():
                return None
            with trainer.precision.autocast():
                loss, _, output = criterion(model, batch)
            if batch["filler"]:
                continue
            for failure in batch["failures"]:
                logger.warning("Replaced the validation clip %s.", failure)
            if not loss.isfinite():
                logger.warning("Left out of validation, as the loss is not finite: %s", ", ".join(batch["names"]))
                continue
            terms = output["terms"]
            sums += output["sums"]
            if terms.masked is not None:
                counts += torch.stack(
                    [histogram(r, most_rows) for r in (terms.masked.target, terms.masked.predicted)], 1
                )
            features = torch.nn.functional.pad(terms.output.flatten(0, 1), (1, 0), value=1.0).double()
            moments += features.T @ features
            if cqt_pair is None and terms.cqt_pair is not None:
                cqt_pair = terms.cqt_pair.cpu().numpy()
                mask = np.isin(np.arange(cqt_pair.shape[1]), batch["draws"].masked.cpu().numpy())

    means = criterion.objective.means(dict(zip(criterion.objective.keys, world.sum(sums).tolist())))
    scalars = {"loss": float("nan"), **{name: value for name, (value, _) in means.items()}}
    scalars["effective_rank"] = effective_rank(world.sum(moments))
    usage = {}
    for name, rows, pair in zip(model.label_names, model.label_rows, world.sum(counts).cpu().numpy()):
        if pair.any():
            usage[name] = pair[:, :rows]
            scalars[f"commonest/{name}"] = float(pair[0].max() / pair[0].sum())
            scalars[f"labels_true/{name}"], scalars[f"labels_predicted/{name}"] = map(perplexity, pair)
    return Validation(scalars, usage, cqt_pair, mask)
