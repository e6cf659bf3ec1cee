import numpy as np
import pytest

from edge.acquire.effective_instrument import amend, resolve_instrument
from edge.contracts.calibration import Calibration, transfer_caveat
from edge.contracts.documents import validate
from edge.contracts.errors import PolarpulseError
from edge.contracts.sidecar import Sidecar, read_sidecar, write_sidecar
from tests.support.calibrations import table, with_correction
from tests.support.signals import rig

TABLE = table(["c0", "c1"], [[1, 0.25], [0, 2]])
BEADS = {
    "name": "psl-1um",
    "diameter_um": 1,
    "diameter_spread": 0.03,
    "refractive_index": 1.6,
    "medium_index": 1,
    "aperture_deg": 4,
    "height_spread": 0.1,
}


def test_the_id_follows_the_content_and_not_its_spelling():
    calibration = Calibration(**TABLE)
    # Records name calibrations by this hash, so it must never change.
    assert calibration.id == "3b18db7f6db448f7"
    assert Calibration(**table(["c0", "c1"], [[1.0, 0.25], [0.0, 2.0]], scale=1)).id == calibration.id
    assert Calibration.model_validate_json(calibration.model_dump_json()) == calibration
    assert Calibration(**table(["c0", "c1"], [[1, 0.25], [0, 2]], scale=1.01)).id != calibration.id


def test_channels_are_found_by_name():
    assert Calibration(**TABLE).mixing(["c1", "c0"]).tolist() == [[2, 0], [0.25, 1]]


@pytest.mark.parametrize(
    ("calibration", "message"),
    [
        (TABLE | {"id": "0123456789abcdef"}, "changed since it was named 0123456789abcdef"),
        (TABLE | {"version": 2, "future": 1}, "version 2 is newer"),
        (table(["c0", "c1"], [[1], [1]]), "must each have 2 entries"),
        (table(["c0", "c1"], [[1e9, 0], [0, 1]]), "factor beyond"),
        (table(["c0", "other"], np.eye(2)), "is of channels c0, other, not c0, c1"),
    ],
)
def test_a_wrong_table_is_refused(calibration, message):
    with pytest.raises(PolarpulseError, match=message):
        amend(rig(channels=2), "rig.toml", calibration=calibration)


def test_a_recordings_own_calibration_wins(tmp_path):
    path, instrument = tmp_path / "a.wav", with_correction(rig(channels=2), np.eye(2))
    assert resolve_instrument(instrument, Sidecar(), path).calibration == instrument.calibration
    write_sidecar(path, Sidecar(calibration=TABLE))
    assert resolve_instrument(instrument, read_sidecar(path), path).calibration == Calibration(**TABLE)


def test_what_a_model_is_warned_of():
    def on_scale(response, scale=1):
        return validate(
            Calibration, table(["c0"], [[1]], response=response, scale=scale) | {"beads": BEADS}, ""
        )

    lamp_only = Calibration(**table(["c0"], [[1]]))
    assert transfer_caveat(None, None) is None
    assert transfer_caveat(lamp_only, on_scale(2)) is None
    assert transfer_caveat(on_scale(2), on_scale(2, scale=1.2)) is None
    assert "train it again" in transfer_caveat(None, lamp_only)
    assert "has no calibration" in transfer_caveat(lamp_only, None)
    assert "--match" in transfer_caveat(on_scale(2), on_scale(3))
    assert "psl-1um" in transfer_caveat(on_scale(2), lamp_only)
