"""The nodes of a run: how many there are, which of them this one is, and how their launchers meet.

They meet on the master port before torchrun takes it, and stay connected. That is how a node knows whom it waits for,
and how one worker's failure reaches every node.
"""

import json
import re
import select
import socket
import subprocess
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from mert_plugin.core.errors import UserError, listed
from mert_plugin.core.processes import Stopped, stop_requested

Message = dict[str, Any]

DEFAULT_PORT = 29500
LOOPBACK = "127.0.0.1"
_REMINDER_SECONDS = 30
_MOST_BYTES = 16 << 20
# In order of precedence.
_NUMBER_VARIABLES = {
    "nnodes": ("NNODES", "SKYPILOT_NUM_NODES", "SLURM_JOB_NUM_NODES"),
    "nproc_per_node": ("NPROC", "SKYPILOT_NUM_GPUS_PER_NODE", "SLURM_GPUS_ON_NODE"),
    "node_rank": ("NODE_RANK", "SKYPILOT_NODE_RANK", "SLURM_NODEID"),
    "master_port": ("MASTER_PORT",),
}


@dataclass(frozen=True)
class Placement:
    """What the user or a scheduler has said about the topology. None stands for not given."""

    nnodes: int | None = None
    nproc_per_node: int | None = None
    node_rank: int | None = None
    master_addr: str | None = None
    master_port: int | None = None


@dataclass(frozen=True)
class Topology:
    nnodes: int
    nproc_per_node: int
    node_rank: int
    master_addr: str | None
    master_port: int

    @property
    def world_size(self) -> int:
        return self.nnodes * self.nproc_per_node

    @property
    def first_rank(self) -> int:
        return self.node_rank * self.nproc_per_node


def with_environment(given: Placement, environ: Mapping[str, str]) -> Placement:
    """`given`, completed from the plain variables, then from SkyPilot's and Slurm's."""
    numbers = {}
    for name, variables in _NUMBER_VARIABLES.items():
        numbers[name] = getattr(given, name)
        for variable in variables:
            text = environ.get(variable, "").strip()
            if numbers[name] is None and text and not ("GPUS" in variable and text == "0"):
                if not re.fullmatch(r"[0-9]{1,9}", text):
                    raise UserError(f"The variable {variable}={text} must be a whole number. Correct it, or unset it.")
                numbers[name] = int(text)
    address = given.master_addr or environ.get("MASTER_ADDR", "").strip()
    address = address or next(iter(environ.get("SKYPILOT_NODE_IPS", "").split()), "")
    if not address and environ.get("SLURM_JOB_NODELIST") and numbers["nnodes"] != 1:
        address = _slurm_address(first_host(environ["SLURM_JOB_NODELIST"]))
    return Placement(master_addr=address or None, **numbers)


def first_host(node_list: str) -> str:
    """The first host of a Slurm node list: `gpu[07-09,12],login1` gives `gpu07`."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", node_list).split(",")[0].strip()


def _slurm_address(node: str) -> str:
    """Ask Slurm for a node's address, which need not be its name."""
    try:
        shown = subprocess.run(["scontrol", "show", "node", node], capture_output=True, text=True, timeout=20).stdout
    except (OSError, subprocess.TimeoutExpired):
        return node
    match = re.search(r"NodeAddr=(\S+)", shown)
    return match[1] if match else node


def resolve(placement: Placement, preset_world: int, preset_nproc: int, gpus: int | None) -> tuple[Topology, list[str]]:
    """The topology, and remarks on it. `gpus` is None when the plan is not for this machine."""
    preset_nproc = min(preset_nproc, preset_world)
    preset_nodes = -(-preset_world // preset_nproc)
    nnodes = preset_nodes if placement.nnodes is None else placement.nnodes
    nproc, notes = placement.nproc_per_node, []
    if nproc is None:
        nproc = preset_nproc
        if gpus == 0 or (gpus is not None and gpus < nproc and 1 in (preset_nodes, nnodes)):
            nproc = max(1, gpus)
            notes.append(
                f"The preset names {preset_nproc} for each node, and {gpus} GPUs are visible: using those."
                if gpus
                else "No GPU is visible: using one process on the CPU."
            )
    rank = placement.node_rank or 0
    port = DEFAULT_PORT if placement.master_port is None else placement.master_port
    if nnodes < 1 or nproc < 1:
        raise UserError(f"{nnodes} nodes of {nproc} processes: --nnodes and --nproc-per-node must be at least 1.")
    if not 0 <= rank < nnodes:
        raise UserError(
            f"Node rank {rank} is out of range: it counts nodes, not GPUs, and runs from 0 to {nnodes - 1} here. "
            "For more nodes, give --nnodes."
        )
    if gpus and nproc > gpus:
        raise UserError(f"{nproc} processes need as many GPUs, but {gpus} are visible. Give --nproc-per-node {gpus}.")
    if not 0 < port < 2**16:
        raise UserError(f"The master port {port} must be between 1 and 65535.")
    return Topology(nnodes, nproc, rank, placement.master_addr or (LOOPBACK if nnodes == 1 else None), port), notes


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
    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self._deadline, self._said, self._said_at = time.monotonic() + seconds, "", 0.0

    def for_(self, whom: str, fix: str) -> None:
        if stop_requested():
            raise Stopped
        if time.monotonic() > self._deadline:
            raise UserError(f"Timed out after {self.seconds:g} s waiting for {whom}. {fix}")
        if whom != self._said or time.monotonic() > self._said_at + _REMINDER_SECONDS:
            print(f"Waiting for {whom} ({self._deadline - time.monotonic():.0f} s left).", flush=True)
            self._said, self._said_at = whom, time.monotonic()
        time.sleep(0.1)


def listen(topology: Topology) -> socket.socket:
    """Node 0's socket on the master port."""
    try:
        if topology.master_addr in (LOOPBACK, "localhost"):
            return socket.create_server((LOOPBACK, topology.master_port))
        if socket.has_dualstack_ipv6():
            return socket.create_server(("", topology.master_port), family=socket.AF_INET6, dualstack_ipv6=True)
        return socket.create_server(("", topology.master_port))
    except OSError as error:
        raise UserError(
            f"Port {topology.master_port} is in use, or not allowed (errno {error.errno}). "
            "Stop what holds it, or give every node another --master-port."
        ) from None


def gather_nodes(server: socket.socket, topology: Topology, facts: Message, seconds: float) -> list[NodeConnection]:
    """Wait on node 0 for the other nodes. `server` is closed, to free its port for torchrun, before they go on."""
    links: list[NodeConnection] = []
    wait, facts = _Wait(seconds), json.loads(json.dumps(facts))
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


def join_node_zero(topology: Topology, facts: Message, seconds: float) -> list[NodeConnection]:
    """Connect this node to node 0, and wait until all nodes are there."""
    wait, link = _Wait(seconds), None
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
