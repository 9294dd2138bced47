"""The CQT at 336 bins, in turn with nnAudio's."""

import torch
from nnAudio.features import CQT

from benchmarks.timing import DEVICE, ON_GPU, in_turn, machine, seconds
from mert_plugin.dsp.cqt import ConstantQ


def main() -> None:
    torch.backends.cudnn.allow_tf32 = False  # or nnAudio is itself off by more than the tolerance
    waveform = 0.1 * torch.randn(15 if ON_GPU else 2, 120_000, device=DEVICE)
    theirs = CQT(24000, 320, 32.7, n_bins=336, bins_per_octave=48, pad_mode="constant", verbose=False).to(DEVICE)
    ours = ConstantQ(336, 24000, 320).to(DEVICE)
    print(f"{len(waveform)} clips of 5 s on {machine()}")
    times = in_turn(
        {"nnAudio": lambda: seconds(lambda: theirs(waveform), 2), "ours": lambda: seconds(lambda: ours(waveform), 2)}, 5
    )
    expected = theirs(waveform).mT
    error = (ours(waveform) - expected).abs().max() / expected.max()
    print(f"{times['nnAudio'] / times['ours']:.1f} × nnAudio, and within {error:.1e} of its scale")


if __name__ == "__main__":
    main()
