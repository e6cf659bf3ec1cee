"""Which of the shore's runs a buoy's row belongs to. Restored and cloned nodes use a run's number again.

Messages of version 2 name the run by its mark. Those of version 1 give only its number, so there the row's
anchor decides: no two runs have the same, and a row is never filed where any interval would change its time.
"""

import json
import sqlite3
from typing import Any

from host.collect.progress import Early, Progress
from host.collect.received import Batch, IntervalRow, Malformed, RunRow, TimedRow, WaveformRow
from host.store.folders import tell

_DESCRIPTION = (
    "boot_id",
    "software",
    "source",
    "origin",
    "cut",
    "sample_rate_hz",
    "instrument",
    "settings",
    "dark",
)
_COLUMNS = ", ".join(_DESCRIPTION)
_HAS_ANCHOR = (
    "EXISTS (SELECT 1 FROM anchors a WHERE a.run = s.run AND (frame, monotonic_ns, utc_ns) = (?, ?, ?))"
)
_MAY_HOLD = f"""
SELECT run FROM source_runs WHERE mark = ? UNION ALL
SELECT run FROM source_runs s WHERE uuid = ? AND seq = ? AND (+mark IS NULL OR ?) AND {_HAS_ANCHOR}
"""

# A run's instrument and settings, as JSON.
Setup = tuple[str | None, str | None]


def run_name(uuid: str, seq: object, mark: object) -> str:
    return f"run {mark or (uuid, seq)}"


