"""An estimate of one uncaptured pass on an H100, from the kernels that it launches on the emulated GPU.

Each kernel takes the longest of its arithmetic, its memory traffic and a launch. Nothing is computed or timed.
"""

import argparse
import tempfile
from collections import Counter
from pathlib import Path

import torch

from benchmarks.contenders import configure
from mert_plugin.data.batches import UpdateChoices
from mert_plugin.data.schedule import Epoch, Position
from mert_plugin.launch.bench import write_corpus
from mert_plugin.training.feed import Uploader
from mert_plugin.training.parts import Parts, fit_sections
from mert_plugin.training.passes import Packer
from mert_plugin.training.trainer import Step
from tests.gpu import emulator
from tests.gpu.device import CUDA, Kernel

BF16_FLOPS, ATTENTION_FLOPS, FP32_FLOPS, PEAK_FLOPS = 650e12, 350e12, 50e12, 989e12
BYTES_A_SECOND, LAUNCH_SECONDS = 2.7e12, 2e-6


def seconds(kernel: Kernel) -> float:
    rate = ATTENTION_FLOPS if "flash" in kernel.name else BF16_FLOPS if kernel.dtype == torch.bfloat16 else FP32_FLOPS
    return max(kernel.flops / rate, kernel.bytes / BYTES_A_SECOND, LAUNCH_SECONDS)


def kind(kernel: Kernel) -> str:
    return "no products" if not kernel.flops else "bf16 products" if kernel.dtype == torch.bfloat16 else "fp32 products"


def _shares(kernels: list[Kernel], keys: list[str], most: int) -> str:
    totals: dict[str, float] = Counter()
    for kernel, key in zip(kernels, keys):
        totals[key] += 1e3 * seconds(kernel)
    return ", ".join(f"{key} {value:.1f}" for key, value in sorted(totals.items(), key=lambda item: -item[1])[:most])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("preset", nargs="?", default="MERT_fast_95M")
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        run = configure(arguments.preset, [*arguments.overrides, f"task.data={folder}"])
        task, crop = run.task, run.task.max_sample_size
        clips = run.dataset.limits.clips(crop)
        write_corpus(Path(folder), clips, 2 * -(-crop // task.sample_rate), task.file_labels, task.label_rate)
        fit_sections(run.config, run.overridden)
        parts = Parts(run)
        model, criterion = parts.model_and_criterion()
        epoch = Epoch("train", parts.task.mixture.split("train"), 0, Position().under(run.dataset.limits))
        (batch,) = parts.task.make_batches(epoch.order(0, 0, 1))

    gpu = emulator.install("meta", capacity_bytes=10**15)
    step, upload = Step(model, criterion, "bf16", CUDA).to(CUDA), Uploader(CUDA)
    packer = Packer(model.corruption, crop, clips, static=False)
    gpu.kernels = kernels = []
    (plan,) = packer.plan([batch], 1)
    step(upload.batch(packer.pack(plan.rendered(upload.raw))))[0].backward()

    total, flops = sum(map(seconds, kernels)), model.flops(batch, UpdateChoices())
    print(f"{arguments.preset}, {clips} clips, from 16-bit samples to gradients: {len(kernels)} kernels")
    print(f"{1e3 * total:.1f} ms, or {flops / total / PEAK_FLOPS:.0%} of an H100's peak; {gpu.peak / 1e9:.1f} GB")
    print("By kind:", _shares(kernels, list(map(kind, kernels)), 3))
    print("By operator:", _shares(kernels, [kernel.name for kernel in kernels], 16))
    print("By file:", _shares(kernels, [kernel.caller.partition(":")[0] for kernel in kernels], 12))


if __name__ == "__main__":
    main()
