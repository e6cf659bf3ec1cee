"""Beads against Mie theory, the scale between units, and spheres one by one."""

import shutil
from contextlib import closing

import miepython
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import soundfile

from edge.acquire.effective_instrument import amend
from edge.acquire.recording import open_recording
from edge.contracts.errors import PolarpulseError
from edge.contracts.instrument import load_instrument
from host.calibrate.captures import parse_bead
from host.calibrate.mie import MieModel
from host.calibrate.plot import plot_beads
from host.calibrate.procedure import calibrate
from host.calibrate.spheres import SphereGrid, sphere_tables
from hw_sim.testing import record, truth_path
from tests.host.calibrate.bench import LINEAR, SETUPS, take_beads, take_captures, true_matrix

AEROSOL, OPTICS = load_instrument("aerosol"), SETUPS["aerosol"].optics


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    folder = take_captures(tmp_path_factory.mktemp("first"), "aerosol", 0, LINEAR)
    take_beads(folder, "aerosol", 0, 400)
    return calibrate(folder, AEROSOL, **OPTICS)


@pytest.fixture
def lamp_only(first, tmp_path):
    return shutil.copytree(first.path, tmp_path / "captures", ignore=shutil.ignore_patterns("psl-*"))


def test_theory_is_mies(first):
    """The larger sphere is exactly five wavelengths across."""
    found = MieModel(first.instrument, 1.33, 0.01).stokes(np.array([1.6]), np.array([0.3, 2.0]), [30, 120])[0]
    wavenumber = 2 * np.pi * 1.33 / 0.532
    for stokes, diameter_um in zip(found, (0.3, 2.0), strict=True):
        cosines = np.cos(np.radians([30, 120]))
        s1, s2 = miepython.S1_S2(1.6 / 1.33, wavenumber * diameter_um / 2, cosines, norm="wiscombe")
        across, within, product = abs(s1) ** 2, abs(s2) ** 2, s1 * s2.conj()
        expected = np.array([(within + across) / 2, (within - across) / 2, product.real, abs(product.imag)])
        stokes[:, 3] = abs(stokes[:, 3])
        np.testing.assert_allclose(stokes, expected.T / wavenumber**2, rtol=1e-3)


def test_bead_names():
    assert parse_bead("polystyrene-2um").index_at(589) == pytest.approx(1.59, abs=0.003)
    assert parse_bead("pmma-2um").index_at(589) == pytest.approx(1.49, abs=0.003)
    bead = parse_bead("n1.68-700nm-cv1.5")
    assert (bead.index_at(520), bead.diameter_um, bead.spread) == (1.68, 0.7, 0.015)
    assert not any(map(parse_bead, ["glass-2um", "psl-0um", "psl-2um-cv0", "psl-2"]))


def test_beads_agree_and_their_lot_is_found(first):
    first.require_agreement()
    (check,) = first.checks
    assert list(check.polarisation) == ["q", "u", "q_85", "u_85"]
    assert all(abs(measured - mie) < 0.04 for measured, mie, _ in check.polarisation.values())
    assert check.lot == pytest.approx((1.0, 0.02, 1.595), abs=0.008)
    assert [arm.scale for arm in first.calibration.arms] == [1, 1, 1]


def test_beads_put_a_second_unit_on_the_first_ones_scale(first, tmp_path):
    hardware = {"gain_error": 0.15}
    take_captures(tmp_path, "aerosol", 1, LINEAR, hardware=hardware)
    take_beads(tmp_path, "aerosol", 1, 400, hardware=hardware, laser_power=0.6)
    second = calibrate(tmp_path, AEROSOL, match=first.instrument).calibration
    found = second.mixing(AEROSOL.channels) @ (0.6 * true_matrix("aerosol", 1, **hardware))
    expected = first.calibration.mixing(AEROSOL.channels) @ true_matrix("aerosol", 0)
    np.testing.assert_allclose(found[:, 0], expected[:, 0], rtol=0.03)


