"""The steps of an evaluation: extract features, find copies, choose folds, and fit and score the probes.

Then each model's corpus is searched for the scored rows, since pretraining on them may raise its score.
"""

import itertools
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from mert_plugin.config.task import TaskOptions
from mert_plugin.core.errors import UserError
from mert_plugin.core.files import digest, file_digest, read_json, write_json
from mert_plugin.core.processes import keep_freed_memory, usable_cores
from mert_plugin.core.urls import Location, location
from mert_plugin.data.catalog import CatalogReader, open_catalog
from mert_plugin.dsp.fingerprints import Fingerprint, Sound
from mert_plugin.encoders.checkpoints.format import TARGET, Checkpoint
from mert_plugin.encoders.loading import OpenModel, device_for, trained_encoder, untrained_encoder
from mert_plugin.evaluation.features import (
    Extraction,
    FeatureCache,
    FeatureSource,
    Job,
    ModelIdentity,
    ModelSource,
    clip_key,
    hand_made,
)
from mert_plugin.evaluation.folds import Copies, Folds, Link, clip_fingerprints, find_copies, find_links, report_copies
from mert_plugin.evaluation.scoring import (
    SCORING_VERSION,
    Network,
    ProbeResult,
    Scorer,
    mean_over_seeds,
    transposed_copies,
)
from mert_plugin.evaluation.sheets import Faults, each
from mert_plugin.evaluation.suites import Task
from mert_plugin.evaluation.table import Table, read_tables

logger = logging.getLogger(__name__)

UNTRAINED = "untrained"

Tick = Callable[[], None]  # is called often, and may raise to stop the work


class RowAudio(NamedTuple):
    """What a corpus may know a row's audio by."""

    file_digest: str
    fingerprints: tuple[Fingerprint, ...]  # of its file, and of its excerpt if it is one


@dataclass(frozen=True)
class Overlap:
    rows: int  # scored rows whose recording is in the corpus
    training_rows: int  # those of them that are in its training split


@dataclass(frozen=True)
class TaskResults:
    """The results of all models and baselines on one task."""

    table: Table
    copies: Copies
    folds: Folds
    models: dict[str, ProbeResult]
    baselines: dict[str, ProbeResult]
    in_corpus: Mapping[str, Overlap] = field(default_factory=dict)  # for the models whose corpus was searched

    @property
    def rows_used(self) -> int:
        return len(self.table.audio) - len(self.copies.left_out)

    def averaged(self, columns: Mapping[str, Sequence[str]]) -> "TaskResults":
        """Replace the models by `columns`, each with the names of the runs that it is the mean of."""
        models = {name: mean_over_seeds({run: self.models[run] for run in runs}) for name, runs in columns.items()}
        in_corpus = {name: self.in_corpus[run] for name, (run, *_) in columns.items() if run in self.in_corpus}
        return replace(self, models=models, in_corpus=in_corpus)


def models_and_baselines(
    checkpoints: Mapping[str, OpenModel],
    device: torch.device,
    precision: str | None = None,
    with_baselines: Mapping[str, OpenModel] | None = None,
) -> tuple[list[FeatureSource], list[FeatureSource]]:
    """There is one untrained baseline for each distinct network among `with_baselines`, or else among all."""
    untrained: dict[str, FeatureSource] = {}
    for name, checkpoint in (with_baselines or checkpoints).items():
        encoder = untrained_encoder(checkpoint)
        if encoder is not None and (identity := ModelIdentity.of(encoder)).network not in untrained:
            title = f"{UNTRAINED} {name}" if untrained else UNTRAINED
            untrained[identity.network] = ModelSource(title, encoder, device, precision, identity)
    models = [ModelSource(name, trained_encoder(own), device, precision) for name, own in checkpoints.items()]
    return [*models], [*hand_made(device), *untrained.values()]


