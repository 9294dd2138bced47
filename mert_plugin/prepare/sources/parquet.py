"""Reading the audio in a Parquet file, as Hugging Face's `datasets` writes it."""

import functools
import io
import itertools
import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import IO, Any

import numpy as np
import soundfile

from mert_plugin.errors import UserError
from mert_plugin.prepare.sources.members import MOST_MEMBER_BYTES, ArchiveError, Member, refusal, starts_as_audio
from mert_plugin.prepare.sources.names import ARTIST_KEYS, AUDIO_SUFFIXES

_IMAGE_STARTS = (b"\x89PNG", b"\xff\xd8\xff")
_NO_AUDIO = "unreadable: its row holds no audio, or only the path of a file"
_SMALL_BYTES, _MOST_EXPANSION = 1 << 27, 20  # no music compresses that well
_CONTAINERS = {"Value", "List", "LargeList", "Sequence"}  # types of `datasets` that do not say what their bytes are


def parquet_members(file: IO[bytes]) -> Iterator[Member]:
    """One member for each audio file in a row. Only the columns of the audio and of the artist are read."""
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError:
        raise UserError('The source holds Parquet files, which need pyarrow: pip install ".[parquet]"') from None
    try:
        table = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
        if not (columns := _audio_columns(table)):
            raise ArchiveError("a table without a column of audio")
        artists = [name for name in table.schema_arrow.names if name.lower() in ARTIST_KEYS][:1]
        first_row = 0
        for number in range(table.num_row_groups):
            if rows := table.metadata.row_group(number).num_rows:
                yield from _row_group(table, number, first_row, columns, artists)
            first_row += rows
    except (pyarrow.ArrowException, ValueError) as error:
        raise ArchiveError(f"unreadable: the table is damaged ({error})") from None
    except OSError as error:
        raise ArchiveError(f"unreadable: {error.strerror or error}") from error


def _fields(kind: Any) -> list[Any]:
    """Of a struct; or the one field of a list."""
    return [kind.field(number) for number in range(kind.num_fields)]


def _is_cell(kind: Any) -> bool:
    names = {field.name for field in _fields(kind)}
    return "bytes" in names or {"array", "sampling_rate"} <= names


def _is_binary(kind: Any) -> bool:
    return "binary" in str(kind) and not kind.num_fields


def _holds(kind: Any, is_wanted: Callable[[Any], bool]) -> bool:
    return is_wanted(kind) or any(_holds(field.type, is_wanted) for field in _fields(kind))


def _audio_columns(table: Any) -> list[str]:
    features = {}
    with suppress(ValueError, KeyError, TypeError):
        features = dict(json.loads(table.schema_arrow.metadata[b"huggingface"])["info"]["features"])

    def holds_audio(column: Any) -> bool:
        if _holds(column.type, _is_cell):
            declared = set(re.findall(r'"_type": "(\w+)"', json.dumps(features.get(column.name))))
            return not declared or not declared.isdisjoint(("Audio", "Video")) or declared <= _CONTAINERS
        if not _holds(column.type, _is_binary):
            return False
        if "audio" in column.name.lower() or f".{column.name.lower()}" in AUDIO_SUFFIXES:
            return True
        rows = table.iter_batches(batch_size=1, columns=[column.name], use_threads=False)
        contents = (content for row in rows for content, _ in _files(row.column(0)[0]) if content)
        return any(map(starts_as_audio, itertools.islice(contents, 16)))

    return [column.name for column in table.schema_arrow if holds_audio(column)]


def _row_group(table: Any, number: int, first_row: int, columns: list[str], artists: list[str]) -> Iterator[Member]:
    group = table.metadata.row_group(number)
    every = map(group.column, range(group.num_columns))
    chunks = [
        chunk for chunk in every if any(f"{chunk.path_in_schema}.".startswith(f"{name}.") for name in columns + artists)
    ]
    size, stored = (
        sum(getattr(chunk, f"total_{kind}_size") for chunk in chunks) for kind in ("uncompressed", "compressed")
    )
    # pyarrow expands a page whole, and a page may hold the whole group. These sizes are known without expanding it.
    if size > max(_SMALL_BYTES, _MOST_EXPANSION * stored) or size > MOST_MEMBER_BYTES * len(columns) * group.num_rows:
        reason = f"too large: these rows expand from {stored:,} to {size:,} bytes; extract their audio"
        yield Member(f"{first_row:06d} to {first_row + group.num_rows - 1:06d}", 0, refusal(reason), is_audio=True)
        return
    batches = table.iter_batches(batch_size=1, row_groups=[number], columns=columns + artists, use_threads=False)
    for row, batch in enumerate(batches, start=first_row):
        artist = batch.column(artists[0])[0].as_py() if artists else None
        for column in columns:
            files = list(_files(batch.column(column)[0])) or [(None, "")]
            for place, (content, path) in enumerate(files):
                name = path or f"{row:06d}"
                if len(columns) > 1 or len(files) > 1:  # the files of a row have one stem, and so one split
                    name = f"{row:06d}.{column}" + f"-{place}" * (len(files) > 1)
                is_audio = not (content or b"").startswith(_IMAGE_STARTS)
                blocks = refusal(_NO_AUDIO) if content is None else functools.partial(list, [content])
                yield Member(name, len(content or b""), blocks, is_audio, str(artist or ""))


def _files(cell: Any) -> Iterator[tuple[bytes | None, str]]:
    """The bytes of each audio file in a cell, at any depth, and its name if the table gives one."""
    if not (_holds(cell.type, _is_cell) or _holds(cell.type, _is_binary)):
        return
    if not cell.is_valid or _is_binary(cell.type):
        yield cell.as_py(), ""
    elif not _is_cell(cell.type):
        for part in cell.values() if hasattr(cell, "keys") and callable(cell.values) else cell.values:
            yield from _files(part)
    elif "bytes" in cell and cell["bytes"].type.num_fields:  # a list of cells, stored as a cell of lists
        yield from _files(cell["bytes"])
    else:
        content = cell["bytes"].as_py() if "bytes" in cell else None
        path = str(cell["path"].as_py() or "") if "path" in cell else ""
        yield content if isinstance(content, bytes) else _wav(cell), path


def _wav(cell: Any) -> bytes | None:
    """From decoded samples: one list, or a list of channels or of frames."""
    with suppress(AttributeError, KeyError, TypeError, ValueError, OverflowError, soundfile.SoundFileError):
        values = cell["array"].values
        if values.type.num_fields:
            samples = values.flatten().to_numpy(zero_copy_only=False).reshape(len(values), -1)
            if set(values.value_lengths().unique().to_pylist()) != {samples.shape[1]}:
                return None
            samples = samples.T if samples.shape[0] < samples.shape[1] else samples
        else:
            samples = values.to_numpy(zero_copy_only=False)
        if samples.dtype.kind == "i":  # the type may be wider than the samples
            peak = np.abs(samples, dtype=np.float64).max()
            samples = samples / next((full for full in (2**15, 2**23) if peak <= full), 2**31)
        samples = samples.astype(np.float32)
        soundfile.write(wav := io.BytesIO(), samples, round(cell["sampling_rate"].as_py()), "FLOAT", format="WAV")
        return wav.getvalue()
    return None
