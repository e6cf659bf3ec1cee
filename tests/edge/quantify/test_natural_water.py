"""A node in simulated coastal water, with a model that was trained on that site."""

import json

import numpy as np
import pytest

from edge.contracts.bundle import read_bundle
from edge.contracts.documents import validate
from edge.contracts.errors import PolarpulseError
from edge.contracts.manifest import Manifest
from edge.contracts.particles import Particles
from edge.contracts.satellite import IntervalKey
from edge.links.iridium import sbd
from edge.pulses.classifier import Classifier
from edge.quantify.fractions import estimate_fractions, histogram_length
from edge.quantify.rising import MEMORY_S, RisingPopulations, features_of, find_population
from edge.records.reader import Records
from host.explore.unknowns import find_clusters
from host.readers.folder import Recording
from host.training.field.fitting import _count
from tests.support.bundles import HARBOUR_MODEL, SEAWATER_MODEL
from tests.support.simulated_water import intervals_of, new_node, run_node, seawater, water

SITE = {"scenario": "coastal", "site": 2, "day": 140}
RISING = '[[alerts]]\nwatch = "rising"\nabove_per_s = 0.2\nfor_s = 0\n'


@pytest.fixture(scope="module")
def harbour():
    return water(120, per_ml={"karenia": 500, "phaeocystis": 0, "polystyrene-10um": 0}, **SITE)


def test_each_class_gets_a_concentration_and_absent_ones_are_not_detected(tmp_path, harbour):
    alerts = "".join(
        f'[[alerts]]\nwatch = "{name}"\nabove_per_ml = 100\nfor_s = 60\n'
        for name in ("karenia", "phaeocystis")
    )
    node = new_node(tmp_path / "node", read_bundle(HARBOUR_MODEL), alerts)
    minutes = run_node(node, [harbour.samples])
    (day,) = intervals_of(node, period="day")
    assert [each.warnings for each in minutes] == [(), ()]
    for name, each in day.classes.items():
        found = each.concentration_per_ml
        assert found.low <= harbour.per_ml.get(name, 0) <= found.high, name
        assert each.share.high - each.share.low < 0.02 + 0.4 * each.share.value, name
    assert day.classes["karenia"].concentration_per_ml.value == pytest.approx(500, rel=0.25)
    assert (
        0.7
        < day.unknown.share.value
        == pytest.approx(1 - sum(each.share.value for each in day.classes.values()))
    )
    with Records(node) as records:
        assert [each.name for each in records.alerts()] == ["karenia above 100 per mL"]
    assert max(map(len, sbd.pack_reports("buoy", "ab" * 8, [IntervalKey(1, 0)], day, 0, None))) <= 100


def test_water_unlike_the_site_is_flagged_and_claims_no_class(tmp_path):
    odd = water(60, scenario="coastal", mixture={"alexandrium": 1, "prorocentrum": 2, "weathered-plastic": 1})
    (minute,) = run_node(new_node(tmp_path / "node", read_bundle(HARBOUR_MODEL)), [odd.samples])
    assert "misfit" in minute.warnings
    assert [name for name, each in minute.classes.items() if each.share.low] == []


def test_a_field_recording_with_a_dead_channel_is_not_learnt_from(tmp_path, harbour):
    np.save(tmp_path / "dead.npy", harbour.samples[:240_000] * np.array([1, 1, 1, 0], np.int16))
    recording = Recording(tmp_path / "dead.npy", 0, seawater(), False, "simulated")
    with pytest.raises(PolarpulseError, match=r"dead\.npy: a channel does not respond.*Remove this"):
        _count(recording, Classifier(read_bundle(HARBOUR_MODEL)))


def test_no_particle_and_one_particle_say_next_to_nothing():
    manifest = read_bundle(HARBOUR_MODEL).manifest
    for counts in (np.zeros(histogram_length(manifest)), *np.eye(histogram_length(manifest))[::17]):
        found = estimate_fractions(counts, manifest)
        assert (found.share_low < 0.1).all()
        assert (found.share_high > 0.3).all()
        assert not found.misfit


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda field: field["axes"][0].pop(), "each axis must weigh"),
        (lambda field: field["cells"][0].update(label=99), "names an output"),
        (lambda field: field["cells"][0]["centre"].pop(), "each cell's centre"),
        (lambda field: field["background"]["mean"].pop(), "a share for each cell"),
    ],
)
def test_a_field_model_that_does_not_hang_together_is_refused(spoil, cause):
    table = json.loads(read_bundle(HARBOUR_MODEL).manifest.model_dump_json())
    spoil(table["field"])
    with pytest.raises(PolarpulseError, match=cause):
        validate(Manifest, table, "m")


