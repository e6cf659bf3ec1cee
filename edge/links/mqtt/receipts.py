"""What a heartbeat says that the link has sent, and what the collector answers that it holds."""

from pydantic import BaseModel

from edge.records.outbox import Position


class Sent(BaseModel):
    """Of one database."""

    database: str = ""
    # By stream: the last row that the broker has taken.
    positions: dict[str, Position] = {}
    # The link has lost its place, so the shore may be ahead.
    is_lost: bool = True


class Holding(BaseModel):
    """Of one stream, as far as the heartbeat had it."""

    lacks: bool
    # Some row came, but could not be stored.
    refused: bool
    # Positions that the shore has reached, from which the link picks the furthest of its own.
    known: list[Position]


class Receipt(BaseModel):
    """With no token, it only asks for a heartbeat."""

    token: str | None = None
    # By the link's name for the database, and by stream.
    held: dict[str, dict[str, Holding]] = {}
    # The highest count of signed updates that the node has ever reported in this epoch.
    epoch: str | None = None
    counter: int = 0
