"""The `conformer` family as transformers' `LasrEncoder`, with Gemma 4's log-mel extractor. Needs no transformers."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from mert_plugin.checkpoints.format import Checkpoint
from mert_plugin.config.options import CONFORMER_HOP_SAMPLES, ModelOptions, TaskOptions
from mert_plugin.dsp.cqt import LOWEST_HZ
from mert_plugin.dsp.mel import FFT_SAMPLES, MAGNITUDE_FLOOR
from mert_plugin.errors import UserError, listed

MODEL_TYPE = "lasr_encoder"
_STATISTICS, _PROJECTION = "feature_extractor.statistics", "post_extract_proj."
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
    "subsampler_hidden_act": "linear",
    "subsampling_conv_kernel_size": 1,
    "subsampling_conv_stride": 1,
    "attention_bias": False,
    "convolution_bias": False,
    "layer_norm_eps": _EPSILON,
    "feed_forward_residual_weights": [1.0, 0.5],
    "conv_residual_weights": [1.0, 1.0],
}


def _idle_weights(options: ModelOptions) -> dict[str, Tensor]:
    """Of the parts that we do not have, set so that they pass their input on."""
    width = options.encoder_embed_dim
    eye, zeros, ones = torch.eye(width), torch.zeros(width), torch.ones(width)
    norm = {"weight": ones, "bias": zeros, "running_mean": zeros, "running_var": ones - _EPSILON}
    weights = {f"layers.{n}.conv.norm.{key}": t for n in range(options.encoder_layers) for key, t in norm.items()}
    for name, weight in (("conv_0", eye[..., None]), ("conv_1", eye[..., None]), ("dense_1", eye)):
        weights |= {f"subsampler.{name}.weight": weight, f"subsampler.{name}.bias": zeros}
    return weights


def as_lasr(checkpoint: Checkpoint) -> tuple[dict[str, Tensor], dict[str, Any], dict[str, Any]]:
    """The weights, the config and the extractor's config."""
    options, rate_hz, weights = checkpoint.model, checkpoint.task.sample_rate, _idle_weights(checkpoint.model)
    weights |= {f"layers.{n}.conv.norm.num_batches_tracked": torch.tensor(0) for n in range(options.encoder_layers)}
    for name, tensor in checkpoint.weights.items():
        if name.startswith(_PROJECTION):
            weights[name.replace(_PROJECTION, "subsampler.dense_0.")] = tensor
        elif name.startswith("encoder."):
            weights[name.removeprefix("encoder.")] = tensor[..., None] if "pointwise" in name else tensor
    config = {
        "model_type": MODEL_TYPE,
        "architectures": ["LasrEncoder"],
        **{theirs: getattr(options, ours) for ours, theirs in _OPTIONS.items()},
        **_FIXED,
        "subsampling_conv_channels": options.encoder_embed_dim,
        "mert_plugin_mask": checkpoint.weights["mask_emb"].tolist(),  # that class has no place for it
    }
    mean, deviation = checkpoint.weights[_STATISTICS].tolist()
    extractor = {
        "feature_extractor_type": "Gemma4AudioFeatureExtractor",
        "feature_size": options.mel_bins,
        "sampling_rate": rate_hz,
        "frame_length_ms": 1000 * FFT_SAMPLES / rate_hz,
        "hop_length_ms": 1000 * CONFORMER_HOP_SAMPLES / rate_hz,
        "min_frequency": LOWEST_HZ,
        "max_frequency": rate_hz / 2,
        "mel_floor": MAGNITUDE_FLOOR,
        "per_bin_mean": mean,
        "per_bin_stddev": deviation,
    }
    return weights, config, extractor


def from_lasr(folder: Path, stored: dict[str, Tensor], config: dict[str, Any], extractor: dict[str, Any]) -> Checkpoint:
    if "mert_plugin_mask" not in config or "per_bin_mean" not in extractor:
        raise UserError(f"{folder} is not a whole export of `mert export`. Load it with transformers.")
    given = {ours: config[theirs] for ours, theirs in _OPTIONS.items()}
    options = ModelOptions.of({**given, "audio_extract_type": "conformer", "dropout": 0.0})
    idle = _idle_weights(options)
    changed = [key for key, value in _FIXED.items() if config.get(key) != value]
    changed += [name for name, t in idle.items() if name not in stored or not torch.equal(stored[name], t)]
    if changed:
        raise UserError(f"{listed(changed, 3)} of {folder} changed after its export. Load it with transformers.")
    statistics = [torch.tensor(extractor[key]).flatten() for key in ("per_bin_mean", "per_bin_stddev")]
    weights = {"mask_emb": torch.tensor(config["mert_plugin_mask"]), _STATISTICS: torch.stack(statistics)}
    for name, tensor in stored.items():
        if name.startswith("subsampler.dense_0."):
            weights[name.replace("subsampler.dense_0.", _PROJECTION)] = tensor
        elif name not in idle and not name.endswith("num_batches_tracked"):
            weights[f"encoder.{name}"] = tensor[..., 0] if "pointwise" in name else tensor
    return Checkpoint(str(folder), options, TaskOptions(labels=[], sample_rate=extractor["sampling_rate"]), weights)
