"""Copying a live node's records, in transactions so short that the copy never holds its log back.

A table with numbered rows is a log: only its newest row is ever rewritten, but for retention's own marks.
One snapshot takes the newest row of every log and all of the small keyed tables, which fixes the moment that
the copy stands for. The older rows no longer change, so they follow page by page, however slowly. Nothing is
deleted from the copy.
"""

import hashlib
import sqlite3
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from itertools import takewhile
from pathlib import Path
from typing import Any

from edge.contracts.errors import PolarpulseError
from edge.contracts.settings import DATABASE_FILE
from edge.records.migrations import LATER_TABLES
from edge.records.schema import create_database, open_database, translate_sqlite_errors
from edge.records.tables import insert_statement

PAGE_BYTES = 1 << 20
_PAGE_ROWS = 2000
# A node whose history is the copy's still has these rows of the copy, and never rewrites the last table's.
_NEVER_DROPPED, _NEVER_REWRITTEN = ("runs", "intervals", "anchors"), "anchors"

Values = tuple[Any, ...]
# JSON, and the blobs that it gives the lengths of.
Transfer = tuple[dict[str, Any], bytes]


class DivergedError(PolarpulseError):
    """The node's records are not a continuation of the copy, as after a restore from a backup."""


def identity(node: Path) -> dict[str, Any]:
    with _reading(node) as database:
        return {"uuid": _uuid(database), "columns": _columns(database)}


def snapshot(node: Path, uuid: str, held: dict[str, Any]) -> Transfer:
    """On the node. `held` is the digests of the rows that need not be sent, and the copy's last anchor."""
    with _reading(node, uuid) as database:
        latest, ends = _mutable_rows(database), _ends(database)
        anchor = _select(database, _NEVER_REWRITTEN, "WHERE rowid = ?", held["anchor"]).fetchone()
    known = set(held["digests"])
    changed = {
        table: [row for row in rows if _digest(table, row) not in known] for table, rows in latest.items()
    }
    header, blobs = _pack(changed)
    diverged = anchor is not None and _digest(_NEVER_REWRITTEN, anchor) not in known
    return header | {"ends": ends, "diverged": diverged}, blobs


def page(node: Path, uuid: str, table: str, span: list[int], held: list[str]) -> Transfer:
    """On the node: the first of a log's rows within the half-open span, and the number to go on from."""
    rows: list[Values] = []
    size, following = 0, span[1]
    with _reading(node, uuid) as database:
        if table not in _logs(database):
            raise PolarpulseError(f"{node / DATABASE_FILE}: has no log {table!r:.30}")
        for row in _select(database, table, "WHERE rowid >= ? AND rowid < ? ORDER BY rowid", *span):
            if size >= PAGE_BYTES or len(rows) >= _PAGE_ROWS:
                following = row[0]
                break
            if row[0] != span[0] or _digest(table, row) not in held:
                rows.append(row)
                size += sum(len(value) for value in row if isinstance(value, bytes | str))
    header, blobs = _pack({table: rows})
    return header | {"following": following}, blobs


def update_copy(
    path: Path, of: dict[str, Any], ask: Callable[..., Transfer], advance: Callable[[float], None]
) -> None:
    """On the host. `of` is the node's `identity`; `advance` is given each share of the work that is done.

    Pages are committed as they come, so a copy that is cut off goes on from there.
    """
    if not path.exists():
        create_database(path)
    with translate_sqlite_errors(path), closing(open_database(path, writable=True)) as database:
        database.row_factory = None
        theirs = of["columns"]
        # An older schema lacks only some whole tables, and the last columns.
        if any(
            table not in theirs or theirs[table] != columns[: len(theirs[table])]
            for table, columns in _columns(database).items()
            if table in theirs or table not in LATER_TABLES
        ):
            raise PolarpulseError("its records have another schema; upgrade polarpulse on this computer")
        logs, starts = [table for table in _logs(database) if table in theirs], _ends(database)
        held = {
            table: [_digest(table, row) for row in rows] for table, rows in _mutable_rows(database).items()
        }
        digests = [digest for each in held.values() for digest in each]
        latest = ask(
            "snapshot", uuid=of["uuid"], held={"digests": digests, "anchor": starts[_NEVER_REWRITTEN]}
        )
        ends = latest[0]["ends"]
        if (
            latest[0]["diverged"]
            or any(ends[table] < starts[table] for table in _NEVER_DROPPED)
            or not _has_interval(database, starts["intervals"], latest, partial(ask, uuid=of["uuid"]))
        ):
            raise DivergedError(f"{path}: the node's records are not a continuation of this copy")
        total = sum(max(ends[table] - starts[table], 0) for table in logs)
        runs = []
        for table in logs:
            start = starts[table]
            while start < ends[table]:
                rows = ask("page", uuid=of["uuid"], table=table, span=[start, ends[table]], held=held[table])
                if table == "runs":
                    runs.append(rows)
                else:
                    with database:
                        _insert(database, rows)
                advance((rows[0]["following"] - start) / total)
                start = rows[0]["following"]
        # The counters arrive with the last of the rows that they account for.
        with database:
            for rows in (*runs, latest):
                _insert(database, rows)
            database.execute("UPDATE node SET uuid = ?", (of["uuid"],))
            _recount_dropped(database, starts["runs"])


