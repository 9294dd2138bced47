"""Weights & Biases, offline. The tests read the files that it would upload."""

import json
import struct

import pytest
from wandb.proto.wandb_internal_pb2 import Record

from tests.runs import train

OFFLINE = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
OVERRIDES = ("common.wandb_project=test", "checkpoint.save_interval_updates=3")
BLOCK_BYTES, HEADER_BYTES = 32768, 7


def records(file):
    """The file is a LevelDB log: blocks of chunks, of which kinds 1 and 4 end a record."""
    content, place, record = file.read_bytes(), HEADER_BYTES, b""
    while place + HEADER_BYTES <= len(content):
        length, kind = struct.unpack_from("<HB", content, place + 4)
        place += HEADER_BYTES + length
        record += content[place - length : place]
        if kind in (1, 4):
            yield Record.FromString(record)
            record = b""
        place += left if (left := -place % BLOCK_BYTES) < HEADER_BYTES else 0


def curves(folder):
    """The update and the learning rate of each step, for each run, in the order in which they were logged."""
    runs = {}
    for file in sorted(folder.glob("wandb/offline*/*.wandb")):
        for history in (record.history for record in records(file) if record.HasField("history")):
            values = {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in history.item}
            runs.setdefault(file.stem.removeprefix("run-"), []).append((values["_step"], values["train/lr"]))
    return runs


def test_restarts_continue_one_run(corpus, tmp_path):
    train(corpus, tmp_path, *OVERRIDES, stop_at=2, environ=OFFLINE).ok(75)
    train(corpus, tmp_path, *OVERRIDES, environ=OFFLINE).ok()
    steps = {name: [step for step, _ in curve] for name, curve in curves(tmp_path).items()}
    assert steps == {(tmp_path / "wandb_id").read_text(): list(range(1, 9))}


@pytest.mark.parametrize("own", [{}, {"WANDB_RUN_ID": "mine"}], ids=["our-id", "users-id"])
def test_a_rollback_begins_a_run_with_the_kept_curve_and_without_the_abandoned_one(corpus, tmp_path, own):
    first = train(corpus, tmp_path, *OVERRIDES, environ=OFFLINE | own).ok()
    back = (f"checkpoint.continue_once={tmp_path}/checkpoints/checkpoint_1_3.pt", "optimization.lr=[1e-4]")
    second = train(corpus, tmp_path, *OVERRIDES, *back, stop_at=5, environ=OFFLINE | own).ok(75)
    third = train(corpus, tmp_path, *OVERRIDES, *back, environ=OFFLINE | own).ok()
    runs, latest = curves(tmp_path), "mine-rollback-1" if own else (tmp_path / "wandb_id").read_text()
    kept, (abandoned,) = runs.pop(latest), runs.values()
    for curve, entries in ((abandoned, first.logged()), (kept, first.logged()[:3] + second.logged() + third.logged())):
        assert curve == [(entry["num_updates"], pytest.approx(entry["lr"])) for entry in entries]
