"""The commands of the tutorial and of some how-to pages, as they stand there, on small models."""

import csv
import json
import re
import shlex
import shutil

import numpy as np
import pytest
import soundfile
import transformers

from mert_plugin.dsp.synthesis import synthesise, write_music
from tests.finetuning.conftest import songs  # noqa: F401
from tests.helpers import FAST, ROOT, assert_close, mert, shared, tone
from tests.inference.fine_tuned import saved_fine_tuned
from tests.runs import Run, assert_same_weights, launch_forked

SMALL = {
    "launch": ["common.cpu=true"],
    "bench": ["common.cpu=true", "--seconds=0"],
    "finetune": ["common.cpu=true", "optimization.max_update=40", "lr_scheduler.warmup_updates=2"],
}


@pytest.fixture
def recipe(tmp_path, monkeypatch, capfd):
    """Runs the first block of commands under a heading of a how-to page, and returns what each printed."""
    monkeypatch.chdir(tmp_path)
    for module in ("launch.command", "cli.finetune"):
        monkeypatch.setattr(f"mert_plugin.{module}.launch", launch_forked)

    def run(page, heading=None):
        block = code_blocks(f"how-to/{page}.md", "sh", heading)[0]
        return run_commands(capfd, block.replace("MERT_fast_95M", str(FAST)).splitlines(), SMALL)

    return run


def code_blocks(page, language, heading=None):
    """The blocks of a page, or of one of its sections with its subsections."""
    text = (ROOT / "docs" / page).read_text()
    if heading:
        text = text.split(f"\n## {heading}\n")[1].split("\n## ")[0]
    return re.findall(f"```{language}\n(.*?)```", text, re.DOTALL)


def run_commands(capfd, lines, extra_arguments):
    outputs = []
    for line in lines:
        _, command, *words = shlex.split(line, comments=True)
        status, printed = mert(capfd, command, *words, *extra_arguments.get(command, ()))
        assert status == 0, printed
        outputs.append(printed)
    return outputs


@pytest.mark.long
def test_the_tutorial_leads_from_music_to_a_scored_export(recipe, tmp_path, monkeypatch, capfd):
    write_music(tmp_path / "music", tracks=3, seconds=4)
    monkeypatch.setattr("mert_plugin.evaluation.builders.SYNTHETIC_PIECES", 60)
    lines = "".join(code_blocks("tutorial.md", "sh")).replace("~/music", "music").splitlines()
    short = {"launch": ["common.cpu=true", "optimization.max_update=2"]}
    run_commands(capfd, [line for line in lines if line.startswith("mert ")], short)
    scored = json.loads((tmp_path / "evaluation/results.json").read_text())["tasks"]
    assert scored.keys() == {"synthetic_key", "synthetic_beats", "synthetic_chords"}
    exec(code_blocks("tutorial.md", "python")[0], names := {})
    assert names["features"].shape[:2] == (1, pytest.approx(5 * 25, abs=1))


def test_continuing(recipe, corpus, fast_run, tmp_path):
    write_music(tmp_path / "my_music", tracks=3, seconds=4)
    shutil.copytree(corpus, tmp_path / "data/old")
    shutil.copytree(fast_run.folder, tmp_path / "runs/first")
    *_, printed = recipe("adapt-a-model", "Continue one of your own runs")
    assert '{"split": "valid_old", "num_updates": 0' in printed and "Finished at update 8" in printed


def test_adapting_a_published_model(recipe, songs, tmp_path, capfd):  # noqa: F811
    write_music(tmp_path / "my_music", tracks=3, seconds=4)
    (tmp_path / "suite.yaml").write_text(f"tasks: {{task: {{table: {songs}, target: key, kind: key}}}}")
    (block,) = code_blocks("how-to/adapt-a-model.md", "sh", "Adapt a published model")
    block = block.replace("=5000", "=2 task.batch_hours=0.01")
    *lines, _ = block.replace("OpenMuQ/MuQ-large-msd-iter", str(shared("reference") / "muq")).splitlines()
    *_, table = run_commands(capfd, lines, SMALL)
    assert "adapted - merged" in table


