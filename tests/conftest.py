import gc
import os
import tempfile
from multiprocessing import forkserver

import pytest
import torch

from tests.helpers import FAST, write_corpus
from tests.packing import write_twins
from tests.runs import WITH_PICTURES, train
from tests.s3 import NO_SERVER, find_rclone, serving

_TOPOLOGY = ("NNODES", "NPROC", "NODE_RANK", "MASTER_", "SLURM_", "SKYPILOT_", "RANK", "WORLD_SIZE", "LOCAL_")
for name in [name for name in os.environ if name.startswith((*_TOPOLOGY, "AWS_"))]:
    del os.environ[name]
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
# transformers copies an export's code there without a lock, so each worker sets its own before the import.
os.environ["HF_MODULES_CACHE"] = (_MODULES := tempfile.TemporaryDirectory()).name


def pytest_collection_finish():
    gc.freeze()  # or each full collection walks all that the imports made


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))
    forkserver.ensure_running()  # now, since it finds `tests` only from this working directory


@pytest.fixture(autouse=True)
def own_threads(count=torch.get_num_threads()):  # noqa: B008
    """`mert prepare` gives torch every core, and in later tests its threads would spin on a busy machine."""
    torch.set_num_threads(count)


@pytest.fixture(params=["cpu", *(["cuda"] if torch.cuda.is_available() else [])])
def device(request, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    return torch.device(request.param)


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    """Shared by all tests: do not change it."""
    return write_corpus(tmp_path_factory.mktemp("corpus"))


@pytest.fixture
def own_corpus(tmp_path):
    return write_corpus(tmp_path / "corpus")


@pytest.fixture(scope="session")
def finished_run(corpus, tmp_path_factory):
    """Eight undisturbed updates, with milestones at 3 and 6. Shared by all tests: do not change it."""
    return train(
        corpus, tmp_path_factory.mktemp("finished"), "checkpoint.save_interval_updates=3", environ=WITH_PICTURES
    ).ok()


@pytest.fixture(scope="session")
def fast_run(corpus, tmp_path_factory):
    """The same for `fast.yaml`."""
    return train(corpus, tmp_path_factory.mktemp("fast"), preset=FAST).ok()


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    if find_rclone() is None:
        pytest.skip(NO_SERVER)
    with serving(tmp_path_factory.mktemp("s3")) as server:
        yield server


@pytest.fixture
def s3(s3_server, monkeypatch):
    """The S3 server with no faults set, and variables that lead every client in this test to it."""
    for name, value in s3_server.environ.items():
        monkeypatch.setenv(name, value)
    s3_server.proxy.reset()
    return s3_server


@pytest.fixture(scope="session")
def twins(tmp_path_factory):
    """One corpus in two folders: unpacked, and packed."""
    return write_twins(tmp_path_factory.mktemp("twins"))
