"""A broken instrument must not read as clean water: each kind of fault, its warning and its figures."""

from collections import Counter
from functools import cache

import numpy as np
import pytest

from edge.contracts.instrument import Instrument
from edge.contracts.intervals import Qartod
from edge.pulses.front_end import Levels
from edge.quantify.quality import crowded_probes
from edge.records.reader import Records
from edge.runtime.status import node_status
from host.training.models import load_model
from tests.support import campaign
from tests.support.signals import gaussians, noise
from tests.support.simulated_water import (
    BEAM_ML_PER_S,
    HARBOUR,
    RATE_HZ,
    intervals_of,
    new_node,
    run_node,
    seawater,
    water,
)

LENGTH_S, PER_S = 10, 80
SETTINGS = f"[intervals]\nlength_s = {LENGTH_S}\n"
NOISE_V = 2e-4
shipped = cache(lambda: load_model("seawater"))


def alert(watch, per_s):
    return f'[[alerts]]\nwatch = "{watch}"\nabove_per_s = {per_s}\nfor_s = 0\nclear_below = 1\n'


def changes(node):
    with Records(node) as records:
        return [(entry.name.split()[0], entry.raised) for entry in records.alerts()]


def holds(estimate, true):
    return estimate.low <= true <= (np.inf if estimate.high is None else estimate.high)


def during(from_s, to_s, usual, changed):
    return [[from_s, usual], [from_s + 1e-5, changed], [to_s, changed], [to_s + 1e-5, usual]]


def fault(kind, **keys):
    return {"faults": [{"kind": kind, "from_s": LENGTH_S} | keys]}


def run(tmp_path, scenario, intervals=2, settings="", labelled=True):
    """The first interval is sound, unless the scenario says otherwise."""
    node = new_node(tmp_path / "node", shipped() if labelled else None, SETTINGS + settings)
    return node, run_node(node, [water(intervals * LENGTH_S, **{"rate_per_s": PER_S} | scenario).samples])


@pytest.mark.parametrize(
    ("scenario", "warning"),
    [
        (fault("rotated_channels"), "channel_order"),
        (fault("swapped_channels", channel=1), "channel_order"),
        (fault("channel_gain", channel=3, gain=0.3), "channel_gain"),
        (fault("channel_gain", channel=0, gain=1.25), "channel_gain"),
        (fault("unplugged_channel", channel=2, gain=0.01, volts=NOISE_V), "dead_channel"),
        (fault("tone", volts=NOISE_V, hz=300), "interference"),
        (fault("tone", volts=5 * NOISE_V, hz=2000), "interference"),
        (fault("tone", volts=300 * NOISE_V, hz=130), "interference"),
        (fault("noise", volts=100 * NOISE_V, hz=30), "noise"),
        (fault("noise", volts=15 * NOISE_V), "dim_missed"),
        (fault("glitches", volts=0.5, hz=100), "glitches"),
        (fault("echo", gain=0.3, frames=55), "glitches"),
        (fault("stuck_buffer", frames=4096, from_s=12), "stuck_buffer"),
        ({"flow_speed": during(10, 99, 1, 0.33)}, "flow_change"),
        ({"flow_speed": during(10, 99, 1, 0.85)}, "flow_change"),
        ({"flow_speed": during(10, 99, 1, 1.5)}, "flow_change"),
        ({"flow_speed": during(12, 16, 1, 0.3)}, "flow_change"),
        ({"laser_power": during(10, 99, 1, 0.02)}, "dim_missed"),
    ],
)
def test_a_fault_is_named_claims_nothing_false_and_moves_no_alert(tmp_path, scenario, warning):
    alerts = alert("phaeocystis", 4) + alert("total", 60) + alert("total", 160) + alert("dunaliella", 30)
    node, (sound, faulty) = run(tmp_path, scenario, settings=alerts)
    assert (sound.warnings, faulty.flags["aggregate"] in (Qartod.SUSPECT, Qartod.FAIL)) == ((), True)
    assert warning in faulty.warnings
    assert holds(faulty.total.concentration_per_ml, PER_S / BEAM_ML_PER_S)
    assert (
        sum(holds(each.concentration_per_ml, PER_S / 8 / BEAM_ML_PER_S) for each in faulty.classes.values())
        >= 7
    )
    assert changes(node) == [("phaeocystis", True), ("total", True)]


