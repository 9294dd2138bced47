"""fairseq's `HubertModel` and `HubertCriterion` as the oracle."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from fairseq.criterions.hubert_criterion import HubertCriterion
from fairseq.models.hubert import HubertConfig, HubertModel, hubert

from mert_plugin.data.batches import Batch, Mask
from mert_plugin.dsp.augmentation import span_mask
from mert_plugin.encoders.checkpoints.migration import renamed
from tests.helpers import assert_close, assert_gradients_close, criterion_for, micro_options, pretrainer


def both(rows, **changes):
    options = micro_options(audio_cqt_loss_m=False, **changes)
    config = HubertConfig(**{key: value for key, value in vars(options).items() if hasattr(HubertConfig, key)})
    torch.manual_seed(0)
    theirs = HubertModel(config, SimpleNamespace(sample_rate=24000), [range(count) for count in rows])
    return pretrainer(options, {f"set{index}": count for index, count in enumerate(rows)}), theirs


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"layer_norm_first": True, "feature_grad_mult": 1.0},
        {"extractor_mode": "layer_norm", "conv_bias": True},
        {"conv_bias": True},
        {"untie_final_proj": False, "conv_pos": 7},
        {"skip_nomask": False},
        {"label_rate": 50},
        {"label_rate": 150},
        {"encoder_embed_dim": 8, "final_dim": 0},
    ],
    ids=str,
)
@pytest.mark.parametrize("rows", [(20, 20), (20, 9, 14)], ids=["equal", "unequal"])
def test_loss_accuracy_and_gradients(changes, rows, device, monkeypatch):
    ours, theirs = both(rows, **changes)
    for parameter in theirs.parameters():  # so that no norm is the identity and no bias is zero
        parameter.data += 0.1 * torch.randn_like(parameter)
    ours.load_state_dict(theirs.state_dict())
    source = 0.2 * torch.randn(3, 12_200) + 0.05
    labels = torch.stack([torch.randint(n, (3, int(12_200 * ours.options.label_rate / 24000) - 2)) for n in rows])
    mask = span_mask(np.random.default_rng(0), 3, ours.corruption.frames(12_200, labels.shape[-1]), 0.8, 5)
    monkeypatch.setattr(hubert, "compute_mask_indices", lambda *arguments, **keywords: mask)
    nomask_weight = 0.0 if ours.options.skip_nomask else 0.5

    net_input = {"source": source, "padding_mask": torch.zeros_like(source, dtype=torch.bool)}
    sample = {"id": torch.arange(3), "net_input": net_input, "target_list": list(labels)}
    expected, expected_frames, log = HubertCriterion(SimpleNamespace(), 1.0, nomask_weight, [10.0])(
        theirs.eval(), sample
    )
    expected.backward()
    batch = Batch.of(source, labels=labels, mask=Mask.of(mask)).to(device)
    loss, frames, sums = criterion_for(ours.eval().to(device), 1.0, nomask_weight, [10.0])(batch)
    loss.backward()

    assert frames == expected_frames
    assert_close(loss, expected)
    for key in (key for key in log if key.startswith(("loss_m", "loss_u", "correct", "count"))):
        assert float(sums["{}/set{}".format(*key.rsplit("_", 1))]) == pytest.approx(log[key], rel=1e-4), key
    cancelled = ("conv_layers.0.0.bias",) if ours.options.extractor_mode == "default" else ()
    gradients = {name: parameter.grad for name, parameter in theirs.named_parameters()}
    assert_gradients_close(ours, gradients, zero_in_theory=("k_proj.bias", *cancelled))


@pytest.mark.parametrize("changes", [{}, {"layer_norm_first": True, "extractor_mode": "layer_norm"}], ids=str)
@pytest.mark.parametrize("output_layer", [None, 2])
def test_features_with_huberts_arguments(changes, output_layer):
    ours, theirs = (model.eval() for model in both((20,), **changes))
    ours.load_state_dict(theirs.state_dict())
    source, arguments = 0.2 * torch.randn(2, 9000), {"mask": False, "features_only": True, "output_layer": output_layer}
    assert_close(ours(source, **arguments)["x"], theirs(source, **arguments)["x"])
    assert_close(*(model.extract_features(source, output_layer=output_layer)[0] for model in (ours, theirs)))
    assert not torch.allclose(ours.extract_features(source, mask=True)[0], ours.extract_features(source)[0])

    padding = torch.arange(9000) >= torch.tensor([[9000], [5000]])
    features, padded_frames = ours.extract_features(source, padding, output_layer=output_layer)
    alone = theirs.extract_features(source[1:, :5000], output_layer=output_layer)[0]
    assert (~padded_frames).sum(dim=1).tolist() == [27, 15]
    assert_close(features[1:, :15], alone)


def test_initial_weights_have_the_same_statistics():
    sizes = {"encoder_embed_dim": 512, "encoder_ffn_embed_dim": 512, "encoder_layers": 1, "final_dim": 256}
    ours, theirs = both((300, 300), conv_feature_layers="[(256,10,5)] * 2", conv_bias=True, conv_pos=128, **sizes)
    stored = renamed(ours.state_dict(), is_fine_tuned=False, for_file=True)
    for name, expected in theirs.state_dict().items():
        actual, spread = stored[name], expected.std()
        noise = 6 * spread / expected.numel() ** 0.5
        assert abs(actual.mean() - expected.mean()) <= noise, name
        assert abs(actual.std() - spread) <= noise, name
        assert abs(actual.abs().max() - expected.abs().max()) <= 1.5 * spread, name  # uniform or normal


def test_deepnorm():
    options = micro_options(deepnorm=True, encoder_layers=8, encoder_embed_dim=256, encoder_ffn_embed_dim=256)
    layer = pretrainer(options, {"a": 8}).eval().encoder.layers[0]
    for name, weight in layer.state_dict().items():
        if weight.ndim == 2:
            scaled = any(part in name for part in ("fc1", "fc2", "v_proj", "out_proj"))
            assert weight.std().item() == pytest.approx(0.02 / 64**0.25 if scaled else 0.02, rel=0.02), name
    x = torch.randn(1, 5, 256)
    middle = layer.self_attn_layer_norm(2 * x + layer.self_attn(x))  # (2 × 8) ** ¼
    assert_close(layer(x), layer.final_layer_norm(2 * middle + layer.fc2(torch.nn.functional.gelu(layer.fc1(middle)))))
