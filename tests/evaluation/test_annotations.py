"""Files of beats and segments, as annotators' tools and spreadsheets save them."""

import json

import pytest

from mert_plugin.core.errors import UserError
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
        "file_name,segment_id,start,end,part\na.wav,1,0,1.5,verse 1\na.wav,2,1.5,3,chorus",
        "start,end,section,name\n0,1.5,verse 1,x\n1.5,3,chorus,y",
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


@pytest.mark.parametrize(
    "line",
    [
        lambda time, n: f"{time} {1.0 * (n % 2 == 0)} {1.0 * (n % 4 == 0)}",  # POP909
        lambda time, n: f"{time}\t{time}\t{('db', 'b', 'bR', 'b')[n % 4]}" + ",4/4,-3" * (n < 5),  # ASAP
        lambda time, n: f"{time}\t{'New Point' if n in (4, 9) else n % 4 + 1}",  # Isophonics
        lambda time, n: f"{time},{n / 4 + 1:.3f}",  # Dagstuhl ChoirSet
        lambda time, n: f"{round(100 * time)}\t{round(100 * time)}\t{48 * (n % 4) or 384}",  # RWC
        lambda time, n: "t;beat\n" * (n == 2) + f"{time};{n % 4 + 1}",  # RWC 2.0
        lambda time, n: ",beats,piano,metre_auto\n" * (n == 2) + f"{n - 2},{time},{time + 0.01},{n % 4 + 1}.0",  # JTD
        lambda time, n: f"{time:e} {n % 4 + 1:e}",  # numpy.savetxt
        lambda time, n: f"{time} {n // 4 + 1} {n % 4}",
        lambda time, n: f"{time},{n % 4 == 0}",
        lambda time, n: f"{time}\t{'rubato' if n == 5 else 'beat' if n % 4 else 'downbeat'}",
    ],
)
def test_the_downbeats_of_public_sets(tmp_path, line):
    found = annotation_of(tmp_path, "beats", "\n".join(line(0.25 + n * 0.75, n) for n in range(2, 15)))
    assert found.times.tolist() == [0.25 + n * 0.75 for n in range(2, 15)]
    assert found.downbeats.tolist() == [3.25, 6.25, 9.25]


def test_what_only_resembles_marks_of_bars(tmp_path):
    regions = [f"{n / 2} {n / 2 + 0.5}" for n in range(1, 10)]
    assert annotation_of(tmp_path, "beats", "\n".join(regions)).downbeats is None
    with_a_pickup = (f"{region} {count}" for region, count in zip(regions, "012341234"))
    assert annotation_of(tmp_path, "beats", "\n".join(with_a_pickup)).downbeats.tolist() == [1, 3]
    flagged = ["".join(f"\n{n / 2},{int((n % 4 == 0) == is_rare)}" for n in range(12)) for is_rare in (False, True)]
    assert annotation_of(tmp_path, "beats", f"time,confidence{flagged[0]}").downbeats is None
    with pytest.raises(UserError, match="column interpolated may say so"):
        annotation_of(tmp_path, "beats", f"time,interpolated{flagged[1]}")


def test_a_bar_of_six_is_not_split_at_its_strong_beat(tmp_path):
    text = "\n".join(f"{n + 0.5} {1.0 * (n % 3 == 0)} {1.0 * (n % 6 == 0)}" for n in range(14))  # as in POP909
    assert annotation_of(tmp_path, "beats", text).downbeats.tolist() == [0.5, 6.5, 12.5]


def test_marks_on_every_second_beat_need_a_choice(tmp_path):
    text = "\n".join(f"{n + 0.5} {1 - n % 2}" for n in range(6))
    with pytest.raises(UserError, match=r"notes.txt, line 1: .* column 2 may say so.*`annotation:`"):
        annotation_of(tmp_path, "beats", text)
    assert annotation_of(tmp_path, "beats", text, annotation="none").downbeats is None
    assert annotation_of(tmp_path, "beats", text, annotation="2").downbeats.tolist() == [0.5, 2.5, 4.5]
    assert annotation_of(tmp_path, "beats", f"time downbeat\n{text}").downbeats.tolist() == [0.5, 2.5, 4.5]
    assert annotation_of(tmp_path, "beats", f"time position\n{text}").downbeats.tolist() == [1.5, 3.5, 5.5]


def test_the_chords_of_schubert_winterreise(tmp_path):
    text = 'start;end;shorthand;extended;majmin\n0;1;"G:7/B";"G:(3,5,b7)/B";"G:maj"\n1;2;"C:min";"C:(b3,5)";"C:min"'
    assert annotation_of(tmp_path, "segments", text).labels == ["G:7/B", "C:min"]
    assert annotation_of(tmp_path, "segments", text, annotation="majmin").labels == ["G:maj", "C:min"]
    kind = table_of(tmp_path, "segments", ["notes.txt"] * 2).kind
    assert kind.are_chords and kind.outputs == ["C:min", "G:7/3"]


@pytest.mark.parametrize(
    ("text", "names", "choice"),
    [
        ("start,end,first,second\n0,1,C:maj,A:min", "first, second", "second"),
        ("start\tend\tchord_a\tchord_b\n0\t1\tC:maj\tA:min", "chord_a, chord_b", "Chord_B"),
        ("0\t1\tC:maj\tA:min", "3, 4", "4"),
        ("0 1 C:maj A:min", "3, 4", "4"),
        ("0 1 A:min 0.9", "3, 4", "3"),
    ],
)
def test_several_columns_of_labels_need_a_choice(tmp_path, text, names, choice):
    with pytest.raises(UserError, match=f"several columns may be the label: {names}. Name one"):
        annotation_of(tmp_path, "segments", text)
    assert annotation_of(tmp_path, "segments", text, annotation=choice).labels == ["A:min"]


def test_rounding_is_accepted(tmp_path):
    beats = annotation_of(tmp_path, "beats", "-0.02\t1\n0.5\t2\n1\t3\n1.5\t1")
    assert (beats.times.tolist(), beats.downbeats.tolist()) == ([0, 0.5, 1, 1.5], [0, 1.5])
    segments = annotation_of(tmp_path, "segments", "-0.001 1.03 a\n1 2 b\n2.0000001 2 c")
    assert (segments.times.tolist(), segments.labels) == ([[0, 1.03], [1.03, 2]], ["a", "b"])
    assert not len(annotation_of(tmp_path, "beats", "-1.0").times)
