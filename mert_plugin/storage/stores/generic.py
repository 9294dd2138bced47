"""A store at any URL that fsspec knows, such as `gs://`, `az://`, `hf://` or `https://`."""

import re
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

from mert_plugin.errors import UserError
from mert_plugin.storage.stores.base import Entry, RemoteStore

_VERSION_FIELDS = ("ETag", "etag", "generation", "blob_id", "md5Hash", "mtime", "Last-Modified", "created")


class FsspecStore(RemoteStore):
    def connect(self) -> Any:
        import fsspec

        try:
            return fsspec.filesystem(self.location.scheme, skip_instance_cache=True, use_listings_cache=False)
        except ValueError:
            raise UserError(f"{self.location} has an unknown scheme. Use s3://, gs://, https:// or a path.") from None
        except ImportError as error:
            raise UserError(f"Reading {self.location} needs another package: {error}") from None

    @property
    def _is_http(self) -> bool:
        return self.location.scheme in ("http", "https")

    def _path(self, name: str) -> str:
        return str(self.client._strip_protocol(str(self.location / (quote(name) if self._is_http else name))))

    def _entry(self, name: str, info: dict[str, Any]) -> Entry:
        return Entry(name, int(info["size"]), next((str(info[key]) for key in _VERSION_FIELDS if info.get(key)), ""))

    def _inherits(self, *methods: str) -> bool:
        """Whether the file system leaves these to fsspec's generic code."""
        kinds = type(self.client).__mro__
        own = (vars(kind) for kind in kinds if kind.__module__ not in ("fsspec.spec", "fsspec.asyn"))
        return not any(method in defined for defined in own for method in methods)

    def list_once(self, folder: str, page: Any) -> tuple[list[Entry], Any]:
        """fsspec's own walk takes a folder that fails for an empty one. So here a page is a folder, and is retried."""
        (here, *waiting), root = page or [self._path(folder).rstrip("/")], self._path("").rstrip("/") + "/"
        try:
            if self._inherits("find", "_find"):
                found = self.client.ls(here + "/" * self._is_http, detail=True)
            else:
                found = [{**info, "name": path} for path, info in self.client.find(here, detail=True).items()]
        except FileNotFoundError:
            if page and self._is_http:
                raise OSError(f"{here} is listed, but was not found") from None
            found = []
        except Exception as error:
            raise _plain(error) from None
        entries, folders = [], []
        for info in sorted(found, key=lambda info: info["name"]):
            below = (path := info["name"]).removeprefix(f"{here}/").rstrip("/")
            is_navigation = self._is_http and re.search(r"[?#]|(^|/)\.\.?(/|$)", below)
            if not path.startswith(f"{here}/") or not below or is_navigation:
                continue
            if info["type"] == "directory":
                folders.append(path.rstrip("/"))
            elif not path.endswith("/"):
                name = unquote(path.removeprefix(root)) if self._is_http else path.removeprefix(root)
                entries.append(self.stat_once(name) if info.get("size") is None else self._entry(name, info))
        return entries, list(dict.fromkeys([*folders, *waiting])) or None

    def stat_once(self, name: str) -> Entry:
        try:
            info = self.client.info(self._path(name))
        except FileNotFoundError as error:  # which fsspec raises for every HTTP failure
            if self._is_http and error.__cause__ and getattr(error.__cause__, "status", None) != 404:
                raise _plain(error.__cause__) from None
            raise
        if info["type"] != "file" or info.get("size") is None:
            raise FileNotFoundError(str(self.location / name))
        return self._entry(name, info)

    def read_once(self, name: str, start: int, length: int | None) -> bytes:
        end = None if length is None else start + length
        options = {"cache_type": "none"} if self._inherits("cat_file", "_cat_file") else {}  # or it reads 5 MB ahead
        try:
            content: bytes = self.client.cat_file(
                self._path(name), start=start if start or end else None, end=end, **options
            )
        except Exception as error:
            if getattr(error, "status", None) == 416:  # the range starts after the end
                return b""
            raise _plain(error) from None
        if length is not None and len(content) > length:
            raise PermissionError("the server does not support ranged reads")
        return content

    def write_once(self, name: str, content: bytes | Path, only_if_absent: bool) -> None:
        if self._is_http:
            raise PermissionError("an HTTP server can only be read")
        if isinstance(content, Path):
            self.client.put_file(str(content), self._path(name))
        else:
            self.client.pipe_file(self._path(name), content, **({"mode": "create"} if only_if_absent else {}))

    def delete_once(self, name: str) -> None:
        self.client.rm_file(self._path(name))


def _plain(error: BaseException) -> BaseException:
    """A `PermissionError` for an HTTP refusal, so that it is not retried."""
    status = getattr(error, "status", None)
    return PermissionError(f"the server refused, with status {status}") if status in (401, 403) else error
