"""Parity with outputs of the original MERT code."""

import numpy as np
import pytest
import torch

from mert_plugin.checkpoints.format import read_checkpoint
from mert_plugin.config.options import CriterionOptions
from mert_plugin.criterions.objective import Objective
from mert_plugin.data.loader import to_device
from mert_plugin.dsp.draws import Draws
from mert_plugin.models.pretrainer import Pretrainer, UpdateChoices
from tests.helpers import assert_close, assert_gradients_close, shared


@pytest.fixture(params=["post_ln", "pre_ln"])
def reference(request, device):
    folder = shared("reference") / request.param
    checkpoint = read_checkpoint(folder / "checkpoint.pt")
    model = Pretrainer(checkpoint.model, 24000, {name: len(rows) for name, rows in checkpoint.symbols.items()})
    model.load_state_dict(checkpoint.weights)
    return checkpoint, model.eval().to(device), np.load(folder / "expected.npz")


def test_states_and_cqt(reference, device):
    _, model, expected = reference
    waveform = torch.from_numpy(expected["waveform"]).to(device)
    states, final = model.states(waveform)
    assert_close(torch.stack(states[1:]), expected["layers"])
    assert_close(final, expected["final"])
    assert_close(model.encoder_cqt_model.target(waveform), expected["cqt"])


def test_loss_terms_and_gradients(reference, device):
    checkpoint, model, expected = reference
    rows = [
        [[symbols.index(str(label)) for label in clip] for clip in labels]
        for symbols, labels in zip(checkpoint.symbols.values(), expected["labels"])
    ]
    batch = {"source": torch.from_numpy(expected["waveform"]), "labels": torch.tensor(rows)}
    batch = to_device({**batch, "draws": Draws.of_mask(expected["mask"])}, device)
    objective = Objective(CriterionOptions.of(checkpoint.config["criterion"]), model.label_names, 44)
    loss, frames, sums = objective(model(**batch, choices=UpdateChoices()))
    loss.backward()

    sums = dict(zip(objective.keys, sums))
    assert frames == expected["sample_size"]
    assert_close(loss, expected["loss"])
    assert_close(10 * sums["feature_penalty"], expected["loss_features_pen"])
    assert_close(sums["cqt_error"], expected["loss_cqt_pred_m"])
    for index in range(3):
        assert_close(sums[f"loss_m_{index}"], expected[f"loss_m_{index}"])
        assert sums[f"correct_m_{index}"].item() == expected[f"correct_m_{index}"]
    assert_gradients_close(model, {key[5:]: expected[key] for key in expected if key.startswith("grad/")})
