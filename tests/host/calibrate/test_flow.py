import numpy as np
import pytest
import tomli_w

from edge.acquire.source import Gap
from edge.contracts.errors import PolarpulseError
from edge.contracts.instrument import Flow, load_instrument
from host.calibrate.flow import calibrate_flow, debris_fraction, measure_flow
from tests.support.commands import refusal, run_json
from tests.support.simulated_water import BEAM_ML_PER_S, Replay, new_node, run_node, seawater, water

BEADS = {"polystyrene-2um": 1}


@pytest.fixture
def unit(tmp_path):
    path = tmp_path / "unit.toml"
    path.write_text(
        "# Bench unit\n" + tomli_w.dumps(seawater().model_dump(exclude={"flow"}, exclude_none=True))
    )
    return path


def test_the_flow_from_small_beads_gives_the_concentration_of_large_ones(tmp_path, unit):
    standard = water(30, radii=3, rate_per_s=150, mixture=BEADS)
    np.save(tmp_path / "beads.npy", standard.samples)
    options = ["--instrument", unit, "--out", unit, "--beads-per-ml", standard.per_ml["total"], "--unfocused"]
    result = run_json("host", "calibrate", tmp_path / "beads.npy", *options)
    instrument = load_instrument(unit)
    assert instrument.flow.model_dump() == result["flow"]
    assert instrument.flow.ml_per_min == pytest.approx(60 * BEAM_ML_PER_S, rel=0.05)
    assert 0.05 < instrument.flow.uncertainty < 0.1
    assert unit.read_text().startswith("# Bench unit")

    sample = water(20, radii=3, rate_per_s=100, mixture={"polystyrene-10um": 1})
    [interval] = run_node(new_node(tmp_path / "node"), [sample.samples], instrument)
    assert interval.total.concentration_per_ml.value == pytest.approx(sample.per_ml["total"], rel=0.15)

    again = calibrate_flow(tmp_path / "beads.npy", unit, unit, 2 * standard.per_ml["total"], None, None)
    assert again.flow.ml_per_min == pytest.approx(instrument.flow.ml_per_min / 2, rel=1e-3)


@pytest.mark.parametrize(
    ("samples", "shape", "cause"),
    [
        (lambda: water(1, mixture=BEADS).samples, (True, None), "record for longer"),
        (lambda: water(1, rate_per_s=2000, mixture=BEADS).samples, (True, None), "dilute the standard"),
        (lambda: water(6, rate_per_s=[[2, 40], [3, 160]], mixture=BEADS).samples, (True, None), "not steady"),
        (lambda: np.zeros((50_000, 4), np.int16), (True, None), "dead sensor"),
        (lambda: np.ones((500, 48, 4), np.int16), (True, None), "segmented pulses have no rate"),
        (lambda: np.ones((500, 4), np.int16), (None, None), "--focused or --unfocused"),
        (lambda: np.ones((500, 4), np.int16), (True, 2), "not focused"),
    ],
)
def test_a_recording_that_cannot_give_the_flow_changes_nothing(tmp_path, unit, samples, shape, cause):
    np.save(tmp_path / "beads.npy", samples())
    before = unit.read_bytes()
    with pytest.raises(PolarpulseError, match=cause):
        calibrate_flow(tmp_path / "beads.npy", unit, unit, 1000, *shape)
    assert unit.read_bytes() == before


def test_the_flows_options_need_each_other(tmp_path, unit):
    with pytest.raises(PolarpulseError, match="one continuous recording"):
        calibrate_flow(tmp_path, unit, None, 1000, True, None)
    assert "--beads-per-ml" in refusal("host", "calibrate", "--instrument", unit, "--focused")


def test_the_options_of_the_optics_are_refused_with_the_flow(tmp_path, unit):
    options = ["--beads-per-ml", 1000, "--focused", "--plot", tmp_path / "a.png", "--medium-index", 1.33]
    assert "no use for --medium-index, --plot" in refusal("host", "calibrate", "--instrument", unit, *options)


def test_a_gap_is_not_taken_for_an_unsteady_rate():
    before, after = np.array_split(water(5, rate_per_s=120, mixture=BEADS).samples, 2)
    instrument = seawater().model_copy(update={"flow": Flow(focused=True, ml_per_min=1)})
    _, beads = measure_flow(Replay(instrument, [before, Gap(len(before)), after]), 1000)
    assert beads == pytest.approx(600, rel=0.15)


def test_repeating_unfocused_keeps_the_walls_and_focusing_drops_them(tmp_path, unit):
    np.save(beads := tmp_path / "beads.npy", water(5, rate_per_s=120, mixture=BEADS).samples)
    first = calibrate_flow(beads, unit, unit, 1000, False, 1.0)
    assert calibrate_flow(beads, unit, unit, 1000, False, None).flow == first.flow
    calibrate_flow(beads, unit, unit, 1000, True, None)
    assert load_instrument(unit).flow.stream_radii is None


@pytest.mark.parametrize(("focused", "radii"), [(True, 0.2), (False, 3)])
def test_debris_is_not_taken_for_beads(focused, radii):
    instrument = seawater().model_copy(update={"flow": Flow(focused=focused, ml_per_min=1)})

    def measured(debris, seed=0):
        mixture = BEADS | {"debris": debris}
        standard = water(8, radii, rate_per_s=100 if focused else 180, mixture=mixture, seed=seed)
        per_ml = standard.per_ml["polystyrene-2um"] * (radii if focused else 1)
        return measure_flow(Replay(instrument, [standard.samples]), per_ml)[0]

    if focused:
        # One recording scatters by 3%.
        mean = np.mean([measured(0.12, seed).ml_per_min for seed in range(8)])
        assert mean == pytest.approx(60 * BEAM_ML_PER_S, rel=0.04)
    with pytest.raises(PolarpulseError, match="not all beads of one kind"):
        measured(0.6)


def test_measured_beads_are_all_of_one_kind(real_data):
    beads = np.load(real_data / "cytosense/eijsden_beads.npz")
    heights = np.maximum.reduceat(0.5 * 10 ** (beads["codes"] / 63.75), beads["offsets"][:-1])
    assert debris_fraction(heights, noise=1, focused=True) < 0.01


def test_one_channel_shows_debris_by_a_rise_among_the_dim_pulses():
    rng = np.random.default_rng(0)
    beads, debris = np.exp(-2 * rng.uniform(0, 2, 2000) ** 2), np.exp(rng.uniform(-8, -6, 600))
    assert debris_fraction(beads[:, None], noise=0, focused=False) == 0
    assert debris_fraction(np.r_[beads, debris][:, None], noise=0, focused=False) == pytest.approx(
        0.23, abs=0.08
    )
