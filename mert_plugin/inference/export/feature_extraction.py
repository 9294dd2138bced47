"""The feature extractor of an export, for transformers. `remote_code` copies it into the export."""

from typing import Any

import numpy as np
import torch
from transformers import BatchFeature, SequenceFeatureExtractor


class Waveforms(BatchFeature):
    """Its `to` moves the audio but keeps it in float32: half precision would add noise that the spectrum shows."""

    def to(self, *arguments: Any, **keywords: Any) -> "Waveforms":
        exact = self["input_values"]
        super().to(*arguments, **keywords)
        if isinstance(exact, torch.Tensor):
            self["input_values"] = exact.to(self["input_values"].device)
        return self


class MertFeatureExtractor(SequenceFeatureExtractor):
    """Checks mono clips and pads them into a batch. The model itself normalises them and computes any spectrum."""

    model_input_names = ["input_values", "attention_mask"]  # noqa: RUF012

    def __call__(
        self, raw_speech: Any, sampling_rate: int | None = None, padding: bool | str = True, **options: Any
    ) -> Waveforms:
        """Take one clip [samples], or several: a list, or [batch, samples]. `options` are those of `pad`."""
        if sampling_rate is None:
            raise ValueError(f"Give the audio's sampling_rate. This model takes {self.sampling_rate} Hz.")
        if sampling_rate != self.sampling_rate:
            raise ValueError(f"Resample the audio from {sampling_rate} Hz to {self.sampling_rate} Hz.")
        given = raw_speech if len(raw_speech) and np.ndim(raw_speech[0]) else [raw_speech]
        clips = [clip.numpy(force=True) if isinstance(clip, torch.Tensor) else np.asarray(clip) for clip in given]
        if any(clip.ndim != 1 for clip in clips) or len(clips) > max(8, *map(len, clips)):
            raise ValueError("Give mono clips, each of the shape [samples]. Average the channels of stereo audio.")
        if not all(clip.dtype.kind == "f" and np.isfinite(clip).all() for clip in clips):
            raise ValueError("Give finite floating-point samples, with full scale at 1.")
        batch = {"input_values": [clip.astype(np.float32) for clip in clips]}
        return Waveforms(self.pad(batch, padding, **options | {"return_attention_mask": True}).data)
