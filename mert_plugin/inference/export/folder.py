"""Decide which folder an export may be written to, and what it may replace there."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from mert_plugin.checkpoints.format import TARGET, Checkpoint
from mert_plugin.checkpoints.huggingface import HEADS, read_folder
from mert_plugin.encoders import family_of
from mert_plugin.errors import UserError
from mert_plugin.inference.export.held_out import SCORE_FILE
from mert_plugin.inference.export.model_card import CARD, is_edited
from mert_plugin.inference.export.remote_code import CODE_FILES
from mert_plugin.inference.identity import run_identities
from mert_plugin.storage.outputs import Output, Work, claimed
from mert_plugin.storage.text import read_json

_FILES = ("config.json", "model.safetensors", "preprocessor_config.json", HEADS, SCORE_FILE, *CODE_FILES)


def _unrecorded(output: Output) -> Work | None:
    """Recognise an export without a record. A copy saved by transformers has its version key and is not ours."""
    with suppress(UserError, TypeError):
        config = read_json(output.folder / "config.json")
        if "mert_plugin_format" in config and "transformers_version" not in config:
            return Work(files=output.as_found(_FILES))
    return None


def _fixed_properties(checkpoint: Checkpoint, with_heads: bool) -> tuple[object, ...]:
    """Return the properties that stay fixed throughout a run and can be read from its export."""
    family = family_of(checkpoint.model, checkpoint.task.sample_rate)
    teachers = {name: each.identity for name, each in checkpoint.label_sets.items()}
    return type(family), family.layers, family.width, with_heads and (teachers, checkpoint.task_state.get(TARGET))


def _require_same_model(output: Output, checkpoint: Checkpoint, has_heads: bool) -> None:
    """Refuse to overwrite a different model's export. Without a record its run is unknown, and may be gone."""
    had_heads = (output.folder / HEADS).exists()
    if had_heads and not has_heads:
        raise output.refusal(f"holds the {HEADS} of an unknown run, which an export without --with-heads would delete")
    try:
        earlier = read_folder(output.folder)
    except UserError:  # its message asks for a new export
        return
    if _fixed_properties(earlier, had_heads) != _fixed_properties(checkpoint, had_heads):
        raise output.refusal("holds the export of another model")


@contextmanager
def export_folder(checkpoint: Checkpoint, folder: Path, has_heads: bool) -> Iterator[Path]:
    """Yield a staging folder. On success, its files replace any earlier export of the same run."""
    if Path(checkpoint.source).resolve() == folder.resolve():
        raise UserError(f"{folder} is the model to be exported, and would be overwritten. Give another OUT_DIR.")
    work = Work(subjects={"another model": run_identities(checkpoint, folder)})
    with claimed(folder, "export", _unrecorded) as output:
        if output.earlier is None and not output.is_empty():
            raise output.refusal("holds something other than an earlier export")
        if output.earlier and not output.earlier.subjects:
            _require_same_model(output, checkpoint, has_heads)
        output.require_same(work)
        output.require_own(_FILES)
        if output.earlier and not is_edited(folder / CARD):  # a card has a checksum of its own
            output.earlier.files.update(output.as_found([CARD]))
        yield output.staged
        output.publish(work)
