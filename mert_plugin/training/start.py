"""One rank's run from start to end: checks, building, restoring, and then the loop."""

import functools
import gc
import hashlib
import itertools
import logging
import math
import sys
from collections.abc import Collection, Iterator
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypedDict

import numpy as np
import torch
import yaml
from torch import Tensor, nn

from mert_plugin.config.checkpoint_folder import hold_run
from mert_plugin.config.run import RunConfig, shard_names
from mert_plugin.core import processes
from mert_plugin.core.errors import UserError
from mert_plugin.core.files import write_text
from mert_plugin.core.parallel import in_threads
from mert_plugin.data.batches import Batch, Mask, normalised
from mert_plugin.data.corpus import in_chunks, open_corpora
from mert_plugin.data.generations import reading
from mert_plugin.data.mixture import AnySplit, Mixture
from mert_plugin.data.schedule import Position
from mert_plugin.dsp.augmentation import at_level
from mert_plugin.dsp.clips import ClipError
from mert_plugin.dsp.spectra import fitted_tensors
from mert_plugin.encoders.checkpoints.format import LINEAGE, TEACHER_FILES, Checkpoint, lineage_of, small_teacher_files
from mert_plugin.models.heads.label_transfer import EMBEDDINGS
from mert_plugin.training.callbacks import Callbacks, Validator
from mert_plugin.training.checkpointing import CheckpointStore, RunState, Saver, stored_run, warm_start
from mert_plugin.training.distributed import World
from mert_plugin.training.feed import Feed
from mert_plugin.training.parts import Parts
from mert_plugin.training.progress import Clock, Progress
from mert_plugin.training.reporting import LogFile, Reporter, TrainingLog
from mert_plugin.training.state import HEAD_SHARE, TrainingState
from mert_plugin.training.trainer import Trainer
from mert_plugin.training.transfer import with_its_own_recipe
from mert_plugin.training.validation import SCORE_PREFIX, Ranking, check_best_metric

if TYPE_CHECKING:
    from mert_plugin.training.scores import SuiteScorer

logger = logging.getLogger(__name__)

EXAMPLE_SECONDS, USUAL_EXAMPLES = 4, 600
_SCORED_EXAMPLES = 8
_READING_THREADS = 8
_SAMPLED_CLIPS = 256  # other audio of exactly the same lengths goes unnoticed only in about 1% of the clips or fewer
_HEADERS_AT_START = 64
MOST_HEAD_UPDATES = 500


