import io
import json
import random
import shlex
import socket
import subprocess
import sys
from contextlib import redirect_stdout
from pathlib import Path

import pytest

from mert_plugin.cli.main import main
from mert_plugin.config.run import hours_per_update
from mert_plugin.core.devices import Gpu
from mert_plugin.core.errors import UserError
from mert_plugin.launch import plan
from mert_plugin.launch.nodes import Placement, first_host, with_environment
from mert_plugin.launch.summary import describe
from tests.helpers import MICRO, ROOT, mert

EXPORT = ROOT / "tests/format_1/export"
ENCODEC = [f"encodec_{index}" for index in range(8)]


def dry_run(capsys, *arguments):
    status, printed = mert(capsys, "launch", *arguments, "--dry-run", "--json")
    assert status == 0, printed
    return json.loads(printed)


@pytest.fixture(scope="module")
def listed_presets():
    with redirect_stdout(io.StringIO()) as printed:
        assert main(["presets"]) == 0
    return printed.getvalue()


@pytest.mark.parametrize(
    ("name", "nodes", "processes", "max_tokens", "labels"),
    [
        ("95M", 1, 8, 1_800_000, ENCODEC),
        ("95M_bestrq", 1, 8, 1_200_000, ["rq_0"]),
        ("330M", 1, 8, 720_000, ENCODEC),
        ("330M_multinodes", 4, 8, 600_000, ENCODEC),
        ("330M_multinodes_debug2node", 2, 8, 600_000, ENCODEC),
        ("330M_multinodes_debug1node", 1, 8, 600_000, ENCODEC),
        ("tiny", 1, 1, 384_000, ["rq_0", "rq_1", "rq_2", "rq_3"]),
    ],
)
def test_every_preset(capsys, listed_presets, name, nodes, processes, max_tokens, labels):
    facts = dry_run(capsys, f"MERT_{name}", nodes - 1)
    keys = ("nnodes", "nproc_per_node", "world_size", "node_rank", "first_rank", "max_tokens", "labels")
    expected = (nodes, processes, nodes * processes, nodes - 1, (nodes - 1) * processes, max_tokens, labels)
    assert tuple(facts[key] for key in keys) == expected
    assert shlex.split(facts["command"])[-len(facts["argv"]) :] == facts["argv"]
    assert f"MERT_{name} " in listed_presets
    original = plan.make_plan(plan.Request(f"MERT_RVQ-VAE_CQT_{name}", Placement(node_rank=nodes - 1)), {}, False)
    assert original.argv == facts["argv"]


def test_a_node_says_which_ranks_it_has(capsys):
    printed = mert(capsys, "launch", MICRO, 1, "--nnodes=2", "--nproc-per-node=2", "--dry-run")[1]
    assert "ranks 2 to 3 of a world of 4" in printed


def test_a_flag_that_is_repeated_keeps_the_last_and_says_so(capsys, caplog):
    assert dry_run(capsys, "MERT_tiny", "--run-dir=/a", "--run-dir=/b")["run_dir"] == "/b"
    assert caplog.text.count("--run-dir is given twice, as /a and as /b") == 1


@pytest.mark.parametrize(
    ("preset", "hours", "update_freq"),
    [("MERT_95M", 1.5, 9), ("MERT_95M_bestrq", 1.5, 14), ("MERT_330M", 5.5, 97), ("MERT_330M_multinodes", 5.5, 30)],
)
def test_a_preset_has_the_papers_batch_on_any_number_of_gpus(preset, hours, update_freq):
    def planned(*placement):
        return plan.make_plan(plan.Request(preset, Placement(*placement)), {}, for_this_machine=False)

    own = planned()
    assert (own.update_freq, own.requested.optimization.update_freq, own.notes) == (update_freq, [update_freq], [])
    for nodes, processes in [*((1, n) for n in range(1, 9)), *((n, 8) for n in (2, 3, 4, 8, 16))]:
        run = planned(nodes, processes).run
        assert hours_per_update(run.config) == pytest.approx(hours, rel=0.06), (nodes, processes)
        assert run.dataset.max_tokens == own.run.dataset.max_tokens or nodes > 1
        assert run.dataset.max_tokens <= own.run.dataset.max_tokens


