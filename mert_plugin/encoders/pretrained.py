"""Loads a transformers audio encoder from a folder or the hub. No code from either is run, and no pickle is read."""

import json
import math
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from mert_plugin.core.errors import UserError, listed
from mert_plugin.core.files import digest, file_digest, read_json
from mert_plugin.dsp.framing import Framing
from mert_plugin.encoders.checkpoints.format import weights_identity
from mert_plugin.encoders.checkpoints.sources import ModelFolder
from mert_plugin.encoders.external import ExternalEncoder, clip_framing
from mert_plugin.encoders.layers import full_precision

# The spectra of transformers' feature extractors, computed in torch so that they run on the model's device.

KALDI_WINDOW_SAMPLES, KALDI_HOP_SAMPLES, _KALDI_FFT_SAMPLES = 400, 160, 512
_PREEMPHASIS, _LOWEST_HZ, _MEL_CORNER_HZ = 0.97, 20, 700


class _MelFilters:
    """Holds filters outside any module, so that casting the model to half precision leaves them exact."""

    def __init__(self, filters: np.ndarray) -> None:
        self._filters = torch.from_numpy(filters).float()

    def __call__(self, spectrum: Tensor) -> Tensor:
        """Turn a complex spectrum [..., frequencies] into mel power [..., bins]."""
        self._filters = self._filters.to(spectrum.device)
        with full_precision(spectrum):
            return spectrum.abs().square() @ self._filters


class WhisperSpectrum:
    def __init__(self, filters: np.ndarray, fft_samples: int, hop_samples: int) -> None:
        self._mel, self._fft_samples, self._hop_samples = _MelFilters(filters), fft_samples, hop_samples

    def __call__(self, waveform: Tensor) -> Tensor:
        """Turn [batch, samples] into log-mel features [batch, bins, frames], with a range of 80 dB in each clip."""
        window = torch.hann_window(self._fft_samples, device=waveform.device)
        spectrum = torch.stft(waveform, self._fft_samples, self._hop_samples, window=window, return_complex=True)
        bels = self._mel(spectrum[..., :-1].mT).clamp(min=1e-10).log10().mT
        return bels.maximum(bels.amax(dim=(1, 2), keepdim=True) - 8) / 4 + 1


class KaldiSpectrum:
    def __init__(self, sample_rate_hz: int, bins: int, window_power: float) -> None:
        """The window is a Hann window raised to `window_power`. Kaldi's Povey window has 0.85."""
        mels = np.log1p(np.fft.rfftfreq(_KALDI_FFT_SAMPLES, 1 / sample_rate_hz) / _MEL_CORNER_HZ)
        edges, step = np.linspace(np.log1p(_LOWEST_HZ / _MEL_CORNER_HZ), mels[-1], bins + 2, retstep=True)
        self._mel = _MelFilters((1 - np.abs(mels[:, None] - edges[1:-1]) / step).clip(0))  # triangles on the mel scale
        self._window_power = window_power

    def __call__(self, waveform: Tensor) -> Tensor:
        """Turn [batch, samples] into Kaldi's log filter bank energies, [batch, frames, bins]."""
        frames = waveform.unfold(1, KALDI_WINDOW_SAMPLES, KALDI_HOP_SAMPLES)
        frames = frames - frames.mean(dim=-1, keepdim=True)
        frames = frames - _PREEMPHASIS * F.pad(frames, (1, 0), mode="replicate")[..., :-1]
        window = torch.hann_window(KALDI_WINDOW_SAMPLES, periodic=False, device=waveform.device) ** self._window_power
        energies = self._mel(torch.fft.rfft(frames * window, _KALDI_FFT_SAMPLES))
        return energies.clamp(min=torch.finfo(torch.float32).eps).log()


# The audio encoders of transformers that can be run. Each class knows one architecture's input and frame times.

Settings = dict[str, Any]


