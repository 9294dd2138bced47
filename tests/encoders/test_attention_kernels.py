"""cuDNN's attention is never allowed while a model runs, and the caller's own setting is left as it was."""

import pytest
import torch
import torch.nn.functional as F

import mert_plugin
from tests.helpers import ROOT, tone
from tests.runs import train


def allowed_kernels(model, monkeypatch):
    """Whether cuDNN's kernel and the flash kernel were allowed, in any call of attention."""
    seen, attention = set(), F.scaled_dot_product_attention

    def watched(*arguments, **keywords):
        seen.add((torch.backends.cuda.cudnn_sdp_enabled(), torch.backends.cuda.flash_sdp_enabled()))
        return attention(*arguments, **keywords)

    monkeypatch.setattr(F, "scaled_dot_product_attention", watched)
    model([tone(0.5, model.sample_rate), tone(0.3, model.sample_rate)])
    assert torch.backends.cuda.cudnn_sdp_enabled()
    return seen


@pytest.mark.parametrize("export", ["export", "fast_export"])
def test_our_encoders(export, monkeypatch):
    assert allowed_kernels(mert_plugin.load(ROOT / "tests/format_1" / export), monkeypatch) == {(False, True)}


def tell_kernels(trainer):
    print(f"cuDNN {torch.backends.cuda.cudnn_sdp_enabled()}", flush=True)


def test_a_users_modules_in_training(corpus, tmp_path):
    assert "cuDNN False" in train(corpus, tmp_path, "optimization.max_update=1", before_update=(tell_kernels,)).output