def test_planning(recipe, corpus, tmp_path, capfd):
    shutil.copytree(corpus, tmp_path / "data/corpus")
    (block,) = code_blocks("how-to/train-on-gpus.md", "sh", "Plan the run")
    bench, launch = block.replace("MERT_95M", str(FAST)).splitlines()
    timing, plan = run_commands(capfd, [bench, f"{launch} --hours 48 --batch-hours 1.6 --data large"], SMALL)
    seconds = float(re.search(r"clips in (\S+) s", timing)[1]) * int(re.search(r"update_freq (\d+)", plan)[1])
    updates = int(re.search(r"Updates +about (\S+)", plan)[1].replace(",", ""))
    assert updates == pytest.approx(48 * 3600 / seconds, rel=0.01) and "as `mert bench` measured" in plan


def test_comparing(recipe, corpus, tmp_path, capfd):
    shutil.copytree(corpus, tmp_path / "data/corpus")
    launched, compared = recipe("train-on-gpus", "Compare settings")
    folders = sorted(path.name for path in (tmp_path / "runs/masks").iterdir())
    assert folders == [f"model.mask_prob={prob},common.seed={seed}" for prob in (0.5, 0.9) for seed in (1, 2)]
    entries = [
        json.loads(line[line.index("{") :]) for line in launched.splitlines() if '"valid", "num_updates": 8' in line
    ]
    assert len({entry["commonest/melrvq_0"] for entry in entries}) == 1  # so the masks and the teacher are the same
    first, second = json.loads(mert(capfd, "compare", "runs/masks", "--json")[1])["groups"]
    losses = [entry["loss"] for entry in entries[:2]]
    assert (first["options"], first["seeds"], second["options"]) == (
        {"model.mask_prob": 0.5},
        [1, 2],
        {"model.mask_prob": 0.9},
    )
    assert f"{np.mean(losses):.3f} ± {np.std(losses, ddof=1):.3f}" in compared and "different" not in compared
    shutil.rmtree(tmp_path / "runs/masks" / folders[2])
    launched, again = recipe("train-on-gpus", "Compare settings")
    assert launched.count("already finished") == 3 and again == compared


def write_tones(folder):
    """Low and high ones, of several lengths; the first is shorter than a frame."""
    rng, rows = np.random.default_rng(0), [("path", "genre", "hertz", "tags", "split")]
    folder.mkdir()
    for number in range(40):
        hertz = rng.uniform(200, 300) * (1, 12)[number % 2]
        soundfile.write(
            folder / f"{number}.wav", tone(0.01 + 0.1 * bool(number) * (2 + number % 3), 16000, hertz), 16000
        )
        split = ("train", "train", "train", "valid", "test")[number % 5]
        rows.append(
            (f"{folder.name}/{number}.wav", ("=low", "high")[number % 2], hertz, ("a;b", "b;c")[number % 2], split)
        )
    with open(folder.parent / "labels.csv", "w") as file:
        csv.writer(file).writerows(rows)


def test_deploying(recipe, tmp_path):
    """Also the README's example. A MERT_fast classifier with random weights stands in for a fine-tuning."""
    (tmp_path / "runs/genre/checkpoints").mkdir(parents=True)
    saved_fine_tuned(tmp_path / "runs/genre/checkpoints/checkpoint_last.pt", "class", preset=FAST)
    (tmp_path / "new_music").mkdir()
    soundfile.write(tmp_path / "song.mp3", synthesise(np.random.default_rng(0), 2), 44100)
    shutil.copy(tmp_path / "song.mp3", tmp_path / "new_music")
    exported, _ = recipe("export", "Deploy a model")
    assert "In onnxruntime" in exported
    exec("".join(code_blocks("how-to/export.md", "python", "Deploy a model")), page := {})
    assert_close(np.load("embeddings/song.npy"), page["vectors"], 1e-3)
    assert page["scores"] == pytest.approx(page["prediction"].scores, abs=1e-3)
    assert_close(page["states"].last_hidden_state, page["model"](page["waveform"]).last_hidden_state)
    shutil.copytree("genre_model", "my_mert")
    exec(code_blocks("../README.md", "python")[0], readme := {})
    assert_close(readme["vectors"], np.load("embeddings/song.npy"))
    assert readme["genre"] == page["prediction"].label


