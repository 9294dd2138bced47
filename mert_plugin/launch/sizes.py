"""What only a run's real model can tell. It is asked in another process, since the launcher stays free of torch."""

import importlib
import json
import pickle
import subprocess
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import mert_plugin
from mert_plugin.config.run import RunConfig
from mert_plugin.config.task import SPECIAL_ROWS
from mert_plugin.core.errors import UserError
from mert_plugin.core.files import cache_folder, digest, read_json, write_json
from mert_plugin.data.layout import AnyLayout, is_remote, layout_of, read_dictionary

_USUAL_CODES = 1024  # of label files that are not there yet
_USUAL_CROP_SECONDS = 10  # where the config sets none
_PROCESS_BYTES = 0.42e9  # Python, torch and fairseq on a CPU; about the same for a CUDA context
_ALLOCATOR_OVERHEAD = 1.15


@dataclass(frozen=True)
class ModelSize:
    parameters: int
    flops_per_audio_second: float  # of training
    fp32_clip_bytes: int  # the activations of one crop
    half_clip_bytes: int  # the same under mixed precision
    frozen_parameters: int = 0  # among `parameters`

    def weight_bytes(self, run: RunConfig, world_size: int) -> float:
        """The weights of one process, with their gradients and their optimiser state."""
        away = 1 - 1 / world_size
        frozen = 4 - 4 * away * (run.task.strategy == "fsdp")
        trained = 16 - {"ddp": 0, "zero": 8, "fsdp": 16}[run.task.strategy] * away
        return frozen * self.frozen_parameters + trained * (self.parameters - self.frozen_parameters)

    def memory_bytes(self, run: RunConfig, clips: int, precision: str, world_size: int) -> float:
        """An estimate for one process, in a pass of so many `clips`."""
        copies = (2 * (precision != "fp32") + 4 * run.ema.store_ema) * self.parameters
        clip_bytes = self.fp32_clip_bytes if precision == "fp32" else self.half_clip_bytes
        return _PROCESS_BYTES + self.weight_bytes(run, world_size) + copies + _ALLOCATOR_OVERHEAD * clips * clip_bytes


def model_size(run: RunConfig, corpus: AnyLayout | None = None) -> ModelSize | None:
    """The model's size, or None if it cannot be built here. Raises `UserError` if the model refuses its options.

    The dictionaries of a corpus at a URL are fetched only if it is given as `corpus`.
    """
    crop = run.task.max_sample_size or _USUAL_CROP_SECONDS * run.task.sample_rate
    rows = {
        name: _dictionary_rows(corpus or layout_of(run.task), name, corpus is not None) for name in run.task.file_labels
    }
    task = run.task.label_names, run.task.online_labels, run.task.label_rate, run.task.sample_rate
    model_keys = sorted(key for key in run.users_keys if key.startswith("model."))
    file = cache_folder() / "sizes" / f"{digest(run.config['model'], model_keys, task, rows, crop, _code(run))}.json"
    try:
        answer = read_json(file)
    except UserError:
        if (answer := _ask("measure", run, rows, crop)) is not None:
            with suppress(OSError):  # a home that is read-only
                file.parent.mkdir(parents=True, exist_ok=True)
                write_json(file, answer)
    return ModelSize(**answer) if answer else None


def adaptation(run: RunConfig) -> dict[str, Any]:
    """The options that the run takes from the model that it starts from. The checks before a start report faults."""
    with suppress(UserError):
        return _ask("adaptation", run) or {}
    return {}


def check_warm_start(run: RunConfig) -> None:
    """Raise the `UserError` that the run would for the weights of `--init-from`."""
    _ask("check_warm_start", run)


def _dictionary_rows(layout: AnyLayout, label: str, may_fetch: bool) -> int:
    with suppress(UserError):  # the run itself reports a bad dictionary
        if may_fetch or not is_remote(layout):
            return len(read_dictionary(layout.dictionary(label), layout.labels("train", label)))
    return SPECIAL_ROWS + _USUAL_CODES


def _code(run: RunConfig) -> list[tuple[str, int]]:
    """A value that changes whenever the package or the user's folder does."""
    folders = filter(None, [Path(mert_plugin.__file__).parent, run.user_dir])
    return sorted((str(file), file.lstat().st_mtime_ns) for folder in folders for file in folder.rglob("*.py"))


def _ask(function: str, run: RunConfig, *arguments: Any) -> dict[str, Any] | None:
    """Call a function of `model_size`. None if its process fails, which the run itself will then explain."""
    module = "mert_plugin.launch.model_size"
    if "torch" in sys.modules and run.user_dir is None:
        return dict(getattr(importlib.import_module(module), function)(run, *arguments))
    question = pickle.dumps((function, run, *arguments))
    result = subprocess.run([sys.executable, "-m", module], input=question, capture_output=True)
    answer = None if result.returncode else dict(json.loads(result.stdout))
    if answer and "error" in answer:
        raise UserError(answer["error"])
    return answer
