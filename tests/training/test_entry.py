"""`fairseq-hydra-train`, as users of the presets and of the original call it."""

import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import yaml

from mert_plugin.config.model import ModelOptions
from mert_plugin.core.processes import free_port
from mert_plugin.encoders.checkpoints.format import read_checkpoint
from mert_plugin.training.validation import effective_rank
from tests.helpers import MICRO, ROOT, shared, write_corpus
from tests.runs import Run, hydra_train, train

SHORT = (
    "optimization.max_update=2",
    "task.max_sample_size=9600",
    "task.min_sample_size=9600",
    "dataset.max_tokens=19200",
)


def test_the_installed_command_needs_no_config_dir_and_resumes(own_corpus, tmp_path):
    command = [
        Path(sys.executable).with_name("fairseq-hydra-train"),
        "--config-name",
        "MERT_tiny",
        "task.data=./corpus",
    ]
    result = subprocess.run([*command, *SHORT], cwd=tmp_path, capture_output=True, text=True)
    assert Run(tmp_path / "runs/MERT_tiny", result.returncode, result.stdout + result.stderr).ok().updates() == 2
    assert sorted(path.name for path in tmp_path.iterdir()) == ["corpus", "runs"]
    assert {path.name for path in (tmp_path / "runs/MERT_tiny").iterdir()} == {
        "checkpoints",
        "tensorboard",
        "train.log",
        "config.yaml",
    }
    argv = ["--config-dir", ROOT / "config/pretrain", "--config-name", "MERT_RVQ-VAE_CQT_tiny", "task.data=corpus"]
    again = hydra_train([*argv, f"common.user_dir={ROOT}/mert_plugin", *SHORT], None, cwd=tmp_path)
    assert "already finished" in again.ok().output


def test_relative_paths_survive_hydras_change_of_folder(own_corpus, tmp_path):
    argv = ["--config-dir", MICRO.parent, "--config-name", "micro", "task.data=./corpus", "hydra.run.dir=out"]
    assert hydra_train(argv, tmp_path / "out", cwd=tmp_path).ok().updates() == 8


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        (["--config-name", "MERT_tny"], "Did you mean MERT_tiny?"),
        (["--config-dir", MICRO.parent, "--config-name", "mert_95m"], "Did you mean MERT_95M?"),
        (["--config-name", "MERT_tiny", "optimization.max_updates=1"], "Did you mean optimization.max_update?"),
    ],
)
def test_typos_get_the_launchers_answer(argv, message):
    hydra_train([*argv, "task.data=corpus"], None).refused(message)


def test_a_refused_warm_start_gives_the_overrides_that_make_it_fit(finished_run, corpus, tmp_path):
    argv = ["--config-name", "MERT_tiny", f"task.data={corpus}", f"task.run_dir={tmp_path}", *SHORT, "common.cpu=true"]
    argv.append(f"checkpoint.finetune_from_model={finished_run.last}")
    advice = (
        hydra_train([*argv, "model.encoder_embed_dim=64"], tmp_path)
        .refused("No Transformer weight")
        .output.splitlines()[-1]
    )
    fitted = hydra_train([*argv, *shlex.split(advice)], tmp_path).ok()
    assert "encoder differs" not in fitted.output and fitted.updates() == 2


def test_tensorboard_has_the_curves_and_pictures(finished_run):
    per_set = {f"{kind}/{name}" for kind in ("loss", "accuracy") for name in ("a", "rq_0", "b")}
    speed = {
        f"speed/{name}"
        for name in ("audio_seconds_per_second", "tflops", "data_wait_share", "peak_memory_gb", "hours_left")
    }
    assert per_set | speed | {"loss", "loss/cqt", "lr", "gnorm"} <= finished_run.events("train").keys()
    pictures = {"pictures/cqt", "pictures/accuracy", "pictures/label_usage"}
    assert (
        per_set | pictures | {"commonest/a", "labels_predicted/a", "effective_rank"}
        <= finished_run.events("valid").keys()
    )


def test_validation_is_the_same_for_the_same_weights(corpus, tmp_path):
    frozen = ("optimization.lr=[0]", "dataset.validate_interval_updates=4", "model.audio_extract_type=melspec")
    frozen += (f"model.conv_feature_layers='{ModelOptions.conv_feature_layers}'",)  # micro.yaml sets its own
    first, second = train(corpus, tmp_path, *frozen).ok().logged("valid")
    assert first["loss"] == second["loss"]


def test_effective_rank_counts_directions():
    features = torch.randn(5000, 5, dtype=torch.float64) @ torch.eye(12, dtype=torch.float64)[:5] + 3
    padded = torch.nn.functional.pad(features, (1, 0), value=1.0)
    assert effective_rank(padded.T @ padded) == pytest.approx(5, abs=0.02)