class Evaluation:
    """It may be run again with other models. It then reuses what it knows of the audio, and the folds."""

    def __init__(self, tables: Sequence[Table], changes: Sequence[str] = ()) -> None:
        """Refuse the errors that show without decoding. `changes` names the `CHANGES` to score the probes under."""
        self._tables, self._changes = tables, changes
        self._digests = {path: file_digest(path) for path in {path for table in tables for path in table.audio}}
        self._jobs: dict[str, Job] = {}
        self._sounds: dict[str, Sound] = {}  # by the digest of the file
        self._divisions: list[tuple[Copies, Folds]] = []
        with Faults() as faults:
            for table in tables:
                files = self._file_digests(table)
                with faults.caught():
                    # Empty files are equal without being a leak: decoding reports them.
                    identities = [file if path.stat().st_size else str(path) for file, path in zip(files, table.audio)]
                    table.refuse_leaks(identities, "a copy of it")
                    scored = Folds(table, files).scored.tolist()
                    self._add_jobs(table, range(len(files)), "")
                    for change in changes:
                        self._add_jobs(table, scored, change)
                    for row, semitones in transposed_copies(table):
                        self._add_jobs(table, [row], semitones)

    def _add_jobs(self, table: Table, rows: Sequence[int], change: str | int) -> None:
        for row in rows:
            cell, path = table.cells[row], table.audio[row]
            new = Job(cell, path, self._digests[path], span=table.span(row), change=change)
            job = self._jobs.setdefault(new.key, new)
            job.rates.add(table.kind.rate_hz)
            job.identical += [(cell, path)] if path != job.path else []

    def _file_digests(self, table: Table) -> list[str]:
        return [self._digests[path] for path in table.audio]

    def _file_sounds(self, table: Table) -> list[Sound]:
        return [self._sounds[file] for file in self._file_digests(table)]

    def clip_keys(self, table: Table, change: str = "") -> list[str]:
        """Name each row's audio by the bytes of its file, its excerpt and the change applied to it."""
        return [clip_key(file, table.span(row), change) for row, file in enumerate(self._file_digests(table))]

    def run(
        self,
        models: Sequence[FeatureSource],
        baselines: Sequence[FeatureSource],
        device: torch.device,
        cache: Path | None = None,
        tick: Tick = lambda: None,
    ) -> list[TaskResults]:
        self.extract(sources := [*models, *baselines], device, cache, tick)
        self._divisions = self._divisions or each(self.divide, self._tables)
        outcomes = []
        for table, (copies, folds) in zip(self._tables, self._divisions):
            results = self.results(table, folds, sources, tick)
            of_models, of_baselines = ({one.name: results[one.key] for one in some} for some in (models, baselines))
            outcomes.append(TaskResults(table, copies, folds, of_models, of_baselines))
        return outcomes

    def extract(
        self,
        sources: Sequence[FeatureSource],
        device: torch.device,
        cache: Path | None = None,
        tick: Tick = lambda: None,
    ) -> FeatureCache:
        """Compute the features that the cache lacks. Refuse a table that has the same samples in two splits.

        The methods below work on these features.
        """
        self._cache = FeatureCache(max(source.framing.sample_rate_hz for source in sources), cache)
        extraction = Extraction(sources, self._cache, self._sounds, device, tick)
        extraction.run(list(self._jobs.values()), min(8, usable_cores()))
        digests = [[sound.digest for sound in self._file_sounds(table)] for table in self._tables]
        each(lambda pair: pair[0].refuse_leaks(pair[1], "the same samples"), zip(self._tables, digests))
        return self._cache

    def copies(self, table: Table) -> Copies:
        """Find the copies among a table's rows. The search is cached with the features."""
        sounds, file = self._file_sounds(table), self._cache.links_file(self.clip_keys(table))
        try:
            links = [Link(*link) for link in read_json(file)]
        except (UserError, TypeError):
            file.parent.mkdir(parents=True, exist_ok=True)
            write_json(file, links := find_links(table, sounds))
        return find_copies(table, sounds, links)

    def divide(self, table: Table) -> tuple[Copies, Folds]:
        """Choose folds that keep the copies of a recording together and count them once."""
        report_copies(table, copies := self.copies(table))
        return copies, Folds(table, copies.recordings, copies.left_out)

    def _scorer(
        self, table: Table, folds: Folds, source: FeatureSource, tick: Tick
    ) -> tuple[Scorer, list[str], list[int]]:
        """Return a task's scorer, the clips whose features it wants, and the number of samples in each."""
        clips, files = self.clip_keys(table), self._file_digests(table)
        for changed in (self.clip_keys(table, change) for change in self._changes):
            clips += [changed[row] for row in folds.scored]
        clips += [clip_key(files[row], table.span(row), semitones) for row, semitones in transposed_copies(table)]
        counts = self._cache.counts(source.key, table.kind.rate_hz, clips)
        return Scorer(table, folds, counts, tick, self._changes), clips, counts

    def results(
        self, table: Table, folds: Folds, sources: Sequence[FeatureSource], tick: Tick = lambda: None
    ) -> dict[str, ProbeResult]:
        """Probe each source, or read its result from the cache. The results are keyed by `FeatureSource.key`."""
        kind, results = table.kind, {}
        scorer, clips, counts = self._scorer(table, folds, sources[0], tick)
        resamples = folds.resamples(kind.resamples)
        division = table.splits, table.folds, folds.groups.tolist(), sorted(folds.left_out)
        task = digest(SCORING_VERSION, kind.name, kind.truth, table.task.probe, clips, *division)
        for source in sources:
            file = self._cache.folder / source.key / f"{task}.json"
            with suppress(UserError, TypeError):
                results[source.key] = ProbeResult(**read_json(file))
                continue
            result = scorer.result(self._cache.layers(source.key, kind.rate_hz, clips, counts), resamples)
            write_json(file, vars(result))
            results[source.key] = result
        return results

    def final_probe(self, outcome: TaskResults, source: FeatureSource) -> tuple[Network, np.ndarray, np.ndarray]:
        """Fit the probe that `run` chose for a model. The result is that of `Scorer.final`."""
        result, rate_hz = outcome.models[source.name], outcome.table.kind.rate_hz
        scorer, clips, counts = self._scorer(outcome.table, outcome.folds, source, lambda: None)
        with closing(self._cache.layers(source.key, rate_hz, clips, counts)) as layers:
            return scorer.final(next(itertools.islice(layers, result.layer, None)), result.penalty)

    def scored_clips(self, outcome: TaskResults) -> list[RowAudio]:
        """Describe the scored rows of a task, for `corpus_overlaps`."""
        files, sounds = self._file_digests(outcome.table), self._file_sounds(outcome.table)
        excerpts = clip_fingerprints(outcome.table, sounds)
        return [RowAudio(files[row], (sounds[row].fingerprint, excerpts[row])) for row in outcome.folds.scored]


