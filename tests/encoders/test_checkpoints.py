import dataclasses
import os
import pickle
import random
import shutil

import pytest
import torch

from mert_plugin.core.errors import UserError
from mert_plugin.encoders.checkpoints.format import checkpoint_state, read_checkpoint
from mert_plugin.training.checkpointing import CheckpointStore
from mert_plugin.training.transfer import fit_for_resume, fit_for_warm_start
from tests.helpers import ROOT, micro_options, pretrainer, shared
from tests.runs import train


@pytest.fixture
def store(finished_run, tmp_path):
    return CheckpointStore(shutil.copytree(finished_run.last.parent, tmp_path / "checkpoints"), keep_recent=2)


def flip_a_weight(content, weights):
    at = content.index(weights["mask_emb"].numpy().tobytes())
    return content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :]


@pytest.mark.parametrize(
    "damage",
    [lambda c, w: b"", lambda c, w: c[:-10], lambda c, w: bytes(len(c)), lambda c, w: b"garbage" * 9, flip_a_weight],
    ids=["empty", "truncated", "zeros", "garbage", "one-bit"],
)
def test_a_damaged_file_is_kept_and_the_one_before_is_used(store, finished_run, damage, caplog):
    content = damage(store.last.read_bytes(), finished_run.state()["model"])
    store.last.write_bytes(content)
    assert store.newest().updates == 6 and "IS DAMAGED" in caplog.text
    assert (store.folder / "checkpoint_last.pt.damaged").read_bytes() == content


def test_with_every_file_damaged_a_run_never_starts_from_zero(store):
    rng = random.Random(0)
    for file in store.folder.glob("*.pt"):
        file.write_bytes(file.read_bytes()[: rng.randrange(file.stat().st_size)])
    for _ in range(2):
        with pytest.raises(UserError, match=r"Every checkpoint .* is damaged"):
            store.newest()


class Foreign:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.mark.parametrize("save", [torch.save, lambda value, path: path.write_bytes(pickle.dumps(value))])
def test_a_foreign_pickle_is_refused_without_running_it(store, tmp_path, save):
    save({"model": Foreign(tmp_path / "ran")}, store.last)
    with pytest.raises(UserError, match=r"checkpoint_last.pt holds .* refused"):
        store.newest()
    assert not (tmp_path / "ran").exists() and store.last.exists()


def test_a_newer_format_and_other_models_are_refused(finished_run, tmp_path):
    for state, message in (
        ({**finished_run.state(), "format_version": 2}, "Upgrade"),
        ({"w": torch.ones(1)}, "not a MERT"),
    ):
        torch.save(state, tmp_path / "file.pt")
        with pytest.raises(UserError, match=message):
            read_checkpoint(tmp_path / "file.pt")


def test_fairseq_loads_ours_without_the_corpus(own_corpus, tmp_path):
    from fairseq.checkpoint_utils import load_model_ensemble_and_task

    import mert_plugin

    run = train(own_corpus, tmp_path / "run").ok()
    shutil.rmtree(own_corpus)
    (model,), _, _ = load_model_ensemble_and_task([str(run.last)])
    waveform = torch.randn(2, 4000)
    assert torch.equal(
        model.eval().extract_features(waveform)[0], mert_plugin.load(run.folder)(waveform).last_hidden_state
    )


def test_fairseq_loads_the_originals():
    from fairseq.checkpoint_utils import load_model_ensemble_and_task

    (model,), _, _ = load_model_ensemble_and_task([str(shared("reference") / "pre_ln" / "checkpoint.pt")])
    assert [label_set.rows for label_set in model.label_sets] == [44, 28, 20]


