"""The package's layout: imports point down, and no folder is a long flat list."""

import ast
import re

import pytest

from tests.helpers import ROOT

PACKAGE = ROOT / "mert_plugin"
# Each may import only those after it.
LAYERS = [
    *("hooks", "cli", "bench", "finetuning", "launch", "training", "hear", "harnesses", "evaluation", "inference"),
    *("tasks", "criterions", "models", "optim", "prepare", "teachers", "encoders", "checkpoints", "data", "tables"),
    *("music", "audio", "dsp", "compat", "config", "runtime", "storage", "groups", "errors"),
]
USING_A_MODEL = {"finetuning", "evaluation", "inference"}
MOST_MODULES = 13


def imported(source):
    """The layers that `source` imports: by a statement, or by a module's name in a string."""
    names = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, "Relative imports would escape this check."
            names += [f"{node.module}.{alias.name}" for alias in node.names]
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            names.append(node.value)
    matches = (re.fullmatch(r"mert_plugin\.(\w+)[\w.:]*", name) for name in names)
    return {match[1] for match in matches if match and match[1] in LAYERS}


def modules():
    files = (file.relative_to(PACKAGE) for file in PACKAGE.rglob("*.py"))
    return [(file.parts[0].removesuffix(".py"), file) for file in files if not file.parts[0].startswith("__")]


@pytest.mark.parametrize(
    "source",
    [
        "import mert_plugin.cli.main",
        "from mert_plugin import cli",
        "def late():\n    from mert_plugin.cli.main import main",
        "MODULES = {'main': 'mert_plugin.cli.main'}",
        "import_module(f'mert_plugin.cli.{name}')",
    ],
)
def test_the_check_sees_each_way_to_import(source):
    assert imported(source) == {"cli"}


def test_imports_point_down():
    upward = [
        f"{file} imports {other}"
        for own, file in modules()
        for other in imported((PACKAGE / file).read_text())
        if LAYERS.index(other) < LAYERS.index(own)
    ]
    assert upward == []


def test_pretraining_imports_what_uses_a_model_only_for_its_scores():
    files = (file for own, file in modules() if own in ("launch", "training"))
    assert [str(f) for f in files if imported((PACKAGE / f).read_text()) & USING_A_MODEL] == [
        "training/validation/scores.py"
    ]


def test_no_folder_is_a_long_flat_list():
    folders = {file.parent for _, file in modules()}
    counts = {str(folder): len(list((PACKAGE / folder).glob("[!_]*.py"))) for folder in folders}
    assert {folder: count for folder, count in counts.items() if count > MOST_MODULES} == {}
