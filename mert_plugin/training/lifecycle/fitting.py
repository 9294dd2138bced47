"""Fit the input statistics and online teachers to the corpus, before a run's first update."""

import functools
import itertools
import logging
import math
from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from mert_plugin.audio.segments import ClipError
from mert_plugin.data.batches import Batch, Mask
from mert_plugin.data.corpus.mixture import AnySplit
from mert_plugin.data.raw_audio import normalised
from mert_plugin.dsp.fitting import fitted_tensors
from mert_plugin.dsp.playback import at_level
from mert_plugin.errors import UserError
from mert_plugin.models.heads.labels.transfer import EMBEDDINGS
from mert_plugin.runtime.parallel import in_threads
from mert_plugin.training.distributed.world import World

logger = logging.getLogger(__name__)

EXAMPLE_SECONDS, USUAL_EXAMPLES = 4, 600
_JUDGED_EXAMPLES = 8
_READING_THREADS = 8


def _examples(split: AnySplit, seconds: float = 0) -> tuple[int, Iterator[Tensor]]:
    """Sample clips from the tracks in turn, independently of the seed, so that all runs of a sweep share a teacher."""
    rate_hz, most = split.options.sample_rate, max(USUAL_EXAMPLES, math.ceil(seconds / EXAMPLE_SECONDS))
    samples = EXAMPLE_SECONDS * rate_hz

    def pieces(row: int) -> Iterator[tuple[int, int]]:
        starts = np.arange(0, max(1, split.usable_samples(np.array([row]))[0] - samples // 2), samples)
        return ((row, int(start)) for start in np.random.default_rng(row).permutation(starts))

    def read(piece: tuple[int, int]) -> Tensor | None:
        (part, row), start = split.locate(piece[0]), piece[1]
        with suppress(ClipError):  # training reports it
            length = min(samples, int(part.manifest.samples[row]) - start)
            clip = torch.from_numpy(part.read_crop(row, start, length))
            if split.options.normalize:
                return normalised(clip)
            return clip if split.options.crop_level_db is None else at_level(clip, split.options.crop_level_db)
        return None

    def clips() -> Iterator[Tensor]:
        readable = (clip for clip in in_threads(read, chosen, _READING_THREADS, ahead=2) if clip is not None)
        if (first := next(readable, None)) is None:
            raise UserError("No training clip can be read. Run `mert check DATA`.")
        yield from itertools.chain([first], readable)

    rows = np.random.default_rng(0).permutation(split.drawn_rows(np.random.default_rng(0)))[:most]
    in_turn = filter(None, itertools.chain.from_iterable(itertools.zip_longest(*map(pieces, rows.tolist()))))
    chosen = list(itertools.islice(in_turn, most))
    return len(chosen), clips()


@torch.no_grad()
def fit_to_corpus(model: nn.Module, split: AnySplit, loaded: Collection[str], world: World) -> None:
    """Fit each module to the corpus on rank 0 and broadcast it, unless all its tensors were `loaded`."""
    modules = {module: names for module, names in fitted_tensors(model).items() if not set(names) <= set(loaded)}

    def fit() -> dict[str, Tensor]:
        for module in modules:
            module.fit_to(functools.partial(_examples, split))
        tensors = model.state_dict()
        return {name: tensors[name] for names in modules.values() for name in names}

    if modules:
        model.load_state_dict(world.on_first(fit), strict=False)


def label_weights(model: Any) -> dict[str, Tensor]:
    """Copy a linear label head that comes with its teachers. Only such a head can be stored with the wrong ones."""
    is_own = model.options.linear_head and model.label_sets and all(each.online_teacher for each in model.label_sets)
    return {EMBEDDINGS: model.get_parameter(EMBEDDINGS).detach().clone()} if is_own else {}


@torch.no_grad()
def reset_mismatched_head(model: Any, split: AnySplit, initial: dict[str, Tensor], world: World) -> set[str]:
    """Give the label head its `initial` weights again if it predicts its teachers' codes no better than chance.

    MuQ is published with the head of its second stage, and the tokenizer of its first. Returns the names reset.
    """

    def beats_chance() -> bool:
        rng, loss, frames = np.random.default_rng(0), 0.0, 0
        for clip in itertools.islice(_examples(split)[1], _JUDGED_EXAMPLES):
            mask = Mask.of(model.corruption.mask(rng, 1, model.framing.frames(len(clip)), None))
            scores = model.eval().terms(Batch.of(clip[None], mask=mask)).heads["labels"].masked
            loss, frames = loss + float(scores.loss.mean()), frames + len(mask.masked.places)
        return loss < frames * math.log(model.options.rq_codebook_size)

    if not initial or model.options.skip_masked or world.on_first(beats_chance):
        return set()
    model.load_state_dict(initial, strict=False)
    logger.info("The stored head does not predict the codes of the stored teacher, so it starts from fresh weights.")
    return set(initial)
