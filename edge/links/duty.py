"""What `edge link` hands to each link.

A link is a module with `run_link(duty, settings) -> dict`, which is called on a thread of its own. It works
until `duty.stop` is set, or with `duty.once` until nothing is left to send, and returns what it counted. It
rides out faults of the line itself. After an exception it is started again, unless `once` is set.
"""

import hashlib
import threading
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from edge.contracts.links import LINKS_FOLDER


@dataclass(frozen=True)
class Duty:
    node: Path
    name: str
    once: bool
    stop: threading.Event
    # Whether `edge run` holds the folder.
    is_running: Callable[[], bool]
    # The body of a heartbeat, as plain data. It does not raise.
    vitals: Callable[[], dict[str, Any]]
    # The address that `edge link --to` gave, in place of node.toml's.
    to: str | None = None

    def state_file(self, address: str) -> Path:
        """Where the link to this address keeps its place."""
        digest = hashlib.sha256(f"{self.name} {address}".encode()).hexdigest()
        return self.node / LINKS_FOLDER / f"{address.partition(':')[0]}-{digest[:12]}.json"
