"""`host collect`: a broker's messages and folders of Iridium payloads, into one store."""

import threading
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import TypedDict, cast

from edge.contracts.errors import PolarpulseError
from edge.contracts.links import Broker
from edge.contracts.settings import SETTINGS_FILE
from edge.links.mqtt.connection import Connection, LinkDown
from edge.links.mqtt.messages import topic
from edge.records.shore.folder import locked_store
from host.collect.ingest import Ingester
from host.deploy.mqtt_broker import broker_of, connect, is_mqtt
from host.store.folders import log, mark_listening

FILES_EVERY_S = 10.0
FIRST_RETRY_S, LONGEST_RETRY_S = 0.5, 30.0
# With `once`: how long a silence ends it, and how long if a node that is online still owes an answer.
QUIET_S, AWAITED_S = 2.0, 30.0


class CollectResult(TypedDict):
    buoys: list[str]
    # New rows by stream, and new Iridium messages.
    interval: int
    alert: int
    waveform: int
    summary: int
    # Messages.
    repeated: int
    set_aside: int
    not_stored: int


def collect(store: Path, sources: Sequence[str], once: bool, stop: threading.Event) -> CollectResult:
    broker = _broker_among(sources)
    paths = [Path(source) for source in sources if not is_mqtt(source)]
    for path in paths:
        if not path.exists():
            raise PolarpulseError(f"{path}: is neither an mqtts:// address, nor a file or folder of payloads")
    if (store / SETTINGS_FILE).exists():
        raise PolarpulseError(
            f"{store}: is a node's folder; a store is a folder of its own, with one for each buoy"
        )
    with locked_store(store) as session, closing(Ingester(store)) as ingester:
        files = _PayloadFiles(store, paths, ingester.counts)
        files.poll()
        if broker:
            _listen(store, broker, session, ingester, files, once, stop)
        while not once and not stop.wait(FILES_EVERY_S):
            files.poll()
        counts = {key: ingester.counts[key] for key in CollectResult.__annotations__}
        return cast(CollectResult, counts | {"buoys": sorted(ingester.buoys)})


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
    ingester: Ingester,
    files: "_PayloadFiles",
    once: bool,
    stop: threading.Event,
) -> None:
    retry_s, problem = FIRST_RETRY_S, ""
    while not stop.is_set():
        try:
            with connect(broker, session, stop) as connection:
                connection.subscribe(topic("+", "+"))
                connection.flush()
                heard_at, is_new = time.monotonic(), True
                while not stop.is_set():
                    has_data = _ingest_waiting(store, connection, ingester)
                    mark_listening(store, "broker")
                    if is_new and not once:
                        log(f"{broker}: collecting")
                    retry_s, problem, is_new = FIRST_RETRY_S, "", False
                    if has_data:
                        heard_at = time.monotonic()
                    elif once and time.monotonic() - heard_at > (AWAITED_S if ingester.awaited else QUIET_S):
                        return
                    files.poll()
        except LinkDown as error:
            if once and not stop.is_set():
                raise
            if str(error) != problem and not stop.is_set():
                log(f"{error}; trying again")
            stop.wait(retry_s)
            retry_s, problem = min(2 * retry_s, LONGEST_RETRY_S), str(error)
            files.poll()


def _ingest_waiting(store: Path, connection: Connection, ingester: Ingester) -> bool:
    """Whether there was more than heartbeats, which never cease."""
    messages = connection.receive(0.5)
    for message in messages:
        ingester.take(message.topic, bytes(message.payload), message.retain)
    receipts = ingester.commit()
    if ingester.is_full:
        ingester.is_full = False
        # The broker hands over again, at the next connection, whatever was not acknowledged.
        raise LinkDown(f"{store}: the disk is full; messages wait at the broker until there is room")
    for message in messages:
        connection.acknowledge(message)
    for receipt in receipts:
        connection.publish(*receipt)
    return any(not message.topic.endswith("/heartbeat") for message in messages)


class _PayloadFiles:
    def __init__(self, store: Path, paths: list[Path], counts: Counter[str]) -> None:
        self._store, self._paths, self._counts = store, paths, counts
        self._due_at = 0.0
        self._seen: set[object] = set()

    def poll(self) -> None:
        if not self._paths or time.monotonic() < self._due_at:
            return
        from host.collect.iridium import collect_payloads

        found = collect_payloads(self._store, self._paths, self._seen)
        self._counts.update(summary=found.stored, repeated=found.duplicates, set_aside=found.set_aside)
        self._counts.update(not_stored=found.not_stored)
        mark_listening(self._store, "files")
        self._due_at = time.monotonic() + FILES_EVERY_S
