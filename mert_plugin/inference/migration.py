"""All that the outputs of earlier releases need in order to be continued.

| Release | What it left |
|---|---|
| First | Embeddings and exports, with no record |
| Second | The same, with a journal of names and audio digests; reports, predictions and fine-tunings, with no record |
| Third | Records, without the settings that came later |

Each `..._record` function is for `claimed`, and gives the record that an output would have today. Where an output does
not say which model made it, a few of its results are computed again and compared. An unchanged rerun of `mert embed`
imports this module, so NumPy and torch are imported only where they are used.
"""

import itertools
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from mert_plugin.core.errors import UserError
from mert_plugin.core.files import as_cell, named_path, path_cell, read_json
from mert_plugin.core.outputs import Output, Provenance
from mert_plugin.inference.folder import DTYPE, POOL_SECONDS, PRECISION, SOURCES, Journal, open_array, open_embedding
from mert_plugin.inference.results import Computation, computed, has_content

if TYPE_CHECKING:
    import numpy as np

    from mert_plugin.encoders.audio_encoder import AudioEncoder
    from mert_plugin.encoders.checkpoints.format import Checkpoint
    from mert_plugin.inference.predict import Prediction
    from mert_plugin.inference.search import Index
    from mert_plugin.inference.tracks import NewResult

S = TypeVar("S")
T = TypeVar("T")

_PRECISION = "fp32"  # the only one before there was a choice
_SAMPLES_COMPARED = 3
_FRAMES_READ = 4096


def _reproduces(computation: Computation[T], stored: Iterable[tuple[Path, S]], agree: Callable[[S, T], bool]) -> bool:
    """Tell whether one of the first few (audio, result) pairs comes out the same again."""
    for audio, old in itertools.islice(stored, _SAMPLES_COMPARED):
        ((_, (_, new)),) = computed([audio], computation)
        if new is not None and agree(old, new):
            return True
    return False


# Embeddings


def embeddings_record(output: Output) -> Provenance | None:
    """A folder of the second release gets a record without settings."""
    if (record := output.read_record()) is None:
        return Provenance() if (output.folder / SOURCES).is_file() and not output.other_commands() else None
    later = {PRECISION: _PRECISION, DTYPE: "float32", POOL_SECONDS: None}
    return replace(record, settings=later | record.settings) if record.settings else record


def folder_precision(record: Provenance | None) -> str:
    """Return the precision of the embeddings in a folder that has this record, or none."""
    return str(record.settings[PRECISION]) if record and record.settings else _PRECISION


def _agree(old: "np.ndarray | None", new: "np.ndarray | None", model: "AudioEncoder", precision: str) -> bool:
    """Tell whether two embeddings differ in each layer by no more than rounding explains.

    A GPU may convolve in TF32, and the mel front end's FFT used to be taken in float32.
    """
    if old is None or new is None or old.shape != new.shape:
        return False
    tolerance = 1e-1 if precision != "fp32" else 1e-2 if model.device.type == "cuda" else 1e-3
    for then, now in zip(old, new):
        parts = [slice(start, start + _FRAMES_READ) for start in range(0, len(now), _FRAMES_READ)]
        limit = tolerance * max(now.max(), -now.min())
        if not all(abs(then[part] - now[part]).max() <= limit for part in parts):
            return False
    return True


def is_same_result(computation: "Computation[NewResult]", old: Path, new: Path, precision: str | None = None) -> bool:
    """Compare two .npy files, apart from the rounding of `precision` or of the model's own."""
    then, now, model = open_array(old), open_array(new), computation.embedder.model
    if then is None or now is None:
        return False
    if now.dtype == "int16":  # rounding gives a few frames another first code
        return then.shape == now.shape and then.dtype == now.dtype and bool((then[0] == now[0]).mean() > 0.8)
    return _agree(open_embedding(old), now, model, precision or model.precision)


