import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from edge.contracts.errors import PolarpulseError
from edge.contracts.instrument import Instrument, TriggerSettings, load_instrument
from edge.contracts.optics import analyser_row, stokes_vector
from hw_sim.signal import simulation as simulation_module
from hw_sim.testing import Simulation
from tests.benchmarks.simulator import plp_ave_accuracy

STEADY = {"drift_v": 0, "hum_v": 0}
SILENT = STEADY | {"noise_v_per_root_hz": 0, "photoelectron_v_s": 0, "dark_v": 0, "stray_light_v": 0}
IDEAL = {"gain_error": 0, "analyser_error_deg": 0, "analyser_leak": 0}
BEADS = {"polystyrene-10um": 1}


def seawater(**changes):
    return load_instrument("seawater").model_copy(update=changes)


def run(instrument, seconds, **options):
    simulation = Simulation(instrument, **options)
    return simulation.light(simulation.frames_in(seconds)), simulation.take_truth()


@settings(max_examples=10)
@given(st.lists(st.integers(0, 15_000), min_size=1, max_size=6))
def test_the_stream_does_not_depend_on_how_it_is_cut(cuts):
    options = {"seed": 3, "mixture": {"arizona-dust": 1, "psl-1um": 1}, "hardware": {"integrator_s": 1e-4}}
    whole, pieces = Simulation("aerosol", **options), Simulation("aerosol", **options)
    samples, truth = zip(*((pieces.samples(frames), pieces.take_truth()) for frames in cuts), strict=True)
    np.testing.assert_array_equal(np.concatenate(samples), whole.samples(sum(cuts)))
    np.testing.assert_array_equal(np.concatenate(truth), whole.take_truth())


def test_the_seed_picks_the_particles_whatever_the_sample_rate():
    fast, slow = (run(seawater(sample_rate_hz=hz), 1, mixture=BEADS)[1] for hz in (200_000, 5_000))
    np.testing.assert_array_equal(fast[["time_s", "diameter_um"]], slow[["time_s", "diameter_um"]])
    assert not np.isin(run("seawater", 1, mixture=BEADS, seed=1)[1]["diameter_um"], fast["diameter_um"]).any()


@pytest.mark.parametrize(
    ("name", "rate_per_s", "width_s"), [("seawater", 100, 2e-3), ("aerosol", 4000, 50e-6)]
)
def test_the_truth_describes_the_pulses(name, rate_per_s, width_s):
    volts, truth = run(name, 300 / rate_per_s, rate_per_s=rate_per_s, evenly_spaced=True, hardware=SILENT)
    instrument = load_instrument(name)
    pulses = volts[:, : len(instrument.trigger_channels)].sum(axis=1).reshape(300, -1)
    times_s = np.arange(pulses.size).reshape(300, -1) / instrument.sample_rate_hz
    centres_s = np.average(times_s, axis=1, weights=pulses)
    sigmas_s = np.sqrt(np.average((times_s - centres_s[:, None]) ** 2, axis=1, weights=pulses))
    np.testing.assert_allclose(truth["time_s"], centres_s, atol=0.02 * width_s)
    np.testing.assert_allclose(truth["width_s"], 6 * sigmas_s, rtol=0.04)
    np.testing.assert_allclose(truth["height_v"], pulses.max(axis=1), rtol=0.01)
    assert np.median(truth["width_s"]) == pytest.approx(width_s, rel=0.1)
    assert len(set(truth["class"])) == {"seawater": 8, "aerosol": 6}[name]


@pytest.mark.parametrize("rate_hz", [5_000, 200_000])
def test_heights_in_sigmas_use_the_noise_of_a_blank(rate_hz):
    instrument = seawater(sample_rate_hz=rate_hz)
    blank, nothing = run(instrument, 50_000 / rate_hz, rate_per_s=0, hardware=STEADY)
    _, truth = run(instrument, 0.2, mixture=BEADS)
    assert len(nothing) == 0
    np.testing.assert_allclose(truth["height_v"] / truth["peak_sigma"], blank.sum(axis=1).std(), rtol=0.02)
    assert blank.sum(axis=1).std() == pytest.approx(1.03e-3 * (rate_hz / 200_000) ** 0.5, rel=0.03)
    assert ((blank > 0.02) & (blank < 0.05)).all()


def test_shot_noise_grows_with_the_light():
    volts, _ = run("seawater", 0.2, rate_per_s=0, lamp_v=2, hardware=SILENT | {"photoelectron_v_s": 1e-10})
    np.testing.assert_allclose(volts.var(axis=0) / volts.mean(axis=0), 1e-10 * 200_000, rtol=0.03)


def test_the_baseline_drifts_smoothly_and_hums_at_the_mains_frequency():
    instrument = seawater(sample_rate_hz=2000)
    drift, _ = run(instrument, 60, rate_per_s=0, hardware=SILENT | {"drift_v": 0.002})
    assert 5e-4 < np.ptp(drift, axis=0).mean() < 1e-2
    assert np.abs(np.diff(drift, axis=0)).max() < 1e-6
    hum, _ = run(instrument, 1, rate_per_s=0, hardware=SILENT | {"hum_v": 0.001, "mains_hz": 60})
    assert list(np.argsort(np.abs(np.fft.rfft(hum[:, 0])))[-2:]) == [180, 60]


