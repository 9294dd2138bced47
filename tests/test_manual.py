"""The manual agrees with the code, and its links lead somewhere."""

import re
import sys

import pytest
from matplotlib.image import imread

from mert_plugin.config.presets import preset_names
from scripts import plot_run, write_reference
from tests.helpers import ROOT
from tests.launch.test_plan import dry_run

PAGES = sorted((ROOT / "docs").rglob("*.md"))
LINKING = [ROOT / "README.md", ROOT / "CHANGELOG.md", ROOT / "data/README.md", *PAGES]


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


def test_the_manual_shows_the_example_head_as_it_is():
    assert (ROOT / "examples/my_mert/head.py").read_text() in (ROOT / "docs/how-to/extend.md").read_text()


def test_the_plot_of_a_run_comes_with_its_logged_validation_loss(fast_run, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["plot_run.py", str(fast_run.folder), f"--out={tmp_path}/run.png"])
    plot_run.main()
    assert imread(tmp_path / "run.png").std() > 0
    assert f"{fast_run.logged('valid')[-1]['loss']:.3g} |\n| Label loss" in capsys.readouterr().out


@pytest.mark.parametrize("preset", [name for name in preset_names() if re.search(r"\dM", name) and "debug" not in name])
def test_the_table_of_presets_has_the_plans_gpu_hours(preset, capsys):
    (row,) = re.findall(rf"^\| `{preset}` .*", (ROOT / "docs/reference/presets.md").read_text(), re.MULTILINE)
    assert float(row.split("|")[-2]) == pytest.approx(dry_run(capsys, preset)["gpu_hours"], rel=0.04)


def test_the_readmes_first_screen_has_both_commands_and_a_published_recipe():
    first = "\n".join((ROOT / "README.md").read_text().splitlines()[:25])
    assert "fairseq-hydra-train --config-name MERT_330M" in first
    assert "python -m mert_plugin.launch MERT_95M 0" in first
