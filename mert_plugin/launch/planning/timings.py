"""How fast a run will train: as `mert bench` has measured on this account, or else by an estimate."""

import hashlib
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mert_plugin.errors import UserError
from mert_plugin.launch.planning import sizes
from mert_plugin.launch.planning.plan import Plan
from mert_plugin.storage.cache import cache_folder
from mert_plugin.storage.text import read_json
from mert_plugin.storage.writes import write_json

USUAL_GPU, USUAL_SHARE_OF_PEAK = "H100", 0.4
_MOST_UPDATES_A_SECOND = 50  # a small batch waits for kernel launches and for the exchange of gradients
# Dense half-precision TFLOP/s. A name counts before a shorter one that it contains.
_PEAK_TFLOPS = {
    **{"B200": 2250, "H200": 989, "H100": 989, "H800": 989, "A100": 312, "A800": 312, "L40S": 362, "L40": 181},
    **{"A6000": 155, "A40": 150, "A10": 125, "L4": 121, "V100": 125, "T4": 65, "4090": 165, "3090": 71},
}


@dataclass(frozen=True)
class Speed:
    audio_seconds_per_second: float  # of one process
    basis: str  # the device, and how its speed is known
    timing: dict[str, Any] | None = None  # the figures of `mert bench`; None for an estimate


def speed(plan: Plan, gpu: str | None) -> Speed | None:
    """`gpu` is the name of the GPUs: empty if it is unknown, and None for a CPU, whose speed is never estimated."""
    run, timing = plan.run, _recall(plan)
    device = timing["device"].upper() if timing else ""
    if timing and (gpu is None) == device.startswith("CPU") and (gpu or "").upper() in device:
        each = timing["audio_seconds_per_second"] / timing["processes"]
        return Speed(each, f"{timing['device']}, as measured", timing)
    if gpu is None or (size := sizes.model_size(run, plan.corpora.layouts[0])) is None:
        return None
    name = next((name for name in _PEAK_TFLOPS if name in gpu.upper()), USUAL_GPU)
    each = USUAL_SHARE_OF_PEAK * _PEAK_TFLOPS[name] * 1e12 / size.flops_per_audio_second
    if crop := run.task.max_sample_size:
        update_seconds = plan.update_freq * run.dataset.limits.clips(crop) * crop / run.task.sample_rate
        each = min(each, update_seconds * _MOST_UPDATES_A_SECOND)
    return Speed(each, f"{name} at up to {USUAL_SHARE_OF_PEAK:.0%} of its peak")


def _folder(plan: Plan) -> Path:
    """The folder of timings that all runs share whose micro-batches cost the same."""
    run, task = plan.run, plan.run.task
    model = {name: value for name, value in vars(run.model).items() if not name.startswith(("valid_", "tokenizer_"))}
    batch = task.max_sample_size, run.dataset.limits.clips(task.max_sample_size or 1), task.label_names
    how = task.precision, task.capture, task.strategy, run.common.cpu, run.config["optimizer"]["_name"]
    return cache_folder() / "timings" / hashlib.sha256(repr((model, batch, how)).encode()).hexdigest()[:16]


def remember(plan: Plan, figures: dict[str, Any]) -> None:
    with suppress(OSError):  # a home that is read-only
        _folder(plan).mkdir(parents=True, exist_ok=True)
        write_json(_folder(plan) / f"{plan.update_freq}.json", {**figures, "update_freq": plan.update_freq})


def _recall(plan: Plan) -> dict[str, Any] | None:
    """The stored figures with the nearest `update_freq`."""
    with suppress(OSError, UserError, ValueError):
        return dict(
            read_json(min(_folder(plan).glob("[0-9]*.json"), key=lambda f: abs(int(f.stem) - plan.update_freq)))
        )
    return None
