"""Files of beats and segments, as annotators' tools and spreadsheets save them."""

import json

import pytest

from mert_plugin.errors import UserError
from tests.evaluation.tables import annotation_of, table_from, table_of


def jams(*annotations):
    fields = ("time", "duration", "value")
    entries = [{"namespace": name, "data": [dict(zip(fields, row)) for row in rows]} for name, rows in annotations]
    return json.dumps({"annotations": entries})


@pytest.mark.parametrize(
    "text",
    [
        "0.5\n1\n2.25",
        "0.5,1.1\n1,1.2\n2.25,1.3",
        "0.5, 1\n1, 2\n2.25, 3",
        "0,5\n1\n2,25",
        "0,5;1\n1;2\n2,25;3\n;",
        '"0,5",1\n1,2\n"2,25",3',
        "Beats of May\ntime,position\n0.5,1\n1,2\n2.25,3",
        ",position,time (s)\n0,1,0.5\n1,2,1\n2,3,2.25",
        "0.5\t0.5\t1\n\\\t100\t200\n1\t1\t2\n2.25\t2.25\t3",
        "0.5,1,2.25",
    ],
)
def test_beats(tmp_path, text):
    assert annotation_of(tmp_path, "beats", text).times.tolist() == [0.5, 1, 2.25]


@pytest.mark.parametrize(
    "text",
    [
        "0 1.5 verse 1\n1.5 3 chorus",
        "0\t1.5\tverse 1\n\\\t120.5\t3100.25\n1.5\t3\tchorus",
        '0\t1.5\t"verse 1"\t\n1.5\t3\t"chorus"\t',
        "0;1,5;verse 1\n1,5;3;chorus",
        "0 1,5 verse 1\n1,5 3 chorus",
        "start,end,label,confidence\n0,1.5,verse 1,0.9\n1.5,3,chorus,1",
        "time,duration,value\n0,1.5,verse 1\n1.5,1.5,chorus",
        "label,start,end\nverse 1,0,1.5\nchorus,1.5,3",
        "0\tverse 1\n1.5\tchorus\n3\tEnd",
        "0 1.5 verse 1\n1.5 3 chorus\n3 4 #N/A",
    ],
)
def test_segments(tmp_path, text):
    found = annotation_of(tmp_path, "segments", text)
    assert (found.times.tolist(), found.labels) == ([[0, 1.5], [1.5, 3]], ["verse 1", "chorus"])


@pytest.mark.parametrize(
    ("kind", "text", "message"),
    [
        ("beats", "1,1\n2,2\n3,3\n4,1", "may be one time, or a time and a count"),
        ("beats", "0,0.5\n1,1.0\n2,1.5", "may number the rows"),
        ("beats", "#N/A\n1\n2", "line 1: '#N/A' is not a time"),
        ("segments", "0 1 a\n#VALUE! 2 b", "line 2: '#VALUE!' is not a time"),
        ("beats", "time_ms\n500\n1000", "not in seconds"),
        ("beats", "0.5\nnan\n-1", "line 2: 'nan' is not a time.*\n.*line 3: '-1' is not a time"),
        ("segments", "0,1.5,verse,0.9\n1.5,3,chorus,1", "several columns may be the label"),
        ("segments", "0 verse\n1.5 chorus", "line 2: expected a start"),
    ],
)
def test_what_is_unclear_is_refused(tmp_path, kind, text, message):
    with pytest.raises(UserError, match=message):
        annotation_of(tmp_path, kind, text)


def test_jams(tmp_path):
    text = jams(
        ("beat", [(1, 0, 2), (0.5, 0, 1)]), ("chord", [(0, 2, "C:maj")]), ("segment_open", [(0, 1, "A"), (1, 1, "B")])
    )
    assert annotation_of(tmp_path, "beats", text, "a.jams").times.tolist() == [0.5, 1]
    assert annotation_of(tmp_path, "segments", text, "a.jams", target="chords").labels == ["C:maj"]
    parts = annotation_of(tmp_path, "segments", text, "a.jams", annotation="segment_open")
    assert (parts.times.tolist(), parts.labels) == ([[0, 1], [1, 2]], ["A", "B"])
    with pytest.raises(UserError, match="several annotations: chord/1, segment_open/1"):
        annotation_of(tmp_path, "segments", text, "a.jams")
    with pytest.raises(UserError, match="is not JAMS"):
        annotation_of(tmp_path, "beats", "[1]", "a.jams")
    (tmp_path / "k.jams").write_text(jams(("key_mode", [(0, 9, "Eb:minor")])))
    assert table_of(tmp_path, "key", ["k.jams", "C"] * 2).kind.texts[0] == "Eb minor"


def test_clips_that_were_never_annotated_are_left_out(tmp_path):
    for name, text in {"empty.txt": "", "remark.txt": "# to do\n", "empty.jams": jams(("beat", []))}.items():
        (tmp_path / name).write_text(text)
    table = table_of(tmp_path, "beats", ["empty.txt", "0.5 1", "remark.txt", "empty.jams", "[1, 2]"])
    assert ([path.stem for path in table.audio], table.kind.texts) == (["1", "4"], ["0.500 1.000", "1.000 2.000"])


def test_an_excerpt_has_its_own_part_of_the_beats(tmp_path):
    text = "path,target,start,end\n0.wav,0.5 1.5 2.5 3.5,0,2\n0.wav,0.5 1.5 2.5 3.25,2,4"
    assert table_from(tmp_path, text, "beats").kind.texts == ["0.500 1.500", "0.500 1.250"]
    with pytest.raises(UserError, match="count from the start of the excerpt"):
        table_from(tmp_path, "path,target,start,end\n0.wav,0.5 1.5,2,4", "beats")


@pytest.mark.parametrize(
    "line",
    [
        "{time}\t{count}",  # Ballroom, GTZAN-Rhythm
        "{time} {count} {bar}",  # Harmonix
        "{time},{bar}.{count}",  # Sonic Visualiser
        "{time}\t{time}\t{count}",  # Audacity
        "{time};{count}.0",
    ],
)
def test_a_column_that_counts_beats_gives_the_downbeats(tmp_path, line):
    lines = [line.format(time=0.25 + n / 2, count=(n + 2) % 3 + 1, bar=(n + 2) // 3 + 1) for n in range(8)]
    assert annotation_of(tmp_path, "beats", "\n".join(lines)).downbeats.tolist() == [0.75, 2.25, 3.75]


@pytest.mark.parametrize("second", ["", "{n}", "1", "beat", "0.{n}"])
def test_other_columns_give_no_downbeats(tmp_path, second):
    lines = [f"{0.25 + n / 2}\t{second.format(n=n)}" for n in range(1, 9)]
    assert annotation_of(tmp_path, "beats", "\n".join(lines)).downbeats is None


def test_two_names_of_one_chord_are_one_label(tmp_path):
    (tmp_path / "a.lab").write_text("0 1 C#:maj\n1 2 A:min\n2 3 N")
    (tmp_path / "b.lab").write_text("0 1 Db:maj\n1 2 Db\n2 3 A:(b3,5)")
    first, second = table_of(tmp_path, "segments", ["a.lab", "b.lab"]).kind.labels
    assert second.tolist() == first[[0, 0, 1]].tolist()
    assert len(set(first)) == 3
