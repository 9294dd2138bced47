"""Reading and writing Hugging Face folders, including HuBERT's layout, which the published MERT weights use.

It does not import transformers.
"""

import dataclasses
import logging
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from mert_plugin.config.model import ModelOptions
from mert_plugin.config.task import SAMPLE_RATE_HZ, TaskOptions
from mert_plugin.core.errors import UserError, listed
from mert_plugin.core.files import read_json, write_json
from mert_plugin.encoders.checkpoints import lasr, muq
from mert_plugin.encoders.checkpoints.format import (
    FORMAT_VERSION,
    TEACHER_FILES,
    Checkpoint,
    checkpoint_state,
    labels_without_teacher,
    read_checkpoint,
    safe_load,
    teacher_files,
    without_paths,
)

logger = logging.getLogger(__name__)

OWN_MODEL_TYPE = "mert_plugin"  # for a model that HubertModel cannot express
OWN_FORMAT = 4  # of such a model, which in format 1 has HuBERT's names, or those of `lasr`
HEADS = "heads.pt"
_BACKBONE, _PROJECTION = "backbone.", "post_extract_proj.weight"
# transformers renames any tensor that is called weight_g or weight_v as it loads it, and then misses it.
OWN_NAMES = {
    "encoder.pos_conv.0.weight_g": "encoder.pos_conv.0.gain",
    "encoder.pos_conv.0.weight_v": "encoder.pos_conv.0.direction",
}
_DROPOUTS = ("dropout", "attention_dropout", "activation_dropout", "dropout_input", "encoder_layerdrop")

# Our names and HuBERT's in transformers; # stands for a number.
_NAMES = (
    ("mask_emb", "masked_spec_embed"),
    ("layer_norm.", "feature_projection.layer_norm."),
    ("post_extract_proj.", "feature_projection.projection."),
    ("feature_extractor.conv_layers.#.0.", "feature_extractor.conv_layers.#.conv."),
    ("feature_extractor.conv_layers.#.{norm}.", "feature_extractor.conv_layers.#.layer_norm."),
    ("encoder.pos_conv.0.weight_g", "encoder.pos_conv_embed.conv.parametrizations.weight.original0"),
    ("encoder.pos_conv.0.weight_v", "encoder.pos_conv_embed.conv.parametrizations.weight.original1"),
    ("encoder.pos_conv.0.", "encoder.pos_conv_embed.conv."),
    ("encoder.layer_norm.", "encoder.layer_norm."),
    ("encoder.layers.#.self_attn.", "encoder.layers.#.attention."),
    ("encoder.layers.#.self_attn_layer_norm.", "encoder.layers.#.layer_norm."),
    ("encoder.layers.#.fc1.", "encoder.layers.#.feed_forward.intermediate_dense."),
    ("encoder.layers.#.fc2.", "encoder.layers.#.feed_forward.output_dense."),
    ("encoder.layers.#.final_layer_norm.", "encoder.layers.#.final_layer_norm."),
)
_OPTIONS = {
    "encoder_layers": "num_hidden_layers",
    "encoder_embed_dim": "hidden_size",
    "encoder_ffn_embed_dim": "intermediate_size",
    "encoder_attention_heads": "num_attention_heads",
    "layer_norm_first": "do_stable_layer_norm",
    "conv_bias": "conv_bias",
    "conv_pos": "num_conv_pos_embeddings",
    "conv_pos_groups": "num_conv_pos_embedding_groups",
    "dropout": "hidden_dropout",
    "attention_dropout": "attention_dropout",
    "activation_dropout": "activation_dropout",
    "dropout_input": "feat_proj_dropout",
    "encoder_layerdrop": "layerdrop",
    "deepnorm": "deepnorm",
}
_FIXED = {
    "hidden_act": "gelu",
    "feat_extract_activation": "gelu",
    "feat_proj_layer_norm": True,
    "layer_norm_eps": 1e-5,
    "conv_pos_batch_norm": False,
    "feature_extractor_cqt": False,
}
_CONV_KEYS = ("conv_dim", "conv_kernel", "conv_stride")


class HuggingFaceFiles(NamedTuple):
    """The content of a Hugging Face folder."""

    weights: dict[str, Tensor]
    config: dict[str, Any]
    extractor: dict[str, Any]

    def write(self, folder: Path) -> None:
        tensors = {name: tensor.contiguous().clone() for name, tensor in self.weights.items()}
        save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
        write_json(folder / "config.json", self.config)
        write_json(folder / "preprocessor_config.json", self.extractor)


