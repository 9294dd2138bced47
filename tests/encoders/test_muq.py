"""MuQ and MusicFM against one training pass of their authors' code, and what batch norm must not change."""

import dataclasses
import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import mert_plugin
from mert_plugin.config.sections import CriterionOptions
from mert_plugin.core.errors import UserError
from mert_plugin.data.batches import Batch, Mask
from mert_plugin.dsp.augmentation import block_mask
from mert_plugin.encoders.checkpoints import muq
from mert_plugin.encoders.checkpoints.sources import read_source
from mert_plugin.models.pretrainer import Pretrainer
from mert_plugin.teachers.projections import Stage, training_terms
from tests.helpers import assert_close, mert, shared


def arrays(folder, name):
    return {key: torch.from_numpy(value) for key, value in np.load(folder / f"{name}.npz").items()}


def pretrainer(folder, **options):
    stored = read_source(folder)
    model = Pretrainer(dataclasses.replace(stored.model, skip_nomask=True, **options), stored.task, {})
    model.load_state_dict(stored.weights)
    return model


@pytest.fixture(params=["muq", "musicfm"])
def folder(request):
    return shared("reference") / request.param


def test_the_states_are_the_authors(folder):
    states = mert_plugin.load(folder)(arrays(folder, "inputs")["waveform"])
    for ours, theirs in zip(states.layers, arrays(folder, "expected")["eval_hidden_states"], strict=True):
        assert_close(ours, theirs)


def test_a_training_pass_has_the_authors_targets_loss_statistics_and_gradients(folder, monkeypatch):
    inputs, expected, model = arrays(folder, "inputs"), arrays(folder, "expected"), pretrainer(folder).train()
    head, clean = model.loss_heads["labels"], inputs["waveform"]
    assert torch.equal(head.teachers["muq"](clean).transpose(0, 1).squeeze(1), expected["targets"].long())
    noise = inputs["masked_waveform"] / 0.1
    monkeypatch.setattr(torch, "randn_like", lambda waveform: noise)
    batch = Batch.of(clean, mask=Mask.of_each(inputs["mask"].numpy(), [60] * 3))
    assert_close(model.masked_audio(clean, inputs["mask"]), inputs["masked_waveform"], 1e-6)
    monkeypatch.setattr(model, "masked_audio", lambda *_: inputs["masked_waveform"])
    terms = model.terms(batch)
    loss = head.summed(terms.heads["labels"], batch.mask.masked.counts, CriterionOptions())[0] / inputs["mask"].sum()
    assert_close(terms.output, expected["train_hidden_states"][-1])
    assert loss.item() == pytest.approx(float(expected["loss"]), rel=1e-5)
    loss.backward()

    def ours(tensors):
        config = {"encoder_depth": 2, "w2v2_config": {}, "stat": dict.fromkeys(muq._STATISTIC_KEYS, 1)}
        weights = muq.from_muq(folder, tensors, config, "").weights
        return {name: tensor for name, tensor in weights.items() if not name.endswith(("statistics", "mask_emb"))}

    after = ours({name.removeprefix("after/"): t for name, t in expected.items() if name.startswith("after/")})
    gradients = load_file(folder / "gradients.safetensors")
    assert len(after) == 24 and len(ours(gradients)) > 80
    for name, tensor in after.items():
        assert_close(model.get_buffer(name).double(), tensor.double(), name=name)
    for name, tensor in ours(gradients).items():
        if not name.endswith(("linear_k.bias", "conv1.bias", "conv2.bias", "conv3.bias")):  # which are zero in theory
            # Rounding can flip one ReLU of the first block, which moves that block's gradients by up to 1%.
            assert_close(model.get_parameter(name).grad, tensor, 2e-2 if ".conv.0." in name else 1e-4, name)
    rows = head.embeddings.grad.view(len(head.label_sets), -1, 33)[:, 4:].flatten(0, 1)
    assert_close(rows, torch.cat([gradients["model.linear.weight"], gradients["model.linear.bias"][:, None]], 1))


def test_the_tokenizer_is_trained_on_the_authors_terms():
    teacher = pretrainer(folder := shared("reference") / "muq").loss_heads["labels"].teachers["muq"]
    stages = nn.ModuleList(Stage(1024) for _ in range(8)).eval()
    with torch.no_grad():
        for number, stage in enumerate(stages):
            stage.in_proj.weight, stage.out_proj.weight = teacher.in_weight[number], teacher.out_weight[number]
            stage.in_proj.bias[:], stage.out_proj.bias[:] = teacher.in_bias[number], teacher.out_bias[number]
            stage.codebook[:] = teacher.vectors[number]
    terms = training_terms(stages, teacher.stacked(arrays(folder, "inputs")["waveform"]).flatten(0, 1))
    assert terms.tolist() == pytest.approx(arrays(folder, "expected")["rvq_terms"].tolist(), rel=1e-4)


