"""What comes ashore by satellite, as plain data. edge/links/iridium/sbd.py packs it, and says how exactly."""

from dataclasses import dataclass, field
from typing import NamedTuple

from edge.contracts.instrument import Flow
from edge.contracts.intervals import Abundance, Qartod
from edge.contracts.readings import Readings
from edge.contracts.sidecar import Origin
from edge.contracts.taxa import Taxon

CLASSES_PER_REPORT = 8


class IntervalKey(NamedTuple):
    """An interval of one database. Unlike its time, this is the same by whichever link it travels."""

    run: int
    number: int


@dataclass(frozen=True)
class SbdReport:
    """Consecutive intervals, added up on the node."""

    # Four hex digits for the database, and for the copy of the folder in which these runs were recorded.
    database: str
    first: IntervalKey
    last: IntervalKey
    intervals: int
    # Whole seconds of UTC.
    start_s: int
    span_s: int
    clock: str
    closed: bool
    duration_s: float
    live_s: float
    origin: Origin
    # The tag of the `SbdMetadata` that names what follows.
    legend: int
    # The first hex digits of its id.
    model: str | None
    model_origin: Origin | None
    shares_corrected: bool
    lower_bound: bool
    total: Abundance
    unknown: Abundance | None
    # Of the model. This message has those from number `part` times CLASSES_PER_REPORT.
    class_count: int
    part: int
    classes: tuple[Abundance, ...]
    flags: dict[str, Qartod]
    warnings: tuple[str, ...]
    trigger_noise: float | None
    saturated_share: float
    coincident_share: float
    hidden_share: float
    classified_share: float
    storage_days: int | None
    # The first two hex digits of the first run's mark. Version 1 has none.
    run_tag: str | None = None
    # Only version 3 has any.
    readings: Readings = field(default_factory=dict)


@dataclass(frozen=True)
class SbdMetadata:
    """The names that reports have no room for."""

    instrument: str
    unit: str
    model_id: str | None = None
    calibration_id: str | None = None
    flow: Flow | None = None
    classes: tuple[str, ...] = ()
    taxa: dict[str, Taxon] = field(default_factory=dict)


@dataclass(frozen=True)
class SbdMetadataPart:
    node_name: str
    legend: int
    part: int
    parts: int
    # Base 16. The parts together are the metadata's JSON, deflated.
    piece: str


@dataclass(frozen=True)
class SbdAlert:
    database: str
    run: int
    frame: int
    time_s: int
    name: str
    raised: bool
    message: str
    run_tag: str | None = None


@dataclass(frozen=True)
class SbdHeartbeat:
    """Sent when there has long been no report, to tell a stopped node from a lost buoy."""

    time_s: int
    running: bool
    has_problem: bool
    storage_days: int | None


SbdMessage = SbdReport | SbdMetadataPart | SbdAlert | SbdHeartbeat
