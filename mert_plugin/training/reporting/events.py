"""TensorBoard event files. None is held open, since a mounted bucket uploads a file only when it is closed."""

import io
import itertools
import struct
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

from google.protobuf.message import DecodeError
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from mert_plugin.storage.writes import append, whole_file

_FILES = "events.out.tfevents.*"
_HEADER_BYTES, _FOOTER_BYTES = 12, 4  # a record: length, checksum, event, checksum
_FILE_BYTES = 4 << 20  # start a new file at this size: where appending fails, each write rewrites the file


def _events(content: bytes) -> Iterator[tuple[Event, int]]:
    """Yield each event with the offset of its end, up to the first record that is incomplete."""
    end = 0
    while end + _HEADER_BYTES <= len(content):
        start = end + _HEADER_BYTES
        (length,) = struct.unpack_from("<Q", content, end)
        if (end := start + length + _FOOTER_BYTES) > len(content):
            return
        try:
            event = Event.FromString(content[start : start + length])
        except DecodeError:
            return
        yield event, end


def cut_events(folder: Path, step: int) -> None:
    """Remove the events after `step`, which a restarted run will log again.

    They are kept beside their file, under a name that TensorBoard does not read.
    """
    for path in sorted(folder.glob(_FILES)):
        content = path.read_bytes()
        end = max(
            (end for _, end in itertools.takewhile(lambda each: each[0].step <= step, _events(content))), default=0
        )
        if end < len(content):
            with whole_file(folder / f"superseded{path.name.partition('tfevents')[2]}.after_{step}") as file:
                file.write(content[end:])
            with whole_file(path) as file:
                file.write(content[:end])


class EventWriter:
    def __init__(self, folder: Path, updates: int) -> None:
        """`updates` is the number of updates that the run has already made."""
        folder.mkdir(parents=True, exist_ok=True)
        cut_events(folder, updates or -1)  # a warm start validates at step 0
        self._folder, self._size = folder, _FILE_BYTES
        restart = Event(step=updates + 1, session_log=SessionLog(status=SessionLog.START))
        self._write([restart] if updates else [])  # tells a running TensorBoard to drop the later steps too

    def scalars(self) -> Iterator[tuple[int, dict[str, float]]]:
        """Yield each step that is in the files, with its numbers."""
        for path in sorted(self._folder.glob(_FILES)):
            for event, _ in _events(path.read_bytes()):
                if values := {
                    each.tag: each.simple_value for each in event.summary.value if each.HasField("simple_value")
                }:
                    yield event.step, values

    def add(self, step: int, summaries: Iterable[Summary]) -> None:
        self._write([Event(step=step, summary=Summary(value=[v for each in summaries for v in each.value]))])

    def _write(self, events: list[Event]) -> None:
        if self._size >= _FILE_BYTES:  # TensorBoard reads the files in the order of their names
            seconds, rest = divmod(time.time_ns(), 10**9)
            self._file, self._size = self._folder / f"events.out.tfevents.{seconds:010d}.{rest:09d}", 0
            events = [Event(file_version="brain.Event:2"), *events]
        records = RecordWriter(content := io.BytesIO())
        for event in events:
            event.wall_time = time.time()
            records.write(event.SerializeToString())
        append(self._file, content.getvalue())
        self._size += content.tell()
