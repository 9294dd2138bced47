"""Locations: a local path, or a URL such as `s3://bucket/corpus`."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from mert_plugin.core.errors import UserError

_URL = re.compile(r"([A-Za-z][A-Za-z0-9+.-]+)://(.*)", re.DOTALL)


@dataclass(frozen=True)
class Url:
    """A URL that holds no keys. It can be joined and named like a path; `store_at` reads and writes there."""

    scheme: str
    path: str  # the bucket or host, and what follows it

    def __str__(self) -> str:
        return f"{self.scheme}://{self.path}"

    def __truediv__(self, name: str) -> "Url":
        return Url(self.scheme, f"{self.path}/{name}") if name else self

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def parent(self) -> "Url":
        return Url(self.scheme, self.path.rpartition("/")[0] or self.path)

    def resolve(self) -> "Url":
        return self


Location = Path | Url


def is_url(text: object) -> bool:
    match = _URL.fullmatch(str(text))
    return match is not None and match[1].lower() != "file"


def parse_url(text: str) -> Url:
    """Refuses a URL that holds keys, without repeating them, since a run's config and log record its corpus."""
    scheme, _, path = text.partition("://")
    scheme, host = scheme.lower(), path.partition("/")[0]
    has_password = "@" in host or re.match(r"[^/]*:(?!\d+(/|$)).*@", path, re.DOTALL)  # a secret may hold a slash
    if has_password or "?" in path:
        raise UserError(
            f"The {scheme}:// URL has a user name, a password or a `?` query, which would end up in logs and "
            "checkpoints. Give the plain URL, and put the keys in the usual variables, such as AWS_ACCESS_KEY_ID and "
            "AWS_SECRET_ACCESS_KEY."
        )
    if not host or not path.isprintable() or "::" in path or {".", ".."} & set(path.split("/")):
        raise UserError(f"{text!r} is not a plain URL of a bucket or host. Write it as {scheme}://BUCKET/FOLDER.")
    return Url(scheme, path.rstrip("/"))


def location(text: str | Location) -> Location:
    """A URL or an absolute path, from a user's argument. Symbolic links in a path are kept."""
    if isinstance(text, Url):
        return text
    if is_url(text):
        return parse_url(str(text))
    return Path(os.path.abspath(os.path.expanduser(str(text).removeprefix("file://"))))
