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
from edge.contracts.settings import NODE_NAME, is_ashore
from edge.links.mqtt.messages import encode, topic
from host.collect.parts import Parts
from host.collect.progress import Early
from host.collect.received import Batch, Heartbeat, Malformed, Message, Part, Status, Updates, parse_message
from host.collect.replica_writer import Buoy
from host.store.folders import buoy_folder, is_full, printable, set_aside, tell

# A database takes three descriptors, and the MQTT client can only wait on one below 1024.
MOST_OPEN = min(os.sysconf("SC_OPEN_MAX") if os.name == "posix" else 1024, 1024) // 4 - 8
ASK_AGAIN_S = 10.0
UPDATES_FILE = "updates.log"
_CLOSING_THREADS = 8


class Intake:
    def __init__(self, store: Path) -> None:
        # New rows by stream, and messages that were `repeated`, `early` or `set_aside`.
        self.counts: Counter[str] = Counter()
        self.heard: set[str] = set()
        # Nodes that are online and may have more to send, and when each was last asked.
        self.awaited: dict[str, float] = {}
        self._store = store
        # The one used longest ago first.
        self._open: dict[str, Buoy] = {}
        # By name and token, as two nodes may share a name.
        self._receipts: dict[str, dict[str, bytes]] = {}
        self._parts = Parts()
        # The store's disk is full, so what came since the last commit must come again.
        self.is_full = False
        self._to_ask: set[str] = set()
        self._troubles: dict[str, str] = {}

    def take(self, source: str, payload: bytes, retained: bool = False) -> None:
        """`source` is the topic. No message, and no one buoy's folder, stops the others."""
        _, name, kind = source.split("/")
        # An empty message is how a retained one is cleared.
        if kind in ("status", "updates") and not payload:
            return
        try:
            if not re.fullmatch(NODE_NAME, name):
                raise Malformed("its topic holds no valid name of a node")
            message = parse_message(kind, payload)
            if isinstance(message, Part):
                if (whole := self._parts.add(name, message)) is None:
                    return
                kind, payload = message.kind, whole
                message = parse_message(kind, payload, came_in_parts=True)
            self._store_message(name, kind, message, retained)
        except Early:
            self.counts["early"] += 1
            self._ask(name)
        except Malformed as error:
            self._set_aside(name, source, payload, str(error))
        except (sqlite3.Error, PolarpulseError, OSError) as error:
            self._give_up(name, error)
        # The broker would hand it to every new collector, and so end collection for the whole fleet.
        except Exception as error:
            self._set_aside(name, source, payload, f"could not be stored: {error!r}")

    def commit(self) -> list[tuple[str, bytes]]:
        """Returns the topic and payload of each receipt that is due."""
        for name, buoy in list(self._open.items()):
            try:
                buoy.commit()
            except sqlite3.Error as error:
                self._give_up(name, error)
        receipts = [(name, encode({})) for name in self._to_ask]
        receipts += [(name, each) for name, due in self._receipts.items() for each in due.values()]
        self._receipts, self._to_ask = {}, set()
        return [(topic(name, "to", "receipt"), receipt) for name, receipt in receipts]

    def close(self) -> None:
        # Each waits for the disk, which takes many such requests at once.
        with ThreadPoolExecutor(_CLOSING_THREADS) as threads:
            list(threads.map(Buoy.close, self._open.values()))
        self._open.clear()

    def _store_message(self, name: str, kind: str, message: Message, retained: bool) -> None:
        if isinstance(message, Batch):
            new, refusals = self._buoy(name).take(kind, message)
            if new or not refusals:
                self.counts[kind if new else "repeated"] += new or 1
            self.heard.add(name)
            if refusals:
                raise Malformed("; ".join(refusals[:3]))
        elif isinstance(message, Heartbeat):
            receipt, is_lacking = self._buoy(name).hear(message)
            self._receipts.setdefault(name, {})[message.token] = encode(receipt, message.version)
            self.awaited.pop(name, None)
            if is_lacking:
                self.awaited[name] = time.monotonic()
            self._to_ask.discard(name)
            self.heard.add(name)
        elif isinstance(message, Status):
            if is_ashore(self._store / name):
                self._buoy(name).set_online(message.online)
            self.awaited.pop(name, None)
            # It was online before this collector was, so its heartbeat may have gone unheard.
            if message.online and retained:
                self._ask(name)
        elif isinstance(message, Updates) and message.answers:
            self._buoy(name).count_updates(message.epoch, message.counter)
            self._log_answers(name, message)

    def _log_answers(self, name: str, updates: Updates) -> None:
        path = buoy_folder(self._store, name) / UPDATES_FILE
        with path.open("a+", encoding="utf-8") as log:
            log.seek(0)
            logged = log.read()
            for answer in updates.answers:
                line = printable(f"{name} {answer}")
                if line not in logged:
                    tell(line)
                    log.write(f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ} {line}\n")

    def _ask(self, name: str) -> None:
        if (
            name not in self._receipts
            and time.monotonic() > self.awaited.get(name, -ASK_AGAIN_S) + ASK_AGAIN_S
        ):
            self.awaited[name] = time.monotonic()
            self._to_ask.add(name)

    def _buoy(self, name: str) -> Buoy:
        if name not in self._open and len(self._open) >= MOST_OPEN:
            oldest = next(iter(self._open))
            try:
                self._open[oldest].commit()
                self._open.pop(oldest).close()
            except sqlite3.Error as error:
                self._give_up(oldest, error)
        buoy = self._open.pop(name) if name in self._open else Buoy(buoy_folder(self._store, name))
        self._open[name] = buoy
        return buoy

    def _set_aside(self, name: str, source: str, payload: bytes, reason: str) -> None:
        self._complain(name, f"{source!r:.100}: set aside: {reason}")
        try:
            set_aside(self._store, source, payload, reason)
            self.counts["set_aside"] += 1
        except OSError as error:
            self.is_full |= is_full(self._store, error)
            self._complain("", f"{self._store}: {error.strerror}, so that message is not kept yet")

    def _give_up(self, name: str, error: Exception) -> None:
        if buoy := self._open.pop(name, None):
            buoy.close()
        # They may vouch for rows that are now undone.
        self._receipts.pop(name, None)
        self.is_full |= is_full(self._store, error)
        self.counts["not_stored"] += 1
        cause = f"{self._store / name}: {error}" if isinstance(error, sqlite3.Error) else error
        self._complain(name, f"{cause}; {name} will send again once that is mended")

    def _complain(self, name: str, text: str) -> None:
        if self._troubles.get(name) != text:
            tell(text)
        self._troubles[name] = text
