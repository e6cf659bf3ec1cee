import shutil
from datetime import UTC, datetime

import pytest

from tests.host.export.nodes import CLASSES, set_start
from tests.support.bundles import variant
from tests.support.fleet import SETTINGS
from tests.support.simulated_water import new_node, run_node, water

BLOOM_PER_S = 30


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture(scope="session")
def recorded(tmp_path_factory):
    """Four intervals and an alert, with markup in the names of its site and classes."""
    settings = SETTINGS.replace("[site]", '[site]\nname = "<img src=x> it\'s"')
    node = new_node(tmp_path_factory.mktemp("dashboard") / "north", variant(classes=CLASSES), settings)
    run_node(node, [water(2, rate_per_s=60, seed=1).samples])
    return node


@pytest.fixture
def node(recorded, tmp_path):
    return shutil.copytree(recorded, tmp_path / "north")


@pytest.fixture(scope="session")
def bloom(tmp_path_factory):
    """Six seconds of algae from midnight, and six in which large beads have joined them."""
    settings = "[intervals]\nlength_s = 3\n[storage]\nsample_per_minute = 6000"
    node = new_node(tmp_path_factory.mktemp("dashboard") / "bay", variant(), settings)
    usual = {"rate_per_s": 40, "mixture": {"phaeocystis": 1, "chaetoceros": 1}}
    parts = (
        water(6, **usual, seed=1),
        water(6, **usual, added_per_s={"polystyrene-10um": BLOOM_PER_S}, seed=2),
    )
    run_node(node, [each.samples for each in parts])
    set_start(node, 1, datetime(2026, 6, 1, tzinfo=UTC))
    return node
