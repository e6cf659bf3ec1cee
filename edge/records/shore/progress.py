"""How far each of a buoy's streams has been stored, and which rows were refused."""

import json
from collections.abc import Iterator

from edge import __version__
from edge.contracts.messages import Position, RowBatch, SentPositions, StreamReceipt
from edge.records.tables import TableWriter

# A run's instrument and settings, as JSON.
RunSetup = tuple[str | None, str | None]


class OutOfOrder(Exception):
    """Something that must come before this message has not."""


class StreamProgress:
    """Works inside the caller's transaction."""

    def __init__(self, tables: TableWriter) -> None:
        self._tables = tables
        if tables.first("SELECT 1 FROM refusals WHERE software != ?", __version__):
            # This version may take what the last one could not.
            tables.execute("DELETE FROM refusals")
            tables.execute("DELETE FROM positions WHERE NOT whole")
            tables.execute("UPDATE cursors SET vouched = 0")

    def check_order(self, stream: str, batch: RowBatch) -> bool:
        """Raises unless the batch follows on. Returns whether every row before it was stored."""
        if batch.version > 1:
            if (is_whole := self._is_whole(batch.database, stream, batch.start)) is not None:
                return is_whole
        elif batch.after <= self._cursor(batch.database, stream)[0]:
            return True
        raise OutOfOrder

    def advance(self, stream: str, batch: RowBatch, has_new_rows: bool, is_whole: bool) -> None:
        uuid = batch.database
        if batch.version > 1:
            self._tables.execute(
                "INSERT INTO positions (uuid, stream, through, mark, whole) VALUES (?, ?, ?, ?, ?5) "
                "ON CONFLICT (uuid, stream, through, mark) DO UPDATE SET whole = max(whole, ?5)",
                (uuid, stream, batch.through, batch.mark or "", is_whole),
            )
            return
        through, vouched = self._cursor(uuid, stream)
        if 0 < batch.after < vouched and has_new_rows:
            # Other rows under old numbers. Without marks, there is no telling where they began.
            self._request_everything(uuid)
            vouched = 0
        elif batch.after <= vouched:
            vouched = batch.through
        self._tables.replace(
            "cursors", uuid=uuid, stream=stream, through=max(through, batch.through), vouched=vouched
        )

    def refuse(self, name: str, setup: RunSetup | None = None) -> None:
        self._tables.replace("refusals", name=name, software=__version__, setup=json.dumps(setup))

    def refusal(self, name: str) -> RunSetup | None:
        """None unless a row of this name was refused. For a run, its instrument and settings."""
        found = self._tables.first("SELECT setup FROM refusals WHERE name = ?", name)
        return (json.loads(found[0]) or (None, None)) if found else None

    def receipt(self, sent: SentPositions, stream: str) -> StreamReceipt:
        position = sent.positions[stream]
        is_whole = self._is_whole(sent.database, stream, position)
        known = [*self._earlier(sent.database, stream, position.through)] if is_whole is None else [position]
        if sent.is_lost:
            known += self._earlier(sent.database, stream, 2**62)
        return StreamReceipt(lacks=is_whole is None, refused=is_whole is False, known=known)

    def receipt_v1(self, uuid: str, sent: dict[str, int], was_restored: bool) -> dict[str, int]:
        """Never more than was sent: the node would skip the difference, which may be new after a restore."""
        if was_restored or any(last < self._cursor(uuid, stream)[1] for stream, last in sent.items()):
            self._request_everything(uuid)
        return {stream: self._cursor(uuid, stream)[1] for stream in sent}

    def _is_whole(self, uuid: str, stream: str, position: Position) -> bool | None:
        """None if the position has not been reached."""
        query = "SELECT whole FROM positions WHERE uuid = ? AND stream = ? AND through = ? AND mark = ?"
        found = self._tables.first(query, uuid, stream, *position) if position.through else (True,)
        return bool(found[0]) if found else None

    def _earlier(self, uuid: str, stream: str, last: int) -> Iterator[Position]:
        """Exponentially spaced, so that a node finds one of its own, and near to the last that it has."""
        query = (
            "SELECT through, mark FROM positions WHERE uuid = ? AND stream = ? AND through <= ? "
            "ORDER BY through DESC LIMIT 1 OFFSET ?"
        )
        offset = 0
        while found := self._tables.first(query, uuid, stream, last, offset):
            yield Position(*found)
            offset += 1 + offset // 2

    def _cursor(self, uuid: str, stream: str) -> tuple[int, int]:
        query = "SELECT through, vouched FROM cursors WHERE uuid = ? AND stream = ?"
        through, vouched = self._tables.first(query, uuid, stream) or (0, 0)
        return through, vouched

    def _request_everything(self, uuid: str) -> None:
        self._tables.execute("UPDATE cursors SET vouched = 0 WHERE uuid = ?", (uuid,))
