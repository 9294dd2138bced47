import pytest

from mert_plugin.encoders.checkpoints.format import read_checkpoint
from mert_plugin.models.heads.tasks import GAIN
from tests.finetuning.conftest import finetune
from tests.helpers import CNN
from tests.runs import train


def test_the_mix_of_a_small_preset_starts_from_the_layer_with_pitch_for_a_key(corpus, songs, tmp_path, monkeypatch):
    monkeypatch.setattr("mert_plugin.evaluation.kinds.TRANSPOSED_CLIPS", 48)
    source = train(corpus, tmp_path / "source", "optimization.max_update=1", preset=CNN).ok()
    unmoved = ("optimization.max_update=1", "optimization.lr=[0]", "task.max_sample_size=72000")
    stored = read_checkpoint(
        finetune(source.folder, songs, "key", tmp_path / "run", *unmoved) / source.last.relative_to(source.folder)
    )
    (weights,) = (tensor for name, tensor in stored.weights.items() if name.endswith("layer_weights"))
    assert (GAIN * weights).softmax(dim=0).tolist() == pytest.approx([0.1, 0.9])
