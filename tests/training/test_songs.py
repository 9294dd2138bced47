"""Real runs with augmentation, the heads for songs, and distillation."""

import shutil

import pytest
import torch

from mert_plugin.encoders.checkpoints.sources import read_source
from tests.helpers import CNN, FAST, MICRO, ROOT, SONGS, mert
from tests.launch.test_plan import dry_run
from tests.runs import assert_same_weights, train

TEACHER = ROOT / "tests/format_1/export"  # 75 frames a second, where the student has 25
SHORT = "optimization.max_update=5"


def distilling(*teachers):
    return f"model.heads.distill.teachers=[{','.join(map(str, teachers))}]"


@pytest.fixture(scope="module")
def clip_teacher(tmp_path_factory):
    """An ONNX model at 16 kHz that gives one vector for a clip: its power, and its peak."""
    from onnx import TensorProto, helper, save

    nodes = [
        helper.make_node("ReduceSumSquare", ["waveform"], ["power"], axes=[1]),
        helper.make_node("ReduceMax", ["waveform"], ["peak"], axes=[1]),
        helper.make_node("Concat", ["power", "peak"], ["vector"], axis=1),
    ]
    given = helper.make_tensor_value_info("waveform", TensorProto.FLOAT, ["batch", "samples"])
    graph = helper.make_graph(
        nodes, "teacher", [given], [helper.make_tensor_value_info("vector", TensorProto.FLOAT, ["batch", 2])]
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=8)
    helper.set_model_props(model, {"sample_rate": "16000"})
    save(model, file := tmp_path_factory.mktemp("onnx") / "teacher.onnx")
    return file


@pytest.fixture(scope="module")
def whole(corpus, clip_teacher, tmp_path_factory):
    options = (SHORT, distilling(TEACHER, clip_teacher))
    return train(corpus, tmp_path_factory.mktemp("songs"), *options, preset=SONGS).ok()


def test_each_new_loss_is_logged(whole):
    names = {f"loss/{name}" for name in ("contrastive", "key", "onsets", "distill", "distill_2")}
    assert names <= whole.logged("valid")[-1].keys()


def test_a_checkpoint_holds_no_weights_of_a_teacher(whole):
    own = {name.rpartition(".")[2] for name in whole.state()["model"] if name.startswith("loss_heads.distill.teachers")}
    assert own == {"identity", "statistics"}


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.long)])
def test_it_stops_and_resumes_bit_for_bit(corpus, clip_teacher, tmp_path, whole, ranks):
    options = (SHORT, distilling(TEACHER, clip_teacher), *["optimization.update_freq=[1]"] * (ranks > 1))
    whole = whole if ranks == 1 else train(corpus, tmp_path / "whole", *options, preset=SONGS, ranks=2).ok()
    train(corpus, tmp_path / "parts", *options, "dataset.num_workers=1", preset=SONGS, ranks=ranks, stop_at=2).ok(75)
    assert_same_weights(train(corpus, tmp_path / "parts", *options, preset=SONGS, ranks=ranks).ok(), whole)


@pytest.mark.parametrize("preset", [SONGS, CNN], ids=["conformer", "mel_cnn"])
def test_the_contrastive_loss_depends_on_neither_merging_nor_the_ranks(corpus, tmp_path, preset):
    """The epoch has three micro-batches, so in the second update one rank has nothing of its own."""
    options = ("optimization.max_update=3", "dataset.max_tokens=86400", "optimizer._name=adam")
    merging = ("optimization.update_freq=[2]", "optimization.merge_batches=2")
    merged = train(corpus, tmp_path / "one", *options, *merging, preset=preset).ok()
    ranks = train(corpus, tmp_path / "two", *options, "optimization.update_freq=[1]", preset=preset, ranks=2).ok()
    for key in ("loss/contrastive", "gnorm", "gnorm/layer_0", "gnorm/layer_1"):
        assert [entry[key] for entry in ranks.logged()] == pytest.approx(
            [entry[key] for entry in merged.logged()], rel=1e-3
        )


@pytest.mark.parametrize("ranks", [pytest.param(1, marks=pytest.mark.long), 2])
def test_the_small_presets_resume_bit_for_bit_with_all_their_negatives(corpus, tmp_path, ranks):
    whole = train(corpus, tmp_path / "whole", preset=CNN, ranks=ranks).ok()
    train(corpus, tmp_path / "parts", preset=CNN, ranks=ranks, stop_at=2).ok(75)
    assert_same_weights(parts := train(corpus, tmp_path / "parts", preset=CNN, ranks=ranks).ok(), whole)
    assert parts.state()["cfg"]["dataset"]["max_tokens"] == 86400


