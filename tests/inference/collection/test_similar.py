"""`mert similar`."""

import json
import os
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import soundfile
import soxr
from scipy.spatial.distance import cdist
from tensorboard.plugins.projector.projector_plugin import ProjectorPlugin
from werkzeug.test import Client

from mert_plugin.cli.main import main
from mert_plugin.dsp.degradations import mp3
from mert_plugin.inference import search
from mert_plugin.inference.search import Whitening, default_layer
from tests.helpers import ROOT, assert_close, files_of, mert, tone
from tests.prepare.corpora import other_version, song
from tests.test_recipes import code_blocks, run_commands


@pytest.fixture
def similar(capsys):
    def run(*arguments):
        status, printed = main(["similar", "out", *map(str, arguments), "--json"]), capsys.readouterr()
        assert status == 0, printed.err
        return json.loads(printed.out)

    return run


@pytest.fixture
def names(similar):
    """The file names of a query's results."""
    return lambda query, *options: [Path(each["path"]).name for each in similar(query, *options)[str(query)]]


@pytest.fixture
def groups(similar):
    return lambda: sorted(sorted(Path(path).name for path in group) for group in similar("--duplicates"))


def rewrite(source, target, change=lambda samples, rate_hz: samples):
    samples, rate_hz = soundfile.read(source, dtype="float32")
    soundfile.write(target, change(samples, rate_hz), rate_hz)


@pytest.mark.parametrize("options", [(), ("--pool",), ("--layers=-1,0", "--window=3", "--overlap=1")])
def test_a_query_from_outside_is_embedded_as_the_collection_was(embed, similar, options):
    embed(*options)
    rewrite("music/b.flac", "query.wav")
    first, *others = similar("query.wav")["query.wav"]
    assert first == {"path": os.path.abspath("music/b.flac"), "score": pytest.approx(1, abs=2e-3)}
    assert [each["score"] < 0.9 for each in others] == [True, True]


@pytest.mark.parametrize(("options", "layer"), [((), 1), (("--layer=0",), 0), (("--layer=-1",), -1)])
def test_a_score_is_the_cosine_in_the_metric_of_the_shrunk_covariance(embed, similar, pieces, options, layer):
    shutil.copytree(pieces[0].parent, "more")
    embed("--pool", audio="more")
    vectors = np.stack([np.load(f"out/{piece.stem}.npy")[layer] for piece in pieces]).astype(float)
    centred = vectors - vectors.sum(axis=0) / 7
    variances = (centred**2).mean(axis=0) + 1e-6 * (vectors**2).mean()
    products = centred @ np.linalg.solve(
        centred.T @ centred / 6 + (0.3 + centred.shape[1] / 6) * np.diag(variances), centred.T
    )
    cosines = products[0] / np.sqrt(products[0, 0] * products.diagonal())
    (found,) = similar(f"more/{pieces[0].name}", "--top=3", *options).values()
    best = np.argsort(-cosines)[1:4]
    assert [Path(each["path"]).name for each in found] == [pieces[row].name for row in best]
    assert [each["score"] for each in found] == pytest.approx(cosines[best], abs=2e-3)


@pytest.mark.parametrize(("depth", "layer"), [(0, 0), (1, 0), (2, 1), (3, 1), (6, 1), (12, 2), (24, 4)])
def test_the_default_layer_exists_at_any_depth(depth, layer):
    assert default_layer(depth) == layer


@pytest.mark.parametrize("vectors", [np.ones((1, 8)), np.ones((3, 8))])
def test_equal_tracks_are_fully_similar_even_if_there_are_no_others(vectors):
    directions = Whitening.fit(vectors).directions(vectors)
    assert_close(directions @ directions.T, np.ones((len(vectors),) * 2))


def test_a_track_of_the_collection_needs_no_model_and_is_not_its_own_neighbour(embed, names):
    embed("--pool")
    shutil.rmtree("model")
    assert sorted(names("music/a.flac")) == ["b.flac", "c.flac"]


def test_a_model_that_has_moved_is_given_again(embed, names, capsys, pieces):
    embed("--pool")
    os.rename("model", "moved")
    status, printed = mert(capsys, "similar", "out", pieces[3])
    assert status == 2
    assert "no longer there. Give that model as --model" in printed
    assert len(names(pieces[3], "--model=moved")) == 3


def test_a_model_that_has_moved_with_the_embeddings_is_found(embed, names, monkeypatch, pieces):
    embed("--pool")
    for name in ("model", "out"):
        os.renames(name, f"project/{name}")
    monkeypatch.chdir("project")
    assert len(names(pieces[3])) == 3


