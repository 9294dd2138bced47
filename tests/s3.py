"""A real S3 server on loopback (rclone), behind a proxy that can delay requests and make them fail."""

import asyncio
import functools
import os
import re
import shutil
import socket
import subprocess
import threading
import time
import uuid
from contextlib import contextmanager, suppress
from pathlib import Path

from mert_plugin.core.processes import die_with_parent, free_port

KEY_ID, SECRET = "dummy-key-id", "dummy-secret-for-tests"
FAULTS = ("error", "throttle", "reset", "short")
NO_SERVER = "needs rclone as its S3 server: put it on PATH, or let scripts/test install it with micromamba or conda"
_LONGEST_HOLD_SECONDS = 20
_ANSWERS = {"error": (500, "InternalError"), "throttle": (503, "SlowDown"), "condition": (501, "NotImplemented")}


def find_rclone():
    installed = Path(__file__).parents[1] / ".s3server" / "bin"
    return shutil.which("rclone", path=f"{installed}{os.pathsep}{os.environ.get('PATH', '')}")


class Proxy:
    """Forwards HTTP to a port on 127.0.0.1. Its faults follow from counts, and never from chance or timing."""

    def __init__(self, upstream_port):
        self.upstream_port, self._loop = upstream_port, asyncio.new_event_loop()
        self._tasks = set()
        self.reset()
        self._server = self._loop.run_until_complete(asyncio.start_server(self._serve, "127.0.0.1", 0, backlog=1024))
        self.port = self._server.sockets[0].getsockname()[1]
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()

    def reset(self):
        self.delay_seconds, self.faults = 0.0, FAULTS  # the faults take turns
        self.fail_next = 0  # so many requests fail
        self.fail_every = 0  # of every so many different requests, one fails; repeating it succeeds
        self.refuses_conditions = False  # as Backblaze B2 does
        self.hold_until = 0  # no request is answered until so many are waiting
        self.outage_file = None  # while this file exists, all requests fail; another process can thus start an outage
        self.region, self.last_request = None, b""  # a region is named in each answer, as Amazon does
        self.requests, self.failures, self.bytes_sent, self.most_at_once = 0, 0, 0, 0
        self._at_once, self._seen, self._enough = 0, set(), asyncio.Event()

    def close(self):
        async def stop():
            self._server.close()
            tasks = asyncio.all_tasks() - {asyncio.current_task()}
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

        asyncio.run_coroutine_threadsafe(stop(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    async def _serve(self, reader, writer):
        self._tasks.add(task := asyncio.current_task())  # the loop itself holds only a weak reference
        task.add_done_callback(self._tasks.discard)
        with suppress(OSError, asyncio.IncompleteReadError, asyncio.CancelledError):
            answers, upstream = await asyncio.open_connection("127.0.0.1", self.upstream_port, limit=1 << 20)
            try:
                while await self._exchange(reader, writer, answers, upstream):
                    await writer.drain()
            finally:
                upstream.close()
        writer.close()

    def _fails(self, request):
        target = re.sub(rb"[?&]X-Amz-[^& ]*", b"", request.partition(b"\r\n")[0])  # without its signature
        identity = target, *re.findall(rb"(?i)\r\nrange:[^\r]*", request)
        if self.fail_every and identity not in self._seen:
            self._seen.add(identity)
            if len(self._seen) % self.fail_every == 0:
                return True
        return self.fail_next or (self.outage_file and self.outage_file.exists())

    async def _hold(self):
        self._at_once += 1
        self.most_at_once = max(self.most_at_once, self._at_once)
        if self._at_once < self.hold_until:
            with suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._enough.wait(), _LONGEST_HOLD_SECONDS)
        self._enough.set()
        self._at_once -= 1

    async def _exchange(self, reader, writer, answers, upstream):
        """Serve one request, and return whether the connection stays open."""
        request = await reader.readuntil(b"\r\n\r\n")
        if b"100-continue" in request:
            writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        body = await _body(request, reader)
        self.requests, self.last_request = self.requests + 1, request
        fault = self.faults[self.failures % len(self.faults)] if self._fails(request) else None
        fault = "condition" if self.refuses_conditions and b"if-none-match" in request.lower() else fault
        self.failures, self.fail_next = self.failures + bool(fault), max(0, self.fail_next - 1)
        if self.hold_until:
            await self._hold()
        if self.delay_seconds:
            await asyncio.sleep(self.delay_seconds)
        if fault in _ANSWERS:
            status, code = _ANSWERS[fault]
            text = f"<Error><Code>{code}</Code></Error>" * (not request.startswith(b"HEAD"))
            writer.write(f"HTTP/1.1 {status} {code}\r\nContent-Length: {len(text)}\r\n\r\n{text}".encode())
            return True
        upstream.write(request + body)
        while (head := await answers.readuntil(b"\r\n\r\n")).startswith(b"HTTP/1.1 100"):
            pass
        if fault == "reset":  # the server has done the work, and the client never learns of it
            return False
        content = b"" if request.startswith(b"HEAD") else await _body(head, answers)
        content = content[: len(content) // 2] if fault == "short" else content
        self.bytes_sent += len(content)
        head = head[:-2] + f"x-amz-bucket-region: {self.region}\r\n\r\n".encode() if self.region else head
        writer.write(head + content)
        return fault is None and b"connection: close" not in head.lower()


async def _body(head, reader):
    if length := re.search(rb"(?i)\r\ncontent-length: *(\d+)", head):
        return await reader.readexactly(int(length[1]))
    chunks = []
    while b"transfer-encoding: chunked" in head.lower() and chunks[-1:] != [b"0\r\n\r\n"]:
        line = await reader.readline()
        chunks.append(line + await reader.readexactly(int(line, 16) + 2))
    return b"".join(chunks)


class S3:
    def __init__(self, folder, proxy, server):
        self.folder, self.proxy, self.server = folder, proxy, server
        self.environ = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{proxy.port}",
            "AWS_ACCESS_KEY_ID": KEY_ID,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "NO_PROXY": "127.0.0.1",
            "no_proxy": "127.0.0.1",
        }

    def url(self, name="corpus"):
        """A URL that nothing has used yet."""
        return f"s3://bucket/{uuid.uuid4().hex[:8]}/{name}"

    def path(self, url):
        """Where the server keeps the files of `url`. It does not notice changes that are made there."""
        return self.folder / str(url).removeprefix("s3://")

    def upload(self, folder, name="corpus"):
        """The URL of a copy of a local folder."""
        url = self.url(name)
        for file in (file for file in Path(folder).rglob("*") if file.is_file()):
            key = f"{url.removeprefix('s3://bucket/')}/{file.relative_to(folder).as_posix()}"
            self._direct.put_object(Bucket="bucket", Key=key, Body=file.read_bytes())
        return url

    @functools.cached_property
    def _direct(self):
        """A client that asks the server itself, so the proxy neither counts its requests nor makes them fail."""
        from botocore import config, session

        options = config.Config(proxies={}, request_checksum_calculation="when_required")
        keys = {"aws_access_key_id": KEY_ID, "aws_secret_access_key": SECRET, "config": options}
        address = f"http://127.0.0.1:{self.proxy.upstream_port}"
        return session.get_session().create_client("s3", "us-east-1", endpoint_url=address, **keys)


@contextmanager
def serving(folder):
    """An S3 server with the bucket `bucket`, kept in `folder`."""
    (folder / "bucket").mkdir(parents=True, exist_ok=True)
    port = free_port()
    command = [find_rclone(), "serve", "s3", str(folder), f"--addr=127.0.0.1:{port}", f"--auth-key={KEY_ID},{SECRET}"]
    command += [f"--config={os.devnull}", "--dir-cache-time=1h", "--no-checksum", "--etag-hash=", "--buffer-size=0"]
    with open(folder / "rclone.log", "wb") as log:
        server = subprocess.Popen(command, stdout=log, stderr=log, preexec_fn=die_with_parent)
    proxy = Proxy(port)
    try:
        while True:
            assert server.poll() is None, (folder / "rclone.log").read_text()
            with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                break
            time.sleep(0.05)
        yield S3(folder, proxy, server)
    finally:
        proxy.close()
        server.kill()
        server.wait()
