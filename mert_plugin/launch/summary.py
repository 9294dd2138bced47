"""A plan as JSON and as text."""

import math
import shutil
from collections import Counter
from itertools import zip_longest
from typing import Any

from mert_plugin.config.checkpoint_folder import resume_sources
from mert_plugin.config.paths import decode_path
from mert_plugin.config.presets import apply_overrides
from mert_plugin.config.run import RunConfig, hours_per_update
from mert_plugin.core.errors import UserError
from mert_plugin.launch.costs import Costs, costs, loading, shortages
from mert_plugin.launch.plan import ADDRESS_PLACEHOLDER, Plan

_OPEN_PRECISIONS = {
    "auto": "bf16 where the GPU has it, else fp16; fp32 on a CPU",
    "fastest": "bf16 where the device has it, else fp16 on a GPU and fp32 on a CPU",
}
# MERT_95M has 660 repeats on the paper's smallest corpus, and 30 on that of the published model.
_MOST_REPEATS, _ADVISED_REPEATS = 700, 100


def _rounded(value: float) -> str:
    """Three significant digits, without an exponent."""
    decimals = 2 - math.floor(math.log10(value))
    return f"{round(value, decimals):,.{max(0, decimals)}f}".rstrip("0" if decimals > 0 else "").rstrip(".")


def summary(plan: Plan) -> dict[str, Any]:
    run, topology, folders = plan.run, plan.topology, plan.run.folders()
    crop, hours = run.task.max_sample_size, hours_per_update(run.config)
    clips, paper_update_freq = run.dataset.limits.clips(crop) if crop else None, None
    if hours and run.task.paper_batch_hours:
        paper_update_freq = max(1, round(run.task.paper_batch_hours * plan.update_freq / hours))
    precision = run.task.precision
    if plan.gpus is not None:
        precision = run.precision_on(plan.gpus[0].capability if plan.gpus else None)
    on_cpu = (
        run.common.cpu
        or plan.gpus == []
        or (plan.gpus is None and topology.world_size == 1 and not shutil.which("nvidia-smi"))
    )
    scheduler = run.config["lr_scheduler"]
    gpu = None if on_cpu else plan.gpus[0].name if plan.gpus else ""
    needs, loader = costs(plan, gpu), loading(plan, gpu, topology.nproc_per_node)
    notes = [*plan.notes, *_batch_notes(plan, hours), *_overfitting_notes(plan, needs)]
    notes += [] if on_cpu else shortages(loader, topology.nproc_per_node, plan.gpus is not None)
    notes += plan.corpora.notes
    if run.task.cache_dir and not plan.has_remote_corpus:
        notes.append("--cache has no effect, since no corpus is at a URL.")
    if clips and needs.clips_per_epoch and needs.clips_per_epoch < clips * plan.update_freq * topology.world_size:
        notes.append(
            f"An update takes at most one crop from each clip, and the corpus has only {needs.clips_per_epoch:,} "
            "clips, so updates are smaller than the planned batch. Add music, or cut it into shorter segments."
        )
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
        "learning_rate": run.optimization.lr[0],
        "schedule": scheduler["_name"],
        "warmup_updates": run.warmup_updates,
        **vars(needs),
        **vars(loader),
        "labels": run.task.label_names,
        "data": str(run.task.corpora[0]),
        "more_data": list(map(str, run.task.corpora[1:])),
        "data_weights": run.task.corpus_weights,
        "run_dir": str(folders.run),
        "resumes_from": next(map(str, resume_sources(run)), None),
        "notes": notes,
        "argv": plan.argv,
        "command": plan.command,
    }


def _presets_own(plan: Plan) -> RunConfig | None:
    """The preset without overrides. None if it is not a valid run without them."""
    try:
        return RunConfig.of(apply_overrides(plan.preset.config, []))
    except UserError:
        return None


def _batch_notes(plan: Plan, hours: float | None) -> list[str]:
    """A note for a batch size that is far from the one that the learning rate was chosen for."""
    if not hours or (own := _presets_own(plan)) is None:
        return []
    paper = plan.run.task.paper_batch_hours
    if paper and not 1 / 2 < hours / paper < 2 and plan.run.optimization.lr == own.optimization.lr:
        return [
            f"It trains on {hours:.2g} hours an update at the learning rate that the paper used for {paper:g}. "
            f"Give --batch-hours {paper:g}, or choose optimization.lr for this batch."
        ]
    ratio = hours / (own.task.batch_hours or hours_per_update(own.config) or hours)
    if 2 / 3 < ratio < 3 / 2:
        return []
    return [f"An update has {_rounded(ratio)} times the audio of the preset's. --batch-hours sets it."]


