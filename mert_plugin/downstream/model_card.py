"""An export's model card. It ends in a checksum, so that a later export can tell whether the user has written in it."""

from pathlib import Path

from mert_plugin import __version__
from mert_plugin.checkpoints.format import Checkpoint
from mert_plugin.data.index_cache import digest
from mert_plugin.downstream.head import head_of
from mert_plugin.downstream.model import stock_model
from mert_plugin.encoders import family_of
from mert_plugin.files import open_text

CARD = "README.md"
_SEAL = "\n<!-- mert_plugin card "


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
            "It loads as a stock `LasrEncoder`. Give the extractor a list, also of one clip. "
            "Keep the model's batch norms in eval mode: they only pass their input on."
        )
        code = (
            "from transformers import AutoFeatureExtractor, AutoModel\n\n"
            'extractor, model = (auto.from_pretrained("THIS_FOLDER") for auto in (AutoFeatureExtractor, AutoModel))\n'
            f'inputs = extractor([waveform], sampling_rate={task.sample_rate}, truncation=False, return_tensors="pt")\n'
            "states = model(inputs.input_features, inputs.input_features_mask, output_hidden_states=True).hidden_states"
        )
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
        heads = "`mert predict THIS_FOLDER AUDIO --out answers.csv` gives its answers."
        if stock_model(checkpoint) == "HubertModel":
            use, remark = "audio-classification", "It loads as a stock `HubertForSequenceClassification`."
            function = {"class": "softmax", "tags": "sigmoid", "regression": "none"}[head.target.kind]
            code = (
                "from transformers import pipeline\n\n"
                f'answers = pipeline("{use}", "THIS_FOLDER")(waveform, function_to_apply="{function}")'
            )
    elif with_heads:
        heads = "`heads.pt` has its heads, and any teacher that was at hand, for `--init-from` and `--teacher-from`."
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
