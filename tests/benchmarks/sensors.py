"""What serial sensors cost a live node, and that their faults cost it no sample."""

import os
import subprocess
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import psutil

from edge.console import format_table
from edge.runtime.status import node_status
from hw_sim.testing import Sensors
from tests.support.commands import command
from tests.support.simulated_water import intervals_of, new_node
from tests.support.waiting import wait_for

MEASURED_S = 30
CASES = {
    "no sensor": None,
    "GPS and probe, 1 Hz": {},
    "the same, 10 Hz": {"every_s": 0.1},
    "silence": {"faults": ["silence"]},
    "garbage, 24 kB/s": {"faults": ["garbage"], "every_s": 0.01},
}


def usage(process):
    threads = [psutil.Process(thread.id) for thread in process.threads()]
    return sum(process.cpu_times()[:2]), sum(each.num_ctx_switches().voluntary for each in threads)


def measure(folder, options):
    with ExitStack() as stack:
        settings = "[intervals]\nlength_s = 10\n"
        if options is not None:
            settings += f'[[sensors]]\nport = "{stack.enter_context(Sensors(**options)).port}"\n'
        node = new_node(folder, settings=settings)
        feed = subprocess.Popen(
            command("hw-sim", "stream", "--real-time", "--rate", 0), stdout=subprocess.PIPE
        )
        stack.enter_context(feed)
        environment = os.environ | {"POLARPULSE_ORIGIN": "simulated"}
        words = command("edge", "run", node, "--source", "-")
        with psutil.Popen(words, stdin=feed.stdout, stdout=subprocess.DEVNULL, env=environment) as running:
            try:
                wait_for(lambda: node_status(node)["samples_read"])
                before = usage(running)
                time.sleep(MEASURED_S)
                cpu, wakes = ((b - a) / MEASURED_S for a, b in zip(before, usage(running), strict=True))
            finally:
                running.terminate()
    intervals = [one for one in intervals_of(node) if one.duration_s >= 10]
    with_readings = f"{sum(bool(one.readings) for one in intervals)} of {len(intervals)}"
    return [f"{cpu:.1%}", f"{wakes:.1f}", node_status(node)["samples_lost"], with_readings]


def main():
    with tempfile.TemporaryDirectory() as scratch:
        rows = [[name, *measure(Path(scratch, str(at)), CASES[name])] for at, name in enumerate(CASES)]
    print(
        format_table(
            [["", "of a core", "wake-ups a second", "samples lost", "intervals with readings"], *rows]
        )
    )


if __name__ == "__main__":
    main()
