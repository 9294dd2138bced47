"""Tables whose audio is never read."""

from mert_plugin.evaluation.annotations import read_annotation
from mert_plugin.evaluation.sheets import Cell
from mert_plugin.evaluation.suites import Task
from mert_plugin.evaluation.table import read_table


def table_of(folder, kind, targets, probe="linear", **columns):
    """`targets`: cells, or cells by column."""
    targets = targets if isinstance(targets, dict) else {"target": targets}
    columns = {**targets, **columns}
    lines = ["\t".join(["path", *columns])]
    for number, cells in enumerate(zip(*columns.values())):
        (folder / f"{number}.wav").touch()
        lines.append("\t".join([f"{number}.wav", *map(str, cells)]))
    (folder / "table.csv").write_text("\n".join(lines), encoding="utf-8")
    return read_table(Task("task", folder / "table.csv", tuple(targets), kind, None, probe))


def table_from(folder, text, kind=None, **options):
    """`text` has a column `target`, and may name the files 0.wav to 11.wav."""
    for number in range(12):
        (folder / f"{number}.wav").touch()
    (folder / "table.csv").write_text(text, encoding="utf-8")
    return read_table(Task("task", folder / "table.csv", ("target",), kind, **options))


def annotation_of(folder, kind, content, name="notes.txt", target="target", **options):
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return read_annotation(Cell(name, folder / "t.csv", 2), Task("task", folder / "t.csv", (target,), kind, **options))
