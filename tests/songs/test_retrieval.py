import json
import subprocess
import sys

import numpy as np
import pytest

from benchmarks.songs.retrieval import copy_scores, same_piece_score
from tests.helpers import ROOT


def directions(*degrees):
    """Points on a circle that lies far from the origin, as embeddings do."""
    return np.stack([100 + np.cos(np.radians(degrees)), np.sin(np.radians(degrees))], axis=1)


def test_a_clip_is_not_its_own_neighbour():
    embeddings = directions(0, 10, 120, 130, 240, 250)
    assert same_piece_score(embeddings, np.array(list("aabcbc"))) == pytest.approx(2 / 6)


def test_copies_are_searched_among_the_centred_originals():
    embeddings = directions(0, 120, 240, 10, 130, 230, 170, 125, 300 + 10)
    versions = np.repeat(["original", "near", "far"], 3)
    assert copy_scores(embeddings, np.array(list("abc") * 3), versions) == {"near": 1, "far": pytest.approx(1 / 3)}


def test_the_command_scores_each_layer_of_a_run_and_of_itself_untrained(song_suite, fast_run):
    command = [sys.executable, "-m", "benchmarks.songs.retrieval", song_suite, fast_run.folder, "--json"]
    results = json.loads(subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, check=True).stdout)
    assert list(results) == [str(fast_run.folder), "untrained"]
    assert list(results["untrained"]) == ["same_piece", "piece_map", "copy_-12dB", "copy_mp3"]
    assert results["untrained"]["same_piece"] == [1, 1, 1]  # each piece is a tone of its own
