"""What came of an update: at once, and after its probation."""

from pathlib import Path
from typing import Literal

from edge.contracts.documents import StrictModel
from edge.updates import trial
from edge.updates.configuration import Configuration
from edge.updates.version_store import History, Ledger, Subject, read_ledger


class Standing(StrictModel):
    subject: Subject
    # What the node should be running. None: it has no model.
    id: str | None
    # "unmanaged": there is no model, or the settings were written by hand.
    state: Literal["probation", "proven", "unmanaged"]
    # Of the probation, so far.
    signal_s: float = 0.0
    awaits_link: bool = False
    # What was rolled back since the last installation, and why.
    rejected: str | None = None
    reason: str | None = None

    def __str__(self) -> str:
        text = self.id or "none"
        if self.state == "probation":
            text += f", on probation ({self.signal_s:.0f} of {trial.PROBATION_S:.0f} s of signal"
            text += ", and its link has yet to reach the broker)" if self.awaits_link else ")"
        return f"{text}; {self.rejected} was rolled back: {self.reason}" if self.rejected else text


class Outcome(StrictModel):
    """An update that took effect. One that is refused raises PolarpulseError instead."""

    standing: Standing
    previous_id: str | None
    warnings: tuple[str, ...] = ()


def read_standing(node: Path, subject: Subject, ledger: Ledger | None = None) -> Standing:
    ledger = ledger or read_ledger(node)
    history: History = getattr(ledger, subject)
    current = history.current
    in_use = history.current_id if subject == "model" else Configuration.of(node).id
    standing = Standing(
        subject=subject, id=in_use, state="unmanaged", rejected=history.rejected, reason=history.reason
    )
    if current is None or current.id != in_use:
        return standing
    awaits_link = subject == "configuration" and ledger.awaits_link
    if current.proven and not awaits_link:
        return standing.model_copy(update={"state": "proven"})
    signal_s = trial.PROBATION_S if current.proven else trial.read_progress(node, subject, current).signal_s
    return standing.model_copy(
        update={"state": "probation", "signal_s": signal_s, "awaits_link": awaits_link}
    )
