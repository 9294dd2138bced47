"""The manual agrees with the code, and its links lead somewhere."""

import pkgutil
import re
import sys

import pytest
from matplotlib.image import imread

from mert_plugin.cli.main import COMMANDS, command_parser
from mert_plugin.config import support
from mert_plugin.config.presets import find_preset, preset_names
from scripts import plot_run, write_reference
from tests.helpers import ROOT
from tests.launch.test_plan import dry_run

PAGES = sorted((ROOT / "docs").rglob("*.md"))
WRITTEN = [
    ROOT / "README.md",
    ROOT / "benchmarks/README.md",
    *(page for page in PAGES if not page.read_text(encoding="utf-8").startswith(write_reference.NOTICE)),
]
LINKING = sorted({ROOT / "CHANGELOG.md", ROOT / "data/README.md", *WRITTEN, *PAGES})
FLAG = r"(?<![\w-])--?[a-z][\w-]*"


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)


def links(page):
    """The file and the anchor of each link within the repository."""
    targets = re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", prose(page))
    return [((page.parent / path).resolve() if path else page, anchor) for path, anchor in targets]


def anchors(page):
    """The anchors that GitHub gives the headings of a page."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def shown(pattern, language="sh"):
    """The matches in the written pages' inline code, and in the lines of their code blocks in that language."""
    code = []
    for page in WRITTEN:
        blocks = re.findall(f"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)
        code += [line.partition("  #")[0] for line in "".join(blocks).splitlines()]
        code += [span.replace("\n", " ") for span in re.findall(r"`([^`]+)`", prose(page))]
    matches = {match for text in code for match in re.findall(pattern, text)}
    assert matches, f"No page shows anything like {pattern}."
    return sorted(matches)


def flags_of(command):
    return set(command_parser(command)._option_string_actions)


@pytest.mark.parametrize("page", ["options.md", "commands.md"])
def test_the_generated_reference_is_current(page):
    is_current = (write_reference.FOLDER / page).read_text(encoding="utf-8") == write_reference.pages()[page]
    assert is_current, f"docs/reference/{page} is out of date. Run `{write_reference.COMMAND}`."


def test_every_link_leads_to_a_file_and_a_heading():
    broken = [
        f"{page.relative_to(ROOT)} links to {file.name}#{anchor}"
        for page in LINKING
        for file, anchor in links(page)
        if not file.exists() or (anchor and anchor not in anchors(file))
    ]
    assert broken == []


def test_the_readme_links_to_every_page():
    linked = {file for file, _ in links(ROOT / "README.md")}
    assert [page.name for page in PAGES if page not in linked] == []


def test_the_pages_that_code_and_configs_name_exist():
    patterns = ("mert_plugin/**/*.py", "config/**/*.yaml", "examples/**/*.py", "examples/*.yaml", "environment.yml")
    texts = [file.read_text(encoding="utf-8") for pattern in patterns for file in ROOT.glob(pattern)]
    named = {name for text in texts for name in re.findall(r"(?<![\w/])docs/[\w/-]+\.md", text)}
    assert named
    assert [name for name in named if not (ROOT / name).is_file()] == []


def test_the_written_pages_show_every_command_and_no_other():
    assert shown(r"^mert ([a-z]+)") == sorted(COMMANDS)


def test_each_command_line_has_only_flags_of_its_command():
    lines = shown(r"(?:^mert |-m mert_plugin[ .])([a-z]+)(.*)")
    wrong = [(name, flag) for name, rest in lines for flag in re.findall(FLAG, rest) if flag not in flags_of(name)]
    assert wrong == []


def test_each_flag_in_the_prose_belongs_to_a_command_or_a_script():
    scripts = "".join(
        file.read_text() for folder in ("scripts", "benchmarks") for file in (ROOT / folder).rglob("*.py")
    )
    known = {"--config-dir"}.union(re.findall(f'"({FLAG})"', scripts), *map(flags_of, COMMANDS))
    assert [flag for words in shown(r"^-.*") for flag in re.findall(FLAG, words) if flag not in known] == []


def test_each_option_that_a_page_shows_exists():
    known = {f"{section}.{name}" for section in support.HONOURED for name in support.known_options(section)}
    known.add("criterion.energy_weight")  # of examples/my_mert
    files_and_attributes = {"task.yaml", "model.onnx", "model.sample_rate"}
    options = shown(rf"(?<![\w./])(?:{'|'.join(support.HONOURED)})\.\w+")
    assert [option for option in options if option not in known | files_and_attributes] == []


def test_each_preset_that_a_page_shows_exists():
    others = {"MERT_fast", "MERT_name", "MERT_CHECKPOINT", "MERT_STORAGE_PATIENCE"}
    names = [name for name in shown(r"\b(?:MERT|MuQ)_[\w-]+") if name not in others]
    assert [name for name in names if find_preset(name).stem not in preset_names()] == []


def test_each_python_name_that_a_page_shows_can_be_imported():
    imports = shown(r"^from (mert_plugin\S*) import (.*)", "python")
    imported = [f"{module}:{name}" for module, names in imports for name in names.split(", ")]
    for name in (*imported, *shown(r"\bmert_plugin(?:\.\w+)+", "python")):
        pkgutil.resolve_name(name)


def test_the_manual_shows_the_example_head_as_it_is():
    assert (ROOT / "examples/my_mert/head.py").read_text() in (ROOT / "docs/how-to/extend.md").read_text()


def test_the_plot_of_a_run_comes_with_its_logged_validation_loss(fast_run, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["plot_run.py", str(fast_run.folder), f"--out={tmp_path}/run.png"])
    plot_run.main()
    assert imread(tmp_path / "run.png").std() > 0
    assert f"{fast_run.logged('valid')[-1]['loss']:.3g} |\n| Label loss" in capsys.readouterr().out


@pytest.mark.parametrize("preset", [name for name in preset_names() if re.search(r"\dM", name) and "debug" not in name])
def test_the_table_of_presets_has_the_plans_gpu_hours(preset, capsys):
    choices, _ = (ROOT / "docs/reference/presets.md").read_text().split("## Sizes")
    (row,) = re.findall(rf"^\| `{preset}` .*", choices, re.MULTILINE)
    assert float(row.split("|")[-2]) == pytest.approx(dry_run(capsys, preset)["gpu_hours"], rel=0.04)


def test_the_readmes_first_screen_has_both_commands_and_a_published_recipe():
    first = "\n".join((ROOT / "README.md").read_text().splitlines()[:25])
    assert "fairseq-hydra-train --config-name MERT_330M" in first
    assert "python -m mert_plugin.launch MERT_95M 0" in first
