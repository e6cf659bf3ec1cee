"""The sample that a node keeps: its fairness, its waveforms, its thinning and its way ashore."""

import numpy as np
import pytest

from edge.contracts.manifest import Framing
from edge.contracts.particles import concatenate
from edge.contracts.settings import StorageSettings
from edge.pulses.sampler import Sampler, as_windows
from edge.pulses.scan import InMemory, scan
from edge.records.outbox import Outbox
from edge.records.reader import Records
from edge.records.reestimation import read_interval_sample
from tests.support.bundles import variant
from tests.support.fleet import sql
from tests.support.simulated_water import new_node, run_node, seawater, water


@pytest.fixture(scope="module")
def samples():
    return water(5, rate_per_s=100).samples


def test_the_sample_is_of_particles_not_of_time_and_each_stands_for_its_share(tmp_path, samples):
    node = new_node(tmp_path / "node", variant())
    # A tenth of the minute holds most of the particles.
    run_node(node, [water(54, rate_per_s=4).samples, samples, samples[:24_000]])
    with Records(node) as records:
        particles, run = concatenate([block[2] for block in records.blocks()]), records.runs()[1]
        sample, thinned = (read_interval_sample(records, run, 0, layers=each) for each in (32, 4))
    assert [len(each.measured) for each in (sample, thinned)] == [512, 128]
    assert sql(node, "SELECT sum(size) / sum(pulses) FROM samples") == [(201,)]
    for each in (sample, thinned):
        assert each.weight * len(each.measured) == pytest.approx(len(particles), rel=0.01)
        late = np.mean(each.measured["offset_s"] > 54)
        assert late == pytest.approx(np.mean(particles.position > 54), abs=1.3 / len(each.measured) ** 0.5)
    rows = np.searchsorted(particles.position, sample.measured["offset_s"] - 1e-5)
    assert len(set(rows)) == 512
    for name in ("width_s", "heights", "areas", "flags", "label"):
        np.testing.assert_array_equal(sample.measured[name], getattr(particles, name)[rows])


@pytest.mark.parametrize(
    ("framing", "rate_hz", "sign"),
    [
        (Framing(), 24_000, 1),
        (Framing(bins=16, window_s=0.003, window_widths=0, centre_at=0.3), 24_000, -1),
        (Framing(bins=256, window_widths=5, windows_are_whole=True), 8000, 1),
    ],
)
def test_any_framing_encodes_the_sample_as_it_does_the_stream(framing, rate_hz, sign):
    instrument = seawater(rate_hz=rate_hz)
    trigger = instrument.trigger.model_copy(update={"polarity": "auto"})
    instrument = instrument.model_copy(update={"trigger": trigger})
    signal = sign * water(2, rate_hz=rate_hz, rate_per_s=40, mixture={"silica-10um": 1}).samples
    scanning = scan(InMemory(instrument, "stream", [signal]), framing=framing)
    sampler = Sampler(scanning.front_end, 1000)
    [batch] = scanning.batches()
    sampler.add(batch)
    measured, waveforms = sampler.close(0, 0)[0].unpack(4, 0)
    windows = InMemory(instrument, "sample", as_windows(measured, waveforms), segmented=True)
    again, rows = (
        scan(windows, framing=framing).pulses(),
        batch.pulses.position.searchsorted(measured["offset_s"] - 1e-5),
    )
    assert np.abs(again.shape - batch.pulses.shape[rows].astype(int)).mean() < 1
    assert np.abs(again.summary - batch.pulses.summary[rows]).mean() < 0.01
    np.testing.assert_array_equal(again.flags, batch.pulses.flags[rows])


def test_at_the_quota_the_sample_halves_with_age_and_every_interval_keeps_some(
    tmp_path, samples, monkeypatch
):
    settings = "[intervals]\nlength_s = 5\n[storage]\nsample_per_minute = 3072\nwaveforms_per_minute = 0"
    node = new_node(tmp_path / "node", None, settings)
    monkeypatch.setattr(StorageSettings, "quota_mb", property(lambda _: 3.8), raising=False)
    for _ in range(32):
        run_node(node, [samples])
    kept = [each for (each,) in sql(node, "SELECT sum(pulses) FROM samples GROUP BY run ORDER BY run")]
    assert len(kept) == 32
    assert kept == sorted(kept)
    assert kept[-1] == 256 >= 8 * kept[0]
    assert {32, 64, 128} < set(kept)
    assert sql(node, "SELECT count(*) FROM blocks")[0][0] > 3
    assert (node / "records.sqlite").stat().st_size <= 1.9e6


def test_a_link_sends_the_layers_that_fit_or_else_first_layers_far_apart(tmp_path, samples):
    node = new_node(tmp_path / "node", None, "[intervals]\nlength_s = 1\n[storage]\nsample_per_minute = 2400")
    run_node(node, [samples])

    def sent(credit):
        after, rows = 0, []
        with Records(node) as records:
            while credit > 0 and (after := Outbox(records).next_layer(after, credit)):
                [(*row, size)] = records.rows("SELECT number, layer, size FROM samples WHERE id = ?", after)
                rows, credit = [*rows, tuple(row)], credit - size
        return rows

    assert sent(1e9) == [(number, layer) for number in range(5) for layer in range(3)]
    assert sent(10 * 3216) == [(number, layer) for number in range(5) for layer in range(2)]
    assert sent(2 * 3216) == [(2, 0), (4, 0)]
