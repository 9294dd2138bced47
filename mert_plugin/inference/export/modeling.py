"""The classes of an export, for transformers. `remote_code` copies them into it, with all that they use."""

import dataclasses
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AutoFeatureExtractor, BatchFeature, PretrainedConfig, PreTrainedModel, SequenceFeatureExtractor
from transformers.modeling_outputs import BaseModelOutput, SequenceClassifierOutput

from mert_plugin.config.model import ModelOptions
from mert_plugin.dsp.framing import within
from mert_plugin.dsp.spectra import set_exact_fft
from mert_plugin.encoders.checkpoints.huggingface import OWN_NAMES
from mert_plugin.encoders.family import Backbone, States, normalised_clips


class MertConfig(PretrainedConfig):
    model_type = "mert_plugin"


@dataclasses.dataclass
class MertOutput(BaseModelOutput):
    """`frame_mask` [batch, frames] marks each clip's own frames. The states of the others are zero."""

    frame_mask: Tensor | None = None


def _owner(module: nn.Module, path: str) -> tuple[nn.Module, str]:
    parent, _, name = path.rpartition(".")
    return module.get_submodule(parent), name


def _set_plain(module: nn.Module, path: str, value: Any) -> None:
    """Replace a tensor or a submodule by a plain attribute, which is neither loaded, saved nor cast."""
    owner, name = _owner(module, path)
    delattr(owner, name)
    vars(owner)[name] = value


def _constants(options: ModelOptions, rate_hz: int) -> dict[str, Tensor]:
    """Compute the windows and filters of the front end in float32, whatever device and dtype transformers has set."""
    dtype = torch.get_default_dtype()
    torch.set_default_dtype(torch.float32)
    try:
        with torch.device("cpu"), torch.random.fork_rng(devices=[]):
            small = Backbone(dataclasses.replace(options, encoder_layers=0, deepnorm=False), rate_hz)
    finally:
        torch.set_default_dtype(dtype)
    stored = small.state_dict()
    return {name: tensor for name, tensor in small.named_buffers() if name not in stored}