@pytest.mark.parametrize(
    ("scenario", "labelled", "warning"),
    [
        (fault("channel_gain", channel=2, gain=0, from_s=17), True, "dead_channel"),
        (fault("unplugged_channel", channel=1, gain=0.01, from_s=13, to_s=15), False, "dead_channel"),
        (fault("rotated_channels", from_s=17), True, "channel_order"),
        (fault("rotated_channels", to_s=13), True, "channel_order"),
    ],
)
def test_a_fault_of_a_channel_is_named_though_it_spoils_only_part_of_an_interval(
    tmp_path, scenario, labelled, warning
):
    _, (_, faulty) = run(tmp_path, scenario, labelled=labelled)
    assert warning in faulty.warnings


@pytest.mark.parametrize(
    ("scenario", "warnings"),
    [
        (fault("rail", from_s=12.1, to_s=15.1), ("saturation", "dead_sensor")),
        (fault("stuck_buffer", frames=1, from_s=12.1, to_s=15.1), ("dead_sensor",)),
        (fault("stuck_buffer", frames=700, from_s=12.1, to_s=15.1), ("stuck_buffer",)),
        ({"laser_power": during(12.1, 15.1, 1, 0)}, ("laser_decay",)),
        ({"rate_per_s": during(12.1, 15.1, PER_S, 0)}, ("blockage",)),
        # Thirty outages, each too short to show in the spacings.
        ({"laser_power": [at for n in range(30) for at in during(10.5 + n / 4, 10.6 + n / 4, 1, 0)]}, None),
    ],
)
def test_dead_time_is_not_live(tmp_path, scenario, warnings):
    _, (_, faulty) = run(tmp_path, scenario)
    assert faulty.live_s == pytest.approx(7, abs=0.2 if warnings else 0.7)
    assert faulty.warnings == warnings if warnings else "laser_decay" in faulty.warnings
    assert faulty.total.rate_per_s.value == pytest.approx(PER_S, rel=0.1 if warnings else 0.2)
    assert holds(faulty.total.rate_per_s, PER_S)


def test_pauses_without_a_step_might_be_empty_water_and_widen_the_limits(tmp_path):
    _, (_, once) = run(tmp_path / "once", {"rate_per_s": during(12, 17, PER_S, 0)})
    assert once.total.rate_per_s.low < PER_S / 2 < PER_S < once.total.rate_per_s.high
    often = [at for n in range(100) for at in during(10 + n / 10, 10.05 + n / 10, 2 * PER_S, 0)]
    _, (_, faulty) = run(tmp_path / "often", {"rate_per_s": often})
    assert ("blockage" in faulty.warnings, holds(faulty.total.rate_per_s, 2 * PER_S)) == (True, True)


def test_a_pump_that_stops_clears_no_alert_even_after_a_restart_but_water_that_clears_does(tmp_path):
    node = new_node(tmp_path / "stopped", None, SETTINGS + alert("total", 40))
    samples = water(30, rate_per_s=during(10, 99, PER_S, 0)).samples
    _, *stopped = run_node(node, [samples], live=True)
    stopped += run_node(node, [samples[-LENGTH_S * RATE_HZ :]], live=True)
    assert [(each.warnings, each.total.rate_per_s) for each in stopped] == [(("blockage",), None)] * 3
    assert changes(node) == [("total", True)]
    node, (*_, clear) = run(tmp_path, {"rate_per_s": [[10, PER_S], [18, 0]]}, 3, alert("total", 40), False)
    assert (clear.warnings, clear.total.rate_per_s.value, changes(node)[-1]) == ((), 0, ("total", False))


