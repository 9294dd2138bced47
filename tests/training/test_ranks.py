import os
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import soundfile
import torch
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

from tests.helpers import tone, write_corpus
from tests.runs import TIMEOUT_SECONDS, UNMERGED, Run, assert_same_weights, train

ROUNDING = 2e-5
PATIENCE_SECONDS = 10


@pytest.fixture(scope="module")
def one_process(corpus, tmp_path_factory):
    return train(corpus, tmp_path_factory.mktemp("one"), "optimization.update_freq=[2]", UNMERGED).ok()


@pytest.mark.parametrize("strategy", ["ddp", "zero", "fsdp"])
def test_each_strategy_reaches_the_weights_of_one_process(corpus, tmp_path, one_process, strategy):
    result = train(corpus, tmp_path, f"task.strategy={strategy}", "model.checkpoint_activations=true", ranks=2).ok()
    assert_same_weights(result, one_process, ROUNDING)
    assert result.logged("valid")[0]["loss"] == pytest.approx(one_process.logged("valid")[0]["loss"], rel=1e-5)


def test_each_strategy_resumes_from_anothers_checkpoint(corpus, tmp_path, one_process):
    for strategy, update in (("zero", 2), ("fsdp", 4), ("zero", 5), ("ddp", 7)):
        train(corpus, tmp_path, f"task.strategy={strategy}", ranks=2, stop_at=update).ok(75)
    assert_same_weights(train(corpus, tmp_path, "optimization.update_freq=[2]", UNMERGED).ok(), one_process, ROUNDING)


def record(trainer, folder):
    """Keeps this rank's weights, and the mask of each micro-batch."""
    model, rank = trainer.state.model, trainer.world.rank
    torch.save(model.state_dict(), folder / f"weights{rank}")
    if trainer.progress.updates == 0:
        model.register_forward_pre_hook(  # one write a line, since the ranks share a log
            lambda _, inputs: print(f"mask {inputs[0].mask.masked.places.tolist()}\n", end="", flush=True)
        )


def test_ranks_with_loader_workers_hold_equal_weights_and_draw_different_masks(corpus, tmp_path):
    overrides = ("dataset.num_workers=2", "optimization.update_freq=[2]", "dataset.disable_validation=true")
    result = train(corpus, tmp_path, *overrides, UNMERGED, ranks=2, before_update=(record, tmp_path)).ok()
    torch.testing.assert_close(torch.load(tmp_path / "weights0"), torch.load(tmp_path / "weights1"), rtol=0, atol=0)
    masks = [line for line in result.output.splitlines() if line.startswith("mask")]
    assert len(set(masks)) == len(masks) == 4 * 7  # the batches of four epochs


def watch_exchange(trainer):
    def say(text):
        if trainer.world.rank == 0:
            print(text, flush=True)

    def hook(state, bucket):
        say("exchange")
        return allreduce_hook(state, bucket)

    if trainer.progress.updates == 0:
        trainer.state.strategy.wrapped.register_comm_hook(None, hook)
        trainer.state.model.post_extract_proj.weight.register_hook(lambda grad: say("past the Transformer"))


def test_gradients_are_exchanged_during_the_backward_pass_also_with_layerdrop(corpus, tmp_path):
    overrides = (
        "model.encoder_ffn_embed_dim=16384",
        "distributed_training.bucket_cap_mb=1",
        "optimization.max_update=4",
    )
    result = train(
        corpus, tmp_path, *overrides, "model.encoder_layerdrop=0.5", ranks=2, before_update=(watch_exchange,)
    )
    for update in result.ok().output.split('"split": "train"')[:4]:
        assert update.partition("past the Transformer")[0].count("exchange") >= 3


@pytest.mark.skipif(not Path("/proc/self").exists(), reason="needs /proc")
def test_a_rank_that_cannot_see_the_checkpoint_gets_it_from_rank_0(corpus, tmp_path, one_process):
    train(corpus, tmp_path / "0", ranks=2, stop_at=3).ok(75)
    (tmp_path / "1").mkdir()
    # /proc/self/cwd is another folder for each rank.
    result = train(corpus, Path("/proc/self/cwd"), ranks=2, cwd=[tmp_path / "0", tmp_path / "1"]).ok()
    assert "at update 3" in result.output and not list((tmp_path / "1").rglob("*.pt"))
    assert_same_weights(Run(tmp_path / "0", 0, ""), one_process, ROUNDING)


@pytest.mark.long
def test_fairseqs_command_starts_its_own_processes(corpus, tmp_path, one_process):
    result = train(corpus, tmp_path, "distributed_training.distributed_world_size=2").ok()
    assert "on 2 × cpu" in (tmp_path / "train.log").read_text()
    assert_same_weights(result, one_process, ROUNDING)


