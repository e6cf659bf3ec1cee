"""Each buoy's present state, whether its folder is in a store on shore or is the node's own."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from enum import StrEnum
from pathlib import Path

from edge.contracts.documents import validate
from edge.contracts.errors import PolarpulseError
from edge.contracts.intervals import Interval
from edge.contracts.settings import (
    DATABASE_FILE,
    SETTINGS_FILE,
    NodeSettings,
    buoy_names,
    is_ashore,
    read_settings,
)
from edge.links.context import read_health
from edge.records.clock import utc_from_microseconds
from edge.records.intervals import latest_interval
from edge.records.reader import AlertEntry, Records
from edge.records.satellite import read_sbd_contact
from edge.records.shore.folder import MqttContact, read_contact
from edge.runtime.folder import is_running
from host.store.alerts import alert_history
from host.store.folders import Route, last_listened
from host.store.reliability import has_failed, is_suspect

LOW_STORAGE_DAYS = 14
# A broker goes on saying that a buoy is online while the collector is down, and a modem never says.
_SILENT_AFTER = {"broker": timedelta(hours=1), "files": timedelta(days=2)}
# The collector marks a broker every second, and files every five.
_LAPSED_AFTER = {"broker": timedelta(seconds=15), "files": timedelta(seconds=60)}
# Satellite messages are rare, and may well be collected by a timer.
_FILES_MAY_WAIT = timedelta(hours=1)
_TRUSTED_CLOCKS = ("synchronised", "corrected")
_TIMING_TABLES = ("intervals", "schedule", "storage")
_LATEST_SOFTWARE = "SELECT software FROM runs ORDER BY id DESC LIMIT 1"


class State(StrEnum):
    RUNNING = "running"
    ONLINE = "online"
    BY_SATELLITE = "by satellite"
    STOPPED = "not running"
    STOPPED_ONLINE = "online, not running"
    STOPPED_BY_SATELLITE = "by satellite, not running"
    STALLED = "no new data"
    OFFLINE = "offline"
    SILENT = "silent"
    UNCOLLECTED = "not collected"
    COPY = "a copy"


@dataclass
class Overview:
    """What is not known is None."""

    name: str
    folder: Path
    is_ashore: bool
    site: str | None = None
    state: State | None = None
    heard_utc: datetime | None = None
    model_id: str | None = None
    model_name: str | None = None
    # Its version, and on a flashed buoy its build.
    software: str | None = None
    storage_days: float | None = None
    latest: Interval | None = None
    alerts: list[AlertEntry] = field(default_factory=list)
    problem: str | None = None
    # The end of the signal that the records hold, and on the node itself whether more is coming just now.
    sampled_utc: datetime | None = None
    is_sampling: bool = False
    # Ashore: how it was last heard, and since when no collector has listened there.
    route: Route | None = None
    lapsed_utc: datetime | None = None
    # If its last heartbeat showed that it was not measuring: how long that had lasted.
    idle: timedelta | None = None
    is_readable: bool = False

    @property
    def is_reporting(self) -> bool:
        return self.state in (State.RUNNING, State.ONLINE, State.BY_SATELLITE)

    @property
    def is_short_of_storage(self) -> bool:
        return self.storage_days is not None and self.storage_days < LOW_STORAGE_DAYS

    @property
    def needs_attention(self) -> bool:
        is_flagged = not self.latest or has_failed(self.latest) or is_suspect(self.latest, of_total=True)
        return any((self.alerts, self.problem, is_flagged, self.is_short_of_storage, not self.is_reporting))


def is_node(folder: Path) -> bool:
    return (folder / SETTINGS_FILE).is_file()


def buoy_folders(folder: Path) -> dict[str, Path]:
    """By name: those of a store, or the one node."""
    if is_node(folder):
        return {folder.resolve().name: folder}
    return {name: folder / name for name in buoy_names(folder)}


def read_overview(name: str, folder: Path, is_copy: bool = False) -> Overview:
    """A folder that cannot be read says why, and hides no other buoy."""
    overview = Overview(name, folder, is_ashore(folder))
    names: dict[str, str] = {}
    try:
        overview.site = read_settings(folder).site.name
        with Records(folder) as records:
            overview.latest, overview.alerts = latest_interval(records), alert_history(records).active
            if rows := records.latest_interval_rows():
                overview.sampled_utc = utc_from_microseconds(rows[0]["end_us"])
            overview.software = next(iter(records.rows(_LATEST_SOFTWARE)), [None])[0]
            timing, names = _timing_settings(records), records.model_names()
        if is_copy:
            # Whether the node runs, and what room it has, is not in its records.
            overview.state, overview.heard_utc = State.COPY, overview.sampled_utc
        else:
            (_add_contact if overview.is_ashore else _add_own_state)(overview, folder, timing)
        overview.is_readable = True
    except (PolarpulseError, OSError) as error:
        overview.problem = str(error)
    # Sums that are well formed, but that no node could have counted.
    except (ArithmeticError, ValueError) as error:
        overview.problem = f"its latest interval makes no sense ({error})"
    overview.model_id = overview.model_id or (overview.latest.model_id if overview.latest else None)
    overview.model_name = names.get(overview.model_id or "")
    return overview


def lapsed_routes(store: Path, buoys: Sequence[Overview]) -> dict[Route, datetime]:
    """Since when nothing is collected. A route that no buoy uses matters only if there is no other."""
    listened = last_listened(store)
    lapsed = {route: moment for route, moment in listened.items() if has_lapsed(route, moment)}
    used = {one.route for one in buoys}
    return {route: moment for route, moment in lapsed.items() if route in used or lapsed == listened}


def has_lapsed(route: Route, listened: datetime) -> bool:
    return datetime.now(UTC) - listened > _LAPSED_AFTER[route]


def _timing_settings(records: Records) -> NodeSettings:
    """The settings of the latest run that say how often results come, less any key of a newer node."""
    ran = latest.settings if (latest := records.latest_run()) else {}
    wanted = {"length_s", "sample_s", "every_s", "commit_interval_s"}
    tables = {
        name: {key: value for key, value in ran[name].items() if key in wanted}
        for name in _TIMING_TABLES
        if ran.get(name)
    }
    return validate(NodeSettings, tables, records.node)


def _commit_lag(timing: NodeSettings) -> timedelta:
    """How old the latest sample in the records can be while samples come."""
    return timedelta(seconds=2 * timing.storage.commit_interval_s + 3)


def _has_stalled(overview: Overview, timing: NodeSettings, now: datetime) -> bool:
    """Two intervals have failed to come. `now` is by the clock that timed the records."""
    timeout_s = 2 * timing.intervals.length_s + (timing.schedule.every_s if timing.schedule else 0)
    timeout = timedelta(seconds=timeout_s) + _commit_lag(timing)
    return overview.sampled_utc is not None and now - overview.sampled_utc > timeout


def _last_written(node: Path) -> datetime:
    times_s = [0.0]
    for name in (DATABASE_FILE, f"{DATABASE_FILE}-wal"):
        with suppress(FileNotFoundError):
            times_s.append((node / name).stat().st_mtime)
    return datetime.fromtimestamp(max(times_s), UTC)


def _add_own_state(overview: Overview, folder: Path, timing: NodeSettings) -> None:
    health, now = read_health(folder, is_running(folder)), datetime.now(UTC)
    overview.state = State.STOPPED
    if overview.sampled_utc:
        # A source that outran the clock, as the simulator may, has dated its last samples in the future.
        overview.sampled_utc = min(overview.sampled_utc, _last_written(folder))
    if health.running:
        overview.is_sampling = bool(
            overview.sampled_utc and now - overview.sampled_utc <= _commit_lag(timing)
        )
        overview.state = State.STALLED if _has_stalled(overview, timing, now) else State.RUNNING
    overview.model_id, overview.storage_days = health.model_id, health.days_left
    overview.heard_utc = overview.latest.end_utc if overview.latest else None
    overview.problem = health.problem


def _add_contact(overview: Overview, folder: Path, timing: NodeSettings) -> None:
    """By whichever route was heard last, and as things stood when the collector last listened to it."""
    contact, summary = read_contact(folder), read_sbd_contact(folder)
    if summary and (contact is None or summary.received_utc > contact.heard_utc):
        now = _add_route(overview, folder.parent, "files")
        overview.heard_utc = summary.received_utc
        # A heartbeat, which alone tells whether it runs, is sent only when there has long been no summary.
        _add_state(overview, now, summary.running is not False, summary.running is True)
        overview.model_id, overview.storage_days = summary.model_id, summary.storage_days
        if summary.running is not None and summary.sent_utc:
            overview.idle = summary.sent_utc - (
                overview.latest.end_utc if overview.latest else summary.sent_utc
            )
        if summary.has_problem:
            overview.problem = "the node reports that it cannot read its records or settings"
    elif contact:
        now = _add_route(overview, folder.parent, "broker")
        heartbeat, latest = contact.heartbeat or {}, overview.latest
        overview.heard_utc, overview.state = contact.heard_utc, State.OFFLINE
        is_dated = latest is not None and latest.clock in _TRUSTED_CLOCKS
        # Heartbeats are rarer than intervals.
        if latest and is_dated and latest.end_utc <= datetime.now(UTC):
            overview.heard_utc = max(contact.heard_utc, latest.end_utc)
        if contact.online:
            has_stalled = _has_stalled(overview, timing, now if is_dated else _buoys_time(contact, now))
            _add_state(overview, now, heartbeat.get("running", True), has_stalled)
        sent = _buoys_time(contact, contact.heard_utc)
        if not heartbeat.get("running", True) or _has_stalled(overview, timing, sent):
            overview.idle = sent - (overview.sampled_utc or sent)
        overview.model_id, overview.storage_days = heartbeat.get("model_id"), heartbeat.get("days_left")
        overview.problem = heartbeat.get("problem")
        overview.software = heartbeat.get("software") or overview.software


def _buoys_time(contact: MqttContact, now: datetime) -> datetime:
    """What its own clock, which may be wrong, says at this moment."""
    sent = (contact.heartbeat or {}).get("time_utc")
    return datetime.fromisoformat(sent).astimezone(UTC) + (now - contact.heard_utc) if sent else now


def _add_route(overview: Overview, store: Path, route: Route) -> datetime:
    """Returns the latest moment at which the buoy could have been heard."""
    listened, overview.route = last_listened(store).get(route), route
    if listened and has_lapsed(route, listened):
        overview.lapsed_utc = listened
    return overview.lapsed_utc or datetime.now(UTC)


def _add_state(overview: Overview, now: datetime, is_running: bool, has_stalled: bool) -> None:
    assert overview.route
    by_satellite = overview.route == "files"
    grace = _FILES_MAY_WAIT if by_satellite else timedelta(0)
    if overview.heard_utc and now - overview.heard_utc > _SILENT_AFTER[overview.route]:
        overview.state = State.SILENT
    elif not is_running:
        overview.state = State.STOPPED_BY_SATELLITE if by_satellite else State.STOPPED_ONLINE
    elif has_stalled:
        overview.state = State.STALLED
    elif overview.lapsed_utc and datetime.now(UTC) - now > grace:
        overview.state = State.UNCOLLECTED
    else:
        overview.state = State.BY_SATELLITE if by_satellite else State.ONLINE