@pytest.mark.parametrize(
    ("arguments", "update_freq", "max_tokens"),
    [
        (["MERT_330M_multinodes_debug1node"], 8, 600_000),
        (["MERT_330M_multinodes_debug2node"], 8, 600_000),
        (["MERT_330M_multinodes_debug1node", "--nproc-per-node", 3], 21, 600_000),
        (["MERT_330M_multinodes_debug1node", "--nnodes", 64], 1, 600_000),
        (["MERT_330M", "--nproc-per-node", 1, "optimization.update_freq=[2]"], 2, 720_000),
        (["MERT_95M", "--nproc-per-node", 7, "--batch-hours", 1.5], 11, 1_680_000),
        (["MERT_95M", "dataset.max_tokens=600000"], 27, 600_000),
    ],
)
def test_the_debug_presets_and_the_users_own_options_keep_their_batch(capsys, arguments, update_freq, max_tokens):
    facts = dry_run(capsys, *arguments)
    assert (facts["update_freq"], facts["max_tokens"]) == (update_freq, max_tokens)


@pytest.mark.parametrize(("nodes", "processes", "update_freq"), [(1, 8, 2), (1, 2, 8), (8, 8, 1)])
def test_so_does_a_users_file_that_gives_update_freq(capsys, tmp_path, nodes, processes, update_freq):
    (tmp_path / "mine.yaml").write_text("extends: MERT_95M\noptimization: {update_freq: [2]}")
    facts = dry_run(capsys, tmp_path / "mine.yaml", "--nnodes", nodes, "--nproc-per-node", processes)
    assert (facts["update_freq"], facts["max_tokens"]) == (update_freq, 1_800_000)


def test_a_single_process_has_no_ranks_and_no_option_that_is_not_set(capsys):
    printed = mert(capsys, "launch", "MERT_tiny", "dataset.max_tokens=null", "dataset.batch_size=4", "--dry-run")[1]
    assert "4 clips (batch_size 4, update_freq 1)" in printed
    assert [word for word in ("Ranks", "Master", "None", "each process") if word in printed] == []


@pytest.mark.parametrize(
    ("flag", "source", "message"),
    [
        ("--init-from", "gone.pt", "no checkpoint at"),
        ("--resume-from", "gone.pt", "no checkpoint at"),
        ("--init-from", ROOT / "README.md", "is not a checkpoint"),
        ("--init-from", ROOT / "tests/format_1/fast_export", "has the encoder conformer"),
        ("--init-from", "model.onnx", "is an ONNX file"),
        ("--init-from", "whisper", "model_type=whisper"),
        ("--init-from", "without_weights", "neither model.safetensors"),
    ],
)
def test_a_dry_run_refuses_a_start_that_cannot_work(capsys, tmp_path, monkeypatch, flag, source, message):
    monkeypatch.chdir(tmp_path)
    Path("model.onnx").touch()
    for folder, model_type in (("whisper", "whisper"), ("without_weights", "hubert")):
        Path(folder).mkdir()
        Path(folder, "config.json").write_text(json.dumps({"model_type": model_type}))
    status, printed = mert(capsys, "launch", "MERT_95M", flag, source, "--dry-run")
    assert status == 2 and message in printed, printed


@pytest.mark.parametrize(("preset", "status"), [(MICRO, 0), ("MERT_95M", 0), ("MERT_fast_95M", 2)])
def test_a_dry_run_reads_the_model_that_it_starts_from(capsys, preset, status):
    assert mert(capsys, "launch", preset, "--dry-run", f"--init-from={EXPORT}")[0] == status


def test_a_run_that_has_begun_needs_its_warm_start_no_more(capsys, finished_run):
    assert dry_run(capsys, MICRO, "--init-from=gone.pt", f"--run-dir={finished_run.folder}")["resumes_from"]


