import sqlite3
from contextlib import closing
from dataclasses import replace
from datetime import datetime, timedelta, timezone

import numpy as np
import pytest

from edge.acquire.source import Anchor, Gap, Windows
from edge.contracts.errors import PolarpulseError
from edge.contracts.settings import read_settings
from edge.records.reader import Records
from edge.runtime.run import AcquisitionRun
from edge.updates.install import install_model
from host.store.grid import grid_of
from tests.support.bundles import variant
from tests.support.signals import seawater_counts
from tests.support.simulated_water import RATE_HZ, Replay, intervals_of, new_node, run_node, seawater, water

TWO_SECONDS = "[intervals]\nlength_s = 2\n"
NOON = datetime(2027, 3, 1, 12, tzinfo=timezone.utc)


@pytest.fixture(scope="module")
def samples():
    return water(9, rate_per_s=80).samples


def edit(node, statement, *values):
    with closing(sqlite3.connect(node / "records.sqlite")) as database, database:
        database.execute(statement, values)


def timeless(interval):
    return replace(interval, start_utc=None, end_utc=None, run=None)


def test_intervals_do_not_depend_on_blocks_or_commits(tmp_path, samples):
    def cut_into(frames):
        for part in np.split(samples, [5 * RATE_HZ + 7]):
            yield from np.split(part, range(frames, len(part), frames))
            yield Gap(1000)

    whole = run_node(new_node(tmp_path / "a", variant(), TWO_SECONDS), cut_into(10**6))
    hurried = TWO_SECONDS + "[storage]\ncommit_interval_s = 0.001\n[model]\nmax_latency_s = 0.001\n"
    assert list(map(timeless, run_node(new_node(tmp_path / "b", variant(), hurried), cut_into(333)))) == list(
        map(timeless, whole)
    )
    assert [each.start_s for each in whole] == [0, 2, 4, 6, 8]
    assert sum(each.duration_s for each in whole) == pytest.approx(9 + 2000 / RATE_HZ)


def test_hours_add_up_to_what_one_long_interval_gives_without_particles_or_bundle(tmp_path, samples):
    [long] = run_node(new_node(tmp_path / "long", variant()), [samples])
    node = new_node(tmp_path / "node", variant(), TWO_SECONDS)
    run_node(node, [samples])
    edit(node, "DELETE FROM blocks")
    next((node / "models").glob("*.pulsemodel")).unlink()
    edit(node, "UPDATE anchors SET utc_ns = ?", int(NOON.timestamp()) * 10**9)
    [hour] = intervals_of(node, period="hour")
    assert (hour.start_utc, hour.end_utc, hour.clock) == (NOON, NOON + timedelta(seconds=9), "replayed")
    assert (hour.live_s, hour.model_id, hour.origin) == (long.live_s, variant().model_id, "simulated")
    for name, kind in long.classes.items():
        assert hour.classes[name].count == kind.count
        assert vars(hour.classes[name].concentration_per_ml) == pytest.approx(vars(kind.concentration_per_ml))


def test_ranges_and_periods_go_by_each_intervals_middle(tmp_path, samples):
    node = new_node(tmp_path / "node", None, TWO_SECONDS)
    run_node(node, [samples])
    edit(node, "UPDATE anchors SET utc_ns = ?", int((NOON.timestamp() - 3.5) * 1e9))
    assert [each.duration_s for each in intervals_of(node, period="hour")] == [4, 5]
    assert [each.duration_s for each in intervals_of(node, period="day")] == [9]
    assert [each.start_s for each in intervals_of(node, start=NOON)] == [4, 6, 8]
    assert [each.start_s for each in intervals_of(node, end=NOON.replace(tzinfo=None))] == [0, 2]
    elsewhere = (NOON + timedelta(seconds=2)).astimezone(timezone(timedelta(hours=8)))
    assert [each.start_s for each in intervals_of(node, start=NOON, end=elsewhere)] == [4]
    with pytest.raises(PolarpulseError, match="hour or day"):
        grid_of("week")


