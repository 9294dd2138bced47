"""The rule for every --out, with real processes where a signal, a limit or a second writer is the point."""

import csv
import dataclasses
import json
import os
import resource
import shutil
import signal
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch

from mert_plugin.cli import finetune
from mert_plugin.cli.main import main
from mert_plugin.core.outputs import Provenance, claimed
from mert_plugin.data.targets import Target
from mert_plugin.encoders import family_of
from mert_plugin.encoders.audio_encoder import Extractor
from mert_plugin.encoders.checkpoints.format import TARGET, checkpoint_state
from mert_plugin.encoders.checkpoints.sources import read_source
from mert_plugin.inference.folder import EmbeddingFolder
from mert_plugin.inference.predict import ClipBuilder
from mert_plugin.launch.finetuning import Finetuning
from mert_plugin.models.heads import HeadSetup
from mert_plugin.models.heads.tasks import ClassifierHead
from tests.helpers import ROOT, assert_close, files_of, mert, tone
from tests.prepare.corpora import write_piece
from tests.runs import CONTEXT, TIMEOUT_SECONDS

BASE = ROOT / "tests/format_1/checkpoint.pt"


def write_model(path, seed=0, run="first", tuned=False):
    """A checkpoint of the run `run`. Each seed gives other weights."""
    base, rng = read_source(BASE), torch.Generator().manual_seed(seed)
    base.config["task"]["run_dir"] = f"/runs/{run}"
    if tuned:
        target = Target("genre", "class", ["=low", "high"], [0, 0], [1, 1])
        head = ClassifierHead(HeadSetup(base.model, base.task, family_of(base.model, 24000), target=target))
        base.weights |= {head.prefix() + name: tensor for name, tensor in head.state_dict().items()}
        base.task_state[TARGET] = dataclasses.asdict(target)
    base.weights = {name: t + 0.02 * torch.randn(t.shape, generator=rng) for name, t in base.weights.items()}
    del base.run_state["optimizer"]
    torch.save(checkpoint_state(base), path)


def write_album(folder, hertz, tracks=3):
    Path(folder).mkdir(exist_ok=True)
    for number in range(tracks):
        soundfile.write(f"{folder}/{number}.wav", tone(0.3, frequency_hz=hertz * (1 + number % 2 * 4) + number), 24000)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for prefix, tuned in (("", False), ("tuned_", True)):
        for seed, (name, run) in enumerate((("model", "first"), ("newer", "first"), ("other", "second"))):
            write_model(folder / f"{prefix}{name}.pt", seed, run, tuned)
    return folder


@pytest.fixture(autouse=True)
def desk(tmp_path, monkeypatch, models):
    monkeypatch.chdir(shutil.copytree(models, tmp_path, dirs_exist_ok=True))
    write_album("a", 200, tracks=10)
    write_album("b", 330)
    rows = [f"a/{n}.wav,{'xy'[n % 2]},{'pq'[n % 4 // 2]},{'xy'[n % 2]},{('train', 'test')[n > 5]}\n" for n in range(10)]
    Path("labels.csv").write_text("".join(["path,pitch,odd,twin,split\n", *rows]))
    for name, tasks in (("one", ["pitch"]), ("two", ["pitch", "odd"])):
        Path(f"{name}.yaml").write_text(json.dumps({"tasks": {t: {"table": "labels.csv", "target": t} for t in tasks}}))


def everything():
    """Hidden files and empty folders too."""
    return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}


@pytest.fixture
def ok(capsys):
    def run(command):
        status, printed = mert(capsys, *command.split())
        assert status == 0, printed
        return printed

    return run


@pytest.fixture
def refused(capsys):
    def run(command, phrase):
        before = everything()
        status, printed = mert(capsys, *command.split())
        assert status == 2 and phrase in printed, printed
        assert everything() == before

    return run


def as_released(folder):
    """The second release wrote no record, and no digests of results in the journal of embeddings."""
    (record,) = Path(folder).glob(".*mert.*.json")
    record.unlink()
    if (journal := Path(folder, ".sources.jsonl")).exists():
        journal.write_text(
            "".join(json.dumps(json.loads(line)[:3]) + "\n" for line in journal.read_text().splitlines())
        )


def rows_of(path):
    with open(path, newline="") as file:
        return {row.pop("path"): row for row in csv.DictReader(file)}


