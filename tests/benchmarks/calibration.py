"""What calibration gains and costs, on simulated units.

python -m tests.benchmarks.calibration [cost] [spheres] [seawater] [aerosol]

The last two each train two models. Every unit is then shown the very same particles.
"""

import shutil
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa

from edge.acquire.recording import open_recording
from edge.console import format_table
from edge.contracts.instrument import load_instrument
from edge.contracts.manifest import Framing
from edge.pulses.scan import InMemory, scan
from host.calibrate.procedure import calibrate
from host.calibrate.spheres import FITS, SphereGrid, sphere_tables
from hw_sim.testing import Simulation, record, record_data, truth_path
from tests.host.calibrate.bench import SETUPS, take_beads, take_captures

POOR = {"gain_error": 0.1, "analyser_error_deg": 3, "analyser_leak": 0.02}
UNITS = {"0, trained on": (0, {}), "1": (1, {}), "2": (2, {}), "3, poorly built": (3, POOR)}


def calibrated(folder, name, unit, hardware=(), match=None):
    setup = SETUPS[name]
    folder = take_captures(folder / f"{name}-{unit}", name, unit, setup.states, hardware=hardware)
    take_beads(folder, name, unit, 1000, hardware=hardware)
    return calibrate(folder, load_instrument(name), match=match, **setup.optics).instrument


def transfer(folder, name):
    from host.api import evaluate, train

    plain, first = load_instrument(name), calibrated(folder, name, 0)
    record_data(folder / "train", name, 2000, seed=1)
    models = [train(folder / "train", instrument) for instrument in (plain, first)]
    rows = [[f"{name} unit", "neither calibrated", "only the unit", "only the model", "both"]]
    for label, (unit, hardware) in UNITS.items():
        own = calibrated(folder, name, unit, hardware, first) if unit else first
        record_data(folder / "test", name, 1000, seed=2, hardware={"unit": unit, **hardware})
        scores = [evaluate(model, folder / "test", each) for model in models for each in (plain, own)]
        rows.append([label, *(f"{score['balanced_accuracy']:.1%}" for score in scores)])
        shutil.rmtree(folder / "test")
    return rows


def cost(folder):
    rows = [["front end", "particles/s", "CPU, calibrated over not", "added per particle"]]
    for name, rate_per_s, frames in (("seawater", 50, 2_000_000), ("aerosol", 10_000, 500_000)):
        samples = Simulation(name, rate_per_s=rate_per_s, evenly_spaced=True).samples(frames)
        instruments = load_instrument(name), calibrated(folder, name, 0)
        plain_s, calibrated_s = np.min(
            [[_cpu_s(each, samples) for each in instruments] for _ in range(25)], 0
        )
        particles = rate_per_s * frames / instruments[0].sample_rate_hz
        added_us = 1e6 * (calibrated_s - plain_s) / particles
        rows.append([name, rate_per_s, f"{calibrated_s / plain_s:.2f}", f"{added_us:.2f} us"])
    return rows


def _cpu_s(instrument, samples):
    scanning = scan(InMemory(instrument, "benchmark", [samples]), framing=Framing())
    started = time.process_time()
    for _ in scanning:
        pass
    return time.process_time() - started


def spheres(folder):
    rows = [
        [
            "particles",
            *FITS,
            "range holds diameter",
            "holds index",
            "error of unique",
            "of ambiguous",
            "range misses, of all",
        ]
    ]
    for name, diameter_um, others in (
        ("aerosol", 0.8, ("psl-1um", "arizona-dust", "sodium-sulphate", "carbon-sphere")),
        ("seawater", 3, ("dunaliella", "phaeocystis", "debris")),
    ):
        instrument = calibrated(folder, name, 1)
        grid = SphereGrid(instrument, name)
        droplet = {"diameter_um": diameter_um, "diameter_spread": 0.2, "index": 1.52, "index_sd": 0.02}
        for kind in ("droplet", *others):
            path, rate_per_s = folder / "spheres.wav", SETUPS[name].rate_per_s
            options = {"mixture": {kind: 1}, "particles": {"droplet": droplet}, "hardware": {"unit": 1}}
            record(
                path, name, 1000 / rate_per_s, seed=5, rate_per_s=rate_per_s, evenly_spaced=True, **options
            )
            with closing(open_recording(path, instrument)) as source:
                found = pa.concat_tables(sphere_tables(source, grid)).to_pandas()
            truth = pd.read_csv(truth_path(path))
            both = pd.merge_asof(found, truth, on="time_s", direction="nearest", suffixes=("", "_true"))
            rows.append([f"{name} {kind}", *_sphere_scores(both)])
    return rows


def _sphere_scores(both):
    sized = both.dropna(subset="diameter_um")
    error = (sized.diameter_um / sized.diameter_um_true - 1).abs()
    shares = [(both.fit == fit).mean() for fit in FITS]
    shares.append(sized.diameter_um_true.between(sized.diameter_low_um, sized.diameter_high_um).mean())
    shares.append(sized.index_true.between(sized.index_low, sized.index_high).mean())
    shares += [error[sized.fit == fit].median() for fit in FITS[:2]]
    shares.append(
        (~sized.diameter_um_true.between(sized.diameter_low_um, sized.diameter_high_um)).sum() / len(both)
    )
    return ["-" if np.isnan(share) else f"{share:.1%}" for share in shares]


def main():
    for part in sys.argv[1:] or ("cost", "spheres", *SETUPS):
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch)
            rows = (
                transfer(folder, part) if part in SETUPS else {"cost": cost, "spheres": spheres}[part](folder)
            )
        print(format_table(rows), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
