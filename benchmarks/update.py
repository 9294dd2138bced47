"""One full update on 5 s clips, with eight label sets and layerdrop off, in turn with the baseline."""

import argparse
from contextlib import ExitStack, closing

import torch

from benchmarks import contenders
from benchmarks.contenders import SAMPLES, Contender, configure
from benchmarks.timing import DEVICE, ON_GPU, in_turn, machine, seconds
from mert_plugin.models.flops import FlopCounter
from mert_plugin.models.pretrainer import UpdateChoices


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("preset", nargs="?", default="MERT_95M")
    parser.add_argument("--clips", type=int, help="default: 2 on a CPU, the preset's batch on a GPU")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--compile", action="store_true", help="also time model.compile=true")
    parser.add_argument("--skip", nargs="*", default=[], choices=("baseline", "transformers"))
    arguments = parser.parse_args()
    run = configure(arguments.preset)
    clips = arguments.clips or (run.dataset.max_tokens // run.task.max_sample_size if ON_GPU else 2)
    print(f"{arguments.preset}, {clips} clips, on {machine()}")

    entries = {name: (getattr(contenders, name), run) for name in ("baseline", "transformers", "ours")}
    if arguments.compile:
        entries["ours, compiled"] = (contenders.ours, configure(arguments.preset, ["model.compile=true"]))
    size = 8192 if ON_GPU else 2048
    matrix = torch.randn(size, size, device=DEVICE, dtype=torch.bfloat16 if ON_GPU else torch.float32)
    product = torch.empty_like(matrix)

    def sustained_product() -> float:
        """For some seconds on end, like an update, so that both meet the same machine."""
        return seconds(lambda: torch.mm(matrix, matrix, out=product), 40)

    with ExitStack() as stack:
        timers = {
            name: stack.enter_context(closing(Contender(build, config, clips)))
            for name, (build, config) in entries.items()
            if name not in arguments.skip
        }
        times = in_turn({**timers, "matrix product": sustained_product}, arguments.rounds)

    with torch.device("meta"):
        model = contenders.our_model(run)
    flops = FlopCounter(model)((clips, SAMPLES), round(0.55 * clips * model.drawer.frames(SAMPLES)), UpdateChoices())
    rate = 2 * size**3 / times["matrix product"]
    print(f"The update takes {flops / 1e9:.0f} GFLOP; the machine multiplies matrices at {rate / 1e9:.0f} GFLOP/s.")
    for name in (name for name in times if name.startswith("ours")):
        ratios = [
            f"{times[other] / times[name]:.2f} × {other}" for other in ("baseline", "transformers") if other in times
        ]
        print(f"{name}: " + ", ".join([*ratios, f"{flops / times[name] / rate:.0%} of that rate"]))


if __name__ == "__main__":
    main()
