"""The trainer against that of an earlier commit, in turn, both through the launcher."""

import argparse
import os
import re
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from benchmarks.timing import in_turn, machine
from mert_plugin.launch.bench import time_run

ROOT = Path(__file__).parents[1]


def for_checkout(source: str, code: Path) -> str:
    """`source`, importing each name from the module that defines it in the checkout `code`."""
    files = {file.relative_to(code): file.read_text() for file in (code / "mert_plugin").rglob("*.py")}

    def located(match: re.Match[str]) -> str:
        named = Path(*match[1].split(".")).with_suffix(".py")
        # Two modules may define the same name, so the one with the most similar path comes first.
        order = sorted(files, key=lambda file: len({*file.parts} ^ {*named.parts}))
        homes = {
            name: next(file for file in order if re.search(rf"^(def|class) {name}\b", files[file], re.MULTILINE))
            for name in match[2].split(", ")
        }
        return "\n".join(f"from {'.'.join(file.with_suffix('').parts)} import {name}" for name, file in homes.items())

    return re.sub(r"^from (mert_plugin\S*) import (.+)", located, source, flags=re.MULTILINE)


@contextmanager
def checked_out(commit: str) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        archive = subprocess.check_output(["git", "archive", commit], cwd=ROOT)
        subprocess.run(["tar", "x"], input=archive, cwd=folder, check=True)
        yield Path(folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit")
    parser.add_argument("preset")
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=5, help="for which each run is timed")
    arguments = parser.parse_args()
    preset = arguments.preset
    preset = os.path.abspath(preset) if os.path.isfile(preset) else preset
    with checked_out(arguments.commit) as folder:

        def seconds(code: Path) -> float:
            os.chdir(code)
            environ = {**os.environ, "PYTHONPATH": str(code)}
            timing = time_run(preset, arguments.overrides, arguments.seconds, processes=1, environ=environ)
            return timing.seconds_per_update

        print(f"An update of {arguments.preset} on {machine()}")
        timers = {arguments.commit: lambda: seconds(folder), "now": lambda: seconds(ROOT)}
        times = in_turn(timers, arguments.rounds, warm_up=0)
    print(f"{times[arguments.commit] / times['now']:.2f} × as fast as {arguments.commit}")


if __name__ == "__main__":
    main()