def train(run: RunConfig, world: World, notes: list[str]) -> None:
    with ExitStack() as cleanup:
        folders = run.folders()
        if processes.status_dir() is None:  # otherwise the launcher holds the lock
            world.on_first(lambda: cleanup.enter_context(hold_run(folders)))
        _start_log(run, world)
        for note in notes:
            logger.info(note)
        if run.task.transpose_semitones and run.task.file_labels:
            logger.info("Crops are not transposed, since the label files would no longer match them.")
        world.agree(run.shared_options(), "Start all nodes with the same options.")
        run = with_its_own_recipe(run, world)
        managed = [corpus for corpus in open_corpora(run.task) if corpus.is_managed]
        marked = [corpus.data for corpus in managed if world.rank == 0 or not corpus.is_remote]
        world.together(lambda: list(map(cleanup.enter_context, map(reading, marked))))
        parts = Parts(run)
        mixture = parts.task.mixture
        world.together(lambda: _check_splits(run, world, mixture))
        model, criterion = world.together(parts.model_and_criterion)
        world.together(lambda: _check_crops(run, world, mixture, model.corruption.shortest_samples))
        if world.size > 1:
            world.agree(world.together(lambda: _contents(run, mixture, model)), "Give every node the same corpus.")

        label_sets = {label_set.name: label_set for label_set in model.label_sets}
        fresh = Checkpoint("this run", run.model, run.task, model.state_dict(), label_sets, run.config)
        scores = _scores(run, world, fresh)
        heads = list(model.loss_heads.values())
        check_best_metric(run, heads, scores.names if scores else [])
        keep = run.task.keep_recent_checkpoints, run.checkpoint.keep_interval_updates
        store, loaded = CheckpointStore(folders.checkpoints, *keep), set()
        if (stored := stored_run(store, run, world, fresh, heads)) is not None:
            _load(stored, parts.task, model, criterion)
        else:
            split, initial = mixture.split(run.splits[0]), _label_weights(model) if run.init_from else {}
            loaded = warm_start(run.init_from, fresh, world, heads) if run.init_from else set()
            fit_to_corpus(model, split, loaded, world)
            loaded -= _reset_mismatched_head(model, split, {n: t for n, t in initial.items() if n in loaded}, world)
        lineage = lineage_of(stored or fresh)
        fresh.attachments = {
            TEACHER_FILES: world.on_first(lambda: small_teacher_files(fresh)),
            **({LINEAGE: lineage} if lineage else {}),
        }
        fresh.weights = {}  # drop the CPU copies, since the model moves to the device

        run_state = RunState((stored or fresh).run_state)
        progress = run_state.track(
            "progress", Progress((stored or fresh).updates, Position().under(run.dataset.limits))
        )
        clock, ranking = run_state.track("clock", Clock()), run_state.track("ranking", Ranking(run))
        splits = world.on_first(lambda: _music_of(run, mixture))
        music = run_state.track("music", Music(run, splits, scores.identity if scores else None, world.rank == 0))
        if music.outdates_scores:
            ranking.forget()
        if scores:
            run_state.track("probes", scores)
        del stored  # so that its tensors are freed as each part loads its state
        if progress.is_finished(run, clock.seconds) or ranking.should_stop_early:
            logger.info("This run has already finished, at update %d. Raise its limit to continue.", progress.updates)
            return

        state = TrainingState(
            run, world, parts, model, criterion, progress, run_state, _head_updates(run, model, loaded)
        )
        if music.outdates_scores:
            state.learning_rate.forget_scores()
            aside = world.on_first(store.set_aside_best)
            moved = f" The earlier best checkpoints are now in {aside}." if aside else ""
            logger.info("Earlier scores are not comparable, so the best score and the patience start afresh.%s", moved)
        feed = cleanup.enter_context(closing(Feed(run, world, parts.task, progress.position, progress.updates)))
        reporters: list[Reporter] = []
        world.on_first(lambda: reporters.append(cleanup.enter_context(closing(_reporter(run, progress.updates)))))
        reporter, strategy = next(iter(reporters), None), state.strategy
        logger.info(
            "Training %s parameters (frozen ones aside) in %s on %d × %s (%s).",
            f"{sum(parameter.numel() for parameter in strategy.parameters):,}",
            *(state.precision.name, world.size, world.device.type, run.task.strategy),
        )

        def snapshot() -> Checkpoint:
            return run_state.checkpoint(fresh, progress.updates, strategy, parts.task)

        weight_bytes = sum(4 * parameter.numel() for parameter in model.parameters())
        saver = cleanup.enter_context(closing(Saver(store, world, snapshot, weight_bytes)))
        log = TrainingLog(run, progress, state.throughput, state.precision, reporter)
        validator = run_state.track("validator", Validator(run, parts.task, strategy, reporter, scores))
        if music.outdates_scores:
            validator.at_start.clear()
        trainer = Trainer(run, world, state, feed)
        callbacks = Callbacks(run, world, progress, clock, state.learning_rate, ranking, log, validator, saver)
        gc.freeze()  # or each full collection would scan all imported objects while the device waits
        if (run.init_from or run.is_pretraining) and not progress.updates and not run.dataset.validate_after_updates:
            validator(progress.updates, progress.epoch)  # to compare later validations with
        trainer.train(callbacks)


def _scores(run: RunConfig, world: World, fresh: Checkpoint) -> "SuiteScorer | None":
    if run.suite is None:
        return None
    from mert_plugin.training.scores import SuiteScorer  # scikit-learn and mir_eval take a second to import

    return SuiteScorer(run.suite, world, fresh)


def _head_updates(run: RunConfig, model: Any, loaded: set[str]) -> int:
    """Return how many updates train only the heads. Gradients from random heads would damage a trained encoder."""
    updates = run.task.head_warmup_updates if loaded else 0
    if updates < 0:
        encoder = set(map(id, model.encoder_parameters()))
        is_fresh = any(name not in loaded for name, weight in model.named_parameters() if id(weight) not in encoder)
        updates = min(MOST_HEAD_UPDATES, int(HEAD_SHARE * run.optimization.max_update + 1e-9)) if is_fresh else 0
    if updates:
        logger.info("Only the heads train for the first %d updates (task.head_warmup_updates).", updates)
    return updates


