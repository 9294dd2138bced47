"""Labels a corpus with a teacher. Each clip's codes are kept, so a killed run continues and new audio adds to them."""

import itertools
import os
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from mert_plugin.config.options import SAMPLE_RATE_HZ
from mert_plugin.data.audio import ClipError, file_of, read_crop
from mert_plugin.data.dictionary import write_dictionary
from mert_plugin.data.index_cache import digest
from mert_plugin.data.layout import Layout
from mert_plugin.data.manifest import Manifest
from mert_plugin.data.provenance import TEACHERS_FOLDER
from mert_plugin.errors import UserError
from mert_plugin.files import locked, read_json, whole_file, write_json
from mert_plugin.prepare.corpus_builder import lock_file
from mert_plugin.prepare.workers import Share, in_threads
from mert_plugin.teachers.base import Setup, Teacher, build_teacher

FIT_CLIPS = 2000
PIECE_SAMPLES = 60 * SAMPLE_RATE_HZ  # a longer clip is labelled piece by piece


class Clip(NamedTuple):
    manifest: Manifest
    row: int
    samples: int
    key: str  # changes with the file

    def read(self, start: int, samples: int) -> Tensor:
        try:
            return torch.from_numpy(read_crop(self.manifest.audio(self.row), start, samples, SAMPLE_RATE_HZ))
        except ClipError as error:
            raise _unusable(self.manifest, self.row, str(error)) from None


def _unusable(manifest: Manifest, row: int, reason: str | None) -> UserError:
    return UserError(f"{manifest.where(row)}: {manifest.audio(row)}: {reason}. Mend the file or remove the line.")


def _clips(manifest: Manifest) -> list[Clip]:
    clips = []
    for row, samples in enumerate(manifest.samples.tolist()):
        try:
            stat = os.stat(file_of(manifest.audio(row)))
        except OSError as error:
            raise _unusable(manifest, row, error.strerror) from None
        clips.append(Clip(manifest, row, samples, digest(manifest.name(row), samples, stat.st_size, stat.st_mtime_ns)))
    return clips


def label_corpus(data: Path, name: str, model: str | None, share: Share) -> dict[str, list[int]]:
    """Writes label files and dictionaries for every manifest. Returns how often each code occurs in training."""
    layout, folder = Layout(data, data), data / TEACHERS_FOLDER / name
    splits = {split: _clips(Manifest(layout.manifest(split))) for split in layout.splits_found()}
    training = list({c.key: c for split, clips in splits.items() if split.startswith("train") for c in clips}.values())
    if not any(clip.samples for clip in training):
        raise UserError(f"{data} has no train.tsv with clips. Run `mert prepare AUDIO_DIR DATA` first.")
    gpus = torch.cuda.device_count()
    device = torch.device("cuda", share.local_rank % gpus) if gpus else torch.device("cpu")
    torch.set_num_threads(share.threads)
    with locked(lock_file(data, "corpus")):
        if not folder.is_dir() and (foreign := sorted(data.glob(f"train*.{name}_*"))):
            raise UserError(
                f"{foreign[0]} is from another tool, and would be overwritten. Move those labels away first."
            )
        folder.mkdir(parents=True, exist_ok=True)
        try:
            teacher = build_teacher(
                name, Setup(device=device, folder=folder, examples=lambda: _examples(training, share), model=model)
            ).to(device)
        finally:
            if not any(folder.iterdir()):
                folder.rmdir()

    codes = folder / f"codes-{teacher.identity[:8]}"
    every = list({clip.key: clip for clips in splits.values() for clip in clips}.values())
    for turn in range(share.ranks):  # our own share first; then we wait for the others', or do those of absent ranks
        rank = (share.rank + turn) % share.ranks
        with locked(lock_file(data, f"{name}-{rank}")):
            _encode(
                teacher, [c for c in every[rank :: share.ranks] if not _codes_file(codes, c).is_file()], codes, share
            )
    with locked(lock_file(data, "corpus")):
        return _write_labels(layout, teacher, splits, codes)


