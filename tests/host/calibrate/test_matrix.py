"""From darkness and the lamp to an instrument matrix."""

import shutil

import numpy as np
import pytest

from edge.acquire.effective_instrument import amend
from edge.contracts.errors import PolarpulseError
from edge.contracts.instrument import load_instrument
from edge.contracts.optics import analyser_row, stokes_vector
from host.calibrate.captures import guide, state_name
from host.calibrate.procedure import calibrate
from tests.host.calibrate.bench import LINEAR, SIX, capture, take_captures, true_matrix

SEAWATER, AEROSOL = load_instrument("seawater"), load_instrument("aerosol")
POOR = {"gain_error": 0.3, "analyser_error_deg": 4, "analyser_leak": 0.03}


def ideal(instrument):
    return np.array([analyser_row(state) for state in instrument.optics.analysers])


def corrected(outcome, matrix):
    """The calibrated unit's matrix, with each arm brought to the ideal one's overall gain."""
    rows = outcome.calibration.mixing(outcome.instrument.channels) @ matrix
    for arm in outcome.calibration.arms:
        own = np.isin(outcome.instrument.channels, arm.channels)
        rows[own] *= ideal(outcome.instrument)[own, 0].sum() / rows[own, 0].sum()
    return rows


def write(folder, name, volts, frames=1000, file="a.npy"):
    (folder / name).mkdir(exist_ok=True)
    rng = np.random.default_rng([*name.encode(), *file.encode()])
    noise = rng.normal(0, 1e-3, (frames, np.shape(volts)[-1]))
    np.save(folder / name / file, (noise + volts + 0.05) / SEAWATER.units_per_count)


def write_all(folder, matrix, states=SIX):
    write(folder, "dark", np.zeros(len(matrix)))
    for state in states:
        write(folder, state_name(state), 2 * matrix @ stokes_vector(state))
    return folder


@pytest.fixture
def captures(tmp_path):
    return write_all(tmp_path, ideal(SEAWATER))


def refused(folder, instrument=SEAWATER):
    with pytest.raises(PolarpulseError) as error:
        calibrate(folder, instrument)
    return str(error.value)


@pytest.mark.parametrize("hardware", [{}, POOR])
def test_it_finds_the_simulators_matrix_though_the_lamp_changes(tmp_path, hardware):
    take_captures(tmp_path, hardware=hardware, brightness={"lcp": 2.4, "rcp": 2.5, 45.0: 3.3})
    outcome, truth = calibrate(tmp_path, SEAWATER), true_matrix(**hardware)
    (arm,) = outcome.calibration.arms
    np.testing.assert_allclose(arm.matrix, truth / np.exp(np.log(2 * truth[:, 0]).mean()), atol=0.004)
    np.testing.assert_allclose(corrected(outcome, truth), ideal(SEAWATER), atol=0.004)
    assert np.abs(truth - ideal(SEAWATER)).max() > 0.02
    assert arm.condition == pytest.approx(np.linalg.cond(truth / truth[:, :1]), rel=0.02)
    assert 0 < arm.residual < 0.002
    assert arm.dark == pytest.approx([0.032] * 4, abs=0.012)
    assert outcome.calibration.origin == "simulated"


def test_several_angles_with_linear_analysers(tmp_path):
    outcome = calibrate(take_captures(tmp_path, "aerosol", states=LINEAR), AEROSOL)
    assert [len(arm.channels) for arm in outcome.calibration.arms] == [1, 4, 4]
    found = corrected(outcome, true_matrix("aerosol"))
    np.testing.assert_allclose(found[:, :3], ideal(AEROSOL)[:, :3], atol=0.004)
    # A channel stays mostly itself, though the other three could stand in for it.
    assert np.abs(outcome.calibration.mixing(AEROSOL.channels) - np.eye(9)).max() < 0.1


def test_the_lamp_may_reach_one_angle_at_a_time(tmp_path):
    truth = true_matrix("aerosol")
    write(tmp_path, "dark", np.zeros(9))
    for state in LINEAR:
        for angle, volts in ((30, 2), (85, 0.7)):
            lit = volts * np.equal(AEROSOL.optics.angles_deg, angle)
            write(tmp_path, state_name(state), lit * (truth @ stokes_vector(state)), file=f"{angle}.npy")
    found = corrected(calibrate(tmp_path, AEROSOL), truth)
    np.testing.assert_allclose(found[:, :3], ideal(AEROSOL)[:, :3], atol=0.002)


@pytest.mark.parametrize(
    "analysers", [[0, 90], [0, 60, 120], ["none", 0, 45, "rcp"], [0, 90, 45, 135, "lcp", "rcp"]]
)
def test_other_analysers_and_states(tmp_path, analysers):
    changes = {"channels": [f"c{k}" for k in range(len(analysers))], "optics": {"analysers": analysers}}
    instrument = amend(SEAWATER, "test", **changes)
    truth = ideal(instrument) * np.linspace(0.5, 2, len(analysers))[:, None]
    write_all(tmp_path, truth, (-20.0, 10.0, 60.0, 100.0, "none", "lcp", "rcp"))
    np.testing.assert_allclose(
        corrected(calibrate(tmp_path, instrument), truth), ideal(instrument), atol=0.002
    )


