"""The sample: what its compact form costs in labels, whether its limits hold, its speed, and a bloom."""

import sys
import tempfile
import time
from datetime import UTC, datetime, timedelta
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd

from edge.console import format_table
from edge.contracts.bundle import read_bundle
from edge.contracts.settings import read_settings
from edge.pulses.classifier import Classifier
from edge.records.reader import Records
from edge.records.reestimation import ModelLabeller, read_interval_sample
from edge.records.shore.folder import write_toml
from edge.runtime.run import AcquisitionRun
from host.explore.clusters import grown
from host.explore.gates import Gate, Polygon, save_gate
from host.explore.sample import read_sample
from host.store.filters import RecordFilter
from host.store.intervals import IntervalStore
from host.training.models import load_model
from hw_sim.testing import record_data
from tests.support.bundles import HARBOUR_MODEL
from tests.support.commands import run
from tests.support.fleet import sql
from tests.support.simulated_water import Replay, intervals_of, new_node, run_node, seawater, water

COASTAL = {"scenario": "coastal", "site": 2}
JUNE = datetime(2026, 6, 1, tzinfo=UTC)


def cases():
    return {
        "shipped model, its own classes": (load_model("seawater"), {}),
        "field model, coastal water": (read_bundle(HARBOUR_MODEL), COASTAL),
    }


def replay(node, samples, start):
    AcquisitionRun(node, read_settings(node), Replay(seawater(), samples)).run(None, start)


def agreement(folder):
    table = [
        ["at 200 kHz", "pulses", "same label", "largest change of a label's share, points", "µs a pulse"]
    ]
    for at, (name, (model, scenario)) in enumerate(cases().items()):
        settings = "[intervals]\nlength_s = 600\n[storage]\nsample_per_minute = 6000"
        node, labeller = new_node(folder / str(at), model, settings), ModelLabeller(Classifier(model))
        parts = (
            water(30, rate_hz=200_000, seed=seed, rate_per_s=60, **scenario).samples for seed in range(8)
        )
        run_node(node, parts, seawater(rate_hz=200_000))
        with Records(node) as records:
            sample = read_interval_sample(records, one := records.runs()[1], 0)
        started = time.process_time()
        again, live = labeller.label(one.instrument, sample).label, sample.measured["label"]
        cost_us = (time.process_time() - started) / len(live) * 1e6
        change = max(abs(np.mean(again == each) - np.mean(live == each)) for each in set(live))
        table.append(
            [name, f"{len(live):,}", f"{np.mean(again == live):.1%}", f"{100 * change:.2f}", f"{cost_us:.0f}"]
        )
    return table


def coverage(folder, hours=12, minutes=8):
    """One node has no model, and its sample is estimated again. The other labels every pulse."""
    table = [["concentrations of classes", "step", "estimates", "within the limits", "limits wider by"]]
    for at, (name, (model, scenario)) in enumerate(cases().items()):
        bare, whole = new_node(folder / f"bare-{at}"), new_node(folder / f"whole-{at}", model)
        for hour in range(hours):
            day = {"day": 100 + 7 * hour} if scenario else {}
            samples = water(
                60 * minutes, seed=hour, rate_per_s=(30, 60, 120)[hour % 3], **scenario, **day
            ).samples
            for node in (bare, whole):
                replay(node, [samples], JUNE + timedelta(hours=hour))
        for step in (None, "hour"):
            with Records(bare) as records:
                estimated = list(IntervalStore(records, model=model).intervals(step=step))
            pairs = [
                (own.concentration_per_ml, full.classes[key].concentration_per_ml)
                for part, full in zip(estimated, intervals_of(whole, period=step), strict=True)
                for key, own in part.classes.items()
            ]
            held = np.mean([own.low <= full.value <= (own.high or np.inf) for own, full in pairs])
            wider = np.median(
                [(own.high - own.low) / (full.high - full.low) for own, full in pairs if own.high]
            )
            table.append([name, f"{minutes if step else 1} min", len(pairs), f"{held:.1%}", f"{wider:.2f}"])
            assert held >= 0.92, table
    return table


