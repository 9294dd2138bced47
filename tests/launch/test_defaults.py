"""How a preset adapts to the length of a run, to its processes and to its machine."""

import re

import pytest
import yaml

from mert_plugin.core.devices import Gpu
from mert_plugin.launch import costs, plan
from mert_plugin.launch.summary import describe, summary
from tests.config.test_presets import configure
from tests.helpers import FAST, mert
from tests.launch.test_plan import dry_run
from tests.packing import write_twins
from tests.runs import train
from tests.training.test_schedules import minute_an_update


@pytest.mark.parametrize(
    ("preset", "overrides", "updates"),
    [
        ("MERT_fast_95M", [], 32000),
        ("MERT_fast_95M", ["optimization.max_update=2000"], 160),
        ("MERT_330M", ["optimization.max_update=1000"], 80),
        ("MERT_fast_95M", ["optimization.max_update=900000"], 32000),
        ("MERT_fast_95M", ["optimization.max_update=2000", "lr_scheduler.warmup_updates=1500"], 1500),
    ],
)
def test_a_presets_warm_up_shrinks_with_the_run(capsys, preset, overrides, updates):
    assert dry_run(capsys, preset, *overrides)["warmup_updates"] == updates


@pytest.mark.parametrize(("own", "updates"), [("", 160), ("lr_scheduler: {warmup_updates: 8000}", 8000)])
def test_so_it_does_under_a_users_file_unless_that_gives_one(tmp_path, own, updates):
    (tmp_path / "mine.yaml").write_text(f"extends: MERT_fast_95M\noptimization: {{max_update: 2000}}\n{own}")
    assert configure(tmp_path / "mine.yaml").warmup_updates == updates


@pytest.fixture
def like_a_preset(tmp_path):
    """`fast.yaml` without a warm-up of its own."""
    content = yaml.safe_load(FAST.read_text())
    del content["lr_scheduler"]["warmup_updates"]
    content["dataset"]["disable_validation"] = True
    (tmp_path / "small.yaml").write_text(yaml.safe_dump(content))
    return tmp_path / "small.yaml"


def rates(run):
    return [entry["lr"] / 2e-3 for entry in run.logged()]


def test_fairseqs_command_shrinks_it_too(corpus, tmp_path, like_a_preset):
    run = train(corpus, tmp_path / "run", "optimization.max_update=50", preset=like_a_preset, stop_at=4).ok(75)
    assert rates(run) == pytest.approx([0.5, 0.75, 1, 1])


def test_a_run_that_began_with_the_whole_warm_up_keeps_it(corpus, tmp_path, like_a_preset):
    arguments = (corpus, tmp_path / "run", "optimization.max_update=50")
    train(*arguments, "task.max_warmup_share=0", preset=like_a_preset, stop_at=2).ok(75)
    assert rates(train(*arguments, preset=like_a_preset, stop_at=4).ok(75)) == pytest.approx([4 / 32000, 5 / 32000])


@pytest.mark.parametrize("preset", ["MERT_fast_95M", "MERT_fast_330M"])
@pytest.mark.parametrize(("nodes", "processes"), [(1, 1), (1, 3), (1, 8), (2, 8), (3, 4), (8, 8)])
def test_the_fast_presets_keep_their_batch_on_any_number_of_gpus(capsys, preset, nodes, processes):
    facts = dry_run(capsys, preset, "--nnodes", nodes, "--nproc-per-node", processes)
    assert facts["hours_per_update"] == pytest.approx(1.6, rel=0.035 if processes == 3 else 1e-6)  # 64 crops each
    assert facts["max_tokens"] <= configure(preset).dataset.max_tokens


@pytest.mark.parametrize(
    ("arguments", "hours"),
    [(["--batch-hours=6.4"], 6.4), (["dataset.max_tokens=17280000"], 12.8), (["task.batch_world_size=0"], 12.8)],
)
def test_unless_the_user_gives_another(capsys, arguments, hours):
    assert dry_run(capsys, "MERT_fast_95M", "--nnodes=8", *arguments)["hours_per_update"] == pytest.approx(hours)


def test_a_file_with_a_world_size_of_its_own_has_its_own_batch(capsys, tmp_path):
    (tmp_path / "mine.yaml").write_text("extends: MERT_fast_95M\ndistributed_training: {distributed_world_size: 16}")
    for nodes in (2, 4):
        assert dry_run(capsys, tmp_path / "mine.yaml", "--nnodes", nodes)["hours_per_update"] == pytest.approx(3.2)


def test_fairseqs_command_keeps_the_batch_too(corpus, tmp_path):
    run = train(corpus, tmp_path, "optimization.max_update=1", preset=FAST, ranks=2).ok()
    assert run.logged()[0]["bsz"] == 4