def _overfitting_notes(plan: Plan, needs: Costs) -> list[str]:
    task, notes = plan.run.task, []
    for data, hours, repeats in zip(task.corpora, needs.corpus_hours or (), needs.passes_over_corpus or ()):
        if repeats > _MOST_REPEATS and plan.run.is_pretraining and needs.updates:
            share = _ADVISED_REPEATS / repeats
            limit = f"optimization.max_update={max(1, round(share * needs.updates))}"
            limit = f"--hours {share * task.train_hours:.2g}" if task.train_hours else limit
            start = "" if plan.run.init_from else " A run that short does best from a trained model (--init-from)."
            notes.append(
                f"The model will overfit: it hears the {_rounded(hours)} hours of {data} {_rounded(repeats)} times. "
                f"For {_ADVISED_REPEATS} repeats, train on {_rounded(hours / share)} hours of music, "
                f"{'lower its weight, ' * bool(task.corpus_weights)}or give {limit}.{start}"
            )
    return notes


def _cost_rows(plan: Plan, facts: dict[str, Any]) -> dict[str, str | None]:
    untimed = "unknown until `mert bench` has run with this preset, batch and model"
    warmup, timed_on, hours = facts["warmup_updates"], facts["timed_on"], facts["training_hours"]
    basis = f"at the speed of {timed_on}"
    if not timed_on:
        basis = f"an estimate for {facts['speed_of']}; `mert bench` measures it"
    time = hours and f"{_rounded(hours)} hours" + (
        f" ({_rounded(facts['gpu_hours'])} GPU hours)" if facts["gpu_hours"] else ""
    )
    if plan.run.task.train_hours:
        rising = f"{warmup / plan.run.optimization.max_update:.1%} of the time"
        updates = f"about {_rounded(facts['updates'])}, {basis}" if facts["updates"] else f"as many as fit; {untimed}"
    else:
        rising = f"{warmup:,} update" + "s" * (warmup != 1)
        updates = f"{facts['updates']:,}" if facts["updates"] else "no limit"
        time = time and f"about {time}, {basis}"
    pairs = zip(facts["passes_over_corpus"] or (), facts["corpus_hours"] or ())
    memory, how = facts["peak_memory_bytes"], "as `mert bench` measured" if timed_on else "by an estimate"
    return {
        "Updates": updates,
        "Schedule": f"learning rate {facts['learning_rate']:g} after a warm-up of {rising}, then {facts['schedule']}",
        "Parameters": facts["parameters"] and f"{facts['parameters']:,}",
        "Repeats": ", ".join(f"{_rounded(repeats)} × {_rounded(size)} hours of music" for repeats, size in pairs)
        or "unknown without the corpus and the updates",
        "Memory": memory and f"{memory / 1e9:.1f} GB{_each(plan)}, {how}",
        "Time": time or untimed,
        "Disk": _disk(plan, facts),
    }


def _each(plan: Plan) -> str:
    return " for each process" * (plan.topology.world_size > 1)


def _disk(plan: Plan, facts: dict[str, Any]) -> str | None:
    if facts["disk_bytes"] is None and facts["checkpoint_bytes"]:
        each, updates = facts["checkpoint_bytes"] / 1e9, plan.run.checkpoint.save_interval_updates
        return f"{each:.3g} GB more every {updates:,} updates; checkpoint.keep_interval_updates sets a bound"
    return facts["disk_bytes"] and f"up to {facts['disk_bytes'] / 1e9:.3g} GB of checkpoints"


