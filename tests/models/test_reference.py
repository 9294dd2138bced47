"""Parity with outputs of the original MERT code."""

import numpy as np
import pytest
import torch

from mert_plugin.config.sections import CriterionOptions
from mert_plugin.data.batches import Batch, Mask
from mert_plugin.encoders.checkpoints.format import read_checkpoint
from tests.helpers import assert_close, assert_gradients_close, criterion_for, pretrainer, shared


@pytest.fixture(params=["post_ln", "pre_ln"])
def reference(request, device):
    folder = shared("reference") / request.param
    checkpoint = read_checkpoint(folder / "checkpoint.pt")
    model = pretrainer(checkpoint.model, {name: len(rows) for name, rows in checkpoint.symbols.items()})
    model.load_state_dict(checkpoint.weights)
    return checkpoint, model.eval().to(device), np.load(folder / "expected.npz")


def test_states_and_cqt(reference, device):
    _, model, expected = reference
    waveform = torch.from_numpy(expected["waveform"]).to(device)
    states, final, _ = model.states(waveform)
    assert_close(torch.stack(states[1:]), expected["layers"])
    assert_close(final, expected["final"])
    assert_close(model.loss_heads["cqt"].transform(waveform), expected["cqt"])


def test_loss_terms_and_gradients(reference, device):
    checkpoint, model, expected = reference
    rows = [
        [[symbols.index(str(label)) for label in clip] for clip in labels]
        for symbols, labels in zip(checkpoint.symbols.values(), expected["labels"])
    ]
    source, options = torch.from_numpy(expected["waveform"]), CriterionOptions.of(checkpoint.config["criterion"])
    batch = Batch.of(source, labels=torch.tensor(rows), mask=Mask.of(expected["mask"])).to(device)
    weights = options.pred_masked_weight, options.pred_nomask_weight, (options.penalty_weight, options.cqt_weight)
    loss, frames, sums = criterion_for(model, *weights)(batch)
    loss.backward()

    assert frames == expected["sample_size"]
    assert_close(loss, expected["loss"])
    assert_close(10 * sums["loss/feature_penalty"], expected["loss_features_pen"])
    assert_close(sums["loss/cqt"], expected["loss_cqt_pred_m"])
    for index, name in enumerate(checkpoint.symbols):
        assert_close(sums[f"loss_m/{name}"], expected[f"loss_m_{index}"])
        assert sums[f"correct_m/{name}"].item() == expected[f"correct_m_{index}"]
    assert_gradients_close(model, {key[5:]: expected[key] for key in expected if key.startswith("grad/")})