def test_a_file_written_for_the_original_trains_and_wins_over_the_preset_of_its_name(corpus, tmp_path):
    shutil.copy(ROOT / "tests/training/original.yaml", tmp_path / "MERT_RVQ-VAE_CQT_95M.yaml")
    argv = ["--config-dir", tmp_path, "--config-name", "MERT_RVQ-VAE_CQT_95M", "common.user_dir=mert_plugin"]
    argv += [f"task.data={corpus}", f"task.label_dir={corpus}", 'task.labels=["a","b"]', "model.label_rate=75"]
    result = hydra_train(argv, tmp_path / "runs/MERT_RVQ-VAE_CQT_95M", cwd=tmp_path).ok()
    assert result.state()["model"]["mask_emb"].shape == (16,) and result.events("train")["loss"] == [1, 2]
    hydra_train([*argv, "+model.mask_replace=0.1"], None, cwd=tmp_path).refused(
        "model.mask_replace=0.1 is not supported"
    )


@pytest.mark.parametrize("name", ["post_ln", "pre_ln"])
def test_the_originals_run_goes_on_with_its_own_config(tmp_path, name):
    """With learning rate 0 at update 40, the weights stay as they were loaded, in the new dictionaries' order."""
    file = shared("reference") / name / "checkpoint.pt"
    stored, data = read_checkpoint(file), write_corpus(tmp_path / "data")
    for label, symbols in stored.symbols.items():
        shutil.copy(data / "train.b", data / f"train.{label}")
        (data / f"dict.{label}.txt").write_text("".join(f"{code} 1\n" for code in range(len(symbols) - 4)))
    config = {key: value for key, value in stored.config.items() if key not in ("job_logging_cfg", "_name")}
    config["common"]["user_dir"] = "mert_plugin"
    (tmp_path / "theirs.yaml").write_text(yaml.safe_dump(config))
    argv = [
        "--config-dir",
        tmp_path,
        "--config-name",
        "theirs",
        "task.min_sample_size=9600",
        "optimization.max_update=41",
    ]
    result = hydra_train(
        [*argv, f"checkpoint.continue_once={file}", "checkpoint.save_dir=run/checkpoints"],
        tmp_path / "run",
        cwd=tmp_path,
    )
    resumed = read_checkpoint(result.ok().last)
    assert resumed.updates == 41 and resumed.optimizer["mask_emb"]["step"] == 41
    row = stored.symbols["encodec_0"].index("0")
    assert row != 4 and torch.equal(
        resumed.weights["loss_heads.labels.embeddings"][4], stored.weights["loss_heads.labels.embeddings"][row]
    )


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize(
    "override", ["task.strategy=ddp", "task.strategy=zero", "task.strategy=fsdp", "task.precision=fp16"]
)
def test_a_gpu_trains_stops_and_resumes(corpus, tmp_path, override):
    arguments = (corpus, tmp_path, override, "dataset.num_workers=2")
    train(*arguments, gpu=True, stop_at=3).ok(75)
    result = train(*arguments, gpu=True).ok()
    assert "1 × cuda" in result.output and [entry["num_updates"] for entry in result.logged()] == [4, 5, 6, 7, 8]


def test_each_job_of_a_sweep_gets_its_own_folder(corpus, tmp_path):
    argv = ["--config-dir", MICRO.parent, "--config-name", "micro", "-m", f"task.data={corpus}", "common.cpu=true"]
    result = hydra_train([*argv, f"task.run_dir={tmp_path}/X", "model.mask_prob=0.3,0.6"], None, cwd=tmp_path).ok()
    assert "already finished" not in result.output
    for share in (0.3, 0.6):
        assert Run(tmp_path / f"X/model.mask_prob={share}", 0, "").state()["cfg"]["model"]["mask_prob"] == share


@pytest.mark.parametrize(
    ("override", "advice"),
    [
        ("task.data={}/train.tsv", "Give the folder that holds it: task.data={}"),
        ("task.label_dir={}/train.a", "Give the folder that holds it: task.label_dir={}"),
        ("task.fine_tuning=true", "set checkpoint.finetune_from_model"),
    ],
)
def test_advice_names_what_this_command_takes(corpus, tmp_path, override, advice):
    train(corpus, tmp_path, override.format(corpus)).refused(advice.format(corpus))


def test_an_empty_validation_split_is_told_how_to_go_on(own_corpus, tmp_path):
    for name, text in (("valid.tsv", ".\n"), ("valid.a", ""), ("valid.b", "")):
        (own_corpus / name).write_text(text)
    train(own_corpus, tmp_path / "run").refused("valid.tsv lists no clips", "dataset.disable_validation=true")
    train(own_corpus, tmp_path / "run", "dataset.disable_validation=true").ok()


@pytest.mark.parametrize("size", [1, 2])
def test_the_originals_command_line_with_an_init_method_trains(corpus, tmp_path, size):
    options = (f"distributed_world_size={size}", "distributed_rank=0", f"nprocs_per_node={size}")
    options += (f"distributed_init_method=tcp://127.0.0.1:{free_port()}",)
    assert train(corpus, tmp_path, *(f"distributed_training.{option}" for option in options)).ok().updates() == 8
    assert f"on {size} × cpu" in (tmp_path / "train.log").read_text()
