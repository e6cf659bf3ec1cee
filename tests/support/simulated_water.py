"""Simulated water through a real node, in this process, with the truth in particles per millilitre."""

from collections import Counter
from dataclasses import dataclass

import numpy as np

from edge.acquire.source import Gap
from edge.contracts.errors import PolarpulseError
from edge.contracts.instrument import Flow, load_instrument
from edge.contracts.settings import read_settings
from edge.records.reader import Records
from edge.runtime.folder import create_node
from edge.runtime.run import AcquisitionRun
from edge.updates.install import install_model
from host.store.filters import RecordFilter
from host.store.intervals import IntervalStore
from hw_sim.testing import Simulation

# 0.01 microlitres in a pulse's 2 ms, within one radius of the beam's axis. No signal depends on it.
BEAM_ML_PER_S = 0.005
# An eighth of the instrument's rate: as many particles for far less work, and the same filtered noise.
RATE_HZ = 24_000

# Natural water: mostly particles that no model knows, of every size down to the threshold, and three algae.
HARBOUR = {
    "mixture": {"flocs": 45, "silt": 25, "debris": 15, "dunaliella": 5, "thalassiosira": 5, "chaetoceros": 5},
    "particles": {
        "flocs": {"diameter_um": 7, "diameter_spread": 0.5, "index": 1.39, "index_sd": 0.02}
        | {"aspect_ratio": 1.6, "aspect_spread": 0.35, "depolarisation": 0.3},
        "silt": {"diameter_um": 4, "diameter_spread": 0.5, "index": 1.55, "birefringence": 0.012}
        | {"aspect_ratio": 0.7, "aspect_spread": 0.4, "depolarisation": 0.3},
        # An alga with no culture, which mostly passes for those that have one.
        "karenia": {"diameter_um": 15, "diameter_spread": 0.15, "index": 1.39, "absorption": 0.002}
        | {"aspect_ratio": 0.65, "depolarisation": 0.12}
        | {"granules": {"index": 1.47, "diameter_um": 0.5, "volume_share": 0.05}},
    },
}


def seawater(stream_radii=1.0, rate_hz=RATE_HZ):
    """`stream_radii` None is a flow with no walls."""
    flow = Flow(focused=False, ml_per_min=60 * BEAM_ML_PER_S, uncertainty=0, stream_radii=stream_radii)
    changes = {"sample_rate_hz": rate_hz, "flow": flow, "clip_counts": (-32768, 32767)}
    return load_instrument("seawater").model_copy(update=changes)


class Replay:
    """A source of these items."""

    origin, name, segmented, frames = "simulated", "test", False, None

    def __init__(self, instrument, items, live=False):
        self.instrument, self._items, self.live = instrument, items, live

    def items(self, wait_s):
        return iter(self._items)

    def health(self):
        return {}


@dataclass
class Water:
    samples: np.ndarray
    # By class, and as "total": what passed, over the volume that it passed in.
    per_ml: dict


def water(seconds, radii=1.0, rate_hz=RATE_HZ, **scenario):
    """Particles pass up to `radii` to either side of the beam."""
    simulation = Simulation(seawater(rate_hz=rate_hz), hardware={"off_centre_radii": radii}, **scenario)
    samples = simulation.samples(round(seconds * rate_hz))
    counts = Counter(simulation.take_truth()["class"].tolist())
    counts["total"] = counts.total()
    return Water(samples, {name: count / (BEAM_ML_PER_S * radii * seconds) for name, count in counts.items()})


def with_gaps(samples, kept, lost):
    for start in range(0, len(samples), kept + lost):
        yield samples[start : start + kept]
        yield Gap(lost)


def new_node(folder, model=None, settings="", instrument="seawater"):
    create_node(folder, instrument)
    (folder / "node.toml").write_text(settings)
    if model:
        install_model(folder, model)
    return folder


def run_node(node, items, instrument=None, live=False):
    """The intervals of one run over these items."""
    run = AcquisitionRun(node, read_settings(node), Replay(instrument or seawater(), items, live)).run().run
    return intervals_of(node, run=run)


def intervals_of(node, start=None, end=None, period=None, run=None):
    with Records(node) as records:
        store = IntervalStore(records)
        intervals = list(store.intervals(RecordFilter(start, end, run), period))
    if store.damaged:
        raise PolarpulseError(next(iter(store.damaged)))
    return intervals
