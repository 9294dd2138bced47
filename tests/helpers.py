"""What tests in several folders share."""

import os
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).resolve().parents[1]


def shared(name):
    folder = Path(os.environ.get("MERT_SHARED", ROOT.parent / "shared")) / name
    if not folder.exists():
        pytest.skip(f"needs ../shared/{name}, which is not part of the repository")
    return folder


def assert_close(actual, expected, tolerance=1e-4, name=""):
    """Within `tolerance` of the expected tensor's largest magnitude."""
    actual, expected = (torch.as_tensor(value).detach().cpu().double() for value in (actual, expected))
    assert actual.shape == expected.shape, name
    assert (actual - expected).abs().max() <= tolerance * expected.abs().max(), name


def assert_gradients_close(model, expected, zero_in_theory=("k_proj.bias",)):
    gradients = {name: parameter.grad for name, parameter in model.named_parameters()}
    assert gradients.keys() == expected.keys()
    for name, gradient in gradients.items():
        if name.endswith(zero_in_theory):
            assert gradient.abs().max() < 1e-4, name
        else:
            assert_close(gradient, expected[name], name=name)