def _load(stored: Checkpoint, task: Any, model: Any, criterion: Any) -> None:
    model.load_state_dict(stored.weights)
    if stored.criterion.keys() == criterion.state_dict().keys():
        criterion.load_state_dict(stored.criterion)
    else:
        logger.warning("The criterion's tensors differ from those in %s, so they are newly initialised.", stored.source)
    task.load_state_dict(stored.task_state)


def _reporter(run: RunConfig, updates: int) -> Reporter:
    write_text(run.folders().run / "config.yaml", yaml.safe_dump(run.config, allow_unicode=True))
    return Reporter(run, updates)


def _check_splits(run: RunConfig, world: World, mixture: Mixture) -> None:
    for corpus in mixture.corpora:
        _ = corpus.symbols  # reading checks the dictionaries, also on a rank without a split to check
    for name in run.all_splits[world.rank :: world.size]:
        corpus, own_name = mixture.owner(name)
        corpus.check(own_name, clips=max(8, _HEADERS_AT_START // len(run.splits)))
        split = corpus.split(own_name)
        logger.info(
            "%s: %d of %d clips are kept, %.2f hours.",
            *(name, len(split.rows), len(split.manifest)),
            split.hours,
        )


def _check_crops(run: RunConfig, world: World, mixture: Mixture, least: int) -> None:
    crops = {name: getattr(run.task, name) for name in ("max_sample_size", "valid_sample_size")}
    for name, crop in (crops | {"dynamic_crops": min(run.task.crop_schedule.values, default=None)}).items():
        if (crop or least) < least:
            raise UserError(f"task.{name}={getattr(run.task, name)} is too short to mask. Use {least} samples or more.")
    for corpus, name in map(mixture.owner, run.all_splits[world.rank :: world.size]):
        split = corpus.split(name)
        shortest = min(split.usable_samples(split.rows[part]).min() for part in in_chunks(len(split.rows)))
        if shortest < least:
            raise UserError(
                f"{split.manifest.path} has a clip of {shortest} samples, too short to mask. "
                f"Set task.min_sample_size={least} or more."
            )


def _contents(run: RunConfig, mixture: Mixture, model: Any) -> dict[str, Any]:
    facts: dict[str, Any] = {f"the audio of {run.splits[0]}.tsv": mixture.corpora[0].split(run.splits[0]).examples()}
    if len(mixture.corpora) > 1:
        parts = getattr(mixture.split(run.splits[0]), "parts", ())
        facts["the clips that each corpus adds to the mixture"] = [len(part.rows) for part in parts]
    for name in run.all_splits:
        corpus, own_name = mixture.owner(name)
        facts |= {f"the data in {name}.{suffix}": digest for suffix, digest in corpus.contents(own_name).items()}
    for head in model.loss_heads.values():
        facts |= head.identities
    return facts | {
        f"the dictionary or teacher of {each.name}": (each.symbols, each.identity) for each in model.label_sets
    }


def _start_log(run: RunConfig, world: World) -> None:
    files = [Path(file) for file in (run.folders().run / "train.log", run.common.log_file) if file]
    logging.basicConfig(
        format="%(asctime)s | %(message)s" if world.rank == 0 else f"%(asctime)s | rank {world.rank} | %(message)s",
        datefmt="%Y-%m-%d %H:%M:%S",
        level=logging.INFO if world.rank == 0 else logging.WARNING,
        handlers=[logging.StreamHandler(sys.stdout), *(LogFile(file) for file in files if file.parent.is_dir())],
        force=True,
    )
    logging.getLogger("matplotlib").setLevel(logging.WARNING)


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
    """Fit each input statistic and online teacher on rank 0 and broadcast it, unless all its tensors were `loaded`."""
    modules = {module: names for module, names in fitted_tensors(model).items() if not set(names) <= set(loaded)}

    def fit() -> dict[str, Tensor]:
        for module in modules:
            module.fit_to(functools.partial(_examples, split))
        tensors = model.state_dict()
        return {name: tensors[name] for names in modules.values() for name in names}

    if modules:
        model.load_state_dict(world.on_first(fit), strict=False)


def _label_weights(model: Any) -> dict[str, Tensor]:
    """Copy a linear label head that comes with its teachers. Only such a head can be stored with the wrong ones."""
    is_own = model.options.linear_head and model.label_sets and all(each.online_teacher for each in model.label_sets)
    return {EMBEDDINGS: model.get_parameter(EMBEDDINGS).detach().clone()} if is_own else {}


@torch.no_grad()
def _reset_mismatched_head(model: Any, split: AnySplit, initial: dict[str, Tensor], world: World) -> set[str]:
    """Give the label head its `initial` weights again if it predicts its teachers' codes no better than chance.

    MuQ is published with the head of its second stage, and the tokenizer of its first. Returns the names reset.
    """

    def beats_chance() -> bool:
        rng, loss, frames = np.random.default_rng(0), 0.0, 0
        for clip in itertools.islice(_examples(split)[1], _SCORED_EXAMPLES):
            mask = Mask.of(model.corruption.mask(rng, 1, model.framing.frames(len(clip)), None))
            scores = model.eval().terms(Batch.of(clip[None], mask=mask)).heads["labels"].masked
            loss, frames = loss + float(scores.loss.mean()), frames + len(mask.masked.places)
        return loss < frames * math.log(model.options.rq_codebook_size)

    if not initial or model.options.skip_masked or world.on_first(beats_chance):
        return set()
    model.load_state_dict(initial, strict=False)
    logger.info("The stored head does not predict the codes of the stored teacher, so it starts from fresh weights.")
    return set(initial)


class Contents(TypedDict):
    """The music of a split. It depends neither on paths and file names, nor on whether the corpus is packed."""

    name: str
    clips: int
    hours: float
    lengths: str  # a digest of the lengths of all clips
    audio: list[str | None]  # a digest of each sampled clip; None for one that could not be read


def _music_contents(mixture: Mixture, name: str, shards: list[str]) -> Contents:
    lengths, clips, hours, audio = hashlib.sha256(), 0, 0.0, []
    for corpus, own_name in map(mixture.owner, shards):
        split = corpus.split(own_name)
        for part in in_chunks(len(split.rows)):
            lengths.update(split.manifest.samples[split.rows[part]].astype(np.int64).tobytes())
        clips, hours = clips + len(split.rows), hours + split.hours
        audio += split.sampled_digests(math.ceil(_SAMPLED_CLIPS / len(shards)))
    return {"name": name, "clips": clips, "hours": hours, "lengths": lengths.hexdigest()[:16], "audio": audio}


def _music_of(run: RunConfig, mixture: Mixture) -> dict[str, list[Contents]]:
    """The training music of each corpus, and the music of each validation split."""
    contents, first = functools.partial(_music_contents, mixture), run.dataset.train_subset
    training = [contents(first, shard_names(first, run.task.sharding_data))]
    return {
        "training": [*training, *(contents(name, [name]) for name in run.task.other_splits("train"))],
        "validation": [contents(name, [name]) for name in run.valid_splits],
    }


def _change(then: Contents, now: Contents) -> str | None:
    if then["lengths"] != now["lengths"]:
        sizes = (f"{each['clips']:,} clips ({each['hours']:,.2f} hours)" for each in (then, now))
        return "it had {}, and now has {}".format(*sizes)
    pairs = [pair for pair in zip(then["audio"], now["audio"]) if all(pair)]
    changed = sum(old != new for old, new in pairs)
    return (
        f"its clips are as long as before, but {changed} of {len(pairs)} that were compared sound different"
        if changed
        else None
    )


class Music:
    """The part of a run's state that knows its music by content, to notice other music at the same path or URL.

    Loading an earlier state logs what has changed since.
    """

    def __init__(self, run: RunConfig, splits: dict[str, list[Contents]], suite: str | None, logs: bool) -> None:
        """`splits` comes from `_music_of`, and `suite` is a digest of the tasks of `task.evaluate`."""
        self._state: dict[str, Any] = {**splits, "suite": suite}
        self._ranks_by_suite = run.checkpoint.best_checkpoint_metric.startswith(SCORE_PREFIX)
        self._warn: Any = logger.warning if logs else logger.debug
        self.outdates_scores = False  # whether the checkpoints were ranked on other music

    def state_dict(self) -> dict[str, Any]:
        return self._state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._state = {key: value or state[key] for key, value in self._state.items()}  # validation may be off for now
        for use in ("training", "validation"):
            then, now = state[use], self._state[use]
            if then and len(then) != len(now):
                self._warn("The run had %d %s splits, and now has %d.", len(then), use, len(now))
            for index, (old, new) in enumerate(zip(then, now)):
                if change := _change(old, new):
                    self._warn("The %s music in the split %s has changed: %s.", use, new["name"], change)
                    self.outdates_scores |= (use, index) == ("validation", 0) and not self._ranks_by_suite
        if state["suite"] not in (None, self._state["suite"]):
            self._warn("The audio or the labels of task.evaluate have changed.")
            self.outdates_scores |= self._ranks_by_suite
