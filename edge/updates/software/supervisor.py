"""The policy for software on probation, by which a new build gets itself marked as proven.

Its crashes, and a build that never gets this far, are the launcher's business.
"""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from time import monotonic

from edge.contracts.errors import PolarpulseError
from edge.contracts.settings import read_settings
from edge.updates.configuration_store import update_links
from edge.updates.ledger_file import StoredVersion
from edge.updates.link_fallback import LINK_TIMEOUT_S
from edge.updates.probation import Announce, Input, Probation, ProbationState
from edge.updates.settings_supervisor import missing_particles
from edge.updates.software.store import SOFTWARE_FOLDER, SoftwareStore, running_id
from edge.updates.version_store import Ledger, Subject, peek_ledger, read_ledger, write_ledger

# It holds the key of the build whose link last worked.
_LINKED_FILE = f"{SOFTWARE_FOLDER}/linked"


class SoftwarePolicy:
    subject: Subject = "software"
    noun = "software"

    def __init__(self, node: Path, version: StoredVersion) -> None:
        self._node = node
        self._awaits_link = version.route == "mqtt" or _has_had_link(node)

    def fault(self, probation: Probation) -> str | None:
        if expected := missing_particles(self._node, probation):
            return f"it found no particle where the software before would have found {expected:,.0f}"
        return None

    def observe(self, probation: Probation, ledger: Ledger) -> Iterator[Input]:
        with suppress(OSError):
            if (
                self._awaits_link
                and (self._node / _LINKED_FILE).read_bytes() == probation.version.key.encode()
            ):
                self._awaits_link = False
        yield Input.LINK_PENDING if self._awaits_link else Input.LINK_CONNECTED
        if probation.progress.awake_s >= LINK_TIMEOUT_S:
            yield Input.LINK_TIMEOUT
        if probation.has_enough_signal:
            yield Input.COMPLETE

    def roll_back(self, probation: Probation, ledger: Ledger) -> str | None:
        reason = probation.reason
        if probation.state is ProbationState.UNREACHABLE:
            reason = f"its link did not reach the broker in {LINK_TIMEOUT_S / 60:.0f} minutes"
        ledger.software.go_back(1, reason)
        write_ledger(probation.node, ledger)
        return f"software {probation.version.id}: {reason}"


class SoftwareSupervisor:
    """The daemon's part. Once the ledger changes, the launcher ends the process."""

    def __init__(self, node: Path, announce: Announce) -> None:
        self._probation: Probation | None = None
        self._polled_at = monotonic()
        if ledger := _ledger_if_on_probation(node):
            policy = SoftwarePolicy(node, ledger.software.versions[0])
            self._probation = Probation(node / SOFTWARE_FOLDER, policy, ledger, announce)

    def poll(self, signal_s: float) -> None:
        if (probation := self._probation) and (probation.is_under_test or probation.has_verdict):
            polled_at, self._polled_at = self._polled_at, monotonic()
            probation.advance(peek_ledger(probation.node), signal_s, self._polled_at - polled_at)
            probation.record_verdict()


def note_link_works(node: Path) -> bool:
    """Say that this software has sent a heartbeat and looked for updates. Returns whether it could."""
    try:
        if ledger := _ledger_if_on_probation(node):
            (node / _LINKED_FILE).write_text(ledger.software.versions[0].key)
    except OSError:
        return False
    return True


def _ledger_if_on_probation(node: Path) -> Ledger | None:
    if SoftwareStore.launched(node):
        ledger = read_ledger(node / SOFTWARE_FOLDER)
        if (current := ledger.software.current) and current.id == running_id() and not current.proven:
            return ledger
    return None


def _has_had_link(node: Path) -> bool:
    with suppress(PolarpulseError):
        return bool(read_ledger(node).reached and update_links(node, read_settings(node)))
    return bool(read_ledger(node).reached)
