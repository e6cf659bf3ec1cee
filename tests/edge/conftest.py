import numpy as np
import pytest

from edge.runtime.folder import create_node
from tests.support.signals import seawater_counts


@pytest.fixture
def node(tmp_path):
    create_node(tmp_path / "node", "seawater")
    return tmp_path / "node"


@pytest.fixture
def water(tmp_path):
    """Two seconds of seawater with 100 pulses."""
    np.save(tmp_path / "water.npy", seawater_counts(100))
    return tmp_path / "water.npy"