def test_a_half_precision_run_with_flat_optimiser_state_goes_on_and_says_so(corpus, finished_run, tmp_path):
    """The form in which fairseq's fp16 training saves."""
    from fairseq.data import Dictionary

    state, dictionaries = finished_run.state(), [Dictionary.load(str(corpus / f"dict.{name}.txt")) for name in "aab"]
    flat = torch.zeros(sum(tensor.numel() for tensor in state["model"].values()))
    state["last_optimizer_state"] = {
        "state": {0: {"step": 8, "exp_avg": flat, "exp_avg_sq": flat}},
        "param_groups": [{"params": [0]}],
    }
    state["model"] = {name: tensor.half() for name, tensor in state["model"].items()}
    state["model"]["encoder_cqt_model.spec_layer.lenghts"] = torch.ones(14)
    state["task_state"], state["extra_state"] = {"dictionaries": dictionaries}, {"train_iterator": {"epoch": 2}}
    del state["format_version"]
    torch.save(state, tmp_path / "half.pt")
    result = train(
        corpus, tmp_path / "run", f"checkpoint.continue_once={tmp_path}/half.pt", "optimization.max_update=10"
    ).ok()
    assert "moments start from zero" in result.output and result.logged()[0]["num_updates"] == 9


EMBEDDINGS = "loss_heads.labels.embeddings"


def heads():
    return pretrainer(micro_options(), {"a": 16, "rq_0": 20, "b": 11}).loss_heads.values()


def with_symbols(checkpoint, symbols):
    sets = checkpoint.label_sets
    changed = {name: dataclasses.replace(sets[name], symbols=tuple(rows)) for name, rows in symbols.items()}
    return dataclasses.replace(checkpoint, label_sets=sets | changed)


def test_label_rows_follow_their_symbols(finished_run):
    stored = read_checkpoint(finished_run.last)
    reordered = {**stored.symbols, "b": stored.symbols["b"][:4] + stored.symbols["b"][:3:-1]}
    run, embeddings = with_symbols(stored, reordered), stored.weights[EMBEDDINGS]
    expected = torch.cat([embeddings[:-7], embeddings[-7:].flip(0)])
    resumed = fit_for_resume(stored, run, heads())
    assert torch.equal(resumed.weights[EMBEDDINGS], expected)
    assert torch.equal(fit_for_warm_start(stored, run, heads())[0][EMBEDDINGS], expected)
    assert torch.equal(*(c.optimizer[EMBEDDINGS]["exp_avg"][row] for c, row in ((resumed, -1), (stored, -7))))
    with pytest.raises(UserError, match=r"dict\.b\.txt has other symbols"):
        fit_for_resume(stored, with_symbols(stored, {"b": [*reordered["b"], "new"]}), heads())


def test_a_warm_start_splits_and_joins_the_projections(finished_run):
    joined = read_checkpoint(finished_run.last)
    options = dataclasses.replace(joined.model, random_codebook=1)
    weights = pretrainer(options, {"a": 16, "rq_0": 20, "b": 11}).state_dict()
    split = dataclasses.replace(joined, model=options, weights=weights)
    loaded, notes = fit_for_warm_start(joined, split, heads())
    assert not notes and torch.equal(
        loaded["loss_heads.labels.projections.1.weight"], joined.weights["loss_heads.labels.projection.weight"][8:16]
    )
    assert torch.equal(
        fit_for_warm_start(split, joined, heads())[0]["loss_heads.labels.projection.bias"][16:],
        weights["loss_heads.labels.projections.2.bias"],
    )


@pytest.mark.parametrize("release", ["format_1/checkpoint.pt", "format_2/fast_checkpoint.pt"])
def test_a_released_checkpoint_is_written_back_with_all_its_names_and_values(release):
    stored = torch.load(ROOT / "tests" / release)
    written = checkpoint_state(read_checkpoint(ROOT / "tests" / release))
    assert list(written["model"]) == list(stored["model"])
    for key in ("model", "last_optimizer_state"):
        torch.testing.assert_close(written[key], stored[key], rtol=0, atol=0)
    assert written["optimizer_history"] == stored["optimizer_history"]
    assert {key: written["extra_state"][key] for key in stored["extra_state"]} == stored["extra_state"]


def test_the_state_of_a_new_part_is_stored_and_restored(finished_run, tmp_path):
    checkpoint = read_checkpoint(finished_run.last)
    checkpoint.run_state["counter"], checkpoint.run_state["clock"]["starts"] = {"count": 3}, 2
    torch.save(checkpoint_state(checkpoint), tmp_path / "more.pt")
    restored = read_checkpoint(tmp_path / "more.pt").run_state
    assert (restored["counter"], restored["clock"]) == ({"count": 3}, checkpoint.run_state["clock"])
