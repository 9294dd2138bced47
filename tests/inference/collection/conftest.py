import shutil
from pathlib import Path

import pytest

from mert_plugin.dsp.synthesis import write_music
from tests.helpers import ROOT, mert

MODEL = ROOT / "tests/format_1/fast_export"


@pytest.fixture(scope="session")
def pieces(tmp_path_factory):
    """Six different pieces of eight seconds."""
    write_music(folder := tmp_path_factory.mktemp("pieces"), tracks=6, seconds=8)
    return sorted(folder.iterdir())


@pytest.fixture(autouse=True)
def desk(tmp_path, monkeypatch, pieces):
    """A working folder with `model`, and with the first three pieces in `music`."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(MODEL, "model")
    Path("music").mkdir()
    for piece, name in zip(pieces, "abc"):
        shutil.copy(piece, f"music/{name}.flac")


@pytest.fixture
def embed(capsys):
    def run(*options, audio="music", out="out", status=0):
        found, printed = mert(capsys, "embed", "model", audio, "--out", out, *options)
        assert found == status, printed
        return printed

    return run
