import numpy as np
import pytest

from edge.contracts.instrument import load_instrument
from edge.pulses.stokes import StokesSolver
from tests.support.signals import rig


def test_four_analysers_give_the_whole_stokes_vector():
    i, q, u, v = 2, 0.3, -0.4, 0.5
    areas = np.float32([[1 + q, 1 + u, 1 - v, 1 + v], [0, 0, 0, 0]]) * i / 2
    columns = StokesSolver(load_instrument("seawater"))(areas)
    assert {name: values[0] for name, values in columns.items()} == pytest.approx(
        {"i": i, "q": q, "u": u, "v": v, "dop": 0.5**0.5}, abs=1e-6
    )
    assert np.isnan(columns["dop"][1])


def test_linear_analysers_give_no_v_and_each_angle_its_own_columns():
    columns = StokesSolver(load_instrument("aerosol"))(np.float32([[9, 0.8, 0.2, 0.5, 0.5, 1, 1, 2, 0]]))
    assert [columns[name][0] for name in ("q", "dop", "i_85", "u_85")] == pytest.approx([0.6, 0.6, 2, 1])
    assert np.isnan(columns["v"][0])


def test_unknown_analysers_give_nothing():
    assert StokesSolver(rig(channels=4))(np.ones((1, 4), np.float32)) == {}
