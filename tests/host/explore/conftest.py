from datetime import UTC, datetime

import pytest

from edge.contracts.settings import read_settings
from edge.runtime.run import AcquisitionRun
from tests.support.bundles import variant
from tests.support.simulated_water import Replay, new_node, seawater, water

USUAL = {"polystyrene-2um": 1, "dunaliella": 1, "thalassiosira": 1}


@pytest.fixture(scope="package")
def waters():
    """Before a bloom of silica beads, and during it."""
    mixtures = USUAL, USUAL | {"silica-10um": 1}
    return [water(30, rate_per_s=40, mixture=each, seed=seed) for seed, each in enumerate(mixtures)]


@pytest.fixture(scope="package")
def season(tmp_path_factory, waters):
    """A run on each of 1 and 2 June, of three intervals. About half of the particles are in the sample."""
    settings = "[intervals]\nlength_s = 10\n[storage]\nsample_per_minute = 1200"
    node = new_node(tmp_path_factory.mktemp("season") / "north", variant(name="first"), settings)
    for day, each in enumerate(waters, start=1):
        run = AcquisitionRun(node, read_settings(node), Replay(seawater(), [each.samples]))
        run.run(None, datetime(2026, 6, day, tzinfo=UTC))
    return node
