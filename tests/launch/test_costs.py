"""What the plan says that a run will take, and the flags that change it."""

import re
import shlex

import pytest
from fairseq.checkpoint_utils import load_model_ensemble_and_task

from mert_plugin.launch import costs
from tests.helpers import FAST, MICRO, ROOT, mert
from tests.launch.test_plan import dry_run


@pytest.mark.parametrize(("run", "preset"), [("finished_run", MICRO), ("fast_run", FAST)], ids=["micro", "fast"])
def test_the_plan_has_the_parameters_that_a_run_trains(run, preset, corpus, request, capsys):
    (model,), _, _ = load_model_ensemble_and_task([str(request.getfixturevalue(run).last)])
    trained = sum(parameter.numel() for parameter in model.parameters())
    assert dry_run(capsys, preset, f"--data={corpus}")["parameters"] == trained


def test_the_plan_counts_a_users_head(corpus, capsys):
    own = (f"common.user_dir={ROOT}/examples/my_mert", "model.heads.loudness.weight=1")
    usual, larger = (dry_run(capsys, MICRO, f"--data={corpus}", *options)["parameters"] for options in ((), own))
    assert larger - usual == 16 + 1


def test_the_size_of_a_long_manifest_is_estimated_from_its_start(tmp_path, capsys):
    (tmp_path / "train.tsv").write_text("audio\n" + "".join(f"{n:06}.flac\t720000\n" for n in range(120_000)))
    assert dry_run(capsys, "MERT_fast_tiny", f"--data={tmp_path}")["corpus_hours"] == pytest.approx([1000], rel=0.03)


def test_a_manifest_as_windows_saves_it_is_planned_like_a_clean_one(own_corpus, capsys):
    clean = dry_run(capsys, MICRO, f"--data={own_corpus}")["corpus_hours"]
    (own_corpus / "train.tsv").write_text((own_corpus / "train.tsv").read_text(), "utf-16", newline="\r\n")
    assert dry_run(capsys, MICRO, f"--data={own_corpus}")["corpus_hours"] == clean


def test_passes_over_each_corpus_and_the_disk(corpus, own_corpus, capsys):
    facts = dry_run(capsys, MICRO, f"--data={corpus}:3", f"--data={own_corpus}:1", "checkpoint.save_interval_updates=4")
    seconds = 12 + 2 / 3  # of each corpus; 8 updates have 16 crops of 0.4 s
    assert facts["passes_over_corpus"] == pytest.approx([4.8 / seconds, 1.6 / seconds])
    assert (facts["updates"], facts["learning_rate"], facts["training_hours"]) == (8, 3e-3, None)
    assert facts["disk_bytes"] == 12 * facts["parameters"] * 7 and facts["more_data"] == [str(own_corpus)]


@pytest.mark.parametrize(("hours", "nodes"), [(5.5, 8), (0.05, 1), (1.0, 3)])
def test_batch_hours_are_met_without_a_larger_micro_batch(capsys, hours, nodes):
    facts = dry_run(capsys, "MERT_330M", "--nnodes", nodes, "--batch-hours", hours)
    assert facts["hours_per_update"] == pytest.approx(hours, rel=0.1) and facts["clips_per_batch"] <= 5


def test_without_a_timing_the_time_is_an_estimate_and_says_so(capsys):
    facts = dry_run(capsys, "MERT_fast_95M")
    assert facts["gpu_hours"] == pytest.approx(400_000 * 1.6 / 25_200, rel=0.02)  # as in test_defaults.py
    assert (facts["training_hours"], facts["timed_on"]) == (pytest.approx(facts["gpu_hours"] / 8), None)
    printed = mert(capsys, "launch", "MERT_fast_95M", "--dry-run")[1]
    assert re.search(r"Time +about 3.1\d+ hours \(25.\d+ GPU hours\), an estimate for H100", printed)
    assert dry_run(capsys, "MERT_fast_95M", f"--hours={facts['training_hours']}")["updates"] == 400_000


def planned_on(capsys, folder, hours, *arguments):
    (folder / "train.tsv").write_text("audio\n" + "".join(f"{n:06}.flac\t720000\n" for n in range(120 * hours)))
    return mert(capsys, "launch", *arguments, f"--data={folder}", "--dry-run")[1]


