"""The commands and harnesses that only run a model, with other people's models."""

import json
import shutil

import numpy as np
import pytest
import soundfile
import soxr
import torch
import transformers

import mert_plugin
from mert_plugin import hear
from mert_plugin.cli.main import main
from mert_plugin.dsp.synthesis import write_music
from mert_plugin.encoders.checkpoints.format import EXTERNAL_MODEL, paths_in, read_files, without_paths
from mert_plugin.evaluation.features import ModelSource
from mert_plugin.harnesses import MarbleEncoder
from mert_plugin.inference.embed import Embedder
from mert_plugin.teachers.base import Setup, build_teacher
from tests.encoders.external.models import noise, save_onnx, save_stock
from tests.helpers import ROOT, assert_close, mert
from tests.runs import train

OURS = ROOT / "tests/format_1/fast_export"
CPU = torch.device("cpu")


def test_embed_resamples_to_the_models_rate(stock, tones, tmp_path, capsys):
    saved = stock("whisper")
    assert mert(capsys, "embed", saved.folder, tones / "0.wav", "--out", tmp_path)[0] == 0
    audio = soxr.resample(soundfile.read(tones / "0.wav", dtype="float32")[0], 24_000, 16_000)
    assert_close(np.load(tmp_path / "0.npy"), torch.cat(saved.encoder(audio).layers), 1e-2)


@pytest.mark.parametrize("overlap", [0, 0.2])
def test_windows_of_a_model_with_centred_frames_join_on_its_grid(tmp_path, overlap):
    expected, clip = save_onnx(tmp_path / "model.onnx", window=2, hop=160, pad=1), noise(20_050)
    embedder = Embedder(mert_plugin.load(tmp_path / "model.onnx"), None, 0.5, overlap)
    frames = embedder.array(iter([clip.numpy()]))
    same = slice(None) if overlap else np.arange(125) % 50 > 0  # without overlap, a window's first frame sees silence
    assert frames.shape == (1, 125, 6)
    assert_close(frames[:, same], expected(clip[None])[:, :125][:, same])


def test_a_clip_model_gives_one_vector_for_each_whole_window(tmp_path):
    expected, clip = save_onnx(tmp_path / "model.onnx", pooled=True), noise(30_000)
    vectors = Embedder(mert_plugin.load(tmp_path / "model.onnx"), None, 1, 0.25).array(iter([clip.numpy()]))
    windows = torch.stack([clip[start : start + 16_000] for start in (0, 12_000, 14_000)])
    assert_close(vectors[0], expected(windows).flatten(0, 1))


def test_embeddings_of_other_weights_at_the_same_path_are_not_mixed_in(tones, tmp_path, capsys):
    command = ("embed", model := tmp_path / "model.onnx", tones / "0.wav", "--out", tmp_path / "out")
    save_onnx(model)
    assert [mert(capsys, *command)[0], mert(capsys, *command)[0]] == [0, 0]
    save_onnx(model, seed=1)
    status, printed = mert(capsys, *command)
    assert status == 2
    assert "model or checkpoint" in printed


def test_cached_features_follow_the_weights(tmp_path):
    keys = []
    for seed in (0, 0, 1):
        save_stock("wav2vec2", tmp_path, seed)
        keys.append(ModelSource("model", mert_plugin.load(tmp_path), CPU).key)
    assert keys[0] == keys[1] != keys[2]


def test_evaluate_scores_each_kind_of_model_beside_ours(stock, tones, tmp_path, capsys):
    save_onnx(frames := tmp_path / "frames.onnx")
    save_onnx(vector := tmp_path / "vector.onnx", pooled=True)
    models = [str(model) for model in (OURS, stock("whisper").folder, frames, vector)]
    status, printed = mert(capsys, "evaluate", tones / "suite.yaml", *models, "--out", tmp_path / "report")
    assert status == 0, printed
    task = json.loads((tmp_path / "report/results.json").read_text())["tasks"]["register"]
    assert {name: task["models"][name]["score"] for name in models[1:]} == dict.fromkeys(models[1:], 1.0)
    assert set(task["baselines"]) == {"logmel", "cqt", "untrained", f"untrained {models[1]}"}


def test_probe_needs_no_untrained_baseline(tones, tmp_path, capsys):
    save_onnx(model := tmp_path / "model.onnx", pooled=True)
    status, printed = mert(
        capsys, "probe", model, tones / "labels.csv", "--target=register", "--plot", tmp_path / "a.png"
    )
    assert status == 0, printed
    assert "Layer  Model\n0      100.0%\n" in printed


def test_marble_can_fine_tune_a_transformers_model(stock):
    encoder = MarbleEncoder(str(stock("wav2vec2").folder), frozen=False)
    encoder(noise(2, 1, 4000))[-1].square().sum().backward()
    assert [name for name, parameter in encoder.named_parameters() if parameter.grad is None] == []


