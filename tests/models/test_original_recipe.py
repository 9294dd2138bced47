"""Parity with the original MERT that needs no reference files.

The original is fairseq's HuBERT with one more term: the mean squared error between a linear layer on the masked frames
and nnAudio's CQT. Both libraries are installed, so the test puts that model together from them.
"""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from fairseq.criterions.hubert_criterion import HubertCriterion
from fairseq.data import Dictionary
from fairseq.models.hubert import HubertConfig, HubertModel, hubert
from nnAudio.features import CQT

from mert_plugin.data.batches import Batch, Mask
from mert_plugin.dsp.augmentation import span_mask
from mert_plugin.dsp.synthesis import synthesise
from mert_plugin.encoders.checkpoints.format import read_checkpoint
from tests.helpers import assert_close, assert_gradients_close, criterion_for, micro_options, pretrainer

BINS, CODES = 14, 9


def original_model(options):
    dictionary = Dictionary()
    for code in range(CODES):
        dictionary.add_symbol(str(code))
    config = HubertConfig(**{key: value for key, value in vars(options).items() if hasattr(HubertConfig, key)})
    model = HubertModel(config, SimpleNamespace(sample_rate=24000), [dictionary, dictionary])
    cqt = CQT(24000, 320, 32.7, n_bins=BINS, bins_per_octave=BINS // 7, pad_mode="constant", verbose=False)
    model.encoder_cqt_model = torch.nn.ModuleDict({"spec_layer": cqt, "fc": torch.nn.Linear(16, BINS)})
    return model.eval(), dictionary


def original_loss(model, source, labels, mask):
    outputs, head = [], model.encoder_cqt_model
    model.encoder.register_forward_hook(lambda module, inputs, output: outputs.append(output[0]))
    net_input = {"source": source, "padding_mask": torch.zeros_like(source, dtype=torch.bool)}
    sample = {"id": torch.arange(len(source)), "net_input": net_input, "target_list": list(labels)}
    loss, frames, _ = HubertCriterion(SimpleNamespace(), 1.0, 0.0, [10.0])(model, sample)
    target = head.spec_layer(source).mT[:, : mask.shape[1]]
    return loss + frames * torch.nn.functional.mse_loss(head.fc(outputs[0][mask]), target[mask])


@pytest.mark.parametrize("is_pre_norm", [False, True], ids=["as-95M", "as-330M"])
def test_a_checkpoint_of_the_original_gives_its_loss_and_gradients(is_pre_norm, tmp_path, monkeypatch):
    torch.manual_seed(0)
    options = micro_options(layer_norm_first=is_pre_norm)
    theirs, dictionary = original_model(options)
    task = {"_name": "mert_pretraining", "labels": ["a", "b"], "label_rate": 75, "sample_rate": 24000}
    state = {"cfg": {"task": task, "model": vars(options)}, "model": theirs.state_dict()}
    torch.save({**state, "task_state": {"dictionaries": [dictionary, dictionary]}}, tmp_path / "original.pt")
    source = torch.from_numpy(synthesise(np.random.default_rng(0), 2)[:24000]).view(2, -1)
    labels, mask = torch.randint(4, 4 + CODES, (2, 2, 37)), span_mask(np.random.default_rng(0), 2, 37, 0.8, 5)
    monkeypatch.setattr(hubert, "compute_mask_indices", lambda *arguments, **keywords: mask)
    expected = original_loss(theirs, source, labels, torch.from_numpy(mask))
    expected.backward()

    checkpoint = read_checkpoint(tmp_path / "original.pt")
    ours = pretrainer(checkpoint.model, {name: len(rows) for name, rows in checkpoint.symbols.items()}).eval()
    ours.load_state_dict(checkpoint.weights)
    loss, _, _ = criterion_for(ours)(Batch.of(source, labels=labels, mask=Mask.of(mask)))
    loss.backward()
    assert_close(loss, expected)
    assert_gradients_close(ours, {name: p.grad for name, p in theirs.named_parameters() if p.requires_grad})
