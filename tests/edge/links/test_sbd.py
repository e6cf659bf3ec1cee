from binascii import crc_hqx
from dataclasses import astuple, replace
from enum import IntFlag
from typing import get_args

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from edge.contracts.intervals import WARNINGS, Abundance, Estimate, QcFlag
from edge.contracts.readings import QUANTITIES
from edge.contracts.satellite import IntervalKey, SbdAlert, SbdHeartbeat, SbdMetadata
from edge.links.iridium import sbd
from edge.links.iridium.sbd_fields import BitReader, BitWriter
from edge.records.clock import Quality
from tests.support.scheduled import one_cycle
from tests.support.simulated_water import intervals_of

KEYS = [IntervalKey(8640, 2), IntervalKey(8641, 0), IntervalKey(8641, 1)]


@pytest.fixture(scope="module")
def interval(tmp_path_factory):
    return intervals_of(one_cycle(tmp_path_factory.mktemp("node")))[0]


def packed(interval):
    return list(sbd.pack_reports("north", "abcdef01", KEYS, interval, 77, 123.9))


def sealed(body):
    return body + crc_hqx(body, 0xFFFF).to_bytes(2, "big")


def test_eight_classes_with_limits_and_health_fit_100_bytes_and_decode_alone(interval):
    interval = replace(interval, warnings=tuple(WARNINGS))
    (payload,) = packed(interval)
    assert len(payload) <= 100
    tag, found = sbd.unpack(payload)
    assert (tag, found.database, found.legend, found.storage_days) == (sbd.name_tag("north"), "abcd", 77, 123)
    assert (found.first, found.last, found.intervals) == (KEYS[0], KEYS[-1], 3)
    assert (found.start_s, found.span_s) == (interval.start_utc.timestamp(), 1)
    assert interval.model_id.startswith(found.model)
    for name in ("clock", "origin", "model_origin", "flags", "warnings", "closed", "shares_corrected"):
        assert getattr(found, name) == getattr(interval, name)
    assert found.live_s == pytest.approx(interval.live_s, rel=0.006)
    assert found.trigger_noise == pytest.approx(interval.health.trigger_noise, rel=0.005)
    assert found.coincident_share == pytest.approx(interval.health.coincident_share, abs=0.008)
    sent = (interval.total, interval.unknown, *interval.classes.values())
    assert len(sent) == 10
    for ours, theirs in zip((found.total, found.unknown, *found.classes), sent, strict=True):
        assert (ours.count, ours.share, ours.rate_per_s) == (theirs.count, None, None)
        exact = theirs.concentration_per_ml
        assert ours.concentration_per_ml.value == pytest.approx(exact.value, abs=0.002 * exact.high)


@given(st.floats(2e-5, 4e9), st.floats(0, 1), st.floats(0, 1))
@example(3.0, 0.0, 0.0)
def test_limits_only_widen_and_by_under_a_hundredth_of_the_upper(high, value, low):
    exact = Estimate(high * value, high * value * low, high)
    (bits := BitWriter()).put_estimate(exact)
    found = BitReader(bits.packed()).take_estimate()
    assert exact.high * (1 - 1e-12) <= found.high <= exact.high * 1.0083
    assert exact.low - 0.008 * high <= found.low <= exact.low * (1 + 1e-12)
    assert found.low <= found.value <= found.high
    assert found.value == pytest.approx(exact.value, abs=0.002 * high)
    assert exact.value or not found.value


@given(st.integers(0, 10**12))
@example(1023)
@example(2047)
def test_counts_are_exact_to_1023_and_then_within_a_thousandth(count):
    (bits := BitWriter()).put_count(count)
    assert abs(BitReader(bits.packed()).take_count() - count) <= (count > 1023) * count / 1000


def test_lower_bounds_rates_and_what_is_not_known_stay_so(interval):
    total = Abundance(5, rate_per_s=Estimate(900, 800, None))
    bare = replace(interval, total=total, classes={}, unknown=None, model_id=None, lower_bound=True)
    (payload,) = packed(bare)
    found = sbd.unpack(payload)[1]
    assert (found.model, found.unknown, found.classes, found.total.concentration_per_ml) == (
        None,
        None,
        (),
        None,
    )
    assert 890 < found.total.rate_per_s.value <= 900
    assert found.total.rate_per_s.high is None
    for estimate in (None, Estimate(1e10, 1e9, 1e11), Estimate(1, 0, float("nan"))):
        (payload,) = packed(replace(bare, total=Abundance(0, rate_per_s=estimate), lower_bound=False))
        assert sbd.unpack(payload)[1].total == Abundance(0)


