"""Tables as public sets ship them: folds, splits, excerpts and tags. Their audio is never read."""

import logging
import math
import time

import numpy as np
import pytest

from mert_plugin.core.errors import UserError
from mert_plugin.evaluation.folds import Folds
from mert_plugin.evaluation.suites import read_suite
from mert_plugin.evaluation.table import Table, read_table, read_tables
from tests.evaluation.tables import table_from, table_of

AB = "ab" * 6
PARTS = ["train"] * 6 + ["valid"] * 2 + ["test"] * 4


def folds_of(table):
    return Folds(table, list(map(str, table.audio)))


@pytest.mark.parametrize("name", ["fold", "Fold", "kfold", "cv_fold", "foldID", "split"])
def test_the_tables_own_folds_are_used(tmp_path, name):
    folds = folds_of(table_of(tmp_path, "class", AB, **{name: [f"fold{n // 4}" for n in range(12)]}))
    assert [rows.tolist() for _, rows in folds.outer] == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9, 10, 11]]
    assert [rows.tolist() for _, rows in folds.inner[0]] == [[4, 5, 6, 7], [8, 9, 10, 11]]


def test_beside_a_split_the_folds_choose_the_layer(tmp_path):
    table = table_of(tmp_path, "class", AB, split=["train"] * 8 + ["test"] * 4, fold=[1] * 4 + [2] * 4 + [""] * 4)
    assert [rows.tolist() for _, rows in folds_of(table).inner[0]] == [[0, 1, 2, 3], [4, 5, 6, 7]]


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("subset", ("training", "validation", "testing")),
        ("Partition", ("TRAIN", "dev", "eval")),
        ("usage", ("train_set", "eval", "test")),
        ("fold", ("train", "val", "test")),
    ],
)
def test_a_split_under_any_name(tmp_path, name, words):
    cells = [words[("train", "valid", "test").index(part)] for part in PARTS]
    assert table_of(tmp_path, "class", AB, **{name: cells}).splits == PARTS


@pytest.mark.parametrize(
    "columns",
    [{"set": ["dev", "eval"]}, {"is_test": [0, 1]}, {"isTrain": [True, False]}, {"train": [1, 0], "test": [0, 1]}],
)
def test_a_split_in_two(tmp_path, columns):
    columns = {name: [first] * 8 + [second] * 4 for name, (first, second) in columns.items()}
    assert table_of(tmp_path, "class", AB, **columns).splits == ["train"] * 8 + ["test"] * 4


def test_columns_that_only_resemble_a_split_or_an_excerpt(tmp_path):
    columns = {
        "category": ["train", "dog"] * 6,
        "subset": ["small"] * 12,
        "duration": range(12),
        "start_year": range(12),
    }
    table = table_of(tmp_path, "class", AB, **columns)
    assert (table.splits, table.folds, table.spans) == (None, None, None)


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"partition": [0, 1, 2] * 4}, "`partition` may be a split"),
        ({"is_valid": [0, 0, 1] * 4}, "`is_valid` may be a split"),
        ({"split_a": PARTS, "split_b": PARTS[::-1]}, "`split_a`, `split_b` may each be the split"),
        ({"fold_a": [0, 1, 2] * 4, "fold_b": [2, 1, 0] * 4}, "`fold_a`, `fold_b` may each be the folds"),
        ({"fold": [0, 1, 2] * 4, "group": "xxyy" * 3}, "`fold` may be the folds, but a group"),
        ({"fold": [0, 1, -1] * 4}, "line 4: its fold is '-1'"),
        ({"fold": [0, 1] * 6}, "no class is in two folds"),
        ({"start": range(12)}, "`start` may mark excerpts"),
        ({"start_sample": range(12), "end_sample": range(1, 13)}, "`start_sample`, `end_sample` may mark excerpts"),
        ({"start": ["#N/A", *range(11)], "end": [20] * 12}, "line 2: '#N/A' is not a number"),
        ({"start": ["", *range(11)], "end": [20] * 12}, "line 2: its start is empty"),
        ({"start": [2] * 12, "end": [1] * 12}, "line 2: the excerpt runs from 2 to 1 s"),
    ],
)
def test_a_column_that_cannot_be_honoured_is_named(tmp_path, columns, message):
    with pytest.raises(UserError, match=message):
        table_of(tmp_path, "class", AB, **columns)
    (tmp_path / "s.yaml").write_text(f"tasks: {{t: {{table: table.csv, target: target, ignore: {list(columns)}}}}}")
    assert len(read_table(*read_suite(tmp_path / "s.yaml")).audio) == 12


