"""The stores at URLs: S3 through botocore, and all others through fsspec."""

import base64
import functools
import hashlib
import http.client
import io
import logging
import os
import re
import ssl
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote, urlsplit

from mert_plugin.core.errors import UserError
from mert_plugin.core.stores import Entry, RemoteStore, missing_extra
from mert_plugin.core.urls import Url

logger = logging.getLogger(__name__)


_VERSION_FIELDS = ("ETag", "etag", "generation", "blob_id", "md5Hash", "mtime", "Last-Modified", "created")


class FsspecStore(RemoteStore):
    """A store at any URL that fsspec knows, such as `gs://`, `az://`, `hf://` or `https://`."""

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


# Ranged reads of presigned URLs over kept-alive connections. They take a small part of the CPU time of a botocore call,
# which would otherwise cost a loader worker more than decoding the crop does.

SIGNED_SECONDS = 600  # how long a signature is valid; it is used for half of that
_MOST_SIGNATURES = 50_000


class SignedReads:
    """For the threads of one process. `sign` gives the presigned URL of a file."""

    def __init__(self, sign: Callable[[str], str], certificates: str | None, timeout_seconds: float) -> None:
        self._sign, self._certificates, self._timeout_seconds = sign, certificates, timeout_seconds
        self._targets: dict[str, tuple[float, str]] = {}  # when to sign again, and the path with its signature
        self._idle: list[http.client.HTTPConnection] = []
        self._host = ""
        self._tls: ssl.SSLContext | None = None

    def read(self, name: str, start: int, length: int) -> bytes | None:
        """None if the server does anything but send that range, or report a passing fault, which raises `OSError`."""
        target, headers = self._target(name), {"Range": f"bytes={start}-{start + length - 1}"}
        while True:
            try:
                connection, is_reused = self._idle.pop(), True
            except IndexError:
                connection, is_reused = self._connect(), False
            try:
                connection.request("GET", target, headers=headers)
                answer = connection.getresponse()
                break
            except (OSError, http.client.HTTPException) as error:
                connection.close()
                if not is_reused or isinstance(error, TimeoutError):  # else the server has closed an idle connection
                    raise OSError(f"{self._host}: {str(error) or type(error).__name__}") from None
        try:
            if answer.status >= 500 or answer.status == 429:
                raise OSError(f"HTTP status {answer.status} ({answer.reason})")
            if answer.status not in (200, 206) or not answer.getheader("Content-Range", "").startswith(
                f"bytes {start}-"
            ):
                self._targets.pop(name, None)
                connection.close()
                return None
            content = answer.read()
        except BaseException:
            connection.close()
            raise
        self._idle.append(connection)
        return content

    def _target(self, name: str) -> str:
        until, target = self._targets.get(name, (0.0, ""))
        if time.time() >= until:
            url = urlsplit(self._sign(name))
            if url.scheme == "https" and self._tls is None:
                self._tls = ssl.create_default_context(cafile=self._certificates)
            if len(self._targets) >= _MOST_SIGNATURES:
                self._targets.clear()
            self._host, target = url.netloc, f"{url.path}?{url.query}".removesuffix("?")
            self._targets[name] = time.time() + SIGNED_SECONDS / 2, target
        return target

    def _connect(self) -> http.client.HTTPConnection:
        if self._tls is None:
            return http.client.HTTPConnection(self._host, timeout=self._timeout_seconds)
        return http.client.HTTPSConnection(self._host, timeout=self._timeout_seconds, context=self._tls)


_CONNECTIONS = 256
_CONNECT_SECONDS, _READ_SECONDS = 5, 20
_MOST_REFUSED = 200  # signed URLs in a row, as under a bucket policy that forbids them; then they are given up
_RETRIED_CODES = {"RequestTimeout", "BadDigest", "IncompleteBody", "ConditionalRequestConflict", "OperationAborted"}
_KEYS_FIX = "Check AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and AWS_ENDPOINT_URL, or your AWS profile"
_AMAZON = r"https://s3[\w.-]*\.amazonaws\.com"


class _Unsupported(PermissionError):
    """The server lacks a feature of the protocol."""


