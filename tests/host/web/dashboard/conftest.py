import shutil

import pytest

from tests.host.export.nodes import CLASSES
from tests.support.bundles import variant
from tests.support.fleet import SETTINGS
from tests.support.simulated_water import new_node, run_node, water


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
