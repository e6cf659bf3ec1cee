"""What the shore accepts of the messages of `edge.links.mqtt.messages`. It ignores other fields."""

import zlib
from collections.abc import Mapping
from datetime import datetime
from typing import Annotated, Any, Literal

from pydantic import Base64Bytes, BaseModel, ConfigDict, Field, ValidationError, model_validator

from edge.contracts.errors import PolarpulseError
from edge.contracts.sidecar import Origin
from edge.links.mqtt.messages import MOST_MESSAGE_BYTES, VERSION
from edge.links.mqtt.ota import Answer
from edge.links.mqtt.receipts import Sent
from edge.records.commit import Sample
from edge.records.outbox import Position

# Of a message that came in parts, and of a manifest or a waveform once it is unpacked.
MOST_WHOLE_BYTES = 100_000_000

Count = Annotated[int, Field(ge=0, lt=2**53)]
Nanoseconds = Annotated[int, Field(gt=-(2**62), lt=2**62)]
Text = Annotated[str, Field(max_length=2000)]
Mark = Annotated[str, Field(pattern=r"^[0-9a-f]{16}$")]
Uuid = Annotated[str, Field(pattern=r"^[0-9a-f-]{36}$")]
# Frame, monotonic time, UTC and quality.
Anchor = tuple[
    Count, Nanoseconds, Nanoseconds, Literal["synchronised", "unsynchronised", "stated", "replayed"]
]


class Malformed(PolarpulseError):
    """Why a message is set aside."""


class _Checked(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False, protected_namespaces=())


class Row(_Checked):
    seq: Count


class RunRow(Row):
    boot_id: Text | None
    software: Text
    source: str
    origin: Origin
    cut: bool
    sample_rate_hz: float = Field(gt=0)
    dark: Any = None
    # These three are new in version 2.
    mark: Mark | None = None
    folder_stamp: Text | None = None
    anchor: Anchor | None = None
    # Left out when they are the same as in the run before.
    instrument: dict[str, Any] | None = None
    settings: dict[str, Any] | None = None


class ModelRow(Row):
    model_id: str = Field(pattern=r"^[0-9A-Za-z]{1,64}$")
    manifest: Base64Bytes


class ClockFixRow(Row):
    boot_id: Text
    monotonic_ns: Nanoseconds
    offset_ns: Nanoseconds


class TimedRow(Row):
    run: Count
    run_mark: Mark | None = None
    anchor: Anchor


class AlertRow(TimedRow):
    frame: Count
    name: str
    raised: bool
    message: str


class IntervalRow(TimedRow):
    number: Count
    first_frame: Count
    end_frame: Count
    model: Text | None
    closed: bool
    faults: Count
    tested: Count
    dead_channels: list[Count]
    statistics: Base64Bytes


class WaveformRow(TimedRow):
    sample: Sample
    time_s: float = Field(gt=-1e9, lt=1e9)
    data: Base64Bytes


class Message(_Checked):
    version: int

    @model_validator(mode="after")
    def _check_version(self) -> "Message":
        if not 1 <= self.version <= VERSION:
            raise ValueError(f"is of version {self.version}, not {VERSION}; upgrade polarpulse ashore")
        return self


class Batch(Message):
    """Its rows are checked one by one, so that a bad one costs no other."""

    database: Uuid
    after: Count
    through: Count
    after_mark: Text = ""
    mark: Text = ""
    # From a database that was set aside, so its settings and alerts are no longer the buoy's.
    aside: bool = False
    rows: list[dict[str, Any]]

    @model_validator(mode="after")
    def _check_order(self) -> "Batch":
        order: list[Any] = [self.after, *(row.get("seq") for row in self.rows), self.through + 1]
        if {*map(type, order)} != {int} or order != sorted(set(order)):
            raise ValueError("its rows do not rise from `after` to `through`")
        return self

    @property
    def start(self) -> Position:
        return Position(self.after, self.after_mark)


class Part(Message):
    kind: Text
    digest: Mark
    part: Count
    parts: Count
    text: str


class Status(Message):
    online: bool


class Heartbeat(Message):
    database: Uuid | None
    token: Text
    # Version 1 has the first, and version 2 the rest.
    sent: dict[Text, Count] = Field(default={}, max_length=50)
    places: dict[Text, Sent] = {}
    raised: list[str] | None = None
    epoch: Text | None = None
    counter: int = 0
    time_utc: datetime
    clock: Text
    software: Text
    running: bool
    model_id: Text | None
    days_left: float | None
    ending: str | None
    problem: str | None
    particles: Count | None
    samples_read: Count | None
    samples_lost: Count | None
    health: dict[str, Any] | None
    updates: dict[str, Any] | None


class Updates(Message):
    epoch: Text = ""
    counter: int = 0
    answers: list[Answer] = Field(max_length=100)


ROWS: dict[str, type[Row]] = {
    "run": RunRow,
    "alert": AlertRow,
    "model": ModelRow,
    "clock_fix": ClockFixRow,
    "interval": IntervalRow,
    "waveform": WaveformRow,
}
KINDS: dict[str, type[Message]] = {
    **dict.fromkeys(ROWS, Batch),
    "part": Part,
    "status": Status,
    "heartbeat": Heartbeat,
    "updates": Updates,
}


def parse_message(kind: str, payload: bytes, came_in_parts: bool = False) -> Message:
    # A node of version 1 sends a model whole, however large.
    most_bytes = MOST_WHOLE_BYTES if came_in_parts or kind == "model" else MOST_MESSAGE_BYTES
    if len(payload) > most_bytes:
        raise Malformed(f"has {len(payload):,} bytes, and the limit is {most_bytes:,}")
    if kind not in KINDS:
        raise Malformed(f"is of no known kind ({', '.join(KINDS)})")
    try:
        return KINDS[kind].model_validate_json(payload)
    except ValidationError as error:
        problem = error.errors()[0]
    try:
        # Another version may have other fields, and then the version is the better reason.
        Message.model_validate_json(payload)
    except ValidationError as error:
        problem = error.errors()[0]
    raise _malformed(problem)


def parse_row(stream: str, fields: dict[str, Any]) -> Row:
    if "damaged" in fields:
        raise Malformed(f"the node cannot read it: {fields['damaged']!s:.200}")
    try:
        return ROWS[stream].model_validate(fields)
    except ValidationError as error:
        raise _malformed(error.errors()[0]) from None


def _malformed(problem: Mapping[str, Any]) -> Malformed:
    where = ".".join(map(str, problem["loc"]))
    return Malformed(f"{where:.80}: {problem['msg']}".removeprefix(": ").replace("Value error, ", ""))


def inflate(packed: bytes, most_bytes: int, what: str) -> bytes:
    inflater = zlib.decompressobj()
    try:
        data = inflater.decompress(packed, most_bytes + 1)
    except zlib.error:
        raise Malformed(f"{what}: is not zlib data") from None
    if len(data) > most_bytes or not inflater.eof:
        raise Malformed(f"{what}: is cut short, or unpacks to more than {most_bytes:,} bytes")
    return data