def _child(command, cwd, environ, log, before):
    os.chdir(cwd)
    os.environ.update(environ)
    os.dup2(descriptor := os.open(log, os.O_WRONLY), 1)
    os.dup2(descriptor, 2)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    finetune.launch = lambda plan: 75
    before[0](*before[1:])
    sys.exit(main(command.split()))


class Command:
    """In a process of its own, which first calls `before`: a function and its arguments. It trains nothing."""

    def __init__(self, command, *before):
        self._log = tempfile.NamedTemporaryFile()  # noqa: SIM115
        environ = {"XDG_CACHE_HOME": os.environ["XDG_CACHE_HOME"]}
        self.process = CONTEXT.Process(target=_child, args=(command, os.getcwd(), environ, self._log.name, before))
        self.process.daemon = True
        self.process.start()

    @property
    def output(self):
        return Path(self._log.name).read_text()

    def wait_for(self, phrase):
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while phrase not in self.output:
            assert self.process.is_alive() and time.monotonic() < deadline, self.output
            time.sleep(0.01)
        return self

    def status(self):
        self.process.join(TIMEOUT_SECONDS)
        assert "Traceback" not in self.output, self.output
        return self.process.exitcode


def pause(owner, method, calls=0):
    """After so many calls of the method, wait until the file `go` is there."""
    original, made = getattr(owner, method), []

    def paused(*arguments):
        while len(made) >= calls and not os.path.exists("go"):
            print("paused", flush=True)
            time.sleep(0.02)
        made.append(1)
        return original(*arguments)

    setattr(owner, method, paused)


def limit_files(size):
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))


def calls_of(monkeypatch, owner, method):
    original, calls = getattr(owner, method), []
    monkeypatch.setattr(owner, method, lambda *arguments: calls.append(arguments[1:]) or original(*arguments))
    return calls


@pytest.mark.parametrize("renames", range(4))
def test_files_are_still_ones_own_after_a_publication_that_was_cut_short(monkeypatch, renames):
    def publish(**files):
        with claimed(Path("out").absolute(), "test") as output:
            for name, text in files.items():
                (output.staged / name).write_text(text)
            output.publish(Provenance())

    def replace(*paths, original=os.replace, done=[]):  # noqa: B006
        if len(done) == renames:
            raise KeyboardInterrupt
        done.append(original(*paths))

    publish(a="1", b="1")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(os, "replace", replace)
        publish(b="2", c="2")
    publish(c="3")
    assert files_of(Path("out")) == {"c": b"3"}


def test_one_commands_folder_is_refused_to_the_others_until_it_is_emptied(ok, refused):
    ok("embed model.pt b --out out")
    for command in ("evaluate one.yaml model.pt --out", "finetune model.pt labels.csv --target=pitch --out"):
        refused(f"{command} out", "that of `mert embed`")
        refused(f"{command} labels.csv", "is not a folder")
    refused("export model.pt out", "that of `mert embed`")
    for file in Path("out").glob("*.npy"):
        file.unlink()
    ok("embed other.pt b --out out")


@pytest.mark.parametrize("is_released", [False, True])
def test_embeddings_of_another_model_or_with_other_options_are_not_mixed_in(ok, refused, is_released):
    ok("embed model.pt b --out out --layers=1,3")
    first = files_of(Path("out"))
    if is_released:
        as_released("out")
    for change in ("newer.pt a --layers=1,3", "model.pt a --layers=1,2", "model.pt b --layers=1,3 --pool"):
        refused(
            f"embed {change} --out out",
            "could not be matched to this model" if is_released else "was begun with another",
        )
    ok("embed model.pt a --out out --layers=1,-1")
    refused("embed model.pt a --out out --layers=1,3 --window=5", "another --window")
    assert first.items() < files_of(Path("out")).items() and len(files_of(Path("out"))) == 13


