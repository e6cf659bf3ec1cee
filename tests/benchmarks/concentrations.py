"""Concentrations against the simulator's truth, and what the intervals cost the node.

python -m tests.benchmarks.concentrations [crowding] [coverage] [open] [cost]

`crowding` trains a model on the usual flow, and `open` another on a flow with no walls.
"""

import sys
import tempfile
from contextlib import closing
from functools import cache
from itertools import product
from pathlib import Path
from unittest import mock

import numpy as np

from edge.console import format_table
from edge.contracts.settings import read_settings
from edge.runtime.run import AcquisitionRun
from edge.runtime.sources import open_source
from hw_sim.testing import record_data
from tests.support.bundles import variant
from tests.support.simulated_water import RATE_HZ, new_node, run_node, seawater, water, with_gaps

BEADS = {"polystyrene-2um": 1, "polystyrene-10um": 1}
WATERS = {"two beads": BEADS, "all eight": None}
ERRORS = ("total", *BEADS, "worst", "within limits")
OPEN_RADII = 3


def intervals(items, model, instrument=None, length_s=3600):
    with tempfile.TemporaryDirectory() as folder:
        node = new_node(Path(folder, "node"), model, f"[intervals]\nlength_s = {length_s}")
        return run_node(node, items, instrument)


@cache
def model_for(radii):
    from host.training.trainer import train

    with tempfile.TemporaryDirectory() as folder:
        record_data(Path(folder, "data"), seawater(), 3000, hardware={"off_centre_radii": radii})
        return train(Path(folder, "data"), seawater())


def errors(interval, sample):
    kinds = interval.classes | {"total": interval.total}
    found = {name: kinds[name].concentration_per_ml for name in sample.per_ml}
    error = {name: found[name].value / true - 1 for name, true in sample.per_ml.items()}
    covered = sum(
        found[name].low <= true <= (found[name].high or np.inf) for name, true in sample.per_ml.items()
    )
    shown = [*(error[name] for name in ("total", *BEADS)), max(error.values(), key=abs)]
    return [*(f"{each:+.1%}" for each in shown), f"{covered} of {len(found)}"]


def crowding():
    rows = [["water, per s, gaps", "coincident", "hidden", "counting", *ERRORS]]
    for (name, mixture), rate_per_s in product(WATERS.items(), (0.5, 20, 100, 200, 350)):
        sample = water(min(20_000 / rate_per_s, 1000), rate_per_s=rate_per_s, mixture=mixture, seed=11)
        for every_s in (None, 0.25, 0.02) if mixture else (None,):
            lost = round((every_s or 0) * RATE_HZ / 5)
            items = with_gaps(sample.samples, 4 * lost, lost) if lost else [sample.samples]
            [interval] = intervals(items, model_for(1))
            health, total = interval.health, interval.total
            rows.append(
                [
                    f"{name}, {rate_per_s:g}" + (f", a fifth of each {every_s} s" if lost else ""),
                    f"{health.coincident_share:.0%}",
                    f"{health.hidden_share:.0%}",
                    f"{total.count / total.volume_ml / sample.per_ml['total'] - 1:+.1%}",
                    *errors(interval, sample),
                ]
            )
    return rows


def coverage():
    rows = [["per s", "intervals", "95% limits cover: total", *BEADS, "false warnings"]]
    for rate_per_s in (1, 50, 250):
        found = intervals(
            [water(800, rate_per_s=rate_per_s, mixture=BEADS, seed=2).samples], variant(), length_s=2
        )
        kinds = [[each.total for each in found], *([each.classes[name] for each in found] for name in BEADS)]
        covered = [
            np.mean([kind.rate_per_s.low <= true <= (kind.rate_per_s.high or np.inf) for kind in series])
            for series, true in zip(kinds, rate_per_s * np.array([1, 0.5, 0.5]), strict=True)
        ]
        warned = sum(bool(set(each.warnings) - {"misfit"}) for each in found)
        rows.append([rate_per_s, len(found), *(f"{share:.1%}" for share in covered), warned])
    return rows


def open_flow():
    rows = [["water, light, trained on", *ERRORS]]
    for (name, mixture), power in product(WATERS.items(), (1, 0.5)):
        sample = water(300, OPEN_RADII, rate_per_s=80, mixture=mixture, laser_power=power, seed=9)
        for flow, radii in {"this flow": OPEN_RADII, "a narrow flow": 1}.items():
            [interval] = intervals([sample.samples], model_for(radii), seawater(None))
            rows.append([f"{name}, {power:g}, {flow}", *errors(interval, sample)])
    return rows


class NoIntervals:
    def add(self, *_):
        pass

    use = open_row = add


def cpu_s(node, recording):
    settings = read_settings(node)
    with closing(open_source(node, settings, str(recording))) as source:
        return AcquisitionRun(node, settings, source).run().cpu_s


def cost():
    with tempfile.TemporaryDirectory() as folder:
        node, recording = new_node(Path(folder, "node"), variant()), Path(folder, "water.npy")
        np.save(recording, np.tile(water(20, rate_hz=200_000).samples, (9, 1)))
        pairs = []
        for _ in range(25):
            with (
                mock.patch("edge.runtime.run.interval_builder", return_value=NoIntervals()),
                mock.patch("edge.pulses.checkpoints.PROBE_RETRY_WIDTHS", 1 << 40),
            ):
                without = cpu_s(node, recording)
            pairs.append(cpu_s(node, recording) / without)
    return [
        ["seawater", "CPU with intervals over without"],
        ["median of 25 pairs", f"{np.median(pairs):.3f}"],
    ]


def main():
    parts = {"crowding": crowding, "coverage": coverage, "open": open_flow, "cost": cost}
    for name in sys.argv[1:] or parts:
        with mock.patch("edge.runtime.run.note"):
            print(format_table(parts[name]()), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