def test_a_run_follows_its_teacher_to_another_folder(corpus, clip_teacher, tmp_path, whole):
    moved = shutil.copytree(TEACHER, tmp_path / "moved")
    options = (f"checkpoint.continue_once={whole.last}", "optimization.max_update=6", distilling(moved, clip_teacher))
    assert train(corpus, tmp_path / "run", *options, preset=SONGS).ok().updates() == 6


def test_a_run_refuses_another_teacher_of_the_same_size(corpus, clip_teacher, tmp_path, whole, finished_run):
    options = (f"checkpoint.continue_once={whole.last}", distilling(finished_run.last, clip_teacher))
    train(corpus, tmp_path, *options, preset=SONGS).refused("distilled from other weights", str(finished_run.last))


def test_a_warm_start_keeps_only_the_layers_of_the_same_teachers(corpus, clip_teacher, tmp_path, whole, finished_run):
    options = (f"checkpoint.finetune_from_model={whole.last}", distilling(finished_run.last, clip_teacher))
    run = train(corpus, tmp_path, *options, "optimization.max_update=1", preset=SONGS).ok()
    assert "initial values: loss_heads.distill.linears.0.weight, loss_heads.distill.linears.0.bias." in run.output


def test_an_export_with_heads_has_no_path_of_a_teacher(whole, tmp_path, capsys):
    assert mert(capsys, "export", whole.folder, tmp_path / "export", "--with-heads")[0] == 0
    heads = torch.load(tmp_path / "export/heads.pt")["cfg"]["model"]["heads"]
    assert heads["distill"]["teachers"] == ["export", "teacher.onnx"]


def test_the_launcher_takes_several_teachers_by_relative_paths(clip_teacher, capsys, monkeypatch):
    monkeypatch.chdir(clip_teacher.parent)
    plain, facts = (
        dry_run(capsys, MICRO, *flags) for flags in ((), ("--distill", TEACHER, "--distill", "teacher.onnx"))
    )
    assert distilling(TEACHER, clip_teacher) in facts["argv"]
    assert facts["parameters"] - plain["parameters"] == (16 + 1) * (16 + 2)


def test_a_run_keeps_its_recipe_when_its_preset_changes(corpus, tmp_path):
    """A run of an earlier release, continued with one of today's presets, and then once more."""
    (file := tmp_path / "today.yaml").write_text("extends: MERT_fast_tiny\ntask: {precision: fp32}")
    options = (f"checkpoint.continue_once={ROOT}/tests/format_2/fast_checkpoint.pt", "optimization.max_update=12")
    as_stored = ("optimization.clip_norm=10", "task.transpose_semitones=0")
    expected = train(corpus, tmp_path / "expected", *options, *as_stored, preset=FAST).ok()
    first = train(corpus, tmp_path / "run", *options, preset=file, stop_at=10).ok(75)
    assert "keeps the options with which it began" in first.output
    assert_same_weights(train(corpus, tmp_path / "run", *options, preset=file).ok(), expected)


def test_todays_small_presets_adapt_a_model_of_the_earlier_ones(corpus, tmp_path):
    (file := tmp_path / "today.yaml").write_text("extends: MERT_fast_tiny\ntask: {precision: fp32}")
    source = f"checkpoint.finetune_from_model={ROOT}/tests/format_2/fast_checkpoint.pt"
    run = train(corpus, tmp_path / "run", source, "optimization.max_update=1", preset=file).ok()
    assert run.state()["cfg"]["model"]["audio_extract_type"] == "conformer"


@pytest.mark.parametrize(("overrides", "floor"), [((), 0.01), (("model.mel_floor=0.001",), 0.001)])
def test_a_warm_start_keeps_the_floor_of_its_weights_unless_told_otherwise(corpus, tmp_path, overrides, floor):
    source = f"checkpoint.finetune_from_model={ROOT}/tests/format_2/fast_checkpoint.pt"
    (preset := tmp_path / "with_the_presets_floor.yaml").write_text(
        FAST.read_text().replace("  mel_floor: 0.01\n", "").replace("base_fast", "MERT_fast_tiny")
    )
    run = train(corpus, tmp_path / "run", source, "optimization.max_update=1", *overrides, preset=preset).ok()
    assert run.state()["cfg"]["model"]["mel_floor"] == floor


def test_an_export_keeps_the_floor(whole, tmp_path, capsys):
    assert mert(capsys, "export", whole.folder, tmp_path / "export")[0] == 0
    assert read_source(tmp_path / "export").model.mel_floor == 0.001
