"""MuQ in the trainer: batch norm on several ranks, and adapting, merging and exporting a published model."""

import shutil

import pytest
import torch
import yaml

import mert_plugin
from mert_plugin.config.presets import find_preset
from mert_plugin.dsp.synthesis import write_music
from mert_plugin.encoders.checkpoints.sources import read_source
from mert_plugin.launch.plan import Request, make_plan
from mert_plugin.launch.summary import summary
from tests.gpu.helpers import emulated_run, needs_emulator
from tests.helpers import assert_close, mert, prepare, shared
from tests.runs import assert_same_weights, train

TINY, LARGE = map(find_preset, ("MuQ_tiny", "MuQ_330M"))
SMALL = (
    *("model.subsampler_channels=2", "model.encoder_layers=1", "model.encoder_embed_dim=24", "model.dropout=0.1"),
    *("model.tokenizer_updates=3", "model.mask_length=2", "task.min_sample_size=8000", "task.max_sample_size=24000"),
    *("dataset.max_tokens=48000", "task.pad_audio=true", "optimization.update_freq=[2]", "common.log_interval=1"),
    *("lr_scheduler.total_num_update=4", "lr_scheduler.warmup_updates=1"),
)


def train_muq(corpus, folder, updates, *overrides, **options):
    options = {"preset": TINY, **options}
    return train(corpus, folder, *SMALL, f"optimization.max_update={updates}", *overrides, **options).ok()


def test_it_resumes_exactly_on_two_ranks_whatever_the_merging(corpus, tmp_path):
    whole = train_muq(corpus, tmp_path / "whole", 4, "optimization.merge_batches=1", ranks=2)
    for updates in (2, 4):
        parts = train_muq(corpus, tmp_path / "parts", updates, "optimization.merge_batches=2", ranks=2)
    assert_same_weights(parts, whole)
    assert read_source(whole.folder).weights["feature_extractor.conv.0.bn1.num_batches_tracked"] == 8


@needs_emulator
def test_it_trains_on_the_emulated_gpu(corpus, tmp_path):
    run = emulated_run(corpus, tmp_path, *SMALL, "optimization.max_update=2", "task.precision=bf16", preset=TINY)
    assert "in bf16 on 1 × cuda" in run.ok().output and "strides do not match" not in run.output


@pytest.mark.parametrize("preset", ["MuQ_330M", "MuQ_330M_multinodes"])
def test_the_presets_have_the_published_size_and_batch(preset):
    facts = summary(make_plan(Request(preset), {}, for_this_machine=False))
    assert facts["clips_per_batch"] * facts["update_freq"] * facts["world_size"] == 192
    assert facts["parameters"] == pytest.approx(333e6 - 8.4e6, rel=0.003)  # without the unused positional convolution


def test_a_published_model_is_continued_merged_exported_and_loaded(corpus, tmp_path, capsys):
    parent = shutil.copytree(shared("reference") / "muq", tmp_path / "parent", copy_function=shutil.copyfile)
    parent.chmod(0o755)
    (parent / "README.md").write_text("---\nlicense: cc-by-nc-4.0\nbase_model: OpenMuQ/MuQ-large-msd-iter\n---\n")
    options = [each for each in SMALL if not each.startswith(("model.sub", "model.encoder"))]
    options += ["task.batch_hours=0", "dataset.num_workers=0", "lr_scheduler.total_num_update=9"]
    start = f"checkpoint.finetune_from_model={parent}"
    run = train(corpus, tmp_path / "run", *options, start, "optimization.max_update=2", preset=LARGE).ok()
    assert "its learning rate is 5e-05" in run.output and "starts from fresh weights" in run.output
    for updates in (3, 4):  # without its source, twice
        train(corpus, tmp_path / "run", *options, f"optimization.max_update={updates}", preset=LARGE).ok()
    before, after = read_source(parent), read_source(run.folder)
    assert (after.updates, after.config["optimization"]["lr"], after.model.encoder_embed_dim) == (4, [5e-5], 32)
    assert torch.equal(*(each.weights["loss_heads.labels.teachers.muq.vectors"] for each in (before, after)))

    status, printed = mert(capsys, "merge", parent, run.folder, "--weights", "3,1", "--out", tmp_path / "merged")
    assert status == 0, printed
    for name, tensor in mert_plugin.load(tmp_path / "merged").state_dict().items():
        if name != "mask_emb" and tensor.is_floating_point():
            assert_close(tensor, 0.75 * before.weights[name] + 0.25 * after.weights[name], 1e-6, name)
    assert mert(capsys, "export", run.folder, tmp_path / "export")[0] == 0
    for folder in ("merged", "export"):
        card = yaml.safe_load((tmp_path / folder / "README.md").read_text().split("---")[1])
        assert (card["license"], card["base_model"]) == ("cc-by-nc-4.0", "OpenMuQ/MuQ-large-msd-iter")


def test_the_second_stage_trains_on_the_first_stages_codes(corpus, tmp_path, capsys):
    first = train_muq(corpus, tmp_path / "first", 1)
    write_music(tmp_path / "music", tracks=4, seconds=12)
    prepare(capsys, tmp_path / "music", tmp_path / "data", "--teacher=model", f"--teacher-model={first.folder}")
    second = train_muq(tmp_path / "data", tmp_path / "second", 1, "task.labels=[model_0,model_1]")
    assert list(read_source(second.folder).label_sets) == ["model_0", "model_1"]


def test_a_head_that_fits_its_teacher_is_kept_and_two_runs_can_be_merged(corpus, tmp_path, capsys):
    first = train_muq(corpus, tmp_path / "first", 30, "lr_scheduler.total_num_update=30", "common.log_interval=30")
    second = train_muq(corpus, tmp_path / "second", 3, f"checkpoint.finetune_from_model={first.folder}")
    assert "fresh weights" not in second.output and "Training the muq teacher" not in second.output
    assert mert(capsys, "merge", first.folder, second.folder, "--out", tmp_path / "mean")[0] == 0
    one, other, mean = (
        read_source(tmp_path / name).weights["post_extract_proj.bias"] for name in ("first", "second", "mean")
    )
    assert not torch.equal(one, other) and torch.equal(mean, 0.5 * one + 0.5 * other)


def test_the_plan_takes_the_encoder_from_the_source_and_lowers_the_rate_unless_one_is_given(
    finished_run, tmp_path, capsys
):
    assert mert(capsys, "export", finished_run.folder, tmp_path / "out")[0] == 0
    extractor = tmp_path / "out/preprocessor_config.json"
    extractor.write_text(extractor.read_text().replace('"do_normalize": false', '"do_normalize": true'))

    def planned(*overrides):
        request = Request("MERT_330M", overrides=overrides, paths={"init_from": str(tmp_path / "out")})
        return make_plan(request, {}, for_this_machine=False)

    run = (plan := planned()).run
    assert run.task.normalize and run.model.encoder_layers == read_source(finished_run.folder).model.encoder_layers
    assert run.config["optimization"]["lr"] == [1.5e-4] and "learning rate is 0.00015" in str(plan.notes)
    assert planned("optimization.lr=[1e-3]").run.config["optimization"]["lr"] == [1e-3]


def test_models_that_do_not_fit_together_are_not_merged(finished_run, tmp_path, capsys):
    reference = shared("reference")
    for other, message in ((reference / "musicfm", "share no parent"), (finished_run.folder, "does not fit")):
        status, printed = mert(capsys, "merge", reference / "muq", other, "--out", tmp_path / "out")
        assert status == 2 and message in printed and not (tmp_path / "out/config.json").exists()
