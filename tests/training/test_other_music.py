"""A restart on a corpus whose content has changed."""

import shutil

import pytest
import soundfile
import torch

from mert_plugin.training.start import Music
from tests.config.test_presets import configure
from tests.helpers import MICRO, tone
from tests.packing import write_twins
from tests.runs import train

# Nothing is learnt, so no validation is better than the first.
FROZEN = ("optimization.lr=[0]", "checkpoint.save_interval_updates=2", "checkpoint.keep_best_checkpoints=1")
PATIENT = (*FROZEN, "checkpoint.patience=2", "optimization.max_update=40")


def replace_audio(file):
    soundfile.write(file, tone(soundfile.info(file).duration), 24000, subtype="FLOAT")


def best_update(folder):
    return torch.load(folder / "checkpoint_best.pt")["optimizer_history"][-1]["num_updates"]


def test_other_validation_music_resets_the_best_score_and_the_patience(own_corpus, tmp_path):
    assert train(own_corpus, tmp_path / "run", *PATIENT).ok().updates() == 6
    replace_audio(own_corpus / "15.wav")
    run = train(own_corpus, tmp_path / "run", *PATIENT).ok()
    assert "validation music in the split valid has changed" in run.output and "1 of 3" in run.output
    assert run.updates() == 12
    folder = run.last.parent
    assert (best_update(folder / "best_on_earlier_data"), best_update(folder)) == (2, 8)
    assert [int(file.stem.rpartition("_")[2]) > 6 for file in folder.glob("checkpoint.best_*")] == [True]
    assert "has changed" not in train(own_corpus, tmp_path / "run", *PATIENT).ok().output


def test_other_training_music_is_told_and_keeps_the_scores(own_corpus, tmp_path):
    train(own_corpus, tmp_path / "run", *PATIENT, stop_at=5).ok(75)
    for suffix in ("tsv", "a", "b"):
        shutil.copy(own_corpus / f"train_0_2.{suffix}", own_corpus / f"train.{suffix}")
    run = train(own_corpus, tmp_path / "run", *PATIENT, ranks=2).ok()
    assert run.output.count("training music in the split train has changed: it had 14 clips") == 1
    assert (run.updates(), best_update(run.last.parent)) == (6, 2)


def test_the_same_music_packed_in_a_bucket_is_no_change_and_other_music_there_is(twins, s3, tmp_path):
    folder, options = tmp_path / "run", {"environ": s3.environ}
    train(twins[0], folder, *FROZEN, stop_at=3).ok(75)
    assert "has changed" not in train(s3.upload(twins[1]), folder, *FROZEN, stop_at=4, **options).ok(75).output
    other = s3.upload(write_twins(tmp_path, seed=1)[1])  # with the same names and lengths
    assert "start afresh" in train(other, folder, *FROZEN, stop_at=5, **options).ok(75).output


def test_a_plateau_schedule_does_not_compare_with_the_earlier_music(own_corpus, tmp_path):
    overrides = (
        "lr_scheduler._name=reduce_lr_on_plateau",
        "lr_scheduler.warmup_updates=0",
        "dataset.validate_interval=1",
    )
    before = train(own_corpus, tmp_path / "run", *overrides).ok().state()["optimizer_history"][-1]
    assert before["lr_scheduler_state"]["best"] < 1000
    replace_audio(own_corpus / "15.wav")
    after = train(own_corpus, tmp_path / "run", *overrides, "optimization.max_update=9").ok().state()
    assert after["optimizer_history"][-1]["lr_scheduler_state"]["best"] == float("inf")


def contents(*audio):
    return [{"name": "valid", "clips": 2, "hours": 1.0, "lengths": "same", "audio": list(audio)}]


@pytest.mark.parametrize(
    ("metric", "starts", "is_outdated"),
    [
        ("loss", [(contents("a", None), None)], False),  # a clip that could not be read this time
        ("loss", [([], None), (contents("a", "x"), None)], True),  # validation was off in between
        ("loss", [(contents("a", "b"), "other")], False),
        ("eval/mean", [(contents("a", "b"), "other")], True),
        ("eval/mean", [(contents("a", "x"), "suite")], False),
    ],
)
def test_only_the_data_of_the_ranking_metric_outdates_it(metric, starts, is_outdated):
    run, state = configure(MICRO, f"checkpoint.best_checkpoint_metric={metric}"), None
    for validation, suite in [(contents("a", "b"), "suite"), *starts]:
        music = Music(run, {"training": contents("t"), "validation": validation}, suite, logs=True)
        if state:
            music.load_state_dict(state)
        state = music.state_dict()
    assert music.outdates_scores == is_outdated