def test_a_new_model_or_flow_ends_the_interval_and_is_never_added_to_the_old(tmp_path, samples, monkeypatch):
    first, second = variant(name="first"), variant(name="second")
    node = new_node(tmp_path / "node", first, "[intervals]\nlength_s = 4\n[model]\nmax_latency_s = 1e-9")
    monkeypatch.setattr("edge.runtime.run.POLL_S", 0)

    def items():
        yield samples[: 3 * RATE_HZ]
        install_model(node, second)
        yield None
        yield samples[3 * RATE_HZ :]

    intervals = run_node(node, items())
    assert [(each.start_s, each.model_id) for each in intervals] == [
        (0, first.model_id),
        *((start, second.model_id) for start in (3, 4, 8)),
    ]
    with Records(node) as records:
        assert intervals[0].total.count == sum(
            len(block[2]) for block in records.blocks() if block[1] == first.model_id
        )
    run_node(node, [samples])
    run_node(node, [samples], seawater(stream_radii=2))
    edit(node, "UPDATE anchors SET utc_ns = ?", int(NOON.timestamp()) * 10**9)
    assert [each.duration_s for each in intervals_of(node, period="day")] == [3, 15, 9]


def test_every_commit_holds_the_interval_of_its_particles(tmp_path, samples, monkeypatch):
    """What a reader sees at any moment is what a kill at that moment would leave."""
    node = new_node(tmp_path / "node", variant(), TWO_SECONDS + "[storage]\ncommit_interval_s = 1e-9\n")
    # Every block is then committed, and the writer's queue is short, however fast the machine is.
    monkeypatch.setattr("edge.runtime.run.POLL_S", 0)
    seen = []

    def items():
        for block in np.split(samples, 60):
            yield block
            live, frozen = (sqlite3.connect(folder / "records.sqlite") for folder in (node, copy))
            with closing(live), closing(frozen):
                live.backup(frozen)
            with Records(copy) as records:
                totals = records.totals()
            intervals = intervals_of(copy)
            assert sum(each.total.count + each.health.too_long for each in intervals) == totals["particles"]
            assert sum(each.duration_s for each in intervals) == pytest.approx(
                totals["samples_read"] / RATE_HZ
            )
            seen.extend(intervals[-1:])

    copy = new_node(tmp_path / "copy")
    assert all(each.closed for each in run_node(node, items()))
    assert any(each.total.count and not each.closed for each in seen)


def test_a_live_run_is_timed_by_its_anchors_or_failing_that_by_the_clock(tmp_path, samples):
    node = new_node(tmp_path / "node", None, TWO_SECONDS)
    head, tail = np.split(samples, [4 * RATE_HZ])
    first, _, third, *_ = run_node(
        node, [Anchor(10, 0), head, Anchor(4 * RATE_HZ, 100 * 10**9), tail], live=True
    )
    assert (third.start_utc - first.start_utc).total_seconds() == pytest.approx(100, abs=0.5)
    *_, last = run_node(node, [samples], live=True)
    assert abs(last.end_utc - datetime.now(timezone.utc)) < timedelta(minutes=5)


def test_a_gap_of_years_is_covered_by_a_bounded_number_of_intervals(tmp_path, samples):
    node = new_node(tmp_path / "node")
    AcquisitionRun(
        node, read_settings(node), Replay(seawater(), [samples, Gap(RATE_HZ * 10**8), samples])
    ).run()
    with Records(node) as records:
        spans = [(row["first_frame"], row["end_frame"]) for row in records.interval_rows(None, None, None)]
    assert len(spans) < 1010
    assert [first for first, _ in spans[1:]] == [end for _, end in spans[:-1]]
    assert spans[-1][1] == RATE_HZ * (10**8 + 18)


def test_segmented_pulses_give_shares_only(tmp_path):
    node = new_node(tmp_path / "node", variant(), "[intervals]\nlength_s = 0.1\n")
    source = Replay(seawater(rate_hz=200_000), [Windows(seawater_counts(40), 4000 * np.arange(41))])
    source.segmented = True
    AcquisitionRun(node, read_settings(node), source).run()
    [interval] = intervals_of(node)
    kinds = [*interval.classes.values(), interval.unknown]
    assert (interval.total.count, interval.live_s, interval.start_utc) == (40, 0, interval.end_utc)
    assert sum(kind.share.value for kind in kinds) == pytest.approx(1)
    assert all(kind.rate_per_s is kind.concentration_per_ml is None for kind in [interval.total, *kinds])


def test_a_damaged_interval_is_named(tmp_path, samples):
    node = new_node(tmp_path / "node", None, TWO_SECONDS)
    run_node(node, [samples])
    edit(node, "UPDATE intervals SET statistics = substr(statistics, 1, 50) WHERE number = 2")
    with pytest.raises(PolarpulseError, match="interval 2 of run 1 is damaged"):
        intervals_of(node)