@pytest.mark.parametrize(("pooled", "seconds", "times_ms"), [(False, 0.05, [12.5, 22.5, 32.5]), (True, 14, [5e3, 9e3])])
def test_hear_gets_the_times_of_the_models_frames(tmp_path, pooled, seconds, times_ms):
    save_onnx(model := tmp_path / "model.onnx", pooled=pooled)
    embeddings, times = hear.get_timestamp_embeddings(noise(1, round(48_000 * seconds)), hear.load_model(str(model)))
    assert embeddings.shape == (1, len(times_ms), 6)
    assert times.tolist() == [times_ms]


def test_training_cannot_start_from_another_model(stock, corpus, tmp_path):
    run = train(corpus, tmp_path, f"checkpoint.finetune_from_model={stock('whisper').folder}")
    run.refused("Only MERT, MuQ, MusicFM and plain HuBERT models can be trained")


@pytest.fixture(scope="module")
def labelled_once(tmp_path_factory):
    """A corpus that `model.onnx` has labelled, which takes 16 kHz and gives 50 frames a second, and a backup of it."""
    folder = tmp_path_factory.mktemp("taught") / "live"
    write_music(folder / "music", tracks=3, seconds=8)
    save_onnx(model := folder / "model.onnx", hop=320)
    assert (
        main(["prepare", str(folder / "music"), str(folder / "data"), "--teacher=model", f"--teacher-model={model}"])
        == 0
    )
    return folder, shutil.copytree(folder, folder.with_name("backup"))


class TestAsTeacher:
    @pytest.fixture
    def labelled(self, labelled_once):
        folder, backup = labelled_once
        shutil.rmtree(folder)
        return shutil.copytree(backup, folder) / "data"

    def add_music(self, capsys, data, *arguments):
        write_music(data.parent / "music", tracks=4, seconds=8)
        return mert(capsys, "prepare", data.parent / "music", data, *arguments)

    def test_labels_change_when_the_audio_does(self, labelled):
        teacher = build_teacher("model", Setup(folder=labelled / "teachers/model"))
        audio = torch.cat([torch.zeros(1, 12 * 24_000), noise(1, 24_000)], dim=1)
        codes = teacher(audio)[:, 0].T
        assert len(codes) == 13 * 75
        assert (codes != codes[0]).any(dim=1).nonzero()[0].item() == pytest.approx(12 * 75, abs=2)

    def test_later_music_is_labelled_without_naming_the_model(self, labelled, capsys):
        status, printed = self.add_music(capsys, labelled)
        assert status == 0, printed
        assert sum(len((labelled / f"{split}.model_0").read_text().split()) for split in ("train", "valid")) == 4 * 600

    def test_other_weights_at_the_same_path_are_refused(self, labelled, capsys):
        save_onnx(labelled.parent / "model.onnx", hop=320, seed=1)
        status, printed = self.add_music(capsys, labelled)
        assert status == 2
        assert "has changed since it labelled this corpus" in printed

    def test_a_model_that_has_moved_can_be_named_again(self, labelled, capsys):
        moved = shutil.move(labelled.parent / "model.onnx", labelled.parent / "moved.onnx")
        assert "Give the original model" in self.add_music(capsys, labelled)[1]
        assert self.add_music(capsys, labelled, "--teacher=model", "--teacher-model", moved)[0] == 0

    def test_an_export_does_not_reveal_its_path(self, labelled):
        shared = without_paths({"model": read_files(paths_in(labelled, "model"))})
        assert json.loads(shared["model"][EXTERNAL_MODEL].numpy().tobytes()).keys() == {"identity", "layer"}

    def test_one_vector_for_a_clip_is_refused(self, own_corpus, tmp_path, capsys):
        save_onnx(model := tmp_path / "model.onnx", pooled=True)
        status, printed = mert(capsys, "prepare", own_corpus, "--teacher=model", "--teacher-model", model)
        assert status == 2
        assert "labels need frames" in printed


@pytest.mark.long
@pytest.mark.parametrize("name", ["openai/whisper-tiny", "facebook/wav2vec2-base-960h"])
@torch.no_grad()
def test_a_published_model_gives_what_transformers_gives(name):
    clip, model = noise(32_000), transformers.AutoModel.from_pretrained(name)
    inputs = transformers.AutoFeatureExtractor.from_pretrained(name)(
        clip.numpy(), sampling_rate=16_000, return_tensors="pt"
    )
    expected = (model.encoder if "whisper" in name else model)(**inputs).last_hidden_state[:, :100]
    assert_close(mert_plugin.load(name)(clip).last_hidden_state, expected, 1e-3)


@pytest.mark.long
def test_evaluate_prints_whisper_beside_one_of_our_models(tones, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(ROOT)
    models = ["tests/format_1/fast_export", "openai/whisper-tiny"]
    status, printed = mert(capsys, "evaluate", tones / "suite.yaml", *models, "--out", tmp_path / "report")
    print(printed)
    assert status == 0
    assert next(line for line in printed.splitlines() if line.startswith("Task")).split()[2:4] == models
    results = json.loads((tmp_path / "report/results.json").read_text())["tasks"]["register"]["models"]
    assert results["openai/whisper-tiny"]["layers"] == [1.0] * 5
