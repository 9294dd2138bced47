"""The paper's batch in a real run, and LayerDrop over its micro-batches."""

import json
import re

import numpy as np
import pytest
import yaml

from tests.helpers import MICRO, ROOT, write_corpus
from tests.launch.test_plan import dry_run
from tests.runs import UNMERGED, Launcher, hydra_train, train

RELEASED = f"checkpoint.continue_once={ROOT}/tests/format_3/checkpoint.pt"  # two ranks, each with two clips an update
CROP_HOURS = 0.4 / 3600


@pytest.fixture
def like_a_preset(tmp_path):
    """`micro.yaml` without an `update_freq` of its own."""
    content = yaml.safe_load(MICRO.read_text())
    del content["optimization"]["update_freq"]
    (tmp_path / "small.yaml").write_text(yaml.safe_dump(content))
    return tmp_path / "small.yaml"


@pytest.mark.parametrize(("preset", "hours"), [("MERT_95M", 1.5), ("MERT_330M", 5.5), ("MERT_330M_multinodes", 5.5)])
def test_fairseqs_command_accumulates_to_the_papers_batch(corpus, tmp_path, preset, hours):
    model = yaml.safe_load(MICRO.read_text())["model"]
    argv = ["--config-name", preset, *(f"model.{name}={value!r}".replace(" ", "") for name, value in model.items())]
    argv += [f"task.data={corpus}", f"task.run_dir={tmp_path}", "task.labels=[a]", "task.min_sample_size=0"]
    config = hydra_train([*argv, "optimization.max_update=1", "common.cpu=true"], tmp_path, 2).ok().state()["cfg"]
    crop, (update_freq,) = config["task"]["max_sample_size"], config["optimization"]["update_freq"]
    clips = 2 * update_freq * (config["dataset"]["max_tokens"] // crop)
    assert clips * crop / 24000 / 3600 == pytest.approx(hours, rel=0.01)


def test_a_launched_run_has_the_batch_of_its_plan(corpus, tmp_path, like_a_preset):
    arguments = ("--nproc-per-node=2", f"--batch-hours={12 * CROP_HOURS}", "optimization.max_update=1")
    run = Launcher(corpus, tmp_path / "run", *arguments, preset=like_a_preset).result().ok()
    assert "3 × 2 clips for each process" in run.output
    assert run.logged()[0]["bsz"] == 12


def test_a_run_of_the_last_release_goes_on_with_its_batch_and_its_layerdrop(corpus, tmp_path, like_a_preset):
    run = train(corpus, tmp_path / "run", RELEASED, preset=like_a_preset, ranks=2).ok()
    expected = json.loads((ROOT / "tests/format_3/later_losses.json").read_text())
    assert [entry["loss"] for entry in run.logged()] == pytest.approx(expected, rel=1e-5)
    assert "keeps the batch with which it began" in run.output


def test_it_keeps_them_over_further_restarts_on_other_numbers_of_processes(corpus, tmp_path, like_a_preset, capsys):
    folder = tmp_path / "run"
    train(corpus, folder, RELEASED, preset=like_a_preset, ranks=2, stop_at=4).ok(75)
    assert dry_run(capsys, like_a_preset, f"--run-dir={folder}")["hours_per_update"] == pytest.approx(4 * CROP_HOURS)
    run = train(corpus, folder, preset=like_a_preset, stop_at=5).ok(75)
    assert run.logged()[0]["bsz"] == 4
    assert run.state()["cfg"]["task"]["layerdrop_per_update"]


def test_the_user_can_give_such_a_run_another_batch(corpus, tmp_path, like_a_preset):
    run = train(corpus, tmp_path, RELEASED, f"task.batch_hours={6 * CROP_HOURS}", preset=like_a_preset, stop_at=3)
    assert run.ok(75).logged()[0]["bsz"] == 6


def test_what_a_run_keeps_does_not_undo_its_precision(corpus, tmp_path):
    assert "in bf16 on 1" in train(corpus, tmp_path, RELEASED, "common.bf16=true", stop_at=3).ok(75).output


def count_clips(trainer):
    """Prints the clips that each layer runs on."""
    if trainer.progress.updates == 0:
        for index, layer in enumerate(trainer.state.model.encoder.layers):
            layer.register_forward_pre_hook(
                lambda _, given, index=index: print(
                    f"ran {trainer.progress.updates} {index} {len(given[0])}\n", end="", flush=True
                )
            )


def clips_of_each_layer(run):
    counts = np.zeros((8, 3), int)
    for update, layer, clips in re.findall(r"^ran (\d+) (\d+) (\d+)$", run.ok().output, re.MULTILINE):
        counts[int(update), int(layer)] += int(clips)
    return counts


def test_layerdrop_averages_out_over_a_batch_however_it_is_split(tmp_path):
    data, options = write_corpus(tmp_path / "data", clips=48), {"before_update": (count_clips,)}
    overrides = (f"task.batch_hours={48 * CROP_HOURS}", "dataset.disable_validation=true")
    unmerged = clips_of_each_layer(train(data, tmp_path / "unmerged", *overrides, UNMERGED, **options))
    assert unmerged.mean() / 48 == pytest.approx(0.7, abs=0.05)
    assert unmerged.min() > 0 and unmerged.max() < 48
    for ranks in (1, 2):
        merged = train(data, tmp_path / str(ranks), *overrides, "optimization.merge_batches=5", ranks=ranks, **options)
        assert clips_of_each_layer(merged).tolist() == unmerged.tolist()
