"""Kills and power cuts at random moments: `python -m tests.benchmarks.power_cuts`, as root.

A real `edge run` on a pipe commits every 20 ms, so that many cuts fall inside a commit or a checkpoint.
"""

import os
import random
import subprocess
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path

import numpy as np

from edge.contracts.errors import PolarpulseError
from edge.records.reader import Records
from edge.runtime.folder import create_node
from edge.updates.install import install_model
from tests.support.bundles import variant
from tests.support.commands import command
from tests.support.disks import Card
from tests.support.signals import seawater_counts
from tests.support.simulated_water import intervals_of
from tests.support.waiting import wait_for

SETTINGS = "[storage]\ncommit_interval_s = 0.02\nwaveforms_mb = 1\n[intervals]\nlength_s = 0.5\n"
PULSE_EVERY_S = 0.02
_STREAM = seawater_counts(50).tobytes()


def new_node(folder):
    create_node(folder, "seawater")
    (folder / "node.toml").write_text(SETTINGS)
    install_model(folder, variant())
    os.sync()
    return folder


def counters(node):
    """By run: particles and samples, as a reader sees them, and so as they were committed."""
    with Records(node) as records:
        return {
            run: tuple(rest) for run, *rest in records.rows("SELECT id, particles, samples_read FROM runs")
        }


def interrupt(node, rng, card=None):
    """Start the node, end it abruptly, and check that what was seen in its records is still there."""
    seen = before = counters(node)
    environment = os.environ | {"POLARPULSE_ORIGIN": "simulated"}
    arguments = command("edge", "run", node, "--source", "-")
    pipes = {"stdin": subprocess.PIPE, "stderr": subprocess.DEVNULL, "bufsize": 0}
    with subprocess.Popen(arguments, env=environment, **pipes) as process:
        feeder = threading.Thread(target=_feed, args=(process.stdin,))
        feeder.start()
        # One time in four, the end may come while it is starting.
        if rng.random() < 0.75:
            wait_for(lambda: counters(node) != before)
        time.sleep(rng.uniform(0, 0.5))
        with suppress(PolarpulseError):
            seen = counters(node)
        assert process.poll() is None
        if card:
            card.cut_power()
        process.kill()
        feeder.join()
    if card:
        card.restore_power()
    after = counters(node)
    assert all(after[run] == before[run] for run in before)
    assert all(min(np.subtract(after[run], seen[run])) >= 0 for run in seen)


def _feed(pipe):
    with suppress(BrokenPipeError):
        while True:
            pipe.write(_STREAM)
            time.sleep(0.05)


def audit(node):
    """Each run holds every pulse from its start, once, and its counters and intervals agree. Returns them."""
    assert not (node / "damaged").exists()
    with Records(node) as records:
        assert records.rows("PRAGMA integrity_check")[0][0] == "ok"
        positions, counted = {}, {}
        for run, _, particles in records.blocks():
            positions.setdefault(run, []).extend(particles.position)
        for interval in intervals_of(node):
            counted[interval.run] = counted.get(interval.run, 0) + interval.total.count
    for run, (particles, _) in counters(node).items():
        assert counted.get(run, 0) == particles
        expected = PULSE_EVERY_S * (0.5 + np.arange(particles))
        np.testing.assert_allclose(positions.get(run, []), expected, atol=2e-4)
    return sum(counted.values())


def main(times=200):
    rng = random.Random(0)
    with tempfile.TemporaryDirectory() as scratch, Card(Path(scratch, "card")) as card:
        for name, cut in (("kills", None), ("power cuts", card)):
            node = new_node(card.folder / name)
            for _ in range(times):
                interrupt(node, rng, cut)
            print(f"{times} {name}: {audit(node):,} particles in {len(counters(node))} runs, all intact")


if __name__ == "__main__":
    main()
