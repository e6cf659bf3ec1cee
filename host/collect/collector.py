"""`host collect`: a broker's messages and folders of Iridium payloads, into one store."""

import threading
import time
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypedDict, cast

from edge.contracts.errors import PolarpulseError
from edge.contracts.links import Broker
from edge.contracts.settings import SETTINGS_FILE
from edge.links.mqtt.connection import Connection, LinkDown
from edge.links.mqtt.messages import topic
from edge.records.shore.folder import locked_store
from host.collect.ingest import Ingester
from host.deploy.mqtt import broker_of, connect, is_mqtt
from host.notify.notifier import Notifier
from host.notify.recipients import recipients_of
from host.store.folders import log, mark_listening
from host.store.settings import STORE_SETTINGS_FILE, StoreSettings, read_store_settings

FILES_EVERY_S = 5.0
FIRST_RETRY_S, LONGEST_RETRY_S = 0.5, 30.0
# With `once`: how long a silence ends it, and how long if a node that is online still owes an answer.
QUIET_S, AWAITED_S = 2.0, 30.0


class CollectResult(TypedDict):
    buoys: list[str]
    # New rows by stream, and new Iridium messages.
    interval: int
    alert: int
    sample: int
    waveform: int
    summary: int
    # Messages.
    repeated: int
    set_aside: int
    not_stored: int
    # Notifications that went, and notices that a recipient is still owed.
    notified: int
    not_notified: int


def collect(
    store: Path, sources: Sequence[str], once: bool, stop: threading.Event, notify: Sequence[str] = ()
) -> CollectResult:
    settings = read_store_settings(store)
    broker, paths = split_sources(store, sources, settings)
    recipients = recipients_of([*notify, *settings.notify])
    with (
        locked_store(store) as session,
        Notifier(store, settings, recipients, broker is not None, once) as notifier,
        closing(Ingester(store)) as ingester,
    ):
        collector = _Collector(store, paths, ingester, notifier, once, stop)
        collector.poll_files()
        if broker:
            collector.listen(broker, session)
        while not once and not stop.wait(FILES_EVERY_S):
            collector.poll_files()
    counts = {key: ingester.counts[key] for key in CollectResult.__annotations__}
    counts |= {"notified": notifier.sent, "not_notified": notifier.waiting}
    return cast(CollectResult, counts | {"buoys": sorted(ingester.buoys)})


def split_sources(
    store: Path, given: Sequence[str], settings: StoreSettings
) -> tuple[Broker | None, list[Path]]:
    """The broker and the paths of payloads: those given, or else the store's own."""
    sources = given or [each if is_mqtt(each) else str(store / each) for each in settings.sources]
    if not sources:
        raise PolarpulseError(
            f"nothing to collect; give --from, or `sources` in {store / STORE_SETTINGS_FILE}"
        )
    brokers = [broker_of(source) for source in sources if is_mqtt(source)]
    if len(brokers) > 1 or any(name for _, name in brokers):
        raise PolarpulseError(
            "a store collects every node of one broker; give one address, with no node's name"
        )
    for source in given or settings.sources:
        # The rest of such a URL may be a password or a token.
        if "://" in source and not is_mqtt(source):
            raise PolarpulseError(
                f"{source.partition(':')[0]}://: is neither an mqtts:// address, nor a file or folder of "
                "payloads; a notification URL goes after --notify"
            )
    paths = [Path(source) for source in sources if not is_mqtt(source)]
    for path in paths:
        if not path.exists():
            raise PolarpulseError(f"{path}: is neither an mqtts:// address, nor a file or folder of payloads")
    if (store / SETTINGS_FILE).exists():
        raise PolarpulseError(
            f"{store}: is a node's folder; a store is a folder of its own, with one for each node"
        )
    return brokers[0][0] if brokers else None, paths


@dataclass
class _Collector:
    store: Path
    paths: list[Path]
    ingester: Ingester
    notifier: Notifier
    once: bool
    stop: threading.Event
    files_due_at: float = 0
    files_seen: set[object] = field(default_factory=set)

    def listen(self, broker: Broker, session: str) -> None:
        retry_s, problem = FIRST_RETRY_S, ""
        while not self.stop.is_set():
            try:
                with connect(broker, session, self.stop) as connection:
                    connection.subscribe(topic("+", "+"))
                    connection.flush()
                    heard_at, is_new = time.monotonic(), True
                    while not self.stop.is_set():
                        has_data = self._ingest_waiting(connection)
                        if is_new and not self.once:
                            log(f"{broker}: collecting")
                        retry_s, problem, is_new = FIRST_RETRY_S, "", False
                        limit_s = AWAITED_S if self.ingester.awaited else QUIET_S
                        if has_data:
                            heard_at = time.monotonic()
                        elif self.once and time.monotonic() - heard_at > limit_s:
                            return
                        self.poll_files()
            except LinkDown as error:
                if self.once and not self.stop.is_set():
                    raise
                if str(error) != problem and not self.stop.is_set():
                    log(f"{error}; trying again")
                self.stop.wait(retry_s)
                retry_s, problem = min(2 * retry_s, LONGEST_RETRY_S), str(error)
                self.poll_files()

    def _ingest_waiting(self, connection: Connection) -> bool:
        """Returns whether there was more than heartbeats, which never cease."""
        messages = connection.receive(0.5)
        for message in messages:
            self.ingester.take(message.topic, bytes(message.payload), message.retain)
        receipts = self.ingester.commit()
        self.notifier.look_at(self.ingester.urgent)
        self.ingester.urgent.clear()
        if self.ingester.is_full:
            self.ingester.is_full = False
            # The broker hands over again, at the next connection, whatever was not acknowledged.
            raise LinkDown(f"{self.store}: the disk is full; messages wait at the broker until there is room")
        for message in messages:
            connection.acknowledge(message)
        for receipt in receipts:
            connection.publish(*receipt)
        mark_listening(self.store, "broker")
        return any(not message.topic.endswith("/heartbeat") for message in messages)

    def poll_files(self) -> None:
        if not self.paths or time.monotonic() < self.files_due_at:
            return
        from host.collect.iridium import collect_payloads

        found, counts = collect_payloads(self.store, self.paths, self.files_seen), self.ingester.counts
        counts.update(summary=found.stored, repeated=found.duplicates)
        counts.update(set_aside=found.set_aside, not_stored=found.not_stored)
        mark_listening(self.store, "files")
        self.notifier.look_at(found.urgent)
        self.files_due_at = time.monotonic() + FILES_EVERY_S
