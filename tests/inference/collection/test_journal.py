import json

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from mert_plugin.inference.folder import Journal, JournalEntry, entry_line, parse_entry

QUICK = settings(max_examples=60, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
VALUES = st.recursive(st.none() | st.integers() | st.text(max_size=3), lambda each: st.lists(each, max_size=10))


@QUICK
@given(st.text(st.characters(exclude_characters="\0/", exclude_categories=["Cs"]) | st.just("\udcff")), st.data())
def test_a_line_is_read_back_whole_or_not_at_all(name, data):
    line = entry_line(entry := JournalEntry(f"{name}.npy", f"/{name}", "digest", twins={name: "stamp"}))
    assert parse_entry(line) == entry
    assert parse_entry(line[: data.draw(st.integers(0, len(line) - 2))]) is None


@QUICK
@given(VALUES)
def test_any_json_gives_a_usable_entry_or_none(value):
    entry = parse_entry(json.dumps(value).encode())
    assert entry is None or (entry.audio in entry.sources and entry.generation + 1 > entry.generation)


@pytest.mark.parametrize("name", ["../a.npy", "/a.npy", "b/../../a.npy"])
def test_a_name_outside_the_folder_is_ignored(name):
    assert parse_entry(entry_line(JournalEntry(name, "/a.wav", "digest"))) is None


def test_the_later_command_counts_whichever_rank_it_had(tmp_path):
    for rank, digest in ((3, "first"), (0, "second")):
        Journal(tmp_path, rank).add(JournalEntry("a.npy", "/a.wav", digest))
    assert Journal(tmp_path).entries["a.npy"].audio_digest == "second"
