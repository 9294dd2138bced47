"""The order of an epoch is part of every stored run, so it must stay as the released versions computed it."""

from types import SimpleNamespace

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from mert_plugin.config.sections import BatchLimits
from mert_plugin.config.task import TaskOptions
from mert_plugin.data.corpus import ClipIndex, Split
from mert_plugin.data.mixture import MixedSplit
from mert_plugin.data.schedule import MIXTURE_STREAM, ORDER_STREAM, Epoch, Position, crop_limit, generator


def plain_draw(parts, weights, rng):
    kept = [np.flatnonzero(np.array(lengths) >= 2) for lengths in parts]
    if len(parts) == 1:
        return kept[0]
    firsts, drawn = np.cumsum([0, *map(len, parts)]), []
    for first, rows, weight in zip(firsts, kept, weights):
        rounds, rest = divmod(max(1, int(np.rint(weight * sum(map(len, kept))))) - 1, len(rows))
        drawn += list(first + rng.choice(rows, rest + 1, replace=False))
        drawn += [first + firsts[-1] * turn + row for turn in range(1, rounds + 1) for row in rows]
    return np.array(drawn)


def plain_batches(parts, weights, options, position):
    """Each batch as (row, samples) pairs, computed the straightforward way."""
    lengths, rows = np.concatenate(parts), plain_draw(parts, weights, generator(7, MIXTURE_STREAM, position.epoch))
    for attempt, (limits, taken) in enumerate(position.taken):
        rng, longest = generator(7, ORDER_STREAM, position.epoch, attempt), crop_limit(options, limits, 1)
        clips = [(row, min(longest, lengths[row % len(lengths)])) for row in rng.permutation(rows)]
        clips, bounds, end = sorted(clips, key=lambda clip: -clip[1]), [], 0
        while end < len(clips):
            bounds.append((end, end := end + limits.clips(clips[end][1])))
        batches = [clips[first:last] for first, last in rng.permutation(np.array(bounds).reshape(-1, 2))[taken:]]
        rows = np.array([row for batch in batches for row, _ in batch], int)
    return batches


@settings(derandomize=True, max_examples=60, deadline=None)
@given(
    st.lists(st.lists(st.integers(1, 14), max_size=30).map(lambda rest: [9, *rest]), min_size=1, max_size=2),
    st.sampled_from([None, 10]),
    st.lists(
        st.tuples(st.sampled_from([BatchLimits(30, None, 1), BatchLimits(None, 4, 1)]), st.integers(0, 3)),
        min_size=1,
        max_size=3,
    ),
    st.sampled_from([np.int32, np.int64]),
)
def test_an_epoch_has_the_batches_of_a_plain_stable_sort(parts, crop, taken, dtype):
    options = TaskOptions(labels=[], max_sample_size=crop, min_sample_size=2, pad_audio=True)
    corpus = SimpleNamespace(options=options, is_remote=False)
    splits = [Split(corpus, ClipIndex(None, np.array(lengths, dtype)), []) for lengths in parts]
    weights, position = [0.1, 0.9], Position(3, tuple(taken))
    plan = Epoch("train", MixedSplit(splits, weights) if len(parts) > 1 else splits[0], 7, position)
    found = [[(crop.row, crop.samples) for crop in plan.order(step, 0, 1).crops] for step in range(len(plan))]
    assert found == plain_batches(parts, weights, options, position)
