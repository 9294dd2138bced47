"""What programs and stored files may rely on. `interface.json` may gain entries, but never lose one."""

import ast
import json
import shutil

import pytest
import torch

import mert_plugin
from mert_plugin.cli.main import COMMANDS, command_parser
from mert_plugin.config import support
from mert_plugin.config.presets import PRESET_DIR
from mert_plugin.launch.plan import Request, make_plan
from mert_plugin.launch.summary import summary
from mert_plugin.prepare.synthesis import write_music
from tests.helpers import ROOT, assert_close, prepare
from tests.runs import train

FORMAT_1 = ROOT / "tests" / "format_1"
# Each may import only those after it. compat/ stands aside.
LAYERS = [
    *("cli", "launch", "downstream", "prepare", "training", "tasks", "criterions", "models", "optim", "checkpoints"),
    *("data", "dsp", "config", "status", "processes", "files", "errors"),
]


def interface(state):
    return {
        **{f"mert {name}": sorted(command_parser(name)._option_string_actions) for name in COMMANDS},
        **{f"options: {section}": sorted(names) for section, names in support.HONOURED.items()},
        "presets": sorted(file.stem for file in PRESET_DIR.glob("MERT_*.yaml")),
        "plan": sorted(summary(make_plan(Request("MERT_tiny"), {}, for_this_machine=False))),
        "checkpoint": sorted([*state, *(f"extra_state.{key}" for key in state["extra_state"])]),
        "weights": sorted(name for name in state["model"] if ".layers." not in name or ".layers.0." in name),
    }


def test_the_public_interface_is_frozen(finished_run):
    frozen = json.loads((ROOT / "tests/interface.json").read_text())
    assert interface(finished_run.state()) == {name: words.split() for name, words in frozen.items()}


def test_a_checkpoint_and_an_export_of_format_1_still_open(corpus, tmp_path):
    expected = torch.load(FORMAT_1 / "states.pt")
    for source in ("checkpoint.pt", "export"):
        assert_close(mert_plugin.load(FORMAT_1 / source)(expected["waveform"]).last_hidden_state, expected["final"])
    resumed = train(corpus, tmp_path, f"checkpoint.continue_once={FORMAT_1}/checkpoint.pt").ok()
    assert [entry["loss"] for entry in resumed.logged()] == pytest.approx(expected["later_losses"], rel=1e-3)


def test_a_corpus_of_format_1_keeps_its_splits_and_its_teacher(tmp_path, capsys):
    data = shutil.copytree(FORMAT_1 / "corpus", tmp_path / "data")
    write_music(tmp_path / "music", tracks=3, seconds=4)
    prepare(capsys, tmp_path / "music", data)
    assert (data / "valid.tsv").read_text() == (FORMAT_1 / "corpus/valid.tsv").read_text()
    then, now = ((folder / "valid.kmeans_logmel").read_text().split() for folder in (FORMAT_1 / "corpus", data))
    assert sum(map(str.__eq__, then, now)) > 0.97 * len(then)  # ties may fall either way


def test_imports_point_down():
    wrong = []
    for file in (ROOT / "mert_plugin").rglob("*.py"):
        own = file.relative_to(ROOT / "mert_plugin").parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(file.read_text())) if own in LAYERS and file.stem != "__main__" else ():
            if isinstance(node, ast.ImportFrom) and node.module.startswith("mert_plugin."):
                other = node.module.split(".")[1]
                if other != "compat" and LAYERS.index(other) < LAYERS.index(own):
                    wrong.append(f"{file.name} imports {node.module}")
    assert wrong == []


def test_the_manual_names_every_option_and_flag():
    manual = "".join(file.read_text() for file in (ROOT / "docs").glob("*.md"))
    options = [name for section in (*support.HONOURED, *support.FIXED) for name in support.known_options(section)]
    flags = [flag for name in COMMANDS for flag in command_parser(name)._option_string_actions if flag[:3] != "--h"]
    missing = [name for name in options if f"`{name}" not in manual] + [flag for flag in flags if flag not in manual]
    assert [name for name in missing if name not in ("_name", "-h")] == []
