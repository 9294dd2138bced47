"""Which options of the original MERT and of fairseq work here. Each is honoured, has no effect, or is fixed.

A fixed option is accepted at one value and rejected at any other, so that none is silently ignored.
"""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from types import UnionType
from typing import Any

from mert_plugin.config.fields import Options, parse_list
from mert_plugin.config.model import ModelOptions
from mert_plugin.config.sections import FAIRSEQ_SECTIONS, CriterionOptions
from mert_plugin.config.task import CLASSIFIER, FINETUNING_TASK, SUPERVISED, TASK_NAME, TaskOptions
from mert_plugin.core.errors import UserError, suggestion

OPTION_CLASSES: tuple[type[Options], ...] = (TaskOptions, ModelOptions, CriterionOptions)
_SECTIONS: tuple[type[Options], ...] = (*OPTION_CLASSES, *FAIRSEQ_SECTIONS)
HEADS_PREFIX = "model.heads."

# The options of fairseq's Adam that take effect, with their help.
ADAM_OPTIONS = {
    "adam_betas": "the decay rates of Adam's first and second moments",
    "adam_eps": "the term that Adam adds to its denominator",
    "weight_decay": "the decoupled weight decay, as in AdamW",
    "lr": "a copy of `optimization.lr`; set that one",
}

# fmt: off
HONOURED: dict[str, list[str]] = {
    **{cls.SECTION: [field.name for field in dataclasses.fields(cls)] for cls in _SECTIONS},
    "optimizer": list(ADAM_OPTIONS),
}

NO_EFFECT: dict[str, dict[str, str]] = {
    "model": {
        "dropout_features": "the original MERT does not use it either",
        "attention_relax": "it only shifts the softmax's input, and attention accumulates in fp32 here",
    },
    "common": {
        "no_progress_bar": "progress is always printed as lines",
        "reset_logging": "logging is always set up afresh",
        "plasma_path": "only `common.use_plasma_view` would read it",
    },
    "distributed_training": {
        "find_unused_parameters": "unused parameters are always handled",
        "device_id": "the device comes from the variable `LOCAL_RANK`",
        "distributed_num_procs": "it follows from the world size",
        "distributed_no_spawn": "the processes that torchrun starts never spawn others",
        "fp16": "it is fairseq's copy of `common.fp16`",
        "memory_efficient_fp16": "it is fairseq's copy of `common.memory_efficient_fp16`",
    },
    "dataset": {
        "skip_invalid_size_inputs_valid_test": "long clips are cropped",
        "ignore_unused_valid_subsets": "only the splits in `dataset.valid_subset` are read",
    },
    "checkpoint": {"load_checkpoint_on_all_dp_ranks": "every rank always loads the checkpoint"},
    "ema": {"ema_fp32": "the average is always in fp32"},
    "optimizer": {"use_old_adam": "the fused Adam has the same update rule"},
}

FIXED: dict[str, dict[str, Any]] = {
    "task": {
        "fine_tuning": False, "enable_padding": False, "single_target": False,
        "store_labels": False, "augmentation_effects": "[]", "augmentation_probs": "[]",
        "inbatch_noise_augment_len_range": "[8000, 24000]", "inbatch_noise_augment_number_range": "[1, 3]",
        "inbatch_noise_augment_volume": 1.0,
        "cqt_loss_bin_dataloader": -1,
    },
    "model": {
        "activation_fn": "gelu", "layer_type": "transformer", "music_conv_nmel": 80, "music_conv_hoplen": 40,
        "target_glu": False, "pos_conv_depth": 1, "mask_selection": "static", "mask_other": 0.0,
        "no_mask_overlap": False, "mask_min_space": 1, "mask_replace": 0.0, "mask_replace_type": "in_sample",
        "mask_origin": 0.0, "mask_channel_length": 10, "mask_channel_prob": 0.0, "mask_channel_selection": "static",
        "mask_channel_other": 0.0, "no_mask_channel_overlap": False, "mask_channel_min_space": 1,
        "latent_temp": "[2.0, 0.5, 0.999995]", "required_seq_len_multiple": 2,
        "attn_type": "", "pos_enc_type": "abs", "fp16": False, "learnable_temp": False,
        "learnable_temp_init": 0.1, "learnable_temp_max": 100.0, "chunk_nce_cal": -1, "pretrained_weights": "",
        "subln": False, "emb_grad_mult": 1.0, "do_cnn_feat_stable_layernorm": False, "wav_normalize": False,
    },
    "criterion": {"log_keys": "[]"},
    "common": {
        "aim_repo": None, "aim_run_hash": None, "azureml_logging": False, "tpu": False,
        "fp16_no_flatten_grads": False, "on_cpu_convert_precision": False, "amp_batch_retries": 2,
        "amp_init_scale": 128, "amp_scale_window": None, "all_gather_list_size": 16384, "model_parallel_size": 1,
        "quantization_config_path": None, "profile": False, "suppress_crashes": False, "use_plasma_view": False,
    },
    "distributed_training": {
        "distributed_port": -1, "ddp_comm_hook": "none",
        "fix_batches_to_gpus": False, "gradient_as_bucket_view": False, "fast_stat_sync": False,
        "broadcast_buffers": False, "slowmo_momentum": None,
        "slowmo_base_algorithm": "localsgd", "localsgd_frequency": 3, "pipeline_model_parallel": False,
        "pipeline_balance": None, "pipeline_devices": None, "pipeline_chunks": 0, "pipeline_encoder_balance": None,
        "pipeline_encoder_devices": None, "pipeline_decoder_balance": None, "pipeline_decoder_devices": None,
        "pipeline_checkpoint": "never", "tpu": False, "no_reshard_after_forward": False,
        "fp32_reduce_scatter": False, "cpu_offload": False, "use_sharded_state": False,
        "not_fsdp_flatten_parameters": False,
    },
    "dataset": {
        "required_seq_len_multiple": 1, "dataset_impl": None, "combine_valid_subsets": None, "curriculum": 0,
        "gen_subset": "test", "num_shards": 1, "shard_id": 0, "grouped_shuffling": False,
        "update_epoch_batch_itr": False, "update_ordered_indices_seed": False,
    },
    "optimization": {"sentence_avg": False, "use_bmuf": False, "skip_remainder_batch": False},
    "checkpoint": {
        "reset_dataloader": False, "reset_lr_scheduler": False, "reset_meters": False, "reset_optimizer": False,
        "optimizer_overrides": "{}", "keep_interval_updates_pattern": -1, "keep_last_epochs": -1,
        "no_last_checkpoints": False, "checkpoint_suffix": "",
        "checkpoint_shard_count": 1, "write_checkpoints_asynchronously": False, "model_parallel_size": 1,
    },
    "optimizer": {"fp16_adam_stats": False, "tpu": False},
    "ema": {"ema_seed_model": None},
}
# fmt: on

