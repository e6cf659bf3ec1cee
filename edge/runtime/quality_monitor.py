"""What a node carries from interval to interval, and across restarts: its clean state, and its alerts."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from edge.acquire.source import Source
from edge.contracts.intervals import WARNINGS, QcFlag
from edge.contracts.particles import RESERVED_LABELS, UNKNOWN
from edge.contracts.settings import TOTAL, NodeSettings
from edge.quantify.abundance import estimate_abundances
from edge.quantify.alerts import AlertState, follow_alert, is_undecided
from edge.quantify.interval_sums import IntervalSums
from edge.quantify.monitor import Monitor
from edge.quantify.outages import Outages
from edge.quantify.quality import Observations, QcResult, Reference, judge_windows
from edge.quantify.usual_pulses import UsualPulses
from edge.records.commit import ALERT_MEMORY, AlertChange
from edge.updates.workable import require_flow_for_alerts


class QualityMonitor:
    """Judges intervals. Closed ones also teach it the reference, and move the alerts."""

    def __init__(
        self,
        folder: Path,
        source: Source,
        settings: NodeSettings,
        on_warning: Callable[[str], None],
        on_alert: Callable[[AlertChange], None],
    ) -> None:
        require_flow_for_alerts(settings, source.instrument, folder)
        self._settings, self._segmented, self._is_live = settings, source.segmented, source.live
        self._on_warning, self._on_alert = on_warning, on_alert
        # A file replayed on a buoy is not held against the buoy's own signal, nor the reverse.
        signal = (source.instrument.model_dump_json(exclude={"flow"}), source.live, source.origin)
        digest = hashlib.sha256(repr((*signal, settings.quality.serviced)).encode()).hexdigest()
        self._reference_key, self._outage_key, self._usual_key = (
            f"{kind} {digest[:16]}" for kind in ("reference", "blackout", "pulses")
        )
        self._monitor, self.outages = Monitor(settings.quality), Outages(source.instrument)
        # The model and the flow under which the monitor's usual pulses were learnt.
        self._setup: Sequence[object] = []
        self._ml_per_min = source.instrument.flow.ml_per_min if source.instrument.flow else None
        self._alerts = {alert.name: AlertState() for alert in settings.alerts}
        self._warned, self._undecided = QcFlag(0), set[str]()
        self._remembered: dict[str, Any] = {}
        self._has_news = True

    def recall(self, memory: Mapping[str, Any]) -> None:
        self._remembered = dict(memory)
        for name, state in memory.get(ALERT_MEMORY, {}).items():
            if name in self._alerts:
                self._alerts[name] = AlertState(**state)
            elif state.get("raised"):
                self._on_alert(AlertChange(0, name, False, f"{name}: alert ended, as it is no longer set"))
        monitor, outages = self._monitor, self.outages
        if self._reference_key in memory:
            monitor.reference = Reference(**memory[self._reference_key])
        if usual := dict(memory.get(self._usual_key, {})):
            self._setup = usual.pop("setup")
            monitor.usual = UsualPulses(**usual)
        last = memory.get(self._outage_key, {})
        monitor.standing, outages.is_dark = QcFlag(last.get("standing", 0)), last.get("is_dark", False)
        monitor.new_water_s = last.get("new_water_s", 0)
        # A file is a sample of its own.
        outages.is_blocked = self._is_live and last.get("is_blocked", False)
        outages.usual_s = last.get("usual_s") if self._is_live else None

    def take_news(self) -> dict[str, Any]:
        """What must be committed with the intervals closed so far, for `recall` to carry on from them."""
        if not self._has_news:
            return {}
        memory: dict[str, Any] = {ALERT_MEMORY: {name: asdict(state) for name, state in self._alerts.items()}}
        monitor, outages = self._monitor, self.outages
        memory[self._outage_key] = {"standing": int(monitor.standing), "new_water_s": monitor.new_water_s} | {
            name: getattr(outages, name) for name in ("is_dark", "is_blocked", "usual_s")
        }
        if monitor.reference:
            memory[self._reference_key] = asdict(monitor.reference)
        if monitor.usual:
            memory[self._usual_key] = asdict(monitor.usual) | {"setup": self._setup}
        news = {key: value for key, value in memory.items() if value != self._remembered.get(key)}
        self._remembered, self._has_news = memory, False
        return news

    def use(self, model_id: str | None) -> None:
        """Labels change with the model, and widths with the flow."""
        if self._setup != (setup := [model_id, self._ml_per_min]):
            self._setup, self._monitor.usual = setup, None

    def judge(self, statistics: IntervalSums, seen: Observations, end_frame: int, closed: bool) -> QcResult:
        if self._segmented:
            return judge_windows(statistics)
        verdict = self._monitor.judge(statistics, seen, closed)
        if closed:
            self._has_news = True
            self._warn(verdict)
            self._follow_alerts(statistics, verdict, end_frame)
            # It might be a fault after all, which must not clear the alert of a class that it hides.
            watching = (TOTAL, RESERVED_LABELS[UNKNOWN])
            if all(
                each.watch in watching for each in self._settings.alerts if self._alerts[each.name].raised
            ):
                self._monitor.accept_new_water()
        return verdict

    def _warn(self, verdict: QcResult) -> None:
        if begun := verdict.faults & ~self._warned:
            for name, advice in WARNINGS.items():
                if QcFlag[name.upper()] & begun:
                    self._on_warning(f"{name.replace('_', ' ')}: {advice}")
        self._warned = verdict.faults

    def _follow_alerts(self, statistics: IntervalSums, verdict: QcResult, end_frame: int) -> None:
        if not self._alerts:
            return
        abundances = estimate_abundances(statistics, True, merged=QcFlag.MERGED_PULSES in verdict.faults)
        for alert in self._settings.alerts:
            state = self._alerts[alert.name]
            if message := follow_alert(alert, state, abundances, verdict.faults, statistics.duration_s):
                self._on_alert(AlertChange(end_frame, alert.name, state.raised, message))
            if not state.raised and alert.name not in self._undecided and is_undecided(alert, abundances):
                self._undecided.add(alert.name)
                self._on_warning(
                    f"{alert.name}: so many pulses get this label, but untrained particles could explain "
                    "them; take a sample, and set an alert on the total too"
                )
