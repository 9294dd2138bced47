"""Reading and checking a corpus, mostly through `mert check`."""

import multiprocessing
import os
import random
import re
from pathlib import Path

import numpy as np
import pytest
import soundfile

from mert_plugin.config.task import TaskOptions
from mert_plugin.core.errors import UserError
from mert_plugin.data import labels as labels_module
from mert_plugin.data.caches import cached_index
from mert_plugin.data.corpus import open_corpus
from tests.helpers import mert, tone


def contents(folder):
    options = TaskOptions(data=str(folder), labels=["a", "b"], label_rate=75, sample_rate=24000)
    corpus = open_corpus(options)
    split = corpus.split("train")
    clips = [(split.manifest.audio(row), split.manifest.samples[row]) for row in split.rows]
    return corpus.symbols, clips, [[s.read(row, 0, s.counts[row]).tolist() for row in split.rows] for s in split.labels]


def check(capsys, folder, *arguments):
    return mert(capsys, "check", folder, "--min-samples", 6400, *arguments)


def edit(path, change):
    path.write_text("".join(change(path.read_text().splitlines(keepends=True))))


def test_a_clean_corpus_passes_and_reads_as_fairseq_reads_it(corpus, capsys):
    from fairseq.data import Dictionary

    status, printed = check(capsys, corpus)
    assert status == 0 and "Labels: a, b" in printed
    symbols, _, labels = contents(corpus)
    dictionary = Dictionary.load(str(corpus / "dict.a.txt"))
    lines = (corpus / "train.a").read_text().splitlines()
    assert symbols["a"] == dictionary.symbols
    assert labels[0] == [dictionary.encode_line(line, append_eos=False).tolist() for line in lines]


@pytest.mark.parametrize("seed", range(12))
def test_files_as_people_save_them_read_as_clean_ones(own_corpus, seed):
    clean, rng = contents(own_corpus), random.Random(seed)
    for name in ("train.tsv", "train.a", "train.b", "dict.a.txt", "dict.b.txt"):
        lines = (own_corpus / name).read_text().splitlines()
        lines = [line.replace("\t24000", rng.choice(["\t24000", "\t24000.0", "\t2.400e+04"])) for line in lines]
        lines = [re.sub(r"[ \t]", lambda gap: gap[0] + rng.choice(["", " "]), line) for line in lines]
        lines = [rng.choice(["", " "]) + line + rng.choice(["", "  ", "\t"]) for line in lines]
        if rng.random() < 0.5:
            lines.insert(rng.randrange(len(lines)), "")
        ending = rng.choice(["\n", "\r\n", "\r"])
        text = ending.join(lines) + ending * rng.randrange(3)
        (own_corpus / name).write_bytes(text.encode(rng.choice(["utf-8", "utf-8-sig", "utf-16"])))
    assert contents(own_corpus) == clean


@pytest.mark.parametrize("name", ["train.tsv", "train.a", "dict.a.txt"])
def test_any_damage_gives_a_result_or_a_message(own_corpus, name):
    rng, original, refused = random.Random(0), (own_corpus / name).read_bytes(), 0
    for _ in range(60):
        damaged, at = bytearray(original), rng.randrange(len(original))
        damaged[at : at + rng.randrange(4)] = rng.choices(b'\0\t\n -9."\xff\xfe', k=rng.randrange(4))
        (own_corpus / name).write_bytes(damaged)
        try:
            contents(own_corpus)
        except UserError as error:
            assert str(own_corpus) in str(error)
            refused += 1
    assert refused > 15


@pytest.mark.parametrize(
    ("name", "change", "phrases"),
    [
        ("dict.a.txt", lambda lines: [], ["dict.a.txt is empty"]),
        (
            "dict.a.txt",
            lambda lines: ["3 1 4 1 5 9 2 6\n"],
            ["dict.a.txt, line 1", "train.a", "label file", "the symbol '"],
        ),
        ("dict.a.txt", lambda lines: lines[:-1], ["train.a, line", "'11' is not in", "dict.a.txt"]),
        ("dict.a.txt", lambda lines: [*lines, lines[2]], ["dict.a.txt, line 13", "also on line 3"]),
        ("train.b", lambda lines: lines[1:], ["train.b has 13 lines", "train.tsv has 14 clips"]),
        (
            "train.b",
            lambda lines: [lines[0], "1 2\n", *lines[2:]],
            ["train.b, line 2 has 2 labels", "train.tsv, line 3"],
        ),
        ("train.tsv", lambda lines: lines[1:], ["train.tsv, line 1", "expected the audio folder"]),
        ("train.tsv", lambda lines: [*lines[:3], "2.wav\t24.000\n"], ["train.tsv, line 4", "count of samples"]),
        (
            "valid.tsv",
            lambda lines: ["/nowhere\n", *lines[1:]],
            ["valid.tsv, line 2", "/nowhere/14.wav", "No such file"],
        ),
    ],
)
def test_a_bad_file_is_named_with_its_line(own_corpus, capsys, name, change, phrases):
    edit(own_corpus / name, change)
    status, printed = check(capsys, own_corpus)
    assert status != 0 and all(phrase in printed for phrase in phrases), printed


