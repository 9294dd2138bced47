"""The heads for songs: agreement between two crops of a track, their key, and onsets."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mert_plugin.config.fields import option
from mert_plugin.core.errors import UserError
from mert_plugin.data.batches import UpdateChoices
from mert_plugin.dsp.framing import within
from mert_plugin.encoders.layers import BatchNorm
from mert_plugin.models.heads.base import Encoded, Head, HeadOptions, HeadSetup, register_head

# Which crops of a pass come from one track.


def same_track(tracks: Tensor, is_real: Tensor) -> Tensor:
    """[clips, clips]: true for two different clips of one track, neither of which is padding."""
    is_other = ~torch.eye(len(tracks), dtype=torch.bool, device=tracks.device)
    return (tracks[:, None] == tracks) & is_other & is_real[:, None] & is_real


def mean_over_partners(values: Tensor, is_partner: Tensor) -> Tensor:
    """From [clips, clips] to [clips]. A clip without a partner gets 0."""
    return torch.where(is_partner, values, 0).sum(dim=1) / is_partner.sum(dim=1).clamp(min=1)


class _ClipNorm(BatchNorm):
    """For [clips, channels]. Unlike torch's, it accepts a single clip."""

    def forward(self, x: Tensor, present: Tensor | None = None) -> Tensor:
        return super().forward(x[..., None, None], x.new_ones(len(x), 1, dtype=torch.bool)).flatten(1)


@register_head("contrastive")
class ContrastiveHead(Head):
    """Agreement between two crops of one track: each must pick the other out among the crops of other tracks.

    InfoNCE on statistics over time. The negatives are the other tracks of the micro-batch.
    """

    needs_pairs = compares_clips = True
    weight_options = ("size", "hidden")

    @dataclass
    class Options(HeadOptions):
        size: int = option(128, "the size of the vectors that are compared", least=2)
        temperature: float = option(0.1, "the temperature of the cosine similarities", least=1e-3)
        hidden: int = option(
            0,
            "project each crop's mean and deviation over time through this many units with batch norm; 0 projects "
            "only its mean, through as many plain units as the encoder is wide",
            least=0,
        )

    def __init__(self, setup: HeadSetup) -> None:
        super().__init__(setup)
        width, hidden = setup.family.width, self.options.hidden
        first = (
            (nn.Linear(2 * width, hidden), _ClipNorm(hidden), nn.ReLU())
            if hidden
            else (nn.Linear(width, width), nn.GELU())
        )
        self.projection = nn.Sequential(*first, nn.Linear(hidden or width, self.options.size))

    def forward(self, encoded: Encoded) -> Tensor:
        pooled = encoded.pooled(states := encoded.layers[self.options.layer])
        if self.options.hidden:
            pooled = torch.cat([pooled, (encoded.pooled((states - pooled[:, None]).square()) + 1e-5).sqrt()], dim=1)
        vectors, clips = F.normalize(self.projection(pooled), dim=-1), encoded.batch.clips
        is_itself = torch.eye(len(vectors), dtype=torch.bool, device=vectors.device)
        logits = torch.where(is_itself, -1e4, vectors @ vectors.T / self.options.temperature)
        return mean_over_partners(-logits.log_softmax(dim=1), same_track(clips.tracks, clips.weights > 0))

    def products(self, frames: int, masked_frames: int, choices: UpdateChoices) -> int:
        return 0  # once for a clip, which is next to nothing


_TURN = 2 * math.pi * 7 / 12  # on the circle of fifths, for one semitone


