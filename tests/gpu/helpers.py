"""The emulator cannot be taken out of a process again, so each use has a process of its own."""

import os
import sys
from pathlib import Path

import pytest

from tests.gpu import emulator
from tests.helpers import ROOT
from tests.runs import forked, train

needs_emulator = pytest.mark.skipif(not emulator.IS_POSSIBLE, reason="the emulated GPU needs a CPU build of torch")
ENVIRON = {
    "PYTHONPATH": os.pathsep.join([str(ROOT / "tests/gpu/site"), str(ROOT)]),
    "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
}


def _install(capacities):
    emulator.install(capacity_bytes=capacities[int(os.environ["RANK"])])


def emulated_run(*arguments, capacities=(emulator.CAPACITY_BYTES,) * 2, **options):
    """As `train`. `capacities`: the bytes of each rank's GPU."""
    return train(*arguments, gpu=True, before_start=(_install, capacities), **options)


def _call(function, arguments):
    emulator.install()
    return function(*arguments)


def on_emulated_gpu(function, *arguments):
    """The result of an importable function."""
    return forked(_call, function, arguments)