def test_a_corpus_that_will_overfit_is_told_with_a_length_that_suits_it(capsys, tmp_path):
    printed = planned_on(capsys, tmp_path, 20, "MERT_330M")
    assert re.search(r"Repeats +68,300 × 20 hours", printed)  # 400,000 updates of all 2,400 clips
    assert "will overfit" in printed and "e+0" not in printed and "Epoch" not in printed
    shorter = planned_on(capsys, tmp_path, 20, "MERT_330M", re.search(r"optimization.max_update=\d+", printed)[0])
    assert re.search(r"Repeats +100 ×", shorter) and "overfit" not in shorter


def test_the_papers_smallest_corpus_is_not(capsys, tmp_path):
    assert "overfit" not in planned_on(capsys, tmp_path, 910, "MERT_95M")


def test_a_dry_run_that_needs_many_cores_names_the_remedy(capsys, monkeypatch):
    monkeypatch.setattr(costs, "usable_cores", lambda: 64)
    assert "--codec pcm (which needs 24 cores), or raise task.reuse_crops" in str(
        dry_run(capsys, "MERT_fast_95M")["notes"]
    )


def test_a_batch_far_from_the_papers_is_told(capsys):
    assert "0.46 hours an update at the learning rate that the paper used for 5.5" in str(
        dry_run(capsys, "MERT_330M", "optimization.update_freq=[8]")
    )


def test_a_batch_far_from_the_presets_is_told(capsys):
    notes = str(dry_run(capsys, "MERT_fast_95M", "--nproc-per-node=1", "dataset.max_tokens=86400000")["notes"])
    assert "has 5 times the audio of the preset's" in notes


def test_the_papers_batch_needs_no_note_about_the_learning_rate(capsys):
    far, near = (dry_run(capsys, "MERT_330M", f"--batch-hours={hours}")["notes"] for hours in (0.5, 5.5))
    assert [sum("paper used" in note for note in notes) for notes in (far, near)] == [1, 0]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--data=a:1", "--data=b"], "every --data a weight"),
        (["--data=a:0", "--data=b:1"], "weight in --data a:0"),
        (["--data=a:1", "--data=./a:2"], "named twice"),
        (["optimization.lr=[]"], "has no rate"),
        (["lr_scheduler.warmup_updates=1e3x"], "must be a whole number"),
        (["model.audio_chroma_loss=true", "model.audio_cqt_bins=128"], "multiple of its 7 octaves"),
        (["--hours=nan"], "--hours"),
        (["--batch-hours=0.00001"], "less than one crop"),
        (["-m", "common.seed=1"], "several values"),
        (["-m", "common.seed=range(0,1000000000)"], "1 to 1000 jobs"),
        (["-m", "common.seed=1,2", "--job=2"], "--job=2 must be at most 1"),
        (["-m", "model.dropout=0,7"], "model.dropout=7"),
    ],
)
def test_mistakes(capsys, arguments, message):
    status, printed = mert(capsys, "launch", "MERT_tiny", "--dry-run", *arguments)
    assert status == 2 and message in printed, printed


def test_a_file_that_is_whole_only_with_its_overrides_is_planned(tmp_path, corpus, capsys):
    (tmp_path / "long.yaml").write_text("extends: MERT_fast_95M\ntask: {max_sample_size: 24000000}")
    facts = dry_run(capsys, tmp_path / "long.yaml", "dataset.max_tokens=48000000", "--data", corpus)
    assert facts["clips_per_batch"] == 2 and "has only 14 clips" in str(facts["notes"])


def test_a_slurm_array_runs_one_job_of_the_sweep_in_each_task(capsys):
    arguments = ("--data=/n ew:0.8", "--data=/old:0.2", "--hours=2", "--run-dir=/r", "-m", "common.seed=1,2")
    status, text = mert(capsys, "submit", "slurm", "MERT_fast_95M", *arguments, "optimization.lr=[1e-4],[2e-4]")
    assert status == 0 and "#SBATCH --array=0-3" in text
    command = text.partition('--stop-file="$stopped"')[2].partition("|| exit")[0]
    (facts,) = dry_run(capsys, *shlex.split(command.replace("\\\n", "").replace("$SLURM_ARRAY_TASK_ID", "2")))
    assert facts["run_dir"] == "/r/common.seed=2,optimization.lr=[0.0001]" and facts["training_hours"] == 2
    assert (facts["data"], facts["more_data"], facts["data_weights"]) == ("/n ew", ["/old"], [0.8, 0.2])