def test_beads_alone_follow_a_fading_laser(first, tmp_path):
    take_beads(tmp_path, "aerosol", 0, 400, laser_power=0.8)
    later = calibrate(tmp_path, first.instrument)
    for arm, before in zip(later.calibration.arms, first.calibration.arms, strict=True):
        assert (arm.correction, arm.response) == (before.correction, before.response)
        assert arm.scale == pytest.approx(1.25, rel=0.01)
    assert calibrate(tmp_path, later.instrument).calibration == later.calibration


@pytest.mark.parametrize(
    ("name", "optics"), [("psl-1.2um", {}), ("silica-1um", {}), (None, {"medium_index": 1.33})]
)
def test_wrong_beads_or_optics_disagree(lamp_only, name, optics):
    take_beads(lamp_only, "aerosol", 0, 200, name=name)
    with pytest.raises(PolarpulseError, match="but Mie theory gives"):
        calibrate(lamp_only, AEROSOL, **OPTICS | optics).require_agreement()


@pytest.mark.parametrize(
    ("count", "beads", "optics", "message"),
    [
        (50, {}, OPTICS, "clean pulses of single beads"),
        (200, {"laser_power": 15}, OPTICS, "are clipped"),
        (50, {}, {}, "give --medium-index"),
        (50, {"name": "psl-1000um"}, OPTICS, "diameters must lie"),
        (50, {"name": "n1-1um"}, OPTICS, "next to nothing"),
    ],
)
def test_unusable_beads(lamp_only, count, beads, optics, message):
    take_beads(lamp_only, "aerosol", 0, count, **beads)
    with pytest.raises(PolarpulseError, match=message):
        calibrate(lamp_only, AEROSOL, **optics)


def test_an_angle_that_sees_no_beads(first, tmp_path):
    path = take_beads(tmp_path, "aerosol", 0, 200)
    samples, rate_hz = soundfile.read(path, dtype="int16")
    samples[:, 5:] = 200
    soundfile.write(path, samples, rate_hz)
    with pytest.raises(PolarpulseError, match="at 85 degrees see no light"):
        calibrate(tmp_path, first.instrument)


def test_a_scale_is_never_lost_or_borrowed_by_mistake(first, lamp_only):
    other_laser = AEROSOL.optics.model_copy(update={"wavelength_nm": 633})
    for instrument, match, message in (
        (first.instrument, None, "has no psl-1um/.*remove"),
        (AEROSOL, first.instrument, "has no psl-1um/.*leave out --match"),
        (AEROSOL, AEROSOL, "no scale to match"),
        (AEROSOL, amend(first.instrument, "", optics=other_laser), "cannot share the scale"),
    ):
        with pytest.raises(PolarpulseError, match=message):
            calibrate(lamp_only, instrument, match=match)


def test_mie_theory_needs_all_the_optics(first):
    with pytest.raises(PolarpulseError, match=r"optics\.wavelength_nm, optics\.incident"):
        MieModel(amend(first.instrument, "", optics={}), 1, 4)


def test_the_plot(first, lamp_only, tmp_path):
    plot_beads(first, tmp_path / "beads.svg")
    drawn = (tmp_path / "beads.svg").read_text()
    assert all(words in drawn for words in ("origin: simulated", "psl-1um agrees", "u_85"))
    with pytest.raises(PolarpulseError, match="must end in"):
        plot_beads(first, tmp_path / "beads.txt")
    with pytest.raises(PolarpulseError, match="no beads to plot"):
        plot_beads(calibrate(lamp_only, AEROSOL), tmp_path / "beads.png")


@pytest.fixture(scope="module")
def grid(first):
    return SphereGrid(first.instrument, "test", (0.4, 1.5))


def sized(path, instrument, grid):
    with closing(open_recording(path, instrument)) as source:
        found = pa.concat_tables(sphere_tables(source, grid)).to_pandas()
    truth = pd.read_csv(truth_path(path))
    return pd.merge_asof(found, truth, on="time_s", direction="nearest", suffixes=("", "_true"))


def droplets(folder, instrument, count, **properties):
    droplet = {"diameter_spread": 0.15, "index": 1.5, "index_sd": 0.02} | properties
    return take_beads(folder, instrument, 0, count, kind="droplet", particles={"droplet": droplet})


