"""The GPUs that torch will see, found without importing torch into this process."""

import importlib.util
import json
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from mert_plugin.core.errors import UserError
from mert_plugin.core.processes import reported_exit

PRECISIONS = ("fp32", "bf16", "fp16", "int8")  # in which a trained model can multiply
_ASK = """
import json, torch
cards = map(torch.cuda.get_device_properties, range(torch.cuda.device_count() * torch.cuda.is_available()))
print(json.dumps([(card.name, card.total_memory, card.major) for card in cards]))
"""
_FIX = (
    "Install a torch that is built for the CUDA version that `nvidia-smi` shows, or update the driver; "
    "docs/how-to/install.md has the commands. To train on the CPU, set common.cpu=true."
)


class Gpu(NamedTuple):
    name: str
    memory_bytes: int
    capability: int


def _is_cpu_build() -> bool:
    spec = importlib.util.find_spec("torch")
    version = Path(spec.origin).with_name("version.py") if spec and spec.origin else None
    return (
        version is not None
        and version.is_file()
        and not re.search(r"^(cuda|hip)\b.*= *['\"]", version.read_text(), re.M)
    )


def visible_gpus(environ: Mapping[str, str]) -> list[Gpu]:
    if _is_cpu_build():
        return []
    answer = subprocess.run([sys.executable, "-c", _ASK], capture_output=True, text=True, env=environ)
    if answer.returncode:
        cause = (answer.stderr.strip().splitlines() or ["no message"])[-1]
        raise UserError(f"torch cannot list the GPUs: {cause}. {_FIX}")
    return [Gpu(*card) for card in json.loads(answer.stdout.splitlines()[-1])]


def unusable_gpus(environ: Mapping[str, str], is_for_gpus: bool) -> str | None:
    """Return a warning if the machine has GPUs that torch cannot see. If `is_for_gpus`, raise it as an error."""
    program = shutil.which("nvidia-smi", path=environ.get("PATH"))
    if program is None or environ.get("CUDA_VISIBLE_DEVICES", "0").strip() in ("", "-1", "NoDevFiles"):
        return None
    query = [program, "--query-gpu=name,driver_version", "--format=csv,noheader"]
    answer = subprocess.run(query, capture_output=True, text=True, env=environ)
    if answer.returncode or not answer.stdout.strip():
        return None
    cause = "this torch is built without CUDA" if _is_cpu_build() else "its driver is likely too old for this torch"
    message = f"This machine has a GPU ({answer.stdout.splitlines()[0]}) that torch cannot use: {cause}. {_FIX}"
    if is_for_gpus:
        raise UserError(message)
    return message


if __name__ == "__main__":  # scripts/setup ends with this
    with reported_exit():
        if not visible_gpus(os.environ) and (warning := unusable_gpus(os.environ, is_for_gpus=False)):
            print(f"warning: {warning}")