@pytest.mark.parametrize("polarity", ["negative", "auto"])
def test_detectors_that_swing_negative(tmp_path, polarity):
    outcome = calibrate(
        write_all(tmp_path, -true_matrix()), amend(SEAWATER, "", trigger={"polarity": polarity})
    )
    np.testing.assert_allclose(corrected(outcome, true_matrix()), ideal(SEAWATER), atol=0.002)


def test_the_guide_asks_for_no_more_than_is_needed(tmp_path):
    linear = ["dark", "linear-0", "linear-45", "linear-90", "linear-135"]
    assert guide(AEROSOL, tmp_path)[0] == [*linear, "linear-20", "linear-110"]
    assert guide(SEAWATER, tmp_path)[0] == [*linear, "lcp", "rcp"]
    with pytest.raises(PolarpulseError, match="analysers"):
        guide(amend(SEAWATER, "", optics={}), tmp_path)


@pytest.mark.parametrize(
    ("removed", "message"),
    [
        (["dark"], "has no dark/"),
        (["rcp"], "add rcp"),
        (["linear-0", "linear-45"], "add linear-0, linear-45"),
    ],
)
def test_too_few_captures(captures, removed, message):
    for name in removed:
        shutil.rmtree(captures / name)
    assert message in refused(captures)


def test_linear_analysers_need_spare_states_to_show_a_wrong_angle(tmp_path):
    assert "add linear-20, linear-110" in refused(write_all(tmp_path, ideal(AEROSOL), LINEAR[:4]), AEROSOL)
    write(write_all(tmp_path, ideal(AEROSOL), LINEAR), "linear-45", 2 * ideal(AEROSOL) @ stokes_vector(51))
    assert "check the polariser's angles" in refused(tmp_path, AEROSOL)


def test_states_too_close_together_are_too_few(tmp_path):
    assert "too few states" in refused(
        write_all(tmp_path, ideal(SEAWATER), (0.0, 2.0, 4.0, 6.0, "lcp", "rcp"))
    )


@pytest.mark.parametrize(("one", "other"), [("lcp", "rcp"), ("linear-45", "linear-135"), ("linear-0", "rcp")])
def test_swapped_states(tmp_path, one, other):
    write_all(tmp_path, true_matrix(**POOR))
    for old, new in ((one, "spare"), (other, one), ("spare", other)):
        (tmp_path / old).rename(tmp_path / new)
    message = refused(tmp_path)
    assert f"reads like {one}, not {other}" in message or f"reads like {other}, not {one}" in message


@pytest.mark.parametrize(
    ("name", "volts", "message"),
    [
        ("linear-90", [2, 1, 1, 1], "linear-90/a.npy: mislabelled: it reads like linear-0"),
        ("lcp", [1, 1, 1, 1], "lcp/a.npy: mislabelled: it reads like unpolarised"),
        ("lcp", [0.01, 0.01, 0.02, 0], "lcp/a.npy: too dim"),
        ("lcp", np.outer(np.linspace(1, 1.05, 1000), [1, 1, 2, 0]), "lcp/a.npy: unsteady: channel 'lcp'"),
        ("dark", np.outer(np.linspace(0, 0.1, 1000), [0, 1, 0, 0]), "dark/a.npy: unsteady: channel 'p45'"),
        ("dark", [0.3] * 4, "has less light than in"),
        ("lcp", [1.3, 1, 1.95, 0.05], "the residual is"),
        ("linear-45", 2 * ideal(SEAWATER) @ stokes_vector(55), "check the polariser's angles"),
        ("lcp", [1, 1, np.nan, 0], "NaN"),
        ("diagonal", [1, 2, 1, 1], "diagonal: its name says nothing"),
    ],
)
def test_a_bad_capture_is_refused_with_the_reason(captures, name, volts, message):
    write(captures, name, volts)
    assert message in refused(captures)


def test_a_poor_wave_plate_is_refused(captures):
    write(captures, "lcp", [1.4, 1, 1.92, 0.08])
    write(captures, "rcp", [0.6, 1, 0.08, 1.92])
    assert "as good as a perfect one" in refused(captures)


def test_a_clipped_capture(tmp_path):
    capture(take_captures(tmp_path), "lcp", lamp_v=6, lamp_polarisation="lcp")
    assert "lcp/capture.wav: channel 'lcp' is clipped in 100.0%" in refused(tmp_path)


def test_a_short_or_cut_capture(captures):
    write(captures, "lcp", [1, 1, 2, 0], frames=100)
    assert "has 100 frames" in refused(captures)
    for number, path in enumerate(captures.glob("*/a.npy")):
        np.save(path, np.full((3, 100, 4), float(number)))
    assert "holds segmented pulses" in refused(captures)


def test_a_dead_channel(tmp_path):
    assert "'p45' sees no light" in refused(write_all(tmp_path, ideal(SEAWATER) * [[1], [0], [1], [1]]))


def test_analysers_that_are_nearly_alike(tmp_path):
    instrument = amend(SEAWATER, "", optics={"analysers": [0, 6, "lcp", "rcp"]})
    matrix = np.array([analyser_row(state) for state in (2.5, 3.5, "lcp", "rcp")])
    assert "hardly tell some states apart" in refused(write_all(tmp_path, matrix), instrument)
