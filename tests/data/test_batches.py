import zipfile

import numpy as np
import pytest
import soundfile
import torch

from mert_plugin.config.sections import BatchLimits
from mert_plugin.core.errors import UserError
from mert_plugin.data.crops import load_batches
from mert_plugin.data.schedule import CropRequest, Epoch, Position, shard_of
from mert_plugin.tasks.pretraining import MertPretrainingTask
from tests.helpers import micro_options, pretrainer, tone

LIMITS = BatchLimits(19200, None, 1)
LENGTHS = (3000, 30_011, 100, 9600, 8000, 47_999, 2000, 20_000)


def maker_for(folder, labels, label_rate=75, **changes):
    sizes = {"sample_rate": 24000, "max_sample_size": 9600, "min_sample_size": 6400}
    task = MertPretrainingTask({"data": str(folder), "labels": labels, "label_rate": label_rate, **sizes, **changes})
    task.corruption = pretrainer(micro_options(label_rate=label_rate), {"a": 8}).corruption
    return task


def batch_of(maker, order):
    return maker.make_batches(order)[0].rendered()


def rows_of(order):
    return [crop.row for crop in order.crops]


def orders(maker, position, world_size=1):
    plan = Epoch("train", maker.corpus.split("train"), 1, position)
    return [plan.order(step, rank, world_size) for step in range(plan.steps(world_size)) for rank in range(world_size)]


@pytest.mark.parametrize("label_rate", [75, 50, 46.875])
@pytest.mark.parametrize("form", ["text", "npy", "zip"])
def test_crops_and_labels_line_up_exactly(tmp_path, form, label_rate, monkeypatch):
    """A sample holds 100,000 × its clip + its place; a label holds 200 × its clip + its place."""
    monkeypatch.setattr("mert_plugin.dsp.clips.LOUDEST", np.inf)
    hop, names = round(24000 / label_rate), [f"{clip}.wav" for clip in range(len(LENGTHS))]
    for clip, samples in enumerate(LENGTHS):
        soundfile.write(tmp_path / names[clip], np.arange(samples) + 1e5 * clip, 24000, subtype="FLOAT")
    if form == "zip":
        with zipfile.ZipFile(tmp_path / "all.zip", "w") as archive:
            for name in names:
                archive.write(tmp_path / name, name)
                (tmp_path / name).unlink()
            names = [f"all.zip:{i.header_offset + 30 + len(i.filename)}:{i.file_size}" for i in archive.infolist()]
    (tmp_path / "train.tsv").write_text(".\n" + "".join(f"{n}\t{samples}\n" for n, samples in zip(names, LENGTHS)))
    codes = [200 * clip + np.arange(max(0, samples // hop - clip % 2)) for clip, samples in enumerate(LENGTHS)]
    (tmp_path / "dict.x.txt").write_text("".join(f"{code} 1\n" for code in reversed(range(1600))))
    (tmp_path / "train.x").write_text("".join(" ".join(map(str, row)) + "\n" for row in codes))
    np.save(tmp_path / "train.x.npy", [np.pad(row, (0, 150 - len(row)), constant_values=-1) for row in codes])

    maker, starts = maker_for(tmp_path, ["x"], label_rate, numpy_memmap_label=form == "npy"), {}
    for epoch in range(1, 20):
        for batch in (batch_of(maker, order) for order in orders(maker, Position(epoch).under(LIMITS))):
            assert not batch.failures
            for audio, rows in zip(batch.source.long(), batch.labels[0]):
                clip, start = divmod(audio[0].item(), 100_000)
                expected = 200 * clip + start // hop + torch.arange(len(audio) // hop)
                assert start % hop == 0 and (audio.diff() == 1).all()
                assert rows.tolist() == (expected if form == "npy" else 4 + 1599 - expected).tolist()
                starts.setdefault(clip, set()).add(start)
    assert sorted(starts) == [1, 3, 4, 5, 7] and len(starts[5]) > 10


@pytest.mark.parametrize("world_size", [1, 2, 3, 16])
def test_an_epoch_has_every_clip_once_and_the_same_batches_for_any_world(corpus, world_size):
    maker, start = maker_for(corpus, ["a"]), Position().under(LIMITS)
    batches = [rows_of(order) for order in orders(maker, start, world_size) if not order.filler]
    assert sorted(row for rows in batches for row in rows) == list(range(14))
    assert batches == [rows_of(order) for order in orders(maker, start)]
    assert batches != [rows_of(order) for order in orders(maker, Position(2).under(LIMITS))]


def test_a_new_batch_size_in_mid_epoch_neither_repeats_nor_skips_a_clip(corpus):
    maker, position, seen = maker_for(corpus, ["a"]), Position(), []
    for max_tokens, count in ((19200, 2), (30000, 1), (9600, 99)):
        position = Position.of(position.state_dict()).under(BatchLimits(max_tokens, None, 1))
        taken = orders(maker, position)[:count]
        assert all(len(rows_of(order)) * order.crops[0].samples <= max_tokens for order in taken)
        seen += [row for order in taken for row in rows_of(order)]
        position = position.after(count)
    assert sorted(seen) == list(range(14))


def test_each_round_visits_every_shard():
    assert [shard_of("train", 3, False, 1, epoch) for epoch in (1, 2, 3, 4)] == [f"train_{i}_3" for i in (0, 1, 2, 0)]
    rounds = [tuple(shard_of("train", 5, True, 1, 5 * round_ + epoch) for epoch in range(1, 6)) for round_ in range(4)]
    assert all(len(set(names)) == 5 for names in rounds) and len(set(rounds)) > 1


def test_a_failing_clip_is_named_and_always_replaced_by_the_same(own_corpus):
    soundfile.write(own_corpus / "1.wav", tone(2, 16000), 16000)
    maker = maker_for(own_corpus, ["a"])
    (order,) = [order for order in orders(maker, Position().under(LIMITS)) if 1 in rows_of(order)]
    batch, again = batch_of(maker, order), batch_of(maker_for(own_corpus, ["a"]), order)
    assert "1.wav" in batch.failures[0] and "16000 Hz" in batch.failures[0] and "1.wav" not in batch.names
    assert torch.equal(batch.source, again.source) and torch.equal(batch.labels, again.labels)
    for file in own_corpus.glob("*.wav"):
        file.unlink()
    with pytest.raises(UserError, match="No clip could stand in"):
        maker.make_batches(order)


def test_a_batch_names_the_row_and_the_start_of_each_crop(corpus):
    split = maker_for(corpus, ["a"]).corpus.split("train")
    batch = load_batches(split, [CropRequest(row, 6400, 1, 1, True) for row in (5, 2, 9)], None)[0].rendered()
    assert batch.clips.rows.tolist() == [5, 2, 9]
    for row, start, crop in zip(batch.clips.rows, batch.clips.starts, batch.source):
        assert np.array_equal(soundfile.read(corpus / f"{row}.wav", 6400, int(start), dtype="float32")[0], crop)
