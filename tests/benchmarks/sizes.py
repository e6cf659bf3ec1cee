"""Sizes and declared biovolume against the simulator's truth: `python -m tests.benchmarks.sizes`.

Each rig is calibrated on a few sizes of polystyrene, and then measures other sizes and broad populations.
"""

import math
import tempfile
from pathlib import Path

import numpy as np
import tomli_w

from edge.console import format_table
from edge.contracts.instrument import Flow, load_instrument
from host import api
from host.training.models import load_model
from hw_sim.testing import Simulation
from tests.host.export.sized import Rig, mean_volume_um3, sample_with_biovolumes, spheres
from tests.support.simulated_water import new_node, run_node, seawater

_AIR = load_instrument("aerosol").model_copy(update={"flow": Flow(focused=True, ml_per_min=100)})
_FOCUSED = seawater().model_copy(update={"flow": Flow(focused=True, ml_per_min=0.3, uncertainty=0)})
WATER_UM = (1.4, 2, 3.3, 5, 6.5, 10, 14)
# Instrument, hardware, the calibration's beads, and the beads to measure.
RIGS = {
    "water, walls": (seawater(), {}, (2, 10), WATER_UM),
    "water, no walls": (seawater(None), {"off_centre_radii": 2.5}, (2, 10), WATER_UM),
    "water, focused": (_FOCUSED, {"off_centre_radii": 0.1}, (1.5, 5, 15), WATER_UM),
    "air": (_AIR, {}, (0.3, 1), (0.3, 0.33, 0.45, 0.5, 0.7, 1, 2)),
}


def trial(rig, kinds, seed, **hardware):
    """The share in a wrong bin, whether each bin's limits hold, and the fullest one's over the truth."""
    table, diameters, per_ml = rig.measure(kinds, seed, **hardware)
    truth = np.histogram(diameters, [*table["optical_diameter_low_um"], math.inf])[0] * per_ml
    held = (table["concentration_per_ml_low"] <= truth) & (truth <= table["concentration_per_ml_high"])
    found = table["share_of_class"].to_numpy()
    misplaced = np.abs(found - truth / truth.sum()).sum() / 2
    fullest = table.iloc[truth.argmax()]
    limits = [fullest[f"concentration_per_ml_{end}"] / truth.max() for end in ("low", "high")]
    return misplaced, held[table["size_is_calibrated"]].tolist(), limits


def biovolumes(folder, seeds=20):
    """Of a mixture of all the model's classes, each declared with its kind's mean volume, to 10%."""
    kinds, model, held, ratios = Simulation("seawater").scenario.particles, load_model("seawater"), [], []
    means = {name: mean_volume_um3(kinds[name]) for name in model.manifest.classes}
    tables = {name: {"biovolume_um3": mean, "uncertainty": 0.1} for name, mean in means.items()}
    (classes := folder / "classes.toml").write_text(tomli_w.dumps(tables))
    for seed in range(seeds):
        samples, truth = sample_with_biovolumes(30, rate_per_s=40, seed=seed)
        run_node(node := new_node(folder / str(seed), model), [samples])
        for _, row in api.read_intervals(node, classes=classes).query("kind == 'class'").iterrows():
            value, low, high = (row[f"biovolume_mm3_per_ml{end}"] for end in ("", "_low", "_high"))
            held.append(low <= truth[row["class"]] <= high)
            ratios.append(np.divide([low, value, high], truth[row["class"]]))
    low, value, high = np.median(ratios, axis=0)
    print(
        f"Biovolume: {sum(held)} of {len(held)} within limits; median {value:.2f} ({low:.2f} to {high:.2f})"
    )


def main():
    rows = [
        ["rig", "particles", "runs", "misplaced, mean", "worst", "bins within limits", "fullest bin's limits"]
    ]
    for seed, (name, (instrument, hardware, beads, sizes)) in enumerate(RIGS.items()):
        with tempfile.TemporaryDirectory() as folder:
            rig = Rig(Path(folder), instrument, hardware, beads, 10 + seed)
            print(f"{name}: edges at {rig.instrument.sizing.edges_um} um")
            low, high = sizes[1], sizes[-2]
            cases = {
                "beads": [(spheres(size), {}) for size in sizes for _ in range(2)],
                "two sizes, thrice the noise": [(spheres(low, high), {"noise_v_per_root_hz": 4.5e-6})] * 3,
                "broad": [(spheres(size, spread=0.3), {}) for size in sizes[1:-2] for _ in range(2)],
            }
            for case, runs in cases.items():
                results = [
                    trial(rig, kinds, 2000 + 100 * seed + at, **more) for at, (kinds, more) in enumerate(runs)
                ]
                misplaced, held = [each[0] for each in results], [one for each in results for one in each[1]]
                low_by, high_by = np.median([each[2] for each in results], axis=0)
                shares = f"{np.mean(misplaced):.1%}", f"{max(misplaced):.1%}"
                rows.append(
                    [
                        name,
                        case,
                        len(runs),
                        *shares,
                        f"{sum(held)} of {len(held)}",
                        f"{low_by:.2f} to {high_by:.2f}",
                    ]
                )
    print(format_table(rows))
    with tempfile.TemporaryDirectory() as folder:
        biovolumes(Path(folder))


if __name__ == "__main__":
    main()
