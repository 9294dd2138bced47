"""Write the files with which TensorBoard's projector shows a collection."""

import os
import re
from pathlib import Path

import numpy as np

from mert_plugin.errors import UserError
from mert_plugin.inference.collection.search.index import Index
from mert_plugin.inference.collection.search.presence import Presence
from mert_plugin.runtime.parallel import batches
from mert_plugin.storage.digests import digest
from mert_plugin.storage.outputs import Work, claimed

MOST_POINTS = 100_000  # the projector loads no more
_CONFIG = """embeddings {
  tensor_name: "tracks"
  tensor_path: "vectors.tsv"
  metadata_path: "tracks.tsv"
}
"""
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]")


def one_line(path: str) -> str:
    """Spell out the tabs, line breaks, control codes and undecodable bytes of a file name, as in `a\\tb.mp3`."""
    return _UNPRINTABLE.sub(lambda found: found[0].encode("unicode_escape").decode(), path)


def _labels(path: str) -> str:
    """Return a row of tracks.tsv. A name that a spreadsheet would take for a formula gets `./` in front."""
    folder, name = os.path.split(one_line(path))
    return "\t".join([name if name[:1].isalnum() else f"./{name}", folder])


def write_projector(index: Index, out: Path) -> int:
    """Write the whitened vectors, so that the projector's cosine is that of a search. Return how many there are."""
    presence = Presence(index.folder, index)
    rows = [row for row in index.spread(MOST_POINTS) if presence(index[row])]
    presence.warn()
    if not rows:
        raise UserError(f"None of the tracks in {index.folder} is up to date. Run `mert embed` again.")
    places = os.path.realpath(index.folder), os.path.relpath(os.path.realpath(index.folder), os.path.realpath(out))
    work = Work(subjects={index.folder.name: [digest(place) for place in places]})
    with claimed(out, "similar") as output:
        output.require_same(work)
        with open(output.staged / "vectors.tsv", "wb") as file:
            for batch in batches(rows, 4096):
                np.savetxt(file, index.whitening.directions(index.vectors[batch]), "%.4g", "\t")
        lines = ["track\tfolder", *(_labels(index[row].audio) for row in rows), ""]
        (output.staged / "tracks.tsv").write_text("\n".join(lines), encoding="utf-8")
        (output.staged / "projector_config.pbtxt").write_text(_CONFIG)
        output.publish(work)
    return len(rows)
