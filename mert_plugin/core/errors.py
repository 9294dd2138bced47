"""The one exception that ends in a message instead of a traceback, and the exit statuses."""

import difflib
import errno
import os
from collections.abc import Iterable

EXIT_FAILED = 1
EXIT_MISTAKE = 2
EXIT_STOPPED = 75  # EX_TEMPFAIL: saved, and the same command continues


class UserError(Exception):
    """An error that the user can fix. The message names the cause and the fix."""


def lack_of_space(error: BaseException | None) -> str | None:
    """Return the reason if `error` was caused by a full disk, a quota or a file-size limit.

    torch raises a RuntimeError in place of the OSError, and safetensors only quotes it.
    """
    while error is not None:
        for number in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            if getattr(error, "errno", None) == number or os.strerror(number) in str(error):
                return os.strerror(number)
        error = error.__cause__ or error.__context__
    return None


def suggestion(word: str, known: Iterable[str]) -> str:
    """' Did you mean X?' for the nearest of `known`, or nothing."""
    by_lower = {name.lower(): name for name in known}
    near = difflib.get_close_matches(word.lower(), by_lower, n=1, cutoff=0.5)
    return f" Did you mean {by_lower[near[0]]}?" if near else ""


def listed(items: Iterable[object], most: int = 8) -> str:
    """A comma-separated list, cut short after `most` items."""
    words = [str(item) for item in items]
    return ", ".join(words[:most]) + (f" and {len(words) - most} more" if len(words) > most else "")
