"""Export a checkpoint, or an average of several, as a Hugging Face folder that appears only once it is verified."""

import dataclasses
import logging
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mert_plugin.config.model import differences
from mert_plugin.config.task import TaskOptions
from mert_plugin.core.errors import UserError, listed
from mert_plugin.core.outputs import Provenance, claimed
from mert_plugin.encoders import family_of
from mert_plugin.encoders.audio_encoder import AudioEncoder
from mert_plugin.encoders.checkpoints.format import LINEAGE, PROBE, TARGET, Checkpoint, lineage_of
from mert_plugin.encoders.checkpoints.huggingface import (
    HEADS,
    HuggingFaceFiles,
    as_hubert,
    as_own,
    write_heads,
)
from mert_plugin.encoders.loading import encoder_of, load_encoder, subclass_name
from mert_plugin.inference import migration
from mert_plugin.inference.export import remote_code
from mert_plugin.inference.export.model_card import CARD, SCORE_FILE, held_out_score, is_edited, model_card
from mert_plugin.inference.export.onnx_graph import ONNX_FILE, require_onnx, write_onnx
from mert_plugin.inference.export.remote_code import CODE_FILES
from mert_plugin.inference.results import run_identities
from mert_plugin.models.heads.tasks import ClassifierHead, TaskHead, head_of

logger = logging.getLogger(__name__)

_TOLERANCE = 1e-4
_LEAST_SIMILARITY = 0.1  # of the matrices of two models that can be merged; for different seeds it is about 0
_FILES = ("config.json", "model.safetensors", "preprocessor_config.json", HEADS, SCORE_FILE, *CODE_FILES)


@contextmanager
def _export_folder(checkpoint: Checkpoint, folder: Path, has_heads: bool) -> Iterator[Path]:
    """Yield a staging folder. On success, its files replace any earlier export of the same run."""
    if Path(checkpoint.source).resolve() == folder.resolve():
        raise UserError(f"{folder} is the model to be exported, and would be overwritten. Give another OUT_DIR.")
    record = Provenance(subjects={"another model": run_identities(checkpoint, folder)})
    with claimed(folder, "export", lambda old: migration.export_record(old, _FILES, checkpoint, has_heads)) as output:
        if output.earlier is None and not output.is_empty():
            raise output.refusal("holds something other than an earlier export")
        output.require_same(record)
        output.require_own(_FILES)
        if output.earlier and not is_edited(folder / CARD):  # a card has a checksum of its own
            output.earlier.files.update(output.as_found([CARD]))
        yield output.staged
        output.publish(record)


class Differences(NamedTuple):
    """The largest relative difference between the checkpoint's output and that of each form of its export."""

    folder: float
    onnx: float | None


