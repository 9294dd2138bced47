"""No encoder family ignores an option that the user gave."""

import pytest
import torch

from mert_plugin.encoders.family import FAMILY_OPTIONS, Backbone
from tests.helpers import FAST, mert, micro_options
from tests.runs import train

OTHER_VALUES = {
    "layer_norm_first": True,
    "deepnorm": True,
    "conv_pos": 4,
    "conv_pos_groups": 4,
    "extractor_mode": "layer_norm",
    "conv_feature_layers": "[(8,10,5)] + [(8,3,2)] * 6",
    "conv_bias": True,
    "mel_bins": 24,
    "mel_floor": 1e-3,
    "subsampler_channels": 3,
    "depthwise_conv_kernel_size": 3,
}


@pytest.mark.parametrize("family", ["w2v_conv", "melspec", "conformer", "muq"])
def test_a_family_declares_exactly_the_options_that_change_its_output(family):
    def built(**changes):
        torch.manual_seed(0)
        return Backbone(micro_options(audio_extract_type=family, **{"subsampler_channels": 2, **changes}), 24000).eval()

    audio = torch.randn(1, 9600)
    usual = built().states(audio).last_hidden_state
    outputs = {name: built(**{name: OTHER_VALUES[name]}).states(audio).last_hidden_state for name in FAMILY_OPTIONS}
    assert {name for name in outputs if not torch.equal(outputs[name], usual)} == set(built().family.own_options)


@pytest.mark.parametrize("override", ["model.deepnorm=true", "model.conv_pos=64", "model.extractor_mode=layer_norm"])
def test_the_launcher_refuses_an_option_of_another_family(override, capsys):
    status, printed = mert(capsys, "launch", "MERT_fast_95M", "--dry-run", override)
    assert status == 2
    assert f"The conformer encoder does not use {override.partition('=')[0]}" in printed


def test_training_refuses_one_from_the_users_file(corpus, tmp_path):
    (tmp_path / "mine.yaml").write_text(f"extends: {FAST}\nmodel:\n  deepnorm: true\n")
    train(corpus, tmp_path / "run", preset=tmp_path / "mine.yaml").refused("does not use model.deepnorm")


def test_a_presets_own_options_do_not_bar_another_family(capsys):
    assert mert(capsys, "launch", "MERT_tiny", "--dry-run", "model.audio_extract_type=conformer")[0] == 0
