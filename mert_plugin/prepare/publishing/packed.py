"""Publishing a packed corpus. All its files are written first, and one new generation then makes them the corpus."""

import shutil
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from mert_plugin.data.corpus.layout import Layout, shard_names
from mert_plugin.data.corpus.provenance import LABELS_RECORD, TEACHERS_FOLDER
from mert_plugin.data.corpus.versions import RECORD
from mert_plugin.data.packs.format import TRACK, write_index
from mert_plugin.data.packs.generation import (
    FILES,
    GENERATIONS,
    INDEXES,
    LABELS,
    PACKS,
    Generation,
    Pack,
    publish,
    read_generation,
)
from mert_plugin.data.record.header import PACKED_MARKER, read_published
from mert_plugin.data.record.tracks import IN_MANIFESTS, MANIFEST_ORDER, SEGMENT
from mert_plugin.prepare.destination import Destination
from mert_plugin.prepare.draft import Draft
from mert_plugin.prepare.labels.packed import PackLabelling, training_clips
from mert_plugin.prepare.labels.stored import StoredLabels
from mert_plugin.prepare.library import AUDIO_FOLDER
from mert_plugin.prepare.publishing import cleanup
from mert_plugin.prepare.publishing.packing import MOVES_FOLDER, move_into_packs
from mert_plugin.prepare.publishing.summary import REPORT, write_report
from mert_plugin.prepare.publishing.unpacked import Teachers, Usage, earlier_teachers
from mert_plugin.prepare.transaction import Transaction
from mert_plugin.runtime.parallel import Share
from mert_plugin.storage.writes import write_json


def publish_packed(destination: Destination, draft: Draft, teachers: Teachers, share: Share, prune: bool) -> Usage:
    store, record, old = destination.store, draft.record, draft.old.generation or Generation()
    stored = StoredLabels(destination, draft)
    move_into_packs(destination, draft, stored, share, prune)
    packs = _packs_in_use(draft, old)
    indexes = {split: _index(draft, split, packs) for split in ("train", "valid")}

    earlier = [*stored.teachers, *earlier_teachers(destination.teachers_home)]
    teachers = teachers | {name: None for name in earlier if name not in teachers}
    labellings = {name: PackLabelling(destination, name, stored, packs) for name in teachers}
    training = training_clips(destination, packs, indexes["train"])
    labels = {name: labelling.label(teachers[name], training, share) for name, labelling in labellings.items()}
    header = record.save(draft.header)

    with destination.holding():
        new = replace(
            old,
            packs=packs,
            splits={split: write_index(store, index) for split, index in indexes.items()},
            shards=header.shards,
            teachers=labels,
            files={name: file for labelling in labellings.values() for name, file in labelling.files().items()},
            record=header.as_json(),
        )
        # What is listed before we publish cannot belong to a writer that succeeds after us.
        garbage = cleanup.outdated_record_files(destination, draft, header) if new != old else set()
        unused = set()
        if deletes_audio := prune and cleanup.may_delete_audio(destination):
            unused = cleanup.names_in(destination, PACKS, LABELS, INDEXES, FILES, GENERATIONS) - new.stored_names()
        if new != old or garbage or unused:
            record.files.upload(header.files() - record.header.files())
            if not _publish(destination, draft, new):
                garbage = set()
            elif unused and cleanup.may_delete_audio(destination):  # a run may have begun on the old generation since
                garbage |= unused
        cleanup.remove_notes(destination, draft)
        cleanup.remove(destination, cleanup.names_in(destination, MOVES_FOLDER))
        cleanup.remove(destination, garbage)
        _finish_folder(destination, draft, new, deletes_audio)
    return [labelling.counts for labelling in labellings.values()]


def _publish(destination: Destination, draft: Draft, new: Generation) -> bool:
    """False if another rank has published the same."""
    draft.storeroom.look_again()
    is_unpacked_as_before = new.number or read_published(destination.store) == draft.old
    is_whole = all(pack.file in draft.storeroom.packs for pack in new.packs)
    if is_whole and is_unpacked_as_before and publish(destination.store, new):
        return True
    now = read_generation(destination.store)
    if now is None or (now.record, now.teachers) != (new.record, new.teachers):
        raise destination.overtaken()
    return False


def _packs_in_use(draft: Draft, old: Generation) -> list[Pack]:
    places = f"SELECT DISTINCT place FROM tracks WHERE place > '{PACKS}/' AND place < '{PACKS}0'"
    used = {place for (place,) in draft.record.database.run(places)} & draft.storeroom.packs.keys()
    kept = [pack for pack in old.packs if pack.file in used]
    return kept + [draft.storeroom.packs[place] for place in sorted(used - {pack.file for pack in kept})]


def _index(draft: Draft, split: str, packs: list[Pack]) -> np.ndarray:
    positions = {pack.file: position for position, pack in enumerate(packs)}

    def row(place: str, segments: bytes, content: str) -> tuple[int, ...]:
        if place not in positions:
            draft.storeroom.reader(place)  # which says that it is missing
        first, last = SEGMENT.unpack_from(segments), SEGMENT.unpack_from(segments, len(segments) - SEGMENT.size)
        return positions[place], first[0], len(segments) // SEGMENT.size, first[1], last[1], int(content, 16)

    sql = f"SELECT place, segments, content FROM tracks WHERE {IN_MANIFESTS} AND split = ? ORDER BY {MANIFEST_ORDER}"
    return np.fromiter((row(*columns) for columns in draft.record.database.run(sql, split)), TRACK)


def _finish_folder(destination: Destination, draft: Draft, new: Generation, deletes_audio: bool) -> None:
    """Writes the files that only people read, and removes those of the unpacked corpus that this one was."""
    store, data = destination.store, destination.folder
    staged = (transaction := Transaction(data)).staged if data else destination.new_scratch()
    write_json(staged / RECORD, PACKED_MARKER)
    if draft.listing is not None:
        write_report(draft, staged / REPORT)
    if data is None:
        for path in staged.iterdir():
            store.write(path.name, path)
        return
    layout = Layout(data, data)
    shards = [name for count in layout.shard_counts_found("train") for name in shard_names("train", count)]
    splits, labels = ["train", "valid", *shards], [label for each in new.teachers.values() for label in each.sets]
    files = [*map(layout.manifest, splits), *map(layout.dictionary, labels), data / LABELS_RECORD]
    files += [layout.labels(split, label) for split in splits for label in labels]
    if transaction.differs(RECORD):  # otherwise any such files are the user's
        transaction.removed |= {file.name for file in files if file.exists()}
    transaction.commit()
    # Other manifests in the folder may name the segments' files, so then these stay until --prune.
    if (data / AUDIO_FOLDER).is_dir() and (
        deletes_audio or (not layout.splits_found() and cleanup.may_delete_audio(destination))
    ):
        _remove_unpacked_files(data, draft)


def _remove_unpacked_files(data: Path, draft: Draft) -> None:
    for folder in [data / ".index", *data.glob(f"{TEACHERS_FOLDER}/*/codes-*")]:
        shutil.rmtree(folder, ignore_errors=True)
    cleanup.remove_unused_folders(data, draft.record.tracks)
    with suppress(OSError):
        (data / AUDIO_FOLDER).rmdir()
