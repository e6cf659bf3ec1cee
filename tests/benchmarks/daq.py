"""A node on each DAQ's stand-in at 4 x 200 kS/s, in real time: its cost, and its count through faults."""

import os
import resource
import tempfile
import threading
import time
from pathlib import Path

from edge.console import format_table
from edge.runtime.daemon import NodeDaemon
from tests.support import daqs
from tests.support.simulated_water import BEAM_ML_PER_S, intervals_of, new_node, water

RATE_HZ, SECONDS = 200_000, 20
FAULTS = (("overrun", 3, 0.01), ("stall", 6, 1.2), ("unplugged", 10, 3))
DEVICES = {"mcc": "USB-1808X", "alsa": "standin"}


def measure(node, converter, faults):
    def fail(kind, for_s):
        converter.fail(kind, time.monotonic(), for_s)

    for kind, at_s, for_s in faults:
        threading.Timer(at_s, fail, (kind, for_s)).start()
    before = resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw
    summary = NodeDaemon(node, None).run(SECONDS)
    wake_ups = resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw - before
    rate = intervals_of(node)[0].total.rate_per_s
    return [
        f"{summary.cpu_s / SECONDS:.1%}",
        f"{wake_ups / SECONDS:.0f}",
        f"{summary.samples_lost / RATE_HZ:.2f}",
        f"{rate.low:.1f} to {rate.high:.1f}",
    ]


def main():
    beads = water(4, rate_hz=RATE_HZ, rate_per_s=50, mixture={"polystyrene-10um": 1})
    rows = [["DAQ", "faults, s", "core", "wake-ups/s", "lost, s", "particles/s"]]
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        os.environ["ALSA_CONFIG_PATH"] = str(folder / "asound.conf")
        for driver, device in DEVICES.items():
            converter = getattr(daqs, driver)(folder)
            converter.reset()
            converter.play(beads.samples)
            settings = f'[daq]\ndriver = "{driver}"\ndevice = "{device}"\nrange_v = [-5, 5]'
            for faults in ((), FAULTS):
                node = new_node(folder / f"{driver}-{len(faults)}", settings=settings)
                faulty_s = sum(for_s for *_, for_s in faults)
                rows.append([driver, f"{faulty_s:.2f}", *measure(node, converter, faults)])
    print(format_table(rows))
    print(f"The truth is {beads.per_ml['total'] * BEAM_ML_PER_S:.1f} particles/s")


if __name__ == "__main__":
    main()