def test_the_disk_of_a_run_by_hours_counts_its_milestones(capsys):
    facts = dry_run(capsys, "MERT_fast_95M", "--hours=48")
    assert facts["disk_bytes"] == dry_run(capsys, "MERT_fast_95M")["disk_bytes"] == 46 * facts["checkpoint_bytes"]
    by_updates = ("MERT_fast_95M", "--hours=48", "checkpoint.save_interval_updates=500")
    assert "1.16 GB more every 500 updates" in mert(capsys, "launch", *by_updates, "--dry-run")[1]
    assert (
        dry_run(capsys, *by_updates, "checkpoint.keep_interval_updates=3")["disk_bytes"]
        == 8 * facts["checkpoint_bytes"]
    )


@pytest.mark.parametrize(("stretches", "updates"), [(True, [5, 10, 15, 20]), (False, [*range(2, 21, 2)])])
def test_and_the_run_writes_no_more_of_them(corpus, tmp_path, stretches, updates):
    options = (f"task.train_hours={19.9 / 60}", "checkpoint.save_interval_updates=2", "dataset.disable_validation=true")
    options += (f"task.stretch_milestones={stretches}",)
    run = train(corpus, tmp_path, *options, before_update=(minute_an_update,)).ok()
    assert sorted(int(file.stem.split("_")[2]) for file in run.last.parent.glob("checkpoint_[0-9]*")) == updates


def test_the_plan_shows_the_cores_and_the_reading_that_its_gpus_need(monkeypatch, corpus):
    monkeypatch.setattr(plan, "visible_gpus", lambda environ: [Gpu("NVIDIA H100 80GB HBM3", 80 << 30, 9)] * 8)
    monkeypatch.setattr(costs, "usable_cores", lambda: 64)

    def planned(*overrides):
        return plan.make_plan(plan.Request("MERT_fast_95M", overrides=overrides), {}, for_this_machine=True)

    flac, reused, wav = map(summary, (planned(), planned("task.reuse_crops=2"), planned(f"task.data={corpus}")))
    per_gpu = 25_200  # seconds of audio a second: 40% of 989 TFLOP/s, at 15.7 GFLOP for each
    assert flac["cores_needed"] == pytest.approx(8 * (1 + per_gpu / costs.AUDIO_PER_CORE["flac"]), abs=8)
    assert (flac["cores_available"], flac["loader_workers"]) == (64, 7)
    assert "--codec pcm" in str(flac["notes"]) and "--codec pcm" not in str(wav["notes"])
    assert reused["read_mb_per_second_needed"] == pytest.approx(flac["read_mb_per_second_needed"] / 2)
    assert wav["read_mb_per_second_needed"] == pytest.approx(8 * per_gpu * 24000 * 4 / 1e6, rel=0.02)  # of floats
    assert wav["cores_needed"] < 64 and wav["read_mb_per_second_available"] > 0
    assert re.search(r"Cores +\d+ needed .* has 64\nReading +[\d,]+ MB/s needed", describe(planned()))
    assert flac["requests_per_second_needed"] is None


def test_the_plan_gives_the_requests_that_a_bucket_must_serve(monkeypatch, s3, tmp_path):
    monkeypatch.setattr(plan, "visible_gpus", lambda environ: [Gpu("NVIDIA H100 80GB HBM3", 80 << 30, 9)] * 8)
    overrides = [f"task.data={s3.upload(write_twins(tmp_path)[1])}", "task.max_sample_size=240000"]
    planned = plan.make_plan(plan.Request("MERT_fast_95M", overrides=overrides), s3.environ, for_this_machine=True)
    assert summary(planned)["requests_per_second_needed"] == pytest.approx(8 * 27_500 / 10, rel=0.15)
    assert "requests a second in all" in describe(planned) and "starts at 5,500" in str(summary(planned)["notes"])


def test_a_job_asks_for_those_cores_and_shows_the_plans_notes(capsys):
    def cores(*arguments):
        printed = mert(capsys, "submit", *arguments)[1]
        return int(re.search(r"(?:--cpus-per-task=|cpus: )(\d+)", printed)[1])

    on_h100s = dry_run(capsys, "MERT_fast_95M")["cores_needed"]
    assert [cores(kind, "MERT_fast_95M", "--accelerators=H100:8") for kind in ("slurm", "skypilot")] == [on_h100s] * 2
    assert cores("slurm", "MERT_fast_95M", "--accelerators=A100:8") < on_h100s / 2
    assert cores("slurm", "MERT_fast_95M", "dataset.num_workers=3") == 32
    assert cores("slurm", "MERT_fast_95M", "--cpus=10") == 10
    assert "# Note: The world size is 4" in mert(capsys, "submit", "slurm", "MERT_fast_95M", "--accelerators=4")[1]
