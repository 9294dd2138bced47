"""What programs and stored files may rely on. `interface.json` may gain entries, but never lose one."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch

import mert_plugin
from mert_plugin.cli.main import COMMANDS, command_parser
from mert_plugin.config import support
from mert_plugin.config.presets import find_preset, preset_names
from mert_plugin.dsp.synthesis import write_music
from mert_plugin.launch.plan import Request, make_plan
from mert_plugin.launch.summary import summary
from tests.helpers import FAST, ROOT, assert_close, prepare
from tests.runs import train

FORMAT_1 = ROOT / "tests" / "format_1"


def interface(state):
    return {
        **{f"mert {name}": sorted(command_parser(name)._option_string_actions) for name in COMMANDS},
        **{f"options: {section}": sorted(names) for section, names in support.HONOURED.items()},
        "presets": sorted(
            name
            for preset in preset_names()
            for name in {preset, preset.replace("MERT_", "MERT_RVQ-VAE_CQT_")}
            if find_preset(name).stem == preset
        ),
        "plan": sorted(summary(make_plan(Request("MERT_tiny"), {}, for_this_machine=False))),
        "checkpoint": sorted([*state, *(f"extra_state.{key}" for key in state["extra_state"])]),
        "weights": sorted(name for name in state["model"] if ".layers." not in name or ".layers.0." in name),
    }


def test_the_public_interface_is_frozen(finished_run):
    frozen = json.loads((ROOT / "tests/interface.json").read_text())
    assert interface(finished_run.state()) == {name: words.split() for name, words in frozen.items()}


def test_help_and_usage_errors_import_nothing_slow():
    code = f"""
import contextlib, sys
from mert_plugin.cli.main import main
for words in [[name, *more] for name in {list(COMMANDS)} for more in (["--help"], ["--no-such-flag"])]:
    with contextlib.suppress(SystemExit):
        main(words)
print({{"torch", "scipy.fft", "sklearn", "fairseq", "tensorboard", "matplotlib"}} & set(sys.modules))"""
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout.endswith("set()\n")


def test_a_checkpoint_and_an_export_of_format_1_still_open(corpus, tmp_path):
    expected = torch.load(FORMAT_1 / "states.pt")
    for source in ("checkpoint.pt", "export"):
        assert_close(mert_plugin.load(FORMAT_1 / source)(expected["waveform"]).last_hidden_state, expected["final"])
    resumed = train(corpus, tmp_path, f"checkpoint.continue_once={FORMAT_1}/checkpoint.pt").ok()
    assert [entry["loss"] for entry in resumed.logged()] == pytest.approx(expected["later_losses"], rel=1e-3)


def test_a_mert_fast_run_of_the_second_release_goes_on_as_it_did_there(corpus, tmp_path):
    expected = json.loads((ROOT / "tests/format_2/fast_losses.json").read_text())
    options = (f"checkpoint.continue_once={ROOT}/tests/format_2/fast_checkpoint.pt", *expected["overrides"])
    resumed = train(corpus, tmp_path, *options, preset=FAST).ok()
    assert [entry["loss"] for entry in resumed.logged()] == pytest.approx(expected["later_losses"], rel=1e-3)


def test_an_export_of_mert_fast_with_its_heads_still_opens(corpus, tmp_path):
    expected = torch.load(FORMAT_1 / "fast_states.pt")
    assert_close(mert_plugin.load(FORMAT_1 / "fast_export")(expected["waveform"]).last_hidden_state, expected["final"])
    options = (f"checkpoint.finetune_from_model={FORMAT_1}/fast_export", "optimization.max_update=1")
    first = train(corpus, tmp_path, *options, preset=FAST).ok().logged("valid")[0]
    assert first["loss/melrvq_0"] == pytest.approx(expected["loss"], rel=1e-3)


def test_a_corpus_of_format_1_keeps_its_splits_and_its_teacher(tmp_path, capsys):
    data = shutil.copytree(FORMAT_1 / "corpus", tmp_path / "data")
    write_music(tmp_path / "music", tracks=3, seconds=4)
    prepare(capsys, tmp_path / "music", data)
    assert (data / "valid.tsv").read_text() == (FORMAT_1 / "corpus/valid.tsv").read_text()
    then, now = (np.loadtxt(folder / "valid.kmeans_logmel", dtype=int) for folder in (FORMAT_1 / "corpus", data))
    centroids = np.load(FORMAT_1 / "corpus/teachers/kmeans/fitted.npz")["kmeans_logmel"]
    assert_close(centroids[now], centroids[then], 2e-6)  # some are twins: the CPU picks either


def test_a_corpus_of_format_2_knows_its_tracks_under_other_names(tmp_path, capsys):
    data = shutil.copytree(ROOT / "tests/format_2/corpus", tmp_path / "data")
    before = {split: (data / f"{split}.tsv").read_text() for split in ("train", "valid")}
    (tmp_path / "music").mkdir()
    for number, file in enumerate(sorted((data / "audio").rglob("*.flac"))):  # each is a whole track
        shutil.copy(file, tmp_path / "music" / f"{9 - number}.flac")
    assert "0 added, 2 moved, 0 changed, 0 missing" in prepare(capsys, tmp_path / "music", data)
    assert {split: (data / f"{split}.tsv").read_text() for split in before} == before
