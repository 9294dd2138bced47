"""Find the model that made a folder of embeddings, in order to embed a query in the same way."""

import itertools
import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from mert_plugin.core.errors import UserError
from mert_plugin.dsp.decoding import DecodeError, blocks_of
from mert_plugin.encoders.audio_encoder import AudioEncoder
from mert_plugin.encoders.loading import load_encoder, placed
from mert_plugin.inference.computing import agree, rounding_tolerance
from mert_plugin.inference.embed import Embedder, summed
from mert_plugin.inference.results import SAMPLES_COMPARED, has_content
from mert_plugin.inference.search import Index
from mert_plugin.inference.update import MODEL

_FIX = "Give that model as --model."


def _recorded_places(index: Index) -> list[str]:
    """Return where the model was, and where it is if it has moved together with the folder."""
    notes = index.work.progress
    if not (source := notes.get("model")):
        raise UserError(f"{index.folder} does not record which model made it. {_FIX}")
    if not (relative := notes.get("model_from_here")):
        return [source]  # a hub name, or a name for a registered loader
    beside = os.path.normpath(os.path.join(os.path.realpath(index.folder), relative))
    if not (places := [place for place in dict.fromkeys([source, beside]) if os.path.exists(place)]):
        raise UserError(f"{index.folder} was made with {source}, which is no longer there. {_FIX}")
    return places


def _as_recorded(index: Index, model: AudioEncoder) -> Embedder | None:
    settings, embedder = index.work.settings, Embedder(model, reduce=summed)
    if embedder.settings[MODEL] != settings[MODEL] or index.layer is None:
        return None
    embedder.layers = [index.layer]
    embedder.windowing = replace(embedder.windowing, frames=settings["--window"], margin=settings["--overlap"])
    return embedder


def _as_reproduced(index: Index, model: AudioEncoder) -> Embedder | None:
    """The second release kept no record, so look for the layer that reproduces one of its embeddings."""
    found = ((row, track) for row, track in enumerate(index) if has_content(track.audio, track.audio_digest))
    for row, track in itertools.islice(found, SAMPLES_COMPARED):
        with suppress(DecodeError):
            for layer, vector in enumerate(
                Embedder(model, reduce=summed).array(blocks_of(Path(track.audio), model.sample_rate))
            ):
                if agree(index.vectors[row][None], vector[None], rounding_tolerance(model.device.type)):
                    return Embedder(model, [layer], reduce=summed)
    return None


def query_embedder(index: Index, given: str | None) -> Embedder:
    """Return an embedder for the layer that the index holds. `given` is the user's --model."""
    places = [given] if given else _recorded_places(index)
    for place in places:
        model = placed(load_encoder(place), "fp32")
        if embedder := (_as_recorded if index.work.settings else _as_reproduced)(index, model):
            return embedder
    if not index.work.settings:
        raise UserError(
            f"{places[0]} does not reproduce the embeddings in {index.folder}, or their audio has moved. Run "
            "`mert embed` again with the model and the options that made them, so that the folder records both."
        )
    was = "" if given else ", although it was at that path; its run may have trained further"
    raise UserError(f"{places[0]} is not the model that made {index.folder}{was}. {_FIX}")
