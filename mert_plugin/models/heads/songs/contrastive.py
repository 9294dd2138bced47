"""Agreement between two crops of one track: each must pick the other out among the crops of other tracks."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mert_plugin.config.options.fields import option
from mert_plugin.data.batches import UpdateChoices
from mert_plugin.encoders.layers.batch_norm import BatchNorm
from mert_plugin.models.heads.base import Head, HeadOptions, HeadSetup
from mert_plugin.models.heads.encoded import Encoded
from mert_plugin.models.heads.registry import register_head
from mert_plugin.models.heads.songs.pairs import mean_over_partners, same_track


class _ClipNorm(BatchNorm):
    """For [clips, channels]. Unlike torch's, it accepts a single clip."""

    def forward(self, x: Tensor, present: Tensor | None = None) -> Tensor:
        return super().forward(x[..., None, None], x.new_ones(len(x), 1, dtype=torch.bool)).flatten(1)


@register_head("contrastive")
class ContrastiveHead(Head):
    """InfoNCE on statistics over time. The negatives are the other tracks of the micro-batch."""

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
