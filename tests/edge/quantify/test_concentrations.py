"""Simulated water through the node, against what really passed. The benchmark has more, and longer."""

import numpy as np
import pytest

from edge.contracts.calibration import Arm, Calibration
from edge.contracts.instrument import Flow
from edge.pulses.classifier import Classifier
from edge.quantify.abundance import estimate_abundances, poisson_limits
from edge.quantify.coincidence import coincidence_factors
from edge.quantify.interval_sums import HEIGHT_BINS
from edge.quantify.recording import quantify_recording
from edge.quantify.volume import effective_flow, triggering_radii
from tests.support.bundles import variant
from tests.support.signals import gaussians, noise
from tests.support.simulated_water import (
    BEAM_ML_PER_S,
    RATE_HZ,
    Replay,
    intervals_of,
    new_node,
    run_node,
    seawater,
    water,
    with_gaps,
)

BEADS = {"polystyrene-2um": 1, "polystyrene-10um": 1}


def one_interval(tmp_path, items, model=None, instrument=None):
    [interval] = run_node(
        new_node(tmp_path / "node", model, "[intervals]\nlength_s = 600"), items, instrument
    )
    return interval


@pytest.mark.parametrize(("rate_per_s", "seconds"), [(0.5, 40), (50, 30), (250, 40)])
def test_the_total_is_right_from_nearly_empty_water_to_heavy_coincidence(tmp_path, rate_per_s, seconds):
    sample = water(seconds, rate_per_s=rate_per_s, mixture=BEADS)
    interval = one_interval(tmp_path, [sample.samples])
    found, true = interval.total.concentration_per_ml, sample.per_ml["total"]
    assert found.value == pytest.approx(true, rel=0.05)
    assert found.low < true < found.high
    assert not interval.warnings
    if rate_per_s == 250:
        assert interval.total.count / interval.total.volume_ml < 0.75 * true


def test_dim_particles_that_bright_ones_hid_are_given_back_to_their_own_class(tmp_path):
    sample = water(40, rate_per_s=120, mixture=BEADS)
    interval = one_interval(tmp_path, [sample.samples], variant())
    dim, bright = (interval.classes[name] for name in BEADS)
    assert (
        dim.count / sample.per_ml["polystyrene-2um"] < 0.9 * bright.count / sample.per_ml["polystyrene-10um"]
    )
    for name in BEADS:
        assert interval.classes[name].concentration_per_ml.value == pytest.approx(
            sample.per_ml[name], rel=0.05
        )


