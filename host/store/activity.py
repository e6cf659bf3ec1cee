"""When the collector last listened to each route, so that its own outage is not blamed on the buoys.

The time is that of an empty file, which can be renewed on a full disk and outlasts a killed collector.
"""

import time
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal, get_args

Route = Literal["broker", "files"]

_MARK_EVERY_S = 1.0


def mark_listening(store: Path, route: Route) -> None:
    path = store / f".listening-{route}"
    with suppress(OSError):
        if not path.exists() or abs(time.time() - path.stat().st_mtime) >= _MARK_EVERY_S:
            path.touch()


def last_listened(store: Path) -> dict[Route, datetime]:
    """Of the routes that a collector has ever marked."""
    moments = {}
    for route in get_args(Route):
        with suppress(OSError):
            moments[route] = datetime.fromtimestamp((store / f".listening-{route}").stat().st_mtime, UTC)
    return moments
