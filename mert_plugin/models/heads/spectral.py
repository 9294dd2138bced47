"""The heads that predict a spectrum of the clean audio, or what follows from one."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from mert_plugin.config.sections import CriterionOptions
from mert_plugin.data.batches import Batch, Mask, UpdateChoices
from mert_plugin.dsp.framing import within
from mert_plugin.dsp.spectra import OCTAVES, POWER_FLOOR, ConstantQ, LogMel
from mert_plugin.models.heads.base import Encoded, Head, HeadSetup, Monitor, register_head

# Predicting the constant-Q transform of the clean audio.


class CqtTarget(Head):
    """A head whose target follows from the CQT."""

    has_flat_options = True
    linear: nn.Linear

    def __init__(self, setup: HeadSetup) -> None:
        super().__init__(setup)
        options, framing = setup.model, setup.family.framing
        self.bins, self.layer, self.at_all_frames = (
            options.audio_cqt_bins,
            options.audio_cqt_layer,
            options.audio_cqt_loss_u,
        )
        self.transform = ConstantQ(self.bins, framing.sample_rate_hz, framing.hop_samples)

    def magnitude(self, encoded: Encoded) -> Tensor:
        """[clips, frames, bins]."""
        source, states = encoded.batch.source, encoded.layers[self.layer]
        return encoded.shared(("cqt", self.bins), lambda: self.transform(source.to(states.dtype))[:, : states.shape[1]])

    def mean(self, encoded: Encoded, losses: Tensor) -> Tensor:
        """The mean of `losses` [clips, frames] over the frames at which the CQT is predicted."""
        return encoded.mean(losses) if self.at_all_frames else encoded.masked_mean(encoded.at_masked(losses))


class CqtOutput(NamedTuple):
    loss: Tensor
    example: Tensor | None  # in validation, the true and the predicted CQT of the first clip: [2, frames, bins]


@register_head("cqt")
class CqtHead(CqtTarget):
    enabled_by = "audio_cqt_loss_m"
    weight_options = ("audio_cqt_bins", "audio_cqt_log", "audio_cqt_layer")

    def __init__(self, setup: HeadSetup) -> None:
        super().__init__(setup)
        self._is_log, self._rate_hz = setup.model.audio_cqt_log, setup.family.framing.rate_hz
        self.linear = nn.Linear(setup.family.width, self.bins)

    def loss_weight(self, criterion: CriterionOptions) -> float:
        return criterion.cqt_weight

    def forward(self, encoded: Encoded) -> CqtOutput:
        states, magnitude = encoded.layers[self.layer], self.magnitude(encoded)
        target = torch.log1p(10 * magnitude) if self._is_log else magnitude
        if self.at_all_frames:
            loss = encoded.mean((self.linear(states) - target).square().mean(dim=2))
        else:
            loss = encoded.masked_squared_error(self.linear(encoded.at_masked(states)), target)
        return CqtOutput(loss, None if self.training else torch.stack([target[0], self.linear(states[0])]))

    def summed(
        self, output: CqtOutput, counts: Tensor, criterion: CriterionOptions
    ) -> tuple[Tensor, dict[str, Tensor]]:
        return super().summed(output.loss, counts, criterion)

    def products(self, frames: int, masked_frames: int, choices: UpdateChoices) -> int:
        return (frames if self.at_all_frames else masked_frames) * self.linear.weight.numel()

    def monitor(self) -> Monitor:
        return _FirstClip(self._rate_hz, self.at_all_frames)


class _FirstClip(Monitor):
    def __init__(self, rate_hz: float, at_all_frames: bool) -> None:
        self._rate_hz, self._at_all_frames = rate_hz, at_all_frames
        self._example: tuple[np.ndarray, np.ndarray] | None = None

    def add(self, output: CqtOutput, batch: Batch) -> None:
        if self._example is None and output.example is not None and batch.mask is not None:
            self._example = output.example.cpu().numpy(), batch.mask.is_masked[0].numpy()

    def figures(self, scalars: Mapping[str, float]) -> dict[str, Any]:
        from mert_plugin.models.heads.figures import cqt_figure  # matplotlib takes a while to import

        return {"cqt": cqt_figure(*self._example, self._rate_hz, self._at_all_frames)} if self._example else {}


_ENERGY_FLOOR = 1e-4  # which gives silence an even target


@register_head("chroma")
class ChromaHead(CqtTarget):
    """Predicting each pitch class's share of the energy in all octaves."""

    enabled_by = "audio_chroma_loss"
    weight_options = ("audio_cqt_bins", "audio_cqt_layer")

    def __init__(self, setup: HeadSetup) -> None:
        super().__init__(setup)
        self.linear = nn.Linear(setup.family.width, self.bins // OCTAVES)

    def loss_weight(self, criterion: CriterionOptions) -> float:
        return criterion.chroma_weight

    def forward(self, encoded: Encoded) -> Tensor:
        """The Kullback-Leibler divergence, in nats."""
        energy = self.magnitude(encoded).square().unflatten(-1, (OCTAVES, -1)).sum(dim=-2) + _ENERGY_FLOOR
        shares = energy / energy.sum(dim=-1, keepdim=True)
        predicted = self.linear(encoded.layers[self.layer]).log_softmax(dim=-1)
        return self.mean(encoded, (shares * (shares.log() - predicted)).sum(dim=-1))


_MAGNITUDE_FLOOR = 1e-2  # which gives silence a flat target


@register_head("register")
class RegisterHead(CqtTarget):
    """Predicting the register: the CQT bin of the lowest strong partial.

    The target of each bin is the strongest magnitude at or below it, divided by the strongest of all. That is a step
    which rises at the lowest note, whatever its timbre and level.
    """

    enabled_by = "audio_register_loss"
    weight_options = ("audio_cqt_bins", "audio_register_layer")

    def __init__(self, setup: HeadSetup) -> None:
        super().__init__(setup)
        self.layer, self.linear = setup.model.audio_register_layer, nn.Linear(setup.family.width, self.bins)
        # Start at the mean target of music. The loss has a large weight because the target varies little around that
        # mean, so a head that started at zero would have forty times the gradient of the other losses.
        with torch.no_grad():
            self.linear.weight *= 0.05
            self.linear.bias.copy_(1 - 0.75 * torch.exp(-torch.linspace(0, OCTAVES, self.bins) / 1.8))

    def loss_weight(self, criterion: CriterionOptions) -> float:
        return criterion.register_weight

    def forward(self, encoded: Encoded) -> Tensor:
        below = self.magnitude(encoded).cummax(dim=-1).values
        target = (below / (below[..., -1:] + _MAGNITUDE_FLOOR)).sqrt()
        return self.mean(encoded, (self.linear(encoded.layers[self.layer]) - target).square().mean(dim=2))


@register_head("mel")
class MelHead(Head):
    """Predicting the log-mel spectrum at masked frames, as the original MERT can."""

    has_flat_options = True
    enabled_by = "audio_mel_loss_m"
    weight_options = ("audio_mel_bins",)

    def __init__(self, setup: HeadSetup) -> None:
        super().__init__(setup)
        framing, bins = setup.family.framing, setup.model.audio_mel_bins
        self.transform = LogMel(framing.sample_rate_hz, framing.hop_samples, bins)
        self.linear = nn.Linear(setup.family.width, bins)

    def loss_weight(self, criterion: CriterionOptions) -> float:
        return criterion.mel_weight

    def target(self, waveform: Tensor, mask: Mask) -> Tensor:
        """[clips, frames, bins], standardised over the whole pass."""
        power = self.transform.power(waveform)[:, : mask.is_masked.shape[1]] / self.transform.window.square().sum()
        logs = torch.log(power + POWER_FLOOR)
        present = torch.ones_like(mask.is_masked) if mask.frames is None else within(mask.frames, logs.shape[1])
        count = present.sum() * logs.shape[2]
        centred = logs - (logs * present[..., None]).sum() / count
        return centred * torch.rsqrt((centred * present[..., None]).square().sum() / (count - 1) + 1e-8)

    def forward(self, encoded: Encoded) -> Tensor:
        predicted = self.linear(encoded.at_masked(encoded.layers[-1]))
        return encoded.masked_squared_error(predicted, self.target(encoded.batch.source, encoded.mask))

    def products(self, frames: int, masked_frames: int, choices: UpdateChoices) -> int:
        return masked_frames * self.linear.weight.numel()