def _reproduces_arrays(computation: "Computation[NewResult]", stored: Iterable[tuple[Path, Path]]) -> bool:
    return _reproduces(computation, stored, lambda old, new: is_same_result(computation, old, new.file, _PRECISION))


def require_own_arrays(output: Output, unlisted: Mapping[Path, str], computation: "Computation[NewResult]") -> None:
    """Refuse to replace files that the journal does not list, unless the first release wrote them with this model.

    `unlisted` has their names by their audio. Each is later replaced only if it `is_same_result` as the new one.
    """
    stored = ((audio, output.folder / name) for audio, name in unlisted.items())
    if unlisted and not _reproduces_arrays(computation, stored):
        raise output.foreign(unlisted.values())


def require_same_embeddings(
    output: Output, journal: Journal, names: Mapping[Path, Path], computation: "Computation[NewResult]"
) -> None:
    """Refuse a folder without recorded settings, unless these reproduce it. Its audio may have moved to `names`."""
    if output.earlier and output.earlier.settings:
        return
    pairs = [(Path(entry.audio), entry) for entry in journal.living()]
    pairs += [(audio, journal.entries[str(name)]) for audio, name in names.items() if str(name) in journal.entries]
    stored = ((audio, output.folder / entry.name) for audio, entry in pairs if has_content(audio, entry.audio_digest))
    if not _reproduces_arrays(computation, stored):
        raise output.refusal("holds embeddings that could not be matched to this model and these options")


def searched_layer(index: "Index", model: "AudioEncoder", name: str) -> int:
    """Find the layer of the model `name` that reproduces the vectors of a folder without recorded settings."""
    from mert_plugin.dsp.decoding import DecodeError, blocks_of
    from mert_plugin.inference.embed import Embedder, summed

    found = ((row, track) for row, track in enumerate(index) if has_content(track.audio, track.audio_digest))
    for row, track in itertools.islice(found, _SAMPLES_COMPARED):
        with suppress(DecodeError):
            vectors = Embedder(model, reduce=summed).array(blocks_of(Path(track.audio), model.sample_rate))
            for layer, vector in enumerate(vectors):
                if _agree(index.vectors[row][None], vector[None], model, _PRECISION):
                    return layer
    raise UserError(
        f"{name} does not reproduce the embeddings in {index.folder}, or their audio has moved. Run "
        "`mert embed` again with the model and the options that made them, so that the folder records both."
    )


# Predictions


def row_name(name: str, folder: Path) -> str:
    """Return a row's name as it is written now. Some used to have an apostrophe in front, or raw bytes."""
    audio = named_path(name, folder)
    return path_cell(folder / name[1:] if as_cell(name[1:]) == name and not os.path.lexists(audio) else audio, folder)


def predictions_record(output: Output) -> Provenance:
    """A file of the second release gets a record without a model, for `require_same_predictions`."""
    record = output.read_record()
    if not record or output.has_lost(record):  # or the file was renamed together with its record
        record = Provenance(files=output.as_found([output.path.name]))
    by_row = {
        key: {row_name(name, output.folder): value for name, value in record.progress.get(key, {}).items()}
        for key in ("rows", "files")
    }
    return replace(record, progress={"precision": _PRECISION} | record.progress | by_row)


def require_same_predictions(
    output: Output, rows: Mapping[str, list[str]], files: Sequence[Path], computation: "Computation[Prediction]"
) -> None:
    """Refuse rows of an unknown model, unless this one reproduces their scores."""
    import numpy as np

    from mert_plugin.inference.predict import ClipPrediction

    def agree(row: list[str], prediction: "Prediction") -> bool:
        if isinstance(prediction, ClipPrediction):
            with suppress(ValueError):
                scores = list(prediction.scores.values())
                return np.allclose(np.array(row[-len(scores) :], float), scores, rtol=1e-2, atol=1e-9)
        return False

    paths = {name: named_path(name, output.folder) for name in rows}
    paths |= {path_cell(audio, output.folder): audio for audio in files}
    stored = ((audio, rows[name]) for name, audio in paths.items() if name in rows and audio.is_file())
    if rows and not _reproduces(computation, stored, agree):
        raise output.refusal("holds predictions that could not be matched to this model")


