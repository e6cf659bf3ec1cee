"""From messages to the store and to the receipts that answer them, whatever carries them."""

import os
import re
import sqlite3
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from pathlib import Path

from edge.contracts.errors import PolarpulseError
from edge.contracts.messages import Heartbeat, MalformedMessage, MessagePart, Presence, RowBatch, to_json
from edge.contracts.settings import NODE_NAME, is_ashore
from edge.links.mqtt.messages import (
    HEARTBEAT_REQUEST,
    NodeMessage,
    Reassembler,
    UpdateReport,
    parse_message,
    topic,
)
from edge.records.shore.folder import buoy_folder
from edge.records.shore.progress import OutOfOrder
from edge.records.shore.writer import ShoreWriter
from host.store.folders import is_full, log, printable, set_aside

# A database takes three descriptors, and the MQTT client can only wait on one below 1024.
MAX_OPEN = min(os.sysconf("SC_OPEN_MAX") if os.name == "posix" else 1024, 1024) // 4 - 8
ASK_AGAIN_S = 10.0
UPDATES_FILE = "updates.log"
_CLOSING_THREADS = 8


class Ingester:
    def __init__(self, store: Path) -> None:
        # New rows by stream, and messages that were `repeated`, `early` or `set_aside`.
        self.counts: Counter[str] = Counter()
        self.buoys: set[str] = set()
        # Those that have sent a new alert or change, for whoever takes them from here.
        self.urgent: set[str] = set()
        # Nodes that are online and may have more to send, and when each was last asked.
        self.awaited: dict[str, float] = {}
        self._store = store
        # Least recently used first.
        self._open: dict[str, ShoreWriter] = {}
        # By name and token, as two nodes may share a name.
        self._receipts: dict[str, dict[str, bytes]] = {}
        self._parts = Reassembler()
        # The store's disk is full, so what came since the last commit must come again.
        self.is_full = False
        self._to_ask: set[str] = set()
        self._problems: dict[str, str] = {}

    def take(self, source: str, payload: bytes, retained: bool = False) -> None:
        """`source` is the topic. No message, and no one buoy's folder, stops the others."""
        _, name, kind = source.split("/")
        # An empty message is how a retained one is cleared.
        if kind in ("status", "updates") and not payload:
            return
        try:
            if not re.fullmatch(NODE_NAME, name):
                raise MalformedMessage("its topic holds no valid name of a node")
            message = parse_message(kind, payload)
            if isinstance(message, MessagePart):
                if (whole := self._parts.add(name, message)) is None:
                    return
                kind, payload = message.kind, whole
                message = parse_message(kind, payload, came_in_parts=True)
            self._store_message(name, kind, message, retained)
        except OutOfOrder:
            self.counts["early"] += 1
            self._request_heartbeat(name)
        except MalformedMessage as error:
            self._set_aside(name, source, payload, str(error))
        except (sqlite3.Error, PolarpulseError, OSError) as error:
            self._give_up(name, error)
        # The broker would hand it to every new collector, and so end collection for the whole fleet.
        except Exception as error:
            self._set_aside(name, source, payload, f"could not be stored: {error!r}")

    def commit(self) -> list[tuple[str, bytes]]:
        """Returns the topic and payload of each receipt that is due."""
        for name, writer in list(self._open.items()):
            try:
                writer.commit()
            except sqlite3.Error as error:
                self._give_up(name, error)
        receipts = [(name, HEARTBEAT_REQUEST) for name in self._to_ask]
        receipts += [(name, each) for name, due in self._receipts.items() for each in due.values()]
        self._receipts, self._to_ask = {}, set()
        return [(topic(name, "to", "receipt"), receipt) for name, receipt in receipts]

    def close(self) -> None:
        # Each waits for the disk, which takes many such requests at once.
        with ThreadPoolExecutor(_CLOSING_THREADS) as threads:
            list(threads.map(ShoreWriter.close, self._open.values()))
        self._open.clear()

    def _store_message(self, name: str, kind: str, message: NodeMessage, retained: bool) -> None:
        if isinstance(message, RowBatch):
            new, refusals = self._writer(name).add_batch(kind, message)
            if new or not refusals:
                self.counts[kind if new else "repeated"] += new or 1
            self.buoys.add(name)
            if new and kind in ("alert", "change"):
                self.urgent.add(name)
            if refusals:
                raise MalformedMessage("; ".join(refusals[:3]))
        elif isinstance(message, Heartbeat):
            receipt, is_lacking = self._writer(name).add_heartbeat(message)
            self._receipts.setdefault(name, {})[message.token] = to_json(receipt)
            self.awaited.pop(name, None)
            if is_lacking:
                self.awaited[name] = time.monotonic()
            self._to_ask.discard(name)
            self.buoys.add(name)
        elif isinstance(message, Presence):
            if is_ashore(self._store / name):
                self._writer(name).set_online(message.online)
            self.awaited.pop(name, None)
            # It was online before this collector was, so its heartbeat may have gone unheard.
            if message.online and retained:
                self._request_heartbeat(name)
        elif isinstance(message, UpdateReport) and message.answers:
            self._writer(name).count_updates(message.epoch, message.counter)
            self._log_answers(name, message)

    def _log_answers(self, name: str, updates: UpdateReport) -> None:
        path = buoy_folder(self._store, name) / UPDATES_FILE
        with path.open("a+", encoding="utf-8") as file:
            file.seek(0)
            logged = file.read()
            for answer in updates.answers:
                line = printable(f"{name} {answer}")
                if line not in logged:
                    log(line)
                    file.write(f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ} {line}\n")

    def _request_heartbeat(self, name: str) -> None:
        if (
            name not in self._receipts
            and time.monotonic() > self.awaited.get(name, -ASK_AGAIN_S) + ASK_AGAIN_S
        ):
            self.awaited[name] = time.monotonic()
            self._to_ask.add(name)

    def _writer(self, name: str) -> ShoreWriter:
        if name not in self._open and len(self._open) >= MAX_OPEN:
            oldest = next(iter(self._open))
            try:
                self._open[oldest].commit()
                self._open.pop(oldest).close()
            except sqlite3.Error as error:
                self._give_up(oldest, error)
        writer = self._open.pop(name) if name in self._open else ShoreWriter(buoy_folder(self._store, name))
        self._open[name] = writer
        return writer

    def _set_aside(self, name: str, source: str, payload: bytes, reason: str) -> None:
        self._report(name, f"{source!r:.100}: set aside: {reason}")
        try:
            set_aside(self._store, source, payload, reason)
            self.counts["set_aside"] += 1
        except OSError as error:
            self.is_full |= is_full(self._store, error)
            self._report("", f"{self._store}: {error.strerror}, so that message is not kept yet")

    def _give_up(self, name: str, error: Exception) -> None:
        if writer := self._open.pop(name, None):
            writer.close()
        # They may vouch for rows that are now undone.
        self._receipts.pop(name, None)
        self.is_full |= is_full(self._store, error)
        self.counts["not_stored"] += 1
        cause = f"{self._store / name}: {error}" if isinstance(error, sqlite3.Error) else error
        self._report(name, f"{cause}; {name} will send again once that is mended")

    def _report(self, name: str, text: str) -> None:
        if self._problems.get(name) != text:
            log(text)
        self._problems[name] = text