class TransformersEncoder(ExternalEncoder):
    """A subclass is built from transformers' module and the settings of its feature extractor."""

    extractor_type: ClassVar[str]
    overrides: ClassVar[Settings] = {}  # of the config, to leave out what only training or a decoder uses
    key_mapping: ClassVar[dict[str, str] | None] = None  # from the stored names of the weights to the module's

    model: Any
    extractor_settings: Settings
    settings_digest: str  # of the config and the feature extractor
    weights_digest: str  # of the files, since transformers renames and fuses tensors from one version to the next

    @classmethod
    def around(cls, model: Any, extractor: Settings, settings_digest: str, weights_digest: str) -> ExternalEncoder:
        encoder = cls(model.config, extractor)  # type: ignore[arg-type]
        encoder.model, encoder.extractor_settings = model, extractor
        encoder.settings_digest, encoder.weights_digest = settings_digest, weights_digest
        return encoder.eval()

    @classmethod
    def module_class(cls, model_type: str) -> Any:
        from transformers import CONFIG_MAPPING, MODEL_MAPPING

        return MODEL_MAPPING[CONFIG_MAPPING[model_type]]

    @classmethod
    def encoder_config(cls, config: Settings) -> Settings:
        """Return the part of config.json that describes the encoder."""
        return config

    @property
    def identity(self) -> str:
        return digest(self.settings_digest, self.weights_digest)

    def untrained(self) -> ExternalEncoder:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            model = type(self.model)(self.model.config)
        return self.around(model, self.extractor_settings, self.settings_digest, weights_identity(model.state_dict()))

    def features(self, waveform: Tensor) -> Tensor:
        """Compute the model's input from float32 audio [batch, samples], as its feature extractor does."""
        raise NotImplementedError

    def encode(self, waveform: Tensor) -> Sequence[Tensor]:
        with full_precision(waveform):
            features = self.features(waveform.float())
        output = self.model(features.to(self.model.dtype), output_hidden_states=True, return_dict=True)
        return (*output.hidden_states[:-1], output.last_hidden_state)


class Wav2Vec2(TransformersEncoder):
    """wav2vec 2.0, and the models that share its convolutions over the waveform."""

    extractor_type = "Wav2Vec2FeatureExtractor"
    overrides: ClassVar[Settings] = {
        **dict.fromkeys(("mask_time_prob", "mask_feature_prob", "layerdrop"), 0.0),
        "add_adapter": False,
    }

    def __init__(self, config: Any, extractor: Settings) -> None:
        strides = list(config.conv_stride)
        window = 1 + sum((kernel - 1) * math.prod(strides[:n]) for n, kernel in enumerate(config.conv_kernel))
        framing = Framing(extractor["sampling_rate"], math.prod(strides), window)
        super().__init__(framing, config.hidden_size, config.num_hidden_layers)
        self.normalize = bool(extractor.get("do_normalize", True))

    def features(self, waveform: Tensor) -> Tensor:
        return F.layer_norm(waveform, waveform.shape[1:], eps=1e-7) if self.normalize else waveform


class Wav2Vec2Bert(TransformersEncoder):
    """Its input is Kaldi's filter bank, standardised over the clip, with neighbouring frames stacked."""

    extractor_type = "SeamlessM4TFeatureExtractor"
    overrides: ClassVar[Settings] = {**Wav2Vec2.overrides, "use_intermediate_ffn_before_adapter": False}
    normalize = True

    def __init__(self, config: Any, extractor: Settings) -> None:
        stride, rate_hz = extractor.get("stride", 2), extractor["sampling_rate"]
        framing = Framing(rate_hz, stride * KALDI_HOP_SAMPLES, KALDI_WINDOW_SAMPLES + (stride - 1) * KALDI_HOP_SAMPLES)
        super().__init__(framing, config.hidden_size, config.num_hidden_layers)
        self._stride, self._spectrum = stride, KaldiSpectrum(rate_hz, extractor.get("num_mel_bins", 80), 0.85)

    def features(self, waveform: Tensor) -> Tensor:
        energies, frames = self._spectrum(waveform * 2**15), self.framing.frames(waveform.shape[1])
        variance, mean = torch.var_mean(energies, dim=1, keepdim=True)
        standardised = (energies - mean) * torch.rsqrt(variance + 1e-7)
        return standardised[:, : frames * self._stride].reshape(len(waveform), frames, -1)


class Whisper(TransformersEncoder):
    """Whisper's encoder. It always runs on 30 s, so a shorter clip is padded, and only its own frames are kept."""

    extractor_type = "WhisperFeatureExtractor"
    overrides: ClassVar[Settings] = {"encoder_layerdrop": 0.0}
    key_mapping: ClassVar[dict[str, str]] = {r"^(?:model\.)?encoder\.": ""}

    @classmethod
    def module_class(cls, model_type: str) -> Any:
        from transformers.models.whisper.modeling_whisper import WhisperEncoder

        return WhisperEncoder

    def __init__(self, config: Any, extractor: Settings) -> None:
        from transformers import WhisperFeatureExtractor

        own = WhisperFeatureExtractor.from_dict(dict(extractor))
        hop = 2 * own.hop_length  # the second convolution has a stride of 2
        centred = Framing(own.sampling_rate, hop, window_samples=0)
        super().__init__(centred, config.d_model, config.encoder_layers, config.max_source_positions * hop)
        self._spectrum = WhisperSpectrum(own.mel_filters, own.n_fft, own.hop_length)

    def features(self, waveform: Tensor) -> Tensor:
        return self._spectrum(F.pad(waveform, (0, (self.longest_samples or 0) - waveform.shape[1])))


