"""Why the node had to start, from what the last process left in the event log."""

import os
from contextlib import closing, suppress
from pathlib import Path

from edge.contracts.errors import PolarpulseError
from edge.records.clock import boot_id
from edge.records.commit import Commit, Event
from edge.records.store import Store
from edge.runtime.folder import is_running

STARTED, STOPPED, FAILED, ENDED_BY_SYSTEMD = "started", "stopped", "failed", "systemd"

# Values of SERVICE_RESULT, from systemd.exec(5), for ends that the node cannot report itself.
_RESULTS = {
    "watchdog": "the watchdog ended it, as no samples were arriving",
    "oom-kill": "it ran out of memory",
    "timeout": "it took too long to start or stop",
    "signal": "it was killed by SIG{status}",
    "core-dump": "it crashed with SIG{status}",
}


def start_event(store: Store) -> Event:
    kinds = (STARTED, STOPPED, FAILED, ENDED_BY_SYSTEMD)
    query = "SELECT kind, message, boot_id FROM events WHERE kind IN (?, ?, ?, ?) ORDER BY id DESC LIMIT 1"
    for kind, message, boot in store.rows(query, *kinds):
        rebooted = boot != boot_id()
        if kind == STARTED:
            return Event(STARTED, "after a power cut or a reset" if rebooted else "after it was killed")
        cause = f"it failed: {message}" if kind == FAILED else message
        return Event(STARTED, f"after {'a reboot; before it, ' if rebooted else ''}{cause}")
    return Event(STARTED, "for the first time on this database")


def note_exit(node: Path) -> None:
    """Called as systemd's ExecStopPost, which is told how the service ended. It never fails."""
    if cause := _RESULTS.get(os.environ.get("SERVICE_RESULT", "")):
        event = Event(ENDED_BY_SYSTEMD, cause.format(status=os.environ.get("EXIT_STATUS", "")))
        with suppress(PolarpulseError, OSError), closing(Store(node)) as store:
            if store.path.exists() and not is_running(node):
                store.write(Commit(events=[event]))
