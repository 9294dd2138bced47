"""The files in which MuQ and MusicFM are published. Both have the encoder `muq`, and a linear head."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mert_plugin.config.model import ModelOptions
from mert_plugin.config.task import FITTED_BY_RUN, SAMPLE_RATE_HZ, SPECIAL_ROWS, LabelSet, TaskOptions, code_symbols
from mert_plugin.core.errors import UserError
from mert_plugin.core.files import read_json
from mert_plugin.encoders.checkpoints.format import Checkpoint

FAMILY = "muq"
_NAMES = {"conv.conv.": "feature_extractor.conv.", "conv.linear.": "post_extract_proj.", "conformer.": "encoder."}
_UNUSED = ("conformer.pos_conv_embed.", "conformer.embed_positions.")
_STATISTICS, _HEAD, _TEACHER = (
    "feature_extractor.mel.statistics",
    "loss_heads.labels.",
    "loss_heads.labels.teachers.muq.",
)
_STATISTIC_KEYS = ("melspec_2048_mean", "melspec_2048_std")
_OPTIONS = {
    "encoder_layers": "encoder_depth",
    "encoder_embed_dim": "encoder_dim",
    "mel_bins": "n_mels",
    "subsampler_channels": "conv_dim",
}
_CONFORMER_OPTIONS = {
    "encoder_ffn_embed_dim": "intermediate_size",
    "encoder_attention_heads": "num_attention_heads",
    "depthwise_conv_kernel_size": "conv_depthwise_kernel_size",
    "dropout": "hidden_dropout",
    "attention_dropout": "attention_dropout",
    "activation_dropout": "activation_dropout",
}
_FIXED = {"features": ["melspec_2048"], "hop_length": 240}
_CONFORMER_FIXED = {"position_embeddings_type": "rotary", "rotary_embedding_base": 10000, "hidden_act": "swish"}


def is_muq(config: Mapping[str, Any]) -> bool:
    return isinstance(config.get("w2v2_config"), dict) and "encoder_depth" in config


def foreign_trait(config: Mapping[str, Any]) -> str | None:
    sections = ((config, _FIXED), (config["w2v2_config"], _CONFORMER_FIXED))
    others = (f"{key}={own[key]}" for own, fixed in sections for key in fixed if own.get(key, fixed[key]) != fixed[key])
    return next(others, None)


def model_options(config: Mapping[str, Any]) -> ModelOptions:
    sections = ((config, _OPTIONS), (config["w2v2_config"], _CONFORMER_OPTIONS))
    given = {ours: own[theirs] for own, names in sections for ours, theirs in names.items() if theirs in own}
    published = {
        "mel_bins": 128,
        "encoder_embed_dim": 1024,
        "encoder_ffn_embed_dim": 4096,
        "encoder_attention_heads": 16,
    }
    return ModelOptions.of(published | given | {"audio_extract_type": FAMILY, "linear_head": True})


def _without_prefix(stored: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Newer versions of torch also give a weight norm's two tensors other names."""
    names = (re.sub(r"^model\.", "", name).replace("parametrizations.weight.original", "weight_") for name in stored)
    return {
        name.replace("weight_0", "weight_g").replace("weight_1", "weight_v"): t
        for name, t in zip(names, stored.values())
    }


def _statistics(stated: Any, file: Path) -> Tensor:
    """MusicFM keeps them beside its weights: those of `pretrained_msd.pt` are in `msd_stats.json`."""
    if not stated:
        files = list(file.parent.glob("*stats.json"))
        if len(files := [each for each in files if each.stem.partition("_")[0] in file.stem] or files) != 1:
            raise UserError(
                f"{file} needs the statistics of its input. Put its file, such as msd_stats.json, beside it."
            )
        stated = read_json(file := files[0])
    try:
        return torch.tensor([float(stated[key]) for key in _STATISTIC_KEYS])
    except (KeyError, TypeError, ValueError):
        raise UserError(f"{file} lacks {' or '.join(_STATISTIC_KEYS)}. Download it again.") from None


