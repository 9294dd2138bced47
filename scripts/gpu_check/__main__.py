import argparse
import os
import platform
import shutil
import subprocess
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

from mert_plugin.core.commands import run_command
from mert_plugin.core.devices import visible_gpus
from mert_plugin.core.errors import UserError
from mert_plugin.core.processes import usable_cores
from scripts.gpu_check.runner import ROOT, Check, run_steps
from scripts.gpu_check.steps import STEPS


def parser() -> argparse.ArgumentParser:
    steps = "\n".join(f"  {step.name:<22}{step.part:<10}at most {step.seconds} s" for step in STEPS)
    parser = argparse.ArgumentParser(
        "scripts/check_gpu",
        description="Check and time everything that needs a GPU.",
        epilog=f"The steps in their order, each with its part:\n{steps}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("out", type=Path, metavar="OUT_DIR", help="gets the summary and the archive")
    add("chosen", nargs="*", metavar="PART|STEP", help="run only these (default: all)")
    add("--music", type=Path, metavar="DIR", help="some minutes of music (default: ../shared/music, or synthetic)")
    add("--emulate", action="store_true", help="use the emulated GPU, at a small batch")
    add("--toy", action="store_true", help="use tiny models and batches")
    parser.set_defaults(run=run)
    return parser


def run(arguments: argparse.Namespace) -> int:
    known = dict.fromkeys(name for step in STEPS for name in (step.part, step.name))
    if unknown := [name for name in arguments.chosen if name not in known]:
        raise UserError(f"There is no part or step {unknown[0]}. Give any of {', '.join(known)}.")
    steps = [step for step in STEPS if {step.name, step.part} & set(arguments.chosen or known)]
    music = (arguments.music or ROOT.parent / "shared/music").resolve()
    if arguments.music and not music.is_dir():
        raise UserError(f"--music {music} is not a folder. Give one that has audio files.")
    gpus = ["emulated GPU"] if arguments.emulate else [gpu.name for gpu in visible_gpus(os.environ)]
    if not gpus:
        raise UserError("torch sees no GPU. To rehearse the check without one, add --emulate --toy.")
    versions = ", ".join(f"{name} {version(name)}" for name in ("torch", "fairseq"))
    heading = f"{len(gpus)} × {gpus[0]}, {usable_cores()} cores, Python {platform.python_version()}, {versions}. "
    heading += f"The models are {'toys' if arguments.toy else 'of full size'}, and the music is "
    heading += f"that of {music}." if music.is_dir() else "synthetic; --music gives your own."
    arguments.out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="mert-check-") as work:
        check = Check(Path(work), music if music.is_dir() else None, len(gpus), arguments.emulate, arguments.toy)
        check.results.mkdir()
        if shutil.which("nvidia-smi"):
            (check.results / "machine.log").write_bytes(subprocess.run(["nvidia-smi"], capture_output=True).stdout)
        return 0 if run_steps(check, steps, heading, arguments.out) else 1


if __name__ == "__main__":
    sys.exit(run_command(parser, sys.argv[1:]))