@contextmanager
def _searchable(corpus: Location) -> Iterator[CatalogReader]:
    with open_catalog(corpus) as catalog:
        if catalog is None:
            raise UserError(f"{corpus} has no fingerprints. If `mert prepare` made it, run that again to add them.")
        yield catalog


def _named_corpora(model: OpenModel) -> list[Location]:
    """Return the corpora that a checkpoint names. Exports, fine-tuned and other people's models name none."""
    if not isinstance(model, Checkpoint) or model.task.data == TaskOptions.data or TARGET in model.task_state:
        return []
    for corpus in model.task.corpora:
        # A checkpoint may come from anyone, so it does not get to choose which servers are contacted.
        if not isinstance(corpus, Path):
            raise UserError(f"It is at a URL. To search it, add --corpus {corpus}")
        if not corpus.is_dir():
            raise UserError(f"{corpus} is not on this machine. If it has moved, give it with --corpus.")
    return list(model.task.corpora)


def _splits_in(corpus: Location, clips: Sequence[RowAudio]) -> list[set[str]]:
    """Return the splits of the corpus that hold each clip's recording."""
    with _searchable(corpus) as catalog:
        prints = list(dict.fromkeys(fingerprint for clip in clips for fingerprint in clip.fingerprints if fingerprint))
        by_sound = {own: {track.split for track, _ in found} for own, found in zip(prints, catalog.find_all(prints))}
        return [
            set().union(*(by_sound.get(own, ()) for own in clip.fingerprints))
            or {track.split for track in catalog.with_digest(clip.file_digest)}
            for clip in clips
        ]


def corpus_overlaps(
    models: Mapping[str, OpenModel], tasks: Sequence[Sequence[RowAudio]], given: Sequence[Location] = ()
) -> list[dict[str, Overlap]]:
    """Return, for each task's scored clips, the overlap of each model whose corpus is at hand.

    `given` replaces the corpora that the checkpoints name. Each corpus is searched once.
    """
    clips = list(dict.fromkeys(clip for own in tasks for clip in own))
    searched: dict[Location, dict[RowAudio, set[str]]] = {}
    overlaps: list[dict[str, Overlap]] = [{} for _ in tasks]
    for name, model in models.items():
        try:
            corpora = given or _named_corpora(model)
            searched |= {new: dict(zip(clips, _splits_in(new, clips))) for new in corpora if new not in searched}
        except (UserError, OSError) as error:
            logger.info("The corpus of %s was not searched for the scored rows. %s", name, error)
            continue
        for overlap, own in zip(overlaps, tasks) if corpora else ():
            splits = [set().union(*(searched[corpus][clip] for corpus in corpora)) for clip in own]
            overlap[name] = Overlap(sum(map(bool, splits)), sum("train" in each for each in splits))
    return overlaps


class Evaluated(NamedTuple):
    outcomes: list[TaskResults]
    evaluation: Evaluation
    models: list[FeatureSource]


def evaluate(
    tasks: Sequence[Task],
    checkpoints: Mapping[str, OpenModel],
    corpora: Sequence[str] = (),
    changes: Sequence[str] = (),
    precision: str | None = None,
    with_baselines: Mapping[str, OpenModel] | None = None,
) -> Evaluated:
    """Score models beside the baselines, and search their corpora, or else `corpora`, for the scored rows."""
    keep_freed_memory()
    for corpus in (given := list(map(location, corpora))):
        with _searchable(corpus):  # or else it is refused, before any features are computed
            pass
    evaluation, device = Evaluation(read_tables(tasks), changes), device_for(precision)
    models, baselines = models_and_baselines(checkpoints, device, precision, with_baselines)
    outcomes = evaluation.run(models, baselines, device)
    overlaps = corpus_overlaps(checkpoints, list(map(evaluation.scored_clips, outcomes)), given)
    return Evaluated([replace(each, in_corpus=own) for each, own in zip(outcomes, overlaps)], evaluation, models)