def test_a_live_run_without_particles_is_held_against_the_one_before(tmp_path):
    node = new_node(tmp_path / "node", None, SETTINGS)
    cycles = [run_node(node, [water(LENGTH_S, rate_per_s=each).samples], live=True) for each in (PER_S, 0, 5)]
    assert [interval.warnings for [interval] in cycles] == [(), ("blockage",), ()]


def test_a_clogged_pore_is_a_blockage_and_no_stray_light(tmp_path):
    pore = Instrument(name="pore", sample_rate_hz=10_000, channels=["i"], trigger={"pulse_width_s": 0.005})
    centres = np.arange(500, 300_000, 1000)
    current = 4000 + noise(300_000, sigma=10) - gaussians(300_000, centres, 300, 50)
    current[120_000:170_000] = 1500 + noise(50_000, sigma=10, seed=1)
    _, clogged, _ = run_node(new_node(tmp_path / "node", None, SETTINGS), [current], pore)
    assert (clogged.warnings, clogged.total.rate_per_s.value) == (("blockage",), pytest.approx(10, rel=0.03))


def test_noise_that_drowns_every_pulse_is_no_blockage(tmp_path):
    _, (_, drowned) = run(tmp_path, fault("noise", volts=1, from_s=12))
    assert ("noise" in drowned.warnings, "blockage" in drowned.warnings) == (True, False)


@pytest.mark.parametrize("hz", [5, 17, 300, 1100])
def test_a_tone_that_was_always_there_is_no_crowd(tmp_path, hz):
    node, found = run(tmp_path, fault("tone", volts=20 * NOISE_V, hz=hz, from_s=0), 1, alert("total", 200))
    assert ("interference" in found[0].warnings, found[0].total.rate_per_s.low < PER_S) == (True, True)
    assert not changes(node)


def test_noise_that_a_filter_has_smoothed_is_no_crowd_and_no_fault(tmp_path):
    smooth = np.convolve(noise(LENGTH_S * RATE_HZ)[:, 0], np.hanning(32), "same")[:, None]
    centres = np.random.default_rng(0).uniform(0, len(smooth), 300)
    signal = np.tile(smooth + gaussians(len(smooth), centres, 200, 48), 4)
    [interval] = run_node(new_node(tmp_path / "node", None, SETTINGS), [signal])
    assert (interval.warnings, interval.total.rate_per_s.value) == ((), pytest.approx(30, rel=0.05))


def test_smoothed_noise_that_leans_by_chance_is_no_crowd():
    leaning, plain = Levels([0.0], [1.0], 1.2, 1, skewness=0.4), Levels([0.0], [1.0], 1.0, 1)
    assert crowded_probes([leaning] * 2 + [plain] * 10, None, seawater()) == 0
    assert crowded_probes([leaning._replace(trigger_noise=50)] * 2 + [plain] * 10, None, seawater()) == 2


def test_noise_in_part_of_the_first_interval_shows_against_the_rest(tmp_path):
    _, [first] = run(tmp_path, fault("noise", volts=50 * NOISE_V, from_s=0, to_s=4), 1, labelled=False)
    assert ("noise" in first.warnings, holds(first.total.rate_per_s, PER_S)) == (True, True)


def test_a_flow_that_was_always_slower_than_in_training_is_a_misfit(tmp_path):
    _, (slow, _, restored) = run(tmp_path, {"flow_speed": during(0, 20, 1, 0.75)}, 3)
    assert (slow.warnings, holds(slow.total.concentration_per_ml, PER_S / BEAM_ML_PER_S)) == (
        ("misfit",),
        True,
    )
    assert restored.warnings == ()


def test_a_flow_that_was_too_fast_from_the_start_is_not_the_measure_when_it_slows(tmp_path):
    _, (_, slowing) = run(tmp_path, {"flow_speed": during(0, 17, 1, 1.9)} | HARBOUR)
    assert "flow_change" in slowing.warnings
    assert slowing.total.concentration_per_ml.low < 1.1 * PER_S / BEAM_ML_PER_S


