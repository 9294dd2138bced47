"""The Conformer's depthwise convolution, forward and backward, in the layout that it uses and in the other one."""

import argparse

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.profiler import profile

from benchmarks.contenders import configure
from benchmarks.timing import DEVICE, ON_GPU, in_turn, machine, seconds
from mert_plugin.encoders.conformer import depthwise


def channels_first(x: Tensor, weight: Tensor) -> Tensor:
    """With the two transposes that it needs."""
    return F.conv1d(x.mT.contiguous(), weight, padding=weight.shape[2] // 2, groups=len(weight)).mT.contiguous()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("preset", nargs="?", default="MERT_fast_95M")
    parser.add_argument("--clips", type=int, help="default: 2 on a CPU, the preset's micro-batch on a GPU")
    arguments = parser.parse_args()
    run, dtype = configure(arguments.preset), torch.bfloat16 if ON_GPU else torch.float32
    crop, width = run.task.max_sample_size, run.model.encoder_embed_dim
    clips = arguments.clips or (run.dataset.limits.clips(crop) if ON_GPU else 2)
    x, grad = torch.randn(2, clips, crop // 960, width, device=DEVICE, dtype=dtype)
    weight = torch.randn(width, 1, run.model.depthwise_conv_kernel_size, device=DEVICE, dtype=dtype)
    inputs = x.requires_grad_(), weight.requires_grad_()
    work = {
        "channels last (in use)": lambda: torch.autograd.grad(depthwise(*inputs), inputs, grad),
        "channels first": lambda: torch.autograd.grad(channels_first(*inputs), inputs, grad),
        "three copies": lambda: [grad.clone() for _ in range(3)],  # about the least that its memory traffic allows
    }
    print(f"The {run.model.encoder_layers} layers of {arguments.preset}, {clips} clips, on {machine()}")
    layers = run.model.encoder_layers
    in_turn({name: lambda each=each: layers * seconds(each, layers) for name, each in work.items()}, rounds=5)
    with profile() as profiler:
        seconds(work["channels last (in use)"])
    print(profiler.key_averages().table(f"self_{'device' if ON_GPU else 'cpu'}_time_total", row_limit=8))


if __name__ == "__main__":
    main()
