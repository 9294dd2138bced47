"""The precision of a trained model's products, and how deep it runs."""

import numpy as np
import pytest
import torch

import mert_plugin
from mert_plugin.core.errors import UserError
from mert_plugin.dsp.spectra import plain_linear
from mert_plugin.dsp.synthesis import synthesise
from tests.helpers import CNN, FAST
from tests.inference.test_export import saved
from tests.inference.test_handover import MUQ

MUSIC = synthesise(np.random.default_rng(0), 3)[:24000].astype(np.float32)
WIDE = {"encoder_embed_dim": 64, "encoder_ffn_embed_dim": 128}  # so that int8 applies
FAMILIES = pytest.mark.parametrize(
    "family", [{}, {"preset": FAST}, MUQ, {"preset": CNN}], ids=["hubert", "conformer", "muq", "mel_cnn"]
)


def least_cosine(one, other):
    return float(torch.cosine_similarity(torch.as_tensor(one), torch.as_tensor(other), dim=-1).min())


@FAMILIES
@pytest.mark.parametrize("precision", ["bf16", "fp16", "int8"])
def test_every_frame_is_near_that_of_fp32_but_not_the_same(tmp_path, family, precision):
    exact = mert_plugin.load(file := saved(tmp_path / "model.pt", **family, **WIDE)).embed(MUSIC, 24000)
    model = mert_plugin.load(file, precision=precision)
    with torch.no_grad():
        called = torch.cat(model(MUSIC).layers).numpy()
    for states in (model.embed(MUSIC, 24000), called):
        assert states.dtype == np.float32
        assert least_cosine(states, exact) > 0.99
        assert np.abs(states - exact).max() > 1e-4
    assert {tensor.dtype for tensor in model.parameters()} == {torch.float32}


def test_int8_multiplies_integers_and_rounds_each_clip_by_itself(tmp_path):
    model = mert_plugin.load(saved(tmp_path / "model.pt", preset=FAST, **WIDE), precision="int8")
    with torch.profiler.profile() as profile:
        quiet, _ = model.embed([0.01 * MUSIC, MUSIC], 24000)
    assert "aten::_int_mm" in {event.name for event in profile.events()}
    assert least_cosine(quiet, model.embed(0.01 * MUSIC, 24000)) > 0.999


def test_the_default_is_fp32_on_a_cpu_and_half_precision_on_a_gpu(tmp_path, device):
    exact = mert_plugin.load(file := saved(tmp_path / "model.pt", preset=FAST, **WIDE))
    model = mert_plugin.load(file, device=device)
    assert model.device.type == device.type
    assert model.precision in (("fp32",) if device.type == "cpu" else ("bf16", "fp16"))
    assert least_cosine(model.embed(MUSIC, 24000), exact.embed(MUSIC, 24000)) > 0.99


@pytest.mark.parametrize(
    ("options", "message"),
    [({"precision": "half"}, "fp32, bf16"), ({"precision": "int8", "device": "cuda"}, "only on a CPU")],
)
def test_a_precision_that_cannot_run_is_refused(tmp_path, options, message):
    with pytest.raises(UserError, match=message):
        mert_plugin.load(saved(tmp_path / "model.pt"), **options)


def test_states_that_overflow_fp16_are_refused(tmp_path):
    model = mert_plugin.load(saved(tmp_path / "model.pt"), precision="fp16")
    model.post_extract_proj.weight.data *= 1e6
    with pytest.raises(UserError, match="overflow in fp16"):
        model.embed(MUSIC, 24000)


@FAMILIES
def test_no_layer_runs_after_the_last_one_that_is_asked_for(tmp_path, family):
    model, ran = mert_plugin.load(saved(tmp_path / "model.pt", **family, encoder_layers=3)), []
    every = model.embed(MUSIC, 24000)
    for index, layer in enumerate(model.encoder.layers):
        layer.register_forward_hook(lambda *_, index=index: ran.append(index))
    for layers, expected in (([0], []), ([1, -3], [0]), ([2, 0], [0, 1]), ([-1], [0, 1, 2])):
        ran.clear()
        assert np.array_equal(model.embed(MUSIC, 24000, layers=layers), every[layers])
        assert ran == expected


@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_weights_that_change_between_two_calls_count(tmp_path, precision):
    model = mert_plugin.load(saved(tmp_path / "model.pt", **WIDE), precision=precision)
    before = model.embed(MUSIC, 24000)
    model.encoder.layers[0].self_attn.v_proj.weight.data.neg_()
    assert least_cosine(model.embed(MUSIC, 24000), before) < 0.99


@pytest.mark.parametrize("shape", [(0, 5), (5,), (3, 5), (2, 3, 5)])
def test_a_plain_product_is_torchs_whatever_the_strides(shape):
    x, weight, bias = torch.randn(*shape, 2)[..., 0], torch.randn(5, 7).T, torch.randn(14)[::2]
    torch.testing.assert_close(plain_linear(x, weight, bias), x @ weight.T + bias)
    assert plain_linear(x.requires_grad_(), weight).requires_grad
