"""The real trainer's update: merged, captured, and free of waits for the device."""

import functools
import math
import threading

import pytest
import torch
from torch.overrides import TorchFunctionMode

from mert_plugin.training import checkpointing
from mert_plugin.training.capture import Compiled
from mert_plugin.training.passes import balanced, fitting
from tests.helpers import write_corpus
from tests.runs import UNMERGED, assert_same_weights, signal_at, train

STEADY = ("model.dropout=0", "model.attention_dropout=0", "model.dropout_input=0", "optimization.update_freq=[3]")
READS = {"item", "tolist", "numpy", "cpu", "nonzero", "unique", "__bool__", "__float__", "__int__", "__index__"}
ROUNDING = 5e-5


@pytest.fixture(scope="module")
def unmerged(corpus, tmp_path_factory):
    return train(corpus, tmp_path_factory.mktemp("unmerged"), *STEADY, UNMERGED).ok()


def test_the_loss_falls(corpus, tmp_path):
    long = ("optimization.max_update=120", "task.labels=[rq_0]", "common.log_interval=20")
    result = train(corpus, tmp_path, *long, "dataset.validate_interval_updates=10").ok()
    for split in ("train", "valid"):
        first, *_, last = result.logged(split)
        assert last["loss"] < 0.8 * first["loss"] and last["loss/cqt"] < 0.8 * first["loss/cqt"]


def test_merging_is_chosen_alone_and_is_the_same_update(corpus, tmp_path, unmerged):
    merged = train(corpus, tmp_path, *STEADY).ok()
    assert "Each pass merges 3 of an update's 3" in merged.output
    assert_same_weights(merged, unmerged, ROUNDING)
    for ours, theirs in zip(merged.logged(), unmerged.logged(), strict=True):
        assert (ours["loss"], ours["bsz"]) == pytest.approx((theirs["loss"], theirs["bsz"]), rel=1e-5)


def little_memory(trainer, from_update, most_clips, stop_at=0):
    """Larger passes ask for more memory than any machine has."""
    if trainer.progress.updates + 1 == from_update and not hasattr(trainer, "is_limited"):
        trainer.is_limited = trainer.state.model.register_forward_hook(
            lambda model, given, _: torch.empty(2**58) if model.training and len(given[0].source) > most_clips else None
        )
    signal_at(trainer, stop_at)


def test_a_lack_of_memory_lowers_the_merging_loses_nothing_and_is_remembered(corpus, tmp_path, unmerged):
    tight = train(corpus, tmp_path / "steady", *STEADY, before_update=(little_memory, 2, 4)).ok()
    assert "Passes now merge 2 micro-batches" in tight.output and "skipping" not in tight.output
    assert_same_weights(tight, unmerged, ROUNDING)

    with_dropout = "optimization.update_freq=[3]"
    whole = train(corpus, tmp_path / "whole", with_dropout, before_update=(little_memory, 2, 4)).ok()
    train(corpus, tmp_path / "parts", with_dropout, before_update=(little_memory, 2, 4, 3)).ok(75)
    assert_same_weights(train(corpus, tmp_path / "parts", with_dropout).ok(), whole)  # though there is room again


def test_the_count_that_fits_a_gpu():
    assert fitting(lambda count: 1000 + 300 * count, 1000, 2600, most=20) == 5
    assert fitting(lambda count: 1000 + 300 * count if count < 5 else math.inf, 1000, 2600, most=20) == 3
    assert fitting(lambda count: math.inf, 0, 10**9, most=20) == 1
    assert fitting({1: 2000}.get, 1000, 2600, most=20) == 1  # two are not even tried
    assert [balanced(most, 64) for most in (0, 1, 40, 63, 64)] == [1, 1, 32, 32, 64]


class Waits(TorchFunctionMode):
    """Counts reads of what a GPU would hold: anything that follows from a weight or from an uploaded batch."""

    def __init__(self):
        super().__init__()
        self.count = 0

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        given = [t for t in torch.utils._pytree.tree_leaves((arguments, keywords)) if isinstance(t, torch.Tensor)]
        result = function(*arguments, **(keywords or {}))
        if any(isinstance(t, torch.nn.Parameter) or getattr(t, "on_device", False) for t in given):
            by_mask = function.__name__ == "__getitem__" and any(t.dtype == torch.bool for t in given[1:])
            self.count += function.__name__ in READS or by_mask
            for tensor in torch.utils._pytree.tree_leaves(result):
                if isinstance(tensor, torch.Tensor):
                    tensor.on_device = True
        return result


def count_waits(trainer):
    """Prints those since the last update began, so the loop around the update counts too."""
    if trainer.progress.updates == 0:
        trainer.waits = Waits().__enter__()

        def uploaded(tensor):
            (copy := tensor.clone()).on_device = True
            return copy

        trainer._upload.batch = lambda batch: batch.map(uploaded)
    elif trainer.world.rank == 0:
        print(f"waits in {trainer.progress.updates}: {trainer.waits.count}", flush=True)
    trainer.waits.count = 0


