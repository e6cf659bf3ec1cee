import numpy as np
import pytest

from edge.contracts.calibration import Calibration
from edge.contracts.errors import PolarpulseError
from edge.contracts.instrument import Flow, load_instrument
from host.calibrate.instrument_file import save_calibration, save_flow
from tests.support.calibrations import table

SETTINGS = """# Rig on the pier, 20 µm nozzle
name = "rig"
sample_rate_hz = 2e5  # measured
channels = ["a", 'b "2"']

[trigger]
pulse_width_s = 0.002
"""
LATER = "\n# As built in March\n[optics]\nanalysers = [0, 90]  # wire grids\n"
OLD, NEW = (Calibration(**table(["a", 'b "2"'], gain * np.eye(2))) for gain in (1, 1.1))


@pytest.fixture
def path(tmp_path):
    (tmp_path / "rig.toml").write_text(SETTINGS, encoding="utf-8")
    return tmp_path / "rig.toml"


def test_settings_and_comments_on_both_sides_survive_an_update(path):
    save_calibration(OLD, path, path)
    path.write_text(path.read_text(encoding="utf-8") + LATER, encoding="utf-8-sig", newline="\r\n")
    save_calibration(NEW, path, path)
    text = path.read_text(encoding="utf-8")
    assert text.startswith(SETTINGS)
    assert LATER in text
    assert load_instrument(path).calibration == NEW


def test_another_file_is_replaced_only_if_nothing_is_lost(path, tmp_path):
    out = tmp_path / "unit.toml"
    save_calibration(OLD, path, out)
    save_calibration(NEW, path, out)
    assert (load_instrument(out).calibration, load_instrument(path).calibration) == (NEW, None)
    out.write_text(SETTINGS + LATER, encoding="utf-8")
    with pytest.raises(PolarpulseError, match="settings of its own"):
        save_calibration(NEW, path, out)
    assert out.read_text(encoding="utf-8") == SETTINGS + LATER
    with pytest.raises(PolarpulseError, match=r"must end in \.toml"):
        save_calibration(NEW, path, tmp_path / "dark.wav")


def test_a_measured_flow_keeps_the_files_unit_and_dilution(path):
    path.write_text(f"{SETTINGS}[flow]\nfocused = true\nm3_per_h = 0.06\ndilution = 5\n", encoding="utf-8")
    assert load_instrument(path).flow.sample_ml_per_min == pytest.approx(200)
    save_flow(Flow(focused=True, ml_per_min=1500), path, path)
    assert "m3_per_h = 0.09\n" in path.read_text(encoding="utf-8")
    assert load_instrument(path).flow.sample_ml_per_min == pytest.approx(300)