def test_the_column_that_a_task_groups_by_has_no_other_meaning(tmp_path):
    text = "path,target,set\n" + "".join(f"{n}.wav,{AB[n]},{n // 4}\n" for n in range(12))
    assert table_from(tmp_path, text, group="set").groups == list("000011112222")


def test_a_file_in_two_folds_is_a_leak(tmp_path):
    with pytest.raises(UserError, match=r"line 4: 0\.wav is in fold 2, and line 2 has the same file in fold 1"):
        table_from(tmp_path, "path,target,fold\n0.wav,a,1\n1.wav,b,1\n0.wav,a,2\n2.wav,b,2")


def test_an_artist_is_a_group_unless_it_is_the_class(tmp_path):
    table = table_of(tmp_path, "class", AB, artist_id=[n // 2 for n in range(12)])
    assert all(len({n // 2 for n in fit} & {n // 2 for n in rows}) == 0 for fit, rows in folds_of(table).outer)
    assert table_of(tmp_path, "class", "abcd" * 3, artist="wxyz" * 3).groups is None


@pytest.mark.parametrize(
    ("header", "cells", "span"),
    [
        ("start,end", "61.5,63", (61.5, 63)),
        ("onset,offset", "61.5,63", (61.5, 63)),
        ("offset,duration", "61.5,1.5", (61.5, 63)),
        ("startTime (ms),endTime (ms)", "61500,63000", (61.5, 63)),
        ("segment_start,segment_end", "1:01.5,00:01:03", (61.5, 63)),
        ("start_s,end_s", '"61,5",', (61.5, math.inf)),
    ],
)
def test_excerpts(tmp_path, header, cells, span):
    rows = "".join(f"{n}.wav,{label},{cells}\n" for n, label in enumerate("abab"))
    assert table_from(tmp_path, f"path,target,{header}\n{rows}").spans == [span] * 4


TAGS = [["harp", "string music"], ["flute", "string music"], ["string music"], ["flute", "harp"]]


@pytest.mark.parametrize("kind", [None, "tags"])
@pytest.mark.parametrize(
    "rows",
    [
        *(lambda n, tags, mark=mark: f'{n}.wav,"{mark.join(tags)}"' for mark in (";", ",", ", ", "|", "\t")),
        lambda n, tags: f'{n}.wav,"{tags}"',
        lambda n, tags: f'{n}.wav,"{np.array(tags)}"',
        lambda n, tags: f"{n}.wav,{','.join(tags)}",
        lambda n, tags: "\n".join(f"{n}.wav,{tag}" for tag in tags),
    ],
)
def test_tags_in_list_ragged_and_long_form(tmp_path, rows, kind):
    table = table_from(tmp_path, "\n".join(["path,target", *map(rows, range(4), TAGS)]), kind)
    assert table.kind.texts == [";".join(tags) for tags in TAGS]
    assert [path.stem for path in table.audio] == list("0123")


def test_ragged_tags_that_a_spreadsheet_has_padded(tmp_path):
    table = table_from(tmp_path, "path;target;;\n0.wav;a;b;c\n1.wav;b;;\n2.wav;;c;", "tags")
    assert table.kind.texts == ["a;b;c", "b", "c"]


def test_a_comma_within_a_name(tmp_path):
    assert table_of(tmp_path, None, ["Folk, World, & Country", "Rock"] * 2).kind.name == "class"
    bachs = ["Bach, J. S.", "Bach, C. P. E."] * 2
    assert table_of(tmp_path, "class", bachs).kind.texts == bachs
    with pytest.raises(UserError, match="may be one class or several tags"):
        table_of(tmp_path, None, bachs)
    long = 'path,target\n0.wav,"Speech, child"\n0.wav,Music\n1.wav,Music'
    assert table_from(tmp_path, long, "tags").kind.outputs == ["Music", "Speech, child"]


def test_rows_that_contradict_each_other_or_may_deny_their_tag(tmp_path):
    text = "path,target,relevance\n0.wav,a,1\n0.wav,b,0\n1.wav,a,0\n1.wav,b,1"
    with pytest.raises(UserError, match=r"line 3: 0\.wav is b here, but a in line 2"):
        table_from(tmp_path, text, "class")
    with pytest.raises(UserError, match="`relevance` may say whether"):
        table_from(tmp_path, text, "tags")


@pytest.mark.parametrize(
    ("kind", "hidden", "message"),
    [("class", -1, r"no test class \(-1\)"), ("class", 0, "all test rows"), ("regression", -1, "all test rows")],
)
def test_hidden_test_labels_are_refused(tmp_path, kind, hidden, message):
    with pytest.raises(UserError, match=message):
        table_of(tmp_path, kind, [0, 1] * 4 + [hidden] * 4, split=PARTS)


def test_missing_labels_are_left_out_and_one_line_says_so(tmp_path, caplog):
    with caplog.at_level(logging.INFO, "mert_plugin"):
        table_of(tmp_path, None, ["Na", "None"] * 6 + ["NA", "#N/A", "nan", "#REF!", ""], set=PARTS + ["test"] * 5)
    assert caplog.messages == [
        "task (table.csv): 12 clips; kind class, 2 classes (Na, None); split by `set` (6 train, 2 valid, 4 test); "
        "rows left out: 5 without a label."
    ]


def test_flats_as_music21_writes_them_and_a_mode_in_its_own_column(tmp_path):
    def keys(*cells, **columns):
        return table_of(tmp_path, "key", cells * 2, **columns).kind.texts[: len(cells)]

    assert keys("E- major", "b- minor", "E-minor", "E - major") == ["Eb major", "Bb minor", "E minor", "E major"]
    assert keys("E-", "b-") == ["Eb major", "Bb minor"]
    assert keys("A", "C", mode=["minor", "major"] * 2) == ["A minor", "C major"]
    with pytest.raises(UserError, match="'A-' may be flat or minor"):
        keys("A-", "C")


def test_one_error_names_every_bad_row_of_every_table(tmp_path):
    (tmp_path / "a.csv").write_text("path,x,split\ngone.wav,1,train\nb.csv,one,train\nlost.wav,2,later\n")
    (tmp_path / "b.csv").write_text("path,x\n" + "".join(f"{n}.ogg,{n}\n" for n in range(300)))
    tasks = ", ".join(f"{name}: {{table: {name}.csv, target: x, kind: regression}}" for name in "ab")
    (tmp_path / "s.yaml").write_text(f"tasks: {{{tasks}}}")
    with pytest.raises(UserError) as caught:
        read_tables(read_suite(tmp_path / "s.yaml"))
    for part in (
        "'gone.wav'",
        "'one' is not a number",
        "'lost.wav'",
        "'later'",
        "b.csv is unreadable",
        "'0.ogg'",
        "-301.",
    ):
        assert part in str(caught.value)


@pytest.mark.parametrize(
    ("encoding", "names"),
    [("shift_jis", ["ロック", "演歌"]), ("gbk", ["摇滚", "民乐"]), ("cp1250", ["dechová", "smyčce"])],
)
def test_a_named_encoding(tmp_path, encoding, names):
    for number, name in enumerate(names * 2):
        (tmp_path / f"{name}{number}.wav").touch()
    rows = "".join(f"{name}{number}.wav,{name}\n" for number, name in enumerate(names * 2))
    (tmp_path / "t.csv").write_bytes(f"path,x\n{rows}".encode(encoding))

    def read(more):
        (tmp_path / "s.yaml").write_text(f"tasks: {{t: {{table: t.csv, target: x, {more}}}}}")
        return read_table(*read_suite(tmp_path / "s.yaml"))

    assert read(f"encoding: {encoding}").kind.texts == names * 2
    with pytest.raises(UserError, match="--encoding"):
        read("")
    with pytest.raises(UserError, match="there is no encoding klingon"):
        read("encoding: klingon")


def test_one_duplicate_leaves_the_folds_of_many_rows_quick_and_even(tmp_path):
    small = table_of(tmp_path, "class", AB)
    small.kind.strata = [str(n % 10) for n in range(20_000)]
    table, contents = Table(small.task, small.kind, [], [tmp_path] * 20_000, None, None), list(map(str, range(20_000)))
    contents[-10] = "0"
    began = time.process_time()
    folds = Folds(table, contents)
    assert time.process_time() - began < 4  # scikit-learn's splitter takes 18 s
    assert folds.scored.tolist() == list(range(20_000))
    assert all((0 in rows) == (19_990 in rows) for _, rows in folds.outer)
    assert all(np.bincount(rows % 10).tolist() == [400] * 10 for _, rows in folds.outer)
