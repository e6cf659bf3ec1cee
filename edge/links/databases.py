"""The databases that a link sends from: what was saved of each that was set aside, then the node's own."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from edge.contracts.errors import PolarpulseError
from edge.links.duty import Duty
from edge.records.outbox import Outbox
from edge.records.reader import Records
from edge.records.salvage import SALVAGED_FOLDER, is_salvaged, salvage, set_aside_folders

# Databases go by their folders within the node's.
OWN = "."
_SALVAGE_AGAIN_S = 3600.0


class Databases:
    def __init__(self, duty: Duty, complain: Callable[[str], None]) -> None:
        self._duty, self._complain = duty, complain
        self._salvage_at = 0.0
        # Whether the last list left none out.
        self.are_all_listed = True

    def names(self) -> list[str]:
        """Oldest first."""
        node, names = self._duty.node, []
        folders = set_aside_folders(node)
        for aside, successor in zip(folders, [*folders[1:], node], strict=False):
            try:
                may_wait = successor == node and self._duty.is_running()
                is_due = time.monotonic() >= self._salvage_at
                if is_salvaged(aside) or (is_due and salvage(aside, successor, may_wait)):
                    names.append(aside.relative_to(node).as_posix())
            except (PolarpulseError, OSError) as error:
                self._salvage_at = time.monotonic() + _SALVAGE_AGAIN_S
                self._complain(f"{error}; what {aside} holds will be sent once there is room to salvage it")
        self.are_all_listed = len(names) == len(folders)
        return [*names, OWN]

    @contextmanager
    def outbox(self, name: str) -> Iterator[Outbox]:
        """Opened anew each time, as the node may have begun another database."""
        folder = self._duty.node if name == OWN else self._duty.node / name / SALVAGED_FOLDER
        with Records(folder) as records:
            yield Outbox(records, lambda: name == OWN and self._duty.is_running())