def test_overrides_win_and_the_seed_is_offset(capsys):
    facts = dry_run(
        capsys, "MERT_95M", "--data", "/a", "task.data=/b", "--seed-offset", 3, "+dataset.max_tokens=240000"
    )
    assert (facts["data"], facts["seed"], facts["clips_per_batch"]) == ("/b", 1340, 2)


def test_a_dry_run_writes_nothing_and_does_not_import_fairseq(tmp_path):
    command = [sys.executable, "-X", "importtime", "-m", "mert_plugin.launch", "MERT_95M", "--dry-run", "--data=x y"]
    command.append(f"--init-from={EXPORT}")
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "omegaconf" in imported and "fairseq" not in imported
    assert not list(tmp_path.iterdir()) and "torch.distributed.run" in result.stdout


def test_precedence():
    slurm = {
        "SLURM_JOB_NUM_NODES": "4",
        "SLURM_NODEID": "3",
        "SLURM_GPUS_ON_NODE": "2",
        "SLURM_JOB_NODELIST": "g[07-10]",
    }
    sky = {"SKYPILOT_NUM_NODES": "2", "SKYPILOT_NODE_RANK": "1", "SKYPILOT_NODE_IPS": "first\nsecond"}
    plain = {"NNODES": "5", "NPROC": "6", "NODE_RANK": "0", "MASTER_ADDR": "plain", "MASTER_PORT": "7"}
    assert with_environment(Placement(), slurm) == Placement(4, 2, 3, "g07", None)
    assert with_environment(Placement(), {**sky, "SKYPILOT_NUM_GPUS_PER_NODE": "0"}) == Placement(2, None, 1, "first")
    assert with_environment(Placement(), slurm | sky | plain) == Placement(5, 6, 0, "plain", 7)
    assert with_environment(Placement(1, 1, 0, "given", 9), slurm | plain) == Placement(1, 1, 0, "given", 9)
    assert [first_host(text) for text in ("a,b", "r[2,4]n[01-03],x", "login,g[1-2]")] == ["a", "r2n01", "login"]