@pytest.mark.slow
def test_three_angles_fix_a_droplets_size_and_index(first, grid, tmp_path):
    found = sized(droplets(tmp_path, "aerosol", 150, diameter_um=0.8), first.instrument, grid)
    assert (found.fit == "unique").mean() > 0.9
    assert (found.diameter_um / found.diameter_um_true - 1).abs().quantile(0.9) < 0.02
    assert (found["index"] - found.index_true).abs().quantile(0.9) < 0.02
    assert found.diameter_um_true.between(found.diameter_low_um, found.diameter_high_um).mean() > 0.85


@pytest.fixture(scope="module")
def one_angle(tmp_path_factory):
    folder = take_captures(tmp_path_factory.mktemp("captures"), unit=0)
    take_beads(folder, "seawater", 0, 130)
    instrument = calibrate(folder, load_instrument("seawater"), **SETUPS["seawater"].optics).instrument
    return instrument, SphereGrid(instrument, "test", (1, 8))


@pytest.mark.slow
def test_one_angle_is_ambiguous_and_its_ranges_say_so(one_angle, tmp_path):
    path = droplets(tmp_path, "seawater", 130, diameter_um=3)
    found = sized(path, *one_angle).dropna(subset="diameter_um")
    assert len(found) > 100
    assert (found.fit == "ambiguous").mean() > 0.5
    assert found.diameter_um_true.between(found.diameter_low_um, found.diameter_high_um).mean() > 0.8
    assert found.index_true.between(found.index_low, found.index_high).mean() > 0.8


def assert_no_false_size(found):
    error = (found.diameter_um / found.diameter_um_true - 1).abs()
    misses = (found.diameter_um_true < found.diameter_low_um) | (
        found.diameter_um_true > found.diameter_high_um
    )
    assert ((found.fit == "unique") & (error > 0.1)).mean() <= 0.02
    assert misses.mean() <= 0.1


@pytest.mark.parametrize(
    "particle",
    [
        {"diameter_um": 15, "index": 1.385, "index_sd": 0.005, "aspect_ratio": 0.6, "depolarisation": 0.1},
        {"diameter_um": 15},
        {"diameter_um": 4, "index": 1.0, "index_sd": 0},
    ],
    ids=["cell", "large sphere", "bubble"],
)
def test_what_is_no_sphere_in_range_gets_no_false_size_at_one_angle(one_angle, tmp_path, particle):
    assert_no_false_size(sized(droplets(tmp_path, "seawater", 60, **particle), *one_angle))


@pytest.mark.parametrize("kind", ["arizona-dust", "sodium-sulphate"])
def test_grains_get_no_false_size_at_three_angles(first, grid, tmp_path, kind):
    assert_no_false_size(sized(take_beads(tmp_path, "aerosol", 0, 100, kind=kind), first.instrument, grid))


def test_soot_and_clipped_pulses_get_no_size(first, grid, tmp_path):
    soot = sized(take_beads(tmp_path, "aerosol", 0, 60, kind="carbon-sphere"), first.instrument, grid)
    clipped = sized(take_beads(tmp_path, "aerosol", 0, 60, laser_power=30), first.instrument, grid)
    assert (set(soot.fit), set(clipped.fit)) == ({"poor"}, {"spoilt"})
    assert soot.diameter_um.isna().all()
    assert clipped.diameter_um.isna().all()


def test_what_sizing_refuses(first, grid, tmp_path):
    for instrument, ranges, message in (
        (AEROSOL, {}, "needs a calibration with beads"),
        (first.instrument, {"diameters_um": (2, 1)}, "LOW HIGH"),
        (first.instrument, {"diameters_um": (1, 1e6)}, "diameters must lie"),
        (first.instrument, {"indices": (1, 1)}, "next to nothing"),
    ):
        with pytest.raises(PolarpulseError, match=message):
            SphereGrid(instrument, "test", **ranges)
    path = tmp_path / "empty.wav"
    record(path, "aerosol", 0.01, rate_per_s=0)
    with pytest.raises(PolarpulseError, match="has no pulses"):
        sized(path, first.instrument, grid)
    path.with_suffix(".json").write_text('{"unit": "pA"}')
    with pytest.raises(PolarpulseError, match="its unit is 'pA'"):
        sized(path, first.instrument, grid)
