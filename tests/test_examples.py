"""`examples/my_mert`, as docs/how-to/extend.md uses it."""

import argparse
import shutil
from contextlib import redirect_stderr, redirect_stdout
from io import StringIO

import fairseq
import numpy as np
import pytest
import soundfile
import torch

from mert_plugin.cli.main import main
from tests.helpers import FAST, ROOT
from tests.runs import Launcher, assert_same_weights, forked, hydra_train, signal_at, train

EXAMPLE = ROOT / "examples" / "my_mert"
SMALL = (
    *("optimization.max_update=6", "task.max_sample_size=9600", "task.min_sample_size=6400", "model.encoder_layers=1"),
    *("dataset.max_tokens=19200", "optimization.update_freq=[2]", "common.log_interval=1", "common.log_format=json"),
    *("common.cpu=true", "lr_scheduler.warmup_updates=1"),
)


def example(data, folder, *overrides, **options):
    argv = ["--config-dir", "examples", "--config-name", "my_mert", f"task.data={data}", f"task.run_dir={folder}"]
    return hydra_train([*argv, *SMALL, *overrides], folder, cwd=ROOT, **options)


@pytest.fixture(scope="module")
def whole(corpus, tmp_path_factory):
    return example(corpus, tmp_path_factory.mktemp("example")).ok()


def _mert(words):
    with redirect_stdout(printed := StringIO()), redirect_stderr(printed):
        return main(words), printed.getvalue()


def mert(*arguments):
    """In a process of its own, since what a user_dir registers cannot be taken back."""
    return forked(_mert, list(map(str, arguments)))


def fairseqs_features(checkpoint, file):
    fairseq.utils.import_user_module(argparse.Namespace(user_dir=str(EXAMPLE)))
    (model,), _, _ = fairseq.checkpoint_utils.load_model_ensemble_and_task([str(checkpoint)])
    audio = torch.tensor(soundfile.read(file, dtype="float32")[0])[None]
    return model.eval().extract_features(audio)[0].detach().numpy()


@pytest.mark.parametrize("ranks", [pytest.param(1, marks=pytest.mark.long), 2])
def test_it_trains_stops_and_resumes_bit_for_bit(corpus, tmp_path, whole, ranks):
    whole = whole if ranks == 1 else example(corpus, tmp_path / "whole", ranks=2).ok()
    example(corpus, tmp_path / "parts", "dataset.num_workers=1", ranks=ranks, before_update=(signal_at, 3)).ok(75)
    assert_same_weights(example(corpus, tmp_path / "parts", ranks=ranks).ok(), whole)
    weights = whole.state()["model"]
    assert weights["feature_norm.running_mean"].any() and weights["feature_norm.num_batches_tracked"] >= 6
    assert (weights["feature_norm.weight"] != 1).all() and "feature_extractor.linear.weight" in weights
    for split in ("train", "valid"):
        assert {"loss/energy", "accuracy/level_db"} <= whole.events(split).keys() & whole.logged(split)[-1].keys()


@pytest.mark.parametrize("override", ["task.gain_db=0", "criterion.energy_weight=0", "model.heads.loudness.weight=0"])
def test_its_own_options_take_effect(corpus, tmp_path, whole, override):
    other = example(corpus, tmp_path, override).ok()
    assert not torch.equal(other.state()["model"]["mask_emb"], whole.state()["model"]["mask_emb"])


def test_a_typo_in_one_of_them_is_answered(corpus, tmp_path):
    example(corpus, tmp_path, "task.gain_dB=3").refused("Did you mean gain_db?")