def _tokenizer(stored: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The tensors of the `muq` teacher, or none."""
    if (projection := stored.get("quantizer_melspec_2048_0.random_projection")) is not None:
        values, size = projection.shape
        zeros = {"in_bias": (size,), "out_weight": (values, size), "out_bias": (values,)}
        one = {"in_weight": projection.T, "vectors": stored["quantizer_melspec_2048_0.codebook"]}
        return {name: t[None] for name, t in (one | {name: torch.zeros(s) for name, s in zeros.items()}).items()}
    count = sum(bool(re.fullmatch(r"rvq\.quantizers\.\d+\.codebook\.weight", name)) for name in stored)
    if not count:
        return {}

    def stacked(name: str) -> Tensor:
        return torch.stack([stored[f"rvq.quantizers.{stage}.{name}"] for stage in range(count)])

    tensors = {"vectors": stacked("codebook.weight")}
    for side in ("in", "out"):
        weight = stacked(f"{side}_proj.weight_g") * F.normalize(stacked(f"{side}_proj.weight_v"), dim=2)
        tensors |= {f"{side}_weight": weight[..., 0], f"{side}_bias": stacked(f"{side}_proj.bias")}
    return tensors


def from_muq(file: Path, stored: Mapping[str, Tensor], config: Mapping[str, Any], source: str) -> Checkpoint:
    """`file` is the one that should state the statistics, or that they should lie beside."""
    options, stored = model_options(config), _without_prefix(stored)
    weights = {_STATISTICS: _statistics(config.get("stat"), file), "mask_emb": torch.zeros(options.encoder_embed_dim)}
    for name, tensor in stored.items():
        if (start := next(filter(name.startswith, _NAMES), None)) and not name.startswith(_UNUSED):
            weights[_NAMES[start] + name.removeprefix(start)] = tensor
    try:
        tokenizer = _tokenizer(stored)
        sets, codes = tokenizer["vectors"].shape[:2] if tokenizer and tokenizer["vectors"].any() else (0, 0)
        if sets and len(stored["linear.weight"]) == sets * codes:
            head = torch.cat([stored["linear.weight"], stored["linear.bias"][:, None]], dim=1).view(sets, codes, -1)
            weights[f"{_HEAD}embeddings"] = F.pad(head, (0, 0, SPECIAL_ROWS, 0)).flatten(0, 1)
    except KeyError as error:
        raise UserError(f"{source} lacks the tensor {error}. Download it again.") from None
    labels = [f"{FAMILY}_{index}" for index in range(sets)]
    if labels:
        options.rq_codebook_size = codes
        weights |= {_TEACHER + name: t for name, t in (tokenizer | {"mel.statistics": weights[_STATISTICS]}).items()}
    task = TaskOptions(labels=labels, online_teachers=[FAMILY], label_rate=25, sample_rate=SAMPLE_RATE_HZ)
    label_sets = {name: LabelSet(name, 25, code_symbols(codes), FAMILY, FITTED_BY_RUN) for name in labels}
    return Checkpoint(source, options, task, weights, label_sets)


def from_musicfm(file: Path, stored: Mapping[str, Tensor]) -> Checkpoint:
    """Its file has no config, so the sizes follow from the tensors."""
    own, first = _without_prefix(stored), "conformer.layers.0"
    try:
        (width, features), channels = own["conv.linear.weight"].shape, len(own["conv.conv.0.conv1.weight"])
        conformer = {
            "intermediate_size": len(own[f"{first}.ffn1.intermediate_dense.weight"]),
            "num_attention_heads": width // (2 * len(own["conformer.embed_positions.inv_freq"])),
            "conv_depthwise_kernel_size": own[f"{first}.conv_module.depthwise_conv.weight"].shape[2],
        }
    except KeyError as error:
        raise UserError(
            f"{file} is neither a checkpoint of this package nor one of MusicFM: it lacks {error}."
        ) from None
    layers = sum(name.endswith("final_layer_norm.weight") for name in own)
    config = {"encoder_dim": width, "encoder_depth": layers, "conv_dim": channels, "n_mels": 4 * features // channels}
    return from_muq(file, stored, config | {"w2v2_config": conformer}, str(file))


def as_muq(encoder: Checkpoint, whole: Checkpoint) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Return the weights and the config of MuQ's layout.

    The `muq` package wants every tensor, so those that it never uses are zeros. So are its head and its tokenizer,
    unless `whole` has them in the published sizes.
    """
    options, width, sets, codes = encoder.model, encoder.model.encoder_embed_dim, 8, 1024
    weights = {}
    for name, tensor in encoder.weights.items():
        if theirs := next((theirs for theirs, ours in _NAMES.items() if name.startswith(ours)), None):
            weights[theirs + name.removeprefix(_NAMES[theirs])] = tensor
    vectors, head = whole.weights.get(f"{_TEACHER}vectors"), whole.weights.get(f"{_HEAD}embeddings")
    has_head = vectors is not None and vectors.shape[:2] == (sets, codes) and len(whole.label_sets) == sets
    if head is None or not (has_head := has_head and whole.model.linear_head):
        head, has_head = torch.zeros(sets * (SPECIAL_ROWS + codes), width + 1), False
    head = head.view(sets, -1, width + 1)[:, SPECIAL_ROWS:].flatten(0, 1)
    weights |= {"linear.weight": head[:, :-1], "linear.bias": head[:, -1], "cls_token": torch.zeros(width)}
    for stage in range(sets):
        shapes = {
            "vectors": (codes, 16),
            "in_weight": (16, 512),
            "in_bias": (16,),
            "out_weight": (512, 16),
            "out_bias": (512,),
        }
        own = {
            name: whole.weights[_TEACHER + name][stage] if has_head else torch.zeros(s) for name, s in shapes.items()
        }
        tensors = {"codebook.weight": own["vectors"], "stale_counter": torch.zeros(codes)}
        for side in ("in", "out"):
            weight = own[f"{side}_weight"][..., None]
            tensors[f"{side}_proj.weight_g"], tensors[f"{side}_proj.bias"] = (
                weight.norm(dim=1, keepdim=True),
                own[f"{side}_bias"],
            )
            tensors[f"{side}_proj.weight_v"] = weight if has_head else torch.ones_like(weight)
        weights |= {f"rvq.quantizers.{stage}.{name}": tensor for name, tensor in tensors.items()}
    pairs, groups = width // options.encoder_attention_heads // 2, 1 if width % 16 else 16
    weights |= {
        "conformer.embed_positions.inv_freq": 10000.0 ** (-torch.arange(pairs) / pairs),
        "conformer.pos_conv_embed.conv.bias": torch.zeros(width),
        "conformer.pos_conv_embed.conv.weight_g": torch.zeros(1, 1, 128),
        "conformer.pos_conv_embed.conv.weight_v": torch.ones(width, width // groups, 128),
    }
    conformer = {theirs: getattr(options, ours) for ours, theirs in _CONFORMER_OPTIONS.items()} | _CONFORMER_FIXED
    conformer |= {"conformer_conv_dropout": options.dropout, "layerdrop": 0.0, "num_conv_pos_embedding_groups": groups}
    config = {theirs: getattr(options, ours) for ours, theirs in _OPTIONS.items()} | _FIXED
    config |= {"label_rate": 25, "num_codebooks": 1, "codebook_dim": 16, "codebook_size": sets * codes}
    config |= {"use_rvq_target": True, "rvq_ckpt_path": None, "w2v2_config": conformer}
    config["stat"] = dict(zip(_STATISTIC_KEYS, encoder.weights[_STATISTICS].tolist()))
    config["layout"] = {  # for the export's own model class
        "modules": {f"model.{theirs[:-1]}": ours[:-1] for theirs, ours in _NAMES.items()},
        "constants": {_STATISTICS: encoder.weights[_STATISTICS].tolist()},
        "unused": [f"^model.{start}" for start in (*_UNUSED, "linear.", "rvq.", "cls_token")],
    }
    return {f"model.{name}": tensor for name, tensor in weights.items()}, config
