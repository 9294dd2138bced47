"""The rule for every `--out`: it records what made it, has one writer, and loses only that work's own files."""

import logging
import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from mert_plugin.core.errors import UserError, lack_of_space, listed
from mert_plugin.core.files import file_digest, locked, read_json, write_json

logger = logging.getLogger(__name__)

OUTPUT_FORMAT = 1
_HIDDEN = ".mert"  # the start of the names of the record, the lock and the staged files


class Occupied(UserError):
    """The output belongs to other work. Nothing in it has changed."""


@dataclass(frozen=True)
class Provenance:
    """What made an output."""

    settings: dict[str, Any] = field(default_factory=dict)  # later work must have the same; a key is a user's word
    subjects: dict[str, list[str]] = field(default_factory=dict)  # it must cover these, each by any of its identities
    files: dict[str, list[str]] = field(default_factory=dict)  # the digests that each file may have
    progress: dict[str, Any] = field(default_factory=dict)  # the command's own notes


class Output:
    """A folder, or one file, that this process has locked. `claimed` gives it."""

    def __init__(self, path: Path, command: str, is_file: bool = False) -> None:
        self.path, self.folder = path, path.parent if is_file else path
        prefix = f".{path.name}{_HIDDEN}" if is_file else _HIDDEN
        self.lock, self.staged = self.folder / f"{prefix}.lock", self.folder / f"{prefix}.staged"
        self._command, self._record = command, self.folder / f"{prefix}.{command}.json"
        self.earlier: Provenance | None = None

    def read_record(self) -> Provenance | None:
        if not self._record.is_file():
            return None
        try:
            stored = dict(read_json(self._record))
            if stored.pop("format") > OUTPUT_FORMAT:
                raise UserError(f"{self._record} has a format newer than this release's. Upgrade mert_plugin.")
            return Provenance(**stored)
        except (KeyError, TypeError, ValueError):
            raise UserError(f"{self._record} is damaged. Restore it from a copy, or give another folder.") from None

    def other_commands(self) -> list[str]:
        """The other commands that have a record in the folder."""
        records = self.path.glob(f"{_HIDDEN}.*.json") if self.path.is_dir() else ()
        return [record.name.split(".")[2] for record in records if record != self._record]

    def is_empty(self) -> bool:
        """Whether the output holds nothing. Hidden files do not count, since `rm DIR/*` leaves them."""
        if self.path.is_file():
            return not self.path.stat().st_size
        return not self.path.exists() or all(name.startswith(".") for name in os.listdir(self.path))

    def has_lost(self, record: Provenance) -> bool:
        """Whether the record lists files, and all of them are gone."""
        return bool(record.files) and not any((self.folder / name).exists() for name in record.files)

    def refusal(self, reason: str) -> Occupied:
        kind = "folder" if self.path == self.folder else "file"
        return Occupied(f"{self.path} {reason}. Nothing was changed. Name a new {kind}, or move this one away.")

    def require_same(self, new: Provenance) -> None:
        """Refuses work that does not continue the earlier one."""
        if self.earlier is None:
            return
        settings, subjects = self.earlier.settings, self.earlier.subjects
        if others := [name for name, value in settings.items() if new.settings.get(name) != value]:
            raise self.refusal(f"was begun with another {' and another '.join(others)}")
        known = {identity for identities in new.subjects.values() for identity in identities}
        lost = [name for name, identities in subjects.items() if known.isdisjoint(identities)]
        if lost or len(subjects) > len(new.subjects):
            names = listed(lost or [name for name in subjects if name not in new.subjects], 3)
            raise self.refusal(f"holds what `mert {self._command}` made of {names}, which this command would replace")

    def as_found(self, names: Iterable[str]) -> dict[str, list[str]]:
        return {name: [file_digest(self.folder / name)] for name in names if (self.folder / name).is_file()}

    def _is_own(self, name: str) -> bool:
        path, digests = self.folder / name, self.earlier.files.get(name, []) if self.earlier else []
        return path.is_file() and (not path.stat().st_size or (bool(digests) and file_digest(path) in digests))

    def require_own(self, names: Iterable[str]) -> None:
        """Refuses if one of these files is there, and is not as the earlier work left it."""
        if theirs := [name for name in names if os.path.lexists(self.folder / name) and not self._is_own(name)]:
            raise self.foreign(theirs)

    def foreign(self, names: Iterable[object]) -> Occupied:
        return Occupied(
            f"{listed((self.folder / str(name) for name in names), 3)} would be replaced, and is not what this command "
            "wrote there: it was edited, or is another's. Move it away, or write to another place."
        )

    def record(self, new: Provenance) -> None:
        write_json(self._record, {"format": OUTPUT_FORMAT, **vars(new)})
        self.earlier = new

    def forget(self) -> None:
        for record in (self._record, *(self.folder / f"{_HIDDEN}.{name}.json" for name in self.other_commands())):
            record.unlink(missing_ok=True)

    def publish(self, new: Provenance) -> None:
        """The staged files take the place of the earlier work's. After a kill at any point, all are still its own."""
        names = sorted(path.relative_to(self.staged).as_posix() for path in self.staged.rglob("*") if path.is_file())
        self.require_own(names)
        earlier, files = self.earlier or new, {name: [file_digest(self.staged / name)] for name in names}
        outdated = [name for name in earlier.files.keys() - files if self._is_inside(name) and self._is_own(name)]
        either = {name: [*earlier.files.get(name, ()), *digests] for name, digests in files.items()}
        for name in names:
            with open(self.staged / name, "rb") as file:
                os.fsync(file.fileno())
        self.record(replace(earlier, files=earlier.files | either))
        for name in outdated:
            (self.folder / name).unlink()
        for name in names:
            (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
            os.replace(self.staged / name, self.folder / name)
        self.record(replace(new, files=files))

    def _is_inside(self, name: str) -> bool:
        """Whether `name` lies in the output folder. A record that came with a download may name any file."""
        return (self.folder / name).resolve().is_relative_to(self.folder.resolve())


@contextmanager
def claimed(
    path: Path,
    command: str,
    read: Callable[[Output], Provenance | None] = Output.read_record,
    is_file: bool = False,
    wait: bool = False,
) -> Iterator[Output]:
    """Locks `path` for `mert COMMAND`. `read` gives its record, and may make one up for an earlier release's output.

    A folder that was made here, and has stayed empty, goes again.
    """
    output = Output(path, command, is_file)
    if path.exists() and not (path.is_file() if is_file else path.is_dir()):
        raise output.refusal(f"is not a {'file' if is_file else 'folder'}")
    with ExitStack() as stack:
        try:
            for folder in [each for each in (*output.folder.parents[::-1], output.folder) if not each.exists()]:
                folder.mkdir(parents=True, exist_ok=True)
                stack.callback(_remove_if_empty, folder)
            stack.enter_context(_lock(output, wait))
            shutil.rmtree(output.staged, ignore_errors=True)
            stack.callback(shutil.rmtree, output.staged, ignore_errors=True)
            output.staged.mkdir()
            output.earlier = _earlier_work(output, read)
            yield output
        except Exception as error:
            if isinstance(error, UserError) or not (reason := lack_of_space(error)):
                raise
            raise UserError(
                f"Cannot finish {getattr(error, 'filename', None) or path}: {reason}. What was finished is kept. "
                "Free some space, or raise the limit, and run the same command again."
            ) from None


def _earlier_work(output: Output, read: Callable[[Output], Provenance | None]) -> Provenance | None:
    """The work that the output holds. A record whose files have all been deleted does not count."""
    if output.is_empty():
        output.forget()
        return None
    earlier = read(output)
    if earlier is None and (others := output.other_commands()):
        raise output.refusal(f"holds something other than this command's work: that of `mert {others[0]}`")
    return None if earlier and output.has_lost(earlier) else earlier


@contextmanager
def _lock(output: Output, wait: bool) -> Iterator[None]:
    """The file goes with the lock, so that none is left among the results. filelock then opens it anew."""
    with ExitStack() as stack:
        try:
            stack.enter_context(locked(output.lock, wait=False))
        except BlockingIOError:
            if not wait:
                raise Occupied(
                    f"Another `mert` command is writing to {output.path}. Wait for it, or write to another place."
                ) from None
            logger.warning("Another `mert` command is writing to %s. Waiting for it.", output.path)
            stack.enter_context(locked(output.lock))
        stack.callback(output.lock.unlink, missing_ok=True)
        yield


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()
