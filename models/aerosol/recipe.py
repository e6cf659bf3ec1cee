"""Rebuilds the bundle beside this file: python models/aerosol/recipe.py"""

import tempfile
from pathlib import Path

from host.api import train
from hw_sim.testing import record_data

INSTRUMENT = "aerosol"
# Many short recordings, because particle size, laser power and flow differ from one to the next.
DATA = {"per_class": 12_000, "recordings": 24, "seed": 1}

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        record_data(folder, INSTRUMENT, **DATA)
        # The search would take `wide`. Long training gains as much, and costs a node nothing.
        bundle = train(folder, INSTRUMENT, seed=0, architecture="compact", epochs=120)
    Path(__file__).with_name(f"{INSTRUMENT}.pulsemodel").write_bytes(bundle.packed)
    print(f"model {bundle.model_id}: {bundle.manifest.results['accuracy']:.1%} on held-out simulated pulses")
