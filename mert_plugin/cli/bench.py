"""`mert bench`."""

import argparse
import json

from mert_plugin.config.fields import checked
from mert_plugin.core.commands import table
from mert_plugin.core.urls import location
from mert_plugin.launch.costs import remember


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("preset", metavar="PRESET", help="a name from `mert presets`, or a YAML file")
    add("overrides", nargs="*", metavar="key=value", help="overrides for Hydra")
    add("--data", help="your own corpus, to time its disk too (default: synthetic music)")
    add("--nproc-per-node", type=int, metavar="N", help="processes, one for each GPU (default: as the launcher)")
    add("--seconds", type=float, default=30, help="how long to time, after the warm-up (default: %(default)s)")
    add("--json", action="store_true", help="print the result as JSON")


def run(arguments: argparse.Namespace) -> None:
    from mert_plugin.launch.bench import figures, time_run

    seconds, data = checked("--seconds", float(arguments.seconds), float, 0, 3600), arguments.data
    timing = time_run(arguments.preset, arguments.overrides, seconds, data and location(data), arguments.nproc_per_node)
    result = figures(timing)
    remember(timing.plan, result)
    rows = {
        "Run": "{preset} on {processes} × {device}, in {precision}",
        "Update": "{clips_per_update} clips in {seconds_per_update:.3g} s",
        "Slowest update": "{slowest_update:.1f} times the median",
        "Speed": "{audio_seconds_per_second:.1f} s of audio a second",
        "Utilisation": "{share_of_matmul_rate:.0%} of the device's {matmul_flops_per_second:.3g} operations a second",
        "Peak memory": "{peak_memory_bytes:,} bytes",
        "Wait for data": "{data_wait_share:.0%} of the time",
    }
    text = table([(title, form.format(**result)) for title, form in rows.items()])
    print(json.dumps(result, indent=1) if arguments.json else text)