class Ast(TransformersEncoder):
    """The Audio Spectrogram Transformer. A frame is the mean of the patches of all frequencies at one time.

    transformers' own extractor is not used even for its settings, because it imports torchaudio.
    """

    extractor_type = "ASTFeatureExtractor"

    def __init__(self, config: Any, extractor: Settings) -> None:
        def samples(frames: int) -> int:
            return KALDI_WINDOW_SAMPLES + (frames - 1) * KALDI_HOP_SAMPLES

        rate_hz = extractor["sampling_rate"]
        framing = Framing(rate_hz, config.time_stride * KALDI_HOP_SAMPLES, samples(config.patch_size))
        super().__init__(framing, config.hidden_size, config.num_hidden_layers, samples(config.max_length))
        self._spectrum = KaldiSpectrum(rate_hz, config.num_mel_bins, 1.0)
        self._mean, self._scale = extractor.get("mean", -4.2677393), 2 * extractor.get("std", 4.5689974)
        if not extractor.get("do_normalize", True):
            self._mean, self._scale = 0.0, 1.0

    def features(self, waveform: Tensor) -> Tensor:
        energies = self._spectrum(waveform)
        return (F.pad(energies, (0, 0, 0, self.model.config.max_length - energies.shape[1])) - self._mean) / self._scale

    def encode(self, waveform: Tensor) -> Sequence[Tensor]:
        """The tokens are two summary tokens, and then the patches, by frequency first and by time within that."""
        times = self.framing.frames(self.longest_samples or 0)
        return [tokens[:, 2:].unflatten(1, (-1, times)).mean(dim=1) for tokens in super().encode(waveform)]


class Clap(TransformersEncoder):
    """CLAP's audio tower. It gives one vector for a clip, in the space that it shares with text."""

    extractor_type = "ClapFeatureExtractor"

    @classmethod
    def module_class(cls, model_type: str) -> Any:
        from transformers import ClapAudioModelWithProjection

        return ClapAudioModelWithProjection

    @classmethod
    def encoder_config(cls, config: Settings) -> Settings:
        if "audio_config" not in config:
            return config
        shared = {name: config[name] for name in ("projection_dim", "projection_hidden_act") if name in config}
        return config["audio_config"] | shared

    def __init__(self, config: Any, extractor: Settings) -> None:
        from transformers import ClapFeatureExtractor

        own = ClapFeatureExtractor.from_dict(dict(extractor))
        super().__init__(clip_framing(own.sampling_rate), config.projection_dim, longest_samples=own.nb_max_samples)
        self._extractor = own

    def encode(self, waveform: Tensor) -> Sequence[Tensor]:
        """Clips are extracted one by one, since the extractor marks a random clip of each batch for fusion."""
        clips = waveform.detach().float().cpu().numpy()
        inputs = [self._extractor(clip, sampling_rate=self.sample_rate, return_tensors="pt") for clip in clips]
        features = torch.cat([each["input_features"] for each in inputs]).to(self.device, self.model.dtype)
        is_longer = torch.cat([each["is_longer"] for each in inputs]).to(self.device)
        return [self.model(input_features=features, is_longer=is_longer, return_dict=True).audio_embeds[:, None]]


ARCHITECTURES: dict[str, type[TransformersEncoder]] = {  # by the model_type of config.json
    "whisper": Whisper,
    **dict.fromkeys(("wav2vec2", "wavlm", "hubert", "data2vec-audio"), Wav2Vec2),
    **dict.fromkeys(("wav2vec2-conformer", "unispeech", "unispeech-sat"), Wav2Vec2),
    "wav2vec2-bert": Wav2Vec2Bert,
    "audio-spectrogram-transformer": Ast,
    **dict.fromkeys(("clap", "clap_audio_model"), Clap),
}


WEIGHTS, SHARD_INDEX = "model.safetensors", "model.safetensors.index.json"
_OTHER_WAYS = "Export it as an .onnx file, or register a loader for it in a user_dir; see docs/reference/models.md."
# Settings that say how a model was saved or should be loaded. Some could name a kernel on the hub, or a pickle.
_NOT_OF_THE_NETWORK = re.compile(r"_.*|transformers_.*|.*_implementation|(torch_)?dtype|architectures|processor_class")


