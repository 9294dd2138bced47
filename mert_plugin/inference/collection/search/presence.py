"""Check the tracks that a search is about to name against the files as they are now."""

import logging
import os
from collections.abc import Iterable
from pathlib import Path

from mert_plugin.errors import listed
from mert_plugin.inference.collection.journal import Entry, audio_stamp, has_content, is_intact

logger = logging.getLogger(__name__)


class Presence:
    def __init__(self, folder: Path, tracks: Iterable[Entry]) -> None:
        """If none of `tracks` has its audio, the embeddings were copied without the music, and missing audio counts."""
        self._folder = folder
        self.has_no_audio = not any(os.path.exists(track.audio) for track in tracks)
        self._outdated: dict[str, None] = {}

    def __call__(self, track: Entry) -> bool:
        """Tell whether the track's embedding is still there, and is that of the audio at its path."""
        result = f"{self._folder}/{track.name}"
        if not (is_intact(track, result) if track.result_digest else os.path.exists(result)):
            return False
        if not (stamp := audio_stamp(track.audio)) and self.has_no_audio:
            return True
        if stamp and (stamp == track.audio_stamp or has_content(track.audio, track.audio_digest)):
            return True
        self._outdated[track.audio] = None
        return False

    def warn(self) -> None:
        if self.has_no_audio:
            logger.warning(
                "The audio is not where it was embedded, so these paths may be out of date. If it has moved, run "
                "`mert embed` on its new place."
            )
        if self._outdated:
            logger.warning(
                "Left out audio that was moved, changed or deleted after it was embedded: %s. Run `mert embed` again "
                "to find what was moved or changed.",
                listed(self._outdated, 3),
            )