def _loader_rows(plan: Plan, facts: dict[str, Any]) -> dict[str, str]:
    rows = {"Loader": f"dataset.num_workers={facts['loader_workers']}{_each(plan)}"}
    if facts["speed_of"]:
        has, where = facts["read_mb_per_second_available"], " on each node" * (plan.topology.nnodes > 1)
        rows["Loader"] += f"; the needs below are for {facts['speed_of']}"
        rows["Cores"] = f"{facts['cores_needed']} needed{where} for {facts['codec'].upper()} segments"
        if facts["cores_needed_for_pcm"] < facts["cores_needed"]:
            rows["Cores"] += f", or {facts['cores_needed_for_pcm']} if they are prepared with --codec pcm"
        rows["Cores"] += f"; this machine has {facts['cores_available']}"
        rows["Reading"] = f"{facts['read_mb_per_second_needed']:,.0f} MB/s needed{where}"
        rows["Reading"] += f"; a sample of the corpus was read at {has:,.0f} MB/s" if has else ""
        if requests := facts["requests_per_second_needed"]:
            rows["Reading"] += f"; up to {requests:,.0f} requests a second in all"
    return rows


def _batch_rows(plan: Plan, facts: dict[str, Any]) -> dict[str, str | None]:
    dataset, hours, paper = plan.run.dataset, facts["hours_per_update"], facts["paper_hours_per_update"]
    options = {"max_tokens": dataset.max_tokens, "batch_size": dataset.batch_size, "update_freq": plan.update_freq}
    batch = ", ".join(f"{name} {value}" for name, value in options.items() if value)
    if hours:
        clips = f"{plan.update_freq} × " * (plan.update_freq > 1) + f"{facts['clips_per_batch']} clips{_each(plan)}"
        batch = f"{_rounded(hours)} hours of audio per update: {clips} ({batch})"
    match = f"; update_freq {facts['paper_update_freq']} would match it" * (
        facts["paper_update_freq"] != plan.update_freq
    )
    return {"Batch": batch, "Paper": facts["paper_update_freq"] and f"{paper:g} hours per update{match}"}


def _corpora(facts: dict[str, Any]) -> str:
    shares = [f" ({weight:.0%})" for weight in facts["data_weights"]]
    return ", ".join(map("".join, zip_longest([facts["data"], *facts["more_data"]], shares, fillvalue="")))


def _cache(plan: Plan) -> str | None:
    task = plan.run.task
    if not plan.has_remote_corpus:
        return None
    if not task.cache_dir:
        return "none, so every crop is fetched; --cache DIR keeps what was read"
    return f"up to {task.cache_gb:g} GB in {decode_path(task.cache_dir)} on each node"


def describe(plan: Plan) -> str:
    facts, topology = summary(plan), plan.topology
    last_rank = topology.first_rank + topology.nproc_per_node - 1
    ranks = (
        f"node {topology.node_rank} of {topology.nnodes}, ranks {topology.first_rank} to {last_rank} "
        f"of a world of {topology.world_size} ({facts['strategy']})"
    )
    address = topology.master_addr or f"{ADDRESS_PLACEHOLDER} (give it with --master-addr)"
    if plan.gpus is None:
        devices = f"one GPU{_each(plan)}, or the CPU where there is none"
    else:
        cards = Counter(
            f"{gpu.name} ({gpu.memory_bytes / 2**30:.0f} GiB)" for gpu in plan.gpus[: topology.nproc_per_node]
        )
        devices = ", ".join(f"{count} × {card}" for card, count in cards.items()) or "CPU" + " (gloo)" * (
            topology.world_size > 1
        )
    start = f"takes its weights from {plan.run.init_from}" if plan.run.init_from else "starts from scratch"
    rows = {
        "Preset": plan.preset.name,
        "Ranks": ranks if topology.world_size > 1 else None,
        "Master": f"{address}, port {topology.master_port}" if topology.world_size > 1 else None,
        "Devices": devices,
        "Precision": _OPEN_PRECISIONS.get(facts["precision"], facts["precision"]),
        **_batch_rows(plan, facts),
        **_cost_rows(plan, facts),
        **_loader_rows(plan, facts),
        "Data": _corpora(facts),
        "Cache": _cache(plan),
        "Labels": ", ".join(facts["labels"]),
        "Run folder": facts["run_dir"],
        "Start": f"resumes from {facts['resumes_from']}" if facts["resumes_from"] else start,
    }
    lines = [f"{name:<11}{text}" for name, text in rows.items() if text]
    return "\n".join([*lines, *(f"{'Note':<11}{note}" for note in facts["notes"])])
