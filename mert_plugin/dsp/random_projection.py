"""BEST-RQ labels: the nearest of some frozen random vectors to a frozen random projection of each log-mel frame."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from mert_plugin.config.options import MEL_BINS
from mert_plugin.dsp.mel import LogMel

PROJECTED_DIM = 16


class RandomProjectionLabels(nn.Module):
    """The label sets `rq_K` for each K in `numbers`. A set depends on K alone, never on the seed of the run."""

    projections: Tensor
    codebooks: Tensor

    def __init__(self, numbers: Sequence[int], codes: int, rate_hz: int, hop_samples: int) -> None:
        super().__init__()
        self.log_mel = LogMel(rate_hz, hop_samples)
        # NumPy promises that RandomState's stream never changes, so checkpoints need not hold these.
        streams = [np.random.RandomState(number) for number in numbers]
        projections = np.stack([stream.standard_normal((MEL_BINS, PROJECTED_DIM)) for stream in streams])
        codebooks = np.stack([stream.standard_normal((codes, PROJECTED_DIM)) for stream in streams])
        codebooks /= np.linalg.norm(codebooks, axis=-1, keepdims=True)
        self.register_buffer("projections", torch.tensor(projections, dtype=torch.float32), persistent=False)
        self.register_buffer("codebooks", torch.tensor(codebooks, dtype=torch.float32), persistent=False)

    def forward(self, waveform: Tensor) -> Tensor:
        """[batch, samples] to codes [sets, batch, samples // hop + 1]."""
        mel = self.log_mel(waveform)
        # Each bin over each clip's own frames: without that, a few codes take nearly all frames.
        variance, mean = torch.var_mean(mel, dim=1, keepdim=True, correction=0)
        standard = (mel - mean) * torch.rsqrt(variance + 1e-4)
        codes = [(standard @ p @ codebook.T).argmax(-1) for p, codebook in zip(self.projections, self.codebooks)]
        return torch.stack(codes)
