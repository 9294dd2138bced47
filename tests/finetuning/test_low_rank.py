"""Fine-tuning that trains few weights: LoRA and frozen layers. And its dry run."""

import re

import pytest
import torch

import mert_plugin
from mert_plugin.core.errors import UserError
from mert_plugin.encoders.checkpoints.format import merged_low_rank, read_checkpoint
from mert_plugin.encoders.family import Backbone, train_low_rank
from tests.finetuning.conftest import finetune
from tests.helpers import CNN, FAST, assert_close, mert, micro_options, pretrainer, tone
from tests.inference.test_handover import MUQ

FAMILIES = pytest.mark.parametrize(
    "family", [{}, {"preset": FAST}, MUQ, {"preset": CNN}], ids=["hubert", "conformer", "muq", "mel_cnn"]
)
SHORT = ("lr_scheduler.warmup_updates=2", "task.max_sample_size=48000", "dataset.batch_size=4")


def backbone(**changes):
    torch.manual_seed(0)
    (model := Backbone(micro_options(**changes), 24000)).freeze_lower_layers()
    train_low_rank(model)
    return model


@FAMILIES
def test_every_change_is_learnt_and_merging_them_gives_the_same_states(family):
    model, plain, audio = backbone(**family, lora_rank=2).eval(), backbone(**family).eval(), torch.randn(2, 9000)
    assert_close(model.states(audio).last_hidden_state, plain.states(audio).last_hidden_state)
    trained = {name: each for name, each in model.named_parameters() if each.requires_grad}
    assert {name.rpartition(".")[2] for name in trained} == {"lora_up", "lora_down"}
    for each in trained.values():
        torch.nn.init.normal_(each, std=0.005)
    (states := model.states(audio).last_hidden_state).cumsum(2).square().sum().backward()
    assert all(each.grad.any() for each in trained.values())
    plain.load_state_dict(merged_low_rank(model.state_dict()))
    assert_close(plain.states(audio).last_hidden_state, states)


@FAMILIES
@pytest.mark.parametrize("lora_rank", [0, 2])
def test_nothing_is_kept_for_the_backward_pass_below_the_first_trained_layer(family, lora_rank):
    model, events = backbone(**family, encoder_layers=3, trained_layers=1, lora_rank=lora_rank), []
    model.encoder.layers[2].register_forward_pre_hook(lambda *_: events.append("trained layer"))
    with torch.autograd.graph.saved_tensors_hooks(lambda x: events.append("kept") or x, lambda x: x):
        model.states(torch.randn(2, 9000)).last_hidden_state.square().sum().backward()
    assert events[:2] == ["trained layer", "kept"]
    assert all(name.startswith("encoder.layers.2.") for name, p in model.named_parameters() if p.grad is not None)


def test_lora_trains_resumes_and_is_merged_in_the_export(fast_run, songs, tmp_path, capsys):
    run = finetune(fast_run.folder, songs, "key", tmp_path / "run", *SHORT, "--lora=2", "optimization.max_update=6")
    finetune(fast_run.folder, songs, "key", run, *SHORT, "--lora=2", "optimization.max_update=12")
    stored, source = read_checkpoint(run / "checkpoints/checkpoint_last.pt"), mert_plugin.load(fast_run.folder)
    assert stored.updates == 12
    assert all(torch.equal(stored.weights[name], tensor) for name, tensor in source.state_dict().items())
    assert all(re.search(r"\.lora_|^loss_heads", name) for name in stored.optimizer)
    assert mert(capsys, "export", run, tmp_path / "export")[0] == 0
    assert not any(b"lora_up" in file.read_bytes() for file in (tmp_path / "export").iterdir())
    tuned, exported = mert_plugin.load(run), mert_plugin.load(tmp_path / "export")
    assert not torch.allclose(tuned(tone(1)).last_hidden_state, source(tone(1)).last_hidden_state, atol=1e-3)
    assert exported.predict(tone(1), 24000).scores == pytest.approx(tuned.predict(tone(1), 24000).scores)
    status, printed = mert(capsys, "finetune", fast_run.folder, songs, "--target=key", "--kind=key", "--out", run)
    assert status == 2
    assert "another --lora" in printed


def test_a_dry_run_gives_the_memory_and_writes_nothing(fast_run, songs, tmp_path, capsys):
    def planned(*options):
        words = fast_run.folder, songs, "--target=key", "--kind=key", "--out", tmp_path / "run", "--dry-run", *options
        status, printed = mert(capsys, "finetune", *words)
        assert status == 0, printed
        assert "8 train, 0 valid, 4 test" in printed
        assert re.search(r"Memory .* GB", printed)
        return int(re.search(r"([\d,]+) of the encoder's", printed)[1].replace(",", ""))

    layer = sum(each.numel() for each in mert_plugin.load(fast_run.folder).encoder.layers[0].parameters())
    assert planned() > planned("--layers=1") == layer > planned("--lora=1") == 2 * planned("--lora=1", "--layers=1")
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("options", "message"), [(["--lora=0"], "at least 1"), (["--lora=2", "--layers=0"], "trains no layer")]
)
def test_a_rank_that_trains_nothing_is_refused(fast_run, songs, tmp_path, capsys, options, message):
    assert message in mert(capsys, "finetune", fast_run.folder, songs, "--target=key", "--out", tmp_path, *options)[1]


def test_pretraining_refuses_it():
    with pytest.raises(UserError, match="only for `mert finetune`"):
        pretrainer(micro_options(lora_rank=2), {"a": 16})
