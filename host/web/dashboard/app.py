"""The dashboard's server and pages. They only read, and are complete without their script."""

import ipaddress
import logging
import socket
import threading
import time
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path
from urllib.parse import urlsplit

from flask import Flask, Response, abort, redirect, render_template, request, send_from_directory, url_for
from flask.typing import ResponseReturnValue
from waitress.server import create_server
from werkzeug.exceptions import HTTPException

from edge.console import note
from edge.contracts.errors import PolarpulseError
from edge.contracts.intervals import WARNINGS, format_number
from edge.records.reader import Records
from host.store.alerts import alert_history
from host.store.filters import RecordFilter
from host.store.intervals import IntervalStore
from host.store.reliability import has_failed, is_suspect
from host.web.dashboard.overview import State, buoy_folders, is_node, lapsed_routes, read_overview
from host.web.dashboard.panels import QUANTITIES, Timeline, flag_name, format_estimate
from host.web.dashboard.pulses import RECENT_S, read_pulses

_ROLL_UP_EVERY_S = 3600
RANGES = {"1h": timedelta(hours=1), "24h": timedelta(1), "7d": timedelta(7), "30d": timedelta(30)}
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data:; base-uri 'none'; "
    "form-action 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


def serve(folder: Path, listen: str, port: int) -> None:
    """Until Ctrl-C. The address is the one line on standard output."""
    if not folder.is_dir():
        raise PolarpulseError(f"{folder}: no such folder; give a node's, or the store of `host collect`")
    is_ipv6 = ":" in listen
    try:
        listener = socket.create_server((listen, port), family=socket.AF_INET6 if is_ipv6 else socket.AF_INET)
    except OSError as error:
        raise PolarpulseError(
            f"{listen}, port {port}: {error.strerror}; choose another --port or --listen"
        ) from None
    with listener:
        address, port = listener.getsockname()[:2]
        if not ipaddress.ip_address(address).is_loopback:
            note("There is no login: anyone who can reach this address can read these records.")
        # It would report every request that waits a moment for a thread.
        logging.getLogger("waitress.queue").setLevel(logging.ERROR)
        server = create_server(create_app(folder, listen), sockets=[listener], max_request_body_size=1)
        print(f"http://{f'[{listen}]' if is_ipv6 else listen}:{port}/", flush=True)
        threading.Thread(target=_keep_rolling_up, args=(folder,), daemon=True).start()
        server.run()


def _keep_rolling_up(folder: Path) -> None:
    """So that a buoy which nobody has looked at for months opens as quickly as the others."""
    while True:
        with suppress(OSError):
            for node in buoy_folders(folder).values():
                # The buoy's page will say what is wrong.
                with suppress(PolarpulseError), Records(node) as records:
                    IntervalStore(records).refresh_rollups()
        time.sleep(_ROLL_UP_EVERY_S)


def create_app(folder: Path, listen: str = "127.0.0.1") -> Flask:
    """`folder` is a store or a node's, and `listen` the address that the server is given."""
    app = Flask(__name__, template_folder=".", static_folder=None)
    app.jinja_options = {"trim_blocks": True, "lstrip_blocks": True}
    app.jinja_env.filters.update(
        figure=format_number, flag_name=flag_name, format_estimate=format_estimate, ago=_ago
    )
    app.jinja_env.globals.update(
        State=State,
        WARNINGS=WARNINGS,
        has_failed=has_failed,
        is_suspect=is_suspect,
        is_fleet=not is_node(folder),
    )
    own_names = {"localhost", listen.lower(), socket.gethostname().lower()}

    def folder_of(name: str) -> Path:
        return buoy_folders(folder).get(name) or abort(404, f"No buoy here is called {name}.")

    @app.before_request
    def check_host() -> None:
        if not _is_own(request.host, own_names):
            abort(400, "Open the dashboard by the address that `host dashboard` printed.")

    @app.after_request
    def add_security_headers(response: Response) -> Response:
        response.headers.update(_HEADERS)
        return response

    @app.errorhandler(HTTPException)
    def refused(error: HTTPException) -> ResponseReturnValue:
        return render_template("problem.html", problem=error.description), error.code or 500

    @app.errorhandler(OSError)
    @app.errorhandler(PolarpulseError)
    def unreadable(error: Exception) -> ResponseReturnValue:
        return render_template("problem.html", problem=error), 500

    @app.get("/<any('dashboard.css', 'dashboard.js'):filename>")
    def static(filename: str) -> Response:
        return send_from_directory(app.root_path, filename)

    @app.get("/")
    def fleet() -> ResponseReturnValue:
        folders = buoy_folders(folder)
        if is_node(folder):
            return redirect(url_for("buoy", name=next(iter(folders))))
        buoys = [read_overview(*each) for each in folders.items()]
        buoys.sort(key=lambda one: (one.state is not State.STALLED, not one.alerts, not one.needs_attention))
        return render_template("fleet.html", buoys=buoys, store=folder, lapsed=lapsed_routes(folder, buoys))

    @app.get("/buoy/<name>")
    def buoy(name: str) -> str:
        return _buoy_page(name, folder_of(name))

    @app.get("/buoy/<name>/pulses")
    def pulses(name: str) -> str:
        with Records(folder_of(name)) as records:
            overview = read_overview(name, records.node)
            if overview.is_ashore:
                abort(404, "Particles stay on the buoy. To see pulses, open the node's own folder.")
            return render_template(
                "pulses.html", buoy=overview, pulses=read_pulses(records), recent_s=RECENT_S
            )

    return app


def _buoy_page(name: str, folder: Path) -> str:
    view = {
        key: request.args[key] for key in ("last", "start", "end", "show", "scale") if key in request.args
    }
    try:
        wanted = RecordFilter.of(view.get("start"), view.get("end"))
    except PolarpulseError as error:
        abort(400, str(error))
    if "last" in view and view["last"] not in RANGES:
        abort(400, f"'last' is one of {', '.join(RANGES)}.")
    with Records(folder) as records:
        store = IntervalStore(records, cached=True)
        history = store.history(wanted, RANGES.get(view.get("last", "")))
        alerts = alert_history(records).changes
    timeline = Timeline(history) if history.intervals else None
    offered = (timeline.quantities() if timeline else []) or ["rate"]
    return render_template(
        "buoy.html",
        buoy=read_overview(name, folder),
        history=history,
        damaged=len(store.damaged),
        timeline=timeline,
        alerts=alerts,
        ranges=RANGES,
        units={each: QUANTITIES[each][1] for each in offered},
        quantity=view["show"] if view.get("show") in offered else offered[0],
        view=view,
        changed=lambda **changes: url_for("buoy", name=name, **view | changes),
    )


def _is_own(host: str, own_names: set[str]) -> bool:
    """Another site can point a name of its own at this machine, but no bare address."""
    try:
        name = urlsplit(f"//{host}").hostname or ""
        return name in own_names or bool(ipaddress.ip_address(name))
    except ValueError:
        return False


def _ago(moment: datetime) -> str:
    seconds = (datetime.now(UTC) - moment).total_seconds()
    if seconds < -60:
        return "in the future"
    for unit, length_s in (("days", 86_400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length_s:
            return f"{seconds // length_s:,.0f} {unit} ago"
    return f"{max(seconds, 0):.0f} s ago"