def load_pretrained(folder: ModelFolder) -> ExternalEncoder:
    """Everything that the small files can show to be wrong is refused before the weights are downloaded."""
    architecture = _architecture(folder)
    try:
        import transformers
    except ImportError:
        raise UserError(
            f'{folder.source} needs transformers. Install it with `pip install ".[transformers]"`.'
        ) from None
    extractor = _extractor_settings(folder, architecture)
    settings = _network_settings(architecture.encoder_config(folder.config)) | architecture.overrides
    with _quietly(transformers), _explained(folder):
        module_class = architecture.module_class(folder.config["model_type"])
        config = module_class.config_class.from_dict(dict(settings))
        architecture(config, extractor)  # type: ignore[arg-type]  # fails now if it would fail later
        files = _weight_files(folder)
        model, loading = module_class.from_pretrained(
            folder.path,
            config=config,
            key_mapping=architecture.key_mapping,
            use_safetensors=True,
            local_files_only=True,
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # so that they are named below
        )
    mismatched = [key if isinstance(key, str) else key[0] for key in loading["mismatched_keys"]]
    missing = [key for key in loading["missing_keys"] if not key.endswith("masked_spec_embed")]
    if wrong := sorted([*missing, *mismatched]):
        raise UserError(
            f"The weights in {folder.source} do not match its config: {listed(wrong, 3)}. Download or save it again."
        )
    settings_digest = digest(json.dumps([folder.config["model_type"], settings, extractor], sort_keys=True))
    return architecture.around(model.float(), extractor, settings_digest, digest(*map(file_digest, files)))


def _architecture(folder: ModelFolder) -> type[TransformersEncoder]:
    config, model_type = folder.config, str(folder.config.get("model_type"))
    if "auto_map" in config:
        raise UserError(f"{folder.source} needs code from its own repository, which is never run here. {_OTHER_WAYS}")
    if model_type not in ARCHITECTURES:
        raise UserError(
            f"{folder.source} has the model_type {model_type}, which is not supported. The supported types are "
            f"{', '.join(ARCHITECTURES)}, and MERT. {_OTHER_WAYS}"
        )
    if config.get("quantization_config") or (folder.path / "adapter_config.json").exists():
        raise UserError(
            f"{folder.source} is quantised or has a separate adapter. Give a folder with whole floating-point weights."
        )
    return ARCHITECTURES[model_type]


def _network_settings(settings: Settings) -> Settings:
    return {name: value for name, value in settings.items() if not _NOT_OF_THE_NETWORK.fullmatch(name)}


def _extractor_settings(folder: ModelFolder, architecture: type[TransformersEncoder]) -> Settings:
    """transformers 5 saves a processor's feature extractor inside processor_config.json, and prefers that."""
    settings = None
    if (file := folder.file("processor_config.json")) and isinstance(processor := read_json(file), dict):
        settings = processor.get("feature_extractor") or processor.get("audio_processor")
    if settings is None and (file := folder.file("preprocessor_config.json")):
        settings = read_json(file)
    wanted = architecture.extractor_type
    if not isinstance(settings, dict) or type(rate := settings.get("sampling_rate")) is not int or rate <= 0:
        raise UserError(
            f"{folder.source} has no preprocessor_config.json with a sampling_rate, so its input is unknown. "
            f"Save its {wanted} in the same folder as the model, with `save_pretrained`."
        )
    if (found := settings.get("feature_extractor_type", wanted)) != wanted:
        raise UserError(f"{folder.source} has a {found}, and only a {wanted} is supported for it. {_OTHER_WAYS}")
    return _network_settings(settings)


def _weight_files(folder: ModelFolder) -> list[Path]:
    if file := folder.file(WEIGHTS):
        return [file]
    if not (index := folder.file(SHARD_INDEX)):
        if folder.is_offline:
            raise UserError(f"The weights of {folder.source} could not be downloaded. Check the network and try again.")
        raise UserError(
            f"{folder.source} has no {WEIGHTS}, and other people's pickled weights (pytorch_model.bin) are not read. "
            "If you trust them, load the model and its feature extractor with transformers, call "
            "`save_pretrained(FOLDER)` on both, and give that folder."
        )
    files = []
    for name in sorted(set(read_json(index)["weight_map"].values())):
        if not re.fullmatch(r"[\w.-]+\.safetensors", name) or not (file := folder.file(name)):
            raise UserError(f"{index} names {name}, which is not a safetensors file beside it. Download it again.")
        files.append(file)
    return files


@contextmanager
def _quietly(transformers: Any) -> Iterator[None]:
    """Keep transformers from listing the decoder's weights as unused, and from drawing a progress bar."""
    logging = transformers.utils.logging
    verbosity, has_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if has_bars:
            logging.enable_progress_bar()


@contextmanager
def _explained(folder: ModelFolder) -> Iterator[None]:
    try:
        yield
    except (UserError, MemoryError):
        raise
    except Exception as error:  # a damaged config or file makes transformers raise nearly anything
        raise UserError(
            f"transformers cannot load {folder.source} ({type(error).__name__}: {' '.join(str(error).split())[:300]}). "
            "Download or save it again, or try a newer transformers."
        ) from None
