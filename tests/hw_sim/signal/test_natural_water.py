import numpy as np
import pandas as pd
import pytest

from edge.contracts.errors import PolarpulseError
from edge.contracts.instrument import Flow, load_instrument
from hw_sim.optics.geometry import KNOT_SHARES
from hw_sim.signal.arrivals import ParticlePool
from hw_sim.signal.recording import count_cells
from hw_sim.signal.weather import Variation, Weather
from hw_sim.testing import Simulation
from tests.support.commands import refusal, run_json

SLOW = load_instrument("seawater").model_copy(update={"sample_rate_hz": 5000})
YEAR = np.arange(0, 365, 0.11)


def shares_over_a_year(instrument, setup):
    days = [Simulation(instrument, scenario=setup, day=day) for day in range(0, 365, 7)]
    table = pd.DataFrame([each.per_ml(0) for each in days])
    return table.div(table.sum(axis=1), axis=0), list(days[0].scenario.counted)


@pytest.mark.parametrize(("instrument", "setup"), [("seawater", "coastal"), ("aerosol", "urban-air")])
def test_it_is_mostly_background_whose_make_up_drifts(instrument, setup):
    shares, counted = shares_over_a_year(instrument, setup)
    background = shares.drop(columns=counted)
    assert 0.8 < background.sum(axis=1).median() < 0.95
    assert (background.max() > 2 * background.min()).all()
    assert (shares[counted] == 0).any().all()


def test_storms_bring_more_and_larger_particles_and_depend_only_on_the_site():
    weather, silt = Weather(3), Variation(storm=1.5, wander=0.3)
    storm, factor = weather.storm(YEAR), weather.number_factor("silt", silt, YEAR)
    assert 0.03 < (storm > 0.5).mean() < 0.3
    assert np.median(factor[storm > 0.7]) > 3 * np.median(factor[storm < 0.1])
    sizes = np.array([weather.size_sigmas("silt", silt, day) for day in YEAR])
    assert sizes[storm > 0.7].mean() > sizes[storm < 0.1].mean() + 0.5
    assert (Weather(3).number_factor("silt", silt, YEAR) == factor).all()
    assert (Weather(4).storm(YEAR) != storm).any()


def test_a_kind_is_absent_for_its_share_of_the_time():
    factor = Weather(1).number_factor("alga", Variation(wander=1, wander_days=0.5, absent=0.3), YEAR)
    assert (factor == 0).mean() == pytest.approx(0.3, abs=0.05)


@pytest.mark.parametrize(("flow", "per_s"), [(None, 20), (Flow(focused=True, ml_per_min=0.6), 40)])
def test_a_concentration_sets_the_rate_through_the_flow(flow, per_s):
    beads = {"polystyrene-2um": 4000}
    instrument = SLOW.model_copy(update={"flow": flow})
    simulation = Simulation(instrument, mixture={"polystyrene-2um": 1}, per_ml=beads)
    simulation.light(simulation.frames_in(40))
    assert len(simulation.take_truth()) == pytest.approx(40 * per_s, rel=0.1)
    assert simulation.per_ml(3) == pytest.approx(beads)


@pytest.mark.parametrize("key", ["per_ml", "variation", "counted"])
def test_a_kind_that_does_not_exist_is_refused(key):
    value = {"per_ml": {"kraken": 1}, "variation": {"kraken": {}}, "counted": ["kraken"]}[key]
    with pytest.raises(PolarpulseError, match="no particle is called 'kraken'"):
        Simulation(SLOW, **{key: value})


def test_weathered_plastic_has_the_measured_spread_of_polarisation():
    ideal = dict.fromkeys(["gain_error", "analyser_error_deg", "analyser_leak"], 0)
    simulation = Simulation("seawater", scenario="coastal", hardware=ideal)
    kind = simulation.scenario.particles["weathered-plastic"]
    knots = ParticlePool(kind, simulation.rig, np.random.default_rng(0)).take(3000).knots
    stokes = np.einsum("pkc,k->pc", knots, KNOT_SHARES) @ np.linalg.inv(simulation.rig.matrix).T
    quv = stokes[:, 1:] / stokes[:, :1]
    assert np.diff(np.quantile(quv, [0.16, 0.84], axis=0), axis=0)[0] / 2 == pytest.approx(
        [0.11, 0.13, 0.22], abs=0.025
    )
    assert 0.44 <= np.median(np.linalg.norm(quv, axis=1)) <= 0.5


def test_a_microscope_count_is_unbiased_and_off_by_about_a_fifth():
    rng = np.random.default_rng(0)
    counts = [np.divide(*count_cells(500, 10_000, rng)) for _ in range(2000)]
    assert np.mean(counts) == pytest.approx(500, rel=0.015)
    assert np.std(counts) / 500 == pytest.approx(0.19, abs=0.02)
    assert count_cells(0, 10_000, rng) == (0, 0.3)


def test_field_data_is_a_recording_a_week_with_its_counts(tmp_path):
    options = ["--samples", 2, "--seconds", 0.5, "--mixture", "polystyrene-2um"]
    assert run_json("hw-sim", "record", tmp_path / "field", *options)["particles"] > 20
    counts = pd.read_csv(tmp_path / "field/counts.csv")
    assert counts["recording"].tolist() == ["week-01.wav", "week-02.wav"]
    assert (counts["cells"] / counts["volume_ml"]).between(5000, 15_000).all()
    assert "is not empty" in refusal("hw-sim", "record", tmp_path / "field", *options)
    assert "not both" in refusal("hw-sim", "record", tmp_path / "other", *options, "--per-class", 5)
