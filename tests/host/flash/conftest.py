import pytest

from edge.runtime.folder import create_node
from edge.updates.install import install_model
from tests.host.flash import small_wheels, stock
from tests.host.flash.laptop import BROKER_PASSWORD, WIFI_PASSPHRASE, Laptop
from tests.support.bundles import variant


@pytest.fixture(scope="session")
def supplies(tmp_path_factory):
    folder = tmp_path_factory.mktemp("supplies")
    small_wheels.wheelhouse(folder / "wheels")
    stock.tool("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-C", "Åse's laptop", "-f", folder / "key")
    return folder


@pytest.fixture
def laptop(tmp_path, supplies, monkeypatch):
    monkeypatch.setenv("POLARPULSE_WIFI_PASSPHRASE", WIFI_PASSPHRASE)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    create_node(tmp_path / "north", "seawater")
    (tmp_path / "north/secrets.toml").write_text(f'mqtt_password = "{BROKER_PASSWORD}"\n')
    return Laptop(tmp_path / "north", supplies / "wheels", supplies / "key.pub")


@pytest.fixture
def model(laptop):
    bundle = variant()
    install_model(laptop.node, bundle)
    return bundle


@pytest.fixture
def card(tmp_path):
    return stock.boot_partition("bookworm", tmp_path / "board/boot/firmware")