def test_embed_does_only_what_is_new_changed_or_cut_short(ok, monkeypatch):
    ok("embed model.pt b --out out")
    write_album("b", 330, tracks=4)
    shutil.copy("a/0.wav", "b/0.wav")
    os.truncate("out/1.npy", 200)
    calls = calls_of(monkeypatch, EmbeddingFolder, "add")
    ok("embed model.pt b --out out")
    assert sorted(audio.path.name for audio, _ in calls) == ["0.wav", "1.wav", "3.wav"]
    ok("embed model.pt b --out fresh")
    assert files_of(Path("out")).keys() == files_of(Path("fresh")).keys()
    for name in files_of(Path("out")):  # the batches differ, and so does the rounding
        assert_close(np.load(f"out/{name}"), np.load(f"fresh/{name}"), 1e-2 if torch.cuda.is_available() else 1e-5)


def test_embed_replaces_no_array_of_the_users(ok, refused):
    np.save("2.npy", np.ones(3))
    refused("embed model.pt b --out .", "2.npy would be replaced")
    ok("embed model.pt b --out out")
    shutil.copy("2.npy", "out/0.npy")
    refused("embed model.pt b --out out", "0.npy would be replaced")


def test_two_embeds_at_once_keep_the_results_of_both():
    first = Command("embed model.pt a --out out", pause, Extractor, "encode").wait_for("paused")
    second = Command("embed model.pt b --out out", pause, Extractor, "encode").wait_for("Waiting for it")
    Path("go").touch()
    assert (first.status(), second.status()) == (0, 0)
    assert len(set(files_of(Path("out")).values())) == 13


def test_evaluate_keeps_the_users_files(ok, refused):
    Path("paper").mkdir()
    Path("paper/table.tex").write_text("mine")
    refused("evaluate one.yaml model.pt --out paper", "table.tex would be replaced")
    Path("paper/table.tex").rename("paper/main.tex")
    ok("evaluate one.yaml model.pt --out paper")
    assert Path("paper/main.tex").read_text() == "mine"
    Path("paper/table.md").write_text("edited")
    refused("evaluate one.yaml model.pt --out paper", "table.md would be replaced")


def test_a_report_gives_way_only_to_one_that_covers_its_runs_and_tasks(ok, refused):
    ok("evaluate one.yaml model.pt --out evaluation")
    refused("evaluate one.yaml other.pt --out evaluation", "model model.pt")
    refused("evaluate one.yaml model.pt --out evaluation --probe=mlp", "task pitch with the linear probe")
    ok("evaluate two.yaml newer.pt other.pt --out evaluation")
    assert list(rows_of("evaluation/predictions/odd.csv")["a/9.wav"])[:3] == ["truth", "newer.pt", "other.pt"]
    refused("evaluate one.yaml newer.pt other.pt --out evaluation", "task odd")
    before = files_of(Path("evaluation"))
    assert "are in evaluation.2." in ok("evaluate one.yaml model.pt")
    assert files_of(Path("evaluation")) == before and Path("evaluation.2/table.tex").exists()


def test_a_report_of_the_second_release_is_known_by_its_results(ok, refused):
    ok(command := "evaluate two.yaml other.pt model.pt --out out")
    as_released("out")
    refused("evaluate two.yaml other.pt --out out", "model model.pt")
    (table := Path("out/table.tex")).write_text((text := table.read_text()).replace("Task", "Benchmark"))
    refused(command, "table.tex would be replaced")
    table.write_text(text)
    ok(command)


@pytest.mark.filterwarnings("ignore:Glyph 13")
def test_a_carriage_return_in_a_name_splits_no_row_of_predictions(ok):
    Path("a/9.wav").rename("=9\r9.wav")
    ok("predict tuned_model.pt . --out answers.csv")
    assert (
        rows_of("answers.csv")["file:%3D9%0D9.wav"]["genre"] in ("'=low", "high") and len(rows_of("answers.csv")) == 13
    )
    ok("predict tuned_model.pt . --out answers.csv")
    Path("=9\r9.wav").rename("a/9.wav")
    Path("model.pt").rename("=a\rb.pt")
    assert main(["evaluate", "one.yaml", "=a\rb.pt"]) == 0
    assert list(rows_of("evaluation/predictions/pitch.csv")["a/9.wav"])[:2] == ["truth", "'=a\rb.pt"]


