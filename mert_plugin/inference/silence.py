"""Where a track is silent."""

from collections.abc import Iterable, Iterator

import numpy as np
from scipy import ndimage

_STEPS_PER_SECOND = 50
_REACH_STEPS = 3  # a sound counts for so many steps on each side
_SILENT_SHARE = 1e-3  # of the track's highest peak, which is 60 dB below it
_DITHER_PEAK = 1e-4  # three steps of 16-bit audio


class PeakMeter:
    def __init__(self, rate_hz: int) -> None:
        self._rate_hz, self._step_samples = rate_hz, rate_hz // _STEPS_PER_SECOND
        self._peaks: list[np.ndarray] = []
        self._rest = np.zeros(0, np.float32)
        self.samples = 0

    def through(self, blocks: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
        """Yield a track's blocks unchanged, and measure them."""
        for block in blocks:
            levels = np.concatenate([self._rest, np.abs(block)])
            whole, self._rest = np.split(levels, [len(levels) - len(levels) % self._step_samples])
            self._peaks.append(whole.reshape(-1, self._step_samples).max(axis=1))
            self.samples += len(block)
            yield block

    @property
    def is_all_silent(self) -> bool:
        return all(levels.max(initial=0) < _DITHER_PEAK for levels in (*self._peaks, self._rest))

    def is_silent(self, times: np.ndarray) -> np.ndarray:
        """Tell for each time, in seconds, whether the measured track is silent around it."""
        peaks = np.concatenate([*self._peaks, [self._rest.max(initial=0)]])
        is_quiet = ndimage.maximum_filter1d(peaks, 2 * _REACH_STEPS + 1) < max(
            _SILENT_SHARE * peaks.max(), _DITHER_PEAK
        )
        return is_quiet[(times * self._rate_hz // self._step_samples).astype(int).clip(0, len(peaks) - 1)]