def test_padding_changes_no_state():
    model = mert_plugin.load(folder := shared("reference") / "muq")
    clips = [clip[:samples] for clip, samples in zip(arrays(folder, "inputs")["waveform"], (57600, 30250, 1300))]
    for together, frames, clip in zip((states := model(clips)).last_hidden_state, states.frames, clips):
        assert_close(together[:frames], model(clip).last_hidden_state[0])


@pytest.mark.parametrize("recomputes", [False, True])
def test_neither_padding_nor_recomputation_enters_the_statistics(recomputes):
    plain = pretrainer(folder := shared("reference") / "muq").train().double()
    other, audio = (
        pretrainer(folder, checkpoint_activations=recomputes).train().double(),
        arrays(folder, "inputs")["waveform"].double(),
    )
    expected = plain.states(audio).last_hidden_state
    padded = other.states(torch.cat([audio, torch.ones(3, 9000)], dim=1), torch.full((3,), 57600)).last_hidden_state
    weights = torch.linspace(-1, 1, expected.numel()).view_as(expected)
    for output in (expected, padded[:, :60]):
        (output * weights).sum().backward()
    assert_close(padded[:, :60], expected, 1e-6)
    torch.testing.assert_close(other.state_dict(), plain.state_dict())
    assert_close(*(model.feature_extractor.conv[0].conv1.weight.grad for model in (other, plain)), 1e-6)


@pytest.mark.parametrize("lengths", [None, torch.tensor([9000, 5000])])
def test_in_half_precision_the_subsampler_keeps_its_channels_last(lengths):
    front_end, layouts = pretrainer(shared("reference") / "muq").feature_extractor, []
    for convolution in (front_end.conv[0].conv2, *(getattr(front_end.conv[1], f"conv{n}") for n in (1, 2, 3))):
        convolution.register_forward_pre_hook(lambda _, inputs: layouts.append(inputs[0].stride(1)))
    with torch.autocast("cpu", torch.bfloat16):
        front_end(torch.randn(2, 9000), lengths)
    assert layouts == [1] * 4


def test_blocks_are_aligned_and_masked_with_their_probability():
    mask = block_mask(np.random.default_rng(0), 200, 753, 0.6, 10)
    blocks = mask[:, :750].reshape(200, 75, 10)
    assert (blocks == blocks[..., :1]).all() and not mask[:, 750:].any()
    assert blocks.mean() == pytest.approx(0.6, abs=0.015) and np.ptp(mask.sum(axis=1)) > 100


def test_musicfm_opens_as_it_is_published(tmp_path):
    folder = shared("reference") / "musicfm"
    torch.save({"state_dict": load_file(folder / "model.safetensors")}, tmp_path / "pretrained_msd.pt")
    with pytest.raises(UserError, match=r"pretrained_msd.pt needs the statistics.*msd_stats.json"):
        mert_plugin.load(tmp_path)
    shutil.copy(folder / "stats.json", tmp_path / "msd_stats.json")
    (tmp_path / "fma_stats.json").write_text(json.dumps(dict.fromkeys(muq._STATISTIC_KEYS, 1)))
    audio = arrays(folder, "inputs")["waveform"]
    for source in (tmp_path, tmp_path / "pretrained_msd.pt", f"muq:{folder}"):
        assert_close(
            mert_plugin.load(source)(audio).last_hidden_state, arrays(folder, "expected")["eval_hidden_states"][-1]
        )


def test_an_export_has_muqs_own_layout_and_runs_in_onnxruntime(tmp_path, capsys):
    folder = shared("reference") / "muq"
    status, printed = mert(capsys, "export", folder, tmp_path / "out", "--onnx")
    assert status == 0, printed
    ours, theirs = (load_file(each / "model.safetensors") for each in (tmp_path / "out", folder))
    assert {name: t.shape for name, t in ours.items()} == {name: t.shape for name, t in theirs.items()}
    torch.testing.assert_close(read_source(tmp_path / "out").weights, read_source(folder).weights)
    audio = arrays(folder, "inputs")["waveform"][:, :50_000]
    expected = mert_plugin.load(folder)(audio).last_hidden_state
    assert_close(mert_plugin.load(tmp_path / "out/model.onnx")(audio).last_hidden_state[:, :52], expected[:, :52])
