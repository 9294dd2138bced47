import csv

import pytest
import soundfile

from tests.helpers import tone

ROWS = [(f"n, é/{number}.wav", ("löw", "mid", "high")[number % 3], str(number % 2)) for number in range(30)]


def pitch_hz(number):
    return 200 * 3 ** (number % 3) + number


@pytest.fixture(scope="session")
def notes(tmp_path_factory):
    """`register` can be heard, and `odd` hardly."""
    folder = tmp_path_factory.mktemp("notes")
    (folder / "n, é").mkdir()
    for number, (name, _, _) in enumerate(ROWS):
        soundfile.write(folder / name, tone(0.3 + number / 300, frequency_hz=pitch_hz(number)), 24000)
    with open(folder / "labels.csv", "w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([("path", "register", "odd"), *ROWS])
    (folder / "suite.yaml").write_text(
        "tasks:\n  register: {table: labels.csv, target: register, kind: class}\n"
        "  odd: {table: labels.csv, target: odd}"
    )
    return folder
