"""Months of records, made of copies of a few intervals that a real node wrote from simulated water."""

import sqlite3
from contextlib import closing, contextmanager
from datetime import UTC, datetime

from edge.contracts.settings import DATABASE_FILE
from tests.support.simulated_water import RATE_HZ

BEGAN = datetime(2026, 4, 1, tzinfo=UTC)
MINUTE = 60 * RATE_HZ


@contextmanager
def editing(node):
    with closing(sqlite3.connect(node / DATABASE_FILE)) as database, database:
        database.row_factory = sqlite3.Row
        yield database


def restart_at(node, began=BEGAN, clock="synchronised"):
    """Remove the intervals and return them, and date every run from this moment in one boot."""
    with editing(node) as database:
        rows = [dict(row) for row in database.execute("SELECT * FROM intervals")]
        database.executescript(
            "DELETE FROM intervals; DELETE FROM anchors; DELETE FROM clock_fixes;"
            "UPDATE runs SET boot_id = 'b'"
        )
        query = "INSERT INTO anchors SELECT id, 0, 0, ?, ? FROM runs"
        database.execute(query, (int(began.timestamp()) * 10**9, clock))
    return rows


def add_minutes(node, minutes, row_at):
    """For each of these minutes from the start, a copy of the row that `row_at` gives for it."""
    made = (
        row_at(at) | {"id": None, "number": at, "first_frame": at * MINUTE, "end_frame": (at + 1) * MINUTE}
        for at in minutes
    )
    with editing(node) as database:
        columns = [column["name"] for column in database.execute("PRAGMA table_info(intervals)")]
        database.executemany(f"INSERT INTO intervals VALUES (:{', :'.join(columns)})", made)
