"""The cache of features, named by the content of the audio and of the source. It may be deleted at any time."""

import tempfile
from collections.abc import Generator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mert_plugin.core.errors import UserError
from mert_plugin.core.files import digest, whole_file
from mert_plugin.dsp import fingerprints
from mert_plugin.dsp.fingerprints import Fingerprint

VERSION = 2  # raise it when features are made differently
HEADER_BYTES = 8  # the number of layers and the width; float32 [samples, layers, width] follows


class Sound(NamedTuple):
    """What identifies the audio of a file, whatever its format."""

    digest: str  # of the decoded samples
    fingerprint: Fingerprint


def _damaged(path: Path) -> UserError:
    path.unlink(missing_ok=True)
    return UserError(f"{path} was damaged, and has been removed. Run the same command again.")


class FeatureCache:
    """A clip's features have `rate_hz` samples a second, or one sample in all if `rate_hz` is 0."""

    def __init__(self, folder: Path, decoded_hz: int) -> None:
        self.folder = folder / f"{VERSION}-{decoded_hz}"
        self.decoded_hz = decoded_hz

    def features(self, source: str, rate_hz: int, clip: str) -> Path:
        return self.folder / source / clip[:2] / f"{clip}.{rate_hz}"

    def sound_file(self, file: str) -> Path:
        return self.folder / f"sounds-{fingerprints.VERSION}" / file[:2] / file

    def links_file(self, clips: Sequence[str]) -> Path:
        """Return where the matches among these clips are cached."""
        return self.folder / f"links-{fingerprints.VERSION}" / f"{digest(clips)}.json"

    def write_sound(self, file: str, sound: Sound) -> None:
        self.sound_file(file).parent.mkdir(parents=True, exist_ok=True)
        with whole_file(self.sound_file(file), sync=False) as out:
            out.write(sound.digest.encode() + b"\n" + sound.fingerprint.to_bytes())

    def read_sound(self, file: str) -> Sound:
        try:
            samples, _, data = self.sound_file(file).read_bytes().partition(b"\n")
            return Sound(samples.decode(), Fingerprint.from_bytes(data))
        except (OSError, ValueError):
            raise _damaged(self.sound_file(file)) from None

    def _read(self, path: Path) -> np.ndarray:
        try:
            layers, width = np.fromfile(path, np.int32, 2)
            return np.memmap(path, np.float32, "r", HEADER_BYTES).reshape(-1, layers, width)
        except (OSError, ValueError):
            raise _damaged(path) from None

    def counts(self, source: str, rate_hz: int, clips: Sequence[str]) -> list[int]:
        """Return how many samples each clip has."""
        return [len(self._read(self.features(source, rate_hz, clip))) if rate_hz else 1 for clip in clips]

    def layers(
        self, source: str, rate_hz: int, clips: Sequence[str], counts: Sequence[int]
    ) -> Generator[np.ndarray, None, None]:
        """Yield each layer as [samples of all clips, width], through a file, since all may not fit in memory."""
        _, layers, width = self._read(self.features(source, rate_hz, clips[0])).shape
        with tempfile.TemporaryFile(dir=self.folder) as spool:
            start, total = 0, sum(counts)
            for clip, count in zip(clips, counts):
                values = self._read(self.features(source, rate_hz, clip))
                for layer in range(layers):
                    spool.seek(4 * width * (layer * total + start))
                    spool.write(values[:, layer].tobytes())
                start += count
            spool.flush()
            for layer in range(layers):
                yield np.asarray(np.memmap(spool, np.float32, "r", 4 * width * layer * total, (total, width)))
