"""Score the usual tool on the held-out rows of a finished `mert finetune`, beside the fine-tuned model.

For beats that is librosa's tracker. For keys it is the template that correlates best with the mean of librosa's
chromagram, among the rotations of Krumhansl and Kessler's major and minor profiles.
"""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

import librosa
import numpy as np

from benchmarks.songs.midi import PROFILES
from mert_plugin.core.commands import table
from mert_plugin.core.errors import UserError
from mert_plugin.core.files import read_json
from mert_plugin.evaluation.kinds import Beats, Kind, Metrics
from mert_plugin.evaluation.suites import Task
from mert_plugin.evaluation.supervised import clip_file, with_stored_splits
from mert_plugin.evaluation.table import read_table
from mert_plugin.inference.export.model_card import RESULT

RATE_HZ = 22050  # for which librosa's defaults were chosen
TOOLS = {"beats": "librosa's tracker", "key": "Chroma templates"}
_TEMPLATES = np.array([np.roll(PROFILES[mode], tonic) for mode in ("major", "minor") for tonic in range(12)])


def template_scores(audio: np.ndarray) -> np.ndarray:
    """Return the correlation with each of the 24 keys, in the order of `music.keys.KEYS`."""
    chroma = librosa.feature.chroma_cqt(y=audio, sr=RATE_HZ).mean(axis=1)
    return np.corrcoef(chroma, _TEMPLATES)[0, 1:]


def measure_tool(kind: Kind, rows: Sequence[int], data: Path) -> Metrics:
    clips = (librosa.load(clip_file(data, row), sr=RATE_HZ)[0] for row in rows)
    if isinstance(kind, Beats):
        return kind.measure_beats(rows, [librosa.beat.beat_track(y=y, sr=RATE_HZ, units="time")[1] for y in clips])
    return kind.measure(rows, [template_scores(clip)[None] for clip in clips])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run", type=Path, metavar="RUN_DIR", help="the --out folder of `mert finetune`")
    parser.add_argument("labels", type=Path, metavar="LABELS.csv", help="the table that it was given")
    arguments = parser.parse_args()
    result, data = read_json(arguments.run / RESULT), arguments.run / "data"
    if result["kind"] not in TOOLS:
        raise UserError(f"{arguments.run} has learnt the kind {result['kind']}. Give a run for beats or keys.")
    task = Task(result["target"], arguments.labels.absolute(), (result["target"],), result["kind"])
    labels = with_stored_splits(read_table(task), data)
    assert labels is not None and labels.splits is not None
    held_out = "test" if "test" in labels.splits else "valid"
    rows = [row for row, split in enumerate(labels.splits) if split == held_out]
    scores = {
        "Fine-tuned": result["score"],
        "Frozen probe": result["frozen_probe"]["score"],
        TOOLS[result["kind"]]: measure_tool(labels.kind, rows, data).score(np.ones(len(rows))),
    }
    print(f"{result['metric']} on {len(rows)} held-out rows")
    print(table([(name, f"{100 * score:.1f}") for name, score in scores.items()]))


if __name__ == "__main__":
    try:
        main()
    except UserError as error:
        sys.exit(str(error))
