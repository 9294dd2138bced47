"""Each head's target, and how options select the heads."""

import re

import numpy as np
import pytest
import torch
from fairseq.checkpoint_utils import load_model_ensemble_and_task

from mert_plugin.data.batches import Batch, Mask
from mert_plugin.encoders.checkpoints.format import read_checkpoint
from mert_plugin.models.heads import Encoded
from tests.helpers import FAST, MICRO, assert_close, tone
from tests.models.test_conformer import model_of
from tests.runs import train

NO_CQT = "model.audio_cqt_loss_m=false"


def bias_gradient(name, audio):
    """Of a head that predicts zero everywhere."""
    head, states = model_of(audio_cqt_bins=84).loss_heads[name], torch.zeros(1, 26, 16)
    torch.nn.init.zeros_(head.linear.bias)
    batch = Batch.of(torch.from_numpy(audio)[None], mask=Mask.of(np.ones((1, 26), bool)))
    head(Encoded(batch, states, [states] * 3, None)).backward()
    return head.linear.bias.grad


def test_the_chroma_target_is_the_pitch_class_of_a_tone():
    assert bias_gradient("chroma", tone(1)).argmin() == 9  # A, counted from C


def test_the_register_target_steps_up_at_the_lower_of_two_notes():
    target = -42 * bias_gradient("register", tone(1, frequency_hz=110) + tone(1, frequency_hz=880))
    assert target[:18].max() < 0.3
    assert target[21:].min() > 0.95  # 110 Hz is bin 21


def test_the_mel_target_is_the_originals():
    from transformers.audio_utils import mel_filter_bank

    head, audio = model_of(MICRO, audio_mel_loss_m=True).loss_heads["mel"], 0.1 * torch.randn(2, 9600)
    window = torch.hann_window(2048)
    power = torch.stft(audio, 2048, 320, window=window, pad_mode="constant", return_complex=True).abs().square()
    filters = torch.tensor(mel_filter_bank(1025, 84, 32.7, 12000, 24000, mel_scale="htk")).float()
    logs = torch.log(power.mT[:, :29] / window.square().sum() @ filters + 1e-5)
    assert_close(head.target(audio, Mask.of(np.ones((2, 29), bool))), (logs - logs.mean()) / logs.std())


@pytest.fixture(scope="module")
def without_cqt(corpus, tmp_path_factory):
    return train(corpus, tmp_path_factory.mktemp("without_cqt"), NO_CQT, preset=FAST).ok()


def test_chroma_and_register_train_without_the_cqt_head(without_cqt):
    losses = {name for name in without_cqt.logged()[-1] if name in ("loss/cqt", "loss/chroma", "loss/register")}
    assert losses == {"loss/chroma", "loss/register"}


@pytest.fixture
def released_without_cqt(without_cqt, tmp_path):
    """As earlier releases saved such a run: its options ask for two heads that it does not have."""
    state = without_cqt.state()
    state["model"] = {name: t for name, t in state["model"].items() if not name.startswith("encoder_cqt_model.")}
    state["last_optimizer_state"]["state"] = {}
    torch.save(state, tmp_path / "released.pt")
    return tmp_path / "released.pt"


def test_a_released_run_without_them_resumes_without_them(corpus, tmp_path, released_without_cqt):
    options = (NO_CQT, f"checkpoint.continue_once={released_without_cqt}", "optimization.max_update=9")
    text = (
        FAST.read_text()
        .replace("extends: base_fast", "extends: MERT_fast_tiny")
        .replace("task:\n", "task:\n  normalize: false\n")
    )
    (preset := tmp_path / "with_the_presets_heads.yaml").write_text(
        re.sub(r"  audio_(chroma|register)_loss: true\n", "", text)
    )
    resumed = train(corpus, tmp_path / "run", *options, preset=preset).ok()
    assert "model.audio_chroma_loss=False, model.audio_register_loss=False" in resumed.output
    assert resumed.updates() == 9


def test_fairseq_loads_a_released_run_without_them(released_without_cqt):
    (model,), _, _ = load_model_ensemble_and_task([str(released_without_cqt)])
    assert model.state_dict().keys() == read_checkpoint(released_without_cqt).weights.keys()


@pytest.mark.parametrize("run", ["fast_run", "finished_run"])
def test_the_heads_name_exactly_what_validation_logs(run, request):
    run = request.getfixturevalue(run)
    (model,), _, _ = load_model_ensemble_and_task([str(run.last)])
    declared = {name for head in model.loss_heads.values() for name in head.metric_names}
    ranks = {"effective_rank", *(f"effective_rank/layer_{n}" for n in range(model.family.layers + 1))}
    assert declared == run.logged("valid")[-1].keys() - {"split", "num_updates", "loss", *ranks}
