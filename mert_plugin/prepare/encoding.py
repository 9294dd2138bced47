"""Getting a teacher, by fitting it or from elsewhere, and running it over clips. This imports torch."""

import dataclasses
import functools
import itertools
import json
import logging
import shutil
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from mert_plugin.config.paths import absolute
from mert_plugin.config.task import SAMPLE_RATE_HZ, teacher_name
from mert_plugin.core import parallel
from mert_plugin.core.errors import UserError, listed
from mert_plugin.core.files import locked, partial_name
from mert_plugin.core.parallel import RankInfo, in_threads
from mert_plugin.core.stores import store_at
from mert_plugin.data.generations import read_generation, read_stored_file
from mert_plugin.data.layout import Layout
from mert_plugin.data.provenance import TEACHERS_FOLDER, identities
from mert_plugin.encoders.checkpoints.format import (
    EXTERNAL_MODEL,
    Files,
    labels_without_teacher,
    paths_in,
    read_files,
    teacher_files,
)
from mert_plugin.encoders.checkpoints.sources import read_source
from mert_plugin.prepare.destination import lock_file
from mert_plugin.prepare.storage import ClipAudio, TrainingClips
from mert_plugin.teachers import TeacherModel
from mert_plugin.teachers.base import Setup, Teacher, build_teacher

logger = logging.getLogger(__name__)

A = TypeVar("A", bound=ClipAudio)
_SORTED_CLIPS = 20_000  # sorted by their lengths at one time
FIT_CLIPS = 2000
PIECE_SAMPLES = 60 * SAMPLE_RATE_HZ  # a longer clip is labelled piece by piece


def load_teacher(
    home: Path, name: str, model: TeacherModel | None, training: TrainingClips, share: RankInfo
) -> Teacher:
    """Fits the teacher, unless `home` has it under `teachers/` already."""
    if not training.count:
        raise UserError(f"{home} has no train.tsv with clips. Run `mert prepare SOURCE DATA` first.")
    folder, gpus = home / TEACHERS_FOLDER / name, torch.cuda.device_count()
    device = torch.device("cuda", share.local_rank % gpus) if gpus else torch.device("cpu")
    torch.set_num_threads(share.threads)
    with locked(lock_file(home, f"{name}-fit")):
        folder.mkdir(parents=True, exist_ok=True)
        try:
            setup = Setup(device=device, folder=folder, examples=functools.partial(_examples, training, share))
            setup = dataclasses.replace(setup, model=model.name, layer=model.layer) if model else setup
            return build_teacher(name, setup).to(device)
        finally:
            with suppress(OSError):  # only an empty folder goes, and another rank may be storing codes in it
                folder.rmdir()


