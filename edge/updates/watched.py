"""Whether a model has the classes that a node's alerts watch."""

import difflib
from collections.abc import Iterable, Sequence

from edge.contracts.errors import PolarpulseError
from edge.contracts.particles import RESERVED_LABELS, UNKNOWN
from edge.contracts.settings import TOTAL, Alert

_OF_ANY_MODEL = (TOTAL, RESERVED_LABELS[UNKNOWN])


def lacking_classes(alerts: Iterable[Alert], classes: Sequence[str]) -> list[str]:
    watched = dict.fromkeys(alert.watch for alert in alerts)
    return [name for name in watched if name not in (*classes, *_OF_ANY_MODEL)]


def describe_lack(name: str, classes: Sequence[str]) -> str:
    close = _near_match(name, (*classes, *_OF_ANY_MODEL))
    hint = f"did you mean '{close}'?" if close else f"it has {', '.join(classes)}"
    return f"has no class '{name}', which an alert watches ({hint})"


def require_watched_classes(
    alerts: Iterable[Alert], classes: Sequence[str] | None, excused: Iterable[str] = ()
) -> None:
    """With no model, whose `classes` are None, only a slip in "total" or "unknown" can be told."""
    for name in lacking_classes(alerts, (*(classes or ()), *excused)):
        if classes is not None:
            raise PolarpulseError(
                f"the model {describe_lack(name, classes)}; correct or remove the alert, or deploy a model "
                "that has the class"
            )
        if close := _near_match(name, _OF_ANY_MODEL, cutoff=0.8):
            raise PolarpulseError(f"an alert watches '{name}', which no model gives; did you mean '{close}'?")


def _near_match(name: str, names: Sequence[str], cutoff: float = 0.6) -> str | None:
    by_lower_case = {each.lower(): each for each in names}
    close = difflib.get_close_matches(name.lower(), by_lower_case, n=1, cutoff=cutoff)
    return by_lower_case[close[0]] if close else None