def _renamed(weights: dict[str, Tensor], options: ModelOptions, to_hubert: bool) -> dict[str, Tensor]:
    """Map weight names to or from HuBERT's. In format 1, our extra weights have a prefix; others are dropped."""
    norm = "2.1" if options.extractor_mode == "layer_norm" else "2"
    renamed = {}
    for name, tensor in weights.items():
        for ours, theirs in (*_NAMES, ("", f"{OWN_MODEL_TYPE}.")):
            old, new = (ours.format(norm=norm), theirs) if to_hubert else (theirs, ours.format(norm=norm))
            if match := re.match(re.escape(old).replace(r"\#", r"(\d+)"), name):
                renamed[new.replace("#", "".join(match.groups())) + name[match.end() :]] = tensor
                break
    return renamed


def _extractor(task: TaskOptions) -> dict[str, Any]:
    return {"feature_size": 1, "sampling_rate": task.sample_rate, "padding_side": "right", "padding_value": 0.0}


def as_own(encoder: Checkpoint, whole: Checkpoint, weight_options: Collection[str]) -> HuggingFaceFiles:
    """Lay out an encoder under our own names, or under MuQ's, which also have a place for the head of `whole`."""
    options, task = encoder.model, encoder.task
    weights = {_BACKBONE + OWN_NAMES.get(name, name): tensor for name, tensor in encoder.weights.items()}
    config: dict[str, Any] = {}
    if options.audio_extract_type == muq.FAMILY:
        weights, config = muq.as_muq(encoder, whole)
    config |= {
        "mert_plugin_format": OWN_FORMAT,
        "model_type": OWN_MODEL_TYPE,
        "encoder_options": {name: getattr(options, name) for name in (*weight_options, *_DROPOUTS)},
        "has_projection": _PROJECTION in encoder.weights,
        "sample_rate": task.sample_rate,
        "normalize": task.normalize,
        "hidden_size": options.encoder_embed_dim,
        "num_hidden_layers": options.encoder_layers,
    }
    return HuggingFaceFiles(weights, config, _extractor(task))


def as_hubert(encoder: Checkpoint) -> HuggingFaceFiles:
    options, weights = encoder.model, dict(encoder.weights)
    if _PROJECTION not in weights:  # fairseq omits the projection when both widths are equal
        width = options.encoder_embed_dim
        weights |= {_PROJECTION: torch.eye(width), "post_extract_proj.bias": torch.zeros(width)}
    config: dict[str, Any] = {
        "mert_plugin_format": FORMAT_VERSION,
        "model_type": "hubert",
        "architectures": ["HubertModel"],
        **{theirs: getattr(options, ours) for ours, theirs in _OPTIONS.items()},
        **dict(zip(_CONV_KEYS, zip(*options.conv_layers))),
        **_FIXED,
        "feat_extract_norm": "layer" if options.extractor_mode == "layer_norm" else "group",
        "sample_rate": encoder.task.sample_rate,
    }
    extractor = _extractor(encoder.task) | {
        "feature_extractor_type": "Wav2Vec2FeatureExtractor",
        "do_normalize": encoder.task.normalize,
        "return_attention_mask": options.extractor_mode == "layer_norm",
    }
    return HuggingFaceFiles(_renamed(weights, options, to_hubert=True), config, extractor)


def foreign_trait(config: dict[str, Any]) -> str | None:
    """Return the setting of a config.json that our own encoders cannot follow, if there is one."""
    if muq.is_muq(config):
        return muq.foreign_trait(config)
    model_type = config.get("model_type")
    if model_type not in ("hubert", "mert_model", lasr.MODEL_TYPE, OWN_MODEL_TYPE):
        return f"model_type={model_type}"
    if model_type == lasr.MODEL_TYPE:
        return None if "mert_plugin_mask" in config else f"model_type={model_type}, and is not from `mert export`"
    return next((f"{key}={config[key]}" for key, wanted in _FIXED.items() if config.get(key, wanted) != wanted), None)


