"""An export's model card. It ends in a checksum, so that a later export can tell whether the user edited it."""

import re
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

import yaml

from mert_plugin import __version__
from mert_plugin.config.model import WINDOW_SECONDS
from mert_plugin.core.errors import UserError
from mert_plugin.core.files import digest, open_text, read_json, write_json
from mert_plugin.data.targets import Target
from mert_plugin.encoders import family_of
from mert_plugin.encoders.checkpoints.format import PROBE, Checkpoint, lineage_of, weights_identity
from mert_plugin.encoders.checkpoints.huggingface import read_folder
from mert_plugin.inference.export.onnx_graph import ONNX_FILE
from mert_plugin.inference.export.remote_code import is_built_in
from mert_plugin.models.heads.tasks import ClassifierHead, TaskHead, TimedHead, head_of

RESULT = "result.json"  # in the run folder of a fine-tuning
SCORE_FILE = "held_out_score.json"  # in its export, so that an export of the export has the score too
CARD = "README.md"
_SEAL = "\n<!-- mert_plugin card "
_KINDS = {  # what a prediction is, and what its outputs are called
    "class": ("one class for a track", "classes"),
    "key": ("the key of a track", "classes"),
    "tags": ("any number of tags for a track", "tags"),
    "regression": ("numbers for a track, in the units of its labels", "outputs"),
    "beats": ("the times of a track's beats, and its tempo", "outputs"),
    "segments": ("labelled segments that cover a track", "classes"),
}


@dataclass(frozen=True)
class Score:
    score: float
    low: float | None  # the ends of the 95% interval, if there were enough groups for one
    high: float | None

    def __str__(self) -> str:
        if self.low is None:
            return f"{self.score:.1%}"
        return f"{self.score:.1%} (95% interval {self.low:.1%} to {self.high:.1%})"


@dataclass(frozen=True)
class HeldOut:
    """A fine-tuned model's score. It is stored with a digest of the weights, and is quoted only for those."""

    metric: str
    rows: int
    fine_tuned: Score
    frozen_probe: Score

    def write(self, export: Path) -> None:
        """Store the score in an export, whose weights may be rounded differently from those of its source."""
        facts = {"metric": self.metric, "held_out_rows": self.rows, **asdict(self.fine_tuned)}
        weights = weights_identity(read_folder(export).weights)
        write_json(export / SCORE_FILE, {**facts, "frozen_probe": asdict(self.frozen_probe), "weights": weights})


def held_out_score(checkpoint: Checkpoint) -> HeldOut | None:
    """Find the score of exactly these weights, in their export or in their run folder."""
    source, weights = Path(checkpoint.source), weights_identity(checkpoint.weights)
    for file in (source / SCORE_FILE, source.parent / RESULT, source.parent.parent / RESULT):
        with suppress(UserError, OSError, KeyError, TypeError, ValueError):  # it may be missing, or someone else's
            if (stored := read_json(file))["weights"] == weights:
                scores = (
                    Score(float(each["score"]), *(each[end] and float(each[end]) for end in ("low", "high")))
                    for each in (stored, stored["frozen_probe"])
                )
                return HeldOut(str(stored["metric"]), int(stored["held_out_rows"]), *scores)
    return None


def is_edited(card: Path) -> bool:
    if not card.exists():
        return False
    with open_text(card) as file:
        content = file.read()
    return content != _sealed(content.rpartition(_SEAL)[0])


def _sealed(text: str) -> str:
    return f"{text}{_SEAL}{digest(text)} -->\n"


