"""The topics, and what a node says on them. docs/links.md describes every field."""

import base64
import hashlib
import json
import sqlite3
import zlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from edge.console import note
from edge.contracts.intervals import Abundance
from edge.records.clock import utc_from_microseconds
from edge.records.outbox import Outbox, Stream
from edge.records.schema import DamagedRecords, UnreachableRecords

# Of the messages that hold rows or positions. The others have not changed since version 1.
VERSION = 2
MOST_MESSAGE_BYTES = 1_000_000
# A longer message goes in parts, each of which a slow line carries before the broker loses patience.
UNDIVIDED_BYTES = 128_000
# A backlog goes in messages of about this size, so that an alert never waits long behind one.
BATCH_BYTES = 64_000
BATCH_ROWS = 60
_SETUP = ("instrument", "settings")

Fields = dict[str, Any]
# One that cannot be read is only a number.
Row = sqlite3.Row | Fields


def topic(name: str, *levels: object) -> str:
    """A node speaks on `topic(name, kind)`, and is spoken to on `topic(name, "to", ...)`."""
    return "/".join(map(str, ("polarpulse", name, *levels)))


def encode(fields: Fields, version: int = 1) -> bytes:
    return _compact({"version": version} | fields).encode()


def in_parts(kind: str, payload: bytes, most_bytes: int) -> list[tuple[str, bytes]]:
    """The kind and payload of the messages that carry this one, of which none is longer than `most_bytes`."""
    if len(payload) <= (most_bytes := min(most_bytes, UNDIVIDED_BYTES)):
        return [(kind, payload)]
    # Quoting doubles a piece at worst.
    text, room = payload.decode(), max(most_bytes // 2 - 100, 100)
    pieces = [text[start : start + room] for start in range(0, len(text), room)]
    head = {"kind": kind, "digest": hashlib.sha256(payload).hexdigest()[:16], "parts": len(pieces)}
    return [("part", encode(head | {"part": at, "text": each}, VERSION)) for at, each in enumerate(pieces)]


class Batch(NamedTuple):
    payload: bytes
    through: int


def next_batch(
    outbox: Outbox, stream: Stream, after: int, limit: int = BATCH_ROWS, aside: bool = False
) -> Batch:
    """A message that accounts for every row in (after, through]. `aside`: the database is an earlier one."""
    rows, size, through = [], 0, outbox.ends[stream]
    try:
        found: Sequence[Row] = outbox.rows(stream, after, limit)
    except DamagedRecords:
        found = [{"id": after + 1, "model_id": None}]
    for row in found:
        through = row["id"]
        rows.append(fields := _described(outbox, stream, row))
        if (size := size + len(_compact(fields))) > BATCH_BYTES:
            break
    head = {"database": outbox.database, "after": after, "through": through}
    if stream != "waveform":
        head |= {
            "after_mark": outbox.position(stream, after).mark,
            "mark": outbox.position(stream, through).mark,
        }
    return Batch(encode(head | ({"aside": True} if aside else {}) | {"rows": rows}, VERSION), through)


def _described(outbox: Outbox, stream: Stream, row: Row) -> Fields:
    """One bad row must not hold back all that follow it, so the shore is only told that it is bad."""
    fields: Fields = {"seq": row["id"]}
    if stream == "run":
        fields["mark"] = outbox.position(stream, row["id"]).mark
    elif stream == "model":
        fields["model_id"] = row["model_id"] and str(row["model_id"])
    try:
        if isinstance(row, dict):
            raise DamagedRecords("its page of the database is damaged")
        _compact(described := _DESCRIBE[stream](outbox, row))
    except UnreachableRecords:
        raise
    except Exception as error:
        note(f"not sent: {stream} {row['id']}: {error}")
        return fields | {"damaged": str(error)[:200]}
    return fields | described


def pack_waveform(data: bytes) -> bytes:
    """The floats' first bytes, then their second, and so on: whole counts then shrink to a third."""
    return zlib.compress(np.frombuffer(data, np.uint8).reshape(-1, 4).T.tobytes())


def unshuffle_waveform(planes: bytes) -> bytes:
    return np.frombuffer(planes, np.uint8).reshape(4, -1).T.tobytes()


def _run(outbox: Outbox, row: sqlite3.Row) -> Fields:
    fields = {
        key: row[key] for key in ("boot_id", "software", "source", "origin", "sample_rate_hz", "folder_stamp")
    }
    anchor = outbox.anchor(row["id"], -1)
    dark = json.loads(row["dark"] or "null", parse_constant=lambda _: None)
    fields |= {"cut": bool(row["cut"]), "dark": dark, "anchor": anchor and list(anchor)}
    setup = {key: json.loads(row[key]) for key in _SETUP}
    # A schedule makes dozens of runs a day, all alike.
    with suppress(Exception):
        (before,) = outbox.records.rows("SELECT * FROM runs WHERE id = ?", row["id"] - 1)
        # Unless the run before could not be sent.
        outbox.anchor(before["id"], -1)
        _compact({key: json.loads(before[key] or "null") for key in ("dark", *_SETUP)})
        setup = {key: value for key, value in setup.items() if before[key] != row[key]}
    return fields | setup


def _alert(outbox: Outbox, row: sqlite3.Row) -> Fields:
    return {
        "time_utc": _iso(row["start_us"]),
        "raised": bool(row["raised"]),
        **{key: row[key] for key in ("name", "message", "run", "frame")},
        **_timed(outbox, row["run"], row["frame"]),
    }


def _model(_: Outbox, row: sqlite3.Row) -> Fields:
    return {"manifest": _text(zlib.compress(row["manifest"].encode(), 9))}


def _clock_fix(_: Outbox, row: sqlite3.Row) -> Fields:
    return {key: row[key] for key in ("boot_id", "monotonic_ns", "offset_ns")}


def _interval(outbox: Outbox, row: sqlite3.Row) -> Fields:
    interval = outbox.figures(row)
    quantity = "concentration_per_ml" if interval.flow else "rate_per_s"
    return {
        "start_utc": _iso(row["start_us"]),
        "end_utc": _iso(row["end_us"]),
        "clock": interval.clock,
        "origin": interval.origin,
        "live_s": _rounded(interval.live_s),
        "quality": int(interval.flags["aggregate"]),
        "warnings": interval.warnings,
        "quantity": quantity,
        "total": _figures(interval.total, quantity),
        "unknown": interval.unknown and _figures(interval.unknown, quantity),
        "classes": {name: _figures(each, quantity) for name, each in interval.classes.items()},
        **{
            key: row[key]
            for key in ("model", "run", "number", "first_frame", "end_frame", "faults", "tested")
        },
        "closed": bool(row["closed"]),
        "dead_channels": json.loads(row["dead_channels"]),
        **_timed(outbox, row["run"], row["first_frame"]),
        "statistics": _text(row["statistics"]),
    }


def _waveform(outbox: Outbox, row: sqlite3.Row) -> Fields:
    run = outbox.run(row["run"])
    frame = 0 if run.segmented else int(row["time_s"] * run.instrument.sample_rate_hz)
    fields = {key: row[key] for key in ("run", "sample", "time_s")}
    return fields | _timed(outbox, run.id, frame) | {"data": _text(pack_waveform(row["data"]))}


_DESCRIBE: dict[Stream, Callable[[Outbox, sqlite3.Row], Fields]] = {
    "run": _run,
    "alert": _alert,
    "model": _model,
    "clock_fix": _clock_fix,
    "interval": _interval,
    "waveform": _waveform,
}


def _timed(outbox: Outbox, run: int, frame: int) -> Fields:
    anchor = outbox.anchor(run, frame)
    if anchor is None:
        raise DamagedRecords(f"run {run} has no time")
    return {"run_mark": outbox.run_mark(run), "anchor": list(anchor)}


def _figures(abundance: Abundance, quantity: str) -> list[float | None]:
    estimate = getattr(abundance, quantity)
    limits = (estimate.value, estimate.low, estimate.high) if estimate else (None, None, None)
    return [abundance.count, *map(_rounded, limits)]


def _rounded(value: float | None) -> float | None:
    return float(f"{value:.4g}") if value is not None and np.isfinite(value) else None


def _iso(microseconds: int) -> str:
    return utc_from_microseconds(microseconds).isoformat(timespec="milliseconds").replace("+00:00", "Z")


def _text(data: bytes) -> str:
    return base64.b64encode(data).decode()


def _compact(fields: Fields) -> str:
    return json.dumps(fields, separators=(",", ":"), allow_nan=False)
