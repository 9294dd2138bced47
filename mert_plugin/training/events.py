"""Cuts from TensorBoard's files the steps that a restarted run will take again."""

import struct
from pathlib import Path

from google.protobuf.message import DecodeError
from tensorboard.compat.proto.event_pb2 import Event

from mert_plugin.files import whole_file

_HEADER_BYTES, _FOOTER_BYTES = 12, 4  # a record: length, checksum, event, checksum


def _end_of_step(content: bytes, step: int) -> int:
    """Where the first record begins that is torn or later than `step`."""
    end = 0
    while end + _HEADER_BYTES <= len(content):
        start = end + _HEADER_BYTES
        (length,) = struct.unpack_from("<Q", content, end)
        if start + length + _FOOTER_BYTES > len(content):
            break
        try:
            if Event.FromString(content[start : start + length]).step > step:
                break
        except DecodeError:
            break
        end = start + length + _FOOTER_BYTES
    return end


def cut_events(folder: Path, step: int) -> None:
    """What is cut stays beside its file, under a name that TensorBoard does not read."""
    for path in sorted(folder.glob("events.out.tfevents.*")):
        content = path.read_bytes()
        end = _end_of_step(content, step)
        if end < len(content):
            with whole_file(folder / f"superseded{path.name.partition('tfevents')[2]}.after_{step}") as file:
                file.write(content[end:])
            with whole_file(path) as file:
                file.write(content[:end])
