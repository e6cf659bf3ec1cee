"""The threads beside a collector: one reviews the store and queues notices, and one per recipient sends them.

So neither a slow service nor a large fleet holds up collection, and no service holds up another.
"""

import shutil
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from datetime import UTC, datetime
from pathlib import Path

from edge.contracts.errors import PolarpulseError
from edge.contracts.settings import buoy_names
from edge.links.iridium.sbd import name_tag
from host.notify.notices import Notice, compose, format_time
from host.notify.outbox import NoticeOutbox
from host.notify.recipients import NotSent, Recipient
from host.notify.review import SETTLE_S, SILENT, Findings, review_node
from host.store.folders import UNNAMED, last_listened, log
from host.store.overview import has_lapsed
from host.store.settings import StoreSettings

# News is reviewed once it has paused for so long, so that a backlog is whole and an alert has its interval.
GATHER_S, LONGEST_GATHER_S = 1.0, 4.0
# What comes within this time of a message shares the next.
BETWEEN_MESSAGES_S = 2.0
FIRST_RETRY_S, LONGEST_RETRY_S = 1.0, 60.0
SWEEP_S = 60.0
# How long a stop waits for messages that are on their way.
STOP_S = 10.0
# After an outage of the broker, nodes take up to five minutes to return.
RETURN_S = 600.0
LOW_DISK_BYTES = 200_000_000


class Notifier(AbstractContextManager["Notifier"]):
    """With `once` it has no threads, and does its work when it is left."""

    def __init__(
        self,
        store: Path,
        settings: StoreSettings,
        recipients: Sequence[Recipient],
        has_broker: bool,
        once: bool,
    ) -> None:
        self._store, self._settings, self._has_broker, self._once = store, settings, has_broker, once
        self._outbox = NoticeOutbox(store)
        self._stop, self._has_news = threading.Event(), threading.Event()
        self._senders = [_Sender(one, self._outbox, self._stop) for one in recipients]
        self._urgent: set[str] = set()
        # At the start, some may be left from the last collector.
        self._has_queued = True
        # By node: when each finding that has yet to settle was first made.
        self._found_at: dict[str, dict[tuple[str, str], float]] = {}
        self._failures: dict[str, str] = {}
        self._started_utc, self._listening_from = datetime.now(UTC), time.monotonic()
        if self._outbox.is_new:
            self._outbox.begin(self._past())
        self._outbox.enrol([one.id for one in recipients])
        works = [] if once else [self._watch, *(sender.serve for sender in self._senders)]
        self._threads = [threading.Thread(target=work, daemon=True) for work in works]
        for thread in self._threads:
            thread.start()
        # Once it has been left: the messages that were sent, and the notices that some recipient is owed.
        self.sent = self.waiting = 0

    def look_at(self, names: Iterable[str]) -> None:
        """These nodes have news that cannot wait for the next sweep."""
        for name in names:
            self._urgent.add(name)
            self._has_news.set()

    def __exit__(self, *_: object) -> None:
        self._stop.set()
        self._has_news.set()
        for sender in self._senders:
            sender.has_work.set()
        deadline = time.monotonic() + STOP_S
        for thread in self._threads:
            thread.join(max(deadline - time.monotonic(), 0))
        try:
            if self._once:
                for name in ("", *buoy_names(self._store)):
                    self._review(name)
                for sender in self._senders:
                    while sender.send_waiting():
                        pass
            self.sent = sum(sender.sent for sender in self._senders)
            self.waiting = len({number for sender in self._senders for number in sender.waiting()})
        finally:
            self._outbox.close()

    def _past(self) -> list[Notice]:
        past = []
        for name in buoy_names(self._store):
            with self._surviving(name):
                past += review_node(self._store / name, self._settings).events
        for one in past:
            if one.stands:
                log(str(one))
        return past

    def _watch(self) -> None:
        settings, sweep_at, due = self._settings, 0.0, list[str]()
        sweep_s = min(SWEEP_S, settings.lasting_s, settings.silent_after_s)
        self._gather()
        while not self._stop.is_set():
            if self._unheard_since():
                self._listening_from = time.monotonic()
            if not due and time.monotonic() >= sweep_at:
                sweep_at = time.monotonic() + sweep_s
                with self._surviving(""):
                    due = [*buoy_names(self._store), ""]
            is_urgent = bool(self._urgent)
            while self._urgent:
                self._review(self._urgent.pop())
            if due:
                self._review(due.pop())
            if self._has_queued and (is_urgent or not due):
                self._has_queued = False
                for sender in self._senders:
                    sender.has_work.set()
            if self._has_news.wait(0 if due else min(sweep_s, 5)):
                self._gather()

    def _gather(self) -> None:
        deadline = time.monotonic() + LONGEST_GATHER_S
        while not self._stop.is_set() and time.monotonic() < deadline:
            self._has_news.clear()
            if not self._stop.is_set() and not self._has_news.wait(GATHER_S):
                return

    def _review(self, name: str) -> None:
        with self._surviving(name):
            if name and not (self._store / (unnamed := UNNAMED.format(tag=name_tag(name)))).exists():
                self._outbox.rename(unnamed, name)
            found = review_node(self._store / name, self._settings) if name else self._review_collector()
            if notices := self._settled(name, self._untold(name, found), found):
                self._outbox.add(notices)
                self._has_queued = True
                for one in notices:
                    log(str(one))
            self._failures.pop(name, None)

    def _untold(self, name: str, found: Findings) -> list[Notice]:
        made, standing = self._outbox.made(name), self._outbox.standing(name)
        untold = [one for one in found.events if (one.topic, one.key) not in made]
        for topic, one in found.states.items():
            if one is None and topic in standing:
                self._outbox.withdraw(name, topic)
            elif one and (standing.get(topic) != one.key if one.stands else topic in standing):
                untold.append(one)
        return untold

    def _settled(self, name: str, untold: list[Notice], found: Findings) -> list[Notice]:
        now, before = time.monotonic(), self._found_at.get(name, {})
        since = self._found_at[name] = {
            (one.topic, one.key): before.get((one.topic, one.key), now) for one in untold
        }

        def has_settled(one: Notice) -> bool:
            settle_s = found.settle_s.get((one.topic, one.key), 0)
            # All that was waiting has been taken, but there will be no second look.
            if self._once:
                return settle_s <= SETTLE_S
            if one.key == SILENT and now - self._listening_from < min(
                RETURN_S, self._settings.silent_after_s
            ):
                return False
            return now - since[one.topic, one.key] >= settle_s

        return list(filter(has_settled, untold))

    def _unheard_since(self) -> datetime | None:
        """Since when this collector has not been listening to its broker."""
        listened = last_listened(self._store).get("broker")
        if not self._has_broker or (listened and not has_lapsed("broker", listened)):
            return None
        return max(listened or self._started_utc, self._started_utc)

    def _review_collector(self) -> Findings:
        """A collector that cannot collect would otherwise look like a quiet sea."""
        found, since = Findings(), self._unheard_since()
        if since is None:
            found.states["broker"] = Notice("", "broker", "", "success", "is collecting again")
        elif (datetime.now(UTC) - since).total_seconds() >= self._settings.lasting_s:
            headline = (
                f"cannot collect from its broker; no alert has come that way since {format_time(since)}"
            )
            found.states["broker"] = Notice(
                "", "broker", "down", "failure", headline, "Its log says why.", True
            )
        free = shutil.disk_usage(self._store).free
        left = f"{free / 1e6:,.0f} MB are free on the store's disk"
        if free < LOW_DISK_BYTES:
            found.states["disk"] = Notice(
                "", "disk", "low", "warning", f"is low on storage; {left}", "", True
            )
        elif free > 2 * LOW_DISK_BYTES:
            found.states["disk"] = Notice("", "disk", "", "success", f"has room again; {left}")
        return found

    @contextmanager
    def _surviving(self, name: str) -> Iterator[None]:
        """Whatever one node's folder holds, the others must still be told of. The next sweep tries again."""
        try:
            yield
        except Exception as error:
            cause = str(error) if isinstance(error, PolarpulseError | OSError) else repr(error)
            if self._failures.get(name) != cause:
                log(f"{name or self._store}: its notices must wait: {cause}")
            self._failures[name] = cause


