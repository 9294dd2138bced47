"""The CQT at 336 bins, in turn with nnAudio's."""

import argparse
import functools

import torch
from nnAudio.features import CQT

from benchmarks.timing import DEVICE, ON_GPU, in_turn, machine, seconds
from mert_plugin.dsp.spectra import ConstantQ


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds = parser.parse_args().rounds
    torch.backends.cudnn.allow_tf32 = False  # or nnAudio is itself off by more than the tolerance
    waveform = 0.1 * torch.randn(15 if ON_GPU else 2, 120_000, device=DEVICE)
    theirs = CQT(24000, 320, 32.7, n_bins=336, bins_per_octave=48, pad_mode="constant", verbose=False).to(DEVICE)
    ours = ConstantQ(336, 24000, 320).to(DEVICE)
    print(f"{len(waveform)} clips of 5 s on {machine()}")
    work = {"nnAudio": lambda: theirs(waveform), "ours": lambda: ours(waveform)}
    times = in_turn({name: functools.partial(seconds, each, 2) for name, each in work.items()}, rounds)
    expected = theirs(waveform).mT
    error = (ours(waveform) - expected).abs().max() / expected.max()
    print(f"{times['nnAudio'] / times['ours']:.1f} × nnAudio, and within {error:.1e} of its scale")


if __name__ == "__main__":
    main()
