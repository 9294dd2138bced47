"""What is computed from a model's weights alone: their digest, and their sum with the changes of LoRA."""

import hashlib
from collections.abc import Mapping

import torch
from torch import Tensor

LOW_RANK_GAIN = 10.0  # LoRA's two matrices learn this much faster than full weights would
_LOW_RANK_ALPHA = 32.0


def low_rank_scale(rank: int) -> float:
    """The factor on the product of LoRA's stored matrices."""
    return LOW_RANK_GAIN**2 * _LOW_RANK_ALPHA / rank


def merged_low_rank(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Add each change of LoRA to its layer's weight, so that the result is a plain model."""
    merged = dict(weights)
    for layer in [name.removesuffix("lora_up") for name in weights if name.endswith(".lora_up")]:
        up, down = merged.pop(f"{layer}lora_up"), merged.pop(f"{layer}lora_down")
        merged[f"{layer}weight"] = torch.addmm(weights[f"{layer}weight"], up, down, alpha=low_rank_scale(len(down)))
    return merged


def weights_identity(weights: Mapping[str, Tensor]) -> str:
    """Return a digest of the tensors' bytes, which differs between any two checkpoints of a run."""
    whole = hashlib.sha256()
    for name in sorted(weights):
        whole.update(weights[name].detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data)
    return whole.hexdigest()[:16]
