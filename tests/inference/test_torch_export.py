"""`torch.export` on loaded models."""

import pytest
import torch
from torch.export import Dim

import mert_plugin
from tests.encoders.external.models import noise, save_stock
from tests.helpers import FAST, assert_close
from tests.inference.test_export import saved

FREE = ({0: Dim("batch"), 1: Dim("samples", min=4800)},)


@pytest.mark.parametrize(
    "changes", [{"encoder_layers": 1}, pytest.param({"preset": FAST}, marks=pytest.mark.long)], ids=["conv", "fast"]
)
def test_a_saved_program_takes_any_batch_and_length(tmp_path, changes):
    model = mert_plugin.load(saved(tmp_path / "model.pt", **changes))
    torch.export.save(torch.export.export(model, (noise(2, 9600),), dynamic_shapes=FREE), tmp_path / "model.pt2")
    program = torch.export.load(tmp_path / "model.pt2").module()
    for batch in (noise(1, 5001), noise(9, 12_345)):
        states, expected = program(batch), model(batch)
        assert_close(torch.stack(states.layers), torch.stack(expected.layers), 1e-5)
        assert states.frames.tolist() == expected.frames.tolist()


def test_a_program_ignores_the_padding_past_its_lengths(tmp_path):
    model, batch = mert_plugin.load(saved(tmp_path / "model.pt", encoder_layers=1)), noise(2, 9600)
    program = torch.export.export(model, (batch, torch.tensor([9600, 9600]))).module()
    lengths = torch.tensor([4000, 9600])
    assert_close(program(batch, lengths).last_hidden_state, model(batch, lengths).last_hidden_state, 1e-5)


def test_a_transformers_model_can_be_exported(tmp_path):
    save_stock("wav2vec2", tmp_path)
    model, batch = mert_plugin.load(tmp_path), noise(2, 4000)
    program = torch.export.export(model, (torch.zeros(2, 4000),)).module()
    assert_close(program(batch).last_hidden_state, model(batch).last_hidden_state, 1e-5)