def model_card(checkpoint: Checkpoint, with_heads: bool, with_onnx: bool, score: HeldOut | None) -> str:
    model, task = checkpoint.model, checkpoint.task
    family = family_of(model, task.sample_rate)
    library, trust = "transformers", "" if family.is_hubert else ", trust_remote_code=True"
    remark = "Its code is in this folder, and needs only torch and transformers."
    if family.is_hubert:
        remark = "It loads as a stock `HubertModel`. Padding changes its output: batch clips of one length."
    code = (
        "from transformers import AutoFeatureExtractor, AutoModel\n\n"
        f'extractor = AutoFeatureExtractor.from_pretrained("THIS_FOLDER"{trust})\n'
        f'model = AutoModel.from_pretrained("THIS_FOLDER"{trust})\n'
        f'inputs = extractor(waveform, sampling_rate={task.sample_rate}, return_tensors="pt")\n'
        "states = model(**inputs, output_hidden_states=True).hidden_states"
    )
    if not is_built_in(family):
        library = "mert_plugin"
        remark = f"First import the code that registers its encoder, {_literal(model.audio_extract_type)}."
        code = 'import mert_plugin\n\nstates = mert_plugin.load("THIS_FOLDER")(waveform).hidden_states'
    title, use, heads = "MERT encoder", "feature-extraction", "The pretraining heads are not included."
    summary = "A self-supervised encoder of music audio"
    trained = f" after {checkpoint.updates:,} updates" if checkpoint.updates else ""
    predictions, lacking = "", "the training music, a licence and your evaluation"
    if (head := head_of(checkpoint)) is not None:
        title, use, heads = "Fine-tuned MERT model", "audio-classification", "`heads.pt` has its fine-tuned head."
        summary, trained = "It is fine-tuned from a self-supervised encoder of music audio", f"{trained} of fine-tuning"
        scored = "No held-out score was recorded for these weights."
        if probe := checkpoint.task_state.get(PROBE):
            title, heads, scored = "Probe on a MERT encoder", "`heads.pt` has the probe.", f"Its {probe['score']}."
            summary = f"It reads layer {probe['layer']} of a frozen, self-supervised encoder of music audio"
            trained = ""
        elif score:
            scored = (
                f"Its {score.metric} on {score.rows:,} held-out rows is {score.fine_tuned}.\n"
                f"On the same rows, a probe on the frozen encoder has {score.frozen_probe}."
            )
        predictions, lacking = _predictions(head.target, scored), "the training music, its labels' source and a licence"
        if isinstance(head, ClassifierHead) and library == "transformers":
            remark = "It loads as a stock `HubertForSequenceClassification`." if family.is_hubert else remark
            function = {"tags": "sigmoid", "regression": "none"}.get(head.target.kind, "softmax")
            code = (
                "from transformers import pipeline\n\n"
                f'answers = pipeline("{use}", "THIS_FOLDER"{trust})(waveform, function_to_apply="{function}")'
            )
        elif library == "transformers":
            library, remark = "mert_plugin", f"transformers gives only its features, without the head. {remark}"
    else:
        trained += f" on the labels {', '.join(task.label_names)}" if trained else ""
        if with_heads:
            heads = "`heads.pt` has its heads and any teachers that were found, for `--init-from` and `--teacher-from`."
    lineage, paper = lineage_of(checkpoint), "[MERT](https://arxiv.org/abs/2306.00107)"
    if model.audio_extract_type == "muq":
        title, paper = title.replace("MERT", "MuQ"), "[MuQ](https://arxiv.org/abs/2501.01108)"
        remark += " Its weights have the layout in which MuQ is published."
    stated = yaml.safe_dump({key: names if names[1:] else names[0] for key, names in lineage.items()}) * bool(lineage)
    descent = "".join(
        f"{start} {', '.join(map(_literal, lineage[key]))}.\n"
        for key, start in (("base_model", "It descends from"), ("license", "It is bound by its parent's licence,"))
        if key in lineage
    )
    text = f"""---
library_name: {library}
pipeline_tag: {use}
tags: [music, audio, mert{", onnx" if with_onnx else ""}]
{stated}---

# {title}

{predictions}{summary} ({paper}).
{descent}It has {family.layers} layers of width {family.width}.
mert_plugin {__version__} exported it{trained}.{_training(checkpoint)}

It takes mono audio at {task.sample_rate} Hz{" with zero mean and unit variance" if task.normalize else ""}.
It gives {family.framing.rate_hz:g} frames a second. {remark}

```python
{code}
```

{heads} Before you publish it, add {lacking}.
{_onnx_section(task.sample_rate, head) if with_onnx else ""}"""
    return _sealed(text)


def _training(checkpoint: Checkpoint) -> str:
    """Say how much music the run had, and what its probes last scored."""
    corpora, probes = checkpoint.run_state.get("music", {}).get("training"), checkpoint.run_state.get("probes", {})
    hours = sum(each["hours"] for each in corpora or ())
    text = f"\nIts run had {hours:{',.0f' if hours >= 100 else '.3g'}} hours of music." if hours else ""
    if scores := probes.get("scores"):
        text += f"\n\nAt update {probes['updates']:,}, linear probes on the run's frozen encoder scored:\n\n"
        text += "\n".join(f"- {_literal(name)}: {score:.1%}" for name, score in scores.items())
    return text


def _predictions(target: Target, scored: str) -> str:
    """Describe what a fine-tuned model predicts, how well it does so, and how to run it."""
    answer, outputs = _KINDS[target.kind]
    return f"""This model predicts the target {_literal(target.name)}: {answer}.

Its {outputs}, in order: {", ".join(map(_literal, target.outputs))}.

{scored}

## Predict

```python
import mert_plugin

prediction = mert_plugin.load("THIS_FOLDER").predict("song.mp3")
```

`mert predict THIS_FOLDER AUDIO --out answers.csv` does the same for many files.

## The encoder

"""


def _literal(name: str) -> str:
    """Quote a user's name as inline code, so that Markdown and HTML in it stay text."""
    text = " ".join(name.splitlines()).encode(errors="backslashreplace").decode()
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {text} {fence}" if "`" in text else f"{fence}{text}{fence}"


def _onnx_section(rate_hz: int, head: TaskHead | None) -> str:
    output, meaning = "last_hidden_state", "The result is `[batch, frames, width]`."
    if head is not None:
        output, values = "answers", "numbers" if head.target.kind == "regression" else "probabilities"
        meaning = f"The result has {values} in the order above, as `[batch, outputs]`."
        if isinstance(head, TimedHead):
            meaning = (
                f"The result has probabilities in the order above, as `[batch, steps, outputs]`, with "
                f"{head.rate_hz:g} steps a second and the first at {head.first_seconds:.3f} s."
            )
    return f"""
## ONNX

`{ONNX_FILE}` takes float32 mono audio `[batch, samples]` at {rate_hz} Hz, with full scale at 1.
It includes the front end and any normalisation. Give it clips of one length, without padding, and cut long tracks into
windows of about {WINDOW_SECONDS} seconds. {meaning}

```python
import onnxruntime

session = onnxruntime.InferenceSession("THIS_FOLDER/{ONNX_FILE}")
({output},) = session.run(["{output}"], {{"waveform": waveform[None]}})
```
"""
