"""A corpus in a bucket, from the plan to the end of a run."""

import json
import os
import shlex
import signal

import pytest
import yaml

from tests.helpers import MICRO, mert
from tests.runs import assert_same_weights, train
from tests.s3 import KEY_ID, SECRET


def plan_of(capsys, *arguments):
    status, printed = mert(capsys, "launch", MICRO, "--dry-run", "--json", *arguments)
    assert status == 0, printed
    return json.loads(printed)


def test_a_dry_run_keeps_the_url_and_counts_the_corpus(twins, s3, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    url = s3.upload(twins[1])
    plan, local = (plan_of(capsys, "--data", data) for data in (f"{url}/", twins[0]))
    assert plan["data"] == url
    assert plan["corpus_hours"] == pytest.approx(local["corpus_hours"])
    assert plan["parameters"] == local["parameters"]
    assert list(tmp_path.iterdir()) == []


def test_a_dry_run_without_keys_contacts_nothing(s3, capsys, monkeypatch):
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    plan = plan_of(capsys, "--data", "s3://bucket/a:0.8", "--data", "s3://bucket/b:0.2")
    assert [plan["data"], *plan["more_data"]] == ["s3://bucket/a", "s3://bucket/b"]
    assert any("s3://bucket/a was not read" in note for note in plan["notes"])
    assert s3.proxy.requests == 0


def test_the_launcher_takes_the_keys_from_the_env_file(twins, s3, capsys, monkeypatch, tmp_path):
    (tmp_path / "keys").write_text(f"AWS_ACCESS_KEY_ID={KEY_ID}\nAWS_SECRET_ACCESS_KEY={SECRET}\n")
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)
    plan = plan_of(capsys, "--data", s3.upload(twins[1]), "--env-file", tmp_path / "keys")
    assert plan["corpus_hours"] is not None
    assert SECRET not in json.dumps(plan)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--data", "s3://id:hunter2@bucket/corpus:0"], "usual variables"),
        (["task.data='s3://id:hunter2@bucket/corpus'"], "usual variables"),
        (["--run-dir", "s3://bucket/run"], "must be a local path"),
        (["--cache-gb", "5"], "--cache DIR"),
    ],
)
def test_a_url_or_a_cache_that_cannot_work_is_refused(s3, capsys, arguments, message):
    status, printed = mert(capsys, "launch", MICRO, *arguments, "--dry-run")
    assert status == 2
    assert message in printed
    assert "hunter2" not in printed


@pytest.mark.parametrize("flag", ["--data", "--data-source"])
def test_a_skypilot_task_reads_a_packed_corpus_without_mounting_it(twins, s3, capsys, flag):
    url = s3.upload(twins[1])
    status, printed = mert(capsys, "submit", "skypilot", "MERT_95M", flag, url, "--cache", "/ssd", "--cache-gb", 9)
    assert status == 0, printed
    task = yaml.safe_load(printed)
    assert url not in str(task["file_mounts"])
    assert {f"--data={url}", "--cache=/ssd", "--cache-gb=9.0"} <= set(shlex.split(task["run"]))
    assert SECRET not in printed


def test_a_slurm_job_keeps_the_urls_of_a_mixture(twins, s3, capsys):
    urls = [s3.upload(twins[1]) for _ in range(2)]
    status, printed = mert(capsys, "submit", "slurm", MICRO, *(f"--data={url}:1" for url in urls))
    assert status == 0, printed
    assert all(f" --data={url}:1.0 " in printed for url in urls)


def lose_the_server(trainer, update):
    """From this update on, the proxy fails every request."""
    if trainer.progress.updates + 1 == update:
        open(os.environ["TEST_OUTAGE_FILE"], "w").close()


def kill_at(trainer, update):
    if trainer.progress.updates + 1 == update:
        trainer.world.gather(None)  # so that no rank outlives another
        os.kill(os.getpid(), signal.SIGKILL)


def test_two_processes_outlast_an_outage_a_kill_and_failing_requests(twins, s3, tmp_path):
    """The short form of `scripts.kill_and_resume --bucket`. The undisturbed run reads the unpacked corpus."""
    options = ["optimization.max_update=20", "dataset.max_tokens=76800", "dataset.validate_interval=100"]
    options += ["checkpoint.save_interval=100"]
    url, folder = s3.upload(twins[1]), tmp_path / "run"
    expected = train(twins[0], tmp_path / "undisturbed", *options, ranks=2).ok()

    s3.proxy.outage_file = tmp_path / "outage"
    environ = {**s3.environ, "MERT_STORAGE_PATIENCE": "1", "TEST_OUTAGE_FILE": str(s3.proxy.outage_file)}
    stopped = train(url, folder, *options, ranks=2, before_update=(lose_the_server, 1), environ=environ)
    stopped.refused(f"Cannot read {url}/", "attempts")
    saved = stopped.updates()
    assert 1 <= saved < 19

    s3.proxy.reset()
    s3.proxy.fail_every = 20
    options += [f"task.cache_dir={tmp_path / 'cache'}"]
    train(url, folder, *options, ranks=2, before_update=(kill_at, saved + 2), environ=s3.environ).ok(-signal.SIGKILL)
    run = train(url, folder, *options, ranks=2, environ=s3.environ).ok()
    assert_same_weights(run, expected)
    assert s3.proxy.failures > 0
    assert "Replaced" not in stopped.output + run.output
    written = b"".join(file.read_bytes() for file in folder.rglob("*") if file.is_file())
    assert SECRET.encode() not in written
    assert KEY_ID.encode() not in written
