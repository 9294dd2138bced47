"""The names in a checkpoint file, and the migrations from earlier releases and from the original MERT."""

from collections.abc import Mapping
from typing import Any, TypeVar

from torch import Tensor

from mert_plugin.config.model import ModelOptions

# The names in a checkpoint file. They are fairseq's and the original MERT's, so that their tools can read it.

T = TypeVar("T")
RunState = dict[str, dict[str, Any]]  # the state of each part of a run, by the part's name

# Prefixes of tensor names in the model and in the file. Other tensors have the same name in both.
_PRETRAINING = {
    "loss_heads.labels.embeddings": "label_embs_concat",
    "loss_heads.labels.projection.": "final_proj.",
    "loss_heads.labels.projections.": "final_projs.",
    "loss_heads.labels.teachers.": "teachers.",
    "loss_heads.cqt.linear.": "encoder_cqt_model.fc.",
    "loss_heads.chroma.linear.": "encoder_cqt_model.chroma.",
    "loss_heads.register.linear.": "encoder_cqt_model.register.",
    "loss_heads.mel.linear.": "encoder_mel_model.fc.",
}
_FINE_TUNING = {"loss_heads.classifier.": "head."}

# Where `extra_state` keeps a part's whole state, or single entries of it. All else goes under `parts`.
_WHOLE_PARTS = {"progress": "train_iterator", "precision": "loss_scaler", "merging": "merging", "average": "ema"}
_ENTRIES = {
    ("clock", "seconds"): "previous_training_time",
    ("learning_rate", "head_updates"): "head_updates",
    ("optimizer", "groups"): "optimizer_groups",
    ("ranking", "best"): "best",
    ("ranking", "patience"): "patience",
    ("ranking", "last"): "val_loss",
}


def renamed(named: Mapping[str, T], is_fine_tuned: bool, for_file: bool) -> dict[str, T]:
    """Rename keys from the model's tensor names to the file's if `for_file`, and the other way otherwise."""
    pairs = [pair if for_file else pair[::-1] for pair in (_FINE_TUNING if is_fine_tuned else _PRETRAINING).items()]

    def new_name(name: str) -> str:
        return next((new + name.removeprefix(old) for old, new in pairs if name.startswith(old)), name)

    return {new_name(name): value for name, value in named.items()}


def rename_for_model(state_dict: dict[str, T], is_fine_tuned: bool) -> None:
    """Rename stored keys to the model's names in place, as fairseq's `upgrade_state_dict` does."""
    weights = renamed(state_dict, is_fine_tuned, for_file=False)
    state_dict.clear()
    state_dict.update(weights)


def as_extra_state(run_state: RunState) -> dict[str, Any]:
    extra = {_WHOLE_PARTS[part]: state for part, state in run_state.items() if part in _WHOLE_PARTS}
    for part in run_state.keys() - _WHOLE_PARTS.keys():
        for key, value in run_state[part].items():
            if (part, key) in _ENTRIES:
                extra[_ENTRIES[part, key]] = value
            else:
                extra.setdefault("parts", {}).setdefault(part, {})[key] = value
    return dict(sorted(extra.items()))


def from_extra_state(extra_state: Mapping[str, Any]) -> tuple[RunState, dict[str, Any]]:
    """Split `extra_state` into the run state and the remaining entries."""
    rest = dict(extra_state)
    run_state = {part: dict(state) for part, state in rest.pop("parts", {}).items()}
    run_state |= {part: dict(rest.pop(key) or {}) for part, key in _WHOLE_PARTS.items() if key in rest}
    for (part, key), name in _ENTRIES.items():
        if name in rest:
            run_state.setdefault(part, {})[key] = rest.pop(name)
    return run_state, rest


# Migrations that open checkpoints from earlier releases and from the original MERT.

# Original MERT options that change what the encoder computes. Weights trained with them cannot be loaded.
ENCODER_CHANGES = (
    *("activation_fn", "layer_type", "pos_conv_depth", "subln"),
    *("do_cnn_feat_stable_layernorm", "wav_normalize"),
)


def without_kernels(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Drop the CQT kernels that the original MERT saves among its weights."""
    return {name: tensor for name, tensor in weights.items() if ".spec_layer." not in name}


def adam_by_name(stored: Any, weights: dict[str, Tensor]) -> dict[str, dict[str, Any]] | None:
    """Return Adam's state by parameter name, or None if it is not stored for each parameter. fairseq's fp16 training
    stores one flat vector instead.
    """
    if not isinstance(stored, dict) or len(stored.get("param_groups", ())) != 1:
        return None
    numbers = stored["param_groups"][0]["params"]
    if len(numbers) != len(weights):
        return None
    by_name = {}
    for number, (name, weight) in zip(numbers, weights.items()):
        if state := stored["state"].get(number):
            moments = {key: state.get(key) for key in ("exp_avg", "exp_avg_sq")}
            if "step" not in state or any(m is None or m.shape != weight.shape for m in moments.values()):
                return None
            by_name[name] = {"step": int(state["step"]), **moments}
    return by_name


def untrained_heads(options: ModelOptions, weights: Mapping[str, Tensor]) -> dict[str, str]:
    """Return the heads that a run enabled but never trained, each with its option.

    Earlier releases built the chroma and register heads only if the CQT head was enabled.
    """
    switches = {"chroma": "audio_chroma_loss", "register": "audio_register_loss"}
    lacking = (head for head in switches if f"loss_heads.{head}.linear.weight" not in weights)
    return {} if options.audio_cqt_loss_m else {head: switches[head] for head in lacking}


def complete_run_state(run_state: RunState) -> None:
    """Make a CPU run that predates batch merging resume without merging, so that it stays bit-exact."""
    run_state.setdefault("merging", {"count": 1, "asked": "auto", "device": "cpu"})
