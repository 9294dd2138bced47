"""Ranged reads of presigned URLs over kept-alive connections. They take a small part of the CPU time of a botocore
call, which would otherwise cost a loader worker more than decoding the crop does.
"""

import http.client
import ssl
import time
from collections.abc import Callable
from urllib.parse import urlsplit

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
