"""What a worker sends, and what the trainer renders from it."""

import threading
from contextlib import closing

import numpy as np
import pytest
import soundfile
import torch

from mert_plugin.data.loader import Loader, Slot
from mert_plugin.data.schedule import BatchOrder, CropRequest
from tests.data.test_batches import maker_for
from tests.helpers import assert_close, tone
from tests.runs import TIMEOUT_SECONDS


def task_for(folder, clips, subtypes=None, **options):
    for number, clip in enumerate(clips):
        soundfile.write(folder / f"{number}.wav", clip, 24000, subtypes[number] if subtypes else "PCM_16")
    (folder / "train.tsv").write_text(".\n" + "".join(f"{n}.wav\t{len(clip)}\n" for n, clip in enumerate(clips)))
    return maker_for(folder, ["rq_0"], **options)


def order(rows, samples, epoch=1, training=True):
    return BatchOrder("train", [CropRequest(row, samples, 1, epoch, training) for row in rows])


def semitones(batch):
    audio = batch.rendered().source[0].numpy()
    return 12 * np.log2(np.abs(np.fft.rfft(audio, 24000)).argmax() / 440)


@pytest.mark.parametrize("pad_audio", [True, False])
@pytest.mark.parametrize("seconds", [3, 1], ids=["audio-to-spare", "none-to-spare"])
def test_crops_are_transposed_up_as_often_as_down_and_only_in_training(tmp_path, seconds, pad_audio):
    task = task_for(tmp_path, [tone(seconds)], transpose_semitones=4, pad_audio=pad_audio)
    shifts = np.array([semitones(task.make_batches(order([0], 24000, epoch))[0]) for epoch in range(200)])
    assert -4.05 < shifts.min() < -3.8
    assert 3.8 < shifts.max() < 4.05
    assert np.mean(shifts > 0) == pytest.approx(0.5, abs=0.08)
    assert semitones(task.make_batches(order([0], 24000, training=False))[0]) == 0


def test_a_clip_that_ends_early_when_played_higher_is_padded(tmp_path):
    task = task_for(tmp_path, [tone(1)] * 8, transpose_semitones=6, pad_audio=True)
    (raw,) = task.make_batches(order(range(8), 24000))
    batch = raw.rendered()
    assert batch.lengths.tolist() == [min(24000, 24000 * 256 // int(step)) for step in raw.raw.transposition[1]]
    assert batch.lengths.min() < 22000
    for clip, heard, length in zip(batch.source, batch.heard, batch.lengths):
        assert clip[length - 200 : length].abs().max() > 0.4
        assert not clip[length:].any() and not heard[length:].any()


@pytest.mark.parametrize("transpose", [0, 3])
@pytest.mark.parametrize(("subtype", "dtype"), [("PCM_16", torch.int16), ("PCM_24", torch.float32)])
def test_samples_travel_as_16_bits_unless_a_clip_has_more(tmp_path, subtype, dtype, transpose):
    clips = np.random.default_rng(0).uniform(-0.5, 0.5, (2, 9600))
    task = task_for(tmp_path, clips, ["PCM_16", subtype], transpose_semitones=transpose)
    (batch,) = task.make_batches(order([0, 1], 9600))
    assert batch.raw.audio.dtype == dtype
    if not transpose:
        stored = [soundfile.read(tmp_path / f"{number}.wav", dtype="float32")[0] for number in (0, 1)]
        assert np.array_equal(batch.rendered().source, stored)


def test_a_padded_clip_is_normalised_over_its_own_samples(tmp_path):
    task = task_for(tmp_path, [0.1 + tone(0.4), 0.1 + tone(0.3)], normalize=True, pad_audio=True)
    requests = [CropRequest(row, samples, 1, 1, False) for row, samples in enumerate((9600, 7200))]
    short = task.make_batches(BatchOrder("train", requests))[0].rendered().source[1]
    assert_close(short[:7200], torch.nn.functional.layer_norm(torch.from_numpy(tone(0.3)), (7200,)), 1e-3)
    assert not short[7200:].any()


def test_the_uses_of_a_crop_share_its_samples_but_no_draw(tmp_path):
    task = task_for(tmp_path, [tone(3)], transpose_semitones=6, reuse_crops=3)
    batches = task.make_batches(order([0], 24000))
    assert len({batch.raw.audio.data_ptr() for batch in batches}) == 1
    assert len({str(batch.mask.masked.places) for batch in batches}) == len(set(map(semitones, batches))) == 3
    assert all(batch.rendered().source[0, -100:].abs().max() > 0.4 for batch in batches)


@pytest.mark.parametrize("augments", [False, True])
def test_audio_is_used_where_the_worker_wrote_it_and_all_else_outlives_the_slot(tmp_path, augments):
    task, slot = task_for(tmp_path, [tone(1), tone(1, frequency_hz=200)]), Slot(1 << 20)
    if augments:
        task.augment = lambda batch, rng: batch.replace(heard=batch.heard / 2)
    (expected,) = task.make_batches(order([0, 1], 9600))
    parcel = slot.pack(task.make_batches(order([0, 1], 9600), slot.allocate))
    (batch,) = slot.unpack(parcel)
    rendered = batch.rendered()
    slot.clear()
    slot.allocate((1 << 20,), np.uint8)[:] = 0
    assert len(parcel.outline) < 5000 and not batch.raw.audio.any()
    assert torch.equal(rendered.source, expected.rendered().source)
    assert torch.equal(rendered.heard, expected.rendered().heard)
    assert torch.equal(rendered.mask.is_masked, expected.mask.is_masked)


def test_a_batch_that_outgrows_its_slot_still_arrives(tmp_path):
    task, slot = task_for(tmp_path, [tone(1)]), Slot(4096)
    (batch,) = slot.unpack(slot.pack(task.make_batches(order([0], 9600), slot.allocate)))
    assert torch.equal(batch.rendered().source, task.make_batches(order([0], 9600))[0].rendered().source)


def test_no_worker_overwrites_a_batch_before_its_release(tmp_path):
    task = task_for(tmp_path, np.random.default_rng(0).uniform(-0.5, 0.5, (30, 9600)))
    orders = [order([row], 9600) for row in range(30)]
    with closing(Loader(task.make_batches, orders, workers=2, batch_samples=9600, held=5)) as loader:
        for first in range(0, 30, 5):
            loader.release()
            held = [next(loader)[0] for _ in range(5)]
            for batch, own in zip(held, orders[first:]):
                assert torch.equal(batch.raw.audio, task.make_batches(own)[0].raw.audio)


def test_an_update_may_have_more_micro_batches_than_a_pipe_holds(tmp_path):
    """`MERT_330M` has 773 on one GPU, and as many again are under way."""
    task, orders = task_for(tmp_path, [tone(1)]), [order([0], 9600) for _ in range(1600)]
    with closing(Loader(task.make_batches, orders, workers=1, batch_samples=9600, held=800)) as loader:
        taken = []
        reader = threading.Thread(target=lambda: taken.extend(loader), daemon=True)
        reader.start()
        reader.join(TIMEOUT_SECONDS)  # a deadlock would never end
        assert len(taken) == 1600
