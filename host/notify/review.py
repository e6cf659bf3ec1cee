"""What there is to tell about a node, worked out from its folder in the store.

Nothing here depends on which message brought a fact, or on whether this process saw it come.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from functools import lru_cache
from itertools import groupby, takewhile
from pathlib import Path
from typing import Any

from edge.contracts.intervals import WARNINGS, Interval, QcFlag, format_estimate, format_number
from edge.contracts.readings import SENSOR_KEY, SENSOR_OK, SENSOR_WAITING, describe_readings
from edge.quantify.quality import FAILING
from edge.records.changes import Change, logged_changes
from edge.records.clock import utc_from_microseconds
from edge.records.reader import Records
from edge.records.sbd_intervals import read_sbd_intervals
from edge.records.shore.folder import read_contact
from host.notify.notices import Notice, Severity, format_time
from host.store.alerts import alert_history
from host.store.folders import printable
from host.store.overview import LOW_STORAGE_DAYS, Overview, read_overview
from host.store.reliability import has_failed
from host.store.settings import StoreSettings

# Messages come one by one, so a backlog that is half ashore can look like a fault.
SETTLE_S = 45.0
SILENT = "silent"
# A forecast wavers.
_AMPLE_STORAGE_DAYS = 2 * LOW_STORAGE_DAYS
# Natural water is a misfit all the time.
_SUSPECT = ~QcFlag.MISFIT
_LAST_SOUND = "SELECT id FROM intervals WHERE closed AND NOT faults & ? ORDER BY id DESC LIMIT 1"
_MOST_CLASSES = 12


@dataclass
class Findings:
    # Every one in the node's history.
    events: list[Notice] = field(default_factory=list)
    # By topic: a trouble, the notice of its end, or None for an end that needs none. Any other is as it was.
    states: dict[str, Notice | None] = field(default_factory=dict)
    # By topic and key: how long it must go on being found before it is told.
    settle_s: dict[tuple[str, str], float] = field(default_factory=dict)


def review_node(folder: Path, settings: StoreSettings) -> Findings:
    return _Review(read_overview(folder.name, folder), settings).findings()


class _Review:
    def __init__(self, node: Overview, settings: StoreSettings) -> None:
        self._node, self._settings, self._found = node, settings, Findings()
        self._context = _describe(node)

    def findings(self) -> Findings:
        node = self._node
        if node.problem:
            self._trouble("problem", "problem", "warning", f"has a problem; {node.problem}")
        else:
            self._end("problem", "no longer has a problem")
        if node.is_readable:
            with Records(node.folder) as records:
                self._found.events += self._alerts(records)
                changes = logged_changes(records)
            self._found.events += self._rollbacks(changes)
            self._contact()
            self._quality()
            self._storage()
            contact = read_contact(node.folder)
            heartbeat = (contact and contact.heartbeat) or {}
            self._sensors(heartbeat.get("health") or {})
            self._unlogged_rollbacks({} if changes else heartbeat.get("updates") or {})
        return self._found

    def _notice(
        self, topic: str, key: str, severity: Severity, headline: str, stands: bool = False, advice: str = ""
    ) -> Notice:
        details = "\n".join(filter(None, [advice, self._context]))
        return Notice(self._node.name, topic, key, severity, printable(headline)[:1000], details, stands)

    def _trouble(
        self, topic: str, key: str, severity: Severity, headline: str, advice: str = "", settle_s: float = 0
    ) -> None:
        self._found.states[topic] = self._notice(topic, key, severity, headline, True, advice)
        self._found.settle_s[topic, key] = settle_s or min(SETTLE_S, self._settings.lasting_s)

    def _end(self, topic: str, headline: str) -> None:
        self._found.states[topic] = self._notice(topic, "", "success", headline)

    def _alerts(self, records: Records) -> Iterator[Notice]:
        """A change is known by its frame, which is the same by either link and after a clock is corrected."""
        history, seen = alert_history(records), Counter[object]()
        for entry in history.changes:
            topic, place = f"alert {entry.name}", f"{entry.raised:d} {entry.frame}"
            seen[topic, place] += 1
            key = f"{place} {seen[topic, place]}"
            # The shore has inferred this end, and the node's own word may be on its way.
            if entry.frame is None:
                self._found.settle_s[topic, key] = min(SETTLE_S, self._settings.lasting_s)
            headline = f"{entry.message}; at {format_time(entry.time_utc)}"
            severity: Severity = "failure" if entry.raised else "success"
            yield self._notice(topic, key, severity, headline, entry in history.active)

    def _contact(self) -> None:
        node, settings = self._node, self._settings
        if node.heard_utc is None:
            return
        limit_s = settings.satellite_silent_after_s if node.route == "files" else settings.silent_after_s
        if ((node.lapsed_utc or datetime.now(UTC)) - node.heard_utc).total_seconds() > limit_s:
            self._trouble(
                "contact", SILENT, "warning", f"is silent; last heard {format_time(node.heard_utc)}"
            )
        elif node.idle is not None:
            last = (
                f"its last interval ended {format_time(node.latest.end_utc)}"
                if node.latest
                else "it has no interval"
            )
            settle_s = 0 if node.idle.total_seconds() >= settings.lasting_s else settings.lasting_s
            self._trouble(
                "contact", "stopped", "warning", f"has stopped measuring; {last}", settle_s=settle_s
            )
        else:
            self._end("contact", "is measuring and reporting again")

    def _quality(self) -> None:
        if (latest := self._node.latest) is None:
            return
        if not _faults(latest) & _SUSPECT:
            if not has_failed(latest):
                self._end("quality", "passes QC again")
            return
        for key, verb, flags in (("failed", "fails QC", FAILING), ("suspect", "is suspect", _SUSPECT)):
            if not _faults(latest) & flags:
                continue
            folder = self._node.folder
            since = (
                _reported_since(folder, flags, latest.end_utc)
                if latest.summary
                else _flagged_since(folder, flags)
            )
            if since and latest.end_utc - since >= timedelta(seconds=self._settings.lasting_s):
                advice = "\n".join(f"{_spoken([name])}: {WARNINGS[name]}." for name in latest.warnings)
                headline = f"{verb}; {_spoken(latest.warnings)}, since {format_time(since)}"
                self._trouble("quality", key, "warning", headline, advice)
                return

    def _storage(self) -> None:
        days = self._node.storage_days
        if days is not None and self._node.is_short_of_storage:
            when = f"in {format_number(days)} days" if days else "already"
            headline = f"is low on storage; its oldest particles give way {when}"
            self._trouble("storage", "low", "warning", headline, "Intervals and alerts are always kept.")
        elif days is not None and days >= _AMPLE_STORAGE_DAYS:
            self._end("storage", f"has room again; {format_number(days)} days are left")

    def _sensors(self, health: dict[str, Any]) -> None:
        for name, state in health.items():
            if name.startswith(SENSOR_KEY) and state == SENSOR_OK:
                self._end(name, f"has readings from its {name} again")
            elif name.startswith(SENSOR_KEY) and state != SENSOR_WAITING:
                self._trouble(name, "dead", "warning", f"has no readings from its {name}; {state}")

    def _rollbacks(self, changes: list[Change]) -> Iterator[Notice]:
        """One notice for each, though it may undo both settings and a calibration."""
        for moment, group in groupby(changes, lambda one: (one.moment, one.rollback)):
            first, *_ = parts = list(group)
            if first.rollback is not None:
                lines = [line for one in parts for line in one.lines]
                headline = "; ".join([first.summary, *lines[:1], f"at {format_time(first.time_utc)}"])
                advice = "\n".join(f"  {printable(line)}" for line in lines[1:])
                yield self._notice(f"{first.subject} rollback", moment[0], "warning", headline, advice=advice)

    def _unlogged_rollbacks(self, updates: dict[str, Any]) -> None:
        """A node from before the change log tells only of the latest, in its heartbeats."""
        for subject, noun in (("model", "model"), ("configuration", "settings")):
            status, topic = updates.get(subject), f"{noun} rejected"
            if isinstance(status, dict) and (rejected := status.get("rejected")):
                headline = f"{noun} rolled back: {status.get('reason')}; {rejected} -> {status.get('id')}"
                self._trouble(topic, str(rejected), "warning", headline)
            else:
                self._found.states[topic] = None


def _faults(interval: Interval) -> QcFlag:
    return QcFlag(sum(QcFlag[name.upper()] for name in interval.warnings))


def _flagged_since(folder: Path, flags: QcFlag) -> datetime | None:
    """When the unbroken series of intervals with any of these flags began."""
    with Records(folder) as records:
        sound = records.rows(_LAST_SOUND, int(flags))
        first = records.interval_rows_after(sound[0][0] if sound else 0, 1)
    return utc_from_microseconds(first[0]["start_us"]) if first else None


@lru_cache(maxsize=1024)
def _reported_since(folder: Path, flags: QcFlag, until: datetime) -> datetime:
    """The same by satellite. A report has the warnings of any of its minutes, so counts only from its end."""
    with Records(folder) as records:
        newest_first = reversed(read_sbd_intervals(records).intervals)
    flagged = takewhile(lambda report: _faults(report) & flags, newest_first)
    return min((report.end_utc for report in flagged), default=until)


def _spoken(names: list[str] | tuple[str, ...]) -> str:
    return ", ".join(names).replace("_", " ")


def _describe(node: Overview) -> str:
    """Where it is, and its latest figures with their limits and caveats."""
    lines = [f"Site: {node.site}"] if node.site else []
    if latest := node.latest:
        verdict = latest.flags["aggregate"].name.lower().replace("_", " ")
        caveats = f" ({_spoken(latest.warnings)})" if latest.warnings else ""
        lines.append(f"Latest interval, to {format_time(latest.end_utc)}: QC {verdict}{caveats}")
        lines += () if has_failed(latest) else _figures(latest)
        lines += (f"  {line}" for line in describe_readings(latest.readings))
        if latest.origin == "simulated":
            lines.append("The signal is simulated.")
        if latest.clock == "unsynchronised":
            lines.append("The node's clock is not synchronised, so its times may be wrong.")
    return "\n".join(map(printable, lines))


def _figures(interval: Interval) -> list[str]:
    has_volume = interval.total.concentration_per_ml is not None
    quantity, unit = ("concentration_per_ml", "per mL") if has_volume else ("rate_per_s", "per s")
    commonest = sorted(interval.classes.items(), key=lambda pair: -pair[1].count)[:_MOST_CLASSES]
    kinds = [("all particles", interval.total), *commonest, ("unknown", interval.unknown)]
    return [
        f"  {name}: {format_estimate(estimate)} {unit}"
        for name, kind in kinds
        if (estimate := getattr(kind, quantity, None))
    ]
