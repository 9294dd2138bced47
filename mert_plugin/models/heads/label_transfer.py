"""Fitting a stored label head to a run's dictionaries and teachers."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from mert_plugin.config.model import differences
from mert_plugin.config.task import FITTED_BY_RUN
from mert_plugin.core.errors import UserError, listed
from mert_plugin.encoders.checkpoints.format import Checkpoint
from mert_plugin.models.heads.base import HEADS, START_ANEW

EMBEDDINGS, _PROJECTION, _TEACHERS = (f"{HEADS}.labels.{name}" for name in ("embeddings", "projection", "teachers."))


def other_teachers(stored: Checkpoint, run: Checkpoint) -> list[str]:
    """The label sets whose codes are known to mean something else now."""
    both = [name for name in run.label_sets if name in stored.label_sets]
    return [name for name in both if run.label_sets[name].has_teacher_of(stored.label_sets[name]) is False]


def changes(stored: Checkpoint, run: Checkpoint) -> list[str]:
    """What keeps `run` from resuming, besides the options that shape the head."""
    found = []
    if (then := stored.task.label_names) != (now := run.task.label_names):
        found.append(f"task.labels was {then}, now {now}")
    for name, symbols in run.symbols.items():
        if name in stored.symbols and sorted(symbols) != sorted(stored.symbols[name]):
            found.append(f"dict.{name}.txt has other symbols ({len(stored.symbols[name])} rows, now {len(symbols)})")
    if run.model.untie_final_proj and (stored.model.random_codebook > 0) != (run.model.random_codebook > 0):
        found += differences(stored.model, run.model, ["random_codebook"])
    return found


def for_resume(stored: Checkpoint, run: Checkpoint) -> Checkpoint:
    """`stored` with its embeddings, and their optimiser state, in the order of the run's dictionaries."""
    if others := other_teachers(stored, run):
        raise UserError(
            f"{stored.source} was trained on another teacher than the one that gives {listed(others)} now, so the "
            f"codes mean something else. Go back to the corpus and teacher that it had, or {START_ANEW}."
        )
    rows = _row_sources(stored, run)

    def reordered(value: Any) -> Any:
        return value[rows] if torch.is_tensor(value) and value.shape[:1] == rows.shape else value

    return stored.with_parameter(EMBEDDINGS, reordered)


def for_warm_start(offered: dict[str, Tensor], stored: Checkpoint, run: Checkpoint) -> list[str]:
    """Leaves in `offered` only what means the same in the run."""
    _match_projections(offered, run.weights)
    fitted, notes = _fitted_teachers(stored, run), []
    _remove(offered, [name for name in offered if name.startswith(_TEACHERS) and name not in fitted])
    is_refitted = not fitted and any(each.identity == FITTED_BY_RUN for each in run.label_sets.values())
    if stored.task.label_names != run.task.label_names or is_refitted:  # equal shapes would not give equal meanings
        _reset_projections(offered, run, run.task.label_names)
    elif EMBEDDINGS in offered and offered[EMBEDDINGS].shape[1] == run.weights[EMBEDDINGS].shape[1]:
        rows = _row_sources(stored, run)
        offered[EMBEDDINGS] = torch.where(rows[:, None] >= 0, offered[EMBEDDINGS][rows], run.weights[EMBEDDINGS])
        if others := other_teachers(stored, run):
            _reset_projections(offered, run, others)
            notes.append(f"{listed(others)} now come from another teacher, so their heads start from fresh weights.")
        if new := int((rows < 0).sum()) - sum(run.label_sets[name].rows for name in others):
            notes.append(f"{new} labels are new, and keep their initial embeddings.")
    return notes


def _remove(weights: dict[str, Tensor], names: list[str]) -> None:
    for name in names:
        weights.pop(name, None)


def _fitted_teachers(stored: Checkpoint, run: Checkpoint) -> set[str]:
    """The tensors of the teachers that the stored run has fitted, if the run can take them all."""
    prefixes = tuple(
        {f"{_TEACHERS}{s.online_teacher}." for s in run.label_sets.values() if s.identity == FITTED_BY_RUN}
    )
    then, now = ({n: t.shape for n, t in side.weights.items() if n.startswith(prefixes)} for side in (stored, run))
    return set(now) if then == now else set()


def _row_sources(stored: Checkpoint, run: Checkpoint) -> Tensor:
    """For each embedding row of the run, the stored row of the same symbol, or -1."""
    sources, first, others = [], 0, other_teachers(stored, run)
    # In .npy labels the values are rows, whatever the dictionary says.
    by_symbol = not (stored.task.numpy_memmap_label and run.task.numpy_memmap_label)
    for name in run.task.label_names:
        then, now = (_row_keys(side, name, by_symbol) for side in (stored, run))
        place = {key: first + row for row, key in enumerate(then)}
        sources += [-1 if name in others else place.get(key, -1) for key in now]
        first += len(then)
    return torch.tensor(sources)


def _row_keys(side: Checkpoint, name: str, by_symbol: bool) -> list[str]:
    label_set = side.label_sets[name]
    return list(label_set.symbols) if by_symbol else [str(row) for row in range(label_set.rows)]


def _reset_projections(offered: dict[str, Tensor], run: Checkpoint, labels: list[str]) -> None:
    """Let `labels` keep the run's initial projections. If they are all its labels, the embeddings go too."""
    names = run.task.label_names
    if len(labels) == len(names):
        _remove(offered, [name for name in offered if name.startswith((EMBEDDINGS, _PROJECTION))])
        return
    for index in map(names.index, labels):
        for kind in ("weight", "bias"):
            offered.pop(f"{_PROJECTION}s.{index}.{kind}", None)
            joined, fresh = offered.get(name := f"{_PROJECTION}.{kind}"), run.weights.get(name)
            if run.model.untie_final_proj and joined is not None and fresh is not None and joined.shape == fresh.shape:
                offered[name] = joined.clone()
                offered[name].chunk(len(names))[index].copy_(fresh.chunk(len(names))[index])


def _match_projections(offered: dict[str, Tensor], wanted: Mapping[str, Tensor]) -> None:
    """With `random_codebook` the untied projections are separate layers; without it they are one."""
    for kind in ("weight", "bias"):
        joined = f"{_PROJECTION}.{kind}"
        have, want = (
            [n for n in side if n.startswith(f"{_PROJECTION}s.") and n.endswith(kind)] for side in (offered, wanted)
        )
        if have and joined in wanted:
            offered[joined] = torch.cat([offered.pop(name) for name in have])
        elif want and joined in offered and len(offered[joined]) == sum(len(wanted[name]) for name in want):
            offered.update(zip(want, offered.pop(joined).chunk(len(want))))
