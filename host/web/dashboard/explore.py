"""The Explore page: the sampled pulses as density plots, what a gate selects from them, and saving it."""

import json
import math
import shlex
import threading
from dataclasses import dataclass, field, replace
from datetime import datetime
from pathlib import Path
from typing import Any

import numpy as np
from flask import abort, redirect, render_template, request, url_for
from flask.typing import ResponseReturnValue

from edge.contracts.bundle import Bundle
from edge.contracts.documents import parse_json, validate
from edge.contracts.errors import PolarpulseError
from edge.contracts.sidecar import read_sidecar
from edge.records.clock import utc_from_microseconds
from edge.records.reader import Records
from host.explore.gates import Gate, read_gate, save_gate
from host.explore.measurements import EMBEDDED, Mask, evenly
from host.explore.sample import read_sample
from host.store.filters import RecordFilter, iso
from host.store.intervals import IntervalStore
from host.store.overview import Overview
from host.web.charts import pulse_chart
from host.web.dashboard.explore_charts import COLOURINGS, Periods, Plane, SamplePlots
from host.web.timelines import Series, Timeline, stamp
from host.web.vega import SEA, Chart, mark, signal

SELECTION = "selection"
_AXES = ("x", "y", "x2", "y2")
_VIEW = (*_AXES, "read", "colour", "start", "end", "since", "until", "gate", "suggest", "zoom")
# A sample may take some hundred megabytes.
_MOST_KEPT = 2
_WAVEFORMS = 6
_FARTHEST = 300
_BEFORE_COLOUR = "#b0329b"


