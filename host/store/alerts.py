"""Alerts as pages show them, with an end for those that a node dropped without clearing them.

Version 0.1 of the node records nothing when a raised alert is changed or removed, and no node can clear one
that it forgot with its database.
"""

import math
from collections.abc import Iterator
from datetime import datetime
from functools import cached_property
from typing import NamedTuple

from edge.contracts.intervals import Interval
from edge.contracts.satellite import SbdAlert
from edge.contracts.settings import TOTAL, Alert
from edge.records.reader import AlertEntry, Records
from edge.records.satellite import read_alerts, read_messages, standing_alerts, utc_of
from edge.records.sbd_intervals import read_sbd_intervals
from host.store.reliability import has_failed, is_suspect


class AlertHistory(NamedTuple):
    # Each time that one was raised or ended, oldest first.
    changes: list[AlertEntry]
    active: list[AlertEntry]


class _End(NamedTuple):
    time_utc: datetime
    reason: str


def alert_history(records: Records) -> AlertHistory:
    entries, finder = read_alerts(records), _EndFinder(records)
    active, own = standing_alerts(records), set(records.alerts())
    last = {entry.name: entry for entry in entries}
    changes: list[AlertEntry] = []
    following: dict[str, AlertEntry] = {}
    for entry in reversed(entries):
        after, following[entry.name] = following.get(entry.name), entry
        changes.append(entry)
        if not entry.raised or (after and not after.raised) or (entry in own and entry in active):
            continue
        ends = [*finder.removal(entry), *(finder.by_satellite(entry, last) if entry not in own else ())]
        if not (ends or after or entry in active):
            ends = [_End(entry.time_utc, "the node no longer holds it")]
        if ends and (end := min(ends)).time_utc <= (after or end).time_utc:
            changes.insert(
                -1, AlertEntry(end.time_utc, entry.name, False, f"{entry.name}: ended; {end.reason}")
            )
            active = [one for one in active if one != entry]
    changes.reverse()
    # Replayed files overlap in time, so the node's own order is kept unless an end has to be placed.
    if len(changes) > len(entries):
        changes.sort(key=lambda one: one.time_utc)
    return AlertHistory(changes, active)


class _EndFinder:
    """Looks for evidence that a raised alert has ended."""

    def __init__(self, records: Records) -> None:
        self._records = records

    @cached_property
    def _configured(self) -> list[tuple[datetime, set[str]]]:
        """When each change of settings first ran, and the names of its alerts."""
        return [
            (began, {Alert.model_construct(**table).name for table in settings.get("alerts", ())})
            for began, settings in self._records.settings_changes()
        ]

    @cached_property
    def _reports(self) -> list[Interval]:
        return read_sbd_intervals(self._records).intervals

    @cached_property
    def _runs(self) -> dict[tuple[str, datetime], tuple[str, int]]:
        """Of each alert that came by satellite."""
        messages = read_messages(self._records.node, SbdAlert)
        return {(one.name, utc_of(one.time_s)): (one.database, one.run) for one in messages}

    def removal(self, raised: AlertEntry) -> Iterator[_End]:
        for began, names in self._configured:
            if began > raised.time_utc and raised.name not in names:
                yield _End(began, "it was changed or removed")

    def by_satellite(self, raised: AlertEntry, last: dict[str, AlertEntry]) -> Iterator[_End]:
        """No settings come that way, so this goes by what later runs report."""
        if (alert := _alert_named(raised.name)) is None:
            return
        run = self._runs.get((raised.name, raised.time_utc))
        for (name, time_utc), other_run in self._runs.items():
            other = _alert_named(name)
            if other and other != alert and other_run != run and time_utc > raised.time_utc:
                # Both may be set. Then a lower level covers this one always, and a higher while it is active.
                covers = other.level / other.scale < alert.level / alert.scale
                covers |= name in last and last[name].raised
                if covers and (other.watch, other.is_rate) == (alert.watch, alert.is_rate):
                    yield _End(time_utc, f"'{name}' took its place")
        below_s = 0.0
        for one in self._reports:
            if one.start_utc > raised.time_utc:
                below_s = below_s + one.duration_s if _is_well_below(one, alert) else 0
                if below_s and below_s >= alert.for_s:
                    yield _End(one.end_utc, "later summaries are well below its level")
                    return


def _alert_named(name: str) -> Alert | None:
    """With the default delay and hysteresis, which a name does not give."""
    watch, _, level = name.rpartition(" above ")
    number, _, unit = level.partition(" per ")
    try:
        return Alert.model_validate(
            {"watch": watch, f"above_per_{unit.lower()}": float(number.replace(",", ""))}
        )
    except ValueError:
        return None


def _is_well_below(report: Interval, alert: Alert) -> bool:
    """A class is never more than the total, which a misfit does not affect."""
    kinds = [] if is_suspect(report, of_total=True) else [report.total]
    if alert.watch != TOTAL and not is_suspect(report, of_total=False):
        kinds += filter(None, [({"unknown": report.unknown} | report.classes).get(alert.watch)])
    quantity, factor = "concentration_per_ml", alert.scale
    if alert.is_rate and report.total.rate_per_s:
        quantity = "rate_per_s"
    elif alert.is_rate:
        # A report that has concentrations has no room for rates.
        factor = (report.total.volume_ml or math.inf) / (report.live_s or 1)
    highs = [found.high for one in kinds if (found := getattr(one, quantity)) and found.high is not None]
    return not has_failed(report) and any(factor * high < alert.clear_below * alert.level for high in highs)