def _examples(training: TrainingClips, share: RankInfo, seconds: float = 0) -> tuple[int, Iterator[Tensor]]:
    chosen: list[ClipAudio] = []
    samples = 0
    for row in np.random.default_rng(0).permutation(training.count):
        if len(chosen) >= FIT_CLIPS and samples >= seconds * SAMPLE_RATE_HZ:
            break
        chosen.append(training.clip(int(row)))
        samples += min(chosen[-1].samples, PIECE_SAMPLES)

    def middle(clip: ClipAudio) -> Tensor:
        samples = min(clip.samples, PIECE_SAMPLES)
        return torch.from_numpy(clip.read((clip.samples - samples) // 2, samples))

    return len(chosen), in_threads(middle, chosen, share.threads, ahead=2)


def encoded(teacher: Teacher, clips: Iterable[A], count: int, share: RankInfo) -> Iterator[tuple[A, np.ndarray]]:
    """Each of `count` clips with its codes [sets, labels], in another order."""
    with tqdm(desc=f"Labelling with {teacher.name}", total=count, unit="clip", mininterval=1, disable=not count) as bar:
        for some in parallel.batches(clips, _SORTED_CLIPS):
            for result in _encode(teacher, some, share):
                yield result
                bar.update()


@torch.no_grad()
def _encode(teacher: Teacher, clips: list[A], share: RankInfo) -> Iterator[tuple[A, np.ndarray]]:
    """A batch holds clips of one length, so no code depends on padding."""
    batches: list[list[A]] = []
    for _, group in itertools.groupby(sorted(clips, key=lambda clip: clip.samples), key=lambda clip: clip.samples):
        alike = list(group)
        batches += [alike[first : first + teacher.batch_clips] for first in range(0, len(alike), teacher.batch_clips)]
    setup, dtype = teacher.setup, np.uint16 if max(teacher.codebooks.values()) <= 2**16 else np.uint32

    def piece(batch: list[A], start: int) -> Tensor:
        waveforms = np.stack([clip.read(start, min(PIECE_SAMPLES, clip.samples - start)) for clip in batch])
        return torch.from_numpy(np.pad(waveforms, ((0, 0), (0, max(0, setup.hop_samples - waveforms.shape[1])))))

    def codes_of(part: Tensor) -> np.ndarray:
        result, count = teacher(part.to(setup.device)).cpu().numpy(), setup.label_count(part.shape[1])
        sizes = np.array(list(teacher.codebooks.values()))[:, None, None]
        is_shaped = result.ndim == 3 and result.shape[:2] == (len(sizes), len(part)) and result.shape[2] >= count
        if not is_shaped or not ((result >= 0) & (result < sizes)).all():
            wanted = f"[{len(sizes)}, {len(part)}, at least {count}]"
            raise UserError(f"The {teacher.name} teacher must give codes within its codebooks, shaped {wanted}.")
        return result[..., :count].swapaxes(0, 1)

    first_pieces = in_threads(lambda batch: piece(batch, 0), batches, min(share.threads, 4), ahead=1)
    for batch, first in zip(batches, first_pieces):
        later = (piece(batch, start) for start in range(PIECE_SAMPLES, batch[0].samples, PIECE_SAMPLES))
        codes = np.concatenate([codes_of(part) for part in itertools.chain([first], later)], axis=-1)
        yield from ((clip, own[:, : setup.label_count(clip.samples)].astype(dtype)) for clip, own in zip(batch, codes))


def teachers_of(source: str) -> Files:
    """For --teacher-from: the teachers of another corpus, of a run or of an export."""
    if generation := read_generation(store := store_at(source)):
        if not generation.teachers:
            raise UserError(f"{source} has no labels from `mert prepare --teacher`. Leave out --teacher-from.")
        packed: Files = {name: {} for name in generation.teachers}
        for path, stored in generation.files.items():
            if path.startswith(f"{TEACHERS_FOLDER}/"):
                _, name, file = path.split("/")
                packed[name][file] = torch.from_numpy(np.frombuffer(read_stored_file(store, stored), np.uint8).copy())
        return packed
    layout = Layout(folder := absolute(source), folder)
    if splits := layout.splits_found():
        known = identities(folder, layout.labels_found(splits[0]))
        if not known:
            raise UserError(f"{source} has no labels from `mert prepare --teacher`. Leave out --teacher-from.")
        return {name: read_files(paths_in(folder, name)) for name in map(teacher_name, known)}
    checkpoint = read_source(source)
    if not checkpoint.label_sets:
        raise UserError(
            f"{source} holds neither heads nor a teacher. Export it with --with-heads; or choose any --teacher, "
            "and --init-from will warm up fresh heads."
        )
    files, corpus = teacher_files(checkpoint), checkpoint.task.label_dir or checkpoint.task.corpora[0]
    if lost := labels_without_teacher(checkpoint, files):
        raise UserError(
            f"Neither {source} nor {corpus} holds the teacher of {listed(lost, 3)}. "
            "Give --teacher-from the corpus that it was trained on."
        )
    if not files:
        logger.info("%s computes its labels during training, so the corpus needs none.", source)
    return files


def _essence(files: dict[str, bytes]) -> object:
    """Return what identifies a teacher. Where its model was read from makes no difference."""
    if EXTERNAL_MODEL in files:
        return files | {EXTERNAL_MODEL: json.loads(files[EXTERNAL_MODEL]) | {"model": None}}
    return json.loads(files["model.json"])["identity"] if "model.json" in files else files


def adopt(data: Path, teachers: Files, source: str) -> None:
    """Each teacher's folder appears whole. One that is there must be the same."""
    for name, files in teachers.items():
        folder, contents = data / TEACHERS_FOLDER / name, {file: t.numpy().tobytes() for file, t in files.items()}
        if not folder.exists():
            (staged := partial_name(folder)).mkdir(parents=True)
            try:
                for file, content in contents.items():
                    (staged / file).write_bytes(content)
                staged.rename(folder)
            except OSError:
                shutil.rmtree(staged)
                if not folder.exists():  # else another rank was first
                    raise
        own = {path.name: path.read_bytes() for path in paths_in(data, name)}
        if _essence(own) != _essence(contents):
            raise UserError(
                f"{data} has another {name} teacher than {source}. To label it all anew, remove {folder} and "
                f"the {name} label files; runs on the old labels can then not go on."
            )