@pytest.mark.parametrize(("ranks", "update_freq"), [(1, 1), (2, 2)])
def test_an_update_that_neither_logs_nor_saves_never_waits_for_the_device(corpus, tmp_path, ranks, update_freq):
    overrides = ("common.log_interval=5", f"optimization.update_freq=[{update_freq}]")
    output = train(corpus, tmp_path, *overrides, ranks=ranks, before_update=(count_waits,)).ok().output
    assert [int(line.split()[-1]) for line in output.splitlines() if line[:5] == "waits"] == [0, 0, 0, 0, 1, 0, 0]


def forbid_waits(trainer):
    torch.cuda.set_sync_debug_mode("error" if 3 <= trainer.progress.updates < 7 else "default")


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("capture", [False, True])
def test_nor_does_it_on_a_gpu(corpus, tmp_path, capture):
    overrides = ("common.log_interval=100", f"task.capture={capture}")
    result = train(corpus, tmp_path, *overrides, gpu=True, before_update=(forbid_waits,)).ok()
    assert "could not be captured" not in result.output


def with_backend(trainer, fails=False, stop_at=0):
    """Traces forward and backward as Inductor would, but runs the graphs as they are, and counts them."""
    if not hasattr(trainer, "has_backend"):
        trainer.has_backend, compile_ = True, torch.compile

        def backend(graph, inputs):
            if fails:
                raise RuntimeError("no compiler\nat all")
            result = torch._dynamo.lookup_backend("aot_eager")(graph, inputs)
            print(f"compiled on rank {trainer.world.rank}", flush=True)
            return result

        torch.compile = lambda function, mode, **options: compile_(function, backend=backend, **options)
    signal_at(trainer, stop_at)


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.long)])
def test_the_captured_step_is_the_same_update_in_few_whole_graphs(tmp_path, ranks):
    """Layerdrop is on, masks vary, and some clips are shorter than the crop. A graph break would be a failure."""
    data, steady = (
        write_corpus(tmp_path / "data", clips=28),
        (*STEADY, "optimization.max_update=12", "model.encoder_layers=2"),
    )
    plain = train(data, tmp_path / "plain", *steady, ranks=ranks).ok()
    result = train(data, tmp_path / "run", *steady, "task.capture=true", ranks=ranks, before_update=(with_backend,))
    assert 2 <= result.ok().output.count("compiled on rank 0") <= 3 and "could not" not in result.output
    assert_same_weights(result, plain, 4 * ROUNDING)


def test_a_failure_to_compile_falls_back_with_one_line(corpus, tmp_path, unmerged):
    result = train(corpus, tmp_path, *STEADY, "model.compile=true", before_update=(with_backend, True)).ok()
    assert result.output.count("could not be captured") == 1 and "Traceback" not in result.output
    assert_same_weights(result, unmerged, ROUNDING)


def test_a_function_that_is_recompiled_too_often_goes_on_in_eager_mode(monkeypatch, caplog):
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="eager"))
    compiled = Compiled("The step", lambda tensor, word: tensor + len(word), torch.device("cpu"))
    with torch._dynamo.config.patch(recompile_limit=2):
        assert [float(compiled(torch.zeros(()), "a" * n)) for n in range(5)] == [0, 1, 2, 3, 4]
    assert caplog.text.count("recompiled too often") == 1


def with_a_changing_value(trainer):
    """The step reads a Python number that is another in each update, so each update needs a graph of its own."""
    with_backend(trainer)
    torch._dynamo.config.recompile_limit, trainer.state.model.number = 2, trainer.progress.updates
    if trainer.progress.updates == 0:
        trainer.state.model.register_forward_pre_hook(lambda model, _: None if model.number >= 0 else 1 / 0)


@pytest.mark.long
def test_torchs_limit_on_graphs_does_not_end_a_run(corpus, tmp_path, unmerged):
    result = train(corpus, tmp_path, *STEADY, "model.compile=true", before_update=(with_a_changing_value,)).ok()
    assert result.output.count("recompiled too often") == 1 and "Traceback" not in result.output
    assert_same_weights(result, unmerged, 4 * ROUNDING)


@pytest.mark.parametrize("override", ["task.precision=bf16", "common.bf16=true", "common.memory_efficient_bf16=true"])
def test_bf16_on_a_cpu(corpus, tmp_path, finished_run, override):
    result = train(corpus, tmp_path, override).ok()
    ours, exact = (run.logged()[-1]["loss"] for run in (result, finished_run))
    assert "in bf16 on 1" in result.output and ours != exact and ours == pytest.approx(exact, rel=0.02)


def slow_disk(trainer):
    """The first save ends only once two more updates have begun."""
    if trainer.progress.updates == 0:
        checkpointing.BACKGROUND_BYTES, trainer.go_on, save = 0, threading.Event(), torch.save

        def waiting(*arguments):
            assert trainer.go_on.wait(20)
            save(*arguments)

        torch.save = waiting
    elif trainer.progress.updates == 5:
        trainer.go_on.set()


def test_a_save_runs_beside_training_and_holds_its_own_update(corpus, tmp_path, finished_run):
    result = train(corpus, tmp_path / "run", "checkpoint.save_interval_updates=3", before_update=(slow_disk,)).ok()
    assert result.output.index('"num_updates": 5') < result.output.index("Saved update 3")
    ours, theirs = (torch.load(run.last.with_name("checkpoint_1_3.pt")) for run in (result, finished_run))
    for key in ("model", "last_optimizer_state"):
        torch.testing.assert_close(ours[key], theirs[key], rtol=0, atol=0)
