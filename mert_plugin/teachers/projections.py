"""The teachers that project the mel spectrum: BEST-RQ's random projection, and MuQ's Mel-RVQ."""

import logging
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mert_plugin.config.task import FITTED_BY_RUN
from mert_plugin.core.errors import UserError
from mert_plugin.dsp.framing import within
from mert_plugin.dsp.spectra import MEL_BINS, Examples, LogMel, StandardDecibels
from mert_plugin.teachers import register_teacher
from mert_plugin.teachers.base import Setup, Teacher

logger = logging.getLogger(__name__)


PROJECTED_DIM = 16


@register_teacher("rq")
class RandomProjectionTeacher(Teacher):
    """BEST-RQ labels: each log-mel frame is randomly projected, and labelled with the nearest random code vector.

    Produces the label sets `rq_K`. Each depends only on K, never on the run's seed.
    """

    projections: Tensor
    vectors: Tensor

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        if not setup.labels:
            raise UserError("rq labels are computed during training, and need no files. Leave out --teacher rq.")
        self.codebooks = dict.fromkeys(setup.labels, setup.codes)
        self.identity = f"random projection to {setup.codes} codes"
        self.log_mel = LogMel(setup.sample_rate_hz, setup.hop_samples)
        # NumPy promises that RandomState's stream never changes, so checkpoints need not hold these.
        streams = [np.random.RandomState(int(label.removeprefix("rq_"))) for label in setup.labels]
        projections = np.stack([stream.standard_normal((MEL_BINS, PROJECTED_DIM)) for stream in streams])
        vectors = np.stack([stream.standard_normal((setup.codes, PROJECTED_DIM)) for stream in streams])
        vectors /= np.linalg.norm(vectors, axis=-1, keepdims=True)
        self.register_buffer("projections", torch.tensor(projections, dtype=torch.float32), persistent=False)
        self.register_buffer("vectors", torch.tensor(vectors, dtype=torch.float32), persistent=False)

    def forward(self, waveforms: Tensor, lengths: Tensor | None = None) -> Tensor:
        mel = self.log_mel(waveforms)
        # Standardise each bin over each clip's own frames; otherwise a few codes take nearly all the frames.
        if lengths is None:
            variance, mean = torch.var_mean(mel, dim=1, keepdim=True, correction=0)
        else:
            own = within(lengths // self.setup.hop_samples + 1, mel.shape[1])[..., None]
            shares = own / own.sum(dim=1, keepdim=True)
            mean = (mel * shares).sum(dim=1, keepdim=True)
            variance = ((mel - mean).square() * shares).sum(dim=1, keepdim=True)
        standard = ((mel - mean) * torch.rsqrt(variance + 1e-4)).to(self.vectors.dtype)
        return torch.stack(
            [(standard @ p @ vectors.T).argmax(-1) for p, vectors in zip(self.projections, self.vectors)]
        )


# MuQ's Mel-RVQ: residual codes of four stacked mel frames. MusicFM's random projection is its one-stage case.

MUQ_MEL_BINS, STACKED, CODE_SIZE = 128, 4, 16
_BATCH_FRAMES, _LEARNING_RATE, _COMMITMENT_WEIGHT = 4000, 1e-4, 0.25  # 32 clips of 5 seconds
_IDLE_UPDATES = 100  # after which a code is replaced
_MOST_EXAMPLE_SECONDS = 3 * 3600


def _nearest(projected: Tensor, codebook: Tensor) -> Tensor:
    return (projected @ F.normalize(codebook, dim=1).T).max(dim=-1).indices


class Stage(nn.Module):
    """One stage as it is trained, with weight-normed projections."""

    idle: Tensor

    def __init__(self, codes: int) -> None:
        super().__init__()
        self.in_proj = nn.utils.parametrizations.weight_norm(nn.Linear(STACKED * MUQ_MEL_BINS, CODE_SIZE))
        self.out_proj = nn.utils.parametrizations.weight_norm(nn.Linear(CODE_SIZE, STACKED * MUQ_MEL_BINS))
        self.codebook = nn.Parameter(torch.randn(codes, CODE_SIZE))
        self.register_buffer("idle", torch.zeros(codes, dtype=torch.long), persistent=False)

    def forward(self, residual: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return what it explains of `residual` [frames, values], its commitment error and its codebook error."""
        projected = self.in_proj(residual)
        with torch.no_grad():
            codes = _nearest(projected, self.codebook)
            self.idle = (self.idle + 1).index_fill(0, codes, 0)
            if self.training and len(unused := (self.idle >= _IDLE_UPDATES).nonzero()[:, 0]):
                self.codebook[unused], self.idle[unused] = projected[torch.randint(len(codes), unused.shape)], 0
        chosen = F.embedding(codes, self.codebook)
        errors = F.mse_loss(projected, chosen.detach()), F.mse_loss(chosen, projected.detach())
        return self.out_proj(projected + (chosen - projected).detach()), *errors


def training_terms(stages: nn.ModuleList, frames: Tensor) -> Tensor:
    """Return the commitment and the codebook errors, summed over the stages, and the error of the reconstruction."""
    residual, errors = frames, frames.new_zeros(2)
    for stage in stages:
        explained, *own = stage(residual)
        residual, errors = residual - explained, errors + torch.stack(own)
    return torch.cat([errors, residual.abs().mean()[None]])


@register_teacher("muq")
class MuqTeacher(Teacher):
    """It is trained when the run starts, unless the run's first weights bring one."""

    in_weight: Tensor
    in_bias: Tensor
    vectors: Tensor
    out_weight: Tensor
    out_bias: Tensor

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        if not setup.labels or setup.hop_samples != STACKED * StandardDecibels.HOP_SAMPLES:
            raise UserError("muq labels need no files, and 25 frames a second. Use a preset such as MuQ_330M.")
        count, values = len(setup.labels), STACKED * MUQ_MEL_BINS
        self.codebooks, self.identity = {f"muq_{index}": setup.codes for index in range(count)}, FITTED_BY_RUN
        self.mel = StandardDecibels(setup.sample_rate_hz, MUQ_MEL_BINS)
        shapes = {"in_weight": (CODE_SIZE, values), "in_bias": (CODE_SIZE,), "vectors": (setup.codes, CODE_SIZE)}
        for name, shape in (shapes | {"out_weight": (values, CODE_SIZE), "out_bias": (values,)}).items():
            self.register_buffer(name, torch.zeros(count, *shape))

    def stacked(self, waveforms: Tensor, lengths: Tensor | None = None) -> Tensor:
        """Return [clips, frames, values]. Each clip's last mel frame fills up its last stack."""
        mel, count = self.mel(waveforms, lengths), self.setup.label_count(waveforms.shape[1])
        own = torch.full((len(mel),), waveforms.shape[1], device=mel.device) if lengths is None else lengths
        last = own[:, None] // self.mel.hop_samples - 1
        places = torch.arange(STACKED * count, device=mel.device).minimum(last)
        return mel.take_along_dim(places[..., None], dim=1).reshape(len(mel), count, -1)

    def forward(self, waveforms: Tensor, lengths: Tensor | None = None) -> Tensor:
        residual, codes = self.stacked(waveforms, lengths).to(self.vectors.dtype), []
        for stage, vectors in enumerate(self.vectors):
            codes.append(_nearest(F.linear(residual, self.in_weight[stage], self.in_bias[stage]), vectors))
            residual = residual - F.linear(vectors[codes[-1]], self.out_weight[stage], self.out_bias[stage])
        return torch.stack(codes)

    def fit_to(self, examples: Examples) -> None:
        self.mel.fit_to(examples)
        updates = self.setup.tokenizer_updates
        count, clips = examples(min(_MOST_EXAMPLE_SECONDS, updates * _BATCH_FRAMES / self.setup.rate_hz / 30))
        logger.info("Training the muq teacher for %d updates, on %d excerpts.", updates, count)
        frames = torch.cat([self.stacked(clip[None])[0] for clip in clips])
        with torch.random.fork_rng(devices=[]), torch.enable_grad():
            torch.default_generator.manual_seed(0)
            stages: Any = nn.ModuleList(Stage(self.setup.codes) for _ in self.codebooks)
            optimizer = torch.optim.Adam(stages.parameters(), _LEARNING_RATE)
            for _ in range(updates):
                batch = frames[torch.randint(len(frames), (min(len(frames), _BATCH_FRAMES),))]
                optimizer.zero_grad()
                (training_terms(stages, batch) @ torch.tensor([_COMMITMENT_WEIGHT, 1, 1])).backward()
                optimizer.step()
        for number, stage in enumerate(stages):
            self.in_weight[number], self.in_bias[number] = stage.in_proj.weight, stage.in_proj.bias
            self.out_weight[number], self.out_bias[number] = stage.out_proj.weight, stage.out_proj.bias
            self.vectors[number] = stage.codebook
