"""Tables whose audio is never read."""

from mert_plugin.evaluation.suite import Task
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