class Runs:
    """Works inside the caller's transaction."""

    def __init__(self, database: sqlite3.Connection, progress: Progress, name: str) -> None:
        self._execute, self._progress, self._name = database.execute, progress, name

    def setup(self, batch: Batch, fields: dict[str, Any]) -> Setup:
        """Of a row that may be malformed. What it leaves out is as in the run before."""
        seq, mark = self._before(batch, fields["seq"])
        if parent := self._find(batch.database, seq, mark):
            before = self._execute("SELECT instrument, settings FROM runs WHERE id = ?", (parent,)).fetchone()
        else:
            before = self._progress.refused_setup(run_name(batch.database, seq, mark)) or (None, None)
        instrument, settings = (
            old if fields.get(key) is None else json.dumps(fields[key])
            for key, old in zip(("instrument", "settings"), before, strict=True)
        )
        return instrument, settings

    def take(self, batch: Batch, row: RunRow, setup: Setup) -> bool:
        """Whether it was new."""
        uuid, dark = batch.database, None if row.dark is None else json.dumps(row.dark)
        described = (
            row.boot_id,
            row.software,
            row.source,
            row.origin,
            row.cut,
            row.sample_rate_hz,
            *setup,
            dark,
        )
        if row.mark and self._find(uuid, row.seq, row.mark):
            return False
        parent = self._find(uuid, *self._before(batch, row.seq))
        run = known = self._already_told(uuid, row, described)
        if run is None:
            places = ", ".join("?" * len(described))
            run = self._execute(f"INSERT INTO runs ({_COLUMNS}) VALUES ({places})", described).lastrowid
            self._tell_of_fork(uuid, row.seq)
        if row.mark:
            self._execute("UPDATE runs SET folder_stamp = ? WHERE id = ?", (row.folder_stamp, run))
        elif known:
            query = "SELECT mark, parent FROM source_runs WHERE run = ?"
            row.mark, parent = self._execute(query, (run,)).fetchone()
        # Replacing it makes it the latest of its number.
        self._execute(
            "REPLACE INTO source_runs VALUES (?, ?, ?, ?, ?)", (uuid, row.seq, run, row.mark, parent)
        )
        return known is None

    def that_may_hold(self, uuid: str, row: TimedRow) -> list[int]:
        """The runs in which this row may be stored already: its own, and any of version 1 with its anchor."""
        parameters = row.run_mark, uuid, row.run, not row.run_mark, *row.anchor[:3]
        return [run for (run,) in self._execute(_MAY_HOLD, parameters)]

    def of(self, uuid: str, row: TimedRow, frame: int) -> int:
        """The run for a row that is timed at this frame. It may be a new one."""
        latest = self._find(uuid, row.run, row.run_mark)
        if latest is None:
            if self._progress.refused_setup(run_name(uuid, row.run, row.run_mark)):
                raise Malformed(f"its run, {row.run}, was set aside")
            raise Early
        if row.run_mark:
            return latest
        for run in (*self.that_may_hold(uuid, row), latest):
            if self._fits(run, row, frame):
                return run
        if isinstance(row, WaveformRow):
            raise Early
        # Another run, whose description was the same to the letter.
        query = f"INSERT INTO runs ({_COLUMNS}) SELECT {_COLUMNS} FROM runs WHERE id = ?"
        run = self._execute(query, (latest,)).lastrowid or 0
        self._tell_of_fork(uuid, row.run)
        self._execute("INSERT INTO source_runs (uuid, seq, run) VALUES (?, ?, ?)", (uuid, row.run, run))
        return run

    def _find(self, uuid: str, seq: int, mark: str | None) -> int | None:
        if mark is None:
            query = "SELECT run FROM source_runs WHERE uuid = ? AND seq = ? ORDER BY rowid DESC"
            found = self._execute(query, (uuid, seq)).fetchone()
        else:
            found = self._execute("SELECT run FROM source_runs WHERE mark = ?", (mark,)).fetchone()
        return found and int(found[0])

    def _before(self, batch: Batch, seq: int) -> tuple[int, str | None]:
        earlier = [(row["seq"], row.get("mark")) for row in batch.rows if row["seq"] < seq]
        seq, mark = earlier[-1] if earlier else batch.start
        return seq, str(mark) if batch.version > 1 else None

    def _already_told(self, uuid: str, row: RunRow, described: tuple[object, ...]) -> int | None:
        """The same run, from a message of version 1."""
        query = "SELECT run FROM source_runs s JOIN runs ON id = run WHERE uuid = ? AND seq = ? AND "
        alike = f"({_COLUMNS}) IS ({', '.join('?' * len(described))})"
        if row.mark:
            unused = "NOT EXISTS (SELECT 1 FROM anchors a WHERE a.run = s.run)"
            query += f"mark IS NULL AND ({_HAS_ANCHOR} OR {unused} AND {alike})"
            described = (*(row.anchor or (None,) * 3)[:3], *described)
        else:
            query += alike
        found = self._execute(f"{query} ORDER BY s.rowid DESC", (uuid, row.seq, *described)).fetchone()
        return found and int(found[0])

    def _fits(self, run: int, row: TimedRow, frame: int) -> bool:
        """Whether the row would be timed by its own anchor there, and every interval still by its own."""
        own = row.anchor[:3]
        query = "SELECT frame, monotonic_ns, utc_ns FROM anchors WHERE run = ? AND frame"
        before = self._execute(f"{query} <= ? ORDER BY frame DESC LIMIT 1", (run, own[0])).fetchone()
        after = self._execute(f"{query} > ? ORDER BY frame LIMIT 1", (run, own[0])).fetchone()
        is_there = bool(before) and tuple(before) == own
        if before and not is_there and (before[0] == own[0] or before[1] > own[1] or frame < own[0]):
            return False
        if after and (after[1] < own[1] or after[0] <= frame):
            return False
        if isinstance(row, WaveformRow):
            return True
        query = "SELECT number, first_frame FROM intervals WHERE run = ? ORDER BY number DESC LIMIT 1"
        last = self._execute(query, (run,)).fetchone()
        if last is None:
            return True
        is_free = (
            not isinstance(row, IntervalRow)
            or not self._execute(
                "SELECT 1 FROM intervals WHERE run = ? AND number = ?", (run, row.number)
            ).fetchone()
        )
        return is_free and (is_there or last["first_frame"] < own[0])

    def _tell_of_fork(self, uuid: str, seq: int) -> None:
        query = "SELECT count(*) FROM source_runs WHERE uuid = ? AND seq = ?"
        here, before = (self._execute(query, (uuid, each)).fetchone()[0] for each in (seq, seq - 1))
        if here >= max(before, 1):
            tell(
                f"{self._name}: has sent another run {seq}, and both are kept. It was restored from a "
                "backup, or two nodes share its name; if so, give one another"
            )
