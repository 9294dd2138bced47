"""One rank's run from start to end: checks, building, restoring, and then the loop."""

import gc
import logging
import sys
from contextlib import ExitStack, closing
from pathlib import Path
from typing import TYPE_CHECKING, Any

import yaml

from mert_plugin.checkpoints.folder import hold_run
from mert_plugin.checkpoints.format import LINEAGE, Checkpoint, lineage_of
from mert_plugin.checkpoints.store import CheckpointStore
from mert_plugin.checkpoints.teacher_files import TEACHER_FILES, small_teacher_files
from mert_plugin.config.run import RunConfig
from mert_plugin.data.corpus.mixture import Mixture
from mert_plugin.data.corpus.splits import in_chunks
from mert_plugin.data.corpus.versions import reading
from mert_plugin.data.loading.schedule import Position
from mert_plugin.errors import UserError
from mert_plugin.runtime import status
from mert_plugin.storage.writes import write_text
from mert_plugin.training.callbacks import Callbacks
from mert_plugin.training.distributed.world import World
from mert_plugin.training.feed import Feed
from mert_plugin.training.learning_rate import HEAD_SHARE
from mert_plugin.training.lifecycle.fitting import fit_to_corpus, label_weights, reset_mismatched_head
from mert_plugin.training.lifecycle.music import Music, music_of
from mert_plugin.training.lifecycle.parts import Parts
from mert_plugin.training.lifecycle.recipe import with_its_own_recipe
from mert_plugin.training.lifecycle.restore import stored_run, warm_start
from mert_plugin.training.lifecycle.run_state import RunState
from mert_plugin.training.lifecycle.saver import Saver
from mert_plugin.training.progress import Clock, Progress
from mert_plugin.training.reporting.reporter import LogFile, Reporter
from mert_plugin.training.reporting.training_log import TrainingLog
from mert_plugin.training.state import TrainingState
from mert_plugin.training.trainer import Trainer
from mert_plugin.training.validation.loop import check_best_metric
from mert_plugin.training.validation.ranking import Ranking
from mert_plugin.training.validation.validator import Validator

if TYPE_CHECKING:
    from mert_plugin.training.validation.scores import Scores

logger = logging.getLogger(__name__)

_HEADERS_AT_START = 64
MOST_HEAD_UPDATES = 500


def train(run: RunConfig, world: World, notes: list[str]) -> None:
    with ExitStack() as cleanup:
        folders = run.folders()
        if status.status_dir() is None:  # otherwise the launcher holds the lock
            world.on_first(lambda: cleanup.enter_context(hold_run(folders)))
        _start_log(run, world)
        for note in notes:
            logger.info(note)
        if run.task.transpose_semitones and run.task.file_labels:
            logger.info("Crops are not transposed, since the label files would no longer match them.")
        world.agree(run.shared_options(), "Start all nodes with the same options.")
        run = with_its_own_recipe(run, world)
        marked = [data for data in run.task.corpora if isinstance(data, Path) or world.rank == 0]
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
            split, initial = mixture.split(run.splits[0]), label_weights(model) if run.init_from else {}
            loaded = warm_start(run.init_from, fresh, world, heads) if run.init_from else set()
            fit_to_corpus(model, split, loaded, world)
            loaded -= reset_mismatched_head(model, split, {n: t for n, t in initial.items() if n in loaded}, world)
        lineage = lineage_of(stored or fresh)
        fresh.attachments = {
            TEACHER_FILES: world.on_first(lambda: small_teacher_files(fresh, mixture.corpora[0].layout)),
            **({LINEAGE: lineage} if lineage else {}),
        }
        fresh.weights = {}  # drop the CPU copies, since the model moves to the device

        run_state = RunState((stored or fresh).run_state)
        progress = run_state.track(
            "progress", Progress((stored or fresh).updates, Position().under(run.dataset.limits))
        )
        clock, ranking = run_state.track("clock", Clock()), run_state.track("ranking", Ranking(run))
        splits = world.on_first(lambda: music_of(run, mixture))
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


def _scores(run: RunConfig, world: World, fresh: Checkpoint) -> "Scores | None":
    if run.suite is None:
        return None
    from mert_plugin.training.validation.scores import Scores  # scikit-learn and mir_eval take a second to import

    return Scores(run.suite, world, fresh)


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
        facts |= {
            f"the data in {name}{file.removeprefix(own_name)}": d for file, d in corpus.contents(own_name).items()
        }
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
