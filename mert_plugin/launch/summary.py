"""A plan as JSON and as text."""

from collections import Counter
from typing import Any

from mert_plugin.checkpoints.folder import candidates, rollbacks
from mert_plugin.data.layout import Layout
from mert_plugin.launch.plan import ADDRESS_PLACEHOLDER, Plan

_OPEN_PRECISIONS = {
    "auto": "bf16 where the GPU has it, else fp16; fp32 on a CPU",
    "fastest": "bf16 where the device has it, else fp16 on a GPU and fp32 on a CPU",
}


def summary(plan: Plan) -> dict[str, Any]:
    run, topology, folders = plan.run, plan.topology, plan.run.folders()
    crop, clips, hours, paper_update_freq = run.task.max_sample_size, None, None, None
    if crop:
        clips = run.dataset.limits.clips(crop)
        hours_per_step = clips * crop * topology.world_size / run.task.sample_rate / 3600
        hours = hours_per_step * plan.update_freq
        if run.task.paper_batch_hours:
            paper_update_freq = max(1, round(run.task.paper_batch_hours / hours_per_step))
    precision = run.task.precision
    if plan.gpus is not None:
        precision = run.precision_on(plan.gpus[0].capability if plan.gpus else None)
    own = next(iter(candidates(folders.checkpoints)), None)
    rollback = run.resume_from if str(run.resume_from) not in rollbacks(folders.checkpoints) else None
    return {
        "preset": plan.preset.name,
        **vars(topology),
        "world_size": topology.world_size,
        "first_rank": topology.first_rank,
        "precision": precision,
        "strategy": run.task.strategy,
        "seed": run.common.seed,
        "max_tokens": run.dataset.max_tokens,
        "clips_per_batch": clips,
        "update_freq": plan.update_freq,
        "hours_per_update": hours,
        "paper_hours_per_update": run.task.paper_batch_hours or None,
        "paper_update_freq": paper_update_freq,
        "labels": run.task.label_names,
        "data": str(Layout.of(run.task).data),
        "run_dir": str(folders.run),
        "resumes_from": str(rollback or own) if rollback or own else None,
        "notes": plan.notes,
        "argv": plan.argv,
        "command": plan.command,
    }


def describe(plan: Plan) -> str:
    facts, topology = summary(plan), plan.topology
    last_rank = topology.first_rank + topology.nproc_per_node - 1
    address = topology.master_addr or f"{ADDRESS_PLACEHOLDER} (give it with --master-addr)"
    if plan.gpus is None:
        devices = "one GPU for each process, or the CPU where there is none"
    else:
        cards = Counter(
            f"{gpu.name} ({gpu.memory_bytes / 2**30:.0f} GiB)" for gpu in plan.gpus[: topology.nproc_per_node]
        )
        devices = ", ".join(f"{count} × {card}" for card, count in cards.items()) or "CPU (gloo)"
    batch = f"max_tokens {facts['max_tokens']}, update_freq {plan.update_freq}"
    if facts["clips_per_batch"]:
        batch = f"{facts['clips_per_batch']} clips for each process and step ({batch})"
        batch += f"; {facts['hours_per_update']:.3g} hours of audio per update"
    hours, matching = facts["paper_hours_per_update"], facts["paper_update_freq"]
    paper = matching and f"{hours:g} hours per update; update_freq {matching} would match it"
    start = f"takes its weights from {plan.run.init_from}" if plan.run.init_from else "starts from scratch"
    rows = {
        "Preset": plan.preset.name,
        "Ranks": f"node {topology.node_rank} of {topology.nnodes}, ranks {topology.first_rank} to {last_rank} "
        f"of a world of {topology.world_size} ({facts['strategy']})",
        "Master": f"{address}, port {topology.master_port}",
        "Devices": devices,
        "Precision": _OPEN_PRECISIONS.get(facts["precision"], facts["precision"]),
        "Batch": batch,
        "Paper": paper,
        "Data": facts["data"],
        "Labels": ", ".join(facts["labels"]),
        "Run folder": facts["run_dir"],
        "Start": f"resumes from {facts['resumes_from']}" if facts["resumes_from"] else start,
    }
    lines = [f"{name:<11}{text}" for name, text in rows.items() if text]
    return "\n".join([*lines, *(f"{'Note':<11}{note}" for note in plan.notes)])
