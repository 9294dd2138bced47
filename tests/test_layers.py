"""import-linter checks the import statements. These are the imports that it cannot see: those made by name."""

import ast
import re

import pytest
from importlinter.api import read_configuration

from tests.helpers import ROOT

PACKAGE = ROOT / "mert_plugin"
LAYERS = read_configuration(str(ROOT / "pyproject.toml"))["contracts_options"][0]["layers"]


def named(source):
    """The layers whose modules `source` names in a string."""
    texts = (node.value for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Constant))
    matches = (re.fullmatch(r"mert_plugin\.(\w+)[\w.:]*", text) for text in texts if isinstance(text, str))
    return {match[1] for match in matches if match and match[1] in LAYERS}


@pytest.mark.parametrize("source", ["MODULES = {'main': 'mert_plugin.cli.main'}", "load(f'mert_plugin.cli.{name}')"])
def test_the_check_sees_a_module_in_a_string(source):
    assert named(source) == {"cli"}


def test_imports_by_name_point_down():
    upward = [
        f"{file} names {other}"
        for rank, own in enumerate(LAYERS)
        for file in PACKAGE.glob(f"{own}/**/*.py")
        for other in named(file.read_text()) & set(LAYERS[:rank])
    ]
    assert upward == []