def _has_interval(
    database: sqlite3.Connection, last: int, latest: Transfer, ask: Callable[..., Transfer]
) -> bool:
    """Whether the node has the copy's last interval, or more of it. A backup may end within a run."""
    ours = _select(database, "intervals", "WHERE rowid = ?", last).fetchone()
    if ours is None:
        return True
    if latest[0]["ends"]["intervals"] > last:
        latest = ask("page", table="intervals", span=[last, last + 1], held=[_digest("intervals", ours)])
    names = ["rowid", *_columns(database)["intervals"]]
    old = dict(zip(names, ours, strict=True))
    # The row is sent only if it differs.
    return all(
        (new["run"], new["number"]) == (old["run"], old["number"]) and new["end_frame"] >= old["end_frame"]
        for new in (dict(zip(names, row, strict=False)) for row in _unpack(latest)["intervals"])
    )


def _insert(database: sqlite3.Connection, message: Transfer) -> None:
    columns, logs = _columns(database), _logs(database)
    for table, rows in _unpack(message).items():
        if table in columns and rows:
            names = (["rowid"] * (table in logs) + [f'"{name}"' for name in columns[table]])[: len(rows[0])]
            database.executemany(insert_statement("REPLACE", f'"{table}"', *names), rows)


def _recount_dropped(database: sqlite3.Connection, first_run: int) -> None:
    """In a copy, the particles that count as dropped are those that it never got."""
    held: Counter[int] = Counter()
    with closing(database.execute("SELECT run, particles FROM blocks ORDER BY id DESC")) as newest_first:
        for run, particles in takewhile(lambda block: block[0] >= first_run, newest_first):
            held[run] += particles
    database.execute("UPDATE runs SET particles_dropped = particles WHERE id >= ?", (first_run,))
    database.executemany(
        "UPDATE runs SET particles_dropped = particles - ?2 WHERE id = ?1", list(held.items())
    )


@contextmanager
def _reading(node: Path, uuid: str | None = None) -> Iterator[sqlite3.Connection]:
    """One read transaction, which is over before a byte is sent."""
    path = node / DATABASE_FILE
    with (
        translate_sqlite_errors(path),
        closing(open_database(path, writable=False, as_stored=True)) as database,
    ):
        database.row_factory = None
        database.execute("BEGIN")
        if uuid not in (None, _uuid(database)):
            raise PolarpulseError(f"{path}: was replaced while it was being copied; try again")
        yield database


def _uuid(database: sqlite3.Connection) -> str:
    return str(database.execute("SELECT uuid FROM node").fetchone()[0])


def _layout(database: sqlite3.Connection) -> dict[str, list[Values]]:
    names = database.execute(
        "SELECT name FROM sqlite_master WHERE type = 'table' AND name NOT LIKE 'sqlite%'"
    )
    query = "SELECT name, type, pk FROM pragma_table_info(?)"
    return {name: database.execute(query, (name,)).fetchall() for (name,) in names.fetchall()}


def _columns(database: sqlite3.Connection) -> dict[str, list[str]]:
    return {table: [name for name, *_ in columns] for table, columns in _layout(database).items()}


def _logs(database: sqlite3.Connection) -> list[str]:
    """The tables that have no other key than their rows' numbers."""
    return [
        table
        for table, columns in _layout(database).items()
        if [kind for _, kind, in_key in columns if in_key] in ([], ["INTEGER"])
    ]


def _select(database: sqlite3.Connection, log: str, clause: str, *parameters: object) -> sqlite3.Cursor:
    return database.execute(f'SELECT rowid, * FROM "{log}" {clause}', parameters)


def _ends(database: sqlite3.Connection) -> dict[str, int]:
    query = 'SELECT coalesce(max(rowid), 0) FROM "{}"'
    return {table: database.execute(query.format(table)).fetchone()[0] for table in _logs(database)}


def _mutable_rows(database: sqlite3.Connection) -> dict[str, list[Values]]:
    """Every row that may still change."""
    logs = _logs(database)
    return {
        table: (
            _select(database, table, "ORDER BY rowid DESC LIMIT 1")
            if table in logs
            else database.execute(f'SELECT * FROM "{table}"')
        ).fetchall()
        for table in _layout(database)
    }


def _digest(table: str, row: Values) -> str:
    digest = hashlib.sha256(table.encode())
    for value in row:
        digest.update(value if isinstance(value, bytes) else f"{value!a},".encode())
    return digest.hexdigest()[:16]


def _pack(tables: dict[str, list[Values]]) -> Transfer:
    blobs: list[bytes] = []

    def plain(value: Any) -> Any:
        if not isinstance(value, bytes):
            return value
        blobs.append(value)
        return [len(value)]

    rows = {table: [list(map(plain, row)) for row in rows] for table, rows in tables.items()}
    return {"rows": rows}, b"".join(blobs)


def _unpack(message: Transfer) -> dict[str, list[Values]]:
    (header, blobs), offset = message, 0

    def whole(row: Iterable[Any]) -> Iterator[Any]:
        nonlocal offset
        for value in row:
            if isinstance(value, list):
                value, offset = blobs[offset : offset + value[0]], offset + value[0]
            yield value

    return {table: [tuple(whole(row)) for row in rows] for table, rows in header["rows"].items()}
