"""The parsers of tables and annotations, on input from Hypothesis. Every run draws the same examples."""

import csv
import io
import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mert_plugin.core.errors import UserError
from tests.evaluation.tables import annotation_of, table_from

quick = settings(max_examples=60, derandomize=True, database=None, deadline=None)
dialects = st.fixed_dictionaries(
    {
        "delimiter": st.sampled_from(",;\t"),
        "lineterminator": st.sampled_from(["\n", "\r\n", "\r"]),
        "quoting": st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    }
)
encodings = st.sampled_from(["utf-8", "utf-8-sig", "utf-16"])
marks = st.sampled_from(".,")
hundredths = st.lists(st.integers(0, 60_000), min_size=3, max_size=8, unique=True).map(sorted)
NAMES = ["verse", "pré-refrain", "solo 2", '12" mix', "ロック", "F#:min/5", "ação"]
scraps = st.lists(
    st.sampled_from(
        [*',;\t\n\n"\\#[] -:\0', "0", "1", "2.5", "1e999", "a", "b", "NA", "time", "end", "0.wav", "train"]
    ),
    max_size=25,
).map("".join)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("drawn")


def saved(rows, dialect):
    csv.writer(text := io.StringIO(), **dialect).writerows(rows)
    return text.getvalue()


def written(time, mark):
    return f"{time / 100:.2f}".replace(".", mark)


@quick
@given(hundredths, dialects, marks, encodings, st.booleans())
def test_saved_beats_keep_their_times(folder, times, dialect, mark, encoding, has_header):
    rows = [("time", "position")] * has_header + [(written(time, mark), n % 4 + 1) for n, time in enumerate(times)]
    found = annotation_of(folder, "beats", saved(rows, dialect).encode(encoding))
    assert found.times.tolist() == [time / 100 for time in times]


@quick
@given(hundredths, st.permutations([*NAMES, "slow, soft"]), dialects, marks, encodings, st.booleans())
def test_saved_segments_keep_their_times_and_labels(folder, times, names, dialect, mark, encoding, has_header):
    spans = list(itertools.pairwise(times))
    rows = [(written(start, mark), written(end, mark), name) for (start, end), name in zip(spans, names)]
    text = saved([("start", "end", "label")] * has_header + rows, dialect)
    found = annotation_of(folder, "segments", text.encode(encoding))
    assert found.times.tolist() == [[start / 100, end / 100] for start, end in spans]
    assert found.labels == names[: len(spans)]


@quick
@given(
    st.lists(st.sets(st.sampled_from(NAMES), min_size=1), min_size=2, max_size=6, unique_by=frozenset),
    st.sampled_from(["long", "ragged", "list", ";", "|", ", "]),
    dialects,
)
def test_saved_tags_are_the_same_in_every_form(folder, clips, form, dialect):
    rows = [("path", "target")]
    for number, tags in enumerate(map(sorted, clips)):
        cells = {"long": [[tag] for tag in tags], "ragged": [tags], "list": [[repr(tags)]]}
        rows += [(f"{number}.wav", *row) for row in cells.get(form, [[form.join(tags)]])]
    assert table_from(folder, saved(rows, dialect), "tags").kind.texts == [";".join(sorted(tags)) for tags in clips]


@settings(quick, max_examples=200)
@given(scraps, st.sampled_from(["beats", "segments"]))
def test_any_annotation_gives_ordered_times_or_a_message(folder, text, kind):
    try:
        times = annotation_of(folder, kind, text).times.ravel().tolist()
    except UserError as error:
        assert "notes.txt" in str(error)
    else:
        assert times == sorted(times)


@settings(quick, max_examples=150)
@given(
    st.lists(st.tuples(scraps, scraps).map(lambda cells: [cell[:6] for cell in cells]), max_size=4),
    st.sampled_from(["split", "fold", "start,end", "artist", "is_test", "mode"]),
    st.sampled_from([None, "class", "tags", "regression", "key", "beats"]),
)
def test_any_table_gives_a_label_for_each_clip_or_a_message(folder, cells, columns, kind):
    text = f"path,target,{columns}\n" + saved([(f"{n}.wav", *row) for n, row in enumerate(cells * 2)], {})
    try:
        table = table_from(folder, text, kind)
    except UserError as error:
        assert "table.csv" in str(error)
    else:
        assert len(table.kind.texts) == len(table.audio)
