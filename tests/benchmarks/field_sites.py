"""Simulated sites for the benchmark of natural water: cultures, field data and a later season, made once."""

import json
from dataclasses import dataclass, field

import numpy as np

from edge.contracts.instrument import Flow, load_instrument
from hw_sim.testing import Simulation, record, record_data, record_field

PARTICLES, CULTURED = 9000, 2500
FIRST_TEST_DAY, DAYS_APART = 90, 3.3


def _instrument(name, rate_hz, ml_per_min, focused, **optics):
    """Slower than the built-in one, which saves samples and changes no pulse."""
    built_in = load_instrument(name)
    flow = Flow(focused=focused, ml_per_min=ml_per_min, stream_radii=None if focused else 1)
    changes = {"sample_rate_hz": rate_hz, "flow": flow, "optics": built_in.optics.model_copy(update=optics)}
    return built_in.model_copy(update=changes)


@dataclass(frozen=True)
class Site:
    instrument: object
    setup: str
    uncultured: str
    options: dict = field(default_factory=dict)

    @property
    def seconds(self):
        return PARTICLES / Simulation(self.instrument, scenario=self.setup).scenario.rate_per_s[0][1]


def _harsher():
    """Another geometry, and for every alga a background that is a broad copy of it."""
    coastal = Simulation("seawater", scenario="coastal").scenario
    mixture, variation, particles = dict(coastal.mixture), dict(coastal.variation), {}
    for name in ("dunaliella", "cryptomonas", "chaetoceros", "phaeocystis", "thalassiosira"):
        broad = {"diameter_spread": 0.4, "batch_spread": 0.06, "index_sd": 0.015, "aspect_spread": 0.3}
        particles[f"like-{name}"] = coastal.particles[name].model_copy(update=broad)
        mixture[f"like-{name}"], variation[f"like-{name}"] = 5, {"storm": 0.3, "wander": 0.4}
    options = {"mixture": mixture, "variation": variation, "particles": particles}
    optics = {"angles_deg": (60.0,) * 4, "wavelength_nm": 640.0}
    return Site(_instrument("seawater", 20_000, 0.3, False, **optics), "coastal", "karenia", options)


SITES = {
    "coastal": lambda: Site(_instrument("seawater", 20_000, 0.3, False), "coastal", "karenia"),
    "urban-air": lambda: Site(_instrument("aerosol", 500_000, 100, True), "urban-air", "fly-ash"),
    "harsher": _harsher,
}


def _once(path, make):
    done = path.with_name(f"{path.name}.done")
    if not done.exists():
        done.write_text(json.dumps(make()))
    return json.loads(done.read_text())


def cultures(cache, name):
    path = cache / f"{name}-cultures"
    _once(path, lambda: record_data(path, SITES[name]().instrument, CULTURED, seed=1))
    return path


def field_data(cache, name, number, samples=10):
    site, path = SITES[name](), cache / f"{name}-{number}-field-{samples}"
    options = {"scenario": site.setup, "site": number, "seed": number, **site.options}
    _once(path, lambda: record_field(path, site.instrument, samples, site.seconds, **options))
    return path


def water(cache, name, number, index, tag="day", seconds=None, shares=None):
    """A recording from after the field data, and the truth. `shares` sets some kinds' shares of all."""
    site, rng = SITES[name](), np.random.default_rng([number, index])
    path, seconds = cache / f"{name}-{number}-{tag}-{index}.wav", seconds or site.seconds
    laser, flow = np.exp(rng.normal(0, [0.03, 0.04]))
    options = {"scenario": site.setup, "site": number, "seed": int(rng.integers(2**62)), **site.options}
    options |= {"day": FIRST_TEST_DAY + DAYS_APART * index, "laser_power": laser, "flow_speed": flow}

    def make():
        if shares:
            rest = Simulation(site.instrument, **options, per_ml=dict.fromkeys(shares, 0)).per_ml(0)
            everything = sum(rest.values()) / (1 - sum(shares.values()))
            options["per_ml"] = {kind: share * everything for kind, share in shares.items()}
        record(path, site.instrument, seconds, **options)
        return Simulation(site.instrument, **options).per_ml(seconds / 2)

    return path, _once(path, make)
