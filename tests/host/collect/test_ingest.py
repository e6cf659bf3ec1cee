"""From a node's outbox into the store, with no broker in between."""

import base64
import json
import random
import sqlite3
import zlib

import numpy as np
import pandas as pd
import pytest

from edge.contracts.errors import PolarpulseError
from edge.contracts.settings import buoy_names
from edge.records.reader import Records
from edge.records.shore.folder import buoy_folder
from edge.records.shore.writer import ShoreWriter
from host.collect import ingest
from host.store import folders as stores
from tests.host.export.nodes import host
from tests.support.commands import refusal
from tests.support.fleet import SETTINGS, count, deliver, messages_of, reasons, sql
from tests.support.simulated_water import intervals_of, run_node, water


def alerts_of(folder):
    with Records(folder) as records:
        return records.alerts(), records.raised_alerts()


def first(buoy, stream):
    return next(message for message in messages_of(buoy) if message[0].endswith(stream))


def test_the_shore_has_the_nodes_own_figures(buoy, store, tmp_path):
    deliver(store, messages_of(buoy))
    ashore = store / "north"
    assert len(intervals_of(buoy)) == 8
    assert intervals_of(ashore) == intervals_of(buoy)
    assert intervals_of(ashore, period="day") == intervals_of(buoy, period="day")
    assert alerts_of(ashore) == alerts_of(buoy)
    assert alerts_of(ashore)[1]
    for options in (["--per", "interval"], ["--waveforms"]):
        for folder, name in ((buoy, "node.csv"), (ashore, "shore.csv")):
            host("export", folder, "--out", tmp_path / name, *options)
        assert len(pd.read_csv(tmp_path / "shore.csv")) > 8
        assert (tmp_path / "shore.csv").read_bytes() == (tmp_path / "node.csv").read_bytes()
    host("report", ashore, "--out", tmp_path / "shore.html")
    assert "total above 10 per s" in (tmp_path / "shore.html").read_text()


def test_any_client_can_read_an_intervals_figures(buoy):
    row, interval = json.loads(first(buoy, "interval")[1])["rows"][0], intervals_of(buoy)[0]
    found = interval.total.concentration_per_ml
    assert row["quantity"] == "concentration_per_ml"
    assert row["total"] == pytest.approx([interval.total.count, found.value, found.low, found.high], rel=1e-3)
    assert list(row["classes"]) == list(interval.classes)


def test_settings_go_again_only_when_they_change(buoy, store):
    (buoy / "node.toml").write_text(SETTINGS.partition("[[alerts]]")[0].replace("54.18", "55"))
    run_node(buoy, [water(0.5).samples])
    rows = json.loads(first(buoy, "run")[1])["rows"]
    assert [("settings" in row, "instrument" in row) for row in rows] == [(1, 1), (0, 0), (1, 0)]
    deliver(store, messages_of(buoy))
    assert "latitude = 55" in (store / "north" / "node.toml").read_text()
    # The alert is no longer watched, so it no longer stands.
    assert alerts_of(store / "north") == alerts_of(buoy) == (alerts_of(buoy)[0], [])