def _examples(clips: list[Clip], share: Share) -> tuple[int, Iterator[Tensor]]:
    clips = [clip for clip in clips if clip.samples]
    chosen = [clips[index] for index in np.random.default_rng(0).permutation(len(clips))[:FIT_CLIPS]]

    def middle(clip: Clip) -> Tensor:
        samples = min(clip.samples, PIECE_SAMPLES)
        return clip.read((clip.samples - samples) // 2, samples)

    return len(chosen), in_threads(middle, chosen, share.threads, ahead=2)


def _codes_file(codes: Path, clip: Clip) -> Path:
    return codes / clip.key[:2] / f"{clip.key}.npy"


def _encode(teacher: Teacher, clips: list[Clip], codes: Path, share: Share) -> None:
    """A batch holds clips of one length, so no code depends on padding."""
    batches: list[list[Clip]] = []
    for _, group in itertools.groupby(sorted(clips, key=lambda clip: clip.samples), key=lambda clip: clip.samples):
        alike = list(group)
        batches += [alike[first : first + teacher.batch_clips] for first in range(0, len(alike), teacher.batch_clips)]

    def piece(batch: list[Clip], start: int) -> Tensor:
        waveforms = torch.stack([clip.read(start, min(PIECE_SAMPLES, clip.samples - start)) for clip in batch])
        return torch.nn.functional.pad(waveforms, (0, max(0, teacher.setup.hop_samples - waveforms.shape[1])))

    first_pieces = in_threads(lambda batch: piece(batch, 0), batches, min(share.threads, 4), ahead=1)
    with tqdm(
        desc=f"Labelling with {teacher.name}", total=len(clips), unit="clip", mininterval=1, disable=not clips
    ) as bar:
        for batch, first in zip(batches, first_pieces):
            later = (piece(batch, start) for start in range(PIECE_SAMPLES, batch[0].samples, PIECE_SAMPLES))
            encoded = np.concatenate(
                [
                    teacher(part.to(teacher.setup.device)).transpose(0, 1).cpu().numpy()
                    for part in itertools.chain([first], later)
                ],
                axis=-1,
            )
            for clip, result in zip(batch, encoded):
                _codes_file(codes, clip).parent.mkdir(parents=True, exist_ok=True)
                with whole_file(_codes_file(codes, clip), sync=False) as file:
                    np.save(file, result[:, : teacher.setup.label_count(clip.samples)].astype(np.uint16))
            bar.update(len(batch))


def _write_labels(layout: Layout, teacher: Teacher, splits: dict[str, list[Clip]], codes: Path) -> dict[str, list[int]]:
    def state() -> str:
        files = [layout.labels(split, name) for split in splits for name in teacher.codebooks]
        files += map(layout.dictionary, teacher.codebooks)
        stats = [(file.stat().st_size, file.stat().st_mtime_ns) for file in files if file.is_file()]
        return digest(stats, [(split, [clip.key for clip in clips]) for split, clips in splits.items()])

    record = codes / "written.json"
    if record.is_file() and (written := read_json(record))["state"] == state():  # by another rank, or an earlier run
        return {name: written["counts"][name] for name in teacher.codebooks}
    counts = {name: np.zeros(size, np.int64) for name, size in teacher.codebooks.items()}
    words = np.array([str(code).encode() for code in range(max(teacher.codebooks.values()))], object)
    counted = set()
    for split, clips in splits.items():
        with ExitStack() as stack:
            files = [stack.enter_context(whole_file(layout.labels(split, name))) for name in teacher.codebooks]
            for clip in clips:
                is_new = split.startswith("train") and clip.key not in counted
                counted.add(clip.key)
                for file, count, row in zip(files, counts.values(), _read_codes(_codes_file(codes, clip))):
                    file.write(b" ".join(words[row]) + b"\n")
                    if is_new:
                        count += np.bincount(row, minlength=len(count))
    totals = {name: count.tolist() for name, count in counts.items()}
    for name, total in totals.items():
        write_dictionary(layout.dictionary(name), total)
        for stale in layout.data.glob(f"train_*_*.{name}"):  # of shards that are gone
            if stale.stem not in splits:
                stale.unlink()
    write_json(record, {"state": state(), "counts": totals})
    return totals


def _read_codes(file: Path) -> np.ndarray:
    try:
        return np.load(file)
    except (ValueError, EOFError):
        file.unlink()
        raise UserError(f"{file} was damaged, and has been removed. Run the same command again.") from None
