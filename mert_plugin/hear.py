"""The HEAR API. HEAR does not allow 24 kHz, so audio comes at 48 kHz and is resampled here."""

import soxr
import torch
from torch import Tensor

from mert_plugin.config.model import WINDOW_SECONDS
from mert_plugin.encoders.loading import best_device
from mert_plugin.harnesses import XaresEncoder


class HearModel(XaresEncoder):
    sample_rate = 48_000

    def __init__(self, checkpoint: str | None = None, layer: int | None = None) -> None:
        super().__init__(checkpoint, layer)
        self.scene_embedding_size = self.timestamp_embedding_size = self.output_dim


def load_model(model_file_path: str = "", layer: int | None = None) -> HearModel:
    return HearModel(model_file_path, layer).to(best_device())


def get_timestamp_embeddings(audio: Tensor, model: HearModel) -> tuple[Tensor, Tensor]:
    """Return embeddings [sounds, frames, width] and each frame's centre in ms, [sounds, frames]."""
    clips = [soxr.resample(clip, model.sample_rate, model.sampling_rate) for clip in audio.float().cpu().numpy()]
    embeddings, framing = model(torch.stack(list(map(torch.from_numpy, clips)))), model.model.framing
    frames = torch.arange(embeddings.shape[1], dtype=torch.float64)
    if model.model.gives_frames:
        middles = frames * framing.hop_samples + framing.first_middle
    else:  # one vector for each window, of which the last ends with the clip
        window = min(WINDOW_SECONDS * framing.sample_rate_hz, len(clips[0]))
        middles = (frames * window).clamp(max=len(clips[0]) - window) + window / 2
    times_ms = (1000 * middles / framing.sample_rate_hz).float().repeat(len(audio), 1)
    return embeddings.to(audio.device), times_ms.to(audio.device)


def get_scene_embeddings(audio: Tensor, model: HearModel) -> Tensor:
    """Map audio [sounds, samples] to its mean embedding [sounds, width]."""
    return get_timestamp_embeddings(audio, model)[0].mean(dim=1)
