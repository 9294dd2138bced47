"""The families `conformer` and `mel_cnn`."""

import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from mert_plugin.data.batches import Batch, Mask
from mert_plugin.data.crops import load_batches
from mert_plugin.data.schedule import CropRequest
from mert_plugin.dsp.spectra import ConstantQ
from mert_plugin.training.distributed import World
from mert_plugin.training.parts import Parts, fit_sections
from mert_plugin.training.passes import Packer
from mert_plugin.training.start import fit_to_corpus
from tests.config.test_presets import configure
from tests.data.test_batches import maker_for
from tests.helpers import CNN, FAST, MICRO, assert_close, criterion_for, micro_options, pretrainer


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


def test_no_loss_dominates_the_first_gradient_and_it_is_hardly_clipped(corpus):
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
    assert norm(loss / frames) < 2 * run.optimization.clip_norm


@pytest.mark.parametrize("bins", [40, 37])
@pytest.mark.parametrize("samples", [1025, 1504, 1505, 5000, 5345])
def test_the_convolutions_give_a_clip_the_same_states_in_any_batch(samples, bins):
    model, audio = model_of(CNN, mel_bins=bins), 0.1 * torch.randn(3, 24000)
    model.states(audio + 1)  # which moves the statistics of batch norm
    together = model.eval().states(audio, torch.tensor([24000, samples, 9000]))
    for own, alone in zip(together.layers, model.states(audio[1:2, :samples]).layers, strict=True):
        assert_close(own[1, : together.frames[1]], alone[0], 1e-5)


def test_the_path_for_pitch_joins_after_layer_0():
    model, audio = model_of(CNN).eval(), 0.1 * torch.randn(1, 24000)
    before = model.states(audio).layers
    model.encoder.pitch.weight.detach().zero_()
    assert [torch.equal(*pair) for pair in zip(before, model.states(audio).layers)] == [True, False]


def test_the_family_counts_the_products_of_its_convolutions():
    model = model_of(CNN).eval()
    with FlopCounterMode(display=False) as counter:
        model.front_end(torch.randn(1, 24000))
    assert counter.get_flop_counts()["Global"][torch.ops.aten.convolution] == 2 * model.family.front_end_products(24000)