class MertModel(PreTrainedModel):
    """A music encoder. Each clip of a padded batch gets the states that it would get alone."""

    config_class = MertConfig
    main_input_name = "input_values"
    _no_split_modules = ["Backbone"]  # noqa: RUF012

    def __init__(self, config: MertConfig) -> None:
        super().__init__(config)
        options = ModelOptions.of(config.encoder_options)
        self.backbone = Backbone(options, config.sample_rate, config.has_projection)
        set_exact_fft(self.backbone, True)
        self._constants = _constants(options, config.sample_rate)
        self._follow_layout(getattr(config, "layout", {}))
        self._add_head()
        self.post_init()

    def _follow_layout(self, layout: dict[str, Any]) -> None:
        """Register the weights under the file's names. In MuQ's layout, the config has some of the tensors."""
        self._renamed = {ours: OWN_NAMES[ours] for ours, _ in self.backbone.named_parameters() if ours in OWN_NAMES}
        for ours, stored in self._renamed.items():
            setattr(*_owner(self.backbone, stored), self.backbone.get_parameter(ours))
        for path, values in layout.get("constants", {}).items():
            self._constants[path] = torch.tensor(values, dtype=torch.float32, device="cpu")
        for stored, ours in layout.get("modules", {}).items():
            *parents, name = stored.split(".")
            owner: nn.Module = self
            for parent in parents:
                owner.add_module(parent, getattr(owner, parent, nn.Module()))
                owner = getattr(owner, parent)
            owner.add_module(name, part := self.backbone.get_submodule(ours))
            _set_plain(self.backbone, ours, part)
        if not self.backbone.family.has_mask_embedding:
            del self.backbone.mask_emb
            self.backbone.register_buffer("mask_emb", torch.zeros(1), persistent=False)  # it gives only the dtype
        self._supply(torch.device("cpu"))
        unused = ["^classifier", "^layer_weights", *layout.get("unused", ())]
        type(self)._keys_to_ignore_on_load_unexpected = unused  # older versions read it from the class

    def _supply(self, device: torch.device) -> None:
        """Give the encoder its constants, and the renamed weights under the names by which it knows them."""
        self._constants = {path: tensor.to(device) for path, tensor in self._constants.items()}
        weights = {ours: getattr(*_owner(self.backbone, stored)) for ours, stored in self._renamed.items()}
        for path, tensor in (self._constants | weights).items():
            _set_plain(self.backbone, path, tensor)

    def _add_head(self) -> None:
        """The encoder has none."""

    def _init_weights(self, module: nn.Module) -> None:
        """The encoder's weights always come from the file."""

    def _states(self, audio: Tensor, attention_mask: Tensor | None) -> States:
        if audio.ndim != 2 or audio.dtype not in (torch.float32, torch.float64):
            raise ValueError("input_values must be [batch, samples] in float32, also for a model in half precision.")
        is_present = torch.ones_like(audio, dtype=torch.bool) if attention_mask is None else attention_mask.bool()
        lengths, shortest = is_present.sum(dim=-1), self.backbone.framing.window_samples
        if is_present.shape != audio.shape or not torch.equal(is_present, within(lengths, audio.shape[1])):
            raise ValueError("attention_mask must have the shape of input_values, with all padding at the end.")
        if lengths.min() < shortest:
            raise ValueError(f"Each clip must have at least {shortest} samples.")
        self._supply(audio.device)
        counts = None if is_present.all() else lengths
        return self.backbone.states(normalised_clips(audio, counts) if self.config.normalize else audio, counts)

    def _output(self, output: Any, return_dict: bool | None) -> Any:
        return output if (self.config.return_dict if return_dict is None else return_dict) else output.to_tuple()

    def _hidden_states(self, states: States, wanted: bool | None) -> Any:
        return states.layers if (self.config.output_hidden_states if wanted is None else wanted) else None

    def forward(
        self,
        input_values: Tensor,
        attention_mask: Tensor | None = None,
        output_hidden_states: bool | None = None,
        return_dict: bool | None = None,
    ) -> Any:
        """Encode audio [batch, samples]. `hidden_states` has the first layer's input, then each layer's output."""
        states = self._states(input_values, attention_mask)
        last: Any = states.last_hidden_state
        frame_mask = within(states.frames.to(last.device), last.shape[1])
        output = MertOutput(last, self._hidden_states(states, output_hidden_states), frame_mask=frame_mask)
        return self._output(output, return_dict)


class MertForSequenceClassification(MertModel):
    """The encoder, with a linear layer on a learnt mix of its layers' means over time."""

    def _add_head(self) -> None:
        self.layer_weights = nn.Embedding(self.config.num_hidden_layers + 1, 1)
        self.classifier = nn.Linear(self.config.hidden_size, self.config.num_labels)
        # Older pipelines load the folder's extractor only for a config that has some entry here.
        AutoFeatureExtractor.register(MertConfig, SequenceFeatureExtractor, exist_ok=True)

    def _init_weights(self, module: nn.Module) -> None:
        """A head that the file does not have starts at zero, as in `mert finetune`."""
        if module in (self.layer_weights, self.classifier):
            for parameter in module.parameters():
                nn.init.zeros_(parameter)

    def forward(  # type: ignore[override]
        self,
        input_values: Tensor,
        attention_mask: Tensor | None = None,
        labels: Tensor | None = None,
        output_hidden_states: bool | None = None,
        return_dict: bool | None = None,
    ) -> Any:
        states = self._states(input_values, attention_mask)
        sums = torch.stack([layer.sum(dim=1, dtype=torch.float32) for layer in states.layers], dim=1)
        mixed = (sums * self.layer_weights.weight.float().softmax(dim=0)).sum(dim=1) / states.frames.to(sums)[:, None]
        logits = self.classifier(mixed.to(self.classifier.weight.dtype))
        loss = None if labels is None else self.loss_function(labels=labels, pooled_logits=logits, config=self.config)
        output = SequenceClassifierOutput(loss, logits, self._hidden_states(states, output_hidden_states))
        return self._output(output, return_dict)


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
