import os

import pytest

from edge.runtime.folder import create_node
from edge.updates.software import install
from tests.support.buoy import Buoy


@pytest.fixture
def buoy(tmp_path, monkeypatch):
    # Flushing would wait for a disk that other tests share.
    monkeypatch.setattr(install, "_flush", lambda _: os.fsync(0))
    monkeypatch.setattr(os, "fsync", lambda _: None)
    create_node(tmp_path / "data/node", "seawater")
    return Buoy(tmp_path / "opt", tmp_path / "data/node")
