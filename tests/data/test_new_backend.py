"""A new kind of corpus storage is one class."""

import numpy as np
import pytest
import soundfile

from mert_plugin.data.corpus import ClipIndex, Corpus
from mert_plugin.dsp.clips import NeedsFloats
from tests.data.test_batches import maker_for
from tests.data.test_packed_batches import assert_same, epoch_of
from tests.helpers import MICRO, mert, write_corpus
from tests.launch.test_plan import dry_run
from tests.runs import assert_same_weights, train


class ArrayCorpus(Corpus):
    """All clips in one NumPy file, as the arrays `SPLIT/ROW`, which are kept in memory."""

    def __init__(self, options):
        super().__init__(options)
        self.arrays = dict(np.load(self.data))

    @classmethod
    def holds(cls, data):
        return data.name.endswith(".npz")

    def splits_found(self):
        return sorted({name.partition("/")[0] for name in self.arrays})

    def manifest(self, name):
        lengths = [len(clip) for key, clip in self.arrays.items() if key.startswith(f"{name}/")]
        return ClipIndex(self.data / name, np.array(lengths))

    def read_into(self, out, manifest, row, start):
        if out.dtype == np.int16:
            raise NeedsFloats
        out[:] = self.arrays[f"{manifest.path.name}/{row}"][start : start + len(out)]


@pytest.fixture(scope="module")
def arrays(corpus, tmp_path_factory):
    """The audio of `corpus`, for an `ArrayCorpus`."""
    clips, file = {}, tmp_path_factory.mktemp("arrays") / "corpus.npz"
    for split in ("train", "valid"):
        for row, line in enumerate((corpus / f"{split}.tsv").read_text().splitlines()[1:]):
            clips[f"{split}/{row}"] = soundfile.read(corpus / line.split()[0], dtype="float32")[0]
    np.savez(file, **clips)
    return file


def test_the_loader_gives_the_batches_of_the_same_music_in_files(arrays, corpus):
    found = epoch_of(maker_for(arrays, ["b", "a"], label_dir=str(corpus)), workers=1)
    assert_same(found, epoch_of(maker_for(corpus, ["b", "a"])))


def test_it_mixes_with_a_corpus_of_another_kind(arrays, corpus, tmp_path):
    first = write_corpus(tmp_path, clips=6)
    found, expected = (epoch_of(maker_for(first, ["rq_0"], more_data=[str(data)])) for data in (arrays, corpus))
    assert_same(found, expected)


def test_it_can_be_checked_and_planned(arrays, corpus, capsys):
    assert "The corpus can be trained on" in mert(capsys, "check", arrays, "--min-samples", 6400)[1]
    found, expected = (dry_run(capsys, MICRO, "--data", data, "--label-dir", corpus) for data in (arrays, corpus))
    assert found["corpus_hours"] == expected["corpus_hours"]


def with_this_module():
    """A run that is told to call this has imported `ArrayCorpus`."""


def test_a_run_on_it_ends_with_the_same_weights(arrays, corpus, finished_run, tmp_path):
    run = train(arrays, tmp_path, f"task.label_dir={corpus}", before_start=(with_this_module,)).ok()
    assert_same_weights(run, finished_run)
