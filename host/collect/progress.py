"""How far each of a buoy's streams has been stored, and what to answer when the buoy asks."""

import json
import sqlite3
from collections.abc import Iterator
from typing import Any

from edge import __version__
from edge.links.mqtt.receipts import Holding, Sent
from edge.records.outbox import Position
from host.collect.received import Batch, Heartbeat


class Early(Exception):
    """Something that must come before this message has not."""


class Progress:
    """Works inside the caller's transaction."""

    def __init__(self, database: sqlite3.Connection) -> None:
        self._execute = database.execute
        if self._execute("SELECT 1 FROM refusals WHERE software != ?", (__version__,)).fetchone():
            # This version may take what the last one could not.
            self._execute("DELETE FROM refusals")
            self._execute("DELETE FROM positions WHERE NOT whole")
            self._execute("UPDATE cursors SET vouched = 0")

    def require_in_order(self, stream: str, batch: Batch) -> None:
        if batch.version == 1:
            is_next = batch.after <= self._cursor(batch.database, stream)[0]
        else:
            is_next = self._is_whole(batch.database, stream, batch.start) is not None
        if not is_next:
            raise Early

    def advance(self, stream: str, batch: Batch, has_news: bool, is_whole: bool) -> None:
        uuid = batch.database
        if batch.version > 1:
            is_whole = is_whole and bool(self._is_whole(uuid, stream, batch.start))
            self._execute(
                "INSERT INTO positions VALUES (?, ?, ?, ?, ?5) "
                "ON CONFLICT (uuid, stream, through, mark) DO UPDATE SET whole = max(whole, ?5)",
                (uuid, stream, batch.through, batch.mark, is_whole),
            )
            return
        through, vouched = self._cursor(uuid, stream)
        if 0 < batch.after < vouched and has_news:
            # Other rows under old numbers. Without marks, there is no telling where they began.
            self._doubt(uuid)
            vouched = 0
        elif batch.after <= vouched:
            vouched = batch.through
        row = uuid, stream, max(through, batch.through), vouched
        self._execute("REPLACE INTO cursors VALUES (?, ?, ?, ?)", row)

    def refuse(self, name: str, setup: tuple[str | None, str | None] | None = None) -> None:
        self._execute("REPLACE INTO refusals VALUES (?, ?, ?)", (name, __version__, json.dumps(setup)))

    def refused_setup(self, name: str) -> list[Any] | None:
        """The instrument and settings of a run that was refused. None if nothing of this name was."""
        found = self._execute("SELECT setup FROM refusals WHERE name = ?", (name,)).fetchone()
        return found and (json.loads(found[0]) or [None, None])

    def holding(self, sent: Sent, stream: str) -> Holding:
        position = sent.positions[stream]
        is_whole = self._is_whole(sent.database, stream, position)
        known = [] if is_whole is None else [position]
        if is_whole is None:
            known += self._ladder(sent.database, stream, position.through)
        if sent.is_lost:
            known += self._ladder(sent.database, stream, 2**62)
        return Holding(lacks=is_whole is None, refused=is_whole is False, known=known)

    def stored_of_version_1(self, heartbeat: Heartbeat, before: dict[str, Any]) -> dict[str, int]:
        """Never more than was sent: the node would skip the difference, which may be new after a restore."""
        uuid = heartbeat.database or ""
        read, read_before = heartbeat.samples_read, before.get("samples_read") or 0
        if any(sent < self._cursor(uuid, stream)[1] for stream, sent in heartbeat.sent.items()) or (
            before.get("database") == uuid and read is not None and read < read_before
        ):
            self._doubt(uuid)
        return {stream: self._cursor(uuid, stream)[1] for stream in heartbeat.sent}

    def _is_whole(self, uuid: str, stream: str, position: Position) -> bool | None:
        """None if the position has not been reached."""
        query = "SELECT whole FROM positions WHERE uuid = ? AND stream = ? AND through = ? AND mark = ?"
        found = self._execute(query, (uuid, stream, *position)).fetchone() if position.through else (True,)
        return found and bool(found[0])

    def _ladder(self, uuid: str, stream: str, top: int) -> Iterator[Position]:
        """Ever further apart, so that a node finds one of its own, and near to the last that it has."""
        query = (
            "SELECT through, mark FROM positions WHERE uuid = ? AND stream = ? AND through <= ? "
            "ORDER BY through DESC LIMIT 1 OFFSET ?"
        )
        offset = 0
        while found := self._execute(query, (uuid, stream, top, offset)).fetchone():
            yield Position(*found)
            offset += 1 + offset // 2

    def _cursor(self, uuid: str, stream: str) -> tuple[int, int]:
        query = "SELECT through, vouched FROM cursors WHERE uuid = ? AND stream = ?"
        through, vouched = self._execute(query, (uuid, stream)).fetchone() or (0, 0)
        return through, vouched

    def _doubt(self, uuid: str) -> None:
        """The next receipt makes the node send everything again."""
        self._execute("UPDATE cursors SET vouched = 0 WHERE uuid = ?", (uuid,))
