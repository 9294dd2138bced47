"""Read MERT_fast's exports of formats 1 and 2, which have the layout of transformers' `LasrEncoder`.

That class has batch norms and a subsampler of four layers, where our encoder has none and one linear layer. An export
sets the rest to the identity, so one that was trained further in transformers is refused.
"""

from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mert_plugin.config.model import ModelOptions
from mert_plugin.config.task import TaskOptions
from mert_plugin.core.errors import UserError, listed
from mert_plugin.encoders.checkpoints.format import Checkpoint

MODEL_TYPE = "lasr_encoder"
_EPSILON = 1e-5  # of torch's norms
_OPTIONS = {
    "encoder_layers": "num_hidden_layers",
    "encoder_embed_dim": "hidden_size",
    "encoder_ffn_embed_dim": "intermediate_size",
    "encoder_attention_heads": "num_attention_heads",
    "depthwise_conv_kernel_size": "conv_kernel_size",
    "mel_bins": "num_mel_bins",
    "dropout_input": "dropout",
    "attention_dropout": "attention_dropout",
    "activation_dropout": "activation_dropout",
    "encoder_layerdrop": "layerdrop",
}
_FIXED = {
    "hidden_act": "silu",
    "subsampling_conv_kernel_size": 1,
    "subsampling_conv_stride": 1,
    "attention_bias": False,
    "convolution_bias": False,
    "layer_norm_eps": _EPSILON,
    "feed_forward_residual_weights": [1.0, 0.5],
    "conv_residual_weights": [1.0, 1.0],
}
Linear = tuple[Tensor, Tensor]  # a weight and a bias


def _subsampler(stored: dict[str, Tensor], has_relus: bool) -> tuple[Linear, list[Linear]]:
    """Return our linear layer, and the four layers that were written for it.

    With ReLUs, the first adds a shift that keeps every value positive, and the second is the identity. The third
    removes the shift and outputs each value with both signs, and the fourth recombines them. Our layer is part of the
    fourth, or of the first if the encoder is narrower than its spectrum.
    """
    first, shift = stored["subsampler.dense_0.weight"], stored["subsampler.dense_0.bias"]
    width, inputs = first.shape
    same = torch.eye(width), torch.zeros(width)
    if not has_relus:
        return (first, shift), [(first, shift), same, same, same]
    weight, bias, last = first, stored["subsampler.dense_1.bias"], torch.eye(width)
    if width >= inputs:
        first, weight = torch.eye(width, inputs), (last := stored["subsampler.dense_1.weight"][:, :inputs].clone())
    carried = torch.eye(len(shift := shift[:inputs]), width)
    return (weight, bias), [
        (first, F.pad(shift, (0, width - len(shift)))),
        same,
        (torch.cat([carried, -carried]), torch.cat([-shift, shift])),
        (torch.cat([last, -last], dim=1), bias),
    ]


def model_options(config: dict[str, Any], **others: Any) -> ModelOptions:
    given = {ours: config[theirs] for ours, theirs in _OPTIONS.items()}
    return ModelOptions.of({**given, **others, "audio_extract_type": "conformer", "dropout": 0.0})


def from_lasr(folder: Path, stored: dict[str, Tensor], config: dict[str, Any], extractor: dict[str, Any]) -> Checkpoint:
    if "mert_plugin_mask" not in config or not {"per_bin_mean", "mel_floor"} <= extractor.keys():
        raise UserError(f"{folder} is not a complete export from `mert export`. Load it with transformers.")
    options, has_relus = (
        model_options(config, mel_floor=extractor["mel_floor"]),
        config.get("mert_plugin_format", 1) > 1,
    )
    try:
        (weight, bias), layers = _subsampler(stored, has_relus)
    except KeyError as error:
        raise UserError(f"The weights in {folder} lack {error.args[0]}. Download or export it again.") from None
    zeros, ones = torch.zeros(len(bias)), torch.ones(len(bias))
    norm = {"weight": ones, "bias": zeros, "running_mean": zeros, "running_var": ones - _EPSILON}
    written = {f"layers.{n}.conv.norm.{key}": t for n in range(options.encoder_layers) for key, t in norm.items()}
    for name, (matrix, offset) in zip(("dense_0", "conv_0", "conv_1", "dense_1"), layers, strict=True):
        written[f"subsampler.{name}.weight"] = matrix[..., None] if name.startswith("conv") else matrix
        written[f"subsampler.{name}.bias"] = offset
    fixed = _FIXED | {"subsampler_hidden_act": "relu" if has_relus else "linear"}
    changed = [key for key, value in fixed.items() if config.get(key) != value]
    changed += [name for name, t in written.items() if name not in stored or not torch.equal(stored[name], t)]
    if changed:
        raise UserError(f"{listed(changed, 3)} of {folder} changed after its export. Load it with transformers.")
    statistics = [torch.tensor(extractor[key]).flatten() for key in ("per_bin_mean", "per_bin_stddev")]
    weights = {
        "mask_emb": torch.tensor(config["mert_plugin_mask"]),
        "feature_extractor.statistics": torch.stack(statistics),
        "post_extract_proj.weight": weight,
        "post_extract_proj.bias": bias,
    }
    for name, tensor in stored.items():
        if name not in written and not name.endswith("num_batches_tracked"):
            weights[f"encoder.{name}"] = tensor[..., 0] if "pointwise" in name else tensor
    return Checkpoint(str(folder), options, TaskOptions(labels=[], sample_rate=extractor["sampling_rate"]), weights)
