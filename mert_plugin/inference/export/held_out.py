"""A fine-tuned model's held-out score. It is stored with a digest of the weights, and is quoted only for those."""

from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from mert_plugin.checkpoints.format import Checkpoint
from mert_plugin.checkpoints.huggingface import read_folder
from mert_plugin.checkpoints.weights import weights_identity
from mert_plugin.errors import UserError
from mert_plugin.storage.text import read_json
from mert_plugin.storage.writes import write_json

RESULT = "result.json"  # in the run folder of a fine-tuning
SCORE_FILE = "held_out_score.json"  # in its export, so that an export of the export has the score too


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
