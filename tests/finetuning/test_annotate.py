"""Fine-tuning on keys, beats and chords, and the files that `mert predict` writes for them."""

import json
import os
import shutil
from types import SimpleNamespace

import mir_eval
import numpy as np
import pytest
import soundfile
import torch
from matplotlib.image import imread

import mert_plugin
from benchmarks import annotation
from mert_plugin.core.files import as_cell
from mert_plugin.dsp.music import KEYS
from mert_plugin.encoders.checkpoints.sources import read_source
from mert_plugin.evaluation.suites import Task
from mert_plugin.evaluation.table import read_table
from mert_plugin.inference.answers import AnnotationFolder
from mert_plugin.inference.predict import PeakMeter
from mert_plugin.models.heads.tasks import head_of
from tests.finetuning.conftest import KINDS, finetune, write_song
from tests.helpers import assert_close, files_of, mert, tone
from tests.runs import Run, assert_same_weights, launch_forked
from tests.test_recipes import answers, code_blocks, run_commands


@pytest.fixture
def predict(tuned, songs, tmp_path, monkeypatch, capfd):
    """Predicts for the audio in `music`, which starts as two held-out songs, and returns the rows."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "music").mkdir()
    for name in ("8.wav", "9.wav"):
        shutil.copy(songs.parent / "songs" / name, "music")

    def run(target, *more, out="out.csv"):
        status, printed = mert(capfd, "predict", tuned(target), "music", f"--out={out}", *more)
        assert status == 0, printed
        return answers(out)

    return run


@pytest.mark.parametrize(("target", "least"), [("beats", 0.9), ("chords", 0.4), ("key", 0.4)])
def test_a_short_finetuning_learns(tuned, target, least):
    assert json.loads((tuned(target) / "result.json").read_text())["score"] > least


@pytest.mark.parametrize("target", ["beats", *(pytest.param(t, marks=pytest.mark.long) for t in ("chords", "key"))])
def test_it_resumes_exactly_on_two_ranks(fast_run, songs, tmp_path, target):
    options = ("optimization.max_update=4", "checkpoint.save_interval_updates=2", "task.max_sample_size=130000")
    options += ("dataset.batch_size=1", "optimization.update_freq=[2]", "optimization.merge_batches=2")
    whole = finetune(fast_run.folder, songs, target, tmp_path / "whole", *options, "--nproc-per-node=2")
    (middle,) = shutil.copytree(whole, parts := tmp_path / "parts").glob("checkpoints/checkpoint_*_2.pt")
    finetune(
        fast_run.folder, songs, target, parts, *options, f"checkpoint.continue_once={middle}", "--nproc-per-node=2"
    )
    assert "Resuming from" in (parts / "train.log").read_text()
    assert_same_weights(Run(whole, 0, ""), Run(parts, 0, ""))


@pytest.mark.parametrize("target", ["beats", "chords"])
def test_padding_changes_no_answer(tuned, target):
    head = head_of(read_source(tuned(target)))
    mixed = torch.randn(1, 90, head.channels, generator=torch.Generator().manual_seed(0))
    alone = head.logits(mixed[:, :50])
    assert_close(head.logits(mixed, torch.tensor([50]))[:, : alone.shape[1]], alone)


def test_a_long_track_gets_its_beats_and_its_tempo(predict, tmp_path):
    write_song(tmp_path / "music", 100, seconds=45)
    true, row = np.loadtxt("music/100.beats")[:, 0], predict("beats")["music/100.wav"]
    beats, downbeats = map(mir_eval.io.load_events, (row["beats"], row["downbeats"]))
    assert mir_eval.beat.f_measure(true, beats) > 0.95
    assert float(row["tempo"]) == pytest.approx(60 / np.diff(true).mean(), rel=0.005)
    assert set() < set(downbeats) < set(beats)


def test_silence_has_no_beats_and_no_tempo(predict):
    soundfile.write("music/silence.wav", np.zeros(72000), 24000)
    row = predict("beats")["music/silence.wav"]
    assert (len(mir_eval.io.load_events(row["beats"])), row["tempo"]) == (0, "")


def test_silence_has_no_key(predict):
    soundfile.write("music/silence.wav", np.zeros(72000), 24000)
    assert predict("key")["music/silence.wav"]["key"] == ""


def test_bars_are_as_long_as_those_of_the_training_songs(tuned):
    assert head_of(read_source(tuned("beats"))).target.meters == [3]


def test_any_name_gives_a_row_that_leads_back_to_its_file(predict, tmp_path):
    names = ["-0 song.wav", "=1+1.wav", " a.wav", "#1.wav", "file:%41.wav", "a\nb.wav", os.fsdecode(b"caf\xe9.wav")]
    for number, name in enumerate(names):
        write_song(tmp_path / "music", number)
        (tmp_path / f"music/{number}.wav").rename(tmp_path / "music" / name)
    out = tmp_path / "music/out.csv"
    assert not any(name.startswith(("-", "=", "'")) for name in predict("beats", out=out))
    assert {path.name for path in read_table(Task("task", out, ("beats",), "beats")).audio} == {
        *names,
        "8.wav",
        "9.wav",
    }


def test_a_row_of_an_earlier_release_gets_its_present_name(predict, tmp_path, monkeypatch):
    (tmp_path / "music/8.wav").rename(tmp_path / "music/-8.wav")
    with monkeypatch.context() as patch:
        patch.setattr("mert_plugin.inference.answers.path_cell", lambda audio, folder: as_cell(audio.name))
        earlier = predict("beats", out="music/out.csv")["'-8.wav"]
    rows = predict("beats", out="music/out.csv")
    assert rows.keys() == {"./-8.wav", "9.wav"} and rows["./-8.wav"]["beats"] == earlier["beats"]


def test_a_free_name_is_found_without_trying_all_taken_ones(tmp_path, monkeypatch):
    folder, tried, is_free = AnnotationFolder(tmp_path / "out.csv", {}), [], AnnotationFolder._is_free
    monkeypatch.setattr(AnnotationFolder, "_is_free", lambda *given: tried.append(1) or is_free(*given))
    names = [folder.write(f"{n}", tmp_path / f"{n}/mixture.wav", ".lab", b"") for n in range(50)]
    assert len(set(names)) == len(tried) == 50
    folder.forget("3")
    assert folder.write("3", tmp_path / "3/mixture.wav", ".lab", b"new") == names[3]


def test_chords_cover_a_long_track_in_a_file_with_tabs(predict, tmp_path):
    write_song(tmp_path / "music", 100, seconds=24)
    spans, labels = mir_eval.io.load_labeled_intervals(predict("chords")["music/100.wav"]["chords"], delimiter="\t")
    assert spans.ravel().tolist() == [0, *np.repeat(spans[1:, 0], 2), 24]
    assert all(label.endswith(":min") for label in labels)


def test_a_key_is_written_as_mir_eval_reads_it(predict):
    row = predict("key")["music/8.wav"]
    mir_eval.key.validate_key(row["key"])
    assert float(row[f"score_{row['key']}"]) == max(float(row[name]) for name in row if name != "key")


@pytest.mark.parametrize("target", KINDS)
def test_the_predictions_are_a_table_of_labels(predict, tmp_path, target):
    predict(target, out="-a/=out.csv")
    table = read_table(Task(target, tmp_path / "-a/=out.csv", (target,), KINDS[target]))
    assert [path.name for path in table.audio] == ["8.wav", "9.wav"]


@pytest.mark.long
@pytest.mark.parametrize("target", KINDS)
def test_the_predictions_are_a_table_that_can_be_probed(predict, songs, fast_run, tmp_path, capfd, target):
    shutil.copytree(songs.parent / "songs", "music", dirs_exist_ok=True)
    predict(target, out="-a/=out.csv")
    status, printed = mert(
        capfd, "probe", fast_run.folder, "./-a/=out.csv", f"--target={target}", f"--kind={KINDS[target]}", "--json"
    )
    assert status == 0, printed


@pytest.mark.parametrize("target", KINDS)
def test_plots_are_added_to_finished_rows(predict, tmp_path, target):
    rows = predict(target)
    assert predict(target, "--plot") == rows
    assert imread(tmp_path / "out_files/8.png").std() > 0.1


def test_tracks_of_one_name_get_files_of_their_own(predict, tmp_path):
    (tmp_path / "music/other").mkdir()
    shutil.copy("music/9.wav", "music/other/8.wav")
    files = {name: (tmp_path / row["beats"]).read_text() for name, row in predict("beats").items()}
    assert files["music/8.wav"] != files["music/other/8.wav"] == files["music/9.wav"]


def test_a_corrected_annotation_is_never_replaced(predict, tmp_path, caplog):
    (corrected := tmp_path / predict("beats")["music/8.wav"]["beats"]).write_text("1.0\n")
    shutil.copy("music/9.wav", "music/8.wav")
    rows = predict("beats")
    assert corrected.read_text() == "1.0\n"
    assert f"no row names your edited file {corrected}" in caplog.text
    assert (tmp_path / rows["music/8.wav"]["beats"]).read_text() == (
        tmp_path / rows["music/9.wav"]["beats"]
    ).read_text()


def test_deleted_annotations_are_written_again(predict, tmp_path):
    predict("beats")
    before = files_of(tmp_path)
    shutil.rmtree("out_files")
    predict("beats")
    assert files_of(tmp_path) == before


def test_the_key_probe_names_keys_that_no_training_song_has(tuned):
    assert json.loads((tuned("key") / "result.json").read_text())["frozen_probe"]["score"] > 0.7


def test_the_benchmark_gives_its_tool_the_held_out_rows(tuned, songs, monkeypatch, capsys):
    true = iter(np.loadtxt(songs.parent / f"songs/{number}.beats")[:, 0] for number in range(8, 12))
    tracker = SimpleNamespace(beat_track=lambda **_: (0, next(true)))
    monkeypatch.setattr(
        annotation, "librosa", SimpleNamespace(load=lambda file, sr: soundfile.read(file), beat=tracker)
    )
    monkeypatch.setattr("sys.argv", ["annotation", str(tuned("beats")), str(songs)])
    annotation.main()
    assert float(capsys.readouterr().out.partition("librosa's tracker")[2]) == 100


@pytest.mark.long
def test_the_benchmark_scores_librosa_on_the_same_rows(tuned, songs, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["annotation", str(tuned("beats")), str(songs)])
    annotation.main()
    printed = capsys.readouterr().out
    assert "on 4 held-out rows" in printed
    assert float(printed.partition("librosa's tracker")[2]) > 50


@pytest.mark.parametrize(("key", "semitones"), [("D major", (2, 6, 9)), ("A minor", (9, 12, 16))])
def test_the_benchmarks_templates_name_the_key_of_a_triad(key, semitones):
    triad = sum(tone(3, annotation.RATE_HZ, 261.63 * 2 ** (n / 12)) for n in semitones)
    assert KEYS[annotation.template_scores(triad).argmax()] == key


def test_the_commands_of_the_how_to(fast_run, songs, tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("mert_plugin.cli.finetune.launch", launch_forked)
    shutil.copytree(songs.parent, tmp_path, dirs_exist_ok=True)
    shutil.copytree(fast_run.folder, "runs/first")
    shutil.copytree("songs", "new_music", ignore=shutil.ignore_patterns("[0-9].*"))
    (block,) = (block for block in code_blocks("how-to/fine-tune.md", "sh") if "--kind beats" in block)
    short = ["common.cpu=true", "optimization.max_update=1", "dataset.num_workers=0"]
    run_commands(capfd, block.splitlines(), {"finetune": short})
    assert len(answers("beats.csv")) == 2
    assert {path.name for path in tmp_path.glob("beats_files/10.*")} == {"10.beats.txt", "10.downbeats.txt", "10.png"}


def test_profiles_that_lie_a_semitone_higher_give_keys_a_semitone_higher(tuned):
    head, layers = head_of(read_source(tuned("key"))), torch.randn(3, 1, 5, 16).unbind()
    before = head.answers(layers)
    for parameter in (head.weight, head.bias):
        parameter.copy_(parameter.unflatten(0, (-1, 12)).roll(1, dims=1).flatten(0, 1))
    assert before.std() > 0
    assert_close(head.answers(layers)[:, head.target.semitone_up], before)


@pytest.mark.parametrize("noise", [0, 2e-5])
def test_a_silence_within_a_track_gets_no_beats(tuned, songs, noise):
    song, silence = soundfile.read(songs.parent / "songs/8.wav")[0], np.random.default_rng(0).uniform(-1, 1, 240_000)
    model, track = mert_plugin.load(tuned("beats")), np.concatenate([song, noise * silence, song, noise * silence])
    beats = model.predict(track, 24000).beats
    assert np.histogram(beats, [0, 6.1, 15.9, 22.1, 32])[0].astype(bool).tolist() == [True, False, True, False]


def test_the_meter_finds_silence_however_a_track_is_cut_into_blocks():
    audio, times = np.concatenate([tone(1), np.zeros(24000), 0.01 * tone(1)]), np.array([0.5, 0.99, 1.2, 1.8, 2.01, 3])
    for cuts in ([], [1, 2, 500, 500, 30001]):
        meter = PeakMeter(24000)
        list(meter.through(np.split(audio, cuts)))
        assert meter.is_silent(times).tolist() == [False, False, True, True, False, False]


def test_predicted_downbeats_are_read_again(predict, tmp_path):
    rows = predict("beats")
    table = read_table(Task("beats", tmp_path / "out.csv", ("beats",), "beats"))
    written = [np.loadtxt(row["downbeats"], ndmin=1).tolist() for row in rows.values()]
    assert [times.tolist() for times in table.kind.downbeats] == written


def test_a_correction_stays_in_its_row_when_the_audio_moves_or_another_file_is_deleted(predict, tmp_path):
    row = predict("beats")["music/8.wav"]
    (tmp_path / row["beats"]).write_text("1.0\n")
    (tmp_path / row["downbeats"]).unlink()
    shutil.move("music/8.wav", "music/renamed.wav")
    rows = predict("beats")
    assert rows.keys() == {"music/9.wav", "music/renamed.wav"}
    assert (tmp_path / rows["music/renamed.wav"]["beats"]).read_text() == "1.0\n"
    assert (tmp_path / rows["music/renamed.wav"]["downbeats"]).is_file()
