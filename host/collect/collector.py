"""`host collect`: a broker's messages and folders of Iridium payloads, into one store."""

import secrets
import sqlite3
import threading
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from edge.contracts.errors import PolarpulseError
from edge.contracts.links import Broker
from edge.contracts.settings import SETTINGS_FILE
from edge.links.mqtt.connection import Connection, LinkDown
from edge.links.mqtt.messages import topic
from host.collect.ingest import Intake
from host.deploy.mqtt_broker import broker_of, connect, is_mqtt
from host.store.activity import mark_listening
from host.store.folders import tell

FILES_EVERY_S = 10.0
FIRST_RETRY_S, LONGEST_RETRY_S = 0.5, 30.0
# With `once`: how long a silence ends it, and how long if a node that is online still owes an answer.
QUIET_S, AWAITED_S = 2.0, 30.0
COUNTED = ("interval", "alert", "waveform", "summary", "repeated", "set_aside", "not_stored")


def collect(store: Path, sources: Sequence[str], once: bool, stop: threading.Event) -> dict[str, Any]:
    broker = _broker_among(sources)
    paths = [Path(source) for source in sources if not is_mqtt(source)]
    for path in paths:
        if not path.exists():
            raise PolarpulseError(f"{path}: is neither an mqtts:// address, nor a file or folder of payloads")
    if (store / SETTINGS_FILE).exists():
        raise PolarpulseError(
            f"{store}: is a node's folder; a store is a folder of its own, with one for each buoy"
        )
    with _held(store) as session, closing(Intake(store)) as intake:
        files = _Files(store, paths, intake.counts)
        files.look()
        if broker:
            _listen(store, broker, session, intake, files, once, stop)
        while not once and not stop.wait(FILES_EVERY_S):
            files.look()
        return {"buoys": sorted(intake.heard)} | {key: intake.counts[key] for key in COUNTED}


def _broker_among(sources: Sequence[str]) -> Broker | None:
    brokers = [broker_of(source) for source in sources if is_mqtt(source)]
    if len(brokers) > 1 or any(rest for _, rest in brokers):
        raise PolarpulseError(
            "a store collects every node of one broker; give one address, with no node's name"
        )
    return brokers[0][0] if brokers else None


def _listen(
    store: Path,
    broker: Broker,
    session: str,
    intake: Intake,
    files: "_Files",
    once: bool,
    stop: threading.Event,
) -> None:
    retry_s, complaint = FIRST_RETRY_S, ""
    while not stop.is_set():
        try:
            with connect(broker, session, stop) as connection:
                connection.subscribe(topic("+", "+"))
                connection.settle()
                heard_at, is_new = time.monotonic(), True
                while not stop.is_set():
                    has_news = _take_what_came(store, connection, intake)
                    mark_listening(store, "broker")
                    if is_new and not once:
                        tell(f"{broker}: collecting")
                    retry_s, complaint, is_new = FIRST_RETRY_S, "", False
                    if has_news:
                        heard_at = time.monotonic()
                    elif once and time.monotonic() - heard_at > (AWAITED_S if intake.awaited else QUIET_S):
                        return
                    files.look()
        except LinkDown as error:
            if once and not stop.is_set():
                raise
            if str(error) != complaint and not stop.is_set():
                tell(f"{error}; trying again")
            stop.wait(retry_s)
            retry_s, complaint = min(2 * retry_s, LONGEST_RETRY_S), str(error)
            files.look()


def _take_what_came(store: Path, connection: Connection, intake: Intake) -> bool:
    """Whether there was more than heartbeats, which never cease."""
    messages = connection.receive(0.5)
    for message in messages:
        intake.take(message.topic, bytes(message.payload), message.retain)
    receipts = intake.commit()
    if intake.is_full:
        intake.is_full = False
        # The broker hands over again, at the next connection, whatever was not acknowledged.
        raise LinkDown(f"{store}: the disk is full; messages wait at the broker until there is room")
    for message in messages:
        connection.acknowledge(message)
    for receipt in receipts:
        connection.publish(*receipt)
    return any(not message.topic.endswith("/heartbeat") for message in messages)


class _Files:
    def __init__(self, store: Path, paths: list[Path], counts: Counter[str]) -> None:
        self._store, self._paths, self._counts = store, paths, counts
        self._due_at = 0.0
        self._seen: set[object] = set()

    def look(self) -> None:
        if not self._paths or time.monotonic() < self._due_at:
            return
        from host.collect.iridium import collect_payloads

        found = collect_payloads(self._store, self._paths, self._seen)
        self._counts.update(summary=found.stored, repeated=found.duplicates, set_aside=found.set_aside)
        self._counts.update(not_stored=found.not_stored)
        mark_listening(self._store, "files")
        self._due_at = time.monotonic() + FILES_EVERY_S


@contextmanager
def _held(store: Path) -> Iterator[str]:
    """Keeps a second collector out, on any system, and yields the store's session at the broker."""
    store.mkdir(parents=True, exist_ok=True)
    path = store / ".collector.sqlite"
    with closing(sqlite3.connect(path, timeout=1)) as database:
        try:
            database.executescript(
                "PRAGMA locking_mode = EXCLUSIVE; BEGIN EXCLUSIVE; CREATE TABLE IF NOT EXISTS session AS "
                f"SELECT '{secrets.token_hex(11)}' AS name; COMMIT;"
            )
        except sqlite3.Error as error:
            if error.sqlite_errorcode == sqlite3.SQLITE_BUSY:
                raise PolarpulseError(
                    f"{store}: another `host collect` is at work here; stop it first"
                ) from None
            raise PolarpulseError(f"{path}: {error}; it holds no records, and may be deleted") from None
        yield database.execute("SELECT name FROM session").fetchone()[0]