def test_another_model_at_the_same_path_is_refused(embed, capsys, pieces):
    embed("--pool")
    shutil.rmtree("model")
    shutil.copytree(ROOT / "tests/format_1/export", "model")
    status, printed = mert(capsys, "similar", "out", pieces[3])
    assert status == 2
    assert "is not the model that made" in printed


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("out tiny.wav", "tiny.wav is too short"),
        ("out music", "music is not a file"),
        ("out model/config.json", "config.json is unreadable"),
        ("out music/a.flac --top=0", "at least 1"),
        ("out music/a.flac --layer=0", "only the layers 1"),
        ("out music/a.flac --duplicates", "either that or a QUERY"),
        ("music music/a.flac", "has no embeddings"),
        ("music/a.flac music/b.flac", "is not a folder"),
        ("out --projector=out", "that of `mert embed`"),
    ],
)
def test_a_mistake_gets_a_message(embed, capsys, arguments, message):
    embed("--pool", "--layers=1")
    soundfile.write("tiny.wav", tone(0.01), 24000)
    status, printed = mert(capsys, "similar", *arguments.split())
    assert status == 2
    assert message in printed


def test_a_search_opens_no_embedding_and_an_update_only_the_new_one(embed, names, monkeypatch, pieces):
    embed("--pool")
    opened, original = [], search.open_embedding
    monkeypatch.setattr(search, "open_embedding", lambda file: opened.append(Path(file).name) or original(file))
    shutil.copy(pieces[3], "music/d.flac")
    embed("--pool")
    assert sorted(names("music/a.flac")) == ["b.flac", "c.flac", "d.flac"]
    assert opened == ["d.npy"]


