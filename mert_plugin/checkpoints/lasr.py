"""Convert the `conformer` family to and from transformers' `LasrEncoder`, with Gemma 4's log-mel extractor.

It does not import transformers.
"""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from mert_plugin.checkpoints import subsampler
from mert_plugin.checkpoints.format import Checkpoint
from mert_plugin.config.options.model import CONFORMER_HOP_SAMPLES, ModelOptions
from mert_plugin.config.options.task import TaskOptions
from mert_plugin.dsp.cqt import LOWEST_HZ
from mert_plugin.dsp.mel import FFT_SAMPLES, mel_filters
from mert_plugin.errors import UserError, listed

MODEL_TYPE = "lasr_encoder"
EXPORT_FORMAT = 2  # format 1 has a subsampler without activations, which transformers has only from 5.27
_STATISTICS, _PROJECTION = "feature_extractor.statistics", "post_extract_proj."
_EPSILON = 1e-5  # of torch's norms
_MAX_AMPLITUDE = 2.0  # decoded and resampled music overshoots full scale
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
    "subsampler_hidden_act": "relu",
    "subsampling_conv_kernel_size": 1,
    "subsampling_conv_stride": 1,
    "attention_bias": False,
    "convolution_bias": False,
    "layer_norm_eps": _EPSILON,
    "feed_forward_residual_weights": [1.0, 0.5],
    "conv_residual_weights": [1.0, 1.0],
}


def _identity_norm_weights(options: ModelOptions) -> dict[str, Tensor]:
    """Return weights that make `LasrEncoder`'s batch norms the identity, since our Conformer has none."""
    width = options.encoder_embed_dim
    zeros, ones = torch.zeros(width), torch.ones(width)
    norm = {"weight": ones, "bias": zeros, "running_mean": zeros, "running_var": ones - _EPSILON}
    return {f"layers.{n}.conv.norm.{key}": t for n in range(options.encoder_layers) for key, t in norm.items()}


def _feature_range(statistics: Tensor, rate_hz: int, floor: float) -> Tensor:
    """Return [2, bins]: the features of silence, and an upper bound for audio that peaks below `_MAX_AMPLITUDE`."""
    mean, deviation = statistics.double()
    filters = torch.from_numpy(mel_filters(rate_hz, len(mean)))
    spectrum_norm = _MAX_AMPLITUDE * FFT_SAMPLES * (3 / 8) ** 0.5  # by Parseval's theorem, under a Hann window
    magnitudes = torch.stack([torch.zeros_like(mean), spectrum_norm * filters.norm(dim=0)])
    return ((magnitudes + floor).log() - mean) / deviation


def as_lasr(checkpoint: Checkpoint) -> tuple[dict[str, Tensor], dict[str, Any], dict[str, Any]]:
    """Return the weights, the model config and the feature extractor's config in `LasrEncoder`'s layout."""
    options, rate_hz, weights = checkpoint.model, checkpoint.task.sample_rate, _identity_norm_weights(checkpoint.model)
    weights |= {f"layers.{n}.conv.norm.num_batches_tracked": torch.tensor(0) for n in range(options.encoder_layers)}
    weight, bias = (checkpoint.weights[_PROJECTION + part] for part in ("weight", "bias"))
    feature_range = _feature_range(checkpoint.weights[_STATISTICS], rate_hz, options.mel_floor)
    weights |= subsampler.from_linear(weight, bias, feature_range)
    for name, tensor in checkpoint.weights.items():
        if name.startswith("encoder."):
            weights[name.removeprefix("encoder.")] = tensor[..., None] if "pointwise" in name else tensor
    config = {
        "model_type": MODEL_TYPE,
        "architectures": ["LasrEncoder"],
        **{theirs: getattr(options, ours) for ours, theirs in _OPTIONS.items()},
        **_FIXED,
        "subsampling_conv_channels": len(weights["subsampler.conv_1.bias"]),
        "mert_plugin_format": EXPORT_FORMAT,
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
        "mel_floor": options.mel_floor,
        "per_bin_mean": mean,
        "per_bin_stddev": deviation,
    }
    return weights, config, extractor


def model_options(config: dict[str, Any], **others: Any) -> ModelOptions:
    given = {ours: config[theirs] for ours, theirs in _OPTIONS.items()}
    return ModelOptions.of({**given, **others, "audio_extract_type": "conformer", "dropout": 0.0})


def from_lasr(folder: Path, stored: dict[str, Tensor], config: dict[str, Any], extractor: dict[str, Any]) -> Checkpoint:
    if "mert_plugin_mask" not in config or not {"per_bin_mean", "mel_floor"} <= extractor.keys():
        raise UserError(f"{folder} is not a complete export from `mert export`. Load it with transformers.")
    options = model_options(config, mel_floor=extractor["mel_floor"])
    if config.get("mert_plugin_format", 1) == 1:
        fixed, read = _FIXED | {"subsampler_hidden_act": "linear"}, subsampler.to_linear_of_format_1
    else:
        fixed, read = _FIXED, subsampler.to_linear
    try:
        weight, bias, written = read(stored)
    except KeyError as error:
        raise UserError(f"The weights in {folder} lack {error.args[0]}. Download or export it again.") from None
    written |= _identity_norm_weights(options)
    changed = [key for key, value in fixed.items() if config.get(key) != value]
    changed += [name for name, t in written.items() if name not in stored or not torch.equal(stored[name], t)]
    if changed:
        raise UserError(f"{listed(changed, 3)} of {folder} changed after its export. Load it with transformers.")
    statistics = [torch.tensor(extractor[key]).flatten() for key in ("per_bin_mean", "per_bin_stddev")]
    weights = {"mask_emb": torch.tensor(config["mert_plugin_mask"]), _STATISTICS: torch.stack(statistics)}
    weights |= {f"{_PROJECTION}weight": weight, f"{_PROJECTION}bias": bias}
    for name, tensor in stored.items():
        if name not in written and not name.endswith("num_batches_tracked"):
            weights[f"encoder.{name}"] = tensor[..., 0] if "pointwise" in name else tensor
    return Checkpoint(str(folder), options, TaskOptions(labels=[], sample_rate=extractor["sampling_rate"]), weights)
