"""`edge link`."""

import threading
from typing import Annotated

import typer

from edge.cli.options import NodeArgument
from edge.console import JsonFlag, report


def link(
    node: NodeArgument,
    to: Annotated[
        str | None,
        typer.Option(
            metavar="URL",
            help="One link in place of node.toml's: mqtts://HOST, iridium:///dev/PORT or nmea:///dev/PORT.",
        ),
    ] = None,
    once: Annotated[
        bool, typer.Option("--once", help="Send what is waiting, take updates, then end.")
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """Send a node's alerts, intervals and heartbeats ashore, and take signed updates.

    Example: edge link buoy --to mqtts://broker.example.org
    """
    from edge.acquire.signals import stopping_on_signals
    from edge.contracts.settings import require_own_node
    from edge.links.service import serve_links
    from edge.runtime.folder import is_running, locked

    require_own_node(node)
    stop = threading.Event()
    with locked(node, "link"), stopping_on_signals(stop.set):
        results = serve_links(node, to, once, stop, lambda: is_running(node))
    lines = [", ".join(f"{key} {_shown(value)}" for key, value in result.items()) for result in results]
    report({"links": results}, "\n".join(lines) or f"{node} has no [[links]] in node.toml.", as_json)


def _shown(value: object) -> object:
    if value is None:
        return "none"
    return ("yes" if value else "no") if isinstance(value, bool) else value
