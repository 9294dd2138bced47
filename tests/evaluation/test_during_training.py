import json
import time
from datetime import timedelta
from statistics import fmean

import pytest
import torch

from mert_plugin.core.errors import UserError
from mert_plugin.training.validation import check_best_metric
from tests.config.test_presets import configure
from tests.helpers import MICRO, mert, micro_options, pretrainer
from tests.runs import assert_same_weights, train


def test_scores_reach_the_log_and_choose_the_best_but_leave_the_weights(corpus, notes, finished_run, tmp_path, capsys):
    overrides = (f"task.evaluate={notes}/suite.yaml", "checkpoint.best_checkpoint_metric=eval/odd")
    result = train(corpus, tmp_path, *overrides, "checkpoint.save_interval_updates=2").ok()
    assert_same_weights(result, finished_run)
    steps = {f"eval/{name}": [0, 2, 4, 6, 8] for name in ("register", "odd", "mean")}
    assert result.events("untrained") == result.events("logmel") == steps
    assert result.events("eval") == steps | {f"best_layer/{name}": [0, 2, 4, 6, 8] for name in ("register", "odd")}
    scores = {entry["num_updates"]: entry["eval/odd"] for entry in result.logged("eval")[1:]}
    best = torch.load(result.last.with_name("checkpoint_best.pt"))["optimizer_history"][-1]["num_updates"]
    assert best == max(scores, key=scores.get) and len(set(scores.values())) > 1
    afterwards = json.loads(mert(capsys, "evaluate", notes / "suite.yaml", tmp_path, "--json")[1])
    assert afterwards["tasks"]["odd"]["models"][str(tmp_path)]["score"] == pytest.approx(scores[8])
    gain = fmean(
        task["models"][str(tmp_path)]["score"] - task["baselines"]["untrained"]["score"]
        for task in afterwards["tasks"].values()
    )
    (group,) = json.loads(mert(capsys, "compare", tmp_path, "--json")[1])["groups"]
    assert group["scores"]["eval/mean over untrained"]["mean"] == pytest.approx(gain, abs=1e-6)
    assert mert(capsys, "export", tmp_path, tmp_path / "export")[0] == 0
    card = (tmp_path / "export/README.md").read_text()
    assert f"Its run had {result.state()['extra_state']['parts']['music']['training'][0]['hours']:.3g} hours" in card
    assert "At update 8, linear probes" in card
    assert f"- `odd`: {scores[8]:.1%}" in card


def test_a_task_that_does_not_exist_is_refused_at_the_start(corpus, notes, tmp_path):
    overrides = (f"task.evaluate={notes}/suite.yaml", "checkpoint.best_checkpoint_metric=eval/regster")
    assert not train(corpus, tmp_path, *overrides).refused("Did you mean eval/register?").logged()


def test_a_name_that_validation_does_not_give_is_refused():
    heads = pretrainer(micro_options(), {"rq_0": 20}).loss_heads.values()
    with pytest.raises(UserError, match="Did you mean accuracy/rq_0"):
        check_best_metric(configure(MICRO, "checkpoint.best_checkpoint_metric=accuracy/rq0"), heads, [])


def test_every_name_that_validation_gives_is_accepted(finished_run):
    heads = pretrainer(micro_options(), {"a": 16, "rq_0": 20, "b": 11}).loss_heads.values()
    for name in finished_run.logged("valid")[0].keys() - {"split", "num_updates"}:
        check_best_metric(configure(MICRO, f"checkpoint.best_checkpoint_metric={name}"), heads, [])


def slow_scores(trainer, seconds):
    """Evaluation outlasts the time for which ranks wait for each other."""
    from mert_plugin.evaluation.run import Evaluation

    if trainer.progress.updates == 7:
        trainer.world.hosts.set_timeout(timedelta(seconds=seconds))
        run = Evaluation.run
        Evaluation.run = lambda *arguments: time.sleep(seconds + 1) or run(*arguments)


def test_other_ranks_do_not_time_out_and_sharded_weights_are_scored(corpus, notes, tmp_path):
    overrides = (f"task.evaluate={notes}/suite.yaml", "task.strategy=fsdp", "dataset.disable_validation=true")
    result = train(corpus, tmp_path, *overrides, ranks=2, before_update=(slow_scores, 6)).ok()
    assert result.logged("eval")[-1]["eval/register"] > 0.8
