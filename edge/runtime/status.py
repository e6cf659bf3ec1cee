"""A node's status, as plain data and as text."""

from dataclasses import asdict
from pathlib import Path
from typing import Any, get_args

from edge.console import format_table
from edge.contracts.intervals import WARNINGS, Interval, Qartod, format_number
from edge.contracts.readings import describe_readings
from edge.contracts.settings import read_node_instrument, read_settings
from edge.records.database import DAMAGED_FOLDER
from edge.records.intervals import latest_interval
from edge.records.reader import Records
from edge.records.retention import forecast_storage
from edge.runtime.folder import is_running
from edge.updates.probation import UpdateStatus, read_update_status
from edge.updates.software.store import running_version
from edge.updates.version_store import Subject, installed_model_id, model_name


def node_status(node: Path, events: int = 5) -> dict[str, Any]:
    status = {
        "instrument": read_node_instrument(node).name,
        "running": is_running(node),
        "software": running_version(),
        "model_id": installed_model_id(node),
        "model_name": model_name(node, installed_model_id(node)),
        "updates": {subject: read_update_status(node, subject).model_dump() for subject in get_args(Subject)},
    }
    with Records(node) as records:
        interval = latest_interval(records)
        status["interval"] = interval and _as_json(interval)
        status["alerts"] = [
            {
                "name": alert.name,
                "since_utc": alert.time_utc.isoformat(timespec="seconds"),
                "message": alert.message,
            }
            for alert in records.raised_alerts()
        ]
        status["storage"] = asdict(forecast_storage(records, read_settings(node)))
        status["events"] = records.events(events)
        status["damaged"] = sorted(map(str, node.glob(f"{DAMAGED_FOLDER}/*")))
        return status | records.totals()


def _as_json(interval: Interval) -> dict[str, Any]:
    return asdict(interval) | {
        "start_utc": interval.start_utc.isoformat(timespec="seconds"),
        "end_utc": interval.end_utc.isoformat(timespec="seconds"),
        "flow": interval.flow and interval.flow.model_dump(),
    }


def describe_status(status: dict[str, Any]) -> str:
    model, configuration, software = (
        UpdateStatus(**status["updates"][subject]) for subject in get_args(Subject)
    )
    named = f"{status['model_name']}, " if status["model_name"] else ""
    lines = {
        "instrument": status["instrument"],
        "state": "running" if status["running"] else "not running",
        "model": f"{named}{model}" if model.id else "none: particles are counted but not labelled",
        "settings": str(configuration),
        "software": status["software"] + (f", stored as {software}" if software.id else ""),
        "particles": f"{status['particles']:,}",
        **{f"  {label}": f"{count:,}" for label, count in status["labels"].items()},
        "samples": f"{status['samples_read']:,} read, {status['samples_lost']:,} lost",
        "waveforms": f"{status['sampled']:,} in the sample, {status['waveforms']:,} raw",
        "storage": _describe_storage(**status["storage"]),
    }
    if status["interval"] and status["interval"]["clock"] == "unsynchronised":
        lines["clock"] = "unsynchronised, so the times below may be far out"
    if status["damaged"]:
        lines["set aside"] = ", ".join(status["damaged"])
    if run := status["last_run"]:
        ending = run["ending"] or ("in progress" if status["running"] else "killed, or lost power")
        lines[f"run {run['id']}"] = f"{run['source']} (origin {run['origin']}): {ending}"
    for name, value in status["health"].items():
        lines[name.replace("_", " ")] = (
            f"{value:.6g}" if isinstance(value, float) else str("none" if value is None else value)
        )
    width = max(map(len, lines))
    events = [_describe_event(**event) for event in status["events"]]
    sections = [
        [f"ALERT since {alert['since_utc']}: {alert['message']}" for alert in status["alerts"]],
        [f"{name:{width}}  {value}" for name, value in lines.items()],
        _describe_interval(status["interval"]) if status["interval"] else [],
        events,
    ]
    return "\n\n".join("\n".join(section) for section in sections if section)


def _describe_storage(
    used_mb: float, limit_mb: float, mb_per_day: float | None, days_left: float | None, particles_dropped: int
) -> str:
    parts = [f"{used_mb:,.1f} of {limit_mb:,.0f} MB"]
    if mb_per_day and days_left is not None:
        parts.append(f"{format_number(days_left)} days left at {format_number(mb_per_day)} MB a day")
    if particles_dropped:
        parts.append(f"the rows of {particles_dropped:,} particles were dropped to save space")
    return "; ".join(parts)


def _describe_event(time_utc: str, run: int | None, kind: str, message: str, repeats: int) -> str:
    during, times = f"run {run}, " if run else "", f" ({repeats} times)" if repeats > 1 else ""
    return f"{time_utc}  {during}{kind}: {message}{times}"


def _describe_interval(interval: dict[str, Any]) -> list[str]:
    total, health = interval["total"], interval["health"]
    quantity, title = ("concentration_per_ml", "per mL") if interval["flow"] else ("rate_per_s", "per s")
    if total["rate_per_s"] is None and not interval["duration_s"]:
        quantity, title = "share", "share"
    kinds = [*interval["classes"].items(), ("unknown", interval["unknown"]), ("total", total)]
    rows = [[name, f"{kind['count']:,}", *_cells(kind[quantity])] for name, kind in kinds if kind]
    quality = Qartod(interval["flags"]["aggregate"]).name.lower().replace("_", " ")
    dead = f" ({', '.join(health['dead_channels'])})"
    return [
        f"interval from {interval['start_utc']}: {interval['live_s']:.4g} of {interval['duration_s']:.4g} s "
        f"live, quality {quality}",
        format_table([["", "counted", title, "95% limits"], *rows]),
        *describe_readings(interval["readings"]),
        *(
            f"warning, {name.replace('_', ' ')}{dead if name == 'dead_channel' else ''}: {WARNINGS[name]}"
            for name in interval["warnings"]
        ),
    ]


def _cells(estimate: dict[str, Any] | None) -> list[str]:
    if estimate is None:
        return ["", ""]
    value, low = format_number(estimate["value"]), format_number(estimate["low"])
    return [
        value,
        f"at least {low}" if estimate["high"] is None else f"{low} to {format_number(estimate['high'])}",
    ]
