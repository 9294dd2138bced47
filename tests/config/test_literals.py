import random

import pytest

from mert_plugin.config.fields import parse_list
from mert_plugin.core.errors import UserError


def test_sums_and_products_of_lists():
    rng = random.Random(0)
    for _ in range(200):
        parts = [([rng.randint(-9, 999), rng.random()], rng.randint(0, 4)) for _ in range(rng.randint(1, 4))]
        text = " + ".join(f"[{tuple(item)}] * {count}" for item, count in parts)
        assert parse_list("x", text) == [item for item, count in parts for _ in range(count)]
    assert parse_list("x", '["a", b]') == ["a", "b"] and parse_list("x", "(0.9,0.98)") == [0.9, 0.98]


@pytest.mark.parametrize(
    "text", ["[print(1)]", "[1] * 10**9", "[1] * 999999999", "[[[1] * 900] * 900]", "[" * 5000, "3", "", "[1,", "[-[]]"]
)
def test_anything_else_is_refused(text):
    with pytest.raises(UserError, match=r"model\.x="):
        parse_list("model.x", text)


def test_random_text_gives_a_list_or_a_message():
    rng, lists = random.Random(0), 0
    for _ in range(3000):
        try:
            lists += isinstance(
                parse_list("x", "[" + "".join(rng.choices("[](),+*-19a'. \0", k=rng.randrange(6))) + "]"), list
            )
        except UserError as error:
            assert "cannot be read" in str(error)
    assert lists > 300