def test_a_model_without_field_water_is_written_as_older_nodes_know_it():
    table = read_bundle(SEAWATER_MODEL).manifest.model_dump()
    assert (table["format_version"], "field" in table) == (1, False)


@pytest.mark.slow
def test_an_untrained_bloom_is_announced_kept_and_alerted_on_across_restarts_but_a_storm_is_not(
    tmp_path, harbour
):
    node = new_node(tmp_path / "node", read_bundle(HARBOUR_MODEL), RISING)
    calm = {"karenia": 500, "phaeocystis": 0, "polystyrene-10um": 0}
    storm = water(60, per_ml=calm | {"quartz-silt": 6000, "clay": 7000}, seed=1, **SITE)
    bloom = water(120, per_ml=calm | {"alexandrium": 450}, seed=2, **SITE)
    assert bloom.per_ml["alexandrium"] < 0.05 * bloom.per_ml["total"]
    # No run by itself has pulses enough for a search.
    for samples in (*np.array_split(harbour.samples, 3), storm.samples):
        run_node(node, [samples])
    with Records(node) as records:
        assert not records.alerts()
        with pytest.raises(PolarpulseError, match="only those of a rising population"):
            find_clusters(records)
    for samples in (bloom.samples, bloom.samples):
        run_node(node, [samples])
    with Records(node) as records:
        assert [(each.name, each.raised) for each in records.alerts()] == [("rising above 0.2 per s", True)]
        heights = [np.ptp(counts.sum(axis=1)) for counts in find_clusters(records).waveforms]
        background = next(records.blocks())[2].heights.sum(axis=1)
    # It is far brighter than most of the background.
    assert len(heights) >= 20
    assert np.quantile(heights, 0.25) * seawater().units_per_count > 3 * np.median(background)
    run_node(node, [harbour.samples, harbour.samples])
    with Records(node) as records:
        assert not records.alerts()[-1].raised


def pulses(rng, count, bloom=0.0, speed=1.0):
    """A continuum, with a tight population at its edge."""
    is_bloom = rng.random((count, 1)) < bloom
    areas = np.where(
        is_bloom, rng.lognormal([0.5, -0.4, 0], 0.03, (count, 3)), rng.lognormal(0, 0.3, (count, 3))
    )
    areas *= rng.lognormal(0, 1, (count, 1))
    width_s, zeros = rng.lognormal(-7, 0.08, count) / speed, np.zeros(count, np.uint8)
    return Particles(np.arange(count), width_s, areas, areas, zeros, zeros, zeros, zeros, zeros)


def test_a_second_population_is_told_from_the_first():
    rng = np.random.default_rng(0)
    past, first, again = (
        features_of(pulses(rng, count, bloom)) for count, bloom in ((6000, 0), (3000, 0.07), (3000, 0.12))
    )
    mirrored = first[:, [0, 1, 3, 2, 4]]
    found, *later = (find_population(each, past) for each in (first, again, mirrored))
    assert [found.overlaps(each) for each in later] == [True, False]


def test_a_change_of_flow_is_no_population():
    rng = np.random.default_rng(0)
    assert find_population(features_of(pulses(rng, 3000, speed=1.25)), features_of(pulses(rng, 6000))) is None


def test_a_population_that_stays_becomes_the_past():
    rng, rising, shares = np.random.default_rng(0), RisingPopulations(3), []
    for week, bloom in enumerate([0, 0, 0, *[0.04] * 14]):
        rising.add(pulses(rng, 3000, bloom))
        rising.search(week * MEMORY_S / 3)
        shares.append(rising.population and rising.population.share)
    assert shares[:4] == [None, None, None, pytest.approx(0.035, abs=0.015)]
    assert shares[-1] is None


def test_pulses_under_a_fault_are_not_searched():
    rng, rising = np.random.default_rng(0), RisingPopulations(3)
    for bloom in (0, 0.2):
        rising.add(pulses(rng, 3000, bloom))
        if bloom:
            rising.discard()
        rising.search(0)
    assert rising.population is None
