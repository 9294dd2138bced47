"""The family `conformer`."""

import numpy as np
import pytest
import torch

from mert_plugin.data.batches import Batch, Mask
from mert_plugin.data.loading.collation import load_batches
from mert_plugin.data.loading.passes import Packer
from mert_plugin.data.loading.schedule import CropRequest
from mert_plugin.dsp.cqt import ConstantQ
from mert_plugin.training.distributed.world import World
from mert_plugin.training.lifecycle.fitting import fit_to_corpus
from mert_plugin.training.lifecycle.parts import Parts, fit_sections
from tests.config.test_presets import configure
from tests.data.test_batches import maker_for
from tests.helpers import FAST, MICRO, assert_close, criterion_for, micro_options, pretrainer


def model_of(preset=FAST, **changes):
    torch.manual_seed(0)
    return pretrainer(micro_options(preset, **changes), {"rq_0": 20})


def test_it_gives_25_frames_a_second_for_30_s_and_a_clip_does_not_depend_on_its_padding(device):
    model, audio = model_of().to(device).eval(), 0.1 * torch.randn(2, 720_000, device=device)
    states = model.states(audio, torch.tensor([720_000, 5000]))
    assert states.frames.tolist() == [749, 5] and model.framing.rate_hz == 25
    assert_close(states.last_hidden_state[1, :5], model.states(audio[1:, :5000]).last_hidden_state[0], 1e-5)


def test_no_sample_under_a_mask_reaches_the_encoder_and_all_others_do():
    model, audio, hidden = model_of(), torch.randn(1, 24000, requires_grad=True), np.zeros((1, 24), bool)
    hidden[0, [0, 7, 8, 9, 15]] = True
    model(Batch.of(audio.detach(), heard=audio, mask=Mask.of(hidden))).output[..., 0].sum().backward()
    under = np.zeros(24000, bool)
    for frame in np.flatnonzero(hidden):
        under[max(0, 960 * frame - 480) : 960 * frame + 480] = True
    assert np.array_equal(audio.grad[0, :22500] == 0, under[:22500])


def test_a_cqt_with_a_long_hop_is_that_of_a_short_one():
    audio = torch.randn(2, 10_000)
    assert_close(ConstantQ(84, 24000, 960)(audio), ConstantQ(84, 24000, 480)(audio)[:, ::2], 1e-4)


@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize("changes", [{}, {"preset": MICRO, "feature_extractor_cqt": True}], ids=["fast", "micro"])
def test_a_padded_batch_has_the_loss_of_its_clips_alone(changes, static, corpus):
    model = model_of(**changes).eval()
    split = maker_for(corpus, ["rq_0"], pad_audio=True).corpus.split("train")
    requests = [CropRequest(row, samples, 1, 1, False) for row, samples in enumerate((14400, 9000, 7000))]
    batch, criterion = load_batches(split, requests, model.corruption)[0].rendered(), criterion_for(model)
    alone = [
        Batch.of(clip[None, :samples], mask=Mask.of(hidden[None, :frames].numpy().copy()))
        for clip, samples, hidden, frames in zip(batch.source, batch.lengths, batch.mask.is_masked, batch.mask.frames)
    ]
    expected, packer = sum(criterion(each)[0] for each in alone), Packer(model.corruption, 14400, 2, static)
    assert_close(criterion(batch)[0], expected, 1e-5)
    assert_close(sum(criterion(packer.pack(plan))[0] for plan in packer.plan([batch, batch], 2)), 2 * expected, 1e-5)


def test_no_loss_dominates_the_first_gradient_and_it_is_not_clipped(corpus):
    run = configure("MERT_fast_tiny", f"task.data={corpus}")
    fit_sections(run.config, ())
    parts = Parts(run)
    (model, criterion), split = parts.model_and_criterion(), parts.task.mixture.split("train")
    fit_to_corpus(model, split, (), World())
    requests = [CropRequest(row, 24000, 1, 1, True) for row in range(4)]
    batch, weights = load_batches(split, requests, model.corruption)[0].rendered(), run.criterion
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]

    def norm(loss):
        gradients = torch.autograd.grad(loss, parameters, retain_graph=True, allow_unused=True)
        return torch.nn.utils.get_total_norm([each for each in gradients if each is not None])

    terms, (loss, frames, _) = model(batch), criterion(model, batch)
    register, chroma = weights.register_weight * terms.heads["register"], weights.chroma_weight * terms.heads["chroma"]
    assert norm(register.mean()) < 3 * norm(chroma.mean())
    assert norm(loss / frames) < run.optimization.clip_norm


@pytest.mark.parametrize("gain_db", [-12, -6, 6])
def test_a_frozen_projection_nearly_ignores_the_level(gain_db):
    audio = 0.05 * torch.randn(1, 24000, generator=torch.Generator().manual_seed(0))

    def change(is_frozen):
        model = model_of(mel_floor=1e-3, frozen_projection=is_frozen).eval()
        usual, other = (model.project(model.front_end(gain * audio, None)) for gain in (1, 10 ** (gain_db / 20)))
        return float((other - usual).detach().norm())

    assert 0 < change(True) < 0.11 * change(False)


def test_a_frozen_projection_responds_less_to_the_treble():
    frozen, trained = (model_of(frozen_projection=each).post_extract_proj.weight.detach() for each in (True, False))
    assert_close(frozen[:, -10:], trained[:, -10:] / 4)