def speed(folder):
    """A minute's interval is copied, so that the node holds 2,000 of them."""
    node = new_node(folder / "node", load_model("seawater"))
    replay(node, [water(60, **COASTAL).samples], JUNE)
    copies = "WITH RECURSIVE n (i) AS (SELECT 1 UNION SELECT i + 1 FROM n WHERE i < 1999)"
    for table, changed, same in (
        (
            "intervals",
            "number, first_frame, end_frame",
            "run, model, closed, faults, tested, dead_channels, statistics",
        ),
        ("samples", "number", "run, size, layer, layout, population, pulses, measured, waveforms"),
    ):
        values = "i, i * end_frame, (i + 1) * end_frame" if table == "intervals" else "i"
        rows = f"SELECT {values}, {same} FROM n CROSS JOIN {table}"
        sql(node, f"{copies} INSERT INTO {table} ({changed}, {same}) {rows}")

    def timed(work):
        seconds = []
        for _ in range(5):
            started, result = time.process_time(), work()
            seconds.append(time.process_time() - started)
        return result, f"{1000 * np.median(seconds):.0f}"

    with Records(node) as records:
        sample, reading = timed(lambda: read_sample(IntervalStore(records)))
    turn = np.linspace(0, 2 * np.pi, 200)
    lasso = Polygon(x="q", y="u", points=np.c_[0.3 * np.cos(turn), 0.5 + 0.4 * np.sin(turn)].tolist())
    inside, gating = timed(lambda: sample.inside(Gate(name="lasso", polygons=[lasso])))
    return [
        [f"{len(sample):,} pulses", "CPU, ms"],
        ["read, measured and embedded", reading],
        [f"a gate of 200 points that holds {inside.mean():.0%}", gating],
        ["its concentration over time", timed(lambda: sample.history(inside))[1]],
    ]


def bloom(folder, site, days=14, peak=9, peak_per_ml=900):
    """Alexandrium blooms under the shipped model. The gate is the first that Explore finds to have grown."""
    instrument, node, data = folder / "instrument.toml", folder / "buoy", folder / "cultures"
    write_toml(instrument, seawater().model_dump(exclude_none=True))
    run("edge", "init", node, "--instrument", instrument)
    run("host", "deploy-model", "seawater", "--to", node)

    def sample_water(day, like):
        per_ml = {"alexandrium": peak_per_ml * np.exp(-(((like - peak) / 1.5) ** 2) / 2)}
        found = water(
            600, scenario="coastal", site=site, day=150 + like, seed=100 * site + day, per_ml=per_ml
        )
        replay(node, [found.samples], JUNE + timedelta(days=day))
        return found.per_ml.get("alexandrium", 0), found.per_ml["total"]

    truth = [sample_water(day, day) for day in range(days)]
    start, end = (JUNE + timedelta(days=peak + each) for each in (-1, 2))
    with Records(node) as records:
        sample = read_sample(IntervalStore(records))
    before, during = RecordFilter(JUNE, JUNE + timedelta(days=5)), RecordFilter(start, end)
    growth = grown(sample, sample.between(*before.range_us), sample.between(*during.range_us))[0]
    gate, model = save_gate(growth.gate, folder), folder / "new.pulsemodel"
    record_data(data, seawater(), 1000, seed=1)
    run("host", "gate", node, gate, "--start", start.date(), "--end", end.date(), "--out", data / "bloom")
    options = "--instrument", instrument, "--arch", "compact", "--out", model
    run("host", "train", data, "--field", node, *options)
    run("host", "deploy-model", model, "--to", node)
    # The class was learnt from compact pulses, and must be found among whole ones too.
    truth.append(sample_water(days, like=peak))
    table = [[f"site {site}, per mL", "truth", "of all", "the gate", "the new model", "its limits"]]
    found = []
    for option, name in ((("--gate", gate), growth.gate.name), (("--model", model), "bloom")):
        run("host", "export", node, *option, "--per", "day", "--out", folder / "season.csv")
        found.append(pd.read_csv(folder / "season.csv").query(f"`class` == '{name}'").itertuples())
    for day, ((true, total), gated, own) in enumerate(zip(truth, *found, strict=True)):
        values = (f"{each:.0f}" for each in (gated.concentration_per_ml, own.concentration_per_ml))
        limits = f"{own.concentration_per_ml_low:.0f} to {own.concentration_per_ml_high:.0f}"
        when = f"day {day}" if day < days else "a second peak, live"
        table.append([when, f"{true:.0f}", f"{true / total:.1%}", *values, limits])
    return table


def main():
    parts = {"agreement": agreement, "coverage": coverage, "speed": speed}
    parts |= {f"bloom-{site}": partial(bloom, site=site) for site in (2, 11, 12)}
    for name in sys.argv[1:] or parts:
        with tempfile.TemporaryDirectory() as folder, mock.patch("edge.runtime.run.note"):
            print(format_table(parts[name](Path(folder))), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