class _Sender:
    def __init__(self, recipient: Recipient, outbox: NoticeOutbox, stop: threading.Event) -> None:
        self._recipient, self._outbox, self._stop = recipient, outbox, stop
        self.has_work, self.sent = threading.Event(), 0
        # Sent, but not yet struck off, as when the disk is full.
        self._unmarked: set[int] = set()
        self._failure: str | None = None

    def waiting(self) -> dict[int, Notice]:
        found = self._outbox.waiting(self._recipient.id)
        return {number: one for number, one in found.items() if number not in self._unmarked}

    def serve(self) -> None:
        retry_s: float | None = None
        while True:
            # The service may be back, so a new notice does not wait for the rest of a long pause.
            self.has_work.wait(retry_s)
            self.has_work.clear()
            if self._stop.is_set():
                return
            while self.send_waiting() and not self._stop.wait(BETWEEN_MESSAGES_S):
                pass
            retry_s = (
                min(2 * retry_s if retry_s else FIRST_RETRY_S, LONGEST_RETRY_S) if self._failure else None
            )

    def send_waiting(self) -> bool:
        """Returns whether a message went."""
        try:
            if waiting := self.waiting():
                message = compose(waiting, self._recipient.most_characters)
                self._recipient.send(message)
                self.sent += 1
                self._unmarked.update(message.covers)
            if self._unmarked:
                self._outbox.mark_sent(self._recipient.id, self._unmarked)
                self._unmarked.clear()
        except Exception as error:
            # Any other error might quote the URL.
            is_ours = isinstance(error, PolarpulseError)
            failure = str(error) if is_ours else f"{self._recipient.label}: {type(error).__name__}"
            if failure != self._failure:
                log(f"{failure}; the notices wait")
            self._failure = failure
            return False
        if self._failure:
            log(f"{self._recipient.label}: works again")
        self._failure = None
        return bool(waiting)


def send_test(store: Path, recipients: Sequence[Recipient]) -> dict[str, str | None]:
    """By each recipient's label: why it failed, or None. Nothing is queued."""
    headline = f"this is a test; notices from the store {store.resolve().name} will come this way"
    outcomes: dict[str, str | None] = {}
    for one in recipients:
        try:
            one.send(compose({0: Notice("", "test", "", "info", headline)}, one.most_characters))
            outcomes[one.label] = None
        except NotSent as error:
            outcomes[one.label] = str(error).removeprefix(f"{one.label}: ")
    return outcomes