def test_an_export_is_replaced_only_by_one_of_its_run(ok, refused):
    ok("export model.pt ex --with-heads")
    Path("link").symlink_to("ex")
    for command in ("export ex ex", "export ex/ link --with-heads"):
        refused(command, "is the model to be exported")
    refused("export other.pt ex --with-heads", "another model")
    before = files_of(Path("ex"))
    ok("export newer.pt ex --with-heads")
    assert files_of(Path("ex")).keys() == before.keys() and files_of(Path("ex")) != before
    Path("ex/model.safetensors").write_text("trained further")
    refused("export newer.pt ex", "model.safetensors would be replaced")
    assert not any(os.getcwd().encode() in file.read_bytes() for file in Path("ex").glob(".*"))


def test_an_export_of_the_first_release_is_renewed_but_keeps_its_heads(ok, refused):
    shutil.copytree(ROOT / "tests/format_1/fast_export", "fast")
    refused("export model.pt fast", "heads.pt of an unknown run")
    refused("export model.pt fast --with-heads", "export of another model")
    ok("export model.pt ex --with-heads")
    as_released("ex")
    ok("export newer.pt ex --with-heads")
    ok(f"export {BASE} {shutil.copytree(ROOT / 'tests/format_1/export', 'plain')}")


@pytest.mark.parametrize("file", ["model.safetensors", "heads.pt"])
def test_a_file_size_limit_in_export_is_a_message_and_the_earlier_export_stays(ok, file):
    state = torch.load("newer.pt")
    state["model"]["large_head"] = torch.zeros(100_000)
    torch.save(state, "newer.pt")
    ok("export newer.pt ex --with-heads")
    before = everything()
    command = Command("export newer.pt ex --with-heads", limit_files, Path("ex", file).stat().st_size // 2)
    assert command.status() == 2 and "File too large" in command.output and everything() == before


@pytest.mark.parametrize("size", [500, 3000])
def test_a_file_size_limit_in_finetune_is_a_message_and_the_command_continues(capsys, monkeypatch, size):
    command = Command(words := "finetune model.pt labels.csv --target=pitch --out out", limit_files, size)
    assert command.status() == 2 and "File too large" in command.output
    monkeypatch.setattr(finetune, "launch", lambda plan: 75)
    assert mert(capsys, *words.split())[0] == 75
    assert {len(soundfile.read(file)[0]) for file in Path("out/data/audio").iterdir()} == {7200}


def test_of_two_finetunings_at_once_the_second_changes_nothing(refused):
    first = Command("finetune model.pt labels.csv --target=pitch --out out", pause, Finetuning, "plan")
    first.wait_for("paused")
    refused("finetune model.pt labels.csv --target=odd --out out", "Another `mert` command is writing")
    Path("go").touch()
    assert first.status() == 75 and json.loads(Path("out/data/target.json").read_text())["outputs"] == ["x", "y"]
    refused("finetune model.pt labels.csv --target=twin --out out", "another --target")


def test_a_finetuning_of_the_second_release_continues(refused, capsys, monkeypatch):
    monkeypatch.setattr(finetune, "launch", lambda plan: 75)
    Path("out").mkdir()
    Path("out/finetune.json").write_text(json.dumps({"inputs": "7f809e6aa507b1a0"}))  # what it wrote for this command
    refused(f"finetune {BASE} labels.csv --target=odd --out out", "another model, table, target")
    assert mert(capsys, "finetune", BASE, "labels.csv", "--target=pitch", "--out=out")[0] == 75


@pytest.mark.parametrize(("number", "status", "kept"), [(signal.SIGINT, 130, 4), (signal.SIGKILL, -9, 1)])
def test_predict_keeps_its_answers_when_stopped_and_continues(ok, refused, monkeypatch, number, status, kept):
    command = Command(words := "predict tuned_model.pt a --out answers.csv", pause, ClipBuilder, "finish", 4)
    command.wait_for("paused")
    refused(words, "Another `mert` command is writing")
    os.kill(command.process.pid, number)
    assert command.status() == status and kept <= len(done := rows_of("answers.csv")) <= 4
    calls = calls_of(monkeypatch, ClipBuilder, "finish")
    ok(words)
    assert len(calls) == 10 - len(done)
    ok("predict tuned_model.pt a --out whole.csv")
    assert Path("answers.csv").read_bytes() == Path("whole.csv").read_bytes()


@pytest.mark.parametrize("is_released", [False, True])
def test_predict_adds_to_its_own_answers_and_to_no_others(ok, refused, is_released):
    ok("predict tuned_model.pt a --out answers.csv")
    first = rows_of("answers.csv")
    if is_released:
        as_released(".")
    refused(
        "predict tuned_other.pt a --out answers.csv",
        "could not be matched to this model" if is_released else "another model",
    )
    assert "keeps 10 earlier" in ok("predict tuned_model.pt b --out answers.csv")
    assert first.items() <= rows_of("answers.csv").items() and len(rows_of("answers.csv")) == 13
    refused("predict tuned_newer.pt a --out answers.csv", "predictions of another checkpoint")
    ok("predict tuned_newer.pt a b --out answers.csv")
    assert all(rows_of("answers.csv")[name] != row for name, row in first.items())
    Path("answers.csv").write_text(Path("answers.csv").read_text().replace("a/0.wav", "checked"))
    refused("predict tuned_newer.pt a b --out answers.csv", "it was edited")


def test_predict_follows_audio_that_moves_or_changes(ok, capsys):
    ok("predict tuned_model.pt b --out answers.csv")
    before = rows_of("answers.csv")
    Path("b/0.wav").rename("b/moved.wav")
    Path("b/1.wav").write_text("junk")
    assert mert(capsys, "predict", "tuned_model.pt", "b", "--out=answers.csv")[0] == 1
    assert rows_of("answers.csv") == {"b/moved.wav": before["b/0.wav"], "b/2.wav": before["b/2.wav"]}


def test_predict_computes_nothing_again_and_keeps_the_order_of_the_files(ok, monkeypatch):
    soundfile.write("b/0.wav", tone(25), 24000)  # the last to finish
    monkeypatch.setattr("mert_plugin.inference.answers.usable_cores", lambda: 3)
    ok("predict tuned_model.pt b --out answers.csv")
    assert list(rows_of("answers.csv")) == ["b/0.wav", "b/1.wav", "b/2.wav"]
    calls = calls_of(monkeypatch, ClipBuilder, "finish")
    os.rename("b", "moved")
    ok("predict tuned_model.pt moved --out answers.csv")
    assert list(rows_of("answers.csv")) == ["moved/0.wav", "moved/1.wav", "moved/2.wav"]
    assert calls == []


def test_predictions_that_were_renamed_with_their_record_are_continued(ok):
    ok("predict tuned_model.pt b --out old.csv")
    os.rename("old.csv", "new.csv")
    os.rename(".old.csv.mert.predict.json", ".new.csv.mert.predict.json")
    assert "keeps 3 earlier" in ok("predict tuned_model.pt a/0.wav --out new.csv")


def test_records_of_format_1_still_know_their_model(ok, refused):
    frozen = ROOT / "tests/format_1/output_records"
    ok(f"embed {BASE} b --pool --out embedded")
    shutil.copy(frozen / "embed.json", "embedded/.mert.embed.json")
    refused("embed other.pt b --pool --out embedded", "another model")
    ok(f"embed {BASE} b --pool --out embedded")
    shutil.copytree(ROOT / "tests/format_1/export", "exported")
    shutil.copy(frozen / "export.json", "exported/.mert.export.json")
    refused("export other.pt exported", "another model")
    ok(f"export {BASE} exported")


def test_every_command_that_reads_a_table_takes_its_encoding(ok, refused, monkeypatch, capsys):
    Path("labels.csv").write_bytes(Path("labels.csv").read_text().replace("a/", "演歌/").encode("shift_jis"))
    os.rename("a", "演歌")
    monkeypatch.setattr(finetune, "launch", lambda plan: 75)
    refused("evaluate one.yaml model.pt --json", "--encoding")
    ok("evaluate one.yaml model.pt --json --encoding shift_jis")
    words = "finetune model.pt labels.csv --target=pitch --out out --encoding shift_jis"
    assert mert(capsys, *words.split())[0] == 75


def test_a_full_disk_names_the_file(tmp_path, capsys, monkeypatch):
    def full(descriptor):
        with open("/dev/full", "wb", buffering=0) as device:
            device.write(b"0")

    write_piece(tmp_path / "music/1.wav", 1)
    monkeypatch.setattr(os, "fsync", full)
    status, printed = mert(capsys, "prepare", tmp_path / "music", tmp_path / "data", "--min-seconds=1")
    assert status == 2 and f"error: {tmp_path}/data/" in printed and "No space left on device" in printed
