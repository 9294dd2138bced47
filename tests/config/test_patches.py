import subprocess
import sys


def python(code, *arguments, cwd=None):
    return subprocess.run([sys.executable, *code, *arguments], capture_output=True, text=True, cwd=cwd)


def test_an_unrelated_python_imports_nothing_but_the_hook(tmp_path):
    result = python(
        ["-c", "import sys, json, yaml; print([name for name in sys.modules if 'mert_plugin' in name[:11]])"],
        cwd=tmp_path,
    )
    assert result.stdout == "['mert_plugin_hook']\n"


def test_fairseq_imports_registers_the_plugin_and_leaves_python_as_it_was(tmp_path):
    code = """
import dataclasses, importlib.machinery
before = dataclasses.dataclass, set(vars(importlib.machinery.FileFinder))
import mert_plugin.models.mert, fairseq
from argparse import Namespace
assert before == (dataclasses.dataclass, set(vars(importlib.machinery.FileFinder)))
assert fairseq.dataclass.configs.CommonConfig() == fairseq.dataclass.configs.CommonConfig()
fairseq.utils.import_user_module(Namespace(user_dir=mert_plugin.__path__[0]))
print(fairseq.tasks.TASK_REGISTRY["mert_pretraining"].__name__, fairseq.criterions.CRITERION_REGISTRY["mert"].__name__)
"""
    result = python(["-c", code], cwd=tmp_path)
    assert result.stdout.endswith("MertPretrainingTask MertCriterion\n"), result.stderr


def test_another_hydra_application_keeps_its_config_and_shows_its_own_error(tmp_path):
    (tmp_path / "config.yaml").write_text("extends: nothing\ntask:\n  size: 1\n")
    (tmp_path / "app.py").write_text(
        "import hydra\n@hydra.main(config_name='config')\ndef main(cfg):\n    raise KeyError(str(cfg))\nmain()\n"
    )
    result = python(["app.py"], cwd=tmp_path)
    assert "KeyError: \"{'extends': 'nothing', 'task': {'size': 1}}\"" in result.stderr and "etype" not in result.stderr
    assert "Could not append" in python(["app.py", "+task.size=2"], cwd=tmp_path).stderr


def test_hydra_parses_overrides_without_what_python_3_12_and_3_13_removed(tmp_path):
    code = """
import importlib.machinery, sys, typing
sys.modules.pop("typing.io", None)
if hasattr(importlib.machinery.FileFinder, "find_module"):
    del importlib.machinery.FileFinder.find_module
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.plugins import Plugins
Plugins.instance()
print(OverridesParser.create().parse_override("a=[1,2]").value(), "typing.io" in sys.modules)
"""
    result = python(["-c", code], cwd=tmp_path)
    assert result.stdout == "[1, 2] False\n", result.stderr