def test_a_node_with_an_older_checkpoint_of_the_same_size_gets_rank_0s(corpus, tmp_path, one_process):
    for folder, update in (("0", 6), ("1", 2)):
        train(corpus, tmp_path / folder, ranks=2, stop_at=update).ok(75)
    newer, older = (Run(tmp_path / folder, 0, "").last for folder in "01")
    assert newer.stat().st_size == older.stat().st_size
    result = train(corpus, Path("/proc/self/cwd"), ranks=2, cwd=[tmp_path / "0", tmp_path / "1"]).ok()
    assert "at update 6" in result.output
    assert_same_weights(Run(tmp_path / "0", 0, ""), one_process, ROUNDING)


@pytest.mark.parametrize("name", ["train.a", "0.wav"])
def test_ranks_whose_corpora_differ_only_in_content_are_refused(tmp_path, name):
    folders = [write_corpus(tmp_path / rank) for rank in "01"]
    if name == "train.a":
        lines = (folders[1] / name).read_text().splitlines(keepends=True)
        (folders[1] / name).write_text("".join([*lines[:5], lines[6], lines[5], *lines[7:]]))
    else:
        soundfile.write(folders[1] / name, tone(1), 24000, subtype="FLOAT")
    assert (folders[0] / name).stat().st_size == (folders[1] / name).stat().st_size
    train(Path("/proc/self/cwd"), tmp_path / "run", ranks=2, cwd=folders).refused("Ranks 0 and 1 disagree on the")


def count_exchanges(trainer):
    if trainer.progress.updates == 0:
        all_reduce = torch.distributed.all_reduce

        def counted(tensor, *arguments, **keywords):
            if tensor.numel() > 1000 and trainer.world.rank == 0:
                print(f"exchange {tensor.dtype}", flush=True)
            return all_reduce(tensor, *arguments, **keywords)

        torch.distributed.all_reduce = counted


def test_gradients_are_exchanged_once_an_update_in_bf16_if_asked(corpus, tmp_path):
    overrides = ("optimization.update_freq=[2]", UNMERGED, "dataset.disable_validation=true")
    exact = train(corpus, tmp_path / "fp32", *overrides, ranks=2).ok()
    half = train(
        corpus, tmp_path / "bf16", *overrides, "task.gradient_exchange=bf16", ranks=2, before_update=(count_exchanges,)
    )
    assert half.ok().output.count("exchange torch") == half.output.count("exchange torch.bfloat16") == 8
    assert half.logged()[-1]["loss"] == pytest.approx(exact.logged()[-1]["loss"], rel=1e-3)


def hang(trainer):
    if trainer.progress.updates == 2:
        trainer.world.on_first(lambda: time.sleep(PATIENCE_SECONDS + 1))
    elif trainer.progress.updates == 4 and trainer.world.rank == 1:
        time.sleep(TIMEOUT_SECONDS * 10)


def hang_before_a_save(trainer):
    if trainer.progress.updates == 4:
        time.sleep(TIMEOUT_SECONDS * 10 * trainer.world.rank)
        trainer.world.on_first(lambda: None)


def hang_with_two_exchanges_under_way(trainer):
    """The earlier exchange times out and closes the connection, so the awaited one fails with other words."""
    if trainer.progress.updates == 4:
        time.sleep(TIMEOUT_SECONDS * 10 * trainer.world.rank)
        torch.distributed.all_reduce(torch.zeros(1), async_op=True)
        time.sleep(PATIENCE_SECONDS / 2)
        torch.distributed.all_reduce(torch.zeros(1))


def rank_0_ends_the_others(trainer, function):
    """As the launcher would."""
    if trainer.progress.updates == 0:
        other = trainer.world.gather(os.getpid())[1]
        exit_ = sys.exit
        sys.exit = lambda status: os.kill(other, signal.SIGUSR1) or exit_(status)
        signal.signal(signal.SIGUSR1, lambda *_: os._exit(1))
    function(trainer)


def test_a_hung_rank_ends_the_run_soon_though_rank_0_may_work_alone_for_longer(corpus, tmp_path):
    def hung(function):
        timeout, hook = f"distributed_training.heartbeat_timeout={PATIENCE_SECONDS}", (rank_0_ends_the_others, function)
        return train(corpus, tmp_path / function.__name__, timeout, ranks=2, before_update=hook)

    with ThreadPoolExecutor() as threads:  # so that they wait at the same time
        runs = list(threads.map(hung, (hang, hang_before_a_save, hang_with_two_exchanges_under_way)))
    for run in runs:
        assert f"Rank 0 waited {PATIENCE_SECONDS} s for another rank" in run.ok(1).output
        assert len(run.logged()) == 4, run.folder


def tell_timeout(trainer):
    group = torch.distributed.group.WORLD._get_backend(torch.device("cpu"))
    print(f"timeout {group.options._timeout}", flush=True)


def test_by_default_that_takes_ten_minutes(corpus, tmp_path):
    run = train(corpus, tmp_path, "optimization.max_update=1", ranks=2, before_update=(tell_timeout,))
    assert "timeout 0:10:00" in run.ok().output