def test_a_wrong_label_rate_is_refused_with_the_measured_one(corpus, capsys):
    status, printed = check(capsys, corpus, "--label-rate", 50)
    assert status != 0 and "measured rate is 75.0 Hz" in printed and "Set task.label_rate=75" in printed


def test_labels_under_other_names_are_listed_with_the_mend(own_corpus):
    for name in "ab":
        (own_corpus / f"train.{name}").rename(own_corpus / f"train.codec_{'ab'.index(name)}")
    with pytest.raises(
        UserError, match=r"Labels found: codec_0, codec_1.*labels=\[codec_0,codec_1\].*no dict.*seq 0 1023"
    ):
        open_corpus(TaskOptions(data=str(own_corpus))).require("train", -1, [], ["encodec_0"])


def test_every_bad_clip_is_listed(own_corpus, capsys):
    soundfile.write(own_corpus / "1.wav", tone(1.5, 16000), 16000)
    soundfile.write(own_corpus / "2.wav", np.r_[np.nan, tone(1)[1:]], 24000, subtype="FLOAT")
    soundfile.write(own_corpus / "3.wav", tone(0.5), 24000)
    (own_corpus / "5.wav").write_text("not audio")
    status, printed = check(capsys, own_corpus)
    assert status == 1
    for phrase in (
        "1.wav: its sample rate is 16000",
        "2.wav: it holds NaN",
        "3.wav: it has 12000",
        "5.wav: it cannot be",
    ):
        assert phrase in printed


def test_numpy_labels_outside_the_dictionary_are_refused(own_corpus, capsys):
    for split in ("train", "valid", "train_0_2", "train_1_2"):
        np.save(own_corpus / f"{split}.a.npy", np.full((14, 75), 16, np.int16))
        for name in "ab":
            (own_corpus / f"{split}.{name}").unlink()
    status, printed = check(capsys, own_corpus)
    assert status != 0 and "train.a.npy, row 0, frame 0: 16 is not one of the 16 rows" in printed


def test_labels_are_indexed_once_and_again_when_they_or_their_dictionary_change(own_corpus, monkeypatch):
    _, _, before = contents(own_corpus)
    with monkeypatch.context() as patch:
        patch.setattr(labels_module, "_index_text", None)
        assert contents(own_corpus)[2] == before
    stat = (own_corpus / "train.b").stat()
    edit(own_corpus / "train.b", lambda lines: [lines[1], lines[0], *lines[2:]])
    os.utime(own_corpus / "train.b", ns=(stat.st_atime_ns, stat.st_mtime_ns))  # the same size and time
    edit(own_corpus / "dict.a.txt", reversed)
    _, _, after = contents(own_corpus)
    assert after[1][0] == before[1][1] and after[0][0] == [19 - row for row in before[0][0]]


def test_a_corpus_that_cannot_be_written_to_is_indexed_elsewhere(own_corpus, corpus, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    (own_corpus / ".index").touch()  # unlike a permission, this also stops root
    assert contents(own_corpus)[2] == contents(corpus)[2]
    assert len(list((tmp_path / "cache" / "mert_plugin").iterdir())) == 3


def _index_slowly(source):
    def build(folder):
        with open(source.with_name("builds"), "a") as file:
            file.write("x")
        (folder / "content").write_bytes(os.urandom(1 << 22))

    return len(Path(cached_index(source, None, build), "content").read_bytes())


def test_ranks_that_start_together_build_one_index(tmp_path):
    (tmp_path / "source").touch()
    with multiprocessing.get_context("fork").Pool(6) as pool:
        assert pool.map(_index_slowly, [tmp_path / "source"] * 6, chunksize=1) == [1 << 22] * 6
    assert (tmp_path / "builds").read_text() == "x"
