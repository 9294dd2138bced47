import itertools
import threading
import time
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch

import mert_plugin
from mert_plugin.audio.decode import decode
from mert_plugin.audio.windowing import Window
from mert_plugin.inference.collection.batching import Batcher
from mert_plugin.inference.collection.reading import interleaved
from mert_plugin.inference.embed import Embedder
from tests.helpers import ROOT, assert_close, mert


@pytest.mark.parametrize("pool", [False, True])
@pytest.mark.parametrize("model", ["export", "fast_export"])
def test_a_file_gets_the_same_result_in_a_batch_as_alone(capsys, pieces, model, pool):
    model, (samples, rate_hz) = ROOT / "tests/format_1" / model, soundfile.read(pieces[0])
    Path("clips").mkdir()
    for number, seconds in enumerate([0.2, 0.93, 0.97, 1, 2.5, 2.55, 3.7]):
        soundfile.write(f"clips/{number}.wav", samples[number * 9000 :][: int(seconds * rate_hz)], rate_hz)
    options = ["--window=1", "--overlap=0.4", "--layers=-1,1", *["--pool"] * pool]
    assert mert(capsys, "embed", model, "clips", "--out=out", *options)[0] == 0
    embedder = Embedder(mert_plugin.load(model), [-1, 1], 1, 0.4)
    for clip in Path("clips").iterdir():
        alone = np.concatenate(decode(clip, embedder.model.sample_rate, lambda b: list(embedder.states(b))), axis=1)
        tolerance = 1e-2 if torch.cuda.is_available() else 1e-5
        assert_close(np.load(f"out/{clip.stem}.npy"), alone.mean(axis=1) if pool else alone, tolerance)


def test_the_windows_of_several_files_share_a_batch(embed, monkeypatch):
    sizes, pieces = [], Batcher._pieces
    monkeypatch.setattr(Batcher, "_pieces", lambda self, windows: sizes.append(len(windows)) or pieces(self, windows))
    embed("--pool")
    assert sizes == [3]


def test_a_batch_that_does_not_fit_the_gpu_is_split():
    model = mert_plugin.load("model")
    windows = [Window(np.random.default_rng(n).standard_normal(8000, np.float32), slice(None)) for n in range(7)]
    expected, forward = Batcher(Embedder(model), pool=True).encode(windows), model.forward

    def small(clips):
        if len(clips) > 2:
            raise torch.OutOfMemoryError
        return forward(clips)

    model.forward = small
    for found, wanted in zip(Batcher(Embedder(model), pool=True).encode(windows), expected, strict=True):
        assert_close(found.values, wanted.values)


def test_endless_audio_is_read_only_a_little_ahead():
    made = []
    items = interleaved([(made.append(n) for n in itertools.count())], ahead=5)
    next(items)
    time.sleep(0.2)
    assert len(made) <= 7
    items.close()


def test_the_reading_threads_end_with_their_consumer():
    before, items = set(threading.enumerate()), interleaved([itertools.count(), itertools.count()], ahead=2)
    next(items)
    items.close()
    assert set(threading.enumerate()) <= before


def test_the_order_of_windows_does_not_depend_on_timing():
    slow = (time.sleep(0.02) or letter for letter in "ab")
    assert "".join(interleaved([slow, "1234"], ahead=9)) == "a1b234"


def test_an_error_in_a_reading_thread_reaches_the_consumer():
    with pytest.raises(ZeroDivisionError):
        list(interleaved([(1 / n for n in (1, 0))], ahead=2))
