"""What the trainer is compared with. Each runs in a process of its own, with its own allocator and peak memory."""

import logging
import math
import multiprocessing
import statistics
import warnings
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from benchmarks.timing import DEVICE, ON_GPU, seconds
from mert_plugin.config.run import RunConfig
from mert_plugin.launch.plan import Request, make_plan
from mert_plugin.training.progress import peak_memory_bytes

CODES, SAMPLES = 1024, 120_000
Step = Callable[[], object]


def configure(preset: str, overrides: Sequence[str] = ()) -> RunConfig:
    request = Request(preset, overrides=["model.encoder_layerdrop=0", *overrides])
    return make_plan(request, {}, for_this_machine=False).run


def _batch(run: RunConfig, clips: int, samples: int = SAMPLES) -> tuple[torch.Tensor, torch.Tensor]:
    torch.manual_seed(0)
    labels = torch.randint(4, 4 + CODES, (len(run.task.label_names), clips, samples // 320))
    return 0.1 * torch.randn(clips, samples), labels


def _autocast() -> Any:
    return torch.autocast(DEVICE.type, torch.bfloat16, enabled=ON_GPU)


def bare(run: RunConfig, clips: int, samples: int = SAMPLES) -> Step:
    """Our model, criterion and optimiser on one batch that is on the device already: no trainer, loader or log."""
    from mert_plugin.config.task import LabelSet, code_symbols
    from mert_plugin.core.processes import keep_freed_memory
    from mert_plugin.criterions.mert import MertCriterion
    from mert_plugin.data.batches import Batch, Mask
    from mert_plugin.models.mert import MertModel
    from mert_plugin.training.optimizers import FusedAdam, clip_and_check, gradient_norm

    if not ON_GPU:
        keep_freed_memory()
    sets = {name: LabelSet(name, run.task.label_rate, code_symbols(CODES)) for name in run.task.file_labels}
    task = SimpleNamespace(options=run.task, file_label_sets=sets)
    model, criterion = MertModel(run.config["model"], task).to(DEVICE), MertCriterion(run.config["criterion"], task)
    optimizer = FusedAdam(model.parameters(), 1e-5, (0.9, 0.98), 1e-6, 0.01)
    source, labels = _batch(run, clips, samples)
    labels = labels[: len(sets)] if sets else None
    mask = model.corruption.mask(np.random.default_rng(0), clips, model.corruption.frames(samples))
    batch, sound = Batch.of(source, labels=labels, mask=Mask.of(mask)).to(DEVICE), torch.zeros((), device=DEVICE)

    def step() -> None:
        optimizer.zero_grad()
        with _autocast():
            loss, frames, _ = criterion(model, batch)
        loss.backward()
        squared = gradient_norm(model.parameters()).square()
        _, optimizer.divisor, optimizer.halted = clip_and_check(
            squared, loss.detach(), frames, sound, run.optimization.clip_norm
        )
        optimizer.step()

    return step


def baseline(run: RunConfig, clips: int) -> Step:
    """fairseq's `HubertModel`, `HubertCriterion` and Adam, with nnAudio's CQT: what the original MERT costs.

    On a GPU the model is in fp16 and Adam keeps fp32 weights, as with the original's `common.fp16`.
    """
    from fairseq import utils
    from fairseq.criterions.hubert_criterion import HubertCriterion
    from fairseq.models.hubert import HubertConfig, HubertModel
    from fairseq.optim.adam import Adam
    from nnAudio.features import CQT

    shared = {name: value for name, value in vars(run.model).items() if name in HubertConfig.__dataclass_fields__}
    dictionaries = [range(4 + CODES)] * len(run.task.label_names)
    model = HubertModel(HubertConfig(**shared), SimpleNamespace(sample_rate=24000), dictionaries)
    head = torch.nn.Linear(run.model.encoder_embed_dim, 336)
    modules = torch.nn.ModuleList([model, head]).to(DEVICE, torch.float16 if ON_GPU else torch.float32)
    cqt = CQT(24000, 320, 32.7, n_bins=336, bins_per_octave=48, pad_mode="constant", verbose=False).to(DEVICE)
    criterion = HubertCriterion(SimpleNamespace(), 1.0, 0.0, [10.0])
    weights = list(modules.parameters())
    flat = torch.nn.Parameter(torch.cat([weight.detach().float().flatten() for weight in weights])) if ON_GPU else None
    updated = weights if flat is None else [flat]
    optimizer = Adam(updated, 1e-5, (0.9, 0.98), 1e-6, 0.01)
    source, labels = (tensor.to(DEVICE) for tensor in _batch(run, clips))
    net_input = {"source": source.to(weights[0].dtype), "padding_mask": torch.zeros_like(source, dtype=torch.bool)}
    seen: dict[str, torch.Tensor] = {}
    model.final_proj.register_forward_hook(lambda module, inputs, output: seen.update(hidden=inputs[0]))

    def step() -> None:
        modules.zero_grad()
        loss, frames, _ = criterion(
            model, {"id": torch.arange(clips), "net_input": net_input, "target_list": list(labels)}
        )
        target = cqt(source).mT.flatten(0, 1)[:frames]  # which frames makes no difference to the cost
        ((loss + frames * F.mse_loss(head(seen.pop("hidden")).float(), target)) / frames).backward()
        if flat is not None:
            flat.grad = torch.cat([weight.grad.flatten() for weight in weights]).float()
        utils.clip_grad_norm_(updated, run.optimization.clip_norm)
        optimizer.step()
        if flat is not None:
            for weight, part in zip(weights, flat.data.split([weight.numel() for weight in weights])):
                weight.data.copy_(part.view_as(weight))

    return step


def transformers(run: RunConfig, clips: int, compiles: bool = False) -> Step:
    """Only the forward and backward pass of transformers' `HubertModel`: no heads, no targets, no optimiser."""
    from transformers import HubertConfig, HubertModel

    options = run.model
    config = HubertConfig(
        hidden_size=options.encoder_embed_dim,
        num_hidden_layers=options.encoder_layers,
        num_attention_heads=options.encoder_attention_heads,
        intermediate_size=options.encoder_ffn_embed_dim,
        do_stable_layer_norm=options.layer_norm_first,
        hidden_dropout=options.dropout,
        attention_dropout=options.attention_dropout,
        feat_proj_dropout=options.dropout_input,
        activation_dropout=0.0,
        layerdrop=0.0,
    )
    model, source = HubertModel(config).to(DEVICE).train(), _batch(run, clips)[0].to(DEVICE)

    if compiles:
        model.config.apply_spec_augment = False  # its masks come from NumPy, and would break the graph
        model.compile()

    def step() -> None:
        model.zero_grad()
        with _autocast():
            model(source).last_hidden_state.float().square().mean().backward()

    return step


def compiled_transformers(run: RunConfig, clips: int) -> Step:
    return transformers(run, clips, compiles=True)


def _serve(pipe: Connection, build: Callable[[RunConfig, int], Step], run: RunConfig, clips: int) -> None:
    warnings.simplefilter("ignore")
    logging.disable(logging.INFO)
    step = build(run, clips)
    while times := pipe.recv():
        try:
            pipe.send((seconds(step, times), peak_memory_bytes(DEVICE)))
        except torch.OutOfMemoryError:
            pipe.send((math.inf, 0))


class Contender:
    """Calling it times an update, in the other process."""

    def __init__(self, build: Callable[[RunConfig, int], Step], run: RunConfig, clips: int) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, build, run, clips))
        self._process.start()
        theirs.close()
        self.peak_bytes = 0

    def __call__(self) -> float:
        self._pipe.send(3 if ON_GPU else 1)
        taken, self.peak_bytes = self._pipe.recv()
        return float(taken)

    def median(self, rounds: int) -> float:
        """After one to warm up."""
        return statistics.median([self() for _ in range(1 + rounds)][1:])

    def close(self) -> None:
        if self._process.is_alive():
            self._pipe.send(0)
        self._process.join()
