import numpy as np
import pytest

from edge.pulses.labelling import Subsampler
from tests.support.bundles import variant
from tests.support.simulated_water import new_node, run_node, water


def test_the_sample_shrinks_to_fit_the_processor_and_grows_back():
    spent = {"cpu_s": 0.0}
    subsampler = Subsampler(0.8, clock=lambda: spent["cpu_s"])

    def load_at(per_s, start_s):
        """Finding a pulse costs 2 us and classifying it 20 us. The load is that of the last of 3 seconds."""
        for batch in range(300):
            if batch == 200:
                before = spent["cpu_s"]
            centres = start_s + (batch + np.arange(per_s // 100) * 100 / per_s) / 100
            spent["cpu_s"] += 2e-6 * len(centres)
            rows = subsampler.choose(centres)
            spent["cpu_s"] += 20e-6 * len(centres if rows is None else rows)
            subsampler.done()
        return spent["cpu_s"] - before, subsampler.one_in

    assert load_at(10_000, 0) == (pytest.approx(0.22), 1)
    assert load_at(150_000, 3) == (pytest.approx(0.3 + 3 / 8, rel=0.02), 8)
    # Even when finding them takes all there is, some are classified.
    assert load_at(450_000, 6)[1] == 256
    assert load_at(10_000, 9) == (pytest.approx(0.22), 1)


def test_a_bloom_that_is_subsampled_weighs_as_much_as_the_quiet_water_before_it(tmp_path, monkeypatch):
    quiet = water(20, rate_per_s=40, mixture={"polystyrene-2um": 1}, evenly_spaced=True)
    bloom = water(40, rate_per_s=80, mixture={"polystyrene-10um": 1}, evenly_spaced=True)
    node, load = new_node(tmp_path / "node", variant(), "[model]\nmax_latency_s = 1e-9"), {"one_in": 1}
    monkeypatch.setattr(Subsampler, "_review", lambda self, *_: setattr(self, "one_in", load["one_in"]))

    def items():
        yield from np.split(quiet.samples, 20)
        load["one_in"] = 8
        yield from np.split(bloom.samples, 40)

    [subsampled] = run_node(node, items(), live=True)
    [whole] = run_node(node, items())
    assert (subsampled.total, whole.health.classified_share) == (whole.total, 1)
    assert subsampled.health.classified_share == pytest.approx(0.3, abs=0.05)
    part, all_of_it = (each.classes["polystyrene-10um"] for each in (subsampled, whole))
    assert part.count < all_of_it.count / 5
    assert part.share.value == pytest.approx(all_of_it.share.value, abs=0.03)
    assert part.share.high - part.share.low > 1.5 * (all_of_it.share.high - all_of_it.share.low)


def test_a_live_node_with_no_processor_to_spare_still_counts_every_particle(tmp_path):
    node = new_node(tmp_path / "node", variant(), "[model]\ncpu_share = 1e-9\nmax_latency_s = 1e-9")
    blocks = np.split(water(10).samples, 20)
    [starved], [replayed] = run_node(node, blocks, live=True), run_node(node, blocks)
    assert starved.total == replayed.total
    assert sum(kind.count for kind in starved.classes.values()) < starved.total.count / 3
