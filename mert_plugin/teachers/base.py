"""The base class of teachers."""

from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import torch
from torch import Tensor, nn

from mert_plugin.config.task import SAMPLE_RATE_HZ, LabelSet, code_symbols, teacher_name
from mert_plugin.core.errors import UserError
from mert_plugin.dsp.spectra import Examples
from mert_plugin.teachers import CORPUS_HOP_SAMPLES, teacher_class


@dataclass(frozen=True)
class Setup:
    """The settings and resources with which a teacher is built."""

    sample_rate_hz: int = SAMPLE_RATE_HZ
    hop_samples: int = CORPUS_HOP_SAMPLES
    device: torch.device = torch.device("cpu")  # to fit on
    # During training:
    labels: tuple[str, ...] = ()  # the teacher's label sets that the run uses
    codes: int = 0  # model.rq_codebook_size
    bands: int = 120  # model.melrvq_bands
    tokenizer_updates: int = 4000  # model.tokenizer_updates
    # For a corpus:
    folder: Path | None = None  # where it stores what it fits or downloads
    examples: Examples | None = None
    model: str | None = None  # --teacher-model
    layer: int | None = None  # --teacher-layer

    @property
    def rate_hz(self) -> float:
        return self.sample_rate_hz / self.hop_samples

    def label_count(self, samples: int) -> int:
        return -(-samples // self.hop_samples)


class Teacher(nn.Module):
    """Outputs one code per label set and hop. The same object can label a corpus or a training batch."""

    name: ClassVar[str]
    codebooks: dict[str, int]  # the name of each label set, NAME_PART, and its number of codes
    identity: str  # changes whenever the codes would
    batch_clips = 1  # clips per batch when labelling a corpus

    def __init__(self, setup: Setup) -> None:
        super().__init__()
        self.setup = setup

    def forward(self, waveforms: Tensor, lengths: Tensor | None = None) -> Tensor:
        """Map audio [clips, samples], zero beyond `lengths`, to codes [sets, clips, at least ceil(samples / hop)]."""
        raise NotImplementedError

    def train(self, mode: bool = True) -> "Teacher":
        """Stay in eval mode, even inside a model that is training."""
        return super().train(False)

    def corpus_folder(self) -> Path:
        if self.setup.folder is None:
            raise UserError(
                f"The {self.name} teacher can only label a corpus in advance. Remove it from task.online_teachers, "
                f"and run `mert prepare DATA --teacher {self.name}`."
            )
        return self.setup.folder

    def label_set(self, label: str) -> LabelSet:
        """Describe one of this teacher's label sets, as computed during training."""
        if label not in self.codebooks:
            raise UserError(f"task.labels names {label}, but that teacher gives {', '.join(self.codebooks)}.")
        return LabelSet(label, self.setup.rate_hz, code_symbols(self.codebooks[label]), self.name, self.identity)


def build_teacher(name: str, setup: Setup) -> Teacher:
    """Build a frozen teacher with a fixed seed, leaving the caller's random state unchanged."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        teacher = teacher_class(name)(setup)
    for label in teacher.codebooks:
        if teacher_name(label) != name:
            raise UserError(f"The {name} teacher has a label set {label}. Begin the name with `{name}_`.")
    return teacher.eval().requires_grad_(False)
