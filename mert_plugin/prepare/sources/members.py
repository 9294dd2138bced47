"""What the readers of all kinds of archives have in common."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass

MOST_MEMBER_BYTES = 1 << 30  # 100 minutes of uncompressed CD audio
TOO_LARGE = f"too large: the limit for a file in an archive is {MOST_MEMBER_BYTES >> 30} GiB, so extract this one"
_AUDIO_START = re.compile(
    rb"fLaC|OggS|ID3[\2-\4]|\xff[\xf2\xf3\xfa\xfb]|RIFF.{4}WAVE|FORM.{4}AIF|.{4}ftypM4A", re.DOTALL
)


def starts_as_audio(content: bytes) -> bool:
    return _AUDIO_START.match(content) is not None


class ArchiveError(Exception):
    """An archive or one of its members cannot be read. The message says why, without naming it."""


@dataclass(frozen=True)
class Member:
    """A file in an archive. Its `name` is only a label, and is never used as a path."""

    name: str
    size: int
    blocks: Callable[[], Iterable[bytes]]  # works only until the next member is requested; may raise ArchiveError
    is_audio: bool = False  # whatever its name suggests
    artist: str = ""


def refusal(reason: str) -> Callable[[], Iterable[bytes]]:
    """The `blocks` of a member that cannot be read."""

    def refuse() -> Iterable[bytes]:
        raise ArchiveError(reason)

    return refuse
