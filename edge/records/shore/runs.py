"""Which of the shore's runs a buoy's row belongs to. Restored and cloned nodes use a run's number again.

Messages of version 2 name the run by its mark. Those of version 1 give only its number, so there the row's
anchor decides: no two runs have the same, and a row is never filed where any interval would change its time.
"""

import json
from contextlib import suppress
from typing import Any

from edge.console import note
from edge.contracts.messages import MalformedMessage, MqttInterval, MqttRun, MqttWaveform, RowBatch, TimedRow
from edge.records.shore.progress import OutOfOrder, RunSetup, StreamProgress
from edge.records.tables import TableWriter

_COPIED = ("boot_id", "software", "source", "origin", "cut", "sample_rate_hz")
_DESCRIPTION = ", ".join((*_COPIED, "instrument", "settings", "dark"))
_HAS_ANCHOR = (
    "EXISTS (SELECT 1 FROM anchors a WHERE a.run = s.run AND (frame, monotonic_ns, utc_ns) = (?, ?, ?))"
)
_CANDIDATES = f"""
SELECT run FROM source_runs WHERE mark = ? UNION ALL
SELECT run FROM source_runs s WHERE uuid = ? AND seq = ? AND (+mark IS NULL OR ?) AND {_HAS_ANCHOR}
"""


def refusal_name(uuid: str, seq: object, mark: object) -> str:
    return f"run {mark or (uuid, seq)}"


