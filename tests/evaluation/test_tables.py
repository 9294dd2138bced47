"""A table is read as its author meant it, or refused with the row named."""

import csv
import io
import random

import pytest

from mert_plugin.core.errors import UserError
from mert_plugin.dsp.music import KEYS
from mert_plugin.evaluation.suites import Task, read_suite
from mert_plugin.evaluation.table import read_table
from tests.evaluation.conftest import ROWS
from tests.evaluation.tables import table_of


def read(path, target, kind="class"):
    table = read_table(Task("task", path, (target,), kind))
    return table.audio, [text.casefold() for text in table.kind.texts], len(table.kind.outputs)


@pytest.mark.parametrize("seed", range(25))
def test_a_csv_as_a_spreadsheet_saves_it(notes, seed):
    rng, text = random.Random(seed), io.StringIO()
    case = [str, str.upper, lambda cell: f" {cell.title()} "]
    rows = [
        [path.replace("/", rng.choice("/\\")), rng.choice(case)(label), odd + rng.choice(["", ".0"])]
        for path, label, odd in ROWS
    ]
    rows.insert(rng.randrange(30), rng.choice([[], ["", "", ""]]))
    above = rng.choice([[], [["My notes"], []], [["Audio", "", ""]], [["File", "of May", ""]]])
    writer = csv.writer(
        text, delimiter=rng.choice(",;\t"), lineterminator=rng.choice(["\n", "\r\n", "\r"]), quoting=rng.randrange(2)
    )
    writer.writerows([*above, [rng.choice(case)(name) for name in ("path", "register", "odd")], *rows])
    (notes / "saved.csv").write_bytes(text.getvalue().encode(rng.choice(["utf-8", "utf-8-sig", "utf-16", "cp1252"])))
    for target in ("register", "odd"):
        assert read(notes / "saved.csv", target) == read(notes / "labels.csv", target)


def test_a_table_in_a_cyrillic_code_page(tmp_path, caplog):
    genres = ["рок", "джаз", "народная музыка", "классика"] * 5
    path = table_of(tmp_path, "class", genres).task.table
    path.write_bytes(path.read_text(encoding="utf-8").encode("cp1251"))
    assert read(path, "target")[1] == genres and "is read as cp1251, which is a guess" in caplog.text


@pytest.mark.parametrize(
    "names", [["рок", "jazz"], ["b♭ horn", "x"], ["são joão", "ação"], ["ロック", "演歌"], ["café", "b"], ["ação", "x"]]
)
def test_a_short_table_in_utf_8_is_never_taken_for_a_code_page(tmp_path, names, caplog):
    assert table_of(tmp_path, "class", names * 2).kind.texts == names * 2
    assert not [record for record in caplog.records if record.levelname != "INFO"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no header with a `path` column"),
        ("path,genres\n", "Did you mean genres"),
        ("path,genre\nlabels.csv,a\ngone.wav,b\n", "line 3: there is no file 'gone.wav'"),
        ("path,genre\nlabels.csv,a,b\n", "line 2: more cells"),
        ("path,genre,split\nlabels.csv,a,later\n", "line 2: the split 'later'"),
        ("path,genre\nlabels.csv,a\n", "fewer than two classes"),
        ("path,genre\n" + "labels.csv,a\nlabels.csv,b\n" + 'labels.csv,"a\n' + "labels.csv,b\n" * 8, "line 4: a quote"),
        ("path,genre\n" + 'labels.csv,"a\n' + "labels.csv,b\n" * 20_000, "line 2: a quote"),
        ('path,genre\nlabels.csv,"a\nlabels.csv,b\nlabels.csv,12"\nlabels.csv,a', "line 2: a quote"),
        ("path,genre,split\n" + "labels.csv,a,train\nsuite.yaml,b,train\n./labels.csv,a,test", "line 4: .* line 2 has"),
    ],
    ids=lambda value: value[:30],
)
def test_a_bad_csv_is_refused(notes, text, message):
    (notes / "bad.csv").write_text(text)
    with pytest.raises(UserError, match=message):
        read(notes / "bad.csv", "genre")


def test_a_remark_of_two_lines_is_no_open_quote(tmp_path):
    assert len(table_of(tmp_path, "class", "abab", remark=['"one\ntwo"', "", "", ""]).audio) == 4


def test_any_damage_gives_a_table_or_a_message(notes):
    rng, original, refused = random.Random(0), (notes / "labels.csv").read_bytes(), 0
    for _ in range(150):
        damaged, at = bytearray(original), rng.randrange(len(original))
        damaged[at : at + rng.randrange(4)] = rng.choices(b'\0\t\n ;,9"\xff', k=rng.randrange(4))
        (notes / "damaged.csv").write_bytes(damaged)
        try:
            assert len(read(notes / "damaged.csv", "register")[0]) >= 28
        except UserError as error:
            refused += "damaged.csv" in str(error)
    assert refused > 50