def test_without_labels_a_slow_pump_is_named_or_widens_the_limits(tmp_path):
    for speed, warnings in ((0.5, ("flow_change",)), (0.8, ())):
        _, (_, slow) = run(tmp_path / str(speed), {"flow_speed": during(10, 99, 1, speed)}, labelled=False)
        assert (slow.warnings, holds(slow.total.concentration_per_ml, PER_S / BEAM_ML_PER_S)) == (
            warnings,
            True,
        )


def test_pulses_with_a_tail_have_changed_shape(tmp_path):
    _, (_, tailed) = run(tmp_path, fault("echo", gain=0.35, frames=16))
    assert {"pulse_shape", "flow_change"} & set(tailed.warnings)


def test_a_fault_stands_while_there_are_too_few_pulses_to_judge(tmp_path):
    fading = {"laser_power": [[10, 1], [10.1, 0.3]], "rate_per_s": [[15, PER_S], [19, 0]]}
    _, (_, dim, empty) = run(tmp_path, fading, 3)
    assert ("laser_decay" in dim.warnings, "laser_decay" in empty.warnings, empty.total.count) == (
        True,
        True,
        0,
    )


def test_one_bad_interval_widens_its_day_only_by_its_share(tmp_path):
    node, _ = run(tmp_path, fault("rotated_channels", from_s=50), 6)
    [day] = intervals_of(node, period="day")
    assert holds(day.total.rate_per_s, PER_S)
    assert day.total.rate_per_s.high < 1.3 * PER_S
    assert all(holds(each.rate_per_s, PER_S / 8) for each in day.classes.values())


@pytest.mark.parametrize("course", [during(15, 99, 0, 0.5), during(10, 25, 0, 0.5), [[10, 0], [30, 0.4]]])
def test_fouling_and_its_cleaning_are_never_the_laser(tmp_path, course):
    _, found = run(tmp_path, {"fouling": course}, 4)
    warnings = {name for each in found for name in each.warnings}
    assert ("fouling" in warnings, "laser_decay" in warnings) == (True, False)


def test_nightfall_is_no_fault(tmp_path):
    _, (_, _, night, day) = run(tmp_path, {"daylight_v": [[10, 0.1], [20, 0], [30, 0], [32, 0.1]]}, 4)
    assert night.warnings == ()
    assert "stray_light" in day.warnings
    assert not {"noise", "fouling"} & set(day.warnings)


def test_in_natural_water_no_absent_class_has_a_lower_limit_or_an_alert(tmp_path):
    alerts = alert("phaeocystis", 0.1) + alert("cryptomonas", 10)
    node, found = run(tmp_path, HARBOUR | {"added_per_s": {"karenia": during(20, 30, 0, 100)}}, 3, alerts)
    for interval in found:
        assert "misfit" in interval.warnings
        assert not any(each.rate_per_s.low for each in interval.classes.values())
        assert holds(interval.classes["dunaliella"].rate_per_s, 0.05 * PER_S)
    assert not changes(node)
    assert any("untrained particles could explain" in each["message"] for each in node_status(node)["events"])


def test_in_natural_water_a_strong_bloom_raises_its_alerts_and_its_end_clears_them(tmp_path):
    bloom = HARBOUR | {"rate_per_s": 30, "added_per_s": {"phaeocystis": during(10, 20, 0, 150)}}
    node, _ = run(tmp_path, bloom, 3, alert("phaeocystis", 20) + alert("total", 80))
    assert changes(node) == [(name, raised) for raised in (True, False) for name in ("phaeocystis", "total")]


@pytest.mark.parametrize(
    ("change", "warning"),
    [
        ({"fouling": during(30, 99, 0, 0.6)}, "fouling"),
        ({"laser_power": during(30, 99, 1, 0.4)}, "laser_decay"),
    ],
)
def test_in_natural_water_the_optics_are_still_tested(tmp_path, change, warning):
    node = new_node(tmp_path / "node", shipped(), "[intervals]\nlength_s = 30")
    sound, faulty = run_node(node, [water(60, **HARBOUR | change | {"rate_per_s": PER_S}).samples])
    assert (sound.warnings, warning in faulty.warnings) == (("misfit",), True)


