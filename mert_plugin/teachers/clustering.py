"""The teachers that are fitted on the corpus itself, and so need no download."""

import logging
import zipfile
from abc import abstractmethod
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from mert_plugin.config.task import FITTED_BY_RUN
from mert_plugin.core.errors import UserError
from mert_plugin.core.files import whole_file
from mert_plugin.data.provenance import identity_of_arrays
from mert_plugin.dsp.spectra import MEL_BINS, OCTAVES, ConstantQ, Examples, LogMel, plain_linear
from mert_plugin.teachers import register_teacher
from mert_plugin.teachers.base import Setup, Teacher

logger = logging.getLogger(__name__)

TEACHER_FORMAT = 1
FRAMES_PER_CODE = 100  # summed over all codebooks, since each residual stage overfits its sample a little
LEAST_FRAME_LIMIT = 150_000
_KMEANS_FRAMES = 1_700_000  # frames that one codebook sees, over up to six epochs of its sample


def _centroids(frames: Tensor, count: int) -> Tensor:
    from sklearn.cluster import MiniBatchKMeans

    means = MiniBatchKMeans(
        count,
        init="random",
        n_init=1,
        batch_size=4096,
        max_iter=min(6, max(2, _KMEANS_FRAMES // len(frames))),
        max_no_improvement=None,
        compute_labels=False,
        random_state=0,
    )
    return torch.from_numpy(means.fit(frames.cpu().numpy()).cluster_centers_).to(frames.device)


def _nearest(frames: Tensor, centroids: Tensor) -> Tensor:
    bias, parts = centroids.square().sum(dim=1) / -2, frames.split(2048 if frames.is_cpu else 32768)
    return torch.cat([plain_linear(part, centroids, bias).max(dim=1).indices for part in parts])


def residual_centroids(frames: Tensor, sizes: Sequence[int]) -> list[Tensor]:
    """Fit k-means to `frames` [frames, values], and each further codebook to what the earlier ones left over."""
    codebooks = []
    for size in sizes:
        codebooks.append(centroids := _centroids(frames, size))
        frames = frames - centroids[_nearest(frames, centroids)]
    return codebooks


def residual_codes(frames: Tensor, codebooks: Sequence[Tensor]) -> list[Tensor]:
    codes = []
    for centroids in codebooks:
        codes.append(_nearest(frames, centroids))
        frames = frames - centroids[codes[-1]]
    return codes


class FittedTeacher(Teacher):
    """A teacher that clusters log-mel frames, or any other features that `_features` returns."""

    FEATURE = "mel"  # the feature that is standardised

    def __init__(self, setup: Setup, bins: int = MEL_BINS) -> None:
        super().__init__(setup)
        self._log_mel = LogMel(setup.sample_rate_hz, setup.hop_samples, bins)

    def _load_or_fit(self) -> None:
        self.to(self.setup.device)
        file = self.corpus_folder() / "fitted.npz"
        if not file.is_file() and (examples := self.setup.examples):
            fitted = {name: tensor.cpu().numpy() for name, tensor in self._fit_on(examples).items()}
            with whole_file(file) as out:
                np.savez(out, format=TEACHER_FORMAT, **fitted)  # type: ignore[arg-type]
        try:
            with np.load(file) as stored:
                arrays = dict(stored)
        except (OSError, ValueError, EOFError, zipfile.BadZipFile):
            raise UserError(
                f"{file} is damaged. Restore it; or remove it, which gives every clip new labels."
            ) from None
        if arrays.pop("format") > TEACHER_FORMAT:
            raise UserError(f"{file} has a format too new for this release. Upgrade mert_plugin.")
        self.identity = identity_of_arrays(arrays.values())
        for name, array in arrays.items():
            self.register_buffer(name, torch.from_numpy(array).to(self.setup.device))

    def _features(self, waveforms: Tensor) -> dict[str, Tensor]:
        """Return features by name, each [clips, frames, values]."""
        return {"mel": self._log_mel(waveforms)}

    def _frames(self, waveforms: Tensor) -> dict[str, Tensor]:
        count = self.setup.label_count(waveforms.shape[1])
        return {name: x[:, :count].flatten(0, 1) for name, x in self._features(waveforms).items()}

    def _fit_on(self, examples: Examples) -> dict[str, Tensor]:
        wanted = FRAMES_PER_CODE * sum(self.codebooks.values())
        (count, clips), limit = examples(wanted / self.setup.rate_hz), max(wanted, LEAST_FRAME_LIMIT)
        logger.info("Fitting the %s teacher on %d excerpts.", self.name, count)
        rng, picked = np.random.default_rng(0), []
        for clip in clips:
            features = self._frames(clip[None].to(self.setup.device))
            rows = torch.from_numpy(rng.permutation(len(features[self.FEATURE]))[: -(-limit // count)])
            picked.append({name: x[rows] for name, x in features.items()})
        frames = {name: torch.cat([clip[name] for clip in picked]) for name in picked[0]}
        main, key = frames[self.FEATURE], self.FEATURE
        if len(main) < (needed := max(self.codebooks.values())):
            raise UserError(
                f"The {self.name} teacher needs at least {needed / self.setup.rate_hz:.0f} s of training audio, and "
                f"the corpus has {len(main) / self.setup.rate_hz:.0f} s. Add music, or train on rq labels."
            )
        # One scale for all bins, so that distances stay those between log spectra.
        mean, scale = main.mean(dim=0), main.std().clamp(min=1e-3)
        return {f"{key}_mean": mean, f"{key}_scale": scale, **self._fit({**frames, key: (main - mean) / scale})}

    def forward(self, waveforms: Tensor, lengths: Tensor | None = None) -> Tensor:
        frames, key = self._frames(waveforms), self.FEATURE
        frames[key] = (frames[key] - self.get_buffer(f"{key}_mean")) / self.get_buffer(f"{key}_scale")
        return torch.stack([codes.view(len(waveforms), -1) for codes in self._codes(frames)])

    @abstractmethod
    def _fit(self, frames: dict[str, Tensor]) -> dict[str, Tensor]:
        """Fit and return the centroids of each label set."""

    @abstractmethod
    def _codes(self, frames: dict[str, Tensor]) -> list[Tensor]:
        """Return the codes [frames] of each label set."""


@register_teacher("kmeans")
class KMeansTeacher(FittedTeacher):
    """The MERT paper's two label sets: k-means clusters of log-mel frames and of chroma frames."""

    _FEATURES = (("kmeans_logmel", "mel"), ("kmeans_chroma", "chroma"))

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.codebooks = {"kmeans_logmel": 300, "kmeans_chroma": 200}
        self._cqt = ConstantQ(12 * OCTAVES, setup.sample_rate_hz, setup.hop_samples)
        self._load_or_fit()

    def _features(self, waveforms: Tensor) -> dict[str, Tensor]:
        chroma = self._cqt(waveforms).unflatten(-1, (OCTAVES, 12)).sum(dim=-2)
        return {**super()._features(waveforms), "chroma": F.normalize(chroma, dim=-1, eps=1e-3)}

    def _fit(self, frames: dict[str, Tensor]) -> dict[str, Tensor]:
        return {name: _centroids(frames[feature], self.codebooks[name]) for name, feature in self._FEATURES}

    def _codes(self, frames: dict[str, Tensor]) -> list[Tensor]:
        return [_nearest(frames[feature], self.get_buffer(name)) for name, feature in self._FEATURES]


class ResidualTeacher(FittedTeacher):
    """Residual vector quantisation: each codebook quantises what the earlier ones left over."""

    def _fit(self, frames: dict[str, Tensor]) -> dict[str, Tensor]:
        return dict(zip(self.codebooks, residual_centroids(frames[self.FEATURE], list(self.codebooks.values()))))

    def _codes(self, frames: dict[str, Tensor]) -> list[Tensor]:
        return residual_codes(frames[self.FEATURE], list(map(self.get_buffer, self.codebooks)))


@register_teacher("melrvq")
class MelRvqTeacher(ResidualTeacher):
    """Residual codes of log-mel frames, as in MuQ. As an online teacher, it is fitted when the run starts."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup, setup.bands)
        if not setup.labels:
            self.codebooks = {f"melrvq_{index}": 1024 for index in range(8)}
            self._load_or_fit()
            return
        self.codebooks = {f"melrvq_{index}": setup.codes for index in range(len(setup.labels))}
        self.identity = FITTED_BY_RUN
        self.register_buffer("mel_mean", torch.zeros(setup.bands))
        self.register_buffer("mel_scale", torch.ones(()))
        for name in self.codebooks:
            self.register_buffer(name, torch.zeros(setup.codes, setup.bands))

    def fit_to(self, examples: Examples) -> None:
        self.load_state_dict(self._fit_on(examples))