def test_embedding_searching_and_tokenizing(recipe, fast_run, tmp_path, capfd):
    shutil.copytree(fast_run.folder, tmp_path / "runs/MERT_fast_95M")
    for folder in ("music", "more_music"):
        write_music(tmp_path / folder, tracks=3, seconds=4)
    soundfile.write(tmp_path / "music/song.mp3", synthesise(np.random.default_rng(0), 4), 24000)
    shutil.copy(tmp_path / "music/song.mp3", tmp_path)
    lines = "".join(code_blocks("how-to/embed.md", "sh")).replace("~/", "").splitlines()
    lines[-2] += " --size 16"  # there are too few frames for the default
    _, nearest, *_ = run_commands(capfd, lines, {})
    assert "music/song.mp3" in nearest
    exec(code_blocks("how-to/embed.md", "python", "Tokens")[0], page := {})
    assert page["states"].shape == (page["codes"].shape[1], np.load("embeddings/song.npy").shape[1])


def answers(path):
    with open(path) as file:
        return {row.pop("path"): row for row in csv.DictReader(file)}


def test_finetuning(recipe, fast_run, tmp_path, capfd):
    write_tones(tmp_path / "new_music")
    (tmp_path / "new_music/0.wav").rename(tmp_path / "0.wav")
    (tmp_path / "labels.csv").write_text((tmp_path / "labels.csv").read_text().replace("new_music/0.wav", "0.wav"))
    soundfile.write(tmp_path / "new_music/long.wav", tone(25, 24000, 3000), 24000)
    shutil.copytree(fast_run.folder, tmp_path / "runs/first")
    tuned, *_ = recipe("fine-tune")
    assert re.search(r"Fine-tuned +100.0%.*\nFrozen probe +100.0%", tuned) and "8 held-out rows" in tuned
    assert "Its accuracy on 8 held-out rows is 100.0%" in (tmp_path / "genre_model/README.md").read_text()
    rows = answers(tmp_path / "predictions.csv")
    assert [rows[f"new_music/{name}.wav"]["genre"] for name in ("1", "2", "long")] == ["high", "'=low", "high"]
    assert mert(capfd, "predict", "genre_model", "new_music", "--out", "again.csv")[0] == 0
    assert answers(tmp_path / "again.csv") == rows
    for arguments, message in (
        (("predict", "runs/genre", "new_music", "--out", "labels.csv"), "holds something other"),
        (("finetune", "runs/first", "labels.csv", "--target=genre", "--layers=0", "--out=runs/genre"), "or --layers"),
        (("predict", "runs/first", "new_music", "--out", "a.csv"), "is not fine-tuned"),
        (
            ("finetune", "runs/first", "labels.csv", "--target=hertz", "--out=runs/genre"),
            "another model, table, target",
        ),
        (("finetune", "runs/first", "labels.csv", "--target=hertz", "--out=runs/first"), "holds something other"),
    ):
        status, printed = mert(capfd, *arguments)
        assert status == 2 and message in printed


@pytest.mark.parametrize(("target", "layers", "function"), [("hertz", "1", "none"), ("tags", "0", "sigmoid")])
def test_a_finetuned_hubert_resumes_on_two_ranks_and_is_a_pipeline(
    recipe, finished_run, tmp_path, capfd, target, layers, function
):
    write_tones(tmp_path / "tones")
    command = ("finetune", finished_run.folder, "labels.csv", "--target", target, "--layers", layers, "--json")
    command += (
        "--nproc-per-node=2",
        "common.cpu=true",
        "optimization.max_update=6",
        "checkpoint.save_interval_updates=3",
    )
    status, printed = mert(capfd, *command, "--out=whole")
    assert status == 0 and '"frozen_probe"' in printed, printed
    shutil.copytree("whole", "parts")
    assert mert(capfd, *command, "--out=parts", "checkpoint.continue_once=whole/checkpoints/checkpoint_3_3.pt")[0] == 0
    assert_same_weights(whole := Run(tmp_path / "whole", 0, ""), Run(tmp_path / "parts", 0, ""))
    before = finished_run.state()["model"]
    moved = {name[:16] for name, t in whole.state()["model"].items() if name in before and not t.equal(before[name])}
    assert moved == ({"encoder.layers.2"} if layers == "1" else set())

    soundfile.write("a.wav", audio := tone(1), 24000, "FLOAT")
    assert mert(capfd, "predict", "whole", "a.wav", "--out=a.csv")[0] == mert(capfd, "export", "whole", "out")[0] == 0
    ours, pipeline = answers("a.csv")["a.wav"], transformers.pipeline("audio-classification", "out")
    theirs = {each["label"]: each["score"] for each in pipeline(audio, function_to_apply=function)}
    assert theirs == pytest.approx({name: float(ours[f"score_{name}"]) for name in theirs}, rel=1e-4)
    assert len(theirs) == (1 if target == "hertz" else 3)
