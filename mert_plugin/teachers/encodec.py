"""EnCodec's codes at 6 kbit/s, through transformers."""

import hashlib
import os

import torch
from torch import Tensor

from mert_plugin.core.errors import UserError
from mert_plugin.core.files import read_json, write_json
from mert_plugin.teachers import register_teacher
from mert_plugin.teachers.base import Setup, Teacher

DEFAULT_MODEL = "facebook/encodec_24khz"
BANDWIDTH_KBPS = 6.0
_WITHOUT_DOWNLOAD = "The teachers melrvq and kmeans need no download."


@register_teacher("encodec")
class EncodecTeacher(Teacher):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        folder = self.corpus_folder()
        try:
            from transformers import EncodecModel
        except ImportError:
            raise UserError(f"The encodec teacher needs transformers: install it. {_WITHOUT_DOWNLOAD}") from None
        record = folder / "model.json"
        stored = read_json(record) if record.is_file() else {}
        model = setup.model or stored.get("model", DEFAULT_MODEL)
        model = os.path.abspath(model) if os.path.isdir(model) else model
        try:
            codec, loading = EncodecModel.from_pretrained(model, output_loading_info=True)
        except Exception as error:  # the hub's client passes on the errors of whichever HTTP library it uses
            raise UserError(
                f"Cannot download or read the EnCodec model {model} ({type(error).__name__}). "
                f"Give a folder that holds it with --teacher-model. {_WITHOUT_DOWNLOAD}"
            ) from None
        config = codec.config
        fits = (config.sampling_rate, config.audio_channels, config.frame_rate) == (
            setup.sample_rate_hz,
            1,
            setup.rate_hz,
        )
        if loading["missing_keys"] or not fits or config.chunk_length or BANDWIDTH_KBPS not in config.target_bandwidths:
            raise UserError(
                f"{model} is not a complete 24 kHz mono EnCodec with 75 frames a second, like {DEFAULT_MODEL}."
            )
        sets = codec.quantizer.get_num_quantizers_for_bandwidth(BANDWIDTH_KBPS)
        self.codebooks = {f"encodec_{index}": config.codebook_size for index in range(sets)}
        books = [layer.codebook.embed.numpy().tobytes() for layer in codec.quantizer.layers]
        self.identity = hashlib.sha256(b"".join(books)).hexdigest()
        if stored.get("identity", self.identity) != self.identity:
            raise UserError(
                f"This corpus was labelled with {stored.get('model', 'the EnCodec of an export')}, and {model} has "
                "different codes. Give that model with --teacher-model; or, to relabel the whole corpus, remove "
                f"{folder}."
            )
        write_json(record, {"model": model, "identity": self.identity})
        self._codec = codec
        self.batch_clips = 16 if setup.device.type == "cuda" else 2

    def forward(self, waveforms: Tensor, lengths: Tensor | None = None) -> Tensor:
        with torch.no_grad(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):  # codes as on a CPU
            encoded = self._codec.encode(waveforms[:, None], bandwidth=BANDWIDTH_KBPS)
        return encoded.audio_codes[0].transpose(0, 1)