def test_a_rise_in_unknown_particles_clears_no_alert(tmp_path):
    strangers = {"rate_per_s": during(10, 99, PER_S, 10), "added_per_s": {"debris": during(10, 99, 0, 30)}}
    node, (_, risen) = run(tmp_path, strangers, settings=alert("phaeocystis", 4) + alert("total", 60))
    assert ("unknown_rise" in risen.warnings, risen.flags["multi_variate"]) == (True, Qartod.SUSPECT)
    assert all(raised for _, raised in changes(node))


@pytest.mark.parametrize(
    ("alerts", "later"), [("", ("misfit",)), (alert("phaeocystis", 4), ("misfit", "unknown_rise"))]
)
def test_new_water_that_lasts_becomes_the_usual_unless_that_could_clear_an_alert(
    tmp_path, monkeypatch, alerts, later
):
    monkeypatch.setattr("edge.quantify.monitor.NEW_WATER_S", 2 * LENGTH_S)
    node, _ = run(tmp_path, {}, 1, alerts)
    at_sea = water(4 * LENGTH_S, **HARBOUR | {"rate_per_s": PER_S}).samples
    assert [each.warnings for each in run_node(node, [at_sea])] == [("misfit", "unknown_rise")] * 2 + [
        later
    ] * 2


def test_in_natural_water_rotated_channels_are_named(tmp_path):
    _, (_, rotated) = run(tmp_path, HARBOUR | fault("rotated_channels"))
    assert "channel_order" in rotated.warnings


def test_stray_pulses_do_not_end_an_outage(tmp_path):
    node, (_, *trickling) = run(
        tmp_path, {"rate_per_s": during(10, 99, PER_S, 0.2)}, 5, alert("total", 40), False
    )
    assert sum(each.total.count for each in trickling) > 3
    assert all("blockage" in each.warnings for each in trickling)
    assert changes(node) == [("total", True)]


def test_water_that_was_empty_before_a_bloom_may_be_so_again(tmp_path):
    node, found = run(tmp_path, {"rate_per_s": during(10, 20, 0, PER_S)}, 3, alert("total", 40), False)
    assert (found[2].warnings, changes(node)) == ((), [("total", True), ("total", False)])


@pytest.mark.parametrize("kind", [{}, HARBOUR], ids=["unlabelled", "natural"])
def test_a_laser_that_fades_slowly_clears_no_alert(tmp_path, kind):
    course = [[30, 1], [60, 0.5], [90, 0.1], [120, 0.01], [149, 0.01 * bool(kind)]]
    node = new_node(
        tmp_path / "node", shipped() if kind else None, "[intervals]\nlength_s = 30\n" + alert("total", 45)
    )
    *_, last = run_node(node, [water(180, **kind | {"laser_power": course, "rate_per_s": PER_S}).samples])
    assert {"laser_decay", "dim_missed", "blockage"} & set(last.warnings)
    assert changes(node) == [("total", True)]


@pytest.mark.parametrize("first", ["phaeocystis", "silica-10um"])
def test_natural_water_after_a_culture_is_not_blamed_on_the_instrument(tmp_path, first):
    node, _ = run(tmp_path, {"mixture": {first: 1}}, 1)
    at_sea = run_node(node, [water(3 * LENGTH_S, **HARBOUR | {"rate_per_s": PER_S}).samples])
    assert {name for each in at_sea for name in each.warnings} == {"misfit", "unknown_rise"}


def test_a_node_that_starts_in_a_bloom_sees_it_end(tmp_path):
    bloom = HARBOUR | {"rate_per_s": 30, "added_per_s": {"phaeocystis": [[15, 150], [25, 0]]}}
    node, (*_, after) = run(tmp_path, bloom, 5, alert("phaeocystis", 20))
    assert (after.warnings, changes(node)) == (("misfit",), [("phaeocystis", True), ("phaeocystis", False)])


