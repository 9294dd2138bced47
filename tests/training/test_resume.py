import shutil
import signal

import pytest
import torch

from tests.runs import WITH_PICTURES, assert_same_weights, signal_at, train


@pytest.mark.parametrize(
    ("ranks", "overrides", "stops"),
    [
        # An epoch has 7 batches, and a shard 4.
        pytest.param(1, [], (3, 7), id="one-process"),
        pytest.param(2, [], (2, 4), id="two-processes"),
        pytest.param(3, [], (1,), id="three-processes"),
        pytest.param(1, ["task.sharding_data=2", "optimization.update_freq=[2]"], (2, 3), id="shards-update-freq"),
        pytest.param(
            2,
            ["task.sharding_data=2", "task.load_random_data_shard=true"],
            (1, 2),
            id="shards-two-processes",
            marks=pytest.mark.long,
        ),
        pytest.param(2, ["optimization.update_freq=[2]", "model.random_codebook=2"], (1, 2), id="two-update-freq"),
    ],
)
def test_a_stopped_run_ends_bit_identical_whatever_the_workers(corpus, tmp_path, ranks, overrides, stops):
    """Each case stops once in mid-epoch; all but one, also at the end of an epoch or a shard."""
    whole = train(corpus, tmp_path / "whole", *overrides, ranks=ranks).ok()
    at_epoch_end = []
    for workers, update in enumerate(stops, start=1):
        part = train(
            corpus, tmp_path / "parts", *overrides, f"dataset.num_workers={workers}", ranks=ranks, stop_at=update
        )
        assert part.ok(75).updates() == update and not part.logged("valid")
        at_epoch_end.append(part.state()["extra_state"]["train_iterator"]["taken"][-1][-1] == 0)
    assert len(set(at_epoch_end)) == len(stops)
    assert_same_weights(train(corpus, tmp_path / "parts", *overrides, ranks=ranks).ok(), whole)


def test_tensorboard_has_every_step_once_after_a_kill(corpus, tmp_path, finished_run):
    often = ("checkpoint.save_interval_updates=3", "dataset.validate_interval_updates=2")
    killed = train(corpus, tmp_path, *often, before_update=(signal_at, 6, signal.SIGKILL), environ=WITH_PICTURES).ok(
        -signal.SIGKILL
    )
    assert killed.updates() == 3 and killed.events("valid")["loss"] == [2, 3, 4]
    resumed = train(corpus, tmp_path, *often, environ=WITH_PICTURES).ok()
    assert_same_weights(resumed, finished_run)  # so validation leaves training alone, too
    assert all(steps == list(range(1, 9)) for steps in resumed.events("train").values())
    assert all(steps == [2, 3, 4, 6, 8] for steps in resumed.events("valid").values())


def test_a_finished_run_does_nothing(corpus, tmp_path, finished_run):
    shutil.copytree(finished_run.folder, tmp_path / "run")
    again = train(corpus, tmp_path / "run").ok()
    assert "already finished" in again.output and not again.logged()
    assert again.last.read_bytes() == finished_run.last.read_bytes()


def test_settings_and_the_world_size_may_change(corpus, tmp_path):
    train(corpus, tmp_path, stop_at=2).ok(75)
    changes = (
        "optimization.lr=[0.04]",
        "optimization.clip_norm=0.001",
        "optimization.max_update=6",
        "dataset.max_tokens=9600",
    )
    resumed = train(corpus, tmp_path, *changes, ranks=2).ok()
    first = resumed.logged()[0]
    assert (first["num_updates"], first["lr"], first["clip"], first["bsz"]) == (3, pytest.approx(0.03), 100, 2)
    assert resumed.updates() == 6
    assert "The world size changed from 1 to 2" in resumed.output and "dataset.max_tokens changed" in resumed.output


def test_a_run_goes_on_with_a_corpus_that_has_shrunk(corpus, tmp_path):
    train(corpus, tmp_path, stop_at=6).ok(75)
    resumed = train(corpus, tmp_path, "dataset.train_subset=train_0_2").ok()
    assert [(entry["num_updates"], entry["epoch"]) for entry in resumed.logged()] == [(7, 2), (8, 2)]


def test_a_config_that_no_longer_fits_is_refused_by_its_keys(corpus, tmp_path, finished_run):
    shutil.copytree(finished_run.folder, tmp_path / "run")
    changes = ("model.encoder_attention_heads=4", "model.encoder_layers=2", "task.labels=[b,rq_0,a]")
    result = train(corpus, tmp_path / "run", *changes)
    result.refused("model.encoder_layers was 3, now 2", "model.encoder_attention_heads was 2, now 4", "task.labels was")
    assert "checkpoint.finetune_from_model" in result.output and "--init-from" not in result.output


def test_a_rollback_happens_once_and_deletes_nothing(corpus, tmp_path, finished_run):
    folder = shutil.copytree(finished_run.folder, tmp_path / "run")
    before = {file.read_bytes() for file in folder.rglob("*.pt")}
    back = f"checkpoint.continue_once={folder}/checkpoints/checkpoint_1_3.pt"
    assert train(corpus, folder, back, stop_at=5).ok(75).logged()[0]["num_updates"] == 4
    resumed = train(corpus, folder, back).ok()
    assert resumed.logged()[0]["num_updates"] == 6 and resumed.events("train")["loss"] == list(range(1, 9))
    assert_same_weights(resumed, finished_run)
    assert before <= {file.read_bytes() for file in folder.rglob("*.pt")}


def test_a_warm_start_takes_weights_only_and_yields_to_the_runs_own(corpus, tmp_path, finished_run):
    warm = (f"checkpoint.finetune_from_model={finished_run.folder}", "task.labels=[b,a]")
    first = train(corpus, tmp_path, *warm, stop_at=1).ok(75)  # the first update's learning rate is 0
    assert (
        first.updates() == 1
        and "initial values: loss_heads.labels.embeddings, loss_heads.labels.projection.weight," in first.output
    )
    assert torch.equal(first.state()["model"]["mask_emb"], finished_run.state()["model"]["mask_emb"])
    assert train(corpus, tmp_path, *warm).ok().logged()[0]["num_updates"] == 2


def test_saves_by_the_clock_keep_the_last_few(corpus, tmp_path):
    result = train(corpus, tmp_path, "task.save_interval_minutes=1e-6", "checkpoint.save_interval_updates=2").ok()
    assert sorted(file.stem.removeprefix("checkpoint_") for file in result.last.parent.glob("*.pt")) == [
        *("1_2", "1_4", "1_6", "2_8", "best", "last", "recent_5", "recent_7")
    ]


def test_max_epoch_and_epoch_checkpoints(corpus, tmp_path):
    by_epoch = ("optimization.max_epoch=1", "checkpoint.save_interval=1", "checkpoint.no_epoch_checkpoints=false")
    assert train(corpus, tmp_path, *by_epoch).ok().updates() == 7 and (tmp_path / "checkpoints/checkpoint1.pt").exists()
    assert "already finished" in train(corpus, tmp_path, *by_epoch).ok().output
