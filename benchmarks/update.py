"""The real trainer, through the launcher, beside its peers. 5 s clips, eight label sets, layerdrop off."""

import argparse
from contextlib import closing

from benchmarks import contenders
from benchmarks.contenders import SAMPLES, Contender, configure
from benchmarks.timing import ON_GPU, machine
from mert_plugin.launch.bench import figures, time_run

PEERS = ("baseline", "transformers", "compiled_transformers", "bare")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("preset", nargs="?", default="MERT_95M")
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="for the trainer and its peers")
    parser.add_argument("--peers", nargs="*", default=PEERS, choices=PEERS)
    parser.add_argument("--clips", type=int, nargs="+", help="the batches that the peers try; the best counts")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=10, help="for which the trainer is timed")
    arguments = parser.parse_args()
    run = configure(arguments.preset, arguments.overrides)
    own = run.dataset.limits.clips(run.task.max_sample_size) if ON_GPU else 2
    print(f"{arguments.preset} on {machine()}, in seconds of audio a second")

    overrides = ["model.encoder_layerdrop=0", f"task.max_sample_size={SAMPLES}", *arguments.overrides]
    result = figures(time_run(arguments.preset, overrides, arguments.seconds, processes=1))
    ours = result["audio_seconds_per_second"]
    print(
        f"  {'trainer':<22}{ours:9.2f} at {result['clips_per_update']} clips an update: "
        f"{result['share_of_matmul_rate']:.0%} of {result['matmul_flops_per_second'] / 1e9:.0f} GFLOP/s, "
        f"data wait {result['data_wait_share']:.1%}, peak {result['peak_memory_bytes'] / 1e9:.1f} GB",
        flush=True,
    )
    for name in arguments.peers:
        speeds = {}
        for clips in arguments.clips or ([64, 192] if ON_GPU and "transformers" in name else [own]):
            with closing(Contender(getattr(contenders, name), run, clips)) as contender:
                speeds[clips] = clips * SAMPLES / run.task.sample_rate / contender.median(arguments.rounds)
        clips, speed = max(speeds.items(), key=lambda item: item[1])
        print(f"  {name:<22}{speed:9.2f} at {clips} clips: the trainer is {ours / speed:.2f} × as fast", flush=True)


if __name__ == "__main__":
    main()