def test_numbers_and_tags_are_not_taken_for_classes(tmp_path):
    numbers, tags = [n / 7 for n in range(60)], ["strings;bowed;high", "strings; plucked", "Strings;bowed"] * 2
    assert table_of(tmp_path, None, numbers).kind.name == "regression"
    assert table_of(tmp_path, None, tags).kind.outputs == ["bowed", "high", "plucked", "strings"]
    assert table_of(tmp_path, None, [n % 12 for n in range(60)]).kind.name == "class"
    for cells, kind in ((numbers, "regression"), (tags, "tags")):
        with pytest.raises(UserError, match=rf"line \d: .* Set the kind to {kind}"):
            table_of(tmp_path, "class", cells)


def test_letter_case_tells_chords_apart_but_not_words(tmp_path):
    chords = ["CM7", "Cm7", "C", "c", "IV", "iv", "F#:maj7/5"]
    assert table_of(tmp_path, "class", chords * 2).kind.outputs == sorted(chords)
    assert table_of(tmp_path, "class", ["Bass", "bass", "C Major", "C major"]).kind.outputs == ["Bass", "C Major"]


def test_numbers_as_people_write_them(tmp_path):
    rng = random.Random(0)
    for _ in range(30):
        values, mark = [round(rng.uniform(-50, 50), 2) for _ in range(5)], rng.choice(".,")
        cells = [rng.choice([f"{value}", f"{value:.6e}", f" {value:+} "]).replace(".", mark) for value in values]
        assert list(map(float, table_of(tmp_path, "regression", [*cells, "", "NA"]).kind.texts)) == values
    for cell, message in (("1,234", "decimals or thousands"), ("1.234,5", "not a number"), ("1e999", "not a number")):
        with pytest.raises(UserError, match=f"line 3: .*{message}"):
            table_of(tmp_path, "regression", ["1", cell])


def test_keys_in_any_spelling(tmp_path):
    rng = random.Random(0)
    sharps, flats = ("C C# D D# E F F# G G# A A# B", "C Db D Eb Fb F Gb G Ab A Bb Cb")
    modes = (["", " major", ":maj", "M", " Major"], ["m", " minor", ":min", " MINOR", "-min"])
    for _ in range(10):
        cells = [
            rng.choice([str, str.lower])(rng.choice([sharps, flats]).split()[n % 12]) + rng.choice(modes[n // 12])
            for n in range(24)
        ]
        assert table_of(tmp_path, "key", cells * 2).kind.texts == KEYS * 2
    assert table_of(tmp_path, "key", ["C", "c", "B♭", "c"]).kind.texts[:3] == ["C major", "C minor", "Bb major"]
    with pytest.raises(UserError, match="line 3: 'H dorian' is not a key"):
        table_of(tmp_path, "key", ["C", "H dorian"])


def test_beats_in_a_cell_or_a_file_and_bad_annotations(tmp_path):
    (tmp_path / "a.beats").write_text("\ufeff# time, count\r\n0.5\t1\r\n1.0\t2\r\n\r\n", encoding="utf-8")
    (tmp_path / "b.txt").write_text("0.5 1.0")
    assert set(table_of(tmp_path, "beats", ["0.5 1", "a.beats", "b.txt", "0,5 1,0"]).kind.texts) == {"0.500 1.000"}
    for kind, text, message in (
        ("beats", "1\n0.5", "line 2: the beat at 0.5 s is earlier than"),
        ("segments", "0 1 a\n0.5 2 b", "line 2: .*overlaps"),
        ("segments", "0 1 a\n1 b", "line 2: expected a start"),
    ):
        (tmp_path / "bad.lab").write_text(text)
        with pytest.raises(UserError, match=f"bad.lab, {message}"):
            table_of(tmp_path, kind, ["bad.lab"])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a: 1", "needs `tasks:`"),
        ("tasks: {a: {table: t.csv}}", "task a: give a `table` and a `target`"),
        ("tasks: {a: {table: t.csv, target: x, kind: tag}}", "Did you mean tags"),
        ("tasks: {a: {table: t.csv, target: x, groups: y}}", "Did you mean group"),
        ("tasks: {a: {table: t.csv, target: [x, y], kind: class}}", "take several columns"),
        ("tasks:\n  a: {table: t.csv, target: x}\n  a: {table: u.csv, target: x}", "duplicate key"),
    ],
)
def test_a_bad_suite_is_refused(tmp_path, text, message):
    (tmp_path / "suite.yaml").write_text(text)
    with pytest.raises(UserError, match=f"suite.yaml.*{message}"):
        read_suite(tmp_path / "suite.yaml")