@dataclass
class Explorer:
    """`copied_from` is the address of a remote node, or the path of a recording made by `instrument`."""

    model: Bundle | None
    gates: Path
    may_write: bool
    copied_from: str | None
    instrument: str | None
    # By buoy: the id of the last sample that the records held, and what was read then.
    _read: dict[str, tuple[int, SamplePlots]] = field(default_factory=dict)
    _reading: threading.Lock = field(default_factory=threading.Lock)

    def page(self, buoy: Overview, shown: RecordFilter, before: RecordFilter) -> ResponseReturnValue:
        view: dict[str, Any] = {key: value for key, value in request.args.items() if key in _VIEW}

        def changed(**changes: Any) -> str:
            return url_for("explore", name=buoy.name, **view | changes)

        with Records(buoy.folder) as records:
            # The plots hold still while a node runs, until the address asks for a later sample.
            if (asked := request.args.get("read", type=int)) is None:
                return redirect(changed(read=records.last_sample_id))
            try:
                read, plots = self._plots(buoy.name, records, asked)
            except PolarpulseError as error:
                return render_template("explore.html", buoy=buoy, problem=error)
            sample, colouring = plots.sample, view.get("colour", COLOURINGS[0])
            axes = _default_axes(plots) | {key: view[key] for key in _AXES if key in view}
            if colouring not in COLOURINGS or not {*axes.values()} <= sample.columns.keys():
                abort(400, f"'colour' is one of {', '.join(COLOURINGS)}; axes: {', '.join(sample.columns)}.")
            gate, periods = _asked_gate(plots), _periods(plots, colouring, shown, before)
            selected = sample.inside(gate) if gate else np.ones(len(sample), bool)
            within = plots.within(periods.shown)
            rows = np.flatnonzero(selected & within)
            waveforms = self._waveforms(plots, records, rows)
        timeline, history = _history(plots, selected, gate, periods, colouring)
        weights = np.bincount(sample.label[rows], sample.weight[rows], len(sample.labels))
        is_suggesting, (saved, unreadable) = colouring == "growth" or "suggest" in view, self._saved(plots)
        path = next((path for path, each in saved.items() if each == gate), None)
        return render_template(
            "explore.html",
            buoy=buoy,
            view=view,
            changed=changed,
            plots=plots,
            later=records.last_sample_id if records.last_sample_id > read else None,
            colourings=COLOURINGS,
            colouring=colouring,
            axes=axes,
            charts=[plots.chart(plane, colouring, periods, gate, rows) for plane in _planes(axes)],
            zoom=json.dumps(plots.limits_round(rows, axes.values())) if gate and len(rows) else None,
            periods=[[f"{utc_from_microseconds(at):%F %T}" for at in period] for period in periods],
            gate=gate,
            pulses=len(rows),
            share=plots.share(selected, within),
            labels=[
                (sample.labels[at], weights[at] / weights.sum()) for at in np.argsort(-weights) if weights[at]
            ],
            timeline=timeline,
            history=history,
            waveforms=waveforms,
            populations=plots.populations(periods, colouring == "growth") if is_suggesting else None,
            saved=saved,
            unreadable=unreadable,
            commands=self._commands(buoy, path, shown) if path else (),
            may_write=self.may_write,
        )

    def _plots(self, name: str, records: Records, asked: int) -> tuple[int, SamplePlots]:
        with self._reading:
            if name not in self._read or self._read[name][0] < min(asked, records.last_sample_id):
                sample = read_sample(store := IntervalStore(records, cached=True, model=self.model))
                kept = [each for each in self._read.items() if each[0] != name][1 - _MOST_KEPT :]
                plots = SamplePlots(sample, stamp(sample.origin, self.model), len(store.damaged))
                self._read = dict([*kept, (name, (records.last_sample_id, plots))])
            return self._read[name]

    def _waveforms(self, plots: SamplePlots, records: Records, rows: Any) -> list[Chart]:
        sample, instrument = plots.sample, plots.sample.instrument
        axes = instrument.channels, 1 / instrument.sample_rate_hz, instrument.unit, plots.origin
        return [
            pulse_chart(f"{sample.labels[sample.label[row]]}, {_time(sample.time_us[row]):%F %T}", one, *axes)
            for row in evenly(rows, _WAVEFORMS)
            for one in sample.waveforms(records, np.array([row]))
        ]

    def _saved(self, plots: SamplePlots) -> tuple[dict[Path, Gate], list[str]]:
        """The gates that fit this sample, and what is wrong with each other file."""
        gates, problems = {}, []
        for path in sorted(self.gates.glob("*.toml")):
            try:
                (gate := read_gate(path)).require_fit(plots.sample.columns)
                gates[path] = gate
            except PolarpulseError as error:
                problems.append(str(error))
        return gates, problems

    def _commands(self, buoy: Overview, gate: Path, shown: RecordFilter) -> list[str]:
        source, step = [self.copied_from or str(buoy.folder)], "hour"
        times = {"--start": shown.start, "--end": shown.end}
        if (recording := Path(source[0])).is_file():
            source, step = [*source, "--instrument", self.instrument or "INSTRUMENT"], "interval"
            # An undated recording has other times each time that it is replayed.
            times = times if read_sidecar(recording).start_utc else {}
        period = [word for option, at in times.items() if at for word in (option, iso(at))]
        return [
            shlex.join(["host", "gate", *source, str(gate), *period, "--out", f"DATA/{gate.stem}"]),
            shlex.join(
                ["host", "export", *source, "--gate", str(gate), "--per", step, "--out", f"{gate.stem}.csv"]
            ),
        ]

    def save(self) -> ResponseReturnValue:
        """Answers in JSON. A browser names the site that a request comes from, and no page can forge that."""
        if not self.may_write:
            return {"problem": "Gates are saved only while the dashboard listens on loopback."}, 403
        if request.origin != request.host_url.rstrip("/") or not request.is_json:
            return {"problem": "Gates are saved only from the dashboard's own page."}, 403
        try:
            gate = validate(Gate, parse_json(request.get_data(as_text=True)), "the gate")
            if "replace" not in request.args and (self.gates / f"{gate.name}.toml").exists():
                return {"problem": f"{gate.name} exists already."}, 409
            return {"path": str(save_gate(gate, self.gates))}
        except (PolarpulseError, OSError, ValueError) as error:
            return {"problem": str(error)}, 400


