"""A page says when samples, the collector or an alert have stopped."""

import os
import time
from dataclasses import replace
from datetime import UTC, datetime, timedelta

import pytest

from edge.contracts.intervals import Qartod, QcFlag
from edge.contracts.messages import as_fields, to_json
from edge.contracts.satellite import IntervalKey, SbdAlert, SbdHeartbeat
from edge.links.context import read_health
from edge.links.iridium import sbd
from edge.links.mqtt.messages import topic
from edge.records.reader import Records
from edge.records.satellite import add_messages
from edge.records.shore.folder import buoy_folder
from host.store import overview
from host.store.alerts import alert_history
from host.store.folders import last_listened, mark_listening
from host.web.timelines import series_of
from tests.host.web.dashboard.seasons import add_minutes, restart_at
from tests.host.web.dashboard.test_pages import text_of, timeline_of
from tests.support.fleet import deliver, messages_of, sql
from tests.support.simulated_water import intervals_of, run_node, water

HOURS = timedelta(hours=9)


def sampled(node, ago, clock="synchronised"):
    """One passing minute that ended so long ago."""
    first, *_ = restart_at(node, datetime.now(UTC) - ago - timedelta(minutes=1), clock)
    add_minutes(node, [0], lambda _: first | {"faults": 0})
    sql(node, "DELETE FROM samples")
    sql(node, "UPDATE runs SET settings = json_set(settings, '$.intervals.length_s', 60)")


def ashore(node, store, name, behind=timedelta(0), clock="synchronised"):
    """With a heartbeat just now, from a buoy whose clock is so far behind."""
    beat = as_fields(read_health(node, running=True))
    beat |= {"version": 1, "clock": clock, "token": "a", "sent": {}, "database": None}
    beat["time_utc"] = (datetime.now(UTC) - behind).isoformat()
    counts = deliver(store, [*messages_of(node, name), (topic(name, "heartbeat"), to_json(beat))])
    assert not counts["set_aside"]
    return store / name


def test_a_buoy_whose_samples_stopped_is_flagged_and_comes_first(node, tmp_path):
    store = tmp_path / "store"
    sampled(node, timedelta(0))
    ashore(node, store, "a-live")
    sampled(node, HOURS)
    ashore(node, store, "b-stopped")
    stopped, live = text_of(store, "/").split(" a-live ")
    assert ("no new data" in stopped, "out of date" in stopped, "online" in stopped) == (True, True, False)
    assert ("online" in live, "out of date" in live) == (True, False)


def test_a_wrong_clock_or_a_schedule_is_no_stall(node, tmp_path):
    sampled(node, HOURS, "unsynchronised")
    assert overview.read_overview("a", ashore(node, tmp_path, "a", HOURS, "unsynchronised")).state == "online"
    assert (
        overview.read_overview("b", ashore(node, tmp_path, "b", clock="unsynchronised")).state
        == "no new data"
    )
    schedule = """json('{"sample_s": 60, "every_s": 43200}')"""
    sql(node, f"UPDATE runs SET settings = json_set(settings, '$.schedule', {schedule})")
    assert overview.read_overview("c", ashore(node, tmp_path, "c", clock="unsynchronised")).state == "online"


@pytest.mark.parametrize(
    ("ago_s", "state", "is_live"), [(0, "running", True), (60, "running", False), (900, "no new data", False)]
)
def test_a_running_node_without_samples_is_not_live(node, monkeypatch, ago_s, state, is_live):
    monkeypatch.setattr(overview, "is_running", lambda _: True)
    sampled(node, timedelta(seconds=ago_s))
    assert overview.read_overview("north", node).state == state
    assert ("Not live" not in text_of(node, "/buoy/north/pulses")) == is_live


def test_samples_dated_in_the_future_are_as_old_as_their_commit(node, monkeypatch):
    monkeypatch.setattr(overview, "is_running", lambda _: True)
    sampled(node, -HOURS)
    # A reader would renew an empty log.
    with Records(node):
        for path in node.glob("records.sqlite*"):
            os.utime(path, (time.time() - 900,) * 2)
        assert overview.read_overview("north", node).state == "no new data"


def test_a_heartbeat_by_satellite_means_that_summaries_have_stopped(tmp_path):
    now = int(time.time())
    add_messages(
        folder := buoy_folder(tmp_path, "north"), [(b"beat", now, SbdHeartbeat(now, True, False, 9))]
    )
    assert overview.read_overview("north", folder).state == "no new data"