@pytest.mark.parametrize("total", [Estimate(50, 40, 60), Estimate(50, 40, None), None])
@pytest.mark.parametrize("lower_bound", [False, True])
def test_each_estimate_is_unknown_open_or_bounded_on_its_own(interval, total, lower_bound):
    estimates = [None, Estimate(7, 0, 20), Estimate(7, 3, None), Estimate(7, 0, None), Estimate(0, 0, None)]
    classes = {str(at): Abundance(at, concentration_per_ml=each) for at, each in enumerate(estimates)}
    whole = replace(interval, total=Abundance(9, concentration_per_ml=total), lower_bound=lower_bound)
    found = sbd.unpack(packed(replace(whole, classes=classes))[0])[1]
    for ours, sent in zip((found.total, *found.classes), (total, *estimates), strict=True):
        estimate = ours.concentration_per_ml
        assert (estimate and astuple(estimate)) == (sent and pytest.approx(astuple(sent), abs=0.6))


def test_every_warning_has_a_bit(interval, monkeypatch):
    assert max(QcFlag) < 1 << sbd.WARNING_BITS
    names = tuple(f"w{bit}" for bit in range(20))
    monkeypatch.setattr(sbd, "QcFlag", IntFlag("QcFlag", [name.upper() for name in names]))
    monkeypatch.setattr(sbd, "WARNINGS", names)
    (payload,) = packed(replace(interval, warnings=names[1::2]))
    assert (len(payload), sbd.unpack(payload)[1].warnings) == (100, names[1::2])


def test_only_a_report_with_a_later_warning_needs_a_later_shore(interval):
    for warning, kind in (("unknown_rise", 0x21), ("wrong_rate", 0x25)):
        (payload,) = packed(replace(interval, warnings=(warning,)))
        assert (payload[0], sbd.unpack(payload)[1].warnings) == (kind, (warning,))


def test_more_classes_take_more_messages_that_each_stand_alone(interval):
    classes = {f"class {number}": replace(interval.total, count=number) for number in range(200)}
    payloads = packed(replace(interval, classes=classes))
    assert (len(payloads), max(map(len, payloads))) == (25, 100)
    parts = [sbd.unpack(payload)[1] for payload in payloads]
    assert [one.count for part in parts for one in part.classes] == list(range(200))
    assert {part.total.count for part in parts} == {interval.total.count}


def test_every_clock_and_test_has_a_code(interval):
    assert set(sbd.CLOCKS) == set(get_args(Quality))
    assert set(sbd.TESTS) == set(interval.flags)


def test_no_payload_is_over_340_bytes_or_begins_as_rb_does(interval):
    alert = SbdAlert("abcd", 3, 2**40, 1_780_000_000, "藻" * 100 + " above 1 per mL", True, "x" * 500)
    legend = SbdMetadata("rig", "V", "0" * 16, classes=tuple(f"{number**9:x}" for number in range(200)))
    payloads = [
        *packed(interval),
        *sbd.pack_metadata("RB" + "n" * 61, legend)[1],
        sbd.pack_alert("RB", alert),
        sbd.pack_heartbeat("RB", SbdHeartbeat(-5, True, False, None)),
    ]
    assert max(map(len, payloads)) == 340
    assert all(payload[0] != 0x52 for payload in payloads)
    *_, long, beat = (sbd.unpack(payload)[1] for payload in payloads)
    assert (long.name, long.frame, beat) == (alert.name, 2**40, SbdHeartbeat(0, True, False, None))


def test_any_flipped_bit_or_lost_end_is_refused(interval):
    (payload,) = packed(interval)
    flipped = (int.from_bytes(payload, "big") ^ 1 << bit for bit in range(800))
    for damaged in (*(each.to_bytes(100, "big") for each in flipped), *(payload[:n] for n in range(100))):
        with pytest.raises(ValueError, match=r"checksum|bytes long"):
            sbd.unpack(damaged)


def test_what_passes_the_checksum_is_checked_too(interval):
    body, legend = packed(interval)[0][:-2], sbd.pack_metadata("north", SbdMetadata("rig", "V"))[1][0][:-2]
    for wrong, message in [
        (b"\x41" + body[1:], "upgrade polarpulse"),
        (body[:50], "ends too soon"),
        (body + b"\0", "longer than"),
        (body[:4] + b"\xff" * 94, "no meaning"),
        (legend.replace(b"north", b"south"), "not its sender's"),
    ]:
        with pytest.raises(ValueError, match=message):
            sbd.unpack(sealed(wrong))


def test_readings_take_the_bytes_planned_and_keep_their_precision(interval):
    readings = {name: 0.3 * one.lowest + 0.7 * one.highest for name, one in QUANTITIES.items()}
    (plain,), (payload,) = packed(interval), packed(replace(interval, readings=readings))
    assert len(payload) == len(plain) + sbd.readings_bytes(readings)
    for name, value in sbd.unpack(payload)[1].readings.items():
        span = QUANTITIES[name].highest - QUANTITIES[name].lowest
        assert abs(value - readings.pop(name)) < (2e-5 if name.endswith("itude") else span / 100_000)
    assert not readings
    with pytest.raises(ValueError, match="half a position"):
        sbd.unpack(*packed(replace(interval, readings={"latitude": 5})))
