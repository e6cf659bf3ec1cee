"""The notices that a store has made, and which of them each recipient has yet to get.

A notice is queued in the transaction that records it as made, and leaves a queue only once it has been sent.
"""

import sqlite3
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from edge.contracts.errors import PolarpulseError
from edge.records.migrations import version_of
from edge.records.schema import DamagedRecords, translate_sqlite_errors
from edge.records.tables import insert_statement
from host.notify.notices import Notice
from host.store.folders import log

OUTBOX_FILE = ".notices.sqlite"
_VERSION = 1
_COLUMNS = ", ".join(Notice._fields)
_SCHEMA = f"""
CREATE TABLE IF NOT EXISTS notices (id INTEGER PRIMARY KEY, {_COLUMNS});
CREATE INDEX IF NOT EXISTS notices_of_node ON notices (node, topic, key, stands);
CREATE TABLE IF NOT EXISTS recipients (id TEXT PRIMARY KEY);
CREATE TABLE IF NOT EXISTS waiting (recipient, notice, PRIMARY KEY (recipient, notice)) WITHOUT ROWID;
"""


class NoticeOutbox:
    """Any thread may use it."""

    def __init__(self, store: Path) -> None:
        self._path, self._lock = store / OUTBOX_FILE, threading.Lock()
        try:
            self._open()
        except DamagedRecords as error:
            log(f"{error}; starting it anew, so what still stands is told again")
            self._database.close()
            self._path.unlink()
            self._open()

    def _open(self) -> None:
        with translate_sqlite_errors(self._path):
            self._database = sqlite3.connect(self._path, check_same_thread=False)
            if (version := version_of(self._database)) > _VERSION:
                raise PolarpulseError(f"{self._path}: has version {version}; upgrade polarpulse")
            self._database.executescript(f"BEGIN; {_SCHEMA} COMMIT;")
            if self._database.execute("PRAGMA quick_check").fetchone()[0] != "ok":
                raise DamagedRecords(f"{self._path}: is damaged")
        # Until `begin` has been through.
        self.is_new = not version

    def close(self) -> None:
        with self._lock:
            self._database.close()

    def begin(self, past: Iterable[Notice]) -> None:
        """Record what the store held before it had an outbox. It is queued for nobody."""
        self.add(past)
        with self._transaction() as database:
            database.execute(f"PRAGMA user_version = {_VERSION}")

    def enrol(self, recipients: Sequence[str]) -> None:
        """A new recipient is owed what still stands, and what any other is owed.

        It takes the place of those that are no longer given, as when a wrong password is put right.
        """
        with self._transaction() as database:
            known = {name for (name,) in database.execute("SELECT id FROM recipients")}
            for name in (new := set(recipients) - known):
                database.execute("INSERT INTO recipients VALUES (?)", (name,))
                database.execute(
                    "INSERT INTO waiting "
                    "SELECT ?1, id FROM notices WHERE stands UNION SELECT ?1, notice FROM waiting",
                    (name,),
                )
            for name in known - set(recipients) if new else ():
                database.execute("DELETE FROM recipients WHERE id = ?", (name,))
                database.execute("DELETE FROM waiting WHERE recipient = ?", (name,))

    def made(self, node: str) -> set[tuple[str, str]]:
        """The topic and key of each."""
        with self._transaction() as database:
            return set(database.execute("SELECT topic, key FROM notices WHERE node = ?", (node,)))

    def standing(self, node: str) -> dict[str, str]:
        """Keys by topic."""
        with self._transaction() as database:
            return dict(database.execute("SELECT topic, key FROM notices WHERE node = ? AND stands", (node,)))

    def add(self, notices: Iterable[Notice]) -> None:
        with self._transaction() as database:
            for one in notices:
                _supersede(database, one.node, one.topic)
                number = database.execute(insert_statement("INSERT", "notices", *one._fields), one).lastrowid
                database.execute("INSERT INTO waiting SELECT id, ? FROM recipients", (number,))

    def withdraw(self, node: str, topic: str) -> None:
        """What stands on this topic no longer does, and that is not worth a notice."""
        with self._transaction() as database:
            _supersede(database, node, topic)

    def rename(self, old: str, new: str) -> None:
        with self._transaction() as database:
            database.execute("UPDATE notices SET node = ? WHERE node = ?", (new, old))

    def waiting(self, recipient: str) -> dict[int, Notice]:
        """By id, oldest first."""
        query = f"SELECT id, {_COLUMNS} FROM waiting JOIN notices ON id = notice WHERE recipient = ?"
        with self._transaction() as database:
            rows = database.execute(f"{query} ORDER BY id", (recipient,))
            return {number: Notice(*fields) for number, *fields in rows}

    def mark_sent(self, recipient: str, numbers: Iterable[int]) -> None:
        with self._transaction() as database:
            database.executemany(
                "DELETE FROM waiting WHERE recipient = ? AND notice = ?",
                [(recipient, number) for number in numbers],
            )

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        with self._lock, translate_sqlite_errors(self._path), self._database as database:
            yield database


def _supersede(database: sqlite3.Connection, node: str, topic: str) -> None:
    database.execute("UPDATE notices SET stands = 0 WHERE node = ? AND topic = ? AND stands", (node, topic))
