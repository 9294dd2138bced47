import shutil
import sys

import numpy as np
import pytest
import soundfile
import torch

from mert_plugin.config.task import TaskOptions
from mert_plugin.data.corpus import open_corpus
from mert_plugin.dsp.spectra import LogMel
from mert_plugin.dsp.synthesis import synthesise, write_music
from mert_plugin.teachers import clustering
from mert_plugin.teachers.base import Setup, build_teacher
from mert_plugin.training.distributed import World
from mert_plugin.training.start import fit_to_corpus
from tests.helpers import files_of, mert, prepare, tone
from tests.runs import train


def labels_by_clip(data, name):
    pairs = [
        ((data / f"{split}.tsv").read_text(), (data / f"{split}.{name}").read_text()) for split in ("train", "valid")
    ]
    return {
        row: line for manifest, labels in pairs for row, line in zip(manifest.splitlines()[1:], labels.splitlines())
    }


def test_fitted_teachers_label_new_audio_and_change_no_old_label(tmp_path, capsys):
    music, data = tmp_path / "music", tmp_path / "data"
    write_music(music, tracks=4, seconds=8)
    printed = prepare(capsys, music, data, "--teacher", "melrvq", "--teacher", "kmeans", "--shards", 2)
    assert "melrvq_7" in printed and " of 1024" in printed and " of 300" in printed and " of 200" in printed
    before = {name: labels_by_clip(data, name) for name in ("melrvq_7", "kmeans_chroma")}
    write_music(music, tracks=6, seconds=8)
    prepare(capsys, music, data)
    for name, old in before.items():
        new = labels_by_clip(data, name)
        assert len(new) == 6 and old.items() < new.items() and {len(line.split()) for line in new.values()} == {600}
    assert mert(capsys, "check", data)[0] == 0
    train(data, tmp_path / "run", "task.labels=[melrvq_0,kmeans_logmel]", "task.sharding_data=2").ok()


def test_chroma_codes_ignore_the_octave_and_log_mel_codes_do_not(tmp_path, device):
    notes = torch.tensor(np.stack([tone(1, frequency_hz=220 * 2 ** (step / 12)) for step in range(25)]))
    teacher = build_teacher("kmeans", Setup(device=device, folder=tmp_path, examples=lambda seconds: (25, iter(notes))))
    mel, chroma = teacher(notes.to(device))[:, :, 37].cpu().numpy()
    pitch_classes = np.load(tmp_path / "fitted.npz")["kmeans_chroma"][chroma].argmax(axis=1)
    assert pitch_classes.tolist() == [(9 + step) % 12 for step in range(25)] and len(set(mel)) == 25


def test_each_residual_codebook_comes_closer(tmp_path):
    noise = 0.1 * torch.randn(6, 240_000, generator=torch.Generator().manual_seed(0))
    teacher = build_teacher("melrvq", Setup(folder=tmp_path, examples=lambda seconds: (6, iter(noise))))
    fitted, codes = np.load(tmp_path / "fitted.npz"), teacher(noise[:1])[:, 0].numpy()
    frames = (LogMel(24000, 320)(noise[:1])[0, :750].numpy() - fitted["mel_mean"]) / fitted["mel_scale"]
    sums = np.cumsum([fitted[f"melrvq_{index}"][row] for index, row in enumerate(codes)], axis=0)
    errors = np.square(frames - sums).mean(axis=(1, 2))
    assert (np.diff(errors) < 0).all() and errors[-1] < 0.3 * errors[0]


def test_too_little_audio_for_a_teacher_is_refused(tmp_path, capsys):
    write_music(tmp_path / "music", tracks=2, seconds=4)
    status, printed = mert(capsys, "prepare", tmp_path / "music", tmp_path / "data", "--teacher", "melrvq")
    assert status == 2 and "needs at least 14 s" in printed
    prepare(capsys, tmp_path / "music", tmp_path / "data")


@pytest.fixture(scope="module")
def codec(tmp_path_factory):
    """An `EncodecModel` with the published one's rates and codebooks, but small and with random weights."""
    from transformers import EncodecConfig, EncodecModel

    torch.manual_seed(0)
    model = EncodecModel(EncodecConfig(num_filters=2, hidden_size=8, num_lstm_layers=1)).eval()
    with torch.no_grad():
        for name, parameter in model.encoder.named_parameters():
            if "bias" in name:  # with them, all frames are nearly equal, and rounding decides between codes
                parameter.zero_()
        music = torch.from_numpy(synthesise(np.random.default_rng(5), 14))[None, None, : 1024 * 320]
        model.encoder.layers[-1].conv.parametrizations.weight.original0 /= model.encoder(music).std()
        for index, layer in enumerate(model.quantizer.layers):
            layer.codebook.embed.copy_(torch.randn(1024, 8) * 0.6**index)
    model.save_pretrained(folder := tmp_path_factory.mktemp("codec"))
    return model, folder


def test_encodec_labels_another_tools_corpus_with_transformers_codes(own_corpus, codec, capsys):
    model, folder = codec
    before = files_of(own_corpus)
    prepare(capsys, own_corpus, "--teacher", "encodec", "--teacher-model", folder)
    assert before.items() < files_of(own_corpus).items()
    for row in (0, 4):
        audio = torch.from_numpy(soundfile.read(own_corpus / f"{row}.wav", dtype="float32")[0])
        expected = model.encode(audio[None, None], bandwidth=6).audio_codes[0, 0].numpy()
        lines = [(own_corpus / f"train.encodec_{index}").read_text().splitlines()[row] for index in range(8)]
        same = np.array([line.split() for line in lines], int) == expected
        assert same.all()
        assert len(np.unique(expected)) > 20
    assert len((own_corpus / "dict.encodec_7.txt").read_text().splitlines()) == 1024
    assert mert(capsys, "check", own_corpus, "--min-samples", 1)[0] == 0


def test_a_failed_download_names_the_teachers_that_need_none(own_corpus, tmp_path, capsys):
    status, printed = mert(capsys, "prepare", own_corpus, "--teacher", "encodec", "--teacher-model", tmp_path / "no")
    assert status == 2 and "melrvq and kmeans need no download" in printed
    shutil.copy(own_corpus / "train.a", own_corpus / "train.encodec_0")
    assert "would be overwritten" in mert(capsys, "prepare", own_corpus, "--teacher", "encodec")[1]


@pytest.mark.parametrize(("sets", "codes", "seconds"), [(4, 128, 2400), (8, 1024, 32768)])
def test_a_runs_teacher_gets_a_sample_that_grows_with_its_codebooks(tmp_path, monkeypatch, sets, codes, seconds):
    soundfile.write(tmp_path / "a.wav", np.zeros(96000), 24000)
    (tmp_path / "train.tsv").write_text(".\n" + "a.wav\t96000\n" * 10_000)
    options = TaskOptions(data=str(tmp_path), labels=["rq_0"], sample_rate=24000)
    split, counts = open_corpus(options).split("train"), []
    labels = tuple(f"melrvq_{index}" for index in range(sets))
    teacher = build_teacher("melrvq", Setup(hop_samples=960, labels=labels, codes=codes))
    monkeypatch.setattr(clustering.logger, "info", lambda _, name, count: counts.append(count) or sys.exit())
    with pytest.raises(SystemExit):  # the fit itself would take minutes
        fit_to_corpus(torch.nn.Sequential(teacher), split, (), World())
    assert counts == [seconds / 4]
