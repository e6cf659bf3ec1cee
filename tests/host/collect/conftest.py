import shutil

import pytest

from edge.links import service
from edge.links.mqtt import link as mqtt
from host.collect import collector
from tests.support.fleet import make_buoy, moored
from tests.support.mosquitto import Mosquitto


@pytest.fixture(scope="session")
def template_buoy(tmp_path_factory):
    return make_buoy(tmp_path_factory.mktemp("buoy") / "north")


@pytest.fixture
def buoy(template_buoy, tmp_path):
    return shutil.copytree(template_buoy, tmp_path / "north")


@pytest.fixture
def store(tmp_path):
    return tmp_path / "store"


@pytest.fixture
def broker(tmp_path, monkeypatch):
    """With a host that is admitted to it, and links and collectors that do not dawdle."""
    with Mosquitto(tmp_path / "broker") as broker:
        monkeypatch.setenv("POLARPULSE_CONFIG", str(broker.admit(tmp_path / "config", "shore")))
        monkeypatch.setattr(mqtt, "RECEIPT_S", 0)
        monkeypatch.setattr(service, "POLL_S", 0.1)
        monkeypatch.setattr(collector, "QUIET_S", 0.1)
        yield broker


@pytest.fixture
def north(template_buoy, broker, tmp_path):
    return moored(template_buoy, tmp_path / "north", broker)
