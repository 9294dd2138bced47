"""An export's model card. It ends in a checksum, so that a later export can tell whether the user edited it."""

from pathlib import Path

from mert_plugin import __version__
from mert_plugin.checkpoints.format import Checkpoint
from mert_plugin.encoders import family_of
from mert_plugin.encoders.loading import stock_model
from mert_plugin.models.heads.tasks import head_of
from mert_plugin.storage.digests import digest
from mert_plugin.storage.text import open_text

CARD = "README.md"
_SEAL = "\n<!-- mert_plugin card "
_LASR_CODE = '''\
import numpy as np
from transformers import AutoFeatureExtractor, AutoModel

extractor = AutoFeatureExtractor.from_pretrained("THIS_FOLDER")
model = AutoModel.from_pretrained("THIS_FOLDER")


def extract(clips, sampling_rate):
    """The model's inputs for a list of mono clips. `attention_mask` marks each clip's own frames."""
    if sampling_rate != extractor.sampling_rate:
        raise ValueError(f"Resample the audio from {{sampling_rate}} Hz to {{extractor.sampling_rate}} Hz.")
    clips = [np.asarray(clip, dtype=np.float32) for clip in clips]
    if any(clip.ndim != 1 for clip in clips):
        raise ValueError("Give a list of mono clips, each of the shape [samples].")
    inputs = extractor(clips, truncation=False, pad_to_multiple_of=None, return_tensors="pt")
    inputs["attention_mask"] = inputs.pop("input_features_mask")
    return inputs.to(device=model.device, dtype=model.dtype)


inputs = extract([waveform], sampling_rate={rate_hz})  # your audio's real sample rate
states = model(**inputs, output_hidden_states=True).hidden_states'''


def model_card(checkpoint: Checkpoint, with_heads: bool = False) -> str:
    return _sealed(_text(checkpoint, with_heads))


def is_edited(card: Path) -> bool:
    if not card.exists():
        return False
    with open_text(card) as file:
        content = file.read()
    return content != _sealed(content.rpartition(_SEAL)[0])


def _sealed(text: str) -> str:
    return f"{text}{_SEAL}{digest(text)} -->\n"


def _text(checkpoint: Checkpoint, with_heads: bool) -> str:
    model, task = checkpoint.model, checkpoint.task
    family = family_of(model, task.sample_rate)
    if stock_model(checkpoint) == "LasrEncoder":
        library = "transformers"
        remark = (
            "It loads as a stock `LasrEncoder`, in transformers 5.5 and later. "
            "Call it as below, not as `model(**extractor(...))`: the stock extractor accepts any sample rate, "
            "cuts audio at 20 s, and gives the padding mask a name that the model ignores. "
            "If you train the model, keep its batch norms in eval mode: they are set to the identity."
        )
        if model.encoder_embed_dim < model.mel_bins:
            remark += " Load it in float32: a model narrower than its spectrum loses accuracy in half precision."
        code = _LASR_CODE.format(rate_hz=task.sample_rate)
    elif lacking := family.beyond_hubert:
        library, remark = "mert_plugin", f"It has {lacking}, which transformers' `HubertModel` cannot express."
        code = 'import mert_plugin\n\nstates = mert_plugin.load("THIS_FOLDER")(waveform).hidden_states'
    else:
        library, remark = (
            "transformers",
            "It loads as a stock `HubertModel`. Padding changes its output: batch clips of one length.",
        )
        code = (
            "from transformers import AutoFeatureExtractor, AutoModel\n\n"
            f'extractor = AutoFeatureExtractor.from_pretrained("THIS_FOLDER")\n'
            f'inputs = extractor(waveform, sampling_rate={task.sample_rate}, return_tensors="pt")\n'
            'states = AutoModel.from_pretrained("THIS_FOLDER")(**inputs, output_hidden_states=True).hidden_states'
        )
    trained = (
        f" after {checkpoint.updates:,} updates on the labels {', '.join(task.label_names)}"
        if checkpoint.updates
        else ""
    )
    use, heads = "feature-extraction", "The pretraining heads are not included."
    if (head := head_of(checkpoint)) is not None:
        trained = f" after {checkpoint.updates:,} updates of fine-tuning"
        heads = "`mert predict THIS_FOLDER AUDIO --out answers.csv` writes its predictions."
        if stock_model(checkpoint) == "HubertModel":
            use, remark = "audio-classification", "It loads as a stock `HubertForSequenceClassification`."
            function = {"class": "softmax", "tags": "sigmoid", "regression": "none"}[head.target.kind]
            code = (
                "from transformers import pipeline\n\n"
                f'answers = pipeline("{use}", "THIS_FOLDER")(waveform, function_to_apply="{function}")'
            )
    elif with_heads:
        heads = "`heads.pt` has its heads and any teachers that were found, for `--init-from` and `--teacher-from`."
    return f"""---
library_name: {library}
pipeline_tag: {use}
tags: [music, audio, mert]
---

# MERT encoder

A self-supervised encoder of music audio ([MERT](https://arxiv.org/abs/2306.00107)).
It has {family.layers} layers of width {family.width}.
mert_plugin {__version__} exported it{trained}.

It takes mono audio at {task.sample_rate} Hz{" with zero mean and unit variance" if task.normalize else ""}.
It gives {family.framing.rate_hz:g} frames a second. {remark}

```python
{code}
```

{heads} Before you publish it, add the training music, a licence and your evaluation.
"""
