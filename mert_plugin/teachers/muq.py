"""MuQ's Mel-RVQ: residual codes of four stacked mel frames. MusicFM's random projection is its one-stage case."""

import logging
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mert_plugin.config.label_sets import FITTED_BY_RUN
from mert_plugin.dsp.fitting import Examples
from mert_plugin.dsp.mel import StandardDecibels
from mert_plugin.errors import UserError
from mert_plugin.teachers import register_teacher
from mert_plugin.teachers.base import Setup, Teacher

logger = logging.getLogger(__name__)

MEL_BINS, STACKED, CODE_SIZE = 128, 4, 16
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
        self.in_proj = nn.utils.parametrizations.weight_norm(nn.Linear(STACKED * MEL_BINS, CODE_SIZE))
        self.out_proj = nn.utils.parametrizations.weight_norm(nn.Linear(CODE_SIZE, STACKED * MEL_BINS))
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
        count, values = len(setup.labels), STACKED * MEL_BINS
        self.codebooks, self.identity = {f"muq_{index}": setup.codes for index in range(count)}, FITTED_BY_RUN
        self.mel = StandardDecibels(setup.sample_rate_hz, MEL_BINS)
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