def test_the_gpus_that_there_are(monkeypatch):
    def on(count, preset="MERT_95M", capability=9, **placement):
        monkeypatch.setattr(plan, "visible_gpus", lambda environ: [Gpu("H100", 80 << 30, capability)] * count)
        return plan.make_plan(plan.Request(preset, Placement(**placement)), {}, for_this_machine=True)

    assert [on(count).topology.nproc_per_node for count in (0, 2, 16)] == [1, 2, 8]
    assert all(
        phrase in describe(on(2)) for phrase in ("2 × H100 (80 GiB)", "bf16", "using those", "update_freq is 36")
    )
    assert "fp16" in describe(on(1, capability=7)) and "fp32" in describe(on(0))
    assert on(0, nproc_per_node=3).topology.world_size == 3
    for arguments in ({"nproc_per_node": 4}, {"preset": "MERT_330M_multinodes"}):
        with pytest.raises(UserError, match="but 2 are visible"):
            on(2, **arguments)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["mert_330m"], "Did you mean MERT_330M?"),
        (["MERT_330M_multinodes", 8], "Node rank 8 is out of range"),
        (["MERT_330M_multinodes", 1], "--master-addr"),
        (["MERT_tiny", "--data", "nowhere"], "no corpus at"),
        (["MERT_95M"], "Labels found: a, b"),
        ([MICRO, "task.sharding_data=3"], "set task.sharding_data=2"),
        ([MICRO, "--run-dir", "/dev/null/run"], "Cannot write to /dev/null/run"),
        ([MICRO, "--strategy", "deepspeed"], "--strategy zero"),
        ([MICRO, "--init-from", "gone.pt"], "no checkpoint at"),
        ([MICRO, "--resume-from", "gone.pt"], "no checkpoint at"),
        ([MICRO, "max_tokens=1"], "Did you mean dataset.max_tokens?"),
        ([MICRO, "dataset.max_tokens=100"], "less than one crop"),
        ([MICRO, "model.dropout=much"], "model.dropout=much must be a number"),
        ([MICRO, "model.subln=true"], "model.subln=True is not supported"),
        ([MICRO, "model.deepnorm=true", "model.layer_norm_first=true"], "needs post-norm"),
        ([MICRO, "task.labels=a,b"], "Write a list as [a,b]"),
        ([MICRO, "optimization.lr=1e-4"], "'optimization.lr=[a]'"),
        ([MICRO, "optimization.max_update", 40], "Write optimization.max_update=VALUE"),
        (["optimization.max_update=40", MICRO], "The preset comes first"),
        ([MICRO, "--data", "other"], "There is no corpus at"),
        ([MICRO, "some/folder"], "neither a node rank nor"),
    ],
)
def test_preflight(capsys, corpus, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    data = [] if "nowhere" in arguments else ["--data", corpus]
    status, printed = mert(capsys, "launch", *data, *arguments, "common.cpu=true")
    assert status == 2 and message in printed, printed
    assert not list(tmp_path.iterdir())


def test_a_gpu_that_torch_cannot_use_is_named_with_the_mend(tmp_path, monkeypatch):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho NVIDIA A100, 535.1\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setattr(plan, "visible_gpus", lambda environ: [])

    def planned(preset, *overrides):
        return plan.make_plan(plan.Request(preset, overrides=overrides), {"PATH": str(tmp_path)}, True)

    with pytest.raises(UserError, match=r"\(NVIDIA A100, 535.1\) that torch cannot use.*Install a torch"):
        planned("MERT_95M")
    assert "cannot use" in describe(planned("MERT_tiny"))
    assert "cannot use" not in describe(planned("MERT_95M", "common.cpu=true"))


def test_a_port_in_use(capsys, corpus, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        status, printed = mert(capsys, "launch", MICRO, "--data", corpus, "--run-dir", tmp_path, "--master-port", port)
    assert status == 2 and f"Port {port} is in use" in printed


def test_defaults_yield_to_the_users_settings_and_keys_stay_secret(capsys, tmp_path, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", "mine")
    file = tmp_path / "site.env"
    file.write_text("OMP_NUM_THREADS=3\nPYTORCH_CUDA_ALLOC_CONF=file\nWANDB_API_KEY=hush\n")
    made = plan.make_plan(plan.Request("MERT_95M", env_file=file), {"PYTORCH_CUDA_ALLOC_CONF": "mine"}, False)
    assert made.environ == {"OMP_NUM_THREADS": "3", "PYTORCH_CUDA_ALLOC_CONF": "mine", "WANDB_API_KEY": "hush"}
    assert set(made.env_defaults) == {"TORCH_ELASTIC_SHUTDOWN_TIMEOUT", "TORCH_NCCL_ASYNC_ERROR_HANDLING"}
    printed = json.dumps(dry_run(capsys, "MERT_95M", "--env-file", file)) + describe(made)
    printed += mert(capsys, "submit", "slurm", "MERT_95M", "--env-file", file)[1]
    file.write_text("A=1\nKEY hush\n")
    printed += mert(capsys, "launch", "MERT_95M", "--env-file", file)[1]
    assert "hush" not in printed and "site.env, line 2" in printed


def test_env_files_as_people_write_them(tmp_path):
    rng = random.Random(0)
    for _ in range(200):
        value, quote = "".join(rng.choices("aZ9$`=/\\é", k=rng.randrange(8))), rng.choice(["", "'", '"'])
        value += " #x " if quote else ""
        line = f"{rng.choice(['', 'export ', ' '])}KEY={quote}{value}{quote}{rng.choice(['', ' ', ' # why'])}"
        (tmp_path / "env").write_text(f"\ufeff# site\r\n\r\n{line}\r\n")
        assert plan.read_env_file(tmp_path / "env") == {"KEY": value}