@register_head("key")
class KeyHead(Head):
    """Key without labels: two crops of one track agree, once their transpositions are allowed for.

    It gives each crop a distribution over twelve key signatures, whose mean on the circle of fifths is compared.
    """

    needs_pairs = True

    def __init__(self, setup: HeadSetup) -> None:
        super().__init__(setup)
        if setup.task.transpose_semitones < 1 or setup.task.file_labels:
            raise UserError(
                "The key head learns from transposed crops. Set task.transpose_semitones to 1 or more and use no label "
                "files, or leave the head out with model.heads.key=null."
            )
        self.linear = nn.Linear(setup.family.width, 12)

    def forward(self, encoded: Encoded) -> Tensor:
        clips = encoded.batch.clips
        shares = self.linear(encoded.pooled(encoded.layers[self.options.layer])).softmax(dim=1)
        return self.disagreement(shares, clips.semitones, same_track(clips.tracks, clips.weights > 0))

    @staticmethod
    def disagreement(shares: Tensor, semitones: Tensor, is_partner: Tensor) -> Tensor:
        """Each crop is a complex number, turned back by its transposition. The loss is |1 − a × conj(b)|² / 2, which
        is 0 only if both crops are certain and name the same key.
        """
        angles = _TURN * (torch.arange(12, device=shares.device) - semitones.round()[:, None])
        x, y = (shares * angles.cos()).sum(dim=1), (shares * angles.sin()).sum(dim=1)
        real, imaginary = torch.outer(x, x) + torch.outer(y, y), torch.outer(y, x) - torch.outer(x, y)
        return mean_over_partners(((1 - real).square() + imaginary.square()) / 2, is_partner)

    def products(self, frames: int, masked_frames: int, choices: UpdateChoices) -> int:
        return 0  # once for a clip, which is next to nothing


_FFT_SAMPLES = 1024
_BAND_EDGES_HZ = (200.0, 1000.0, 4000.0)
_RATE_HZ = 50  # the target has about so many steps in a second, and at least one for each frame
_LEAST_DEVIATION = 0.02  # so that the flux of a steady sound is not magnified


@register_head("onsets")
class OnsetHead(Head):
    """Predicting where notes and strokes begin: the spectral flux of the clean audio, in a few bands.

    It predicts all frames, so a masked frame's onsets must be inferred from the rhythm around it.
    """

    window: Tensor
    bands: Tensor

    def __init__(self, setup: HeadSetup) -> None:
        super().__init__(setup)
        framing = setup.family.framing
        finer = max(1, round(_RATE_HZ / framing.rate_hz))
        self._steps_per_frame = finer if framing.hop_samples % finer == 0 else 1
        self._hop_samples = framing.hop_samples // self._steps_per_frame
        self._lead_samples = _FFT_SAMPLES // 2 + self._hop_samples - round(framing.first_middle)
        frequencies = torch.fft.rfftfreq(_FFT_SAMPLES, 1 / framing.sample_rate_hz)
        edges = torch.tensor([-1.0, *(edge for edge in _BAND_EDGES_HZ if edge < framing.sample_rate_hz / 2), torch.inf])
        bands = ((frequencies[:, None] > edges[:-1]) & (frequencies[:, None] <= edges[1:])).float()
        self.register_buffer("window", torch.hann_window(_FFT_SAMPLES), persistent=False)
        self.register_buffer("bands", bands / bands.sum(dim=0), persistent=False)
        self.linear = nn.Linear(setup.family.width, self._steps_per_frame * bands.shape[1])

    def target(self, waveform: Tensor, frames: int, lengths: Tensor | None = None) -> Tensor:
        """Return the flux [clips, frames, steps × bands], standardised in each clip over its `lengths` frames."""
        steps, hop = frames * self._steps_per_frame, self._hop_samples
        padded = F.pad(waveform.to(self.window.dtype), (self._lead_samples, _FFT_SAMPLES + self._steps_per_frame * hop))
        spectrum = torch.fft.rfft(padded.unfold(1, _FFT_SAMPLES, hop)[:, : steps + 1] * self.window)
        real, imaginary = torch.view_as_real(spectrum).square().unbind(-1)
        flux = torch.log1p(10 * (real + imaginary)).diff(dim=1).clamp(min=0) @ self.bands / 2
        is_counted = (torch.arange(steps, device=flux.device) >= 2)[None]  # the cut at a crop's start is no onset
        if lengths is not None:
            is_counted = is_counted & within(lengths * self._steps_per_frame, steps)
        shares = (is_counted / is_counted.sum(dim=1, keepdim=True).clamp(min=1))[..., None]
        centred = (flux - (flux * shares).sum(dim=1, keepdim=True)) * is_counted[..., None]
        deviation = (centred.square() * shares).sum(dim=1, keepdim=True).sqrt()
        return (centred / (deviation + _LEAST_DEVIATION)).reshape(flux.shape[0], frames, -1)

    def forward(self, encoded: Encoded) -> Tensor:
        states = encoded.layers[self.options.layer]
        target = self.target(encoded.batch.source, states.shape[1], encoded.frames)
        return encoded.mean((self.linear(states) - target).square().mean(dim=2))