def test_a_head_from_one_file_is_logged_and_chooses_the_best_checkpoint(corpus, tmp_path):
    assert len((EXAMPLE / "head.py").read_text().splitlines()) < 40
    options = ("model.heads.loudness.floor_db=-50", "model.heads.loudness.weight=3", "common.log_format=simple")
    options += ("checkpoint.best_checkpoint_metric=loss/loudness", "checkpoint.keep_best_checkpoints=1")
    run = train(corpus, tmp_path, f"common.user_dir={EXAMPLE}", *options, preset=FAST).ok()
    (best,) = run.last.parent.glob("checkpoint.best_loss_loudness_*")
    assert f"| loudness {float(best.stem.split('_')[3]):.4f}" in run.output
    assert run.events("train")["loss/loudness"] == list(range(1, 9))
    assert run.events("valid")["loss/loudness"] == [4, 8]  # before the decay, and at the end


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model.heads.loudness.layer=0", "model.heads.loudness.layer was 1, now 0"),
        ("model.heads.loudness=null", "model.heads.loudness was on, now off"),
    ],
)
def test_a_run_does_not_resume_with_another_head(corpus, tmp_path, whole, override, message):
    example(corpus, tmp_path, override, f"checkpoint.continue_once={whole.last}").refused(message)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model.heads.loudness.floor_dB=-3", "Did you mean floor_db?"),
        ("model.heads.loudness.floor_db=3", "model.heads.loudness.floor_db=3.0 must be at most -1"),
        ("model.heads.loudnes.weight=3", "Did you mean loudness?"),
        ("model.heads.chroma.weight=3", "such as model.audio_chroma_loss"),
    ],
)
def test_a_mistake_in_a_heads_options_is_named(corpus, tmp_path, override, message):
    example(corpus, tmp_path, override).refused(message)


def test_the_criterion_of_the_released_manual_still_runs(corpus, tmp_path, whole):
    """It imports `Terms` from `models.pretrainer`, and allows for selections without weights."""
    folder = shutil.copytree(EXAMPLE, tmp_path / "released_mert")
    text = (folder / "criterion.py").read_text().replace("models.with_heads", "models.pretrainer")
    released = text.replace("errors * masked.weights", "errors if masked.weights is None else errors * masked.weights")
    assert released != text and "mert_plugin.models.pretrainer import Terms" in released
    (folder / "criterion.py").write_text(released)
    assert_same_weights(example(corpus, tmp_path / "run", f"common.user_dir={folder}").ok(), whole)


def test_the_launcher_runs_it(corpus, tmp_path, whole):
    launcher = Launcher(corpus, tmp_path, *SMALL, f"common.user_dir={EXAMPLE}", preset=ROOT / "examples/my_mert.yaml")
    assert_same_weights(launcher.result().ok(), whole, 1e-5)


def test_the_same_teacher_labels_a_corpus(own_corpus, tmp_path):
    status, printed = mert("prepare", own_corpus, "--teacher", "level", "--user-dir", EXAMPLE)
    assert status == 0 and "level_db" in printed, printed
    arguments = (f"common.user_dir={EXAMPLE}", "task.labels=[level_db]", "task.random_crop=false")
    from_files = train(own_corpus, tmp_path / "files", *arguments).ok()
    online = train(own_corpus, tmp_path / "online", *arguments, "task.online_teachers=[level]").ok()
    assert from_files.logged()[0]["loss/level_db"] == pytest.approx(online.logged()[0]["loss/level_db"], rel=1e-5)


def test_embeddings_come_from_the_subclass_that_was_trained(corpus, tmp_path, whole):
    arguments = ("embed", whole.folder, corpus / "0.wav", "--out", tmp_path, "--layers=-1")
    status, printed = mert(*arguments)
    assert status == 2 and "--user-dir" in printed
    assert mert(*arguments, "--user-dir", EXAMPLE)[0] == 0
    status, printed = mert("export", whole.folder, tmp_path / "export", "--user-dir", EXAMPLE)
    assert status == 2 and "changes what the encoder computes" in printed
    expected = forked(fairseqs_features, whole.last, corpus / "0.wav")
    np.testing.assert_allclose(np.load(tmp_path / "0.npy"), expected, atol=1e-5)
