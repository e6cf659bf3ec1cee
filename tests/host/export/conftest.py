import shutil

import pytest

from tests.host.export.nodes import make_bare, make_buoy


@pytest.fixture(scope="session")
def buoy(tmp_path_factory):
    return make_buoy(tmp_path_factory.mktemp("buoy"))


@pytest.fixture(scope="session")
def bare(tmp_path_factory):
    return make_bare(tmp_path_factory.mktemp("bare"))


@pytest.fixture
def own_buoy(buoy, tmp_path):
    """One that a test may change."""
    return shutil.copytree(buoy, tmp_path / "buoy")
