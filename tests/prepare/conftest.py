import tempfile

import pytest
import torch

from mert_plugin.prepare import destination


@pytest.fixture(scope="package", autouse=True)
def no_waiting():
    """A flush waits for all that other tests have written, and a teacher's threads wait for each other by spinning."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(destination, "sync_disk", lambda folder: None)
        patch.setattr(torch, "set_num_threads", lambda count: None)
        yield


@pytest.fixture(autouse=True)
def own_scratch(tmp_path_factory, monkeypatch):
    """A `prepare` that is killed leaves its scratch folder behind."""
    monkeypatch.setenv("TMPDIR", folder := str(tmp_path_factory.mktemp("scratch")))
    monkeypatch.setattr(tempfile, "tempdir", folder)
