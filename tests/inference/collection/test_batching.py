import itertools
import threading
import time
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch

import mert_plugin
from mert_plugin.core.parallel import interleaved
from mert_plugin.dsp.decoding import blocks_of
from mert_plugin.encoders.audio_encoder import Extractor
from mert_plugin.inference.embed import Embedder
from tests.helpers import ROOT, assert_close, mert
from tests.inference.fine_tuned import saved_fine_tuned


@pytest.mark.parametrize("pool", [False, True])
@pytest.mark.parametrize("model", ["export", "fast_export"])
def test_a_file_gets_the_same_result_in_a_batch_as_alone(capsys, pieces, model, pool):
    model, (samples, rate_hz) = ROOT / "tests/format_1" / model, soundfile.read(pieces[0])
    Path("clips").mkdir()
    for number, seconds in enumerate([0.2, 0.93, 0.97, 1, 2.5, 2.55, 3.7]):
        soundfile.write(f"clips/{number}.wav", samples[number * 9000 :][: int(seconds * rate_hz)], rate_hz)
    options = ["--window=1", "--overlap=0.4", "--layers=-1,1", "--precision=fp32", *["--pool"] * pool]
    assert mert(capsys, "embed", model, "clips", "--out=out", *options)[0] == 0
    windowing = Embedder(model := mert_plugin.load(model), None, 1, 0.4).windowing
    for clip in Path("clips").iterdir():
        windows = windowing.cut(blocks_of(clip, model.sample_rate))
        alone = torch.cat([torch.cat(model(each.samples).layers)[[-1, 1], each.kept] for each in windows], dim=1)
        tolerance = 1e-2 if torch.cuda.is_available() else 1e-5
        assert_close(np.load(f"out/{clip.stem}.npy"), alone.mean(axis=1) if pool else alone, tolerance)


@pytest.fixture
def batch_sizes(monkeypatch):
    sizes, states = [], Extractor._states
    monkeypatch.setattr(Extractor, "_states", lambda self, clips: sizes.append(len(clips)) or states(self, clips))
    return sizes


def test_the_windows_of_several_files_share_a_batch(embed, batch_sizes):
    embed("--pool")
    assert batch_sizes == [3]


def test_they_do_so_in_python_and_in_predict_too(batch_sizes, capsys):
    mert_plugin.load("model").embed(files := sorted(Path("music").iterdir()), pool=True)
    assert mert(capsys, "predict", saved_fine_tuned(Path("tuned.pt"), "class"), *files, "--out=answers.csv")[0] == 0
    assert batch_sizes == [3, 3]


def test_a_batch_that_does_not_fit_the_gpu_is_split():
    model, clips = mert_plugin.load("model"), np.random.default_rng(0).standard_normal((7, 8000), np.float32)
    expected, lower_states = Extractor(model).encode(clips, lambda _, states: states), model.lower_states

    def small(batch, *others):
        if len(batch) > 2:
            raise torch.OutOfMemoryError
        return lower_states(batch, *others)

    model.lower_states = small
    assert_close(torch.stack(Extractor(model).encode(clips, lambda _, states: states)), torch.stack(expected))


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
