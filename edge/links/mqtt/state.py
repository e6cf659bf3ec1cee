"""What an MQTT link remembers between its starts. If it is lost, some rows merely go twice."""

import secrets
import time
from pathlib import Path

from pydantic import BaseModel, Field, ValidationError

from edge.contracts.files import write_atomically
from edge.links.mqtt.receipts import Sent

_DAY_S = 86_400
# More than any line carries in a day, and still finite.
_NO_LIMIT_BYTES = 1e15


class Allowance(BaseModel):
    """Bytes that may be spent. They come in evenly, and at most a day's worth is saved up."""

    credit: float = 0
    credited_at: float | None = None

    def available(self, per_day: float, at_first: float = 1) -> float:
        """`at_first` is the share of a day's worth that a new link begins with."""
        now, per_day = time.time(), min(per_day, _NO_LIMIT_BYTES)
        days = at_first if self.credited_at is None else max(now - self.credited_at, 0) / _DAY_S
        self.credit, self.credited_at = min(self.credit + days * per_day, per_day), now
        return self.credit


class Place(BaseModel):
    version: int = 2
    # Steady, so that a new connection ends a dead one; secret, so that no other client can end this one.
    client_id: str = Field(default_factory=lambda: secrets.token_hex(11))
    # By the link's name for each database.
    databases: dict[str, Sent] = Field(default_factory=dict)
    last_waveform: int = 0
    waveforms: Allowance = Field(default_factory=Allowance)
    waveform_bytes: int = 4000
    updates: Allowance = Field(default_factory=Allowance)


def read_place(path: Path) -> Place:
    try:
        return Place.model_validate_json(path.read_bytes())
    except (FileNotFoundError, ValidationError):
        return Place()


def write_place(path: Path, place: Place) -> None:
    write_atomically(path, place.model_dump_json().encode())