def test_arrivals_are_poisson_in_the_mixtures_shares_and_no_particle_repeats():
    mixture = {"silica-10um": 3, "phaeocystis": 1}
    _, truth = run(seawater(sample_rate_hz=2000), 50, mixture=mixture, rate_per_s=100)
    assert len(truth) == pytest.approx(5000, abs=250)
    assert stats.kstest(np.diff(truth["time_s"]) * 100, "expon").pvalue > 0.01
    assert np.mean(truth["class"] == "silica-10um") == pytest.approx(0.75, abs=0.02)
    assert len(np.unique(truth[["diameter_um", "height_v"]])) == len(truth)


def test_aerosols_at_the_peak_rate_stand_apart_and_clear_of_the_noise():
    simulation = Simulation("aerosol", rate_per_s=20_000, evenly_spaced=True)
    forward = simulation.samples(100_000)[:, 0].reshape(2000, 50) - 200.0
    assert (simulation.take_truth()["peak_sigma"] > 20).all()
    assert np.mean(forward[:, [0, -1]].max(axis=1) < 0.5 * forward.max(axis=1)) > 0.99


def test_nearly_all_seawater_pulses_fit_a_small_adc():
    volts, _ = run(seawater(sample_rate_hz=20_000), 10, rate_per_s=100, evenly_spaced=True)
    assert np.mean(volts.reshape(1000, -1).max(axis=1) < 1.1) > 0.97


@pytest.mark.parametrize(("polarity", "rail"), [("positive", 4095), ("negative", -4096)])
def test_saturated_pulses_are_clipped_and_marked(polarity, rail):
    trigger = TriggerSettings(pulse_width_s=0.002, polarity=polarity)
    instrument = seawater(clip_counts=(-4096, 4095), trigger=trigger, sample_rate_hz=50_000)
    simulation = Simulation(instrument, mixture=BEADS, rate_per_s=100, evenly_spaced=True)
    counts = simulation.samples(100_000).reshape(200, -1)
    clipped = (counts == rail).any(axis=1)
    assert np.abs(counts).max() == abs(rail)
    assert 0.1 < clipped.mean() < 0.9
    assert np.mean(clipped == simulation.take_truth()["saturated"]) > 0.96


@pytest.mark.parametrize("state", [0, 30, "lcp", "rcp", "none"])
def test_a_lamp_shows_the_analysers_and_their_errors(state):
    def levels(**hardware):
        options = {"lamp_v": 1, "lamp_polarisation": state, "hardware": SILENT | hardware}
        return run("seawater", 0.001, rate_per_s=0, **options)[0].mean(axis=0)

    ideal = np.array([analyser_row(each) for each in (0, 45, "lcp", "rcp")]) @ stokes_vector(state)
    np.testing.assert_allclose(levels(**IDEAL), ideal, atol=1e-5)
    assert 0.003 < np.abs(levels() - ideal).max() < 0.12
    assert 0.003 < np.abs(levels() - levels(unit=1)).max() < 0.2
    assert levels().min() > 0


def test_a_bead_keeps_polarisation_across_the_scattering_plane():
    instrument = seawater(optics=seawater().optics.model_copy(update={"incident": 90}))
    hardware = SILENT | IDEAL | {"aperture_half_angle_deg": 0.1}
    p0, p45, left, right = run(instrument, 0.2, mixture={"polystyrene-2um": 1}, hardware=hardware)[0].sum(
        axis=0
    )
    np.testing.assert_allclose([p0, left, right], [0, p45, p45], atol=1e-3 * p45)


def test_integrating_detectors_hold_the_running_sum_of_the_light():
    options = {"mixture": {"psl-1um": 1}, "evenly_spaced": True, "rate_per_s": 500}
    prompt, _ = run("aerosol-17", 0.002, hardware=SILENT, **options)
    held, _ = run("aerosol-17", 0.002, hardware=SILENT | {"integrator_s": 1e-3}, **options)
    assert held.shape == (2000, 17)
    np.testing.assert_array_equal(held[:, 0], prompt[:, 0])
    np.testing.assert_allclose(held[1040, 1:], prompt[:, 1:].max(axis=0), rtol=0.15)
    np.testing.assert_allclose(held[1600, 1:] / held[1100, 1:], np.exp(-0.5), rtol=1e-3)


def test_memory_stays_flat_when_nobody_takes_the_truth(monkeypatch):
    monkeypatch.setattr(simulation_module, "MOST_TRUTH_ROWS", 1000)
    simulation = Simulation(seawater(sample_rate_hz=2000), mixture=BEADS, rate_per_s=500)
    used = []
    tracemalloc.start()
    for _ in range(2):
        simulation.samples(40_000)
        used.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert used[1] - used[0] < 200_000
    with pytest.raises(PolarpulseError, match="was dropped"):
        simulation.take_truth()
    assert simulation.take_truth()["time_s"][-1] == pytest.approx(40, abs=0.05)


def test_an_instrument_without_optics_is_told_what_to_add():
    with pytest.raises(PolarpulseError, match=r"rig: .*optics.wavelength_nm.*trigger.pulse_width_s"):
        Simulation(Instrument(name="rig", sample_rate_hz=1000, channels=("a",)))


def test_seawater_is_as_hard_for_pulse_averages_as_the_real_instrument():
    assert 0.75 < plp_ave_accuracy(held_out=1500, seed=0) < 0.85