def export(checkpoint: Checkpoint, folder: Path, with_heads: bool = False, with_onnx: bool = False) -> Differences:
    """Write the Hugging Face folder with its model card, and an ONNX graph in it if `with_onnx`."""
    if with_onnx:
        require_onnx()
    head = head_of(checkpoint)
    if with_heads and head is None and not checkpoint.label_sets:
        raise UserError(f"{checkpoint.source} has no heads. Leave out --with-heads, or export the run itself.")
    rate_hz = checkpoint.task.sample_rate
    # the extractor's epsilon differs from ours, which matters for quiet audio
    level = 1.0 if checkpoint.task.normalize else 0.1
    waveform = level * torch.randn(1, 2 * rate_hz, generator=torch.Generator().manual_seed(0))
    with _export_folder(checkpoint, folder, with_heads or head is not None) as staged:
        with torch.no_grad():
            encoder = encoder_of(dataclasses.replace(checkpoint, config={}))  # without any subclass
            whole = encoder_of(checkpoint) if subclass_name(checkpoint) else encoder
            states, alone = whole(waveform), dataclasses.replace(checkpoint, weights=encoder.state_dict())
            _write_model(alone, checkpoint, head if isinstance(head, ClassifierHead) else None, staged)
            differences = [_difference(load_encoder(staged)(waveform).last_hidden_state, states.last_hidden_state)]
            if remote_code.is_built_in(family_of(checkpoint.model, rate_hz)):
                output = _through_transformers(staged, waveform, rate_hz, isinstance(head, ClassifierHead))
                if isinstance(head, ClassifierHead):
                    pooled = torch.stack(states.layers, dim=1).mean(dim=2)
                    differences.append(_difference(output.logits, head.values(pooled)))
                else:
                    differences.append(_difference(output.last_hidden_state, states.last_hidden_state))
            if with_heads or head is not None:
                write_heads(checkpoint, alone.weights, staged)
        difference = float(torch.stack(differences).max())
        if difference > _TOLERANCE and (name := subclass_name(checkpoint)):
            raise UserError(
                f"The model {name} changes what the encoder computes, which an export cannot represent. Share "
                f"{checkpoint.source} with your user_dir, or implement the change as an encoder family."
            )
        if not difference <= _TOLERANCE:
            raise UserError(
                f"The export's output differs from that of {checkpoint.source} by {difference:.1e}, so nothing was "
                "written. Check that its weights are finite, or try another version of transformers."
            )
        onnx_difference = _checked_onnx(encoder, head, staged / ONNX_FILE) if with_onnx else None
        if not with_onnx and (folder / ONNX_FILE).exists():
            logger.warning(
                "%s belongs to the export that is being replaced. For a new one, add --onnx.", folder / ONNX_FILE
            )
        if score := None if head is None else held_out_score(checkpoint):
            score.write(staged)
        elif head is not None and PROBE not in checkpoint.task_state:
            logger.warning(
                "No held-out score was found for these weights, so the model card has none. To add it, run the same "
                "`mert finetune` command again, and export that run's last checkpoint."
            )
        shutil.copymode(staged / "config.json", staged / "model.safetensors")  # safetensors makes its file private
        if is_edited(folder / CARD):
            logger.warning("%s has been edited, so it is kept. Check that it fits the new weights.", folder / CARD)
        else:
            (staged / CARD).write_text(model_card(checkpoint, with_heads, with_onnx, score), encoding="utf-8")
    return Differences(difference, onnx_difference)


def _checked_onnx(encoder: AudioEncoder, head: TaskHead | None, file: Path) -> float:
    difference = float(torch.stack([_difference(*pair) for pair in write_onnx(encoder, head, file)]).max())
    if not difference <= _TOLERANCE:
        raise UserError(
            f"The ONNX graph's output differs from torch's by {difference:.1e}, so nothing was written. Leave out "
            "--onnx, or try another version of onnxruntime."
        )
    return difference


def _difference(output: Tensor, expected: Tensor) -> Tensor:
    if output.shape != expected.shape:
        return torch.tensor(torch.inf)
    return (output - expected).abs().max() / expected.abs().max().clamp(min=1e-12)


def _write_model(encoder: Checkpoint, whole: Checkpoint, head: ClassifierHead | None, folder: Path) -> None:
    """Write MERT as a stock `HubertModel`, and any other built-in encoder with its code."""
    family = family_of(encoder.model, encoder.task.sample_rate)
    if not family.has_mask_embedding:
        encoder = dataclasses.replace(encoder, weights={k: v for k, v in encoder.weights.items() if k != "mask_emb"})
    layout = as_hubert(encoder) if family.is_hubert else as_own(encoder, whole, family.weight_options)
    if head is not None:
        layout = _with_classifier(layout, head, family.is_hubert)
    if remote_code.is_built_in(family) and not family.is_hubert:
        layout = remote_code.write_code(folder, family, layout, head is not None)
    layout.write(folder)