def _time(time_us: Any) -> datetime:
    return utc_from_microseconds(int(time_us))


def _default_axes(plots: SamplePlots) -> dict[str, str]:
    """The embedding, and brightness against the first share of polarisation that the optics give."""
    columns = plots.sample.columns
    known = (name for name in "quv" if name in columns and np.isfinite(columns[name][:1000]).any())
    return dict(zip(_AXES, (*EMBEDDED, "height", next(known, "width_s")), strict=True))


def _planes(axes: dict[str, str]) -> list[Plane]:
    try:
        zoom = {
            name: (float(a), float(b)) for name, (a, b) in parse_json(request.args.get("zoom", "{}")).items()
        }
    except (ValueError, TypeError, AttributeError):
        zoom = {"": (math.nan, math.nan)}
    # Logarithms among them are raised to powers.
    if not all(-_FARTHEST < low < high < _FARTHEST for low, high in zoom.values()):
        abort(400, "'zoom' gives no limits of axes; zoom again.")
    pairs = (axes["x"], axes["y"]), (axes["x2"], axes["y2"])
    return [Plane(x, y, zoom.get(x), zoom.get(y)) for x, y in pairs]


def _asked_gate(plots: SamplePlots) -> Gate | None:
    """A polygon that was just drawn is on the axes and the embedding of this sample."""
    if "gate" not in request.args:
        return None
    try:
        table = parse_json(request.args["gate"])
        for drawn in table.get("polygons", ()):
            if drawn.pop("drawn", None):
                drawn |= {"log_x": plots.axis(drawn["x"]).log, "log_y": plots.axis(drawn["y"]).log}
                drawn["embedding"] = (
                    plots.sample.embedding if {drawn["x"], drawn["y"]} & {*EMBEDDED} else None
                )
        gate = validate(Gate, {"name": SELECTION} | table, "the gate")
        gate.require_fit(plots.sample.columns)
    except PolarpulseError as error:
        abort(400, str(error))
    except (ValueError, TypeError, KeyError, AttributeError):
        abort(400, "'gate' is not a gate; draw it again.")
    return gate


def _periods(plots: SamplePlots, colouring: str, shown: RecordFilter, before: RecordFilter) -> Periods:
    """Unless they are chosen, growth is from the first quarter of the pulses to all that follow."""
    (first, last), times = plots.span_us, plots.sample.time_us

    def within(wanted: RecordFilter, start: int, end: int) -> tuple[int, int]:
        if wanted.start or wanted.end:
            start, end = np.clip(wanted.range_us, first, last).tolist()
        return start, end

    earlier = within(before, first, int(times[len(times) // 4]))
    return Periods(within(shown, earlier[1] if colouring == "growth" else first, last), earlier)


def _history(
    plots: SamplePlots, selected: Mask, gate: Gate | None, periods: Periods, colouring: str
) -> tuple[Timeline, Chart]:
    """The concentration of the selection through the whole sample, with the chosen periods marked."""
    history = plots.sample.history(selected, SELECTION)
    timeline = Timeline(history.intervals, history.step_s, plots.origin)
    series = Series("All particles", SEA, lambda one: one.total, is_total=True)
    if gate:
        series = Series(gate.name, SEA, lambda one: one.classes.get(SELECTION))
    quantity = (timeline.quantities() or ["rate"])[0]
    chart = replace(timeline.chart(series, quantity), shape="wide")
    marked = {"period shown": (periods.shown, SEA), "compared with": (periods.before, _BEFORE_COLOUR)}
    key = dict(chart.key)
    for name, (period, colour) in [*marked.items()][: 1 + (colouring == "growth")]:
        if period == plots.span_us:
            continue
        x, x2 = ({"scale": "x", "value": at / 1000} for at in period)
        for height, opacity in ((3, 1), (signal("height"), 0.08)):
            chart.spec["marks"].append(mark("rect", x=x, x2=x2, height=height, fill=colour, opacity=opacity))
        key[name] = colour
    return timeline, replace(chart, spec=chart.spec | {"height": 190}, key=key)
