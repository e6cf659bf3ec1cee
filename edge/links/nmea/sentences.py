"""Intervals and alerts as proprietary NMEA 0183 sentences. The maker code, PLS, is not registered."""

import re
from collections.abc import Iterator
from datetime import datetime
from functools import reduce
from operator import xor

from edge.contracts.intervals import Abundance, Interval, QcFlag
from edge.records.reader import AlertEntry

MAX_SENTENCE_BYTES = 82
_PREFIX = "PPLS"
_POLL = re.compile(rb"\$(PPLSQ,?)(?:\*([0-9A-Fa-f]{2}))?$")
_RESERVED = b"$!*,\\^~"
_SERIALS = 100_000


def _checksum(body: bytes) -> int:
    return reduce(xor, body, 0)


def sentence(kind: str, *fields: object, text: str | None = None) -> bytes:
    """None is an empty field. `text` comes last, and loses its end if the line has no room for it."""
    body = ",".join([_PREFIX + kind, *map(_field, fields), *[""] * (text is not None)])
    for character in text or "":
        # The standard's own escape, for each byte of UTF-8.
        escaped = "".join(
            chr(byte) if 0x20 <= byte < 0x7F and byte not in _RESERVED else f"^{byte:02X}"
            for byte in character.encode()
        )
        if len(body + escaped) > MAX_SENTENCE_BYTES - len("$*hh\r\n"):
            break
        body += escaped
    return f"${body}*{_checksum(body.encode()):02X}\r\n".encode()


def _field(value: object) -> str:
    """Four significant digits, and no exponent, which few loggers read."""
    if isinstance(value, datetime):
        return f"{value:%Y%m%d,%H%M%S}"
    if isinstance(value, float):
        return f"{float(f'{min(value, 9.999e9):.4g}'):.6f}".rstrip("0").rstrip(".")
    return "" if value is None else str(int(value) if isinstance(value, int) else value)


def is_poll(line: bytes) -> bool:
    """Whatever came before the `$` is noise. The checksum may be left out, but not be wrong."""
    found = _POLL.search(line)
    return bool(found and (not found[2] or int(found[2], 16) == _checksum(found[1])))


def interval_sentences(row_id: int, interval: Interval) -> Iterator[bytes]:
    serial, health = row_id % _SERIALS, interval.health
    per_ml = any(each.concentration_per_ml for each in (interval.total, *interval.classes.values()))

    def abundance(number: object, name: str, found: Abundance) -> bytes:
        estimate = found.concentration_per_ml if per_ml else found.rate_per_s
        limits = (getattr(estimate, part, None) for part in ("value", "low", "high"))
        return sentence("C", serial, number, found.count, *limits, "ML" if per_ml else "S", text=name)

    yield sentence(
        "I",
        serial,
        interval.start_utc,
        interval.duration_s,
        interval.clock[:2].upper(),
        interval.origin[0].upper(),
        interval.model_id,
        interval.model_origin and interval.model_origin[0].upper(),
        len(interval.classes),
    )
    for number, (name, found) in enumerate(interval.classes.items(), start=1):
        yield abundance(number, name, found)
    if interval.unknown:
        yield abundance("U", "unknown", interval.unknown)
    yield abundance("T", "total", interval.total)
    shares = health.saturated_share, health.coincident_share, health.classified_share
    yield sentence(
        "H",
        serial,
        interval.flags["aggregate"],
        f"{sum(QcFlag[name.upper()] for name in interval.warnings):04X}",
        interval.live_s,
        health.trigger_noise,
        *(round(100.0 * share, 1) for share in shares),
    )


def alert_sentence(alert: AlertEntry) -> bytes:
    return sentence("A", alert.time_utc, alert.raised, text=alert.name)


def status_sentence(
    running: bool, has_problem: bool, storage_days: float | None, alerts: int | None
) -> bytes:
    return sentence("S", running, has_problem, None if storage_days is None else int(storage_days), alerts)
