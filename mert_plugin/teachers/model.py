"""The teacher `model`: residual clusters of one layer of a trained model, for a second stage or for distilling."""

import dataclasses

import numpy as np
import soxr
import torch
from torch import Tensor

from mert_plugin.config.model import WINDOW_SECONDS
from mert_plugin.core.errors import UserError
from mert_plugin.core.files import read_json, whole_file, write_json
from mert_plugin.encoders.audio_encoder import AudioEncoder, Extractor
from mert_plugin.encoders.checkpoints.format import EXTERNAL_MODEL, Checkpoint, checkpoint_state, read_checkpoint
from mert_plugin.encoders.loading import encoder_of, load_encoder, open_model, trained_encoder
from mert_plugin.teachers import register_teacher
from mert_plugin.teachers.base import Setup
from mert_plugin.teachers.clustering import ResidualTeacher


def clustered_layer(depth: int) -> int:
    """The layer that is clustered unless the user chooses one."""
    return round(2 * depth / 3)


@register_teacher("model")
class ModelTeacher(ResidualTeacher):
    """Clusters a trained model's states.

    To label later music alike, the corpus keeps a copy of a MERT encoder, or the name and identity of any other model.
    """

    FEATURE = "states"

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.codebooks = {f"model_{index}": 512 for index in range(4)}
        self._copy, self._record = self.corpus_folder() / "encoder.pt", self.corpus_folder() / EXTERNAL_MODEL
        self._encoder, self._layer = self._stored() if setup.model is None else self._adopt(setup.model)
        self._load_or_fit()

    def _stored(self) -> tuple[AudioEncoder, int]:
        """Return the encoder and the layer that labelled this corpus."""
        if self._copy.is_file():
            stored = read_checkpoint(self._copy)
            return encoder_of(stored), stored.attachments["layer"]
        if not self._record.is_file():
            raise UserError("The model teacher clusters a layer of a trained model. Name it: --teacher-model MODEL.")
        record, fix = read_json(self._record), "Give the original model with --teacher model --teacher-model MODEL."
        if "model" not in record:
            raise UserError(f"This corpus was labelled with a model whose path is not recorded. {fix}")
        try:
            encoder = load_encoder(record["model"])
        except UserError as error:
            raise UserError(f"This corpus was labelled with {record['model']}. {error} {fix}") from None
        if encoder.identity != record["identity"]:
            raise UserError(f"{record['model']} has changed since it labelled this corpus. {fix}")
        return encoder, record["layer"]

    def _stored_choice(self) -> tuple[str, int]:
        """Return the identity and the layer, without needing an external model where it used to be."""
        if self._record.is_file():
            record = read_json(self._record)
            return record["identity"], record["layer"]
        encoder, layer = self._stored()
        return encoder.identity, layer

    def _adopt(self, source: str) -> tuple[AudioEncoder, int]:
        encoder = trained_encoder(model := open_model(source))
        if not encoder.gives_frames:
            raise UserError(f"{source} gives one vector for a clip, but labels need frames. Choose another model.")
        depth, identity = encoder.depth, encoder.identity
        layer = clustered_layer(depth) if self.setup.layer is None else self.setup.layer
        if not -depth - 1 <= layer <= depth:
            raise UserError(f"{source} has layers 0 to {depth}. Choose --teacher-layer among them.")
        layer %= depth + 1
        if is_fitted := (self.corpus_folder() / "fitted.npz").is_file():
            stored_identity, stored_layer = self._stored_choice()
            if stored_identity != identity or (self.setup.layer is not None and stored_layer != layer):
                raise UserError(
                    f"This corpus was labelled with another model or layer than the one chosen from {source}. To "
                    f"relabel the whole corpus, remove {self.corpus_folder()}."
                )
            layer = stored_layer
        if not isinstance(model, Checkpoint):
            self._copy.unlink(missing_ok=True)  # from an attempt that stopped before it was fitted
            write_json(self._record, {"model": model.source, "identity": identity, "layer": layer})
        elif not is_fitted:
            self._record.unlink(missing_ok=True)
            kept = dataclasses.replace(model.for_sharing(), attachments={"layer": layer})
            with whole_file(self._copy) as out:
                torch.save(checkpoint_state(kept), out)
        return encoder, layer

    def _resampled(self, waveforms: Tensor) -> Tensor:
        rates_hz = self.setup.sample_rate_hz, self._encoder.sample_rate
        if rates_hz[0] == rates_hz[1]:
            return waveforms
        return torch.from_numpy(np.stack([soxr.resample(clip, *rates_hz) for clip in waveforms.cpu().numpy()]))

    @torch.no_grad()
    def _features(self, waveforms: Tensor) -> dict[str, Tensor]:
        """Return the encoder's states, taking the nearest encoder frame for each label."""
        framing, hop, pieces = self._encoder.framing, self.setup.hop_samples, []
        extractor = Extractor(self._encoder, [self._layer])
        count = -(-waveforms.shape[1] // (WINDOW_SECONDS * self.setup.sample_rate_hz))
        label_step = hop * framing.sample_rate_hz / self.setup.sample_rate_hz  # in the encoder's samples
        for piece in waveforms.split(hop * -(-self.setup.label_count(waveforms.shape[1]) // count), dim=1):
            audio = self._resampled(piece)
            padded = torch.nn.functional.pad(audio, (0, max(0, framing.window_samples - audio.shape[1])))
            states = torch.cat(extractor.encode(padded.unbind(), lambda _, own: own))
            times = label_step * torch.arange(self.setup.label_count(piece.shape[1]), device=states.device)
            nearest = ((times - framing.first_middle) / framing.hop_samples).round().long()
            pieces.append(states[:, nearest.clamp(0, states.shape[1] - 1)])
        return {self.FEATURE: torch.cat(pieces, dim=1)}
