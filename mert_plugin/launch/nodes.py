"""The launchers' own connections: they meet on the master port before torchrun takes it, and stay connected.

That is how a node knows whom it waits for, and how one worker's failure reaches every node.
"""

import json
import select
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from mert_plugin.core.errors import UserError, listed
from mert_plugin.core.processes import Stopped, stop_requested
from mert_plugin.launch.plan import Topology

Message = dict[str, Any]

_REMINDER_SECONDS = 30
_MOST_BYTES = 16 << 20


class NodeConnection:
    """JSON lines to and from one other launcher."""

    def __init__(self, connection: socket.socket, node: int | None = None) -> None:
        self.node, self.is_open = node, True
        self._connection, self._received = connection, b""
        connection.settimeout(10)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)  # notices a machine that lost power
        for name, value in (("TCP_KEEPIDLE", 60), ("TCP_KEEPINTVL", 10), ("TCP_KEEPCNT", 12)):
            if hasattr(socket, name):
                connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)

    def send(self, message: Message) -> None:
        with suppress(OSError):  # `receive` reports a lost link
            self._connection.sendall(json.dumps(message).encode() + b"\n")

    def receive(self) -> Message | None:
        """The next message, if one has arrived. A link that breaks, or carries anything else, closes."""
        try:
            while self.is_open and b"\n" not in self._received and select.select([self._connection], [], [], 0)[0]:
                chunk = self._connection.recv(1 << 16)
                self._received += chunk
                if not chunk or len(self._received) > _MOST_BYTES:
                    self.close()
            if b"\n" in self._received:
                line, _, self._received = self._received.partition(b"\n")
                return dict(json.loads(line))
        except (OSError, ValueError, TypeError):
            self.close()
        return None

    def close(self) -> None:
        self.is_open = False
        self._connection.close()


class _Wait:
    def __init__(self, seconds: float, say: Callable[[str], None]) -> None:
        self.seconds, self._say = seconds, say
        self._deadline, self._said, self._said_at = time.monotonic() + seconds, "", 0.0

    def for_(self, whom: str, fix: str) -> None:
        if stop_requested():
            raise Stopped
        if time.monotonic() > self._deadline:
            raise UserError(f"Timed out after {self.seconds:g} s waiting for {whom}. {fix}")
        if whom != self._said or time.monotonic() > self._said_at + _REMINDER_SECONDS:
            self._say(f"Waiting for {whom} ({self._deadline - time.monotonic():.0f} s left).")
            self._said, self._said_at = whom, time.monotonic()
        time.sleep(0.1)


def gather_nodes(
    server: socket.socket, topology: Topology, facts: Message, seconds: float, say: Callable[[str], None]
) -> list[NodeConnection]:
    """Wait on node 0 for the other nodes. `server` is closed, to free its port for torchrun, before they go on."""
    links: list[NodeConnection] = []
    wait, facts = _Wait(seconds, say), json.loads(json.dumps(facts))
    told: list[int] = []
    try:
        with server:
            while missing := sorted(set(range(1, topology.nnodes)) - {link.node for link in links}):
                if missing != told:
                    told = missing
                    for link in links:
                        link.send({"missing": missing})
                wait.for_(_nodes(missing), "Start the same command there, with its own NODE_RANK; or raise --wait.")
                while select.select([server], [], [], 0)[0]:
                    links.append(NodeConnection(server.accept()[0]))
                for link in links:
                    if (hello := link.receive()) and isinstance(hello.get("facts"), dict):
                        _admit(hello, facts, [other.node for other in links if other.is_open])
                        link.node, told = hello["node"], []
                links = [link for link in links if link.is_open]
    except UserError as error:
        for link in links:
            link.send({"error": str(error)})
        raise
    links = [link for link in links if link.node is not None]
    for link in links:
        link.send({"go": True})
    return links


def _admit(hello: Message, facts: Message, present: list[int | None]) -> None:
    node, theirs = hello["node"], hello["facts"]
    differing = [key for key in facts | theirs if facts.get(key) != theirs.get(key)]
    if differing:
        details = [f"{key} ({facts.get(key)} against {theirs.get(key)})" for key in differing]
        raise UserError(
            f"Nodes 0 and {node} disagree on {listed(details, 4)}. Start both with the same command and data."
        )
    if node in present:
        raise UserError(f"Two launchers say that they are node {node}. Give each its own NODE_RANK.")


def join_node_zero(
    topology: Topology, facts: Message, seconds: float, say: Callable[[str], None]
) -> list[NodeConnection]:
    """Connect this node to node 0, and wait until all nodes are there."""
    wait, link = _Wait(seconds, say), None
    whom = first = f"node 0 at {topology.master_addr}:{topology.master_port}"
    while True:
        if link is None or not link.is_open:
            whom = first
            with suppress(OSError):
                link = NodeConnection(
                    socket.create_connection((topology.master_addr, topology.master_port), timeout=2), 0
                )
                link.send({"node": topology.node_rank, "facts": facts})
        while link is not None and (message := link.receive()):
            if "error" in message:
                raise UserError(message["error"])
            if "go" in message:
                return [link]
            whom = _nodes(message.get("missing", []))
        wait.for_(
            whom, "Check that it has started, and --master-addr, --master-port and the firewall; or raise --wait."
        )


def _nodes(numbers: list[int]) -> str:
    return f"node{'s' if len(numbers) > 1 else ''} {listed(numbers, 16)}"
