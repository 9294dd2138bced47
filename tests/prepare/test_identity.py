"""Labels know their teacher."""

import shutil

import pytest
import torch

from mert_plugin.cli.main import main
from mert_plugin.dsp.synthesis import write_music
from tests.helpers import mert, write_corpus
from tests.runs import train

LABELS = ("task.labels=[kmeans_logmel,rq_0]", "dataset.max_valid_steps=1")


@pytest.fixture(scope="module")
def corpora(tmp_path_factory):
    """Two fits of nearly the same music."""
    folder = tmp_path_factory.mktemp("corpora")
    for name, tracks in (("one", 3), ("two", 4)):
        write_music(folder / "music", tracks, seconds=5)
        assert main(["prepare", str(folder / "music"), str(folder / name), "--teacher=kmeans"]) == 0
    return folder / "one", folder / "two"


@pytest.fixture(scope="module")
def stopped(corpora, tmp_path_factory):
    return train(corpora[0], tmp_path_factory.mktemp("stopped"), *LABELS, stop_at=3).ok(75)


@pytest.mark.parametrize("format_1", [False, True])
def test_a_resume_on_another_teacher_is_refused(corpora, stopped, tmp_path, format_1):
    run = shutil.copytree(stopped.folder, tmp_path / "run")
    if format_1:  # its corpus still tells
        state = stopped.state()
        del state["task_state"]["teachers"]
        torch.save(state, run / "checkpoints/checkpoint_last.pt")
    train(corpora[1], run, *LABELS).refused("another teacher than the one that gives kmeans_logmel")
    train(shutil.copytree(corpora[0], tmp_path / "copy"), run, *LABELS).ok()


def test_labels_without_an_identity_are_known_by_their_content(corpus, tmp_path):
    train(corpus, tmp_path / "run", stop_at=2).ok(75)
    other = write_corpus(tmp_path / "other")
    for file in other.glob("*.b"):
        file.write_text(file.read_text().translate(str.maketrans("0123456", "1234560")))
    train(other, tmp_path / "run").refused("another teacher than the one that gives b now")


def test_a_warm_start_gives_only_that_teachers_heads_fresh_weights(corpora, stopped, tmp_path):
    warm = train(corpora[1], tmp_path / "warm", *LABELS, f"checkpoint.finetune_from_model={stopped.last}", stop_at=1)
    fresh = train(corpora[1], tmp_path / "fresh", *LABELS, stop_at=1)  # the first update's learning rate is 0
    assert "kmeans_logmel now come from another teacher" in warm.ok(75).output
    for name, size in (("label_embs_concat", 304), ("final_proj.weight", 8)):
        ours, new, old = (run.state()["model"][name] for run in (warm, fresh, stopped))
        assert torch.equal(ours[:size], new[:size]) and torch.equal(ours[size:], old[size:])
        assert not torch.equal(old[:size], new[:size])


@pytest.mark.parametrize("into", ["one", "new"])
def test_two_corpora_joined_by_hand_are_refused(corpora, tmp_path, capsys, into):
    joined = shutil.copytree(
        corpora[0],
        tmp_path / "joined",
        ignore=lambda _, names: (
            [] if into == "one" else [name for name in names if not name.startswith(("valid", "dict"))]
        ),
    )
    rows = [f"{data}/audio/{row}" for data in corpora for row in (data / "train.tsv").read_text().splitlines()[1:]]
    (joined / "train.tsv").write_text("\n".join(["/", *rows]))
    (joined / "valid.tsv").write_text((corpora[0] / "valid.tsv").read_text().replace("audio", f"{corpora[0]}/audio", 1))
    for name in ("train.kmeans_logmel", "train.kmeans_chroma"):
        (joined / name).write_text("".join((data / name).read_text() for data in corpora))
    status, printed = mert(capsys, "check", joined)
    assert status == 1 and "Were two corpora joined?" in printed and "train.kmeans_" in printed