def test_lost_repeated_and_shuffled_messages_end_in_each_row_once(buoy, store):
    messages = [*messages_of(buoy, rows=1), *messages_of(buoy, rows=3)]
    messages, chance = [each for each in messages if "waveform" not in each[0]], random.Random(1)
    for _ in range(4):
        counts = deliver(store, chance.sample(messages, len(messages) // 2))
        assert not counts["set_aside"]
        if count(store / "north"):
            assert intervals_of(store / "north") == intervals_of(buoy)[: count(store / "north")]
    deliver(store, messages)
    assert intervals_of(store / "north") == intervals_of(buoy)
    assert alerts_of(store / "north") == alerts_of(buoy)
    assert deliver(store, messages) == {"repeated": len(messages)}


def test_a_clock_that_is_set_later_corrects_what_is_ashore(buoy, store):
    sql(buoy, "UPDATE anchors SET quality = 'unsynchronised', utc_ns = monotonic_ns")
    deliver(store, messages_of(buoy))
    assert intervals_of(store / "north")[0].start_utc.year < 2000
    sql(buoy, "INSERT INTO clock_fixes SELECT NULL, boot_id, 0, ? FROM runs LIMIT 1", 1_800_000_000 * 10**9)
    deliver(store, messages_of(buoy))
    assert intervals_of(store / "north") == intervals_of(buoy)
    assert {each.clock for each in intervals_of(store / "north")} == {"corrected"}


def test_a_new_database_adds_to_what_is_ashore(buoy, store):
    old, before = list(messages_of(buoy)), intervals_of(buoy)
    deliver(store, old)
    for path in buoy.glob("records.sqlite*"):
        path.unlink()
    after = run_node(buoy, [water(1, rate_per_s=2, seed=2).samples])
    deliver(store, [*messages_of(buoy), *old])
    ashore = intervals_of(store / "north")
    assert ashore[:8] == before
    assert [(each.run, each.total, each.start_utc) for each in ashore[8:]] == [
        (3, each.total, each.start_utc) for each in after
    ]
    assert alerts_of(store / "north")[1] == []


def test_a_damaged_interval_holds_back_no_other(buoy, store, capsys):
    sound = intervals_of(buoy)
    sql(buoy, "UPDATE intervals SET statistics = x'00' WHERE id = 3")
    deliver(store, messages_of(buoy, rows=1))
    assert intervals_of(store / "north") == sound[:2] + sound[3:]
    assert "interval 2 of run 1 is damaged" in capsys.readouterr().err


def packed(data):
    return base64.b64encode(zlib.compress(data)).decode()


def with_row(**changes):
    def change(message):
        message["rows"][-1] |= changes

    return change


def not_numbers(message):
    row = message["rows"][-1]
    size = len(zlib.decompress(base64.b64decode(row["statistics"])))
    row["statistics"] = packed(np.full(size // 8, np.nan).tobytes())


@pytest.mark.parametrize(
    ("stream", "fault", "reason"),
    [
        ("interval", b"{", "Invalid JSON"),
        ("interval", b"\xff\x00", "Invalid JSON"),
        pytest.param("interval", b"[" * 100_000, "Invalid JSON", id="nested"),
        pytest.param("interval", b" " * 1_000_001, "the limit is 1,000,000", id="oversized"),
        ("interval", b'{"version": 3}', "upgrade polarpulse"),
        ("interval", lambda message: message["rows"].reverse(), "do not rise"),
        ("interval", with_row(first_frame=2**70), "first_frame"),
        ("interval", with_row(end_frame=2**52), "decades"),
        ("interval", with_row(dead_channels=[4]), "channel that is not there"),
        ("interval", with_row(number=0), "under another seq"),
        ("interval", with_row(statistics="AAAA"), "not zlib"),
        ("interval", with_row(statistics=packed(bytes(8))), "not the sums"),
        ("interval", with_row(statistics=packed(bytes(1_000_000))), "unpacks to more"),
        ("interval", not_numbers, "not the sums"),
        ("run", with_row(instrument={"name": "x"}), "instrument:"),
        ("run", lambda message: message["rows"][0].pop("settings") and None, "lacks its instrument"),
        ("model", with_row(manifest=packed(b"{")), "not JSON"),
        ("sample", with_row(pulses=1), "is not 1 pulses"),
        ("sample", with_row(layout=2), "upgrade polarpulse"),
        ("sample", with_row(waveforms=""), "has no waveforms"),
        ("sample", with_row(pulses=1, measured="/" * 64, waveforms="/" * 204), "no pulse has"),
        ("waveform", with_row(data=packed(bytes(20))), "whole number of frames"),
        ("waveform", with_row(data=packed(b"\xff" * 16)), "not finite"),
    ],
)
def test_a_malformed_message_is_set_aside_and_displaces_nothing(template_buoy, store, stream, fault, reason):
    messages = list(messages_of(template_buoy))
    at = next(index for index, (source, _) in enumerate(messages) if source.endswith(stream))
    if callable(fault):
        fault(message := json.loads(messages[at][1]))
        fault = json.dumps(message).encode()
    messages.insert(at, (messages[at][0], fault))
    assert deliver(store, messages)["set_aside"] == 1
    assert reason in reasons(store)[0]
    assert intervals_of(store / "north") == intervals_of(template_buoy)


def test_an_unforeseen_failure_sets_one_row_aside_and_stores_no_part_of_it(buoy, store, monkeypatch):
    take = ShoreWriter._add_interval
    with monkeypatch.context() as patch:
        patch.setattr(
            ShoreWriter, "_add_interval", lambda *given: take(*given) and bool(1 / (given[2].seq - 3))
        )
        assert deliver(store, messages_of(buoy))["waveform"]
    assert "ZeroDivisionError" in reasons(store)[0]
    assert count(store / "north") == 7
    deliver(store, messages_of(buoy))
    assert sorted(intervals_of(store / "north"), key=lambda one: (one.run, one.start_s)) == intervals_of(buoy)


def test_a_topic_cannot_name_a_place_outside_the_store(buoy, store):
    payload = first(buoy, "run")[1]
    deliver(
        store, [("polarpulse/../run", payload), ("polarpulse//run", payload), ("polarpulse/a/b", payload)]
    )
    assert len(reasons(store)) == 3
    assert buoy_names(store) == []


def test_what_is_set_aside_cannot_fill_the_disk(store, monkeypatch):
    monkeypatch.setattr(stores, "MAX_SET_ASIDE", 10)
    deliver(store, [("polarpulse/north/run", b"%d" % number * 200_000) for number in range(25)])
    kept = list((store / "_set-aside").glob("*.bin"))
    assert 9 <= len(kept) <= 10
    assert {path.stat().st_size for path in kept} == {100_000}


def test_one_buoys_damaged_records_stop_no_other(buoy, store, capsys, monkeypatch):
    monkeypatch.setattr(ingest, "MAX_OPEN", 1)
    (buoy_folder(store, "north") / "records.sqlite").write_bytes(b"damaged" * 1000)
    fleet = [list(messages_of(buoy, name)) for name in ("north", "south", "west")]
    assert deliver(store, [each for turn in zip(*fleet, strict=True) for each in turn])["not_stored"]
    assert (count(store / "south"), count(store / "west")) == (8, 8)
    assert "north will send again" in capsys.readouterr().err


def test_a_node_is_never_taken_for_a_stores_folder(buoy):
    with pytest.raises(PolarpulseError, match="a node's own folder"):
        buoy_folder(buoy.parent, "north")
    assert (buoy / "node.toml").read_text() == SETTINGS


def test_a_store_stands_for_its_only_buoy_and_exports_intervals(buoy, store, tmp_path):
    deliver(store, messages_of(buoy))
    assert host("export", store, "--out", tmp_path / "all.csv")["intervals"] == 8
    assert host("export", store, "--out", tmp_path / "all.nc")["intervals"] == 8
    deliver(store, messages_of(buoy, "south"))
    with pytest.raises(PolarpulseError, match=r"2 nodes, and this needs one; name it, as in .*north"):
        host("export", store, "--out", tmp_path / "all.fcs")


def test_a_buoys_folder_ashore_is_not_taken_for_the_node(buoy, store):
    deliver(store, messages_of(buoy))
    for verb in ("run", "link", "status"):
        assert "not the node itself" in refusal("edge", verb, store / "north")
    with pytest.raises(PolarpulseError, match="not the node itself"):
        host("configure", "--to", store / "north", "--set", "intervals.length_s=7")


def test_a_failure_of_the_disk_within_a_batch_is_not_taken_for_a_bad_row(template_buoy, store, monkeypatch):
    add, failures = ShoreWriter._add_interval, [sqlite3.OperationalError("disk I/O error")]

    def failing_once(*given):
        if failures:
            raise failures.pop()
        return add(*given)

    monkeypatch.setattr(ShoreWriter, "_add_interval", failing_once)
    counts = deliver(store, messages_of(template_buoy))
    assert (counts["not_stored"], counts["set_aside"], count(store / "north")) == (1, 0, 0)