def read_folder(folder: Path) -> Checkpoint:
    file, extractor = folder / "config.json", folder / "preprocessor_config.json"
    config = read_json(file)
    if trait := foreign_trait(config) if isinstance(config, dict) else "no model_type":
        raise UserError(
            f"{file} has {trait}, so it describes neither MERT, MuQ nor plain HuBERT. Give a folder that does."
        )
    if config.get("mert_plugin_format", 0) > (FORMAT_VERSION if config.get("model_type") == "hubert" else OWN_FORMAT):
        raise UserError(f"{file} has a format newer than this release's. Upgrade mert_plugin.")
    audio: dict[str, Any] = read_json(extractor) if extractor.is_file() else {"do_normalize": False}
    weights = {name: t.float() if t.is_floating_point() else t for name, t in _read_weights(folder).items()}
    if muq.is_muq(config):
        encoder = muq.from_muq(file, weights, config, str(folder))
        encoder.task = dataclasses.replace(encoder.task, **audio_options(config, audio))
    elif config["model_type"] == lasr.MODEL_TYPE:
        encoder = lasr.from_lasr(folder, weights, config, audio)
    else:
        options, task = model_options(config), TaskOptions(labels=[], **audio_options(config, audio))
        if "encoder_options" in config:
            weights = {name.removeprefix(_BACKBONE): t for name, t in weights.items() if name.startswith(_BACKBONE)}
            weights |= {ours: weights.pop(stored) for ours, stored in OWN_NAMES.items() if stored in weights}
        else:
            weights = {re.sub(r"^(hubert|mert_model|mert)\.", "", name): tensor for name, tensor in weights.items()}
            weights = _renamed(weights, options, to_hubert=False)
        encoder = Checkpoint(str(folder), options, task, weights)
    if not (folder / HEADS).is_file():
        return encoder
    heads = read_checkpoint(folder / HEADS, str(folder))
    own = {name: tensor for name, tensor in encoder.weights.items() if name in heads.attachments["encoder_tensors"]}
    return dataclasses.replace(heads, weights=own | heads.weights)


def write_heads(checkpoint: Checkpoint, encoder_tensors: Collection[str], folder: Path) -> None:
    """Write `heads.pt`: the checkpoint without the encoder's tensors, which are in the other files."""
    weights = {name: tensor.clone() for name, tensor in checkpoint.weights.items() if name not in encoder_tensors}
    if lost := labels_without_teacher(checkpoint, files := teacher_files(checkpoint)):
        logger.warning("The teacher of %s was not found, so the export has heads but no teacher.", listed(lost, 3))
    extra = {"encoder_tensors": list(encoder_tensors), TEACHER_FILES: without_paths(files)}
    heads = dataclasses.replace(checkpoint.for_sharing(), weights=weights, attachments=extra)
    with open(folder / HEADS, "wb") as file:  # given a path, torch hides why a write failed
        torch.save(checkpoint_state(heads), file)


def model_options(config: dict[str, Any]) -> ModelOptions:
    """Read the encoder's options from a config.json that has no `foreign_trait`."""
    if muq.is_muq(config):
        return muq.model_options(config)
    if config["model_type"] == lasr.MODEL_TYPE:
        return lasr.model_options(config)
    if "encoder_options" in config:
        return ModelOptions.of(config["encoder_options"])
    given = {ours: config[theirs] for ours, theirs in _OPTIONS.items() if theirs in config}
    if all(key in config for key in _CONV_KEYS):
        given["conv_feature_layers"] = list(zip(*(config[key] for key in _CONV_KEYS)))
    given["extractor_mode"] = "layer_norm" if config.get("feat_extract_norm") == "layer" else "default"
    given |= config.get(OWN_MODEL_TYPE, {})
    return ModelOptions.of({**given, "audio_extract_type": config.get("audio_extract_type", "w2v_conv")})


def audio_options(config: dict[str, Any], extractor: dict[str, Any]) -> dict[str, Any]:
    """Read the options of `task` that say what audio the model takes."""
    rate_hz = extractor.get("sampling_rate") or config.get("sample_rate") or SAMPLE_RATE_HZ
    normalize = extractor.get("do_normalize", config.get("model_type") != lasr.MODEL_TYPE)
    return {"sample_rate": rate_hz, "normalize": config["normalize"] if "encoder_options" in config else normalize}


def _read_weights(folder: Path) -> dict[str, Tensor]:
    if (file := folder / "model.safetensors").is_file():
        try:
            return load_file(file)
        except SafetensorError as error:
            raise UserError(f"{file} is damaged ({error}). Download or export it again.") from None
    if (file := folder / "pytorch_model.bin").is_file():
        return dict(safe_load(file, str(file)))
    raise UserError(f"{folder} has neither model.safetensors nor pytorch_model.bin. Download or export it again.")
