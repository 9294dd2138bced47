import json

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from mert_plugin.inference.folder import SOURCES, Journal, JournalEntry, entry_line, parse_entry

QUICK = settings(max_examples=40, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
VALUES = st.recursive(
    st.none() | st.integers() | st.text(max_size=3), lambda each: st.lists(each, max_size=10), max_leaves=12
)


@QUICK
@given(st.text(st.characters(exclude_characters="\0/", exclude_categories=["Cs"]) | st.just("\udcff")), st.data())
def test_a_line_is_read_back_whole_or_not_at_all(name, data):
    line = entry_line(entry := JournalEntry(f"{name}.npy", f"/{name}", "digest", twins={name: "stamp"}))
    assert parse_entry(line) == entry
    assert parse_entry(line[: data.draw(st.integers(0, len(line) - 2))]) is None


@QUICK
@given(VALUES, st.integers(0, len(JournalEntry._fields) - 1))
def test_a_line_with_any_value_in_any_field_leaves_the_journal_usable(tmp_path_factory, value, field):
    line = list(JournalEntry("a.npy", "/a.wav", "earlier"))
    line[field], folder = value, tmp_path_factory.mktemp("journal")
    (folder / SOURCES).write_text(f"{json.dumps(value)}\n{json.dumps(line)}\n")
    Journal(folder).add(JournalEntry("a.npy", "/a.wav", "later"))
    entries = Journal(folder).entries
    assert entries["a.npy"].audio_digest == "later"
    assert all(isinstance(path, str) for entry in entries.values() for path in (entry.name, *entry.sources))


@pytest.mark.parametrize(("field", "value"), [("name", 1), ("audio", "\0"), ("generation", "1"), ("twins", ["a"])])
def test_a_line_with_an_unusable_field_is_ignored(field, value):
    assert parse_entry(entry_line(JournalEntry("a.npy", "/a.wav", "digest")._replace(**{field: value}))) is None


@pytest.mark.parametrize("name", ["../a.npy", "/a.npy", "b/../../a.npy"])
def test_a_name_outside_the_folder_is_ignored(name):
    assert parse_entry(entry_line(JournalEntry(name, "/a.wav", "digest"))) is None


def test_the_later_command_counts_whichever_rank_it_had(tmp_path):
    for rank, digest in ((3, "first"), (0, "second")):
        Journal(tmp_path, rank).add(JournalEntry("a.npy", "/a.wav", digest))
    assert Journal(tmp_path).entries["a.npy"].audio_digest == "second"