def test_in_sparse_water_pulses_are_gathered_until_they_lift_a_warning(tmp_path):
    sparse = {"flow_speed": during(10, 20, 1, 0.4), "rate_per_s": [[18, 20], [20, 0.6]]}
    _, (_, slow, next_one, *_, last) = run(tmp_path, sparse, 8, labelled=False)
    assert (slow.warnings, next_one.warnings, last.warnings) == (("flow_change",), ("flow_change",), ())


def test_hum_that_the_particles_stand_well_above_is_no_fault(tmp_path):
    bright = {"mixture": {"polystyrene-10um": 1}} | fault("tone", volts=3 * NOISE_V, hz=420, from_s=0)
    assert [each.warnings for each in run(tmp_path, bright)[1]] == [(), ()]


def test_a_periodic_train_among_the_particles_is_no_bloom(tmp_path):
    node, samples = (
        new_node(tmp_path / "node", None, SETTINGS + alert("total", 20)),
        water(20, rate_per_s=10).samples,
    )
    samples = samples + gaussians(len(samples), np.arange(LENGTH_S * RATE_HZ, len(samples), 600), 100, 48)
    _, faulty = run_node(node, [samples])
    assert (faulty.warnings, faulty.total.rate_per_s.low < 12, changes(node)) == (("interference",), True, [])


def test_copies_of_a_known_particle_are_no_bloom_though_their_labels_are_good(tmp_path):
    node = new_node(tmp_path / "node", shipped(), SETTINGS + alert("total", 20))
    sound = water(20, rate_per_s=10).samples
    bead = water(10, rate_per_s=5, mixture={"polystyrene-10um": 1}, evenly_spaced=True).samples
    centre = 600 + np.argmax(bead[600:-600].sum(axis=1))
    copy = bead[centre - 300 : centre + 300] - np.median(bead, axis=0)
    copies = np.tile(copy, (len(sound) // 600, 1)) * (np.arange(len(sound)) >= LENGTH_S * RATE_HZ)[:, None]
    _, faulty = run_node(node, [np.rint(sound + copies).astype(sound.dtype)])
    assert "interference" in faulty.warnings
    assert (faulty.total.rate_per_s.low < 12, changes(node)) == (True, [])


def test_a_square_wave_is_no_bloom(tmp_path):
    node, samples = (
        new_node(tmp_path / "node", None, SETTINGS + alert("total", 20)),
        water(20, rate_per_s=5).samples,
    )
    samples[LENGTH_S * RATE_HZ :] += 300 * (np.arange(LENGTH_S * RATE_HZ)[:, None] % 600 < 100).astype(
        np.int16
    )
    _, faulty = run_node(node, [samples])
    assert (faulty.total.count > 300, faulty.total.rate_per_s.low < 7, changes(node)) == (True, True, [])


@pytest.mark.parametrize("per_s", [150, 250, 350])
def test_in_crowded_water_the_limits_of_the_classes_hold(tmp_path, per_s):
    present = dict.fromkeys(set(shipped().manifest.classes) - {"dunaliella"}, 1)
    _, [crowded] = run(tmp_path, {"rate_per_s": per_s, "mixture": dict(sorted(present.items()))}, 1)
    assert all(
        holds(each.rate_per_s, per_s / 7 * (name in present)) for name, each in crowded.classes.items()
    )


def test_a_few_draws_of_the_campaign():
    """`python -m tests.benchmarks.faults` draws a thousand."""
    faulty, healthy = (
        sum((campaign.score(campaign.draw(seed, kinds)) for seed in range(len(kinds))), Counter())
        for kinds in (campaign.FAULTS, campaign.HEALTHY)
    )
    assert (faulty["total over 1.5x"], faulty["falsely"], healthy["blamed"]) == (0, 0, 0)
    assert faulty["pass and miss"] <= 1 < 10 < faulty["blamed"]