class S3Store(RemoteStore):
    """A store on Amazon S3, or on any server that speaks its protocol (set AWS_ENDPOINT_URL).

    It uses botocore directly: s3fs does not survive a fork, and the loader forks.
    """

    def __init__(self, url: Url) -> None:
        super().__init__(url)
        self._bucket, _, prefix = url.path.partition("/")
        self._prefix = f"{prefix}/" if prefix else ""
        self._session: Any = None  # forked workers inherit it with its credentials, so they do not all ask at once
        self._signed: dict[int, SignedReads] = {}  # by process
        self._refused_signatures, self._has_keys = 0, True
        self._region: str | None = None  # of the bucket, once the server has named it

    @staticmethod
    def is_configured() -> bool:
        return bool(os.environ.get("AWS_ACCESS_KEY_ID") or os.environ.get("AWS_PROFILE"))

    def connect(self) -> Any:
        try:
            from botocore import UNSIGNED, config, exceptions, httpsession, session, utils
        except ImportError:
            raise missing_extra(self.location, "botocore") from None

        logging.getLogger("botocore").setLevel(logging.WARNING)  # below that, it logs the headers that it signs
        options = config.Config(
            signature_version="s3v4",
            retries={"total_max_attempts": 1},
            max_pool_connections=_CONNECTIONS,
            connect_timeout=_CONNECT_SECONDS,
            read_timeout=_READ_SECONDS,
            request_checksum_calculation="when_required",  # many other servers refuse Amazon's newer checksums
            response_checksum_validation="when_required",
        )
        self._session = self._session or session.get_session()
        try:
            self._has_keys = self._session.get_credentials() is not None
            options = options if self._has_keys else options.merge(config.Config(signature_version=UNSIGNED))
            client = self._session.create_client("s3", self._region, config=options)
            if re.fullmatch(_AMAZON, client.meta.endpoint_url) and "addressing_style" not in (
                client.meta.config.s3 or ()
            ):
                # Otherwise botocore presigns for the global endpoint, which regions from after 2019 refuse.
                options = options.merge(config.Config(s3={"addressing_style": "virtual"}))
                client = self._session.create_client("s3", self._region, config=options)
        except (exceptions.ProfileNotFound, exceptions.PartialCredentialsError, ValueError) as error:
            self._session = None
            raise PermissionError(f"{error}. {_KEYS_FIX}") from None
        if not utils.get_environ_proxies(client.meta.endpoint_url):
            bundle = self._session.get_config_variable("ca_bundle") or os.environ.get("REQUESTS_CA_BUNDLE")
            self._signed[os.getpid()] = SignedReads(
                self._sign, httpsession.get_cert_path(bundle or True), _READ_SECONDS
            )
        return client

    def _sign(self, name: str) -> str:
        where = {"Bucket": self._bucket, "Key": self._prefix + name}
        return str(self.client.generate_presigned_url("get_object", where, ExpiresIn=SIGNED_SECONDS))

    def _call(self, operation: str, name: str | None, **arguments: Any) -> Any:
        client = self.client
        from botocore import exceptions

        key = {} if name is None else {"Key": self._prefix + name}
        try:
            return getattr(client, operation)(Bucket=self._bucket, **key, **arguments)
        except exceptions.ParamValidationError:
            raise PermissionError(f"{self._bucket!r} is not a valid name for a bucket") from None
        except exceptions.ClientError as error:
            status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 500)
            raise self._error(name, status, error.response.get("Error", {}).get("Code", "")) from None

    def _error(self, name: str | None, status: int, code: str) -> Exception:
        answer = f"HTTP status {status}" + (f" ({code})" if code and code != str(status) else "")
        if code == "NoSuchBucket":
            return PermissionError(f"there is no bucket {self._bucket}. Check its name and AWS_ENDPOINT_URL")
        if status == 404:
            return FileNotFoundError(2, "No such file", str(self.location / (name or "")))
        if status == 412:
            return FileExistsError(answer)
        if status == 416:
            return EOFError(f"{self.location / (name or '')} is shorter than expected")
        if status == 501 or code == "NotImplemented":
            return _Unsupported(f"the server does not implement this request: {answer}")
        if status in (400, 401, 403) and not self._has_keys:
            return PermissionError(f"no keys were found, and the bucket is not public: {answer}. {_KEYS_FIX}")
        if status >= 500 or status in (408, 429) or code in _RETRIED_CODES:
            return OSError(answer)
        return PermissionError(f"the server refused, with {answer}. {_KEYS_FIX}")

    def list_once(self, folder: str, page: Any) -> tuple[list[Entry], Any]:
        prefix = self._prefix + (f"{folder.rstrip('/')}/" if folder else "")
        answer = self._call("list_objects_v2", None, Prefix=prefix, **({"ContinuationToken": page} if page else {}))
        self._adopt_region(answer["ResponseMetadata"]["HTTPHeaders"].get("x-amz-bucket-region"))
        entries = [
            Entry(found["Key"].removeprefix(self._prefix), found["Size"], _version(found))
            for found in answer.get("Contents", ())
            if not found["Key"].endswith("/")  # consoles mark a folder with an empty file
        ]
        return entries, answer.get("NextContinuationToken") if answer.get("IsTruncated") else None

    def _adopt_region(self, region: str | None) -> None:
        """botocore follows a redirect to the bucket's region, but goes on signing URLs for the configured one."""
        if region and region != self.client.meta.region_name:
            self._region = region
            self._clients.pop(os.getpid(), None)

    def stat_once(self, name: str) -> Entry:
        answer = self._call("head_object", name)
        return Entry(name, answer["ContentLength"], _version(answer))

    def read_once(self, name: str, start: int, length: int | None) -> bytes:
        """A range goes through a signed URL. If that is refused, botocore follows a redirect or names the fault."""
        signed = self.client and self._refused_signatures < _MOST_REFUSED and self._signed.get(os.getpid())
        if signed and length and (content := signed.read(name, start, length)) is not None:
            self._refused_signatures = 0
            return bytes(content)
        span = {"Range": f"bytes={start}-{start + length - 1 if length else ''}"} if start or length else {}
        content = self._call("get_object", name, **span)["Body"].read()
        self._refused_signatures += bool(signed and length)
        if signed and length and self._refused_signatures == _MOST_REFUSED:
            logger.warning("%s refuses presigned URLs, so loading from it takes more CPU time.", self.location)
        return bytes(content)

    def write_once(self, name: str, content: bytes | Path, only_if_absent: bool) -> None:
        with open(content, "rb") if isinstance(content, Path) else io.BytesIO(content) as body:
            checksum = hashlib.md5(usedforsecurity=False)
            while block := body.read(1 << 20):
                checksum.update(block)
            put = functools.partial(
                self._call, "put_object", name, Body=body, ContentMD5=base64.b64encode(checksum.digest()).decode()
            )
            if only_if_absent:
                with suppress(_Unsupported):  # as at Backblaze B2; `create` also looks before and after
                    body.seek(0)
                    put(IfNoneMatch="*")
                    return
            body.seek(0)
            put()

    def delete_once(self, name: str) -> None:
        self._call("delete_object", name)


def _version(found: dict[str, Any]) -> str:
    return str(found.get("ETag", "").strip('"') or found.get("LastModified", ""))


BACKENDS: dict[str, type[RemoteStore]] = {"s3": S3Store}  # by scheme; fsspec serves all others
