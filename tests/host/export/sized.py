"""A simulated unit whose sizes are calibrated on beads, through the commands that a user runs."""

import shutil

import numpy as np
import tomli_w

from edge.contracts.instrument import load_instrument
from host import api
from hw_sim.testing import Simulation, record
from tests.host.export.nodes import host
from tests.support.simulated_water import BEAM_ML_PER_S, RATE_HZ, new_node, run_node, seawater

# Per pulse width. Few enough that they seldom overlap.
_LOAD = 0.12


def spheres(*diameters_um, spread=0.03):
    """A scenario of polystyrene in equal numbers."""
    kinds = {
        f"ps{at}": {"diameter_um": size, "diameter_spread": spread, "index": 1.598}
        for at, size in enumerate(diameters_um)
    }
    return {"particles": kinds, "mixture": dict.fromkeys(kinds, 1)}


def mean_volume_um3(kind):
    """Of lognormal diameters."""
    return float(np.pi / 6 * kind.diameter_um**3 * np.exp(4.5 * kind.diameter_spread**2))


def sample_with_biovolumes(seconds, **scenario):
    """Samples, and by class the mm3 per mL of the particles that passed."""
    simulation = Simulation(seawater(), **scenario)
    samples, truth = simulation.samples(seconds * RATE_HZ), simulation.take_truth()
    per_ml = np.pi / 6 * truth["diameter_um"].astype(float) ** 3 * 1e-9 / (BEAM_ML_PER_S * seconds)
    return samples, {name: per_ml[truth["class"] == name].sum() for name in set(truth["class"].tolist())}


class Rig:
    def __init__(self, folder, instrument, hardware=(), beads_um=(2, 10), seed=0, count=600):
        self.folder, self.hardware, self.file = folder, dict(hardware), folder / "unit.toml"
        self.rate_per_s = _LOAD / instrument.trigger.pulse_width_s
        self.instrument, self.seconds = instrument, count / self.rate_per_s
        self.file.write_text(tomli_w.dumps(instrument.model_dump(exclude_none=True)))
        for size in beads_um:
            self.record(f"polystyrene-{size}um", spheres(size), seed + 1000)
        in_air = instrument.name == "aerosol"
        self.optics = "--medium-index", 1 if in_air else 1.34, "--aperture-deg", 4 if in_air else 10
        self.calibrate(folder / "beads", "--out", self.file)
        self.instrument = load_instrument(self.file)

    def record(self, name, scenario, seed=0, captures="beads", seconds=None):
        options = {"seed": seed, "rate_per_s": self.rate_per_s, "hardware": self.hardware} | scenario
        record(self.folder / captures / name / "a.wav", self.instrument, seconds or self.seconds, **options)

    def calibrate(self, captures, *options):
        return host("calibrate", captures, "--sizes", "--instrument", self.file, *self.optics, *options)

    def signal(self, scenario, seed, **hardware):
        """Samples, the truth, and what one particle adds to the concentration."""
        simulation = Simulation(
            self.instrument,
            seed=seed,
            rate_per_s=self.rate_per_s,
            hardware=self.hardware | hardware,
            **scenario,
        )
        samples = simulation.samples(round(self.seconds * self.instrument.sample_rate_hz))
        return samples, simulation.take_truth(), 1 / (simulation.rig.ml_per_s * self.seconds)

    def measure(self, scenario, seed, **hardware):
        """The size table of a new node's one interval, the true diameters, and what each adds per mL."""
        samples, truth, per_ml = self.signal(scenario, seed, **hardware)
        shutil.rmtree(node := self.folder / "node", ignore_errors=True)
        run_node(new_node(node), [samples], self.instrument)
        return api.read_intervals(node, sizes=True), np.asarray(truth["diameter_um"]), per_ml
