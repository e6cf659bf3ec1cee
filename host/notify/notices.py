"""A notice, and the message that carries one or a backlog of them."""

from collections import defaultdict
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Literal, NamedTuple

# Apprise's types, most urgent first.
Severity = Literal["failure", "warning", "info", "success"]
_BY_URGENCY = ("failure", "warning", "info", "success")


class Notice(NamedTuple):
    # The node's name, or "" for the collector itself.
    node: str
    # An alert's name, or a kind of trouble. A notice supersedes the earlier ones on its topic.
    topic: str
    # Tells it from the others on its topic.
    key: str
    severity: Severity
    # One line that can stand alone, with the value and any caveat.
    headline: str
    details: str = ""
    # Whether it goes on being true until a later notice ends it.
    stands: bool = False

    def __str__(self) -> str:
        return f"{self.node or 'collector'}: {self.headline}"


class Message(NamedTuple):
    title: str
    body: str
    severity: Severity
    # The ids of the notices that it accounts for.
    covers: list[int]


def format_time(moment: datetime) -> str:
    return f"{moment.astimezone(UTC):%Y-%m-%d %H:%M:%S} UTC"


def compose(waiting: dict[int, Notice], most_characters: int) -> Message:
    """All in full if they fit, or else their headlines, or else the latest headline on each topic.

    The topics that still do not fit, which are the least urgent, are left for the next message.
    """
    notices = list(waiting.values())
    title, severity = _title(notices), min((one.severity for one in notices), key=_BY_URGENCY.index)
    in_full = "\n\n".join(f"{one}\n{one.details}".rstrip() for one in notices)
    for body in (in_full, "\n".join(map(str, notices))):
        if len(body) <= most_characters:
            return Message(title, body, severity, list(waiting))
    topics: dict[tuple[str, str], list[int]] = defaultdict(list)
    for number, one in waiting.items():
        topics[one.node, one.topic].append(number)
    body, covers = "", list[int]()
    for numbers in sorted(topics.values(), key=lambda each: _BY_URGENCY.index(waiting[each[-1]].severity)):
        line = f"{waiting[numbers[-1]]}" + f" (and {len(numbers) - 1} before)" * (len(numbers) > 1)
        if body and len(body) + 1 + len(line) > most_characters:
            break
        body, covers = f"{body}\n{line}".lstrip()[:most_characters], covers + numbers
    return Message(_title([waiting[number] for number in covers]), body, severity, covers)


def _title(notices: Sequence[Notice]) -> str:
    if len(notices) == 1:
        return str(notices[0]).partition("; ")[0]
    nodes = list(dict.fromkeys(one.node or "collector" for one in notices))
    raised = sum(one.severity == "failure" for one in notices)
    where = ", ".join(nodes) if len(nodes) <= 3 else f"{len(nodes)} nodes"
    return f"{where}: {len(notices)} notices" + f", {raised} urgent" * bool(raised)
