"""`mert export --onnx`, against the same model in torch."""

import json
import re
import sys

import numpy as np
import onnx
import pytest
import torch

import mert_plugin
from mert_plugin.cli.main import main
from mert_plugin.encoders.checkpoints.sources import read_source
from mert_plugin.encoders.loading import MusicEncoder
from mert_plugin.encoders.onnx_file import open_session
from mert_plugin.models.heads.tasks import head_of
from tests.encoders.external.models import noise
from tests.helpers import CNN, ROOT, assert_close, mert, tone
from tests.inference.fine_tuned import OUTPUTS, saved_fine_tuned
from tests.inference.test_export import saved

MEL = {"audio_extract_type": "melspec", "feature_extractor_cqt": True, "feature_extractor_cqt_bins": 84}
# Each conversion takes several seconds. The how-to's test adds a MERT_fast classifier to the quick ones.
QUICK = [("beats", {"normalize": True}), ("beats", {"preset": CNN})]
SLOW = [(None, {"normalize": True}), ("tags", {}), ("regression", MEL), ("segments", {})]
SLOW += [("key", {"extractor_mode": "layer_norm"})]
MODELS = [*QUICK, *(pytest.param(each, marks=pytest.mark.long) for each in SLOW)]


@pytest.fixture(scope="module", params=MODELS, ids=lambda each: each[0] or "pretrained")
def exported(request, tmp_path_factory):
    """The checkpoint, and the ONNX file of its export."""
    (kind, changes), folder = request.param, tmp_path_factory.mktemp("onnx")
    file = folder / "model.pt"
    checkpoint = saved_fine_tuned(file, kind, **changes) if kind else saved(file, encoder_layers=1, **changes)
    assert main(["export", str(checkpoint), str(folder / "out"), "--onnx"]) == 0
    return checkpoint, folder / "out/model.onnx"


@pytest.mark.parametrize("shape", [(1, 1025), (5, 7001), (2, 48_000)], ids=str)
def test_the_graph_takes_any_batch_and_length(exported, shape):
    (checkpoint, file), batch = exported, noise(*shape)
    first, layers, *answers = open_session(file, torch.device("cpu")).run(None, {"waveform": batch.numpy()})
    states, head = mert_plugin.load(checkpoint)(batch), head_of(read_source(checkpoint))
    assert (torch.from_numpy(first) - states.last_hidden_state).abs().max() < 1e-4
    assert_close(layers, torch.stack(states.layers, dim=1))
    for actual, expected in zip(answers, [] if head is None else [head.answers(states.layers)], strict=True):
        assert_close(actual, expected)


def test_the_graph_is_valid_and_names_its_ends(exported):
    onnx.checker.check_model(exported[1], full_check=True)
    session = open_session(exported[1], torch.device("cpu"))
    assert [(each.name, each.shape) for each in session.get_inputs()] == [("waveform", ["batch", "samples"])]
    assert (session.get_outputs()[0].name, session.get_outputs()[0].shape) == (
        "last_hidden_state",
        ["batch", "frames", 16],
    )


def test_the_metadata_names_the_outputs_of_a_head(exported):
    metadata = {entry.key: entry.value for entry in onnx.load(exported[1]).metadata_props}
    head = head_of(read_source(exported[0]))
    assert json.loads(metadata.get("outputs", "null")) == (None if head is None else OUTPUTS[head.target.kind])


def test_the_file_has_no_paths_of_this_machine(exported):
    assert not [
        path for path in (ROOT, sys.prefix, exported[0].parent) if f"{path}/".encode() in exported[1].read_bytes()
    ]


def test_the_file_embeds_as_its_checkpoint_does(exported):
    ours, from_file = map(mert_plugin.load, exported)
    audio = noise(1, 12 * 16000)[0]
    assert from_file.framing == ours.framing
    assert_close(from_file.embed(audio, 16000), ours.embed(audio, 16000))


def test_the_onnx_code_in_the_card_runs(exported):
    code = re.findall("```python\n(.*?)```", (exported[1].parent / "README.md").read_text(), re.DOTALL)[-1]
    exec(code.replace("THIS_FOLDER", str(exported[1].parent)), names := {"waveform": tone(1)})
    assert np.isfinite(names["last_hidden_state" if head_of(read_source(exported[0])) is None else "answers"]).all()


@pytest.mark.parametrize(
    ("traced", "message"),
    [
        (lambda waveform: 1.01 * waveform, "differs from torch's"),
        (lambda waveform: waveform if waveform.sum() >= 0 else -waveform, "no working ONNX graph"),
    ],
    ids=["wrong", "untraceable"],
)
def test_a_graph_that_is_not_the_model_is_not_written(tmp_path, capsys, monkeypatch, traced, message):
    def states(self, waveform, lengths=None):
        frames = (traced(waveform) if torch.compiler.is_exporting() else waveform)[:, :16].unsqueeze(1)
        return mert_plugin.States((frames, frames), frames, torch.ones(1))

    monkeypatch.setattr(MusicEncoder, "states", states)
    monkeypatch.setattr("mert_plugin.inference.export.remote_code.is_built_in", lambda family: False)
    checkpoint = saved(tmp_path / "model.pt", encoder_layers=1, deepnorm=True)  # so transformers does not check it
    status, printed = mert(capsys, "export", checkpoint, tmp_path / "out", "--onnx")
    assert status == 2
    assert message in printed
    assert list(tmp_path.iterdir()) == [checkpoint]


def test_a_missing_library_is_named_with_its_extra(tmp_path, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    printed = mert(capsys, "export", saved(tmp_path / "model.pt"), tmp_path / "out", "--onnx")[1]
    assert 'needs onnxscript. Install the extra with `pip install ".[onnx]"`' in printed
