"""LoRA: training a low-rank change to each frozen linear layer."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mert_plugin.checkpoints.weights import LOW_RANK_GAIN, low_rank_scale
from mert_plugin.encoders.backbone import Backbone


class LowRankLinear(nn.Linear):
    """Its change starts at zero. `checkpoints.weights.merged_low_rank` adds it to the weight."""

    def __init__(self, frozen: nn.Linear, rank: int) -> None:
        super().__init__(frozen.in_features, frozen.out_features, device="meta")
        self.weight, self.bias = frozen.weight, frozen.bias
        self.lora_down = nn.Parameter(
            (2 * torch.rand(rank, self.in_features) - 1) / self.in_features**0.5 / LOW_RANK_GAIN
        )
        self.lora_up = nn.Parameter(torch.zeros(self.out_features, rank))

    def forward(self, x: Tensor) -> Tensor:
        narrow = F.linear(x, self.lora_down) * low_rank_scale(len(self.lora_down))
        return super().forward(x) + F.linear(narrow, self.lora_up)


def train_low_rank(model: Backbone) -> None:
    """If `model.lora_rank` asks for it, freeze the encoder, and give a change to each linear layer that was trained."""
    if not model.options.lora_rank:
        return
    trained = [
        (owner, name, child)
        for owner in model.encoder.layers.modules()
        for name, child in owner.named_children()
        if type(child) is nn.Linear and child.weight.requires_grad
    ]
    for parameter in model.encoder_parameters():
        parameter.requires_grad_(False)
    for owner, name, child in trained:
        setattr(owner, name, LowRankLinear(child, model.options.lora_rank))