def test_a_stopped_collector_is_named_and_no_buoy_is_blamed(node, tmp_path):
    sampled(node, HOURS)
    folder = ashore(node, store := tmp_path / "store", "north", behind=HOURS)
    mark_listening(store, "broker")
    text = text_of(store, "/")
    assert ("silent" in text, "Nothing is being collected" in text) == (True, False)
    stopped = (datetime.now(UTC) - HOURS).timestamp()
    os.utime(store / ".listening-broker", (stopped, stopped))
    assert overview.read_overview("north", folder).state == "not collected"
    for address in ("/", "/buoy/north"):
        assert "Nothing is being collected from the broker" in text_of(store, address)
    mark_listening(store, "broker")
    assert datetime.now(UTC) - last_listened(store)["broker"] < timedelta(minutes=1)


def test_a_failed_interval_has_no_figure_and_a_misfit_marks_only_classes(node):
    first, *_ = restart_at(node)
    add_minutes(node, range(2), lambda at: first | {"faults": int((QcFlag.MISFIT, QcFlag.DEAD_CHANNEL)[at])})
    total, one, _ = timeline_of(node).charts(series_of(["dunaliella"]), "rate")
    assert ("suspect" in total.readings[0], "suspect" in one.readings[0]) == (False, True)
    assert total.readings[1] == one.readings[1] == "failed a test"
    assert "not known Quality" in text_of(node, "/")


def alerts(folder):
    with Records(folder) as records:
        changes, standing = alert_history(records)
    return [(one.name, one.raised) for one in changes], [one.name for one in standing]


OLD = "total above 10 per s"


def test_an_alert_that_a_node_dropped_in_silence_ends_with_the_run_that_lacks_it(node, tmp_path):
    assert alerts(node) == ([(OLD, True)], [OLD])
    settings = node / "node.toml"
    settings.write_text(settings.read_text().replace("above_per_s = 10", "above_per_s = 1000"))
    run_node(node, [water(0.5, rate_per_s=60).samples])
    # As version 0.1 leaves its records.
    sql(node, "DELETE FROM alerts WHERE NOT raised")
    sql(node, "UPDATE anchors SET utc_ns = utc_ns + 3600e9 WHERE run = 2")
    deliver(tmp_path / "store", messages_of(node))
    for folder in (node, tmp_path / "store/north"):
        assert alerts(folder) == ([(OLD, True), (OLD, False)], [])
        with Records(folder) as records:
            assert alert_history(records).changes[-1].time_utc == intervals_of(folder, run=2)[0].start_utc


def test_an_alert_that_the_node_forgot_ends(node):
    sql(node, "DELETE FROM memory")
    assert alerts(node) == ([(OLD, True), (OLD, False)], [])


@pytest.mark.parametrize(
    ("later", "standing"),
    [
        ([(2, "total above 5 per s", True)], ["total above 5 per s"]),
        ([(2, "total above 20 per s", True)], ["total above 20 per s"]),
        # Two levels of one class, both set.
        ([(1, "total above 20 per s", True)], [OLD, "total above 20 per s"]),
        ([(2, "total above 20 per s", True), (3, "total above 20 per s", False)], [OLD]),
        ([(2, "silt above 5 per s", True)], [OLD, "silt above 5 per s"]),
    ],
)
def test_by_satellite_an_alert_gives_way_to_another_level_from_a_later_run(tmp_path, later, standing):
    news = [
        SbdAlert("abcd", run, at, 1000 + at, name, raised, "")
        for at, (run, name, raised) in enumerate([(1, OLD, True), *later])
    ]
    add_messages(folder := buoy_folder(tmp_path, "north"), [(repr(one).encode(), 0, one) for one in news])
    assert alerts(folder)[1] == standing


@pytest.mark.parametrize(
    ("level", "warnings", "ends"), [("1,000", (), True), ("10", (), False), ("1,000", ("fouling",), False)]
)
def test_by_satellite_an_alert_ends_once_sound_summaries_are_well_below_it(
    node, tmp_path, level, warnings, ends
):
    first = intervals_of(node)[0]
    flags = dict.fromkeys(first.flags, Qartod.SUSPECT if warnings else Qartod.PASS)
    total = replace(first.total, volume_ml=first.total.volume_ml * 600 / first.live_s)
    whole = replace(first, duration_s=600, live_s=600, total=total, flags=flags, warnings=warnings)
    payloads = list(sbd.pack_reports("north", "abcd", [IntervalKey(2, 0)], whole, 1, 9))
    messages = [(each, 0, sbd.unpack(each)[1]) for each in payloads]
    raised = SbdAlert("abcd", 1, 0, 1000, f"total above {level} per s", True, "")
    add_messages(folder := buoy_folder(tmp_path / "store", "north"), [(b"alert", 0, raised), *messages])
    assert (alerts(folder)[1] == []) == ends