def _with_classifier(layout: HuggingFaceFiles, head: ClassifierHead, is_hubert: bool) -> HuggingFaceFiles:
    """`HubertForSequenceClassification` also has a projector, which becomes the identity."""
    plain, width, target = head.plain_weights(), layout.config["hidden_size"], head.target
    weights = {"classifier.weight": plain["weight"], "classifier.bias": plain["bias"]}
    problems = {"tags": "multi_label_classification", "regression": "regression"}
    config = layout.config | {
        "problem_type": problems.get(target.kind, "single_label_classification"),
        "id2label": dict(enumerate(target.outputs)),
        "label2id": {name: index for index, name in enumerate(target.outputs)},
    }
    if is_hubert:
        weights |= {f"hubert.{name}": tensor for name, tensor in layout.weights.items()} | {
            "layer_weights": plain["layer_weights"],
            "projector.weight": torch.eye(width),
            "projector.bias": torch.zeros(width),
        }
        config |= {
            "architectures": ["HubertForSequenceClassification"],
            "use_weighted_layer_sum": True,
            "classifier_proj_size": width,
        }
    else:
        weights |= layout.weights | {"layer_weights.weight": plain["layer_weights"][:, None]}
    return layout._replace(weights=weights, config=config)


def _through_transformers(folder: Path, waveform: Tensor, rate_hz: int, is_classifier: bool) -> Any:
    """Run the export in transformers, and return the output. Any code in the folder is what was just written."""
    try:
        import transformers
    except ImportError:
        raise UserError("The export is checked with transformers, which is missing. Install it.") from None
    transformers.logging.disable_progress_bar()
    auto_class = transformers.AutoModelForAudioClassification if is_classifier else transformers.AutoModel
    newer = f"transformers {transformers.__version__} does not {{}}. Try a newer version."
    try:
        model, loading = auto_class.from_pretrained(folder, output_loading_info=True, trust_remote_code=True)
        extractor = transformers.AutoFeatureExtractor.from_pretrained(folder, trust_remote_code=True)
    except (ValueError, AttributeError) as error:
        raise UserError(newer.format(f"know this model ({str(error).splitlines()[0][:120]})")) from None
    if wrong := [*loading["missing_keys"], *loading["unexpected_keys"]]:
        raise UserError(newer.format(f"match {listed(wrong)}"))
    inputs = extractor(list(waveform.numpy()), sampling_rate=rate_hz, return_tensors="pt")
    return model.eval()(**inputs)


def _similarity(one: dict[str, Tensor], other: dict[str, Tensor]) -> float:
    names = (name for name, tensor in one.items() if name.startswith("encoder.layers.") and tensor.ndim == 2)
    return float(torch.stack([torch.cosine_similarity(one[n].flatten(), other[n].flatten(), 0) for n in names]).mean())


def _require_same_encoder(first: Checkpoint, other: Checkpoint) -> None:
    changes = differences(first.model, other.model, family_of(first.model, first.task.sample_rate).weight_options)
    if (first.task.sample_rate, first.task.normalize) != (other.task.sample_rate, other.task.normalize):
        changes.append("they differ in the sample rate or the normalisation of their input")
    if changes:
        raise UserError(
            f"{other.source} does not fit {first.source}: {'; '.join(changes)}. Merge models of one parent."
        )
    if subclass_name(other) or TARGET in other.task_state:
        raise UserError(f"{other.source} has parts that an average would lose. Merge pretrained encoders.")


def merged(models: Sequence[Checkpoint], shares: Sequence[float]) -> Checkpoint:
    """Average the encoders, with their batch statistics. `shares` sum to 1."""
    first = models[0]
    for model in models:
        _require_same_encoder(first, model)
    origin = encoder_of(first).state_dict()
    weights = {name: shares[0] * t if t.is_floating_point() else t for name, t in origin.items()}
    for model, share in zip(models[1:], shares[1:]):
        own = encoder_of(model).state_dict()
        if own.keys() != origin.keys() or not _similarity(origin, own) >= _LEAST_SIMILARITY:
            raise UserError(
                f"{model.source} and {first.source} share no parent, so their average would be useless. Merge models "
                "that were continued from one, with --init-from."
            )
        for name in (name for name, tensor in own.items() if tensor.is_floating_point()):
            weights[name] += share * own[name]
    task = TaskOptions(labels=[], sample_rate=first.task.sample_rate, normalize=first.task.normalize)
    source = " + ".join(model.source for model in models)
    return Checkpoint(source, first.model, task, weights, attachments={LINEAGE: lineage_of(*models)})