@pytest.mark.parametrize("kept", [480, 9600])
def test_a_fifth_of_the_samples_lost_changes_no_concentration(tmp_path, kept):
    sample = water(50, rate_per_s=100, mixture=BEADS)
    interval = one_interval(tmp_path, with_gaps(sample.samples, kept, kept // 4))
    assert interval.total.concentration_per_ml.value == pytest.approx(sample.per_ml["total"], rel=0.05)
    assert interval.live_s == pytest.approx(40, rel=0.05)
    assert interval.warnings == ("samples_lost",)


@pytest.mark.parametrize("bead", BEADS)
def test_the_volume_follows_a_particles_brightness_in_an_open_flow(tmp_path, bead):
    volumes = []
    for power in (1, 0.5):
        sample = water(25, radii=3, rate_per_s=100, mixture={bead: 1}, laser_power=power)
        total = one_interval(tmp_path / str(power), [sample.samples], instrument=seawater(None)).total
        assert total.concentration_per_ml.value == pytest.approx(sample.per_ml["total"], rel=0.15)
        assert total.concentration_per_ml.low < sample.per_ml["total"] < total.concentration_per_ml.high
        volumes.append(total.volume_ml)
    assert volumes[1] < 0.98 * volumes[0]


def test_regular_test_pulses_are_neither_corrected_nor_taken_for_a_crowd(tmp_path):
    for spacing in (50, 100, 144, 480):
        centres = np.arange(100, 5 * RATE_HZ - 100, spacing)
        centres = centres + np.random.default_rng(0).uniform(-1, 1, len(centres))
        samples = gaussians(5 * RATE_HZ, centres, 300, 36) + noise(5 * RATE_HZ, 4)
        interval = one_interval(tmp_path / str(spacing), [samples])
        assert interval.total.rate_per_s.value == pytest.approx(len(centres) / 5, rel=0.02)
        assert not interval.lower_bound


def test_a_whole_recording_gives_what_the_node_does(tmp_path):
    items = [water(5, rate_per_s=150).samples]
    statistics, faults = quantify_recording(Replay(seawater(), items), Classifier(variant()))
    whole, interval = estimate_abundances(statistics, True, False), one_interval(tmp_path, items, variant())
    assert (whole.total, whole.classes, faults) == (interval.total, interval.classes, 0)
    assert sum(kind.share.value for kind in [*whole.classes.values(), whole.unknown]) == pytest.approx(1)


def test_a_calibration_changes_no_volume_and_hides_no_dead_channel(tmp_path):
    raw, samples = seawater(None), water(5, radii=3, rate_per_s=100).samples
    samples[:, 1] = np.rint(200 + noise(len(samples), sigma=1.2)[:, 0])
    table = {"dark": [0] * 4, "matrix": np.eye(4).tolist(), "condition": 1, "residual": 0, "scale": 30}
    arm = Arm(channels=raw.channels, correction=(np.eye(4) + 0.1).tolist(), **table)
    calibrated = raw.model_copy(update={"calibration": Calibration(unit="V", arms=[arm])})
    node = new_node(tmp_path / "node")
    [before], [after] = (run_node(node, [samples], instrument) for instrument in (raw, calibrated))
    assert after.total.volume_ml == pytest.approx(before.total.volume_ml, rel=0.02)
    assert (after.calibration_id, after.health.dead_channels) == (calibrated.calibration_id, ("p45",))
    assert len(intervals_of(node, period="day")) == 2


def test_without_a_flow_there_are_rates_and_no_concentrations(tmp_path):
    instrument = seawater().model_copy(update={"flow": None})
    interval = one_interval(tmp_path, [water(3).samples], variant(), instrument)
    for kind in (interval.total, interval.unknown, *interval.classes.values()):
        assert kind.rate_per_s.high > 0
        assert kind.concentration_per_ml is kind.volume_ml is kind.detection_limit_per_ml is None


def test_empty_water_gives_an_upper_limit(tmp_path):
    interval = one_interval(tmp_path, [water(4, rate_per_s=0).samples], variant())
    for kind in (interval.total, *interval.classes.values()):
        found = kind.concentration_per_ml
        assert (kind.count, found.value, found.low) == (0, 0, 0)
        assert 1 < found.high * 4 * BEAM_ML_PER_S / 3.69 < 2
        assert kind.detection_limit_per_ml > 0
    assert interval.unknown.detection_limit_per_ml is None


def test_an_uncertain_flow_widens_the_limits(tmp_path):
    flow = Flow(focused=True, ml_per_min=60, uncertainty=0.3)
    total = one_interval(
        tmp_path, [water(10).samples], instrument=seawater().model_copy(update={"flow": flow})
    ).total
    assert total.concentration_per_ml.value == pytest.approx(total.rate_per_s.value)
    assert total.concentration_per_ml.low == pytest.approx(
        total.rate_per_s.value * np.exp(-1.96 * 0.3), rel=0.03
    )


def histogram_of(on_axis_over_threshold):
    offsets = np.linspace(0, 4, 40_000)
    log2_heights = np.log2(on_axis_over_threshold) - 2 * offsets**2 / np.log(2)
    return np.histogram(2 * log2_heights, np.arange(HEIGHT_BINS + 1))[0].astype(float)


def test_the_triggering_width_is_that_of_a_gaussian_beam_and_ends_at_the_walls():
    heights = np.array([histogram_of(20), histogram_of(3000), histogram_of(20) + histogram_of(3000)])
    radii, uncertainty = triggering_radii(heights, None)
    assert radii[:2] == pytest.approx(np.sqrt(np.log([20, 3000]) / 2), rel=0.03)
    assert uncertainty[2] > uncertainty[1] == pytest.approx(0.05, abs=0.005)
    flow = Flow(focused=False, ml_per_min=60, uncertainty=0.01, stream_radii=1.5)
    ml_per_s, uncertainty = effective_flow(heights[:2], flow)
    assert (ml_per_s.tolist(), uncertainty[1]) == ([radii[0], 1.5], 0.01)


@pytest.mark.parametrize("factor", [1, 1.01, 1.5])
def test_hidden_particles_are_shared_out_in_full_and_mostly_to_the_dim(factor):
    heights = histogram_of(3000)
    factors = coincidence_factors(heights, factor)
    assert np.average(factors, weights=heights) == pytest.approx(factor, rel=0.005)
    assert factors[-1] == 1
    assert (np.diff(factors) <= 0).all()


@pytest.mark.parametrize(("count", "exact"), [(0, (0, 3.689)), (3, (0.619, 8.767)), (100, (81.36, 121.63))])
def test_the_limits_of_a_count_are_the_tabulated_ones(count, exact):
    assert poisson_limits(count) == pytest.approx(exact, rel=0.03)


def test_one_dim_pulse_does_not_set_a_volume():
    one_dim = np.eye(HEIGHT_BINS)[0]
    (rare, common), _ = triggering_radii(np.array([one_dim, histogram_of(3000)]), None)
    assert rare == pytest.approx(common, rel=0.05)
    assert triggering_radii(one_dim[None], None)[0] == pytest.approx(0.9, abs=0.1)


def test_a_crowded_probe_while_the_trigger_settles_does_not_speak_for_a_short_run(tmp_path):
    opening = water(0.2, rate_per_s=5000, mixture={"phaeocystis": 1}).samples
    interval = one_interval(tmp_path, [opening, water(5, rate_per_s=50).samples])
    assert interval.total.rate_per_s.value < 60