class RunMatcher:
    """Works inside the caller's transaction."""

    def __init__(self, tables: TableWriter, progress: StreamProgress, buoy: str) -> None:
        self._tables, self._first, self._progress, self._buoy = tables, tables.first, progress, buoy

    def setup(self, batch: RowBatch, fields: dict[str, Any]) -> RunSetup:
        """Of a row that may be malformed. What it leaves out is as in the run before."""
        seq, mark = _previous(batch, fields["seq"])
        if parent := self._find(batch.database, seq, mark):
            before = self._first("SELECT instrument, settings FROM runs WHERE id = ?", parent)
        else:
            before = self._progress.refusal(refusal_name(batch.database, seq, mark)) or (None, None)
        instrument, settings = (
            old if fields.get(key) is None else json.dumps(fields[key])
            for key, old in zip(("instrument", "settings"), before, strict=True)
        )
        return instrument, settings

    def add(self, batch: RowBatch, row: MqttRun, setup: RunSetup) -> bool:
        """Returns whether it was new."""
        uuid, mark = batch.database, row.mark
        if mark and self._find(uuid, row.seq, mark):
            return False
        description = {name: getattr(row, name) for name in _COPIED}
        dark = None if row.dark is None else json.dumps(row.dark)
        description.update(instrument=setup[0], settings=setup[1], dark=dark)
        parent = self._find(uuid, *_previous(batch, row.seq))
        known = self._find_v1(uuid, row, *description.values())
        run = known or self._insert(uuid, row.seq, description)
        if mark:
            self._tables.execute("UPDATE runs SET folder_stamp = ? WHERE id = ?", (row.folder_stamp, run))
        elif known:
            mark, parent = self._first("SELECT mark, parent FROM source_runs WHERE run = ?", run)
        # Replacing it makes it the latest of its number.
        self._tables.replace("source_runs", uuid=uuid, seq=row.seq, run=run, mark=mark, parent=parent)
        return known is None

    def candidates(self, uuid: str, row: TimedRow) -> list[int]:
        """The runs in which this row may be stored already: its own, and any of version 1 with its anchor."""
        parameters = row.run_mark, uuid, row.run, not row.run_mark, *row.anchor[:3]
        return [run for (run,) in self._tables.execute(_CANDIDATES, parameters)]

    def match(self, uuid: str, row: TimedRow, frame: int) -> int:
        """The run for a row that is timed at this frame. It may be a new one."""
        latest = self._find(uuid, row.run, row.run_mark)
        if latest is None:
            if self._progress.refusal(refusal_name(uuid, row.run, row.run_mark)):
                raise MalformedMessage(f"its run, {row.run}, was set aside")
            raise OutOfOrder
        if row.run_mark:
            return latest
        for run in (*self.candidates(uuid, row), latest):
            if self._fits(run, row, frame):
                return run
        if isinstance(row, MqttWaveform):
            raise OutOfOrder
        # Another run with an identical description.
        description = self._first(f"SELECT {_DESCRIPTION} FROM runs WHERE id = ?", latest)
        run = self._insert(uuid, row.run, dict(description))
        self._tables.insert("source_runs", uuid=uuid, seq=row.run, run=run)
        return run

    def _insert(self, uuid: str, seq: int, description: dict[str, Any]) -> int:
        run = self._tables.insert("runs", **description)
        query = "SELECT count(*) FROM source_runs WHERE uuid = ? AND seq = ?"
        if self._first(query, uuid, seq)[0] >= max(self._first(query, uuid, seq - 1)[0], 1):
            # The log may lie on a full disk.
            with suppress(OSError):
                note(
                    f"{self._buoy}: has sent another run {seq}, and both are kept. It was restored from a "
                    "backup, or two nodes share its name; if so, give one another"
                )
        return run

    def _find(self, uuid: str, seq: int, mark: str | None) -> int | None:
        if mark is None:
            query = "SELECT run FROM source_runs WHERE uuid = ? AND seq = ? ORDER BY rowid DESC"
            found = self._first(query, uuid, seq)
        else:
            found = self._first("SELECT run FROM source_runs WHERE mark = ?", mark)
        return found[0] if found else None

    def _find_v1(self, uuid: str, row: MqttRun, *values: object) -> int | None:
        """The same run, where one of the two messages was of version 1."""
        query = "SELECT run FROM source_runs s JOIN runs ON id = run WHERE uuid = ? AND seq = ? AND "
        same = f"({_DESCRIPTION}) IS ({', '.join('?' * len(values))})"
        if row.mark:
            unused = "NOT EXISTS (SELECT 1 FROM anchors a WHERE a.run = s.run)"
            same = f"mark IS NULL AND ({_HAS_ANCHOR} OR {unused} AND {same})"
            values = (*(row.anchor or (None,) * 3)[:3], *values)
        found = self._first(f"{query}{same} ORDER BY s.rowid DESC", uuid, row.seq, *values)
        return found[0] if found else None

    def _fits(self, run: int, row: TimedRow, frame: int) -> bool:
        """Whether the row would be timed by its own anchor there, and every interval still by its own."""
        own = row.anchor[:3]
        query = "SELECT frame, monotonic_ns, utc_ns FROM anchors WHERE run = ? AND frame"
        before = self._first(f"{query} <= ? ORDER BY frame DESC LIMIT 1", run, own[0])
        after = self._first(f"{query} > ? ORDER BY frame LIMIT 1", run, own[0])
        has_anchor = bool(before) and tuple(before) == own
        if before and not has_anchor and (before[0] == own[0] or before[1] > own[1] or frame < own[0]):
            return False
        if after and (after[1] < own[1] or after[0] <= frame):
            return False
        query = "SELECT first_frame FROM intervals WHERE run = ?"
        if isinstance(row, MqttInterval) and self._first(f"{query} AND number = ?", run, row.number):
            return False
        last = self._first(f"{query} ORDER BY number DESC LIMIT 1", run)
        return isinstance(row, MqttWaveform) or last is None or has_anchor or last[0] < own[0]


def _previous(batch: RowBatch, seq: int) -> tuple[int, str | None]:
    earlier = [(row["seq"], row.get("mark")) for row in batch.rows if row["seq"] < seq]
    seq, mark = earlier[-1] if earlier else batch.start
    return seq, str(mark) if batch.version > 1 else None
