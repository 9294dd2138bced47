"""With this folder and the repository on PYTHONPATH, the real commands find an emulated GPU."""

import re
import sys

from mert_plugin.core import devices

devices.visible_gpus = lambda environ: [devices.Gpu("emulated H100", 80 * 10**9, 9)]

# Those that compute. The launcher, torchrun and the tests' fork server do not.
_PROGRAMS = (
    r"(.*/)?(mert|fairseq-hydra-train|pytest)|mert_plugin(\.launch\.worker)?|benchmarks\..*|--multiprocessing-fork"
)
if any(re.fullmatch(_PROGRAMS, word) or "mert_plugin.cli" in word for word in sys.orig_argv[:4]):
    import fairseq_cli.hydra_train  # noqa: F401  # whose defaults would count eight GPUs

    from tests.gpu import emulator

    emulator.install()
