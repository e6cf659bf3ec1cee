"""How often training takes honest classes for a mixture, and how often it finds a real one."""

import os
import tempfile
from pathlib import Path

import numpy as np

from edge.console import format_table
from host.readers.folder import read_data_folder
from host.training.dataset import select_pulses
from host.training.encoding import fit_framing
from host.training.mixtures import find_mixtures
from host.training.pulses import join
from hw_sim.testing import record_data

SIZES, DRAWS = (150, 400, 1000), 8
CELL = {"index": 1.39, "index_sd": 0.005, "aspect_ratio": 1.4, "aspect_spread": 0.08, "depolarisation": 0.25}
PARTICLES = {
    "cell": CELL | {"diameter_um": 9, "diameter_spread": 0.12},
    "larger-cell": CELL | {"diameter_um": 11, "diameter_spread": 0.12},
    "varied-cell": CELL | {"diameter_um": 9, "diameter_spread": 0.3},
    "silt": {"diameter_um": 5, "diameter_spread": 0.5, "index": 1.5, "index_sd": 0.04, "depolarisation": 0.3},
}
ALGAE = ("chaetoceros", "cryptomonas", "dunaliella", "phaeocystis", "thalassiosira")
SALTS = ("arizona-dust", "sodium-nitrate", "sodium-sulphate")
# Each folder is a class, or the shares of several.
FOLDERS = {
    "honest: five algae": ALGAE,
    "honest: dust and two salts": SALTS,
    "honest: silt and debris, both broad": ("silt", "debris"),
    "honest: a cell, and one a fifth larger": ("cell", "larger-cell"),
    "honest: a cell, and one more varied in size": ("cell", "varied-cell"),
    "honest: measured soot and other aerosol": ("soot", "other"),
    "a bloom of 30% beside its water": ("silt", {"silt": 0.7, "cell": 0.3}),
    "a bloom of 12% beside its water": ("silt", {"silt": 0.88, "cell": 0.12}),
    "two blooms in one water": ({"silt": 0.7, "cell": 0.3}, {"silt": 0.7, "polystyrene-10um": 0.3}),
    "dust with 20% of a salt": ("sodium-sulphate", {"arizona-dust": 0.8, "sodium-sulphate": 0.2}),
    "an alga with 20% of another": ("dunaliella", {"chaetoceros": 0.8, "dunaliella": 0.2}),
    "two algae, half and half": ("dunaliella", {"thalassiosira": 0.5, "dunaliella": 0.5}),
    "silt with 5% each of three algae": (*ALGAE[:3], {"silt": 0.85} | dict.fromkeys(ALGAE[:3], 0.05)),
}


def classes_of(data, instrument):
    folder = read_data_folder(data, instrument)
    pulses = select_pulses(folder, fit_framing(folder), np.random.default_rng(0)).pulses
    return {name: pulses[pulses.label == at] for at, name in enumerate(folder.classes)}


def simulated(instrument, names, **options):
    with tempfile.TemporaryDirectory() as scratch:
        record_data(Path(scratch, "data"), instrument, 2200, mixture=dict.fromkeys(names, 1), **options)
        return classes_of(Path(scratch, "data"), instrument)


def is_refused(library, folders, size, rng):
    """No pulse is in two folders."""
    left = {name: rng.permutation(len(pulses)) for name, pulses in library.items()}

    def take(name, share):
        rows, left[name] = np.split(left[name], [round(share * size)])
        return library[name][rows]

    shares = ({one: 1} if isinstance(one, str) else one for one in folders)
    return bool(find_mixtures([join([take(*part) for part in one.items()]) for one in shares]))


def main():
    library = simulated("seawater", (*ALGAE, *PARTICLES, "debris", "polystyrene-10um"), particles=PARTICLES)
    library |= simulated("aerosol", SALTS)
    if real_data := os.environ.get("POLARPULSE_REAL_DATA"):
        library |= classes_of(Path(real_data, "sp2/train"), Path(real_data, "sp2/instrument.toml"))
    rows, rng = [[f"refused of {DRAWS}, by pulses a folder", *SIZES]], np.random.default_rng(0)
    for title, folders in FOLDERS.items():
        if "measured" not in title or real_data:
            counts = (sum(is_refused(library, folders, size, rng) for _ in range(DRAWS)) for size in SIZES)
            rows.append([title, *counts])
    print(format_table(rows))


if __name__ == "__main__":
    main()
