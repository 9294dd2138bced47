"""The GPUs that torch will see, found without importing torch into the launcher."""

import importlib.util
import json
import re
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from mert_plugin.errors import UserError

_ASK = """
import json, torch
cards = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
print(json.dumps([(card.name, card.total_memory, card.major) for card in cards]))
"""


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
        raise UserError(f"torch cannot list the GPUs: {cause}. Check the driver, or train with common.cpu=true.")
    return [Gpu(*card) for card in json.loads(answer.stdout.splitlines()[-1])]
