"""A checkpoint to a Hugging Face folder, which appears only once its outputs have been compared."""

import dataclasses
import logging
import shutil
from pathlib import Path

import torch
from torch import Tensor

from mert_plugin.checkpoints.format import Checkpoint
from mert_plugin.checkpoints.huggingface import write_folder
from mert_plugin.data.batches import normalised
from mert_plugin.downstream.model import encoder_of, load_encoder, subclass_name
from mert_plugin.downstream.model_card import CARD, is_edited, model_card
from mert_plugin.errors import UserError, listed
from mert_plugin.files import partial_name, read_json

logger = logging.getLogger(__name__)

TOLERANCE = 1e-4


def export(checkpoint: Checkpoint, folder: Path) -> float:
    """Returns the largest difference from the checkpoint's output, as a share of that output's scale."""
    config = folder / "config.json"
    is_ours = config.is_file() and "mert_plugin_format" in read_json(config)
    if folder.exists() and not is_ours and (not folder.is_dir() or any(folder.iterdir())):
        raise UserError(f"{folder} holds something other than an earlier export. Give a new or an empty folder.")
    rate_hz = checkpoint.task.sample_rate
    waveform = 0.1 * torch.randn(1, 2 * rate_hz, generator=torch.Generator().manual_seed(0))
    staged = partial_name(folder)
    staged.mkdir(parents=True)
    try:
        with torch.no_grad():
            encoder = encoder_of(dataclasses.replace(checkpoint, config={}))  # without any subclass
            whole = encoder_of(checkpoint) if subclass_name(checkpoint) else encoder
            expected, is_hubert = whole(waveform).last_hidden_state, encoder.family.beyond_hubert is None
            write_folder(dataclasses.replace(checkpoint, weights=encoder.state_dict()), staged, is_hubert)
            outputs = [load_encoder(staged)(waveform).last_hidden_state]
            if is_hubert:
                outputs.append(
                    _through_transformers(staged, normalised(waveform) if checkpoint.task.normalize else waveform)
                )
        difference = float((torch.stack(outputs) - expected).abs().max() / expected.abs().max())
        if difference > TOLERANCE and (name := subclass_name(checkpoint)):
            raise UserError(
                f"The model {name} changes what the encoder computes, which an export cannot hold. Share "
                f"{checkpoint.source} with your user_dir; or make the change an encoder family."
            )
        if not difference <= TOLERANCE:
            raise UserError(
                f"The export of {checkpoint.source} differs from it by {difference:.1e}, so nothing was written. "
                "Check that its weights are finite, or try another version of transformers."
            )
        shutil.copymode(staged / "config.json", staged / "model.safetensors")  # safetensors makes its file private
        if is_edited(folder / CARD):
            logger.warning("%s has been edited, so it is kept. Check that it fits the new weights.", folder / CARD)
        else:
            (staged / CARD).write_text(model_card(checkpoint), encoding="utf-8")
        folder.mkdir(exist_ok=True)
        for file in list(staged.iterdir()):
            shutil.move(file, folder / file.name)
    finally:
        shutil.rmtree(staged, ignore_errors=True)
    return difference


def _through_transformers(folder: Path, waveform: Tensor) -> Tensor:
    try:
        import transformers
    except ImportError:
        raise UserError("The export is checked with transformers, which is missing. Install it.") from None
    transformers.logging.disable_progress_bar()
    model, loading = transformers.AutoModel.from_pretrained(folder, output_loading_info=True)
    if wrong := [*loading["missing_keys"], *loading["unexpected_keys"]]:
        raise UserError(f"transformers {transformers.__version__} does not match {listed(wrong)}. Try a newer version.")
    return model.eval()(waveform).last_hidden_state
