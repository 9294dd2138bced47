"""The one exception that ends in a message instead of a traceback, and the exit statuses."""

import difflib
from collections.abc import Iterable

EXIT_FAILED = 1
EXIT_MISTAKE = 2
EXIT_STOPPED = 75  # EX_TEMPFAIL: saved, and the same command continues


class UserError(Exception):
    """Something the user can mend. The message names the cause and the mend."""


def suggestion(word: str, known: Iterable[str]) -> str:
    """' Did you mean X?' for the nearest of `known`, or nothing."""
    by_lower = {name.lower(): name for name in known}
    near = difflib.get_close_matches(word.lower(), by_lower, n=1, cutoff=0.5)
    return f" Did you mean {by_lower[near[0]]}?" if near else ""


def listed(items: Iterable[object], most: int = 8) -> str:
    """A comma-separated list, cut short after `most` items."""
    words = [str(item) for item in items]
    return ", ".join(words[:most]) + (f" and {len(words) - most} more" if len(words) > most else "")