# The classes whose options are listed here. Those of any other are checked against its dataclass, when the run starts.
NAMES = {
    "task": (TASK_NAME, FINETUNING_TASK),
    "model": ("mert", CLASSIFIER),
    "criterion": ("mert", "hubert", SUPERVISED),
    "optimizer": ("adam", "mert_adam"),
}

# Sections that fairseq reads itself, or that no training reads.
OTHER_SECTIONS = (
    *("lr_scheduler", "hydra", "job_logging_cfg", "bmuf", "common_eval", "generation", "eval_lm", "interactive"),
    *("scoring", "bpe", "tokenizer", "_name"),
)

_FIXES = {
    "distributed_training": "Start several nodes with `python -m mert_plugin.launch`.",
    "checkpoint": "For weights without the rest of a checkpoint, set checkpoint.finetune_from_model.",
    "task.fine_tuning": "This task only pretrains. To continue from a model, set checkpoint.finetune_from_model; "
    "to score it on labels, use `mert evaluate`; to fine-tune it, use `mert finetune`.",
}


def known_options(section: str) -> list[str]:
    return ["_name", *HONOURED.get(section, []), *NO_EFFECT.get(section, {}), *FIXED.get(section, {})]


def own_user_dir(config: Mapping[str, Any]) -> str | None:
    """Return `common.user_dir`, unless it names this plugin, as a config ported from the original MERT does."""
    folder = (config.get("common") or {}).get("user_dir")
    return str(folder) if folder and Path(str(folder)).name != "mert_plugin" else None


def open_sections(config: Mapping[str, Any]) -> list[str]:
    """List the sections that name a class whose options only fairseq's registry knows."""
    names = {section: (config.get(section) or {}).get("_name") for section in NAMES}
    return [section for section, name in names.items() if name is not None and name not in NAMES[section]]


def refuse_unknown(key: str, config: Mapping[str, Any]) -> None:
    """Reject a dotted key that is not an option of a run with `config`."""
    section, _, name = key.partition(".")
    if section in open_sections(config) or key.startswith(HEADS_PREFIX):  # the classes check their own
        return
    if section in OTHER_SECTIONS or (section in (*HONOURED, *FIXED) and (not name or name in known_options(section))):
        return
    every = [f"{section}.{name}" for section in (*HONOURED, *FIXED) for name in known_options(section)]
    exact = [option for option in every if option.endswith("." + key.rpartition(".")[2])]
    raise UserError(f"{key} is not an option.{f' Did you mean {exact[0]}?' if exact else suggestion(key, every)}")


def refuse_unsupported(config: Mapping[str, Any], only: Mapping[str, tuple[str, ...]] | None = None) -> None:
    """Reject every fixed option that has another value. `only` limits the check to some options."""
    refused = []
    for section, fixed in FIXED.items():
        given = config.get(section) or {}
        for name, wanted in fixed.items():
            if name in given and (only is None or name in only.get(section, ())) and not _same(given[name], wanted):
                refused.append(
                    f"{section}.{name}={given[name]} is not supported: remove it, or set it to {wanted!r}. "
                    + _FIXES.get(f"{section}.{name}", _FIXES.get(section, ""))
                )
    for section in open_sections(config) if only is None and not own_user_dir(config) else ():
        if section != "optimizer":  # fairseq has several
            refused.append(
                f"{section}._name={config[section]['_name']} is not supported: set it to {NAMES[section][0]}, or name "
                "the folder that registers it in common.user_dir."
            )
    if refused:
        raise UserError("\n".join(line.strip() for line in refused))


def _same(given: Any, wanted: Any) -> bool:
    if isinstance(wanted, str) and wanted.startswith("["):
        try:
            return parse_list("", given) == parse_list("", wanted)
        except UserError:
            return False
    return bool(given == wanted)


def schema(options: type[Options], base: type) -> type:
    """The dataclass that fairseq registers for a section: `options` plus the names that are only accepted."""
    section = options.SECTION
    fields: list[Any] = [
        (
            field.name,
            Any if isinstance(field.type, UnionType) else field.type,
            dataclasses.field(default=field.default, metadata=field.metadata),
        )
        for field in dataclasses.fields(options)
    ]
    accepted = {**dict.fromkeys(NO_EFFECT.get(section, {})), **FIXED[section]}
    fields += [(name, Any, dataclasses.field(default=value)) for name, value in accepted.items()]
    return dataclasses.make_dataclass(f"Mert{section.title()}Config", fields, bases=(base,))
