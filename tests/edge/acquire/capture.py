"""Run on a simulated board: acquire from a node's ADC, and save all that came as a pickle.

Usage: capture.py NODE SECONDS SETUP. SETUP is Python that runs first. Once the chip is set up it prints a
line and waits for its input to close. It stops at the first samples after SECONDS and `min_blocks` blocks.
"""

import os
import pickle
import sys
import threading
import time
from contextlib import closing
from pathlib import Path

import numpy as np

from edge.acquire import bus, spi
from edge.contracts.errors import PolarpulseError
from edge.contracts.instrument import load_instrument
from edge.contracts.settings import read_settings


def open_node():
    return spi.open_adc(read_settings(node).adc, load_instrument(node / "instrument.toml"))


def capture(source, stall_s, min_blocks):
    result.update(instrument=source.instrument, origin=source.origin)
    print("ready", flush=True)
    sys.stdin.read()
    started, blocks = time.monotonic(), 0
    for item in source.items(0.02):
        if not isinstance(item, np.ndarray):
            if item is not None:
                result["items"].append(item)
            continue
        result["items"].append(item.copy())
        blocks += 1
        if blocks == 1:
            result["cores"] = {t.name: os.sched_getaffinity(t.native_id) for t in threading.enumerate()}
        while time.monotonic() < started + stall_s:
            time.sleep(0.01)
        if blocks >= min_blocks and time.monotonic() > started + float(seconds):
            result.setdefault("stopped_ns", time.monotonic_ns())
            source.stop()


if __name__ == "__main__":
    folder, seconds, setup = sys.argv[1:]
    node, result = Path(folder), {"items": [], "error": None}
    scope = {"bus": bus, "spi": spi, "node": node, "open_node": open_node, "stall_s": 0, "min_blocks": 1}
    exec(setup, scope)
    try:
        with closing(open_node()) as source:
            try:
                capture(source, scope["stall_s"], scope["min_blocks"])
            finally:
                result.update(health=source.health(), ended_ns=time.monotonic_ns())
    except PolarpulseError as error:
        result["error"] = str(error)
    (node / "capture.pickle").write_bytes(pickle.dumps(result))
