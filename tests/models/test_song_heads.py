"""The heads that compare two crops of one track, and the batches that they get."""

import numpy as np
import pytest
import soundfile
import torch
import torch.nn.functional as F

from mert_plugin.core.errors import UserError
from mert_plugin.data.batches import Batch
from mert_plugin.data.crops import load_batches
from mert_plugin.data.schedule import CropRequest
from mert_plugin.dsp.synthesis import write_music
from mert_plugin.models.heads import Encoded
from mert_plugin.models.heads.songs import KeyHead
from mert_plugin.training.parts import Parts, fit_sections
from tests.config.test_presets import configure
from tests.helpers import SONGS, assert_close, prepare

PAIR = torch.tensor([[False, True], [True, False]])


def built(data, *overrides):
    run = configure(SONGS, f"task.data={data}", *overrides)
    fit_sections(run.config, ())
    parts = Parts(run)
    return parts.model_and_criterion()[0], parts.task.mixture.split("train")


def batch_of(model, split, rows, training=True):
    requests = [CropRequest(row, 14400, 1, 1, training) for row in rows]
    return load_batches(split, requests, model.corruption)[0].rendered()


def test_every_second_crop_comes_from_elsewhere_in_the_track_before_it(tmp_path, capsys):
    write_music(tmp_path / "music", tracks=5, seconds=12)
    prepare(capsys, tmp_path / "music", tmp_path / "data", "--segment=3")
    model, split = built(tmp_path / "data")
    batch = batch_of(model, split, [0, 5, 9, 13, 6, 1, 14, 2])
    folders, places = (
        [name.rpartition("/")[0] for name in batch.names],
        list(zip(batch.names, batch.clips.starts.tolist())),
    )
    assert folders[::2] == folders[1::2]
    assert [folders.index(folder) for folder in folders] == [
        batch.clips.tracks.tolist().index(n) for n in batch.clips.tracks.tolist()
    ]
    assert len(set(places)) == 8
    assert batch.names[::2] != batch.names[1::2]


def test_a_batch_states_each_crops_transposition(tmp_path):
    soundfile.write(tmp_path / "a.wav", 0.5 * np.sin(2 * np.pi * 1000 * np.arange(48000) / 24000), 24000)
    (tmp_path / "train.tsv").write_text(".\n" + "a.wav\t48000\n" * 6)
    batch = batch_of(*built(tmp_path), range(6))
    heard_hz = torch.fft.rfft(batch.source, 240_000).abs().argmax(dim=1) / 10
    assert batch.clips.semitones.abs().max() > 2
    assert (12 * torch.log2(heard_hz / 1000)).tolist() == pytest.approx(batch.clips.semitones.tolist(), abs=0.01)


def test_the_targets_audio_does_not_depend_on_a_tracks_level(corpus, own_corpus):
    for file in own_corpus.glob("*.wav"):
        soundfile.write(file, soundfile.read(file)[0] / 16, 24000, subtype="FLOAT")
    usual, quiet = (batch_of(*built(data), range(4)) for data in (corpus, own_corpus))
    assert_close(quiet.source, usual.source)


def test_the_encoders_input_has_levels_all_over_the_range_in_training_only(corpus):
    model, split = built(corpus, "task.random_eq_db=0", "task.low_pass_prob=0", "task.lossy_coding_prob=0")
    training, validation = (batch_of(model, split, [0, 1, 2, 3] * 16, training) for training in (True, False))
    gains_db = 20 * (training.heard.norm(dim=1) / training.source.norm(dim=1)).log10()
    assert -24 <= gains_db.min() < -18
    assert 6 < gains_db.max() <= 12
    assert torch.equal(validation.heard, validation.source)


def test_the_contrastive_loss_is_infonce(corpus):
    """The fifth clip has no partner."""
    head, states = built(corpus)[0].loss_heads["contrastive"], torch.randn(5, 3, 16)
    vectors, batch = F.normalize(head.projection(states.mean(dim=1)), dim=1), Batch.of(torch.zeros(5, 1))
    batch = batch.replace(clips=batch.clips._replace(tracks=torch.tensor([7, 7, 3, 3, 9])))
    logits = (vectors @ vectors.T / 0.1).fill_diagonal_(-torch.inf)
    expected = F.cross_entropy(logits[:4], torch.tensor([1, 0, 3, 2]), reduction="none")
    assert_close(head(Encoded(batch, states, [states], None)), F.pad(expected, (0, 1)))


@pytest.mark.parametrize(
    ("keys", "semitones", "expected"),
    [((2, 2), (0, 0), 0), ((2, 5), (-1.2, 1.9), 0), ((2, 2), (0, 6), 2), ((0, 7), (0, 0), 1 - np.cos(np.pi / 6))],
    ids=["same", "turned-by-its-interval", "not-turned", "a-fifth-off"],
)
def test_the_key_loss_measures_distance_on_the_circle_of_fifths(keys, semitones, expected):
    losses = KeyHead.disagreement(F.one_hot(torch.tensor(keys), 12).float(), torch.tensor(semitones).float(), PAIR)
    assert losses.tolist() == pytest.approx([expected] * 2, abs=1e-5)


def test_the_key_loss_is_not_escaped_by_guessing():
    assert KeyHead.disagreement(torch.full((2, 12), 1 / 12), torch.zeros(2), PAIR).tolist() == pytest.approx([0.5] * 2)


def test_the_key_head_needs_transposition(corpus):
    with pytest.raises(UserError, match=r"task\.transpose_semitones"):
        built(corpus, "task.transpose_semitones=0")
