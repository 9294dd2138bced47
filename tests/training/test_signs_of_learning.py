"""What tells a user whether a run is paying: retrieval, each layer's rank and gradient, and the hyperparameters."""

import shutil

import numpy as np
import pytest
from sklearn.metrics import average_precision_score
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from tensorboard.plugins.hparams import metadata

from mert_plugin.cli.main import main
from mert_plugin.dsp.synthesis import write_music
from mert_plugin.training.validation import centred_cosines, mean_average_precision
from tests.helpers import CNN, FAST
from tests.runs import train

OPTIONS = ("dataset.validate_interval_updates=2",)


@pytest.fixture(scope="module")
def tracks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tracks")
    write_music(folder / "music", tracks=5, seconds=12)
    assert main(["prepare", str(folder / "music"), str(folder / "data"), "--segment=3"]) == 0
    shutil.copy(folder / "data/train.tsv", folder / "data/valid.tsv")  # so that it has several tracks
    return folder / "data"


@pytest.fixture(scope="module")
def whole(tracks, tmp_path_factory):
    return train(tracks, tmp_path_factory.mktemp("whole"), *OPTIONS, preset=CNN).ok()


@pytest.mark.parametrize("seed", range(3))
def test_the_mean_average_precision_is_scikit_learns(seed):
    rng = np.random.default_rng(seed)
    vectors, groups = rng.normal(size=(30, 4)), np.append(rng.integers(4, size=29), 9)
    others = [np.arange(30) != row for row in range(29)]
    cosines = centred_cosines(vectors, vectors)
    expected = [average_precision_score(groups[own] == groups[n], cosines[n, own]) for n, own in enumerate(others)]
    assert mean_average_precision(vectors, groups) == pytest.approx(np.mean(expected))


def test_retrieval_is_shown_against_update_0_also_after_a_resume(tracks, whole, tmp_path):
    train(tracks, tmp_path, *OPTIONS, preset=CNN, stop_at=3).ok(75)
    resumed = train(tracks, tmp_path, *OPTIONS, preset=CNN).ok()
    unmoved = train(tracks, tmp_path / "unmoved", *OPTIONS, "optimization.lr=[0]", preset=FAST).ok()
    starts = [entry["retrieval"] - entry["retrieval_gain"] for entry in whole.logged("valid")]
    assert starts == pytest.approx(starts[:1] * len(starts))
    assert resumed.logged("valid")[-1] == whole.logged("valid")[-1]
    assert {entry["retrieval_gain"] for entry in unmoved.logged("valid")} == {0}


def test_retrieval_does_not_depend_on_the_ranks(tracks, tmp_path):
    options = (*OPTIONS, "optimization.lr=[0]", "optimization.max_update=1")
    one, two = (train(tracks, tmp_path / str(n), *options, preset=FAST, ranks=n).ok() for n in (1, 2))
    assert two.logged("valid")[-1]["retrieval"] == pytest.approx(one.logged("valid")[-1]["retrieval"])


def test_each_layer_has_its_effective_rank(whole):
    last = whole.logged("valid")[-1]
    assert 1 < last["effective_rank/layer_0"] != last["effective_rank/layer_1"] == last["effective_rank"]


def test_the_layers_gradient_norms_are_parts_of_the_whole(whole):
    for entry in whole.logged():
        assert 0.3 * entry["gnorm"] < np.hypot(entry["gnorm/layer_0"], entry["gnorm/layer_1"]) < entry["gnorm"]


def test_tensorboard_finds_the_hyperparameters(whole):
    (content,) = EventAccumulator(str(whole.folder / "tensorboard")).Reload().PluginTagToContent("hparams").values()
    values = metadata.parse_session_start_info_plugin_data(content).hparams
    assert values["model.encoder_embed_dim"].number_value == 16
    assert values["optimization.lr"].string_value == "[0.002]"
