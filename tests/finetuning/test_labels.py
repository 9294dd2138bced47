"""The labels of a crop follow its audio through cropping, transposition and the change of speed."""

import numpy as np
import pytest
import yaml

from mert_plugin.core.errors import UserError
from mert_plugin.data.schedule import BatchOrder, CropRequest
from mert_plugin.data.targets import BEAT, NO_BEAT, UNLABELLED, Grid, beat_labels
from mert_plugin.dsp.music import NOTES
from mert_plugin.encoders.checkpoints.format import TARGET


def crops(folder, samples=60000, **changes):
    """Return the task of a run, and for each of some training crops its audio, its labels and its transposition."""
    from mert_plugin.dsp.augmentation import Corruption
    from mert_plugin.encoders.loading import load_encoder
    from mert_plugin.tasks.finetuning import MertFinetuningTask

    options = yaml.safe_load((folder / "finetune.yaml").read_text())["task"]
    task, encoder = MertFinetuningTask({**options, "data": str(folder / "data"), **changes}), load_encoder(folder)
    task.corruption = Corruption(**vars(Corruption.of(encoder.options, encoder.framing, -1)) | {"masks": False})
    requests = [CropRequest(row, samples, seed, 1, True) for row in range(8) for seed in range(3)]
    batch = task.make_batches(BatchOrder("train", requests))[0].rendered()
    return task, list(zip(batch.source.numpy(), batch.extras[TARGET].numpy(), batch.clips.semitones.tolist()))


def note_of(audio):
    spectrum = np.abs(np.fft.rfft(audio * np.hanning(len(audio)), 24000))
    return NOTES[round(12 * np.log2((300 + spectrum[300:].argmax()) / 523.25)) % 12]


@pytest.mark.parametrize("samples", [60000, 144000])
def test_beats_lie_on_the_clicks(tuned, samples):
    task, some = crops(tuned("beats"), samples)
    grid = Grid.of(task.corruption.framing, "beats")
    assert np.ptp([semitones for *_, semitones in some]) > 5
    for audio, labels, _ in some:
        loud = np.flatnonzero(np.abs(audio) > 0.5) / 24000
        clicks = loud[np.diff(loud, prepend=-1) > 0.1]
        marked, end = grid.seconds(np.flatnonzero(labels[0] == BEAT)), grid.seconds(np.sum(labels[0] != UNLABELLED))
        inner = clicks[(clicks > 0.03) & (clicks < end - 0.03)]
        assert np.abs(inner[:, None] - marked).min(axis=1).max() < 0.011
        assert len(inner) <= len(marked) <= len(inner) + 2


def test_every_third_beat_is_a_downbeat(tuned):
    for _, (beats, downbeats), _ in crops(tuned("beats"), 120000)[1]:
        assert set(np.diff(np.flatnonzero(downbeats[beats == BEAT] == BEAT))) == {3}


def test_chords_move_with_the_pitch(tuned):
    task, some = crops(tuned("chords"))
    assert len({round(semitones) for *_, semitones in some}) > 6
    for audio, labels, _ in some:
        for step in (step for step in range(3, len(labels) - 3, 6) if len(set(labels[step - 2 : step + 3])) == 1):
            around = audio[960 * (step - 1) :][:1920].clip(-0.05, 0.05)  # or a click would drown the tone
            assert task.target.outputs[labels[step] - 1] == f"{note_of(around)}:min"


def test_keys_move_with_the_pitch(tuned):
    task, some = crops(tuned("key"), 24000, random_crop=False)
    named = [task.target.outputs[labels.argmax()] for _, labels, _ in some]
    assert named == [f"{note_of(audio)} minor" for audio, *_ in some]
    assert len(set(named)) > 8  # which the training songs have


def test_keys_are_never_transposed_by_a_fraction_of_a_semitone(tuned):
    with pytest.raises(UserError, match="whole_semitones=true"):
        crops(tuned("key"), whole_semitones=False)


def test_audio_far_beyond_the_last_annotated_beat_is_unlabelled():
    labels = beat_labels({"beats": [1, 2], "downbeats": None}, 2, np.arange(0, 10, 0.5), 0.5)
    assert labels[0].tolist() == [NO_BEAT, NO_BEAT, BEAT, NO_BEAT, BEAT, *[NO_BEAT] * 9, *[UNLABELLED] * 6]
    assert set(labels[1]) == {UNLABELLED}
