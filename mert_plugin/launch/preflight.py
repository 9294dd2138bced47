"""The checks that come before any worker starts."""

import hashlib
import socket
from pathlib import Path
from typing import Any

from mert_plugin.checkpoints.folder import checkpoint_file, is_model_name, resume_sources
from mert_plugin.config.paths import absolute
from mert_plugin.config.run import RunConfig
from mert_plugin.data.packs.layout import PackedLayout, require_corpus
from mert_plugin.errors import UserError
from mert_plugin.launch.planning.plan import Plan
from mert_plugin.launch.planning.sizes import check_warm_start, model_size
from mert_plugin.launch.planning.topology import LOOPBACK, Topology

_SAMPLED_BYTES = 1 << 18


def check(plan: Plan) -> None:
    run, topology = plan.run, plan.topology
    if topology.master_addr is None:
        raise UserError(
            f"{topology.nnodes} nodes need the master address, node 0's. Give --master-addr, or --nnodes 1."
        )
    model_size(run, plan.corpora.layouts[0])  # the model refuses options that it cannot be built with
    require_corpus(run)
    if topology.node_rank == 0:
        check_start(run, reads_weights=False)


def check_start(run: RunConfig, reads_weights: bool) -> None:
    """Refuse a checkpoint to resume or start from that is not there.

    A dry run `reads_weights`, to refuse those that cannot be trained. In a launch the workers do so at once.
    """
    if sources := resume_sources(run):
        checkpoint_file(sources[0])
    elif weights := run.init_from:
        if not (is_model_name(weights) or (absolute(weights) / "config.json").is_file()):
            checkpoint_file(absolute(weights))
        if reads_weights:
            check_warm_start(run)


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


def fingerprint(plan: Plan) -> dict[str, Any]:
    """What all nodes must agree on. Paths may differ between them; what the files hold may not."""
    run, layout = plan.run, plan.corpora.layouts[0]
    facts: dict[str, Any] = {
        "the preset": plan.preset.name,
        "--nnodes": plan.topology.nnodes,
        "--nproc-per-node": plan.topology.nproc_per_node,
        "having GPUs": bool(plan.gpus),
    }
    facts |= plan.requested.shared_options()
    if layout is None or isinstance(layout, PackedLayout):  # the ranks compare indexes and dictionaries themselves
        return facts
    splits = run.splits
    for split in splits:
        facts[f"the data in {split}.tsv"] = _sample_digest(layout.manifest(split), skip_first_line=True)
        for label in run.task.file_labels:
            facts[f"the data in {split}.{label}"] = _sample_digest(layout.labels(split, label))
    for label in run.task.file_labels:
        facts[f"the data in dict.{label}.txt"] = _sample_digest(layout.dictionary(label))
    return facts


def _sample_digest(path: Path, skip_first_line: bool = False) -> str:
    """A digest of the size, the start and the end: label files can be too large to read at every start."""
    with open(path, "rb") as file:
        start = len(file.readline()) if skip_first_line else 0
        size = path.stat().st_size - start
        head = file.read(_SAMPLED_BYTES)
        file.seek(start + max(0, size - _SAMPLED_BYTES))
        return f"{size} bytes, digest {hashlib.sha256(head + file.read()).hexdigest()[:8]}"