@pytest.mark.parametrize("damage", [lambda old: old, lambda old: old[: len(old) // 2], lambda old: b""])
def test_an_old_or_truncated_index_is_rebuilt(embed, similar, pieces, damage):
    embed("--pool")
    old = (file := next(Path("out/.collection").glob("index*"))).read_bytes()
    shutil.copy(pieces[3], "music/b.flac")
    embed("--pool")
    expected = similar("music/a.flac")
    file.write_bytes(damage(old))
    assert similar("music/a.flac") == expected


@pytest.mark.parametrize(
    "change",
    [
        lambda: os.unlink("music/b.flac"),
        lambda: os.unlink("out/b.npy"),
        lambda: shutil.copy("music/c.flac", "music/b.flac"),
        lambda: shutil.copy("out/c.npy", "out/b.npy"),
    ],
)
def test_a_track_that_has_changed_since_it_was_embedded_is_left_out(embed, names, change):
    embed("--pool")
    change()
    os.utime("music/c.flac", (1, 1))
    assert names("music/a.flac") == ["c.flac"]


def test_embeddings_can_be_searched_without_their_music(embed, names, pieces, caplog):
    embed("--pool")
    shutil.rmtree("music")
    assert names(pieces[1])[0] == "b.flac"
    assert "may be out of date" in caplog.text


def test_a_read_only_folder_is_indexed_in_the_cache(embed, names, monkeypatch):
    embed("--pool")
    before = sorted(Path("out").rglob("*"))
    monkeypatch.setattr(os, "access", lambda path, mode: mode != os.W_OK)  # root may write anywhere
    assert len(names("music/a.flac", "--layer=0")) == 2
    assert sorted(Path("out").rglob("*")) == before


def test_reencoded_resampled_quieter_trimmed_and_exact_copies_form_groups(embed, groups):
    rewrite("music/a.flac", "music/a_mp3.wav", mp3)
    rewrite("music/a.flac", "music/a_quiet.wav", lambda samples, rate_hz: samples / 4)
    rewrite("music/a.flac", "music/a_trimmed.wav", lambda samples, rate_hz: samples[rate_hz + 77 : -rate_hz])
    shutil.copy("music/b.flac", "music/b_exact.flac")
    soundfile.write("music/b_16k.wav", soxr.resample(*soundfile.read("music/b.flac"), 16000), 16000)
    embed("--pool")
    assert groups() == [
        ["a.flac", "a_mp3.wav", "a_quiet.wav", "a_trimmed.wav"],
        ["b.flac", "b_16k.wav", "b_exact.flac"],
    ]


@pytest.fixture
def odd_tracks(embed):
    for number in (1, 2):
        soundfile.write(f"music/silence{number}.wav", np.zeros(24000 * (3 + number)), 24000)
        soundfile.write(f"music/tone{number}.wav", tone(4, frequency_hz=440 + number), 24000)
        soundfile.write(f"music/blip{number}.wav", tone(0.05, frequency_hz=440 * number), 24000)
    embed("--pool")


def test_different_pieces_silences_tones_and_blips_are_not_copies(odd_tracks, groups):
    assert groups() == []


def test_silence_and_blips_have_finite_scores(odd_tracks, similar):
    soundfile.write("silence.wav", np.zeros(2000), 24000)
    found = similar("silence.wav", "music/silence1.wav", "music/blip1.wav")
    assert [sum(-1 <= each["score"] <= 1 for each in tracks) for tracks in found.values()] == [9, 8, 8]


def test_queries_may_follow_the_options(embed, similar):
    embed("--pool")
    assert list(similar("--top", 1, "music/b.flac", "music/a.flac")) == ["music/b.flac", "music/a.flac"]


def test_versions_are_no_duplicates_and_the_best_copy_comes_first(embed, similar):
    soundfile.write("music/song.mp3", np.pad(song(50), (0, 2000)), 24000)
    soundfile.write("music/song.wav", song(50), 24000)
    for change in ("solo", "ending"):
        soundfile.write(f"music/{change}.flac", other_version(song(50), change), 24000)
    embed("--pool")
    assert [[Path(path).name for path in group] for group in similar("--duplicates")] == [["song.wav", "song.mp3"]]


def test_a_medley_does_not_join_its_pieces(embed, groups):
    second = soundfile.read("music/b.flac", dtype="float32")[0]
    rewrite("music/a.flac", "music/medley.wav", lambda first, rate_hz: np.concatenate([first[:-9600], second[9600:]]))
    embed("--pool")
    assert groups() == [["a.flac", "medley.wav"], ["b.flac", "medley.wav"]]


def test_the_last_file_of_a_recording_is_never_called_a_duplicate(embed, groups):
    rewrite("music/a.flac", "music/deleted.wav")
    os.symlink("b.flac", "music/link.flac")
    shutil.copy("music/c.flac", "music/renamed.flac")
    embed("--pool")
    os.unlink("music/deleted.wav")
    os.replace("music/c.flac", "music/renamed.flac")
    assert groups() == []


@pytest.fixture(params=["format_2", "format_3"])
def frozen(request):
    """A folder that was written for /music, with `--pool --layers=2,1`. The audio's path is changed to this one."""
    shutil.rmtree("music")
    shutil.copytree(ROOT / "tests/format_2/embedded_music", "music")
    journal = shutil.copytree(ROOT / "tests" / request.param / "embeddings", Path("out")) / ".sources.jsonl"
    journal.write_text(journal.read_text().replace('"/music/', f'"{os.getcwd()}/music/'))


def test_a_stored_folder_can_be_searched(frozen, similar):
    rewrite("music/b.ogg", "query.wav")
    best = similar("query.wav", "--model=model")["query.wav"][0]
    assert best == {"path": os.path.abspath("music/b.ogg"), "score": pytest.approx(1, abs=1e-2)}


def test_a_stored_folder_shows_its_duplicates(frozen, groups):
    assert groups() == [["a.ogg", "a_quiet.ogg"]]


def test_a_stored_folder_is_continued(frozen, embed, pieces, request):
    shutil.copy(pieces[3], "music/new.flac")
    printed = embed("--pool", "--layers=2,1")
    assert len(files_of(Path("out"))) == 4
    assert ("1 computed, 3 reused" in printed) == ("format_3" in request.node.name)  # the first to record its model


def test_tensorboard_serves_each_track_with_its_name(embed, similar):
    os.rename("music/b.flac", b"music/=1+1\t<b>\n\xff\xc3\xa9.flac")
    embed("--pool")
    assert similar() == {}
    apps = ProjectorPlugin(SimpleNamespace(data_provider=None, logdir="out/projector")).get_plugin_apps()
    served = {route: Client(apps[route]).get("/?run=.&name=tracks").data for route in ("/tensor", "/metadata")}
    rows = [line.split("\t") for line in served["/metadata"].decode().splitlines()]
    labels = [r"./=1+1\t<b>\n\udcffé.flac", "a.flac", "c.flac"]
    assert rows == [["track", "folder"], *([label, os.path.abspath("music")] for label in labels)]
    vectors = np.frombuffer(served["/tensor"], np.float32).reshape(3, -1)
    scores = [each["score"] for each in similar("music/a.flac")["music/a.flac"]]
    assert scores == pytest.approx(sorted(1 - cdist(vectors[[1]], vectors[[0, 2]], "cosine")[0])[::-1], abs=1e-3)


def test_the_projector_of_another_collection_is_not_replaced(embed, capsys):
    for out in ("out", "other"):
        embed("--pool", out=out)
    statuses = [mert(capsys, "similar", out, "--projector=view")[0] for out in ("out", "out", "other")]
    assert statuses == [0, 0, 2]


def test_the_commands_of_the_manual(capsys):
    os.renames("model", "runs/MERT_fast_95M")
    rewrite("music/c.flac", "song.mp3")
    rewrite("music/a.flac", "music/a_mp3.wav", mp3)
    lines = code_blocks("how-to/embed.md", "sh")[0].replace("~/music", "music").splitlines()
    _, found, copies, _ = run_commands(capsys, [*lines, "mert similar embeddings"], {})
    assert found.splitlines()[1].endswith("music/c.flac")
    assert "a_mp3.wav" in copies
    assert Path("embeddings/projector/projector_config.pbtxt").is_file()
