"""The files of a corpus in a folder: their names, and the text of its dictionaries. This imports no NumPy."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from mert_plugin.config.task import SPECIAL_SYMBOLS
from mert_plugin.core.errors import UserError
from mert_plugin.core.files import open_text, write_text

UNFINISHED = ".unfinished"  # while `mert prepare` replaces files one by one, for lack of links


def natural_order(name: str) -> list[str | int]:
    return [int(part) if part.isdecimal() else part for part in re.split(r"(\d+)", name)]


def shard_counts(names: Iterable[str], split: str) -> list[int]:
    """Each N for which a shard SPLIT_K_N is among `names`."""
    matches = (re.fullmatch(rf"{re.escape(split)}_\d+_(\d+)", name) for name in names)
    return sorted({int(match[1]) for match in matches if match})


def labels_override(names: list[str]) -> str:
    return f"task.labels=[{','.join(names)}]"


@dataclass(frozen=True)
class Layout:
    data: Path
    label_dir: Path
    numpy_labels: bool = False

    def manifest(self, split: str) -> Path:
        return self.data / f"{split}.tsv"

    def labels(self, split: str, label: str) -> Path:
        return self.label_dir / f"{split}.{label}{'.npy' if self.numpy_labels else ''}"

    def dictionary(self, label: str) -> Path:
        return self.label_dir / f"dict.{label}.txt"

    def splits_found(self) -> list[str]:
        names = [path.stem for path in self.data.glob("*.tsv") if not path.name.startswith(".") and path.exists()]
        return sorted(names, key=natural_order)

    def shard_counts_found(self, split: str) -> list[int]:
        return shard_counts(self.splits_found(), split)

    def labels_found(self, split: str) -> list[str]:
        """The label sets that have a file for `split`, in this layout's format."""
        files = self.label_dir.glob(f"{split}.*")
        names = [file.name.removeprefix(f"{split}.") for file in files if file.exists()]
        names = [name.removesuffix(".npy") for name in names if name.endswith(".npy") == self.numpy_labels]
        leftovers = ("tsv", ".tsv", ".bak", ".orig", "~")
        return sorted((name for name in names if not name.endswith(leftovers)), key=natural_order)


def read_dictionary(path: Path, labels: Path) -> list[str]:
    """The symbol of each embedding row: fairseq's special ones, then one for each `symbol count` line.

    `labels` is the file that errors name beside it.
    """
    lines = dict.fromkeys(SPECIAL_SYMBOLS, 0)
    with open_text(path) as file:
        for number, line in enumerate(file, start=1):
            fields = line.split()
            if not fields:
                continue
            if len(fields) != 2 or not fields[1].removeprefix("-").isdecimal():
                raise UserError(
                    f"{path}, line {number}: expected `symbol count`, found {line.strip()[:40]!r}. "
                    f"{_label_file_hint(fields, labels, lines)}Write one line for each symbol of {labels}."
                )
            if fields[0] in lines:
                first = f"also on line {lines[fields[0]]}" if lines[fields[0]] else "one that fairseq adds itself"
                raise UserError(f"{path}, line {number}: the symbol {fields[0]!r} is {first}. Remove this line.")
            lines[fields[0]] = number
    if len(lines) - len(SPECIAL_SYMBOLS) < 2:
        raise UserError(
            f"{path} {'is empty' if len(lines) == len(SPECIAL_SYMBOLS) else 'has only one symbol'}, so the loss would "
            f"fall to zero with nothing learnt. Write a `symbol count` line for each symbol of {labels}."
        )
    return list(lines)


def dictionary_text(counts: Iterable[int]) -> str:
    """Every code in numeric order, used or not, so that rows stay where they are when a corpus grows."""
    return "".join(f"{code} {count}\n" for code, count in enumerate(counts))


def write_dictionary(path: Path, counts: Iterable[int]) -> None:
    write_text(path, dictionary_text(counts))


def _label_file_hint(fields: list[str], labels: Path, known: dict[str, int]) -> str:
    if len(fields) <= 3 or not labels.is_file():
        return ""
    with open_text(labels) as file:
        unknown = next((symbol for symbol in file.read(1000).split() if symbol not in known), None)
    return f"This looks like a label file: every label would be unknown, beginning with the symbol {unknown!r}. "