# Exports, reports and fine-tunings


def export_record(output: Output, files: Iterable[str], checkpoint: "Checkpoint", has_heads: bool) -> Provenance | None:
    """An export of these `files` does not name its run, which may be gone. It gives way only to the same model."""
    record = output.read_record()
    with suppress(UserError, TypeError):
        config = {} if record else read_json(output.folder / "config.json")
        if "mert_plugin_format" in config and "transformers_version" not in config:  # else transformers saved a copy
            record = Provenance(files=output.as_found(files))
    if record and not record.subjects:
        _require_same_model(output, checkpoint, has_heads)
    return record


def _require_same_model(output: Output, checkpoint: "Checkpoint", has_heads: bool) -> None:
    from mert_plugin.encoders import family_of
    from mert_plugin.encoders.checkpoints.format import TARGET
    from mert_plugin.encoders.checkpoints.huggingface import HEADS, read_folder

    def fixed_throughout_a_run(model: "Checkpoint") -> tuple[object, ...]:
        family = family_of(model.model, model.task.sample_rate)
        teachers = {name: each.identity for name, each in model.label_sets.items()}
        return type(family), family.layers, family.width, had_heads and (teachers, model.task_state.get(TARGET))

    had_heads = (output.folder / HEADS).exists()
    if had_heads and not has_heads:
        raise output.refusal(f"holds the {HEADS} of an unknown run, which an export without --with-heads would delete")
    try:
        earlier = read_folder(output.folder)
    except UserError:  # its message asks for a new export
        return
    if fixed_throughout_a_run(earlier) != fixed_throughout_a_run(checkpoint):
        raise output.refusal("holds the export of another model")


def report_record(
    output: Output,
    new: Provenance,
    tables: Callable[[Any], Mapping[str, str]],
    file_names: Callable[[list[str]], Iterable[str]],
) -> Provenance | None:
    """Recognise a report by its results, and its files by the `tables` that those give.

    It has only names for its tasks and models, so they are taken to be those of the same names in the `new` report.
    """
    if record := output.read_record():
        return record
    by_name = {re.sub(r"(?s)^(task .*) with the \w+ probe$", r"\1", key): own for key, own in new.subjects.items()}
    with suppress(UserError, LookupError, TypeError, AttributeError):
        results = read_json(output.folder / "results.json")
        tasks, edited = results["tasks"], []
        for name, text in tables(results).items():  # the JSON file has lost the order of rows and columns
            file = output.folder / name
            if file.is_file() and sorted(file.read_text("utf-8", "surrogateescape").split()) != sorted(text.split()):
                edited.append(name)
        names = [f"task {name}" for name in tasks]
        names += [f"model {name}" for task in tasks.values() for name in task["models"]]
        files = output.as_found(name for name in file_names(list(tasks)) if name not in edited)
        return Provenance(subjects={name: by_name.get(name, [name]) for name in names}, files=files)
    return None


def finetuning_record(output: Output) -> Provenance | None:
    """The second release kept the digest of a fine-tuning's inputs in finetune.json. No release had LoRA."""
    inputs, target = output.folder / "finetune.json", output.folder / "data/target.json"
    if (record := output.read_record()) is None:
        if not inputs.is_file() or not isinstance(stored := read_json(inputs), dict) or "inputs" not in stored:
            return None
        name = {"--target": read_json(target)["name"].casefold()} if target.is_file() else {}
        record = Provenance({"model, table, target or --layers": stored["inputs"], **name})
    return replace(record, settings=record.settings | {"--lora": record.settings.get("--lora", 0)})
