"""The model card of a real fine-tuning."""

import json

import pytest

from tests.finetuning.conftest import KINDS
from tests.inference.test_export import export


@pytest.mark.parametrize("target", KINDS)
def test_the_card_has_the_score_of_the_run(tuned, tmp_path, capfd, target):
    export(capfd, tuned(target), tmp_path)
    result, card = json.loads((tuned(target) / "result.json").read_text()), (tmp_path / "README.md").read_text()
    assert f"the target `{target}`" in card
    assert f"Its {result['metric']} on 4 held-out rows is {result['score']:.1%}" in card
